"""What a run remembers of each source: how it looked, and which image was written for it."""

import json
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from detpost.core.files import sha256_of
from detpost.runs.image_names import annotated_name
from detpost.runs.records import parse_record
from detpost.runs.sources import Sources


class Entry(NamedTuple):
    key: str
    stamp: str | None  # changes with the source; None if there is no telling
    annotated: str | None = None  # below images/
    complete: bool = True  # once it has a record; False while a video's frames are still coming
    frames: int = 0  # how many records a complete video has
    digest: str | None = None  # of the source's bytes; it outlives a copy or a move, as the stamp does not


def stamp_of(path: Path) -> str | None:
    with suppress(OSError):
        status = path.stat()
        return f"{status.st_size:x}-{status.st_mtime_ns:x}-{status.st_ctime_ns:x}"
    return None


def digest_of(path: Path) -> str | None:
    with suppress(OSError):
        return sha256_of(path)[:32] if path.is_file() else None  # opening a pipe could wait for ever
    return None


def ledger_lines(entries: Iterable[Entry]) -> bytes:
    return b"".join(json.dumps(entry).encode() + b"\n" for entry in entries)


def parse_entry(fields: object) -> Entry:
    """Raise ValueError for what is no entry."""
    try:
        entry = Entry(*fields)  # type: ignore[misc]
    except TypeError as error:
        raise ValueError(error) from error
    if not all(map(isinstance, entry, Entry.__annotations__.values())):
        raise ValueError("a field has the wrong type")
    return entry


def read_ledger(path: Path) -> Iterator[Entry]:
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError):  # a torn last line
                yield parse_entry(json.loads(line))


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
