"""Track one video, in passes over a temporary file, so that memory does not grow with its length."""

import pickle
import tempfile
from collections import Counter, deque
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field, replace
from math import inf
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from detpost.arrays import Bools, Floats, Ints
from detpost.core.boxes import box_iou
from detpost.core.detections import BOX_DECIMALS, Detections
from detpost.core.record import Record, concatenate
from detpost.core.tracks import NO_TRACK, SAME_CLASS, TrackColumns, with_best_class
from detpost.errors import FormatError
from detpost.tracking.joining import Joiner, Verdicts
from detpost.tracking.linking import Linker, Sightings
from detpost.tracking.motion import places_of

DEFAULT_FPS = 30.0
LEAST_EVIDENCE = 0.3  # for a track, in seconds of sure boxes
LONGEST_FILL = 2.0  # seconds between two boxes of a track

_SURE_QUANTILE = 0.9  # of a video's listed scores; detectors differ in what a sure box scores
_WEAKEST = 0.1  # the share of that score under which a box is passed over
_EVIDENCE_POWER = 4
_LISTED_EVIDENCE = 0.15  # the least that a listed box gives, so that a weak object is kept if it stays in view
_LEAST_SURE_BOXES = 0.5  # where frames lie far apart, one good box is no flicker
_LONGEST_STEP = 0.25  # seconds; frames that lie further apart are taken as a time-lapse, and played faster
_SAME_OBJECT_IOU = 0.8  # for boxes of different classes, both of which NMS leaves


def track_video(
    records: Iterable[Record], scratch: Path | None = None, fps: float = DEFAULT_FPS
) -> Generator[Record, None, None]:
    """Yield a video's records with tracks, once all have been read. Those that were tracked before are tracked anew.

    `fps` gives the times of frames that have none. The temporary files go to `scratch`.
    """
    with tempfile.TemporaryFile(dir=scratch) as stored, tempfile.TemporaryFile(dir=scratch) as boxes:
        survey = _Survey(fps)
        for record in map(Record.as_detected, records):
            if record.error is None:
                _dump(survey.add(record), boxes)
            _dump(record, stored)
        with tempfile.TemporaryFile(dir=scratch) as fragments:
            verdicts = _associate(_loaded(boxes), survey, fragments)
            yield from _Filler(survey, verdicts).tracked(_loaded(stored), _loaded(fragments))


def _dump(item: object, file: IO[bytes]) -> None:
    pickle.dump(item, file, pickle.HIGHEST_PROTOCOL)


def _loaded(file: IO[bytes]) -> Iterator[Any]:
    end = file.tell()
    file.seek(0)
    while file.tell() < end:
        yield pickle.load(file)


@dataclass
class _Survey:
    """What has to be known of the whole video before its boxes can be linked."""

    fps: float
    frames: int = 0
    names: dict[int, str] = field(default_factory=dict)
    _scores: Counter[float] = field(default_factory=Counter)
    _intervals: Counter[float] = field(default_factory=Counter)
    _last_time: float = -inf

    def time_of(self, record: Record) -> float:
        return (record.frame or 0) / self.fps if record.time is None else record.time

    def add(self, record: Record) -> tuple[float, int, Floats]:
        """Return the frame's time, its number of listed boxes, and rows of box, score and class for all its boxes."""
        time = self.time_of(record)
        if not self._last_time < time < inf:
            raise FormatError(f"{record.title} is not later than the frame before it, so the video cannot be tracked")
        if self.frames:
            self._intervals[float(f"{time - self._last_time:.3g}")] += 1
        self.frames += 1
        self._last_time = time
        self._scores.update(record.detections.scores.round(4).tolist())
        parts = [record.detections, record.below] if len(record.below) else [record.detections]
        for part in parts:
            self.names.update(part.names)
        tables = [np.concatenate([part.boxes, part.top_scores[:, :1], part.top_classes[:, :1]], 1) for part in parts]
        return time, len(record.detections), np.concatenate(tables)

    @property
    def sure_score(self) -> float:
        return max(_quantile(self._scores, _SURE_QUANTILE, 1.0), 1e-4)

    @property
    def interval(self) -> float:
        """The usual time from one frame to the next."""
        return _quantile(self._intervals, 0.5, 1 / self.fps)


def _quantile(counts: Counter[float], share: float, default: float) -> float:
    if not counts:
        return default
    values, weights = zip(*sorted(counts.items()), strict=True)
    return float(np.quantile(values, share, weights=weights, method="inverted_cdf"))


def _associate(frames: Iterable[tuple[float, int, Floats]], survey: _Survey, fragments: IO[bytes]) -> Verdicts:
    """Store the fragment of each frame's boxes, and return what became of the fragments."""
    interval, sure_score = survey.interval, survey.sure_score
    step = min(interval, _LONGEST_STEP)
    # Evidence is counted in sure boxes. An object cannot be asked to outlast a very short video.
    least_evidence = min(max(LEAST_EVIDENCE / interval, _LEAST_SURE_BOXES), survey.frames / 3)
    linker = Linker()
    joiner = Joiner(linker, least_evidence)
    for time, listed, table in frames:
        boxes, class_ids = table[:, :4], table[:, 5].astype(int)
        strengths = np.minimum(table[:, 4] / sure_score, 1)
        evidence = np.maximum(strengths**_EVIDENCE_POWER, _LISTED_EVIDENCE)
        evidence[listed:] = 0
        used = np.flatnonzero((strengths > _WEAKEST) & ~_is_duplicate(boxes, table[:, 4], class_ids))
        frame = Sightings(
            time * step / interval, places_of(boxes[used]), class_ids[used], strengths[used], evidence[used]
        )
        numbers = np.full(len(table), -1)
        numbers[used], ended = linker.link(frame)
        joiner.add(ended, frame.time)
        _dump(numbers.tobytes(), fragments)
    return joiner.finish()


