"""From the paths that a user gives to pictures with keys."""

import os
from collections.abc import Sequence
from pathlib import Path

from detpost.errors import UsageError


def collect(sources: Sequence[str]) -> dict[str, Path]:
    """Return the files by key, in the report's order."""
    paths = [Path(source).absolute() for source in sources]
    for source, path in zip(sources, paths, strict=True):
        if not path.is_file():
            raise UsageError(f"there is no file {source}")
    root = os.path.commonpath([path.resolve().parent for path in paths])
    return dict(sorted((path.resolve().relative_to(root).as_posix(), path) for path in paths))
