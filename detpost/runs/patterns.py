"""Glob patterns. `glob` alone follows links in circles under "**", and takes a folder "[2020]" for a pattern."""

# Paths are strings here: a million Path objects would be slow and large.
# ruff: noqa: PTH111, PTH112, PTH118, PTH207

import glob
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def expand(pattern: str) -> Iterator[str]:
    return _matches("", Path(os.path.expanduser(pattern)).parts) if pattern else iter(())


def loops(real: str, ancestors: tuple[str, ...]) -> bool:
    """Whether a link to the folder `real` leads back to where the walk came from."""
    return any(Path(ancestor).is_relative_to(real) for ancestor in ancestors)


def _matches(path: str, parts: tuple[str, ...]) -> Iterator[str]:
    if not parts:
        yield path
    elif parts[0] == "**":
        for folder in _folders(path):
            yield from _matches(folder, parts[1:] or ("*",))
    elif os.path.lexists(literal := os.path.join(path, parts[0])):
        yield from _matches(literal, parts[1:])
    else:
        for match in glob.iglob(os.path.join(glob.escape(path), parts[0])):
            yield from _matches(match, parts[1:])


def _folders(top: str) -> Iterator[str]:
    waiting: list[tuple[str, tuple[str, ...]]] = [(top, (os.path.realpath(top),))]
    while waiting:
        folder, ancestors = waiting.pop()
        yield folder
        with suppress(OSError), os.scandir(folder or ".") as entries:  # as the shell, which matches what it can see
            for entry in entries:
                is_folder = os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir()
                if is_folder and not entry.name.startswith("."):
                    real = os.path.realpath(entry.path)
                    if not loops(real, ancestors):
                        waiting.append((os.path.join(folder, entry.name), (*ancestors, real)))
