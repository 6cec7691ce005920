"""Save a page, a summary, bands or a model where the user asked."""

from collections.abc import Iterable
from pathlib import Path

from detpost.core.files import write_atomically
from detpost.errors import UsageError, log
from detpost.runs.run import HEADER, RECORDS, REPORT


def refuse_input(path: Path, inputs: Iterable[Path]) -> None:
    read = (file for source in inputs for file in (source, source / HEADER, source / RECORDS, source / REPORT))
    if path.exists() and any(file.exists() and path.samefile(file) for file in read):
        raise UsageError(f"{path} is one of the inputs; choose another name")


def save_output(path: Path, text: str | bytes, inputs: Iterable[Path]) -> None:
    """Write a file, unless that would replace what was read."""
    refuse_input(path, inputs)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        content = text.encode(errors="backslashreplace") if isinstance(text, str) else text
        # A device or a pipe, such as /dev/stdout, must be written to and not replaced.
        if path.exists() and (path.is_symlink() or not path.is_file()):
            path.write_bytes(content)
        else:
            write_atomically(path, content)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error
    log.info("saved %s", path)
