"""Stream what a filter keeps of each record, for `select` and `count`."""

from array import array
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, compress, pairwise, starmap
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from detpost.arrays import Floats
from detpost.core.box_json import rows_with_further_labels
from detpost.core.boxes import centres_of
from detpost.core.detections import Detections
from detpost.core.documents import Count, Finite
from detpost.core.iterators import in_batches
from detpost.core.record import Record, title_of
from detpost.core.suffixes import is_video
from detpost.core.text import counted
from detpost.core.tracks import NO_TRACK, SAME_CLASS
from detpost.data.coverage import Gap
from detpost.data.dataset import Dataset
from detpost.data.filter import Filter
from detpost.errors import FormatError, Notice, log, warn
from detpost.runs.records import parse_line, read_lines

_BATCH = 128
_MOST_NAMED = 20  # images with one kind of gap
_UNNAMED_REGION = ("",)


class ScannedBox(Struct, gc=False):
    label: str
    box: tuple[float, float, float, float]
    track: int | None
    passes: bool  # the filter's classes and thresholds
    regions: tuple[str, ...]  # those that it is in. "" stands for any of them, or for the whole image if there are none


class ScannedRecord(Struct, gc=False):
    image: str
    frame: int | None
    time: float | None
    taken: str | None
    labels: list[str]  # the best label of each box that passes
    gap: Notice | None  # why there may be more such boxes
    size_wh: tuple[int, int]  # 0 where it is not stated
    boxes: Sequence[ScannedBox] = ()  # only where the scan was asked for them

    @property
    def title(self) -> str:
        return title_of(self.image, self.frame)

    @property
    def failed(self) -> bool:
        return self.gap is not None and self.gap.code == Gap.FAILED


class _StoredClass(Struct, gc=False):
    class_id: Count


class _StoredLabel(_StoredClass, gc=False):
    score: Finite


class _StoredBox(Struct, gc=False):
    box: tuple[Finite, Finite, Finite, Finite]
    class_id: Count
    score: Finite
    label: str | None = None
    track: Count | None = None
    interpolated: bool = False
    detected_as: _StoredClass | None = None
    also: Sequence[_StoredLabel] | None = None


class _ListedLine(Struct, gc=False):
    """What a scan needs of a run's line. Skipping shapes and `below` halves the time to parse it."""

    image: str
    detections: list[_StoredBox] | None = None
    error: str | None = None
    frame: Count | None = None
    time: float | None = None
    taken: str | None = None
    capped: bool = False
    invalid: Count = 0
    cut_off_at: Finite = 0.0
    width: Count | None = None
    height: Count | None = None


class _WholeLine(_ListedLine, gc=False):
    below: list[_StoredBox] | None = None


