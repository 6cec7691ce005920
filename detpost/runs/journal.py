"""A run folder while it is written.

For each source, the ledger first notes the source's stamp and the image's name; then the image appears, whole; then
the record is appended. So wherever the process dies, a record means finished work, and every image of ours is known.
A video is noted as incomplete, gets its records one by one and then its MP4, and is noted again as complete.
Finished work that leaves the run is set aside first, and is taken from there only once the run holds it again.
"""

import json
import os
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import cache, cached_property
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, Self

from detpost.core.files import atomic_writer, sha256_of, write_atomically
from detpost.core.keys import key_problem
from detpost.core.record import Record
from detpost.core.text import counted, first_few
from detpost.errors import UsageError, log
from detpost.runs import claim
from detpost.runs.header import FORMAT, RunHeader, parse_header
from detpost.runs.layout import LEDGER
from detpost.runs.ledger import Entry, digest_of, digest_of_bytes, ledger_lines, lost_entries, read_ledger
from detpost.runs.migration import migrate_file
from detpost.runs.output_folder import OutputFolder, refuse_blurred_folder
from detpost.runs.pending import PENDING, Pending, checksum_of, read_pending
from detpost.runs.records import parse_record, record_line
from detpost.runs.resume import Reuse, grown, is_superseded, is_unreachable, keys_of, reusable, spelled_like
from detpost.runs.run import DEFAULT_PARENT, HEADER, IMAGES, RECORDS, REPORT
from detpost.runs.sources import Sources
from detpost.runs.work import Aside, Spans, Work, index_records, lines_at, work_in
from detpost.runs.written import Written
from detpost.settings import PathLike


