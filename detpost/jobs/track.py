"""Copy a run into a new one, with the boxes of its videos joined into tracks."""

import os
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import chain, groupby
from math import inf
from numbers import Real
from pathlib import Path
from typing import NamedTuple, Unpack

from msgspec import structs

from detpost.core.box_json import as_stored
from detpost.core.files import real_path
from detpost.core.keys import key_problem
from detpost.core.keywords import public
from detpost.core.record import Record
from detpost.core.suffixes import is_video
from detpost.data.coverage import Gap, Guess
from detpost.data.dataset import Dataset
from detpost.drawing.style import Style, StyleOptions, style_of
from detpost.errors import UsageError, log
from detpost.formats.load import LoadOptions, load_with
from detpost.jobs.progress import Progress, unwatched
from detpost.jobs.run_checks import warn_of_new_folder, warn_of_no_effect, warn_of_unused_style
from detpost.jobs.tracked_video import FrameReading, TrackedVideo
from detpost.runs import claim
from detpost.runs.header import CardInfo, RunHeader, SettingsInfo
from detpost.runs.image_names import annotated_name
from detpost.runs.journal import Journal
from detpost.runs.layout import LEDGER
from detpost.runs.ledger import Entry, digest_of, read_ledger
from detpost.runs.records import RecordLine, parse_line, read_lines
from detpost.runs.run import IMAGES, RECORDS, Run, read_run
from detpost.runs.sources import Sources
from detpost.runs.tally import Tally
from detpost.runs.write import seen_from_run, with_output
from detpost.runs.written import written
from detpost.settings import MAX_PIXELS, PathLike, check_count, optional_path
from detpost.tracking.video import DEFAULT_FPS, check_sampling, track_video

_GUESSES_THAT_MOVE_BOXES = Guess.CORNER_OR_CENTRE, Guess.COLUMN_ORDER


class TrackOptions(LoadOptions, StyleOptions, total=False):
    pass


@public
def track(
    run: Run | PathLike,
    out: PathLike | None = None,
    *,
    fps: float | None = None,
    no_images: bool = False,
    overwrite: bool = False,
    max_pixels: int = MAX_PIXELS,
    progress: Progress = unwatched,
    **options: Unpack[TrackOptions],
) -> Run:
    """Join the boxes of each video into tracks, and return the new run that is saved in `out`. No model is loaded.

    `run` may also be another tool's results. `fps` is for frames that have no times.
    """
    folder = optional_path(out)
    check_count("max_pixels", max_pixels)
    if fps is not None and not (isinstance(fps, Real) and 0 < fps < inf):
        raise UsageError(f"--fps must be a number of frames a second above 0, not {fps!r}")
    warn_of_new_folder(folder, overwrite=overwrite)
    style: Style | None = style_of(options)
    source = _survey(load_with(run, options))
    _check(source, folder, fps)
    if no_images or not source.dataset.info.drawing.images:
        warn_of_unused_style(options, "no video is drawn with --no-images, or for a run without images")
        style = None

    root = source.dataset.source_root
    sources = None if root is None else Sources(root.absolute(), source.keys)
    header = _header(source.dataset, style, sources, folder)
    if folder is not None:
        _check_folder(folder, header, sources, overwrite)
    tally = Tally()
    # Tracking holds no work of a model's, so an earlier attempt is replaced and not continued.
    with Journal(folder, header, True, sources) as journal:
        journal.start({})
        copy = _Copy(source.dataset, header, journal, sources, style, fps or DEFAULT_FPS, max_pixels)
        with closing(copy.write(source.records, tally)) as records:
            deque(progress(records, total=source.total), maxlen=0)
        journal.finish(header)
    tally.folder = journal.folder
    tally.warn_of_losses(header.settings.max_det or 0)
    tally.log_summary()
    return read_run(journal.current_name)


class _Source(NamedTuple):
    dataset: Dataset
    records: Iterable[Record]  # sorted by key
    keys: list[str]
    total: int
    has_frames: bool
    has_all_times: bool
    rates: Mapping[str, float | None]  # of the videos that may be sampled, in frames a second; None without times


