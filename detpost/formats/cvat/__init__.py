"""CVAT's XML, for images and for video."""

import re

SCORE, DIFFICULT, CROWD = "score", "difficult", "is_crowd"  # the names of attributes


def frame_name(frame: int) -> str:
    return f"frame_{frame:06d}"


def frame_number(name: str) -> int | None:
    """Return the number in a name that `frame_name` gave, or else None."""
    match = re.fullmatch("frame_([0-9]{1,9})", name)
    return int(match[1]) if match else None


def pose_label(label: str) -> str:
    """Name a class's skeleton. It needs a label of its own, since CVAT allows no box on a skeleton's."""
    return f"{label} pose"
