"""Choose a run's folder. Refuse one that holds other files, or a run with other settings."""

import json
import os
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from typing import Any

from detpost.core.files import real_path, sha256_of
from detpost.errors import DetpostError, FormatError, UsageError
from detpost.runs.header import NewerFormat, RunHeader, differences, parse_header, read_header
from detpost.runs.layout import LEDGER, SCRATCH
from detpost.runs.output_folder import FolderBusy, OutputFolder
from detpost.runs.pending import checksum_of, read_pending
from detpost.runs.report import report_block
from detpost.runs.run import DEFAULT_PARENT, HEADER, IMAGES, RECORDS, REPORT, Run, numbered_runs
from detpost.runs.sources import Sources

_MOST_CHANGES = 4  # of the settings, in a message


def numbered_folder(header: RunHeader, sources: Sources | None, held: ExitStack) -> OutputFolder:
    """Lock the next of runs/1, runs/2, ..., or the last one if the same command was interrupted in it."""
    last = max((int(path.name) for path in numbered_runs()), default=1)
    for number in count(last):
        folder = OutputFolder(DEFAULT_PARENT / str(number))
        is_new = not os.path.lexists(folder.root)
        if not (is_new or _is_same_attempt(folder.root, header, sources)):
            continue
        with suppress(FolderBusy), ExitStack() as attempt:
            attempt.enter_context(folder)
            # Checked again, as another run may have taken the folder before the lock did.
            if (is_new or folder.is_locked) and _is_same_attempt(folder.root, header, sources):
                held.push(attempt.pop_all())
                return folder
    raise AssertionError


def _is_same_attempt(folder: Path, header: RunHeader, sources: Sources | None) -> bool:
    """Tell whether a folder is still empty, or holds an interrupted run with these settings and sources."""
    with suppress(OSError, DetpostError):
        if not (folder / LEDGER).exists() and all(path.name == SCRATCH for path in folder.iterdir()):
            return True
        pending = read_pending(folder)
        if pending is None or pending.checksum != checksum_of(sources.keys if sources else ()):
            return False
        stored = read_header(folder / HEADER)
        # Only `post` has no device.
        same_command = (parse_header(stored).devices.device is None) == (header.devices.device is None)
        return same_command and pending.place.root == header.sources.root and not _changed_settings(stored, header)
    return False


def earlier_header(folder: Path, overwrite: bool) -> dict[str, Any] | None:
    """Return the header of the run in a folder: empty if it is lost, and None if there is no run.

    Raise UsageError if files that detpost did not write are in the way.
    """
    header = folder / HEADER
    has_ledger = (folder / LEDGER).is_file()
    if header.exists():
        try:
            return read_header(header)
        except FormatError as error:
            if not (has_ledger or ((folder / RECORDS).is_file() and is_blank(header))):
                raise UsageError(f"{error}; choose another --out") from error
            if isinstance(error, NewerFormat) and not overwrite:
                raise UsageError(f"{error}, or choose another --out") from error
            return {}
    if has_ledger:
        return {}
    for name in (HEADER, RECORDS, REPORT, IMAGES):
        path = folder / name
        is_empty_folder = path.is_dir() and not any(path.iterdir())
        if os.path.lexists(path) and not is_empty_folder:
            raise UsageError(f"{path} was not written by detpost, and is in the way; choose another --out")
    return None


def is_blank(path: Path) -> bool:
    """Tell whether a file is as a power cut leaves it: empty, or full of zeros."""
    with path.open("rb") as file:
        return not file.read(64).strip(b"\0")


def refuse_sources_inside(images: Path, sources: Sources) -> None:
    """Refuse to write images into a folder that holds sources."""
    target, root = real_path(images), real_path(sources.root)
    below_root = target.is_relative_to(root) and sources.has_folder(target.relative_to(root).as_posix())
    if below_root or any(path.is_relative_to(target) for path in (root, *sources.linked)):
        raise UsageError(f"sources lie in {images}, where the annotated images would go; choose another --out")


def refuse_other_settings(folder: Path, earlier: dict[str, Any], header: RunHeader) -> None:
    if not earlier:
        raise UsageError(f"{folder} holds a run that has lost its {HEADER}; pass --overwrite, or another --out")
    changes = _changed_settings(earlier, header)
    if not changes:
        return
    listed = "; ".join(changes[:_MOST_CHANGES])
    if len(changes) > _MOST_CHANGES:
        listed += f"; and {len(changes) - _MOST_CHANGES} more"
    raise UsageError(f"{folder} holds a run with other settings: {listed}\n  pass --overwrite, or another --out")


def refuse_edited_report(folder: Path, earlier: dict[str, Any]) -> None:
    """Refuse to continue a run whose report the user has typed in, since it would be written anew."""
    if _is_edited(folder / REPORT, Run(folder / RECORDS, earlier)):
        raise UsageError(
            f"{folder / REPORT} was changed since the run wrote it, and would now be replaced; "
            "move it away, or pass --overwrite"
        )


def _is_edited(report: Path, run: Run) -> bool:
    """A report that is only cut short, or has other line ends, holds nothing that would be lost."""
    checksum = run.info.report_sha256  # earlier releases kept none
    if not report.is_file() or is_blank(report) or sha256_of(report) == checksum:
        return False
    if run.path.is_file() and run.finished:
        with suppress(FormatError), report.open(encoding="utf-8-sig", errors="replace") as text:
            for record in run:
                block = report_block(record, run.info.report_shapes)
                if not block.startswith(text.read(len(block)).rstrip("\0")):
                    return True
            return bool(text.read().strip())
    return checksum is not None  # there are no whole records to compare it with


def _changed_settings(earlier: dict[str, Any], header: RunHeader) -> list[str]:
    """Describe the differences that would change a record or an annotated image."""
    changes = []
    for topic, key, before, after, missing_in in differences(earlier, header.to_dict()):
        if topic in ("devices", "versions") or key == "model.name":
            continue
        # A later release may know more keys; the earlier run had their defaults.
        is_default = not after or (key.startswith("card.") and key != "card.shapes")
        if missing_in == "a" and is_default:
            continue
        changes.append(f"{key.removeprefix('settings.')} was {_brief(before)} and is now {_brief(after)}")
    return changes


def _brief(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 24 else text[:20] + "..."