class Scan:
    """Iterate once. A video's frames come together. It also keeps count of the images that have no sure answer."""

    def __init__(
        self,
        dataset: Dataset,
        box_filter: Filter,
        with_boxes: bool = False,
        by_region: bool = False,
        any_label: bool = False,
    ) -> None:
        """With `any_label`, a box also passes by a further label, or by the model's class if its track has another."""
        self.dataset = dataset
        self._any_label = any_label
        self._filter = box_filter
        self._conf = box_filter.lowest_applied
        self._with_boxes = with_boxes or by_region
        self._regions = box_filter.region.by_name() if by_region and box_filter.region else {}
        self._decoder = msgspec.json.Decoder(_WholeLine if box_filter.reaches_below else _ListedLine, strict=False)
        self._gap_counts: dict[str, int] = {}
        self._repeated_hashes: set[int] = set()

    @property
    def region_names(self) -> list[str]:
        """The regions that are told apart."""
        return list(self._regions)

    @property
    def failed(self) -> int:
        """The number of images that failed in the run, or that were reported."""
        return sum(self._gap_counts.values())

    @property
    def complete(self) -> bool:
        return self.dataset.coverage.finished and not self.failed and not self._repeated_hashes

    @property
    def is_in_order(self) -> bool:
        """Whether each image's records are sure to come together, as in a run that detpost finished."""
        return self.dataset.is_sorted_stream or (bool(self.dataset.header) and self.dataset.coverage.finished)

    def was_repeated(self, image: str) -> bool:
        """Tell, after iterating, whether an image had several records."""
        return hash((image, None)) in self._repeated_hashes

    def report(self, gap: Notice, message: str) -> None:
        """Count an image whose answer is not sure, and warn of the first few for each reason."""
        count = self._gap_counts[gap.code] = self._gap_counts.get(gap.code, 0) + 1
        if count <= _MOST_NAMED or gap.code == Gap.FAILED:
            warn(Notice(gap.code, f"{message}: {gap}"))
        elif count == _MOST_NAMED + 1:
            warn(Notice(gap.code, f"further images are not named for this reason: {gap}"))

    def __iter__(self) -> Iterator[ScannedRecord]:
        key_hashes = array("q")
        for record in self._with_frames_together():
            key_hashes.append(hash((record.image, record.frame)))
            if record.gap is not None and record.failed:
                self.report(record.gap, f"{record.title} failed in the run")
            yield record
        if not key_hashes and self.dataset.coverage.finished:
            raise FormatError(f"{self.dataset.path} holds no records")
        sorted_hashes = np.sort(key_hashes)
        repeats = sorted_hashes[1:][np.diff(sorted_hashes) == 0].tolist()
        self._repeated_hashes = set(repeats)
        if repeats:
            log.warning("%s of an image that has one already; each is counted", counted(len(repeats), "record"))

    def _with_frames_together(self) -> Iterator[ScannedRecord]:
        run = self.dataset.run
        lines: Iterator[_ListedLine]
        if run is None or run.info.needs_migration:
            lines = map(_as_line, self.dataset)
        else:
            lines = read_lines(run.path, self._parse, not run.finished)
        records = chain.from_iterable(map(self._scanned, in_batches(lines, _BATCH)))
        return records if self.is_in_order else _videos_last(records)

    def _parse(self, text: bytes) -> _ListedLine:
        """Decode with msgspec, since Python's parser would take as long as all the rest of a scan."""
        try:
            line: _ListedLine = self._decoder.decode(text)
            if line.detections is not None or line.error is not None:
                return line
        except (ValueError, RecursionError, msgspec.DecodeError):
            pass
        # msgspec refuses the lone surrogates of a name that is not UTF-8. The full parser reads those, and says what
        # is wrong with any other line.
        return msgspec.convert(parse_line(text), _WholeLine, from_attributes=True)

    def _scanned(self, lines: list[Any]) -> list[ScannedRecord]:
        """Filter many lines at once: arrays for each record would take most of the time."""
        box_filter, names, coverage = self._filter, self.dataset.names, self.dataset.coverage
        with_below = box_filter.reaches_below
        parts = [part or () for line in lines for part in (line.detections, line.below if with_below else None)]
        boxes, sizes = list(chain.from_iterable(parts)), list(map(len, parts))
        labels = [box.label or names.get(box.class_id) or str(box.class_id) for box in boxes]
        passes = self._passes(boxes, sizes)
        regions = self._regions_of(boxes)
        kept = passes
        if box_filter.region is not None:
            kept = [is_passing and bool(inside) for is_passing, inside in zip(passes, regions, strict=True)]
        scanned_boxes = []
        if self._with_boxes:
            corners, tracks = [box.box for box in boxes], [box.track for box in boxes]
            scanned_boxes = list(map(ScannedBox, labels, corners, tracks, passes, regions))

        records = []
        for line, (start, end) in zip(lines, pairwise([0, *accumulate(sizes)][::2]), strict=True):
            size_wh = line.width or 0, line.height or 0
            record = ScannedRecord(line.image, line.frame, line.time, line.taken, [], None, size_wh)
            if line.error is None:
                record.labels = list(compress(labels[start:end], kept[start:end]))
                record.boxes = scanned_boxes[start:end]
                # Scores bear on a cap only at another threshold than the run's own.
                scores = [box.score for box in boxes[start:end] if not box.interpolated] if with_below else ()
                record.gap = coverage.output_gap(line, scores, self._conf)
            else:
                record.gap = Notice(Gap.FAILED, line.error)
            records.append(record)
        return records

    def _passes(self, boxes: list[_StoredBox], sizes: list[int]) -> list[bool]:
        """Apply the classes and thresholds. `sizes` alternates between a record's listed boxes and those below."""
        if self._filter.classes is None and not self._filter.reaches_below:
            return [True] * len(boxes)
        scores = np.array([box.score for box in boxes], float)
        listed = np.tile([True, False], len(sizes) // 2).repeat(sizes)
        passing = self._filter.passes_labels(scores, np.array([box.class_id for box in boxes], int), listed)
        if self._any_label:
            detected = np.array([(box.detected_as or box).class_id for box in boxes], int)
            passing = passing | self._filter.passes_labels(scores, detected, listed)
            rows = np.array([row for row, box in enumerate(boxes) for _ in box.also or ()], int)
            further = [label for box in boxes for label in box.also or ()]
            scores = np.array([label.score for label in further], float)
            class_ids = np.array([label.class_id for label in further], int)
            passing[rows[self._filter.passes_labels(scores, class_ids, listed[rows])]] = True
        passes: list[bool] = passing.tolist()
        return passes

    def _regions_of(self, boxes: list[_StoredBox]) -> list[tuple[str, ...]]:
        if self._filter.region is None:
            return [_UNNAMED_REGION] * len(boxes)
        corners: Floats = np.fromiter(chain.from_iterable([box.box for box in boxes]), float).reshape(-1, 4)
        centres = centres_of(corners)
        regions: list[tuple[str, ...]] = [()] * len(boxes)
        for name, region in (self._regions or {"": self._filter.region}).items():
            for row in np.flatnonzero(region.holds(centres)).tolist():
                regions[row] += (name,)
        return regions


def _videos_last(records: Iterator[ScannedRecord]) -> Iterator[ScannedRecord]:
    of_videos = []
    for record in records:
        if record.frame is not None or (record.failed and is_video(record.image)):
            of_videos.append(record)
        else:
            yield record
    yield from sorted(of_videos, key=lambda record: (record.image, record.frame is None, record.frame))


def _as_line(record: Record) -> _WholeLine:
    """Put another format's record in the form that a run's lines are parsed to."""
    found = record.detections
    about = record.error, record.frame, record.time, record.taken, found.capped, found.invalid, found.cut_off_at
    return _WholeLine(
        record.image, _stored_boxes(found), *about, record.width, record.height, _stored_boxes(record.below)
    )


def _stored_boxes(found: Detections) -> list[_StoredBox]:
    if not len(found):
        return []
    tracks = [None if track == NO_TRACK else track for track in found.track_ids.tolist()]
    columns = found.boxes.tolist(), found.class_ids.tolist(), found.scores.tolist(), found.labels
    outvoted = [SAME_CLASS] * len(found) if found.tracks is None else found.tracks.detected_as.tolist()
    detected_as = [None if class_id == SAME_CLASS else _StoredClass(class_id) for class_id in outvoted]
    boxes = list(map(_StoredBox, *columns, tracks, found.interpolated.tolist(), detected_as))
    for row in rows_with_further_labels(found):
        boxes[row].also = list(starmap(_StoredLabel, found.also(row)))
    return boxes