class Journal:
    """A context manager that holds a run's folder. Call `plan`, `start`, then `add` and `report`, and `finish`."""

    def __init__(self, out: Path | None, header: RunHeader, overwrite: bool, sources: Sources | None = None) -> None:
        self._header = header
        self._overwrite = overwrite
        self._sources = sources
        self.kept_frames: Counter[str] = Counter()  # how many records each video has from before
        self._spans: dict[str, Spans] = {}  # where a key's lines are, for those kept from before
        self._unfinished_videos: set[str] = set()
        self._last_key = ""
        self._in_order = True
        self._image_folder: tuple[str | None, str] = None, ""  # the last that was checked: its name, and its path
        self._record_count = 0
        self._reported: BinaryIO | None = None  # see `keep_reported`
        self._failed_keys: set[str] = set()
        with ExitStack() as held:
            self._output = self._claim(out, held)
            self.folder = self._output.path  # as the user gave it
            self.path = self._output.root  # absolute
            self.scratch = self._output.scratch
            with self.writing():
                self._stored = claim.earlier_header(self.folder, overwrite)
                if self._stored is not None and not overwrite:
                    claim.refuse_other_settings(self.folder, self._stored, header)
                    claim.refuse_edited_report(self.folder, self._stored)
                self.earlier = parse_header(self._stored or {})
                if self.earlier.needs_migration and not overwrite and (self.path / RECORDS).exists():
                    migrate_file(self.path / RECORDS, self.earlier, self.scratch)
                self._aside = Aside(self.path, self.scratch)
                self._read_earlier()
            self._held = held.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._held.close()

    @property
    def current_name(self) -> Path:
        """The folder as the user gave it, which names the run in reports, unless the working directory has changed."""
        return self.folder if self.folder.resolve() == self.path.resolve() else self.path

    def writing(self) -> AbstractContextManager[None]:
        """Write only to the folder that the run started in, and turn a failure into advice."""
        return self._output.writing()

    def _claim(self, out: Path | None, held: ExitStack) -> OutputFolder:
        if self._header.drawing.images:
            refuse_blurred_folder(out or DEFAULT_PARENT)
        if out is None:
            return claim.numbered_folder(self._header, self._sources, held)
        folder = OutputFolder(out)
        with folder.writing():
            claim.earlier_header(out, self._overwrite)  # so that nothing is created in a folder that is refused
        return held.enter_context(folder)

    @property
    def _root(self) -> Path | None:
        return None if self._sources is None else self._sources.root

    def _read_earlier(self) -> None:
        entries = {entry.key: entry for entry in read_ledger(self.path / LEDGER)}
        lost = lost_entries(self.path / RECORDS, entries, bool(self.earlier.drawing.images))
        if lost:
            entries |= lost
            self._write_ledger(entries.values())  # while the records that they come from are still there
        self._entries = {key: entry for key, entry in entries.items() if self._stays_inside(entry)}
        place = self.earlier.sources
        respelled = cache(self._respelled)
        self._earlier_root = respelled(place.likeliest_root(self.path, next(iter(self._entries), "")))
        self.work: list[Work] = []  # the oldest first
        if not self._overwrite:
            every = self._header.settings.every
            self.work += (replace(work, root=respelled(work.root)) for work in self._aside.load(every))
            self.work += work_in(self.path / RECORDS, self._entries, self.path / IMAGES, self._earlier_root, every)
        # After a power cut, there may be images of ours that the ledger does not list.
        is_whole = self._stored and self.earlier.finished and len(entries) >= (place.count or 0)
        self._may_displace = self._overwrite and self._stored is not None and not is_whole

    def _stays_inside(self, entry: Entry) -> bool:
        return not (key_problem(self.path, entry.key) or key_problem(self.path, entry.annotated or ""))

    def _respelled(self, root: Path | None) -> Path | None:
        return spelled_like(root, self._root) if root and self._root else root

    def plan(self, add: bool) -> tuple[Sources, dict[str, Reuse]]:
        """Return the run's sources, and the earlier work that need not be done again."""
        assert self._sources is not None
        if not add:
            self.refuse_other_sources("--add or --overwrite")
            return self._sources, reusable(self.work, self._sources)
        finished_keys = {work.entry.key for work in self.work if not work.aside}
        failed = []
        if self._earlier_root is not None:
            failed = [self._earlier_root / key for key in self._entries.keys() - finished_keys]
        pending = read_pending(self.path)
        sources, kept = grown(self.work, failed, self._sources_of(pending), self._sources)
        if pending is None and not self.earlier.finished:
            self._refuse_unknown_rest(sources)
        self._sources = sources
        return sources, kept

    def _sources_of(self, pending: Pending | None) -> Sources | None:
        if pending is None:
            return None
        keys = [key for key in pending.keys if not key_problem(self.path, key)]
        root = self._respelled(pending.place.likeliest_root(self.path, next(iter(keys), "")))
        return None if root is None else Sources(root, keys)

    def _refuse_unknown_rest(self, sources: Sources) -> None:
        """Refuse to add to an interrupted run that does not list the sources it had yet to run."""
        count = self.earlier.sources.count or 0
        is_same_command = sources.root == self._earlier_root and len(sources) == count
        if len(self._entries) < count and not is_same_command:
            raise UsageError(f"{self.folder} holds an unfinished run; repeat its command to finish it, and then --add")

    def refuse_other_sources(self, flags: str) -> None:
        """Refuse sources that have nothing to do with the run: that is mostly a slip. `flags` would allow them."""
        sources, root = self._sources, self._earlier_root
        if sources is None or self._overwrite or root in (None, sources.root) or not self._entries:
            return
        keys = chain(self._entries, *(keys_of(work, sources.root) for work in self.work))
        if not any(key in sources for key in keys):
            raise UsageError(f"{self.folder} holds a run of other images, from {root}; pass {flags}, or another --out")

    def refuse_detected(self) -> None:
        """Refuse to replace a model's run with that of `post`."""
        if self._stored and not self._overwrite and any(entry.stamp for entry in self._entries.values()):
            raise UsageError(f"{self.folder} holds a run that `detect` made; pass --overwrite, or another --out")

    def start(self, kept: Mapping[str, Reuse], header: RunHeader | None = None) -> list[Work]:
        """Make the run hold `kept`. Return the finished work that has left it, and is now set aside."""
        header = header or self._header
        staying = {key: reuse for key, reuse in kept.items() if reuse.is_in_place}
        with self.writing():
            self._refuse_edited_images(staying)
            self._write_pending(kept, header)
            if self._stored is not None:
                self._write_header(self._stored, finished=False)
            (self.path / REPORT).unlink(missing_ok=True)
            leaving = (work for work in self.work if not work.aside and work.entry.key not in staying)
            moved = {work: self._set_aside(work) for work in leaving}
            if self._overwrite:
                self._aside.clear()
            # Before the header changes, so that no crash can pass old records off as the new settings' or sources'.
            if self._stored is not None:
                self._keep_only(staying)
            self._write_header(header.to_dict(), finished=False)
            self._open_files()
            for key, (work, entry) in kept.items():
                if key not in staying:
                    self._bring_back(moved.pop(work, work), entry)
                self.kept_frames[key] = work.frames
                if not entry.complete:
                    self._unfinished_videos.add(key)
        self.work.clear()
        self._entries.clear()
        return list(moved.values())

    def _leaving_images(self, staying: Mapping[str, Reuse]) -> Iterator[tuple[str, Entry]]:
        """Yield the annotated files that will be set aside or removed, by their names in the run's folder."""
        for key, entry in self._entries.items():
            if entry.annotated is not None and not (key in staying and staying[key].entry.complete):
                yield f"{IMAGES}/{entry.annotated}", entry

    def _refuse_edited_images(self, staying: Mapping[str, Reuse]) -> None:
        """A file that was saved over one of ours is the user's. It is not even set aside, where it would be pruned."""
        leaving = self._leaving_images(staying)
        edited = [name for name, entry in leaving if self._output.holds(name) and _is_edited(self.path / name, entry)]
        if edited:
            raise UsageError(
                f"{self.folder} holds files that were changed since the run wrote them, and would now be removed or "
                f"replaced: {first_few(edited)}; move them away, or choose another --out"
            )

    def _write_pending(self, kept: Mapping[str, Reuse], header: RunHeader) -> None:
        keys = self._sources.keys if self._sources else []
        due = [key for key in keys if key not in kept or not kept[key].entry.complete]
        write_atomically(self.path / PENDING, Pending(header.sources, due, checksum_of(keys)).to_bytes(), self.scratch)

    def _open_files(self) -> None:
        self._ledger = self._held.enter_context((self.path / LEDGER).open("ab", buffering=0))
        self._records = self._held.enter_context((self.path / RECORDS).open("ab", buffering=0))
        self._report_path = self._output.new_partial()
        self._report = self._held.enter_context(self._report_path.open("wb", buffering=0))
        self._output.advice = "what was finished is kept, and the same command goes on"

    def keep_reported(self) -> None:
        """Let the records that are reported replace the added ones when the run finishes, as tracked ones do."""
        with self.writing():
            self._reported = self._held.enter_context(self._output.new_partial().open("wb", buffering=0))

    def _set_aside(self, work: Work) -> Work:
        if work.image is not None and not self._output.holds(f"{IMAGES}/{work.entry.annotated}"):
            work = replace(work, image=None)  # a link leads to someone else's file
        return self._aside.put(work, self.earlier.sources)

    def _keep_only(self, staying: Mapping[str, Reuse]) -> None:
        with atomic_writer(self.path / RECORDS, self.scratch) as file:
            for key in sorted(staying):
                start = file.tell()
                file.writelines(staying[key].work.lines())
                self._spans[key] = start, file.tell()
        for name, _ in self._leaving_images(staying):
            self._output.remove(name)
        self._write_ledger(staying[key].entry for key in self._spans)

    def _bring_back(self, work: Work, entry: Entry) -> None:
        target = None
        if entry.annotated and entry.complete and work.image:
            target = self.vacant_path(entry.annotated)
        self.note(entry)
        start = self._records.tell()
        for line in work.lines():
            if entry.key != work.entry.key:
                line = record_line(replace(parse_record(line), image=entry.key)).encode() + b"\n"
            _append(self._records, line)
        self._spans[entry.key] = start, self._records.tell()
        if target is not None and work.image is not None:
            Path(work.image).replace(target)
        self._aside.remove([work])

    def is_done(self, key: str) -> bool:
        return key in self._spans and key not in self._unfinished_videos

    def earlier_records(self, key: str) -> Iterator[Record]:
        return map(parse_record, lines_at(self.path / RECORDS, self._spans.get(key, ())))

    def note(self, entry: Entry) -> None:
        with self.writing():
            _append(self._ledger, ledger_lines([entry]))

    def note_video(self, entry: Entry) -> None:
        """Note a video once its MP4, if there is to be one, is in place."""
        digest = entry.annotated and digest_of(self.path / IMAGES / entry.annotated)
        self.note(entry._replace(annotated_digest=digest))

    def vacant_path(self, name: str, content: bytes | None = None) -> Path:
        """Return where an image goes, with its folder made. The place must be free, or hold `content` already."""
        with self.writing():
            path = self._output.make_place(f"{IMAGES}/{name}")
            # Ours were removed at the start. Each source has its own name, unless the file system ignores case.
            if not os.path.lexists(path) or _has_content(path, content):
                return path
            if not self._may_displace:
                shown = self.folder / IMAGES / name
                raise UsageError(f"{shown} is in the way, and is not this run's; move it, or choose another --out")
            target = self._displaced / name
            target.parent.mkdir(parents=True, exist_ok=True)
            path.replace(target)
        log.warning("files that were in the way of the damaged run are now in %s", self._displaced)
        return path

    @cached_property
    def _displaced(self) -> Path:
        return Path(tempfile.mkdtemp(prefix="displaced-", dir=self.scratch))

    def add(self, record: Written, entry: Entry | None = None, annotated: bytes | None = None) -> Spans:
        """Store a record, in any order, and return where its line is."""
        line = record.line.encode()
        with self.writing():
            path = self._place_for(entry.annotated, annotated) if entry and entry.annotated else None
            if entry is not None:
                entry = entry._replace(annotated_digest=digest_of_bytes(annotated) if annotated else None)
                _append(self._ledger, ledger_lines([entry]))
            if path is not None and annotated is not None:
                write_atomically(path, annotated, self.scratch)
            _append(self._records, line)
        self._in_order &= record.image >= self._last_key
        self._last_key = record.image
        end = self._records.tell()
        return end - len(line), end

    def _place_for(self, name: str, content: bytes | None) -> PathLike:
        """Return `vacant_path`, with a single system call if the previous image went to the same folder."""
        folder, _, file = name.rpartition("/")
        checked_folder, prefix = self._image_folder
        if folder == checked_folder and not os.path.lexists(prefix + file):
            return prefix + file
        path = self.vacant_path(name, content)
        self._image_folder = folder, f"{path.parent}{os.sep}"
        return path

    def record_at(self, span: Spans) -> Record:
        (line,) = lines_at(self.path / RECORDS, span)
        return parse_record(line)

    def report(self, record: Written) -> None:
        """Add a record to the report. Each of the run's comes here once, in order, those from before included."""
        try:
            _append(self._report, record.block.encode())
            if self._reported is not None:
                _append(self._reported, record.line.encode())
        except OSError:
            with self.writing():  # entered only now, as its check would cost a system call for each record
                raise
        self._record_count += 1
        if record.error is not None:
            self._failed_keys.add(record.image)

    def finish(self, header: RunHeader, prune: bool = False) -> None:
        """Put the records in order, and write the report. `prune` deletes the work that is set aside."""
        with self.writing():
            for file in (self._records, self._ledger, self._report):
                file.close()
            self._sort_files()
            if self._reported is not None:
                self._reported.close()
                Path(self._reported.name).replace(self.path / RECORDS)
            totals = {"records": self._record_count, "report_sha256": sha256_of(self._report_path)}
            self._report_path.replace(self.path / REPORT)
            aside = list(self._aside.load(header.settings.every))
            if prune:
                self._prune(aside)
            else:
                self._remove_superseded(aside)
            self._write_header(header.to_dict() | totals, header.finished)
            (self.path / PENDING).unlink(missing_ok=True)

    def _sort_files(self) -> None:
        """Leave the records and the ledger as an unbroken run would: sorted, and with one entry for each source."""
        records, ledger = self.path / RECORDS, self.path / LEDGER
        is_scattered = bool(self._spans) or not self._in_order
        if is_scattered:
            spans, _ = index_records(records)
            with atomic_writer(records, self.scratch) as ordered:
                ordered.writelines(lines_at(records, (offset for key in sorted(spans) for offset in spans[key])))
        if is_scattered or sum(not entry.complete for entry in read_ledger(ledger)):
            entries = {entry.key: entry for entry in read_ledger(ledger)}
            self._write_ledger(entries[key] for key in sorted(entries))

    def _prune(self, aside: list[Work]) -> None:
        assert self._sources is not None
        unreachable = [work for work in aside if is_unreachable(work, self._sources, self._failed_keys)]
        self._aside.clear(keep=unreachable)
        if unreachable:
            log.warning(
                "the work on %s is not pruned, as its source may only be out of reach, such as %s; "
                "if it is gone for good, remove its empty folder, link or line in the list",
                counted(len({work.source for work in unreachable}), "file"),
                unreachable[0].source,
            )

    def _remove_superseded(self, aside: list[Work]) -> None:
        finished = {}
        if aside:
            entries = read_ledger(self.path / LEDGER)
            finished = {entry.key: entry for entry in entries if entry.key not in self._failed_keys}
        self._aside.remove(work for work in aside if is_superseded(work, finished, self._root))

    def _write_header(self, header: dict[str, Any], finished: bool) -> None:
        text = json.dumps({"format": FORMAT, "finished": finished, **header} | {"finished": finished}, indent=1)
        write_atomically(self.path / HEADER, text.encode() + b"\n", self.scratch)

    def _write_ledger(self, entries: Iterable[Entry]) -> None:
        write_atomically(self.path / LEDGER, ledger_lines(entries), self.scratch)


def _is_edited(path: Path, entry: Entry) -> bool:
    if entry.annotated_digest is None or not path.is_file():
        return False
    return digest_of(path) != entry.annotated_digest and not claim.is_blank(path)


def _has_content(path: Path, content: bytes | None) -> bool:
    if content is None or not path.is_file():
        return False
    return path.stat().st_size == len(content) and path.read_bytes() == content


def _append(file: BinaryIO, line: bytes) -> None:
    while line:  # a write may stop short when the disk fills
        line = line[file.write(line) :]
