"""Keep the folders of this machine out of pages and blurred images, since those get passed on."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path, PureWindowsPath

_START = r"(?<![^\s(\"'=])"
_END = r"(?![^\s,;:)\"'])"
# The folders of an absolute path. Their names may hold spaces, but not what separates the parts of a message.
_FOLDERS = re.compile(_START + r"(?:[A-Za-z]:|\\)?[/\\](?:[^/\\,;:()\n]+[/\\])+")


def hide_local_paths(text: str, paths: Sequence[Path]) -> str:
    """Cut `paths`, the files beside them and any other absolute path in a message down to their last names."""
    replacements = {}
    for path in paths:
        if is_above_home(path):
            first_folders = "|".join(re.escape(child.name) for child in path.glob("*"))
            replacements[rf"(?:{first_folders})/(?:[^/\\,;:()\n]+/)*"] = ""
        for spelling in (path, path.absolute()):
            if spelling.parent.name:
                replacements[re.escape(f"{spelling.parent}{os.sep}")] = ""
            if len(spelling.parts) > 1:
                replacements[re.escape(str(spelling)) + _END] = _short_name(path, paths)
    if replacements:
        patterns = sorted(replacements, key=len, reverse=True)
        any_of_them = _START + "(?:" + "|".join(f"({pattern})" for pattern in patterns) + ")"
        text = re.sub(any_of_them, lambda found: replacements[patterns[(found.lastindex or 1) - 1]], text)
    return _FOLDERS.sub("", text)


def is_above_home(folder: Path) -> bool:
    """Tell whether keys that start at this folder spell out local paths, as when sources lie on several disks."""
    folder = Path(os.path.abspath(folder))  # noqa: PTH100 (also resolves "..")
    home = Path(os.path.expanduser("~"))  # noqa: PTH111 (never raises)
    return folder == folder.parent or folder in home.parents


class SharedNames:
    """Names images for other people. Folders that spell a local path are numbered in the order they are seen."""

    def __init__(self, roots: Iterable[Path]) -> None:
        self.keys_are_paths = any(map(is_above_home, roots))
        self._numbers: dict[str, int] = {}

    def name_of(self, key: str) -> str:
        path = PureWindowsPath(key)  # which takes both separators
        if path.anchor or ".." in path.parts:  # a path of its own, as another tool's results may have
            return path.name
        if not self.keys_are_paths:
            return key
        folder, _, name = key.rpartition("/")
        return f"{self._numbers.setdefault(folder, len(self._numbers) + 1)}/{name}"


def _short_name(path: Path, paths: Sequence[Path]) -> str:
    """Return the last name, with its folder where that is needed to tell it from the others, as in runs/1."""
    whole = Path(os.path.normpath(path.absolute()))
    has_namesake = any(other.name == path.name and other != path for other in paths)
    if has_namesake or whole.name.isdigit():
        return f"{whole.parent.name}/{whole.name}"
    return whole.name
