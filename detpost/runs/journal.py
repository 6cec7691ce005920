"""A run folder while it is written.

For each source, the ledger first notes the source's stamp and the image's name; then the image appears, whole; then
the record is appended. So wherever the process dies, a record means finished work, and every image of ours is known.
A video is noted as incomplete, gets its records one by one and then its MP4, and is noted again as complete.
"""

import errno
import json
import os
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, Self

from detpost.core.files import PARTIAL_SUFFIX, atomic_writer, write_atomically
from detpost.core.record import Record
from detpost.core.suffixes import is_video
from detpost.errors import UsageError
from detpost.runs import claim
from detpost.runs.header import FORMAT, RunHeader, parse_header
from detpost.runs.ledger import Entry, ledger_lines, lost_entries, read_ledger
from detpost.runs.records import parse_record, record_line
from detpost.runs.report import report_block
from detpost.runs.run import HEADER, IMAGES, RECORDS, REPORT
from detpost.runs.sources import LEDGER, Sources

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


class Journal:
    """Owns a run folder: a context manager that holds its lock."""

    def __init__(self, out: Path | None, header: RunHeader, overwrite: bool) -> None:
        self._files = ExitStack()
        self.folder = out or Path("runs")
        self._spans: dict[str, tuple[int, ...]] = {}  # where a key's lines start and end, for those kept from before
        self._unfinished: set[str] = set()
        self.kept_frames: Counter[str] = Counter()  # how many records each video has from before
        self.dropped = 0
        try:
            with self.writing():
                self.folder = out or claim.new_numbered_folder()
                claim.earlier_header(self.folder)
                self.scratch = self.folder / LEDGER.parent
                self.scratch.mkdir(parents=True, exist_ok=True)
                claim.lock(self.scratch / "lock", self.folder, self._files)
                self._stored = claim.earlier_header(self.folder)
            if self._stored is not None and not overwrite:
                claim.refuse_other_settings(self.folder, self._stored, header)
        except BaseException:
            self._files.close()
            raise
        self.earlier = parse_header(self._stored or {})
        self._header, self._overwrite = header, overwrite
        self._ledger_path = self.folder / LEDGER

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._files.close()

    def start(self, expected: Callable[[str], Entry | None], header: RunHeader | None = None) -> None:
        """Keep what an earlier run finished for sources that are still `expected` as they were, and remove the rest."""
        with self.writing():
            for partial in self.scratch.glob(f".*{PARTIAL_SUFFIX}"):
                partial.unlink()
            entries = self._earlier_entries()
            good = set()
            for key, entry in entries.items():
                now = None if self._overwrite else expected(key)
                self.dropped += now is None and not self._overwrite
                if now and now.stamp and now[:3] == entry[:3] and (is_video(key) or self._has_image(entry)):
                    good.add(key)
            if self._overwrite and self._stored is not None:
                self._write_header(self._stored, finished=False)
                # Before the header changes, so that no crash can pass old records off as the new settings'.
                write_atomically(self.folder / RECORDS, b"", self.scratch)
            self._write_header((header or self._header).to_dict(), finished=False)
            (self.folder / REPORT).unlink(missing_ok=True)
            self._keep_records(good)
            for key, count in self.kept_frames.items():
                if not (entries[key].complete and entries[key].frames == count and self._has_image(entries[key])):
                    self._unfinished.add(key)
                    entries[key] = entries[key]._replace(complete=False)
            for key, entry in entries.items():
                if not self.is_done(key) and entry.annotated is not None:
                    self._remove_image(entry.annotated)
            self._write_ledger(entries[key] for key in self._spans)
            self._ledger = self._files.enter_context(self._ledger_path.open("ab", buffering=0))
            self._records = self._files.enter_context((self.folder / RECORDS).open("ab", buffering=0))

    def is_unrelated(self, keys: Container[str]) -> bool:
        """Tell whether there are earlier results, and none for these keys."""
        shared = {key in keys for key in self._earlier_entries()}
        return shared == {False}

    def refuse_other_sources(self, sources: Sources) -> None:
        """Refuse sources that would drop every earlier result."""
        root = None if self._overwrite else self.earlier.sources.root
        if root and root != str(sources.root) and self.is_unrelated(sources):
            raise UsageError(
                f"{self.folder} holds a run of other pictures, from {root}; pass --overwrite, or another --out"
            )

    def refuse_detected(self) -> None:
        """Refuse to replace a model's run with that of `post`."""
        if self._stored and not self._overwrite and any(entry.stamp for entry in read_ledger(self._ledger_path)):
            raise UsageError(f"{self.folder} holds a run that `detect` made; pass --overwrite, or another --out")

    def is_done(self, key: str) -> bool:
        return key in self._spans and key not in self._unfinished

    def earlier_records(self, key: str) -> Iterator[Record]:
        return map(parse_record, _lines_at(self.folder / RECORDS, self._spans.get(key, ())))

    def note(self, entry: Entry) -> None:
        with self.writing():
            _append(self._ledger, ledger_lines([entry]))

    def image_path(self, name: str) -> Path:
        """Return where an image goes, with its folder made."""
        path = self.folder / IMAGES / name
        with self.writing():
            if not self._is_inside(path):
                raise UsageError(f"{path.parent} leads out of the run folder; remove the link, or choose another --out")
            path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def vacant_path(self, name: str) -> Path:
        """Return `image_path`, which must be free."""
        if os.path.lexists(path := self.image_path(name)):
            raise UsageError(f"{path} is in the way, and is not this video's; move it, or choose another --out")
        return path

    def add(self, record: Record, entry: Entry | None = None, annotated: bytes | None = None) -> None:
        if entry is not None:
            path = None if entry.annotated is None else self.image_path(entry.annotated)
            # Ours were removed at the start. Each source has its own name, unless the file system ignores case.
            if path is not None and os.path.lexists(path) and not _holds(path, annotated):
                raise UsageError(f"{path} is in the way, and is not this picture's; move it, or choose another --out")
            self.note(entry)
        with self.writing():
            if entry is not None and path is not None and annotated is not None:
                write_atomically(path, annotated, self.scratch)
            _append(self._records, record_line(record).encode() + b"\n")

    def finish(self, header: RunHeader) -> None:
        """Put the records in order, and write the report."""
        path = self.folder / RECORDS
        with self.writing():
            self._records.close()
            self._ledger.close()
            if self._spans:
                spans = _index(path, lambda record: True)
                with atomic_writer(path, self.scratch) as ordered:
                    ordered.writelines(_lines_at(path, (at for key in sorted(spans) for at in spans[key])))
            if self._spans or any(not entry.complete for entry in read_ledger(self._ledger_path)):
                entries = {entry.key: entry for entry in read_ledger(self._ledger_path)}
                self._write_ledger(entries[key] for key in sorted(entries))
            with path.open("rb") as records, atomic_writer(self.folder / REPORT, self.scratch) as report:
                report.writelines(report_block(parse_record(line)).encode() for line in records)
            self._write_header(header.to_dict(), finished=True)

    def _write_header(self, header: dict[str, Any], finished: bool) -> None:
        text = json.dumps({"format": FORMAT, "finished": finished, **header} | {"finished": finished}, indent=1)
        write_atomically(self.folder / HEADER, text.encode() + b"\n", self.scratch)

    def _write_ledger(self, entries: Iterable[Entry]) -> None:
        write_atomically(self._ledger_path, ledger_lines(entries), self.scratch)

    def _earlier_entries(self) -> dict[str, Entry]:
        with self.writing():
            entries = {entry.key: entry for entry in read_ledger(self._ledger_path)}
            with_images = bool(self.earlier.drawing.images)
            if lost := lost_entries(self.folder / RECORDS, entries, with_images):
                entries |= lost
                self._write_ledger(entries.values())  # while the records that told of them are still there
        return entries

    def _keep_records(self, keys: set[str]) -> None:
        path = self.folder / RECORDS

        def is_kept(record: Record) -> bool:
            if record.image not in keys or record.error is not None:
                return False
            if record.frame is None:
                return True
            # New frames are appended, so only those before the first gap can stay.
            if follows := record.frame == self.kept_frames[record.image] * self._header.settings.every:
                self.kept_frames[record.image] += 1
            return follows

        spans = _index(path, is_kept) if keys else {}
        with atomic_writer(path, self.scratch) as kept:
            for key in sorted(spans):
                start = kept.tell()
                kept.writelines(_lines_at(path, spans[key]))
                self._spans[key] = start, kept.tell()

    def _has_image(self, entry: Entry) -> bool:
        path = self.folder / IMAGES / (entry.annotated or "")
        return entry.annotated is None or (path.is_file() and path.stat().st_size > 0)

    def _is_inside(self, path: Path) -> bool:
        return Path(os.path.realpath(path.parent)).is_relative_to(Path(os.path.realpath(self.folder), IMAGES))

    def _remove_image(self, name: str) -> None:
        path = self.folder / IMAGES / name
        if self._is_inside(path) and not path.is_dir():
            with suppress(FileNotFoundError, NotADirectoryError):
                path.unlink()
            for parent in PurePosixPath(name).parents:
                try:
                    (self.folder / IMAGES / parent).rmdir()
                except OSError as error:  # mostly not empty, or gone already
                    if error.errno in _DISK_FULL:
                        raise

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Turn a failure to write into advice."""
        try:
            yield
        except OSError as error:
            resumable = hasattr(self, "_records") or error.errno in _DISK_FULL
            cure = "what was finished is kept, and the same command goes on" if resumable else "choose another --out"
            raise UsageError(f"cannot write to {self.folder}: {error.strerror}; {cure}") from error


def _holds(path: Path, content: bytes | None) -> bool:
    return (
        content is not None and path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content
    )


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
