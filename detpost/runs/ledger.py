"""What a run remembers of each source: how it looked, and which image was written for it."""

import json
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from detpost.runs.image_names import annotated_name
from detpost.runs.records import parse_record
from detpost.runs.sources import Sources


class Entry(NamedTuple):
    key: str
    stamp: str | None  # changes with the source; None if there is no telling
    annotated: str | None = None  # below images/
    complete: bool = True  # once it has a record; False while a video's frames are still coming
    frames: int = 0  # how many records a complete video has


def stamp_of(path: Path) -> str | None:
    with suppress(OSError):
        status = path.stat()
        return f"{status.st_size:x}-{status.st_mtime_ns:x}-{status.st_ctime_ns:x}"
    return None


def ledger_lines(entries: Iterable[Entry]) -> bytes:
    return b"".join(json.dumps(entry).encode() + b"\n" for entry in entries)


def read_ledger(path: Path) -> Iterator[Entry]:
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError, TypeError):  # a torn last line
                entry = Entry(*json.loads(line))
                if isinstance(entry.key, str) and isinstance(entry.annotated, str | None):
                    yield entry


def lost_entries(records: Path, known: Container[str], with_images: bool) -> dict[str, Entry]:
    """Return entries for the records that the ledger lacks, as after a copy that left hidden files out."""
    keys, drawn = set(), set()
    with suppress(FileNotFoundError), records.open("rb") as file:
        for line in file:
            with suppress(ValueError):
                record = parse_record(line)
                keys.add(record.image)
                if with_images and record.image not in known and record.error is None:
                    drawn.add(record.image)
    then = Sources(records.parent, sorted(keys))
    return {
        key: Entry(key, None, annotated_name(key, then) if key in drawn else None)
        for key in then.keys
        if key not in known
    }