def _survey(dataset: Dataset) -> _Source:
    """Read the records once, without keeping them unless they must be sorted."""
    lines: Iterable[Record | RecordLine] = dataset
    if dataset.run is not None:
        lines = read_lines(dataset.run.path, parse_line, not dataset.run.finished)
    keys, total, previous = set(), 0, ("", -inf)
    is_sorted, has_frames, has_all_times = True, False, True
    rates = {}
    for line in lines:
        if line.frame:
            rates[line.image] = line.frame / line.time if line.time else None
        key = line.image, inf if line.frame is None else line.frame
        is_sorted &= previous <= key
        previous = key
        keys.add(line.image)
        total += 1
        has_frames |= line.frame is not None
        has_all_times &= line.frame is None or line.time is not None or line.error is not None
    records = dataset if is_sorted else sorted(dataset, key=lambda record: record.key)
    return _Source(dataset, records, sorted(keys), total, has_frames, has_all_times, rates)


def _check(source: _Source, out: Path | None, fps: float | None) -> None:
    dataset = source.dataset
    if not source.has_frames:
        raise UsageError(
            f"{dataset.path} holds no frame of a video, so there is nothing to track; for photos, see "
            "`detpost count --by event`, and for numbered frames, `detpost export --to mot` and then track that file"
        )
    for guess in dataset.coverage.guesses:
        if guess.code in _GUESSES_THAT_MOVE_BOXES:
            raise UsageError(f"a run cannot be built on a guess: {guess}", code=Gap.GUESSED)
    for key, rate in source.rates.items():
        check_sampling(key, dataset.coverage.every, rate or fps or DEFAULT_FPS)
    if not dataset.coverage.has_scores:
        log.warning("%s has no scores, so every box is taken to be sure", dataset.path)
    dataset.warn_if_empty_omitted()
    if fps is None and not source.has_all_times:
        log.warning("%s states no frame rate, so %g a second is assumed; see --fps", dataset.path, DEFAULT_FPS)
    elif fps is not None and source.has_all_times:
        warn_of_no_effect("fps", "the frames have their own times")
    origin = _folder_or_file(dataset).resolve()
    if out is not None and origin in (real_path(out), real_path(out) / RECORDS):
        raise UsageError(f"{out} is what would be tracked, and is never changed; choose another --out")


def _folder_or_file(dataset: Dataset) -> Path:
    return dataset.run.path.parent if dataset.run is not None and dataset.header else dataset.path


def _header(dataset: Dataset, style: Style | None, sources: Sources | None, out: Path | None) -> RunHeader:
    header = dataset.info
    if not dataset.header:
        names = [dataset.names.get(class_id, "") for class_id in range(max(dataset.names, default=-1) + 1)]
        searched = dataset.coverage.searched
        classes = None if searched is None else sorted(searched)
        settings = SettingsInfo(conf=dataset.conf, classes=classes, every=dataset.coverage.every)
        header = RunHeader(card=CardInfo(names=names or None), settings=settings, doubt=_doubt(dataset, sources))
    place = structs.replace(header.sources, from_run=None)  # it leads from the other folder
    if sources is not None:
        place = with_output(header, style, sources, out).sources
        place = structs.replace(place, count=header.sources.count or place.count)
    origin = _folder_or_file(dataset)
    return structs.replace(
        with_output(header, style, None, out),
        finished=dataset.coverage.finished,
        sources=place,
        records=None,
        tracked=True,
        tracked_from=seen_from_run(origin, out) or os.path.realpath(origin),
    )


def _doubt(dataset: Dataset, sources: Sources | None) -> str | None:
    """Return why results that are no run could not be blurred or called empty. Their tracks must not prove more."""
    gap = dataset.coverage.limits_gap()
    if gap is not None:
        return gap.message
    files = dataset.coverage.files
    for key in sources.keys if sources is not None else ():
        path = dataset.source_path(key)
        if files is not None and path is not None and files.are_older_than(path):
            return f"{key} is newer than the results that were tracked"
    return None


