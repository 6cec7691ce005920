"""Whether a folder may take a run: nothing of anyone else's is replaced, and two runs are never mixed."""

import json
import logging
import os
import sys
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

from detpost.errors import FormatError, UsageError
from detpost.runs.run import DEFAULT_PARENT, HEADER, PICTURES, RECORDS, REPORT, numbered_runs, read_header
from detpost.runs.sources import LEDGER, Sources

_DECISIVE = ("model", "card", "settings", "drawing")


def new_numbered_folder() -> Path:
    DEFAULT_PARENT.mkdir(exist_ok=True)
    for number in count(max((int(path.name) for path in numbered_runs()), default=0) + 1):
        try:
            (folder := DEFAULT_PARENT / str(number)).mkdir()
        except FileExistsError:  # another run was quicker
            continue
        return folder
    raise AssertionError


def lock(file: BinaryIO, folder: Path) -> None:
    """Hold a lock until the file is closed or the process ends, however it ends."""
    # `filelock` would do this, but importing it takes a tenth of the time to a first result.
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        raise UsageError(f"another detpost is writing to {folder}; wait for it, or choose another --out") from None
    except OSError as error:  # some network file systems have no locks
        logging.getLogger("detpost").warning("cannot lock %s (%s); start no second run on it", folder, error.strerror)


def earlier_header(folder: Path) -> dict[str, Any] | None:
    """Return the header of a run that is there; empty if it is lost. Raises if others' files are in the way."""
    has_header = (folder / HEADER).exists()
    is_ours = (folder / LEDGER).is_file() and (folder / RECORDS).is_file()
    if is_ours and not (has_header and (folder / HEADER).stat().st_size):
        return {}
    if has_header:
        try:
            return read_header(folder / HEADER)
        except FormatError as error:
            raise UsageError(f"{error}; choose another --out") from error
    for name in (RECORDS, REPORT, PICTURES):
        path = folder / name
        if os.path.lexists(path) and not (path.is_dir() and not any(path.iterdir())):
            raise UsageError(f"{path} was not written by detpost, and is in the way; choose another --out")
    return None


def refuse_sources_inside(pictures: Path, sources: Sources) -> None:
    target, root = Path(os.path.realpath(pictures)), Path(os.path.realpath(sources.root))
    below_root = target.is_relative_to(root) and sources.has_folder(target.relative_to(root).as_posix())
    if below_root or any(path.is_relative_to(target) for path in (root, *sources.linked)):
        raise UsageError(f"sources lie in {pictures}, where the annotated pictures would go; choose another --out")


def refuse_other_settings(folder: Path, earlier: dict[str, Any], header: dict[str, Any]) -> None:
    if not earlier:
        raise UsageError(f"{folder} holds a run that has lost its {HEADER}; pass --overwrite, or another --out")
    if changes := differences(earlier, header):
        listed = "; ".join(changes[:4]) + (f"; and {len(changes) - 4} more" if changes[4:] else "")
        raise UsageError(f"{folder} holds a run with other settings: {listed}\npass --overwrite, or another --out")


def differences(earlier: dict[str, Any], header: dict[str, Any]) -> list[str]:
    """Say what would make the results of two runs differ."""
    now = json.loads(json.dumps(header))
    found = [line for name in _DECISIVE for line in _changes(name, earlier.get(name), now.get(name))]
    return [line for line in found if not line.startswith("model.name")]


def _changes(name: str, before: Any, after: Any) -> Iterator[str]:
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before | after:
            # A later release may know more keys; the earlier run had their defaults.
            if key in before or (after[key] and not name.startswith("card")):
                yield from _changes(f"{name}.{key}", before.get(key), after.get(key))
    elif before != after:
        was, now = (text if len(text := json.dumps(value)) <= 24 else text[:20] + "..." for value in (before, after))
        yield f"{name.removeprefix('settings.')} was {was} and is now {now}"