def _is_duplicate(boxes: Floats, scores: Floats, class_ids: Ints) -> Bools:
    """Mark the boxes that give another class to the object of a stronger box."""
    is_duplicate = np.zeros(len(boxes), bool)
    differs = class_ids[:, None] != class_ids
    if differs.any():
        # Boxes with such an IoU have their left edges close together.
        is_near = np.abs(boxes[:, None, 0] - boxes[:, 0]) < (boxes[:, 2] - boxes[:, 0]) * (1 - _SAME_OBJECT_IOU)
        first, second = np.nonzero(differs & is_near)
        weaker = np.where(
            (scores[first] < scores[second]) | ((scores[first] == scores[second]) & (first > second)), first, second
        )
        is_duplicate[weaker[box_iou(boxes[first], boxes[second]) > _SAME_OBJECT_IOU]] = True
    return is_duplicate


class _Filled(NamedTuple):
    track: int
    class_id: int
    score: float
    box: Floats


class _Frame(NamedTuple):
    """A frame that waits for the boxes that fill its gaps."""

    record: Record
    time: float
    found: Detections  # the listed boxes, and then the others
    track_ids: Ints
    class_ids: Ints  # of the tracks
    filled: list[_Filled]


class _Filler:
    """Puts the verdicts into the records, and fills the short gaps. It holds the frames of one such gap."""

    def __init__(self, survey: _Survey, verdicts: Verdicts) -> None:
        self._survey = survey
        # A box without a fragment has the number -1, and so gets these last entries.
        self._track_ids = np.append(verdicts.track_ids, NO_TRACK)
        self._class_ids = np.append(verdicts.class_ids, SAME_CLASS)
        self._longest_fill = max(LONGEST_FILL, 2.5 * survey.interval)  # one missed frame is always filled
        self._waiting: deque[_Frame] = deque()
        self._latest: dict[int, tuple[_Frame, int]] = {}  # by track, a waiting frame and a row

    def tracked(self, records: Iterable[Record], fragments: Iterator[bytes]) -> Iterator[Record]:
        for record in records:
            if record.error is not None:
                nothing = np.zeros(0, int)
                self._waiting.append(_Frame(record, -inf, record.detections, nothing, nothing, []))
                continue
            numbers = np.frombuffer(next(fragments), int)
            found = concatenate([record.detections, record.below]) if len(record.below) else record.detections
            time = self._survey.time_of(record)
            while self._waiting and time - self._waiting[0].time > self._longest_fill:
                yield self._release()
            self._add(_Frame(record, time, found, self._track_ids[numbers], self._class_ids[numbers], []))
        while self._waiting:
            yield self._release()

    def _add(self, frame: _Frame) -> None:
        for row, track in enumerate(frame.track_ids.tolist()):
            if track == NO_TRACK:
                continue
            latest = self._latest.get(track)
            if latest is not None and latest[0] is not self._waiting[-1]:
                self._fill(track, *latest, frame, row)
            self._latest[track] = frame, row
        self._waiting.append(frame)

    def _fill(self, track: int, before: _Frame, row_before: int, after: _Frame, row_after: int) -> None:
        start, end = before.found.boxes[row_before], after.found.boxes[row_after]
        score = min(before.found.scores[row_before], after.found.scores[row_after])
        for frame in reversed(self._waiting):
            if frame is before:
                break
            if frame.record.error is None:
                share = (frame.time - before.time) / (after.time - before.time)
                frame.filled.append(_Filled(track, after.class_ids[row_after], score, start + share * (end - start)))

    def _release(self) -> Record:
        frame = self._waiting.popleft()
        tracks = [track for track in frame.track_ids.tolist() if track != NO_TRACK]
        for track in tracks:
            if self._latest[track][0] is frame:
                del self._latest[track]
        return _with_tracks(frame, self._survey.names) if tracks or frame.filled else frame.record


def _with_tracks(frame: _Frame, names: dict[int, str]) -> Record:
    """List every box of a track, under the track's class. A listed box that is in no track stays as it is."""
    record, found = frame.record, frame.found
    is_tracked = frame.track_ids != NO_TRACK
    is_below = np.arange(len(found)) >= len(record.detections)
    is_outvoted = is_tracked & (frame.class_ids != found.class_ids)
    top_classes = found.top_classes
    if is_outvoted.any():
        top_classes = with_best_class(top_classes, np.where(is_outvoted, frame.class_ids, found.class_ids))
    detected_as = np.where(is_outvoted, found.class_ids, SAME_CLASS)
    columns = TrackColumns(frame.track_ids, np.zeros(len(found), bool), is_below, detected_as)
    listed, below = replace(found, top_classes=top_classes, names=names, tracks=columns), record.below
    if len(below):
        listed, below = listed[is_tracked | ~is_below], below[~is_tracked[is_below]]
    if frame.filled:
        tracks, class_ids, scores, boxes = zip(*frame.filled, strict=True)
        filled = Detections.of(np.round(boxes, BOX_DECIMALS), scores, class_ids)
        listed = concatenate([listed, filled.with_tracks(tracks, np.ones(len(tracks), bool))])
    original = record.detections
    listed = replace(listed, capped=original.capped, invalid=original.invalid, cut_off_at=original.cut_off_at)
    # A new record, since a `Written` one would keep its old texts.
    place = record.image, record.width, record.height
    return Record(*place, listed.in_report_order(), below, frame=record.frame, time=record.time, taken=record.taken)