def _check_folder(out: Path, header: RunHeader, sources: Sources | None, overwrite: bool) -> None:
    """Refuse a folder that holds anything but an earlier result of the same command."""
    if sources is not None:
        claim.refuse_sources_inside(out / IMAGES, sources)
    earlier = claim.earlier_header(out, overwrite)
    if earlier is None or overwrite:
        return
    if earlier and earlier.get("tracked_from") != header.tracked_from:
        raise UsageError(f"{out} holds another run; pass --overwrite, or another --out")
    claim.refuse_other_settings(out, earlier, header)
    claim.refuse_edited_report(out, earlier)


@dataclass
class _Copy:
    dataset: Dataset
    header: RunHeader
    journal: Journal
    sources: Sources | None
    style: Style | None
    fps: float
    max_pixels: int

    def write(self, records: Iterable[Record], tally: Tally) -> Generator[Record, None, None]:
        """Store, report and yield the new run's records."""
        entries = {}
        if self.dataset.header:
            entries = {entry.key: entry for entry in read_ledger(_folder_or_file(self.dataset) / LEDGER)}
        else:
            records = map(_as_stored, records)
        for key, of_source in groupby(records, lambda record: record.image):
            entry = entries.get(key) or Entry(key, None, digest=self._trusted_digest(key))
            first = next(of_source)
            stored = self._photo if first.frame is None else self._video
            with closing(stored(chain([first], of_source), entry)) as results:  # noqa: B031
                for record in results:
                    self.journal.report(written(record))
                    tally.add(record)
                    yield record

    def _trusted_digest(self, key: str) -> str | None:
        """Other tools' results say nothing of their files, so those that the user pairs them with are trusted."""
        path = None if self.sources is None or self.dataset.header else self.dataset.source_path(key)
        return None if path is None else digest_of(path)

    def _photo(self, records: Iterator[Record], entry: Entry) -> Generator[Record, None, None]:
        image = None
        folder = _folder_or_file(self.dataset) / IMAGES
        if self.style is not None and entry.annotated and key_problem(folder, entry.annotated) is None:
            with suppress(OSError):
                image = (folder / entry.annotated).read_bytes()
        for record in records:
            with_texts = written(record, self.header.report_shapes)
            self.journal.add(with_texts, entry if image else entry._replace(annotated=None), image)
            yield with_texts

    def _video(self, records: Iterator[Record], entry: Entry) -> Generator[Record, None, None]:
        name, video = self._video_to_draw(entry.key)
        entry = entry._replace(annotated=name, annotated_digest=None)
        self.journal.note(entry._replace(complete=False))
        tracked = track_video(records, self.journal.scratch, self.fps, self.dataset.conf is not None)
        results = tracked if video is None else video.drawing(tracked)
        with self.journal.writing(), closing(tracked), closing(results):
            for record in results:
                with_texts = written(record, self.header.report_shapes)
                self.journal.add(with_texts)
                yield with_texts
        self.journal.note_video(entry)
        if video is not None and video.problem is not None:
            log.warning("%s is tracked, but not drawn: %s", entry.key, video.problem)

    def _video_to_draw(self, key: str) -> tuple[str | None, TrackedVideo | None]:
        """Return the annotated video's name and its writer, unless there is to be none."""
        if self.style is None or not is_video(key):
            return None, None
        path = self.dataset.source_path(key)
        if path is None:
            return None, None
        gap = self.dataset.coverage.source_gap(key, path)
        if gap is not None and gap.code in (Gap.SOURCE_MISSING, Gap.SOURCE_CHANGED):
            log.warning("%s is tracked, but not drawn: %s", key, gap)
            return None, None
        name = annotated_name(key, self.sources)
        target = self.journal.vacant_path(name)
        reading = FrameReading(self.header.levels, self.header.settings.every, self.max_pixels)
        return name, TrackedVideo(Path(path), target, self.journal.scratch, reading, self.style)


def _as_stored(record: Record) -> Record:
    below = as_stored(record.below) if len(record.below) else record.below
    return replace(record, detections=as_stored(record.detections), below=below)
