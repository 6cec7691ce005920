"""A run folder while it is written.

For each source, the ledger first notes the source's stamp and the picture's name; then the picture appears, whole; then
the record is appended. So wherever the process dies, a record means finished work, and every picture of ours is known.
"""

import json
import os
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, NamedTuple, Self

from detpost.core.files import PARTIAL_SUFFIX, atomic_writer, write_atomically
from detpost.core.record import Record
from detpost.errors import UsageError
from detpost.formats.records import parse_record, record_line
from detpost.formats.report import report_block
from detpost.formats.run import FORMAT, HEADER, PICTURES, RECORDS, REPORT
from detpost.jobs import claim

_PRIVATE = ".detpost"


class Entry(NamedTuple):
    key: str
    stamp: str | None  # changes with the source; None if there is no telling
    picture: str | None = None  # below images/
    complete: bool = True  # once it has a record; False while a video's frames are still coming


def stamp_of(path: Path) -> str | None:
    with suppress(OSError):
        status = path.stat()
        return f"{status.st_size:x}-{status.st_mtime_ns:x}-{status.st_ctime_ns:x}"
    return None


class Journal:
    """Owns a run folder: a context manager that holds its lock."""

    def __init__(self, out: Path | None, header: dict[str, Any], overwrite: bool) -> None:
        self._files = ExitStack()
        self.folder = out or Path("runs")
        self._spans: dict[str, tuple[int, ...]] = {}  # where a key's lines start and end, for those kept from before
        self._unfinished: set[str] = set()
        self.dropped = 0
        try:
            with self._writing():
                self.folder = out or claim.new_numbered_folder()
                claim.earlier_header(self.folder)
                self.scratch = self.folder / _PRIVATE
                self.scratch.mkdir(parents=True, exist_ok=True)
                claim.lock(self._files.enter_context((self.scratch / "lock").open("ab")), self.folder)
                self.earlier = claim.earlier_header(self.folder)
            changes = [] if self.earlier is None or overwrite else claim.differences(self.earlier, header)
            if changes:
                listed = "; ".join(changes[:4]) + (f"; and {len(changes) - 4} more" if changes[4:] else "")
                raise UsageError(
                    f"{self.folder} holds a run with other settings: {listed}\npass --overwrite, or another --out"
                )
        except BaseException:
            self._files.close()
            raise
        self._header, self._overwrite = header, overwrite
        self._ledger_path = self.scratch / "ledger.jsonl"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._files.close()

    def start(self, expected: Callable[[str], Entry | None]) -> None:
        """Keep what an earlier run finished for sources that are still `expected` as they were, and remove the rest."""
        with self._writing():
            for partial in self.scratch.glob(f".*{PARTIAL_SUFFIX}"):
                partial.unlink()
            entries = {entry.key: entry for entry in self._read_ledger()}
            good = set()
            for key, entry in entries.items():
                now = None if self._overwrite else expected(key)
                self.dropped += now is None and not self._overwrite
                if now and now.stamp and now[:3] == entry[:3] and (not entry.complete or self._has_picture(entry)):
                    good.add(key)
            if self._overwrite and self.earlier is not None:
                # Before the header changes, so that no crash can pass old records off as the new settings'.
                write_atomically(self.folder / RECORDS, b"", self.scratch)
            self._write_header(self._header, finished=False)
            (self.folder / REPORT).unlink(missing_ok=True)
            self._keep_records(good)
            for key, entry in entries.items():
                if key not in self._spans and entry.picture is not None:
                    self._remove_picture(entry.picture)
            self._unfinished |= {key for key in self._spans if not entries[key].complete}
            write_atomically(self._ledger_path, b"".join(_line(entries[key]) for key in self._spans), self.scratch)
            self._ledger = self._files.enter_context(self._ledger_path.open("ab", buffering=0))
            self._records = self._files.enter_context((self.folder / RECORDS).open("ab", buffering=0))

    def is_unrelated(self, keys: Container[str]) -> bool:
        """Whether there are earlier results, and none of them for these keys."""
        shared = {entry.key in keys for entry in self._read_ledger()}
        return shared == {False}

    def is_done(self, key: str) -> bool:
        return key in self._spans and key not in self._unfinished

    def earlier_records(self, key: str) -> Iterator[Record]:
        return map(parse_record, _lines_at(self.folder / RECORDS, self._spans.get(key, ())))

    def note(self, entry: Entry) -> None:
        with self._writing():
            _append(self._ledger, _line(entry))

    def picture_path(self, name: str) -> Path:
        """Return where a picture goes, with its folder made."""
        path = self.folder / PICTURES / name
        with self._writing():
            if not self._is_inside(path):
                raise UsageError(f"{path.parent} leads out of the run folder; remove the link, or choose another --out")
            path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def add(self, record: Record, entry: Entry | None = None, picture: bytes | None = None) -> None:
        if entry is not None:
            path = None if entry.picture is None else self.picture_path(entry.picture)
            # Ours were removed at the start. Each source has its own name, unless the file system ignores case.
            if path is not None and os.path.lexists(path):
                raise UsageError(f"{path} is in the way, and is not this picture's; move it, or choose another --out")
            self.note(entry)
        with self._writing():
            if entry is not None and path is not None and picture is not None:
                write_atomically(path, picture, self.scratch)
            _append(self._records, record_line(record).encode() + b"\n")

    def finish(self, header: dict[str, Any]) -> None:
        """Put the records in order, and write the report."""
        path = self.folder / RECORDS
        with self._writing():
            self._records.close()
            self._ledger.close()
            if self._spans:
                spans = _index(path, lambda record: True)
                with atomic_writer(path, self.scratch) as ordered:
                    ordered.writelines(_lines_at(path, (at for key in sorted(spans) for at in spans[key])))
            if self._spans or any(not entry.complete for entry in self._read_ledger()):
                entries = {entry.key: entry for entry in self._read_ledger()}
                write_atomically(
                    self._ledger_path, b"".join(_line(entries[key]) for key in sorted(entries)), self.scratch
                )
            with path.open("rb") as records, atomic_writer(self.folder / REPORT, self.scratch) as report:
                report.writelines(report_block(parse_record(line)).encode() for line in records)
            self._write_header(header, finished=True)

    def _write_header(self, header: dict[str, Any], finished: bool) -> None:
        text = json.dumps({"format": FORMAT, "finished": finished, **header}, indent=1)
        write_atomically(self.folder / HEADER, text.encode() + b"\n", self.scratch)

    def _read_ledger(self) -> Iterator[Entry]:
        with suppress(FileNotFoundError), self._ledger_path.open("rb") as file:
            for line in file:
                with suppress(ValueError, TypeError):  # a torn last line
                    entry = Entry(*json.loads(line))
                    if isinstance(entry.key, str) and isinstance(entry.picture, str | None):
                        yield entry

    def _keep_records(self, keys: set[str]) -> None:
        path = self.folder / RECORDS
        spans = _index(path, lambda record: record.image in keys and record.error is None) if keys else {}
        with atomic_writer(path, self.scratch) as kept:
            for key in sorted(spans):
                start = kept.tell()
                kept.writelines(_lines_at(path, spans[key]))
                self._spans[key] = start, kept.tell()

    def _has_picture(self, entry: Entry) -> bool:
        path = self.folder / PICTURES / (entry.picture or "")
        return entry.picture is None or (path.is_file() and path.stat().st_size > 0)

    def _is_inside(self, path: Path) -> bool:
        return Path(os.path.realpath(path.parent)).is_relative_to(Path(os.path.realpath(self.folder), PICTURES))

    def _remove_picture(self, name: str) -> None:
        path = self.folder / PICTURES / name
        if self._is_inside(path) and not path.is_dir():
            path.unlink(missing_ok=True)
            with suppress(OSError):  # at the first folder that is not empty
                for parent in PurePosixPath(name).parents:
                    (self.folder / PICTURES / parent).rmdir()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cure = "what was finished is kept, and the same command goes on" if hasattr(self, "_records") else None
            raise UsageError(
                f"cannot write to {self.folder}: {error.strerror}; {cure or 'choose another --out'}"
            ) from error


def _line(entry: Entry) -> bytes:
    return json.dumps(entry).encode() + b"\n"


def _append(file: BinaryIO, line: bytes) -> None:
    while line:  # a write may stop short when the disk fills
        line = line[file.write(line) :]


def _index(path: Path, wanted: Callable[[Record], bool]) -> dict[str, tuple[int, ...]]:
    """Return for each key the starts and ends of its runs of whole, sound lines."""
    spans: dict[str, tuple[int, ...]] = {}
    end = 0
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            start, end = end, end + len(line)
            with suppress(ValueError):
                if line.endswith(b"\n") and wanted(record := parse_record(line)):
                    before = spans.get(record.image, ())
                    spans[record.image] = (*before[:-1], end) if before[-1:] == (start,) else (*before, start, end)
    return spans


def _lines_at(path: Path, spans: Iterable[int]) -> Iterator[bytes]:
    edges = iter(spans)
    with path.open("rb") as file:
        for start, end in zip(edges, edges, strict=True):
            file.seek(start)
            while file.tell() < end and (line := file.readline()):
                yield line
