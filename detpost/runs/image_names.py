"""Unique file names for annotated images."""

import hashlib
import os
from itertools import count

from detpost.core.suffixes import image_name, is_video
from detpost.runs.sources import Sources

_LONGEST_NAME = 255


def annotated_name(key: str, sources: Sources | None) -> str:
    """Return the name of a source's annotated image or video."""
    if not is_video(key):
        return free_name(image_name(key), key, sources)
    if key.lower().endswith(".mp4"):
        return key
    return free_name(f"{key}.mp4", key, sources)


def free_name(wanted: str, key: str, sources: Sources | None) -> str:
    """Return `wanted`, changed if it is too long or another source's image has it."""
    if wanted == key:
        return key
    folder, slash, name = wanted.rpartition("/")
    stem, _, suffix = name.rpartition(".")
    if len(os.fsencode(name)) > _LONGEST_NAME - 4:
        stem = f"{stem[:48]}-{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}"
    for number in count():
        counter = f"~{number}" if number else ""
        bare = f"{folder}{slash}{stem}{counter}"
        path = f"{bare}.{suffix}"
        # A source called `bare` would get this name too, once the suffix is added.
        if sources is None or not (path in sources or sources.has_folder(path) or (bare != key and bare in sources)):
            return path
    raise AssertionError
