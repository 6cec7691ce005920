"""Which keys may be joined to a folder. Results get passed on, so a stored key is not trusted."""

import os
import re
from pathlib import PurePath, PureWindowsPath

from detpost.errors import ImageError

# Windows opens a device for these names in any folder, with any extension.
_WINDOWS_DEVICE = re.compile(r"(con|conin\$|conout\$|prn|aux|nul|(com|lpt)[1-9¹²³]) *(\..*)?", re.I | re.S)
_OUTSIDE = "the key is no path below the images' folder"
_IMPOSSIBLE = "no file can have this name"


def key_problem(folder: PurePath, key: str) -> str | None:
    """Return why `key` names no file below `folder` on that folder's system, or None if it does.

    The disk is not consulted, since on Windows even looking at a network path contacts its host.
    """
    on_windows = isinstance(folder, PureWindowsPath)
    names = (key.replace("\\", "/") if on_windows else key).split("/")
    if ".." in names or (key and not names[0]):
        return _OUTSIDE
    if on_windows and any(map(_is_special_on_windows, names)):
        return _OUTSIDE
    if key.isascii():
        return _IMPOSSIBLE if "\0" in key else None
    try:
        encoded = os.fsencode(key)
    except UnicodeError:
        return _IMPOSSIBLE
    return _IMPOSSIBLE if b"\0" in encoded else None


def check_key(folder: PurePath, key: str) -> None:
    """Raise ImageError unless `key` names a file below `folder`."""
    problem = key_problem(folder, key)
    if problem is not None:
        raise ImageError(problem)


def _is_special_on_windows(name: str) -> bool:
    """A colon names a drive or a stream. Trailing dots and spaces are dropped, so ".. " would lead upwards."""
    is_trimmed = name != "." and name.endswith((".", " "))
    return ":" in name or is_trimmed or _WINDOWS_DEVICE.fullmatch(name) is not None
