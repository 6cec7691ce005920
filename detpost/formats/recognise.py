"""Tell a file's format by its content, and read it."""

from collections.abc import Sequence
from pathlib import Path

from detpost.formats.results import Results, from_run
from detpost.formats.run import read_run


def read_results(path: Path, *, images: Path | None = None, names: Sequence[str] | None = None) -> Results:
    return from_run(path, read_run(path))
