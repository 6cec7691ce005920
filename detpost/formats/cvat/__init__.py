"""CVAT's XML, for images and for video."""

SCORE, DIFFICULT, CROWD = "score", "difficult", "is_crowd"  # the names of attributes


def frame_name(frame: int) -> str:
    return f"frame_{frame:06d}"


def pose_label(label: str) -> str:
    """Name a class's skeleton. It needs a label of its own, since CVAT allows no box on a skeleton's."""
    return f"{label} pose"
