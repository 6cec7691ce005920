"""Put the tracks into a video's records, and fill their short gaps with interpolated boxes."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import inf
from typing import NamedTuple

import numpy as np

from detpost.arrays import BOX_DECIMALS, Floats
from detpost.core.detections import Detections, report_order
from detpost.core.record import Record, concatenate
from detpost.core.tracks import NO_TRACK, SAME_CLASS, TrackColumns, with_best_class

LONGEST_FILL = 2.0  # seconds between two boxes of a track


class _Filled(NamedTuple):
    track: int
    class_id: int
    score: float
    box: Floats


class _Frame(NamedTuple):
    """A frame that waits for the boxes that fill its gaps. Its rows are the listed boxes, and then the others."""

    record: Record
    time: float
    track_ids: list[int]
    class_ids: list[int]  # of the tracks
    filled: list[_Filled]

    def box_and_score(self, row: int) -> tuple[Floats, float]:
        found = self.record.detections
        if row >= len(found):
            found, row = self.record.below, row - len(found)
        return found.boxes[row], found.scores[row]


class Filler:
    """Give it the records in order. It holds back as many as a gap that is filled may span."""

    def __init__(self, names: Mapping[int, str], interval: float) -> None:
        self._names = names
        self._longest_fill = max(LONGEST_FILL, 2.5 * interval)  # a single missed frame is always filled
        self._waiting: deque[_Frame] = deque()
        self._previous: set[int] = set()  # the tracks in the latest frame
        self._lost: dict[int, _Frame] = {}  # for a track that is not, the waiting frame that had it last

    def add(self, record: Record, time: float, track_ids: list[int], class_ids: list[int]) -> Iterator[Record]:
        """Take a frame, and yield the earlier ones that are final."""
        frame = _Frame(record, time, track_ids, class_ids, [])
        self._note_tracks(frame)
        self._waiting.append(frame)
        while self._waiting[0].time < time - self._longest_fill:
            yield _with_tracks(self._waiting.popleft(), self._names)

    def add_failed(self, record: Record) -> None:
        frame = _Frame(record, -inf, [], [], [])
        self._note_tracks(frame)
        self._waiting.append(frame)

    def finish(self) -> Iterator[Record]:
        return (_with_tracks(frame, self._names) for frame in self._waiting)

    def _note_tracks(self, frame: _Frame) -> None:
        present = set(frame.track_ids) - {NO_TRACK}
        if present == self._previous:
            return
        for track in self._previous - present:
            self._lost[track] = self._waiting[-1]
        earliest = frame.time - self._longest_fill
        self._lost = {track: last for track, last in self._lost.items() if last.time >= earliest}
        for track in sorted(present & self._lost.keys()):
            self._fill(track, self._lost.pop(track), frame)
        self._previous = present

    def _fill(self, track: int, before: _Frame, after: _Frame) -> None:
        row = after.track_ids.index(track)
        start, start_score = before.box_and_score(before.track_ids.index(track))
        end, end_score = after.box_and_score(row)
        for frame in reversed(self._waiting):
            if frame is before:
                break
            if frame.record.error is None:
                box = start + (end - start) * (frame.time - before.time) / (after.time - before.time)
                frame.filled.append(_Filled(track, after.class_ids[row], min(start_score, end_score), box))


def _with_tracks(frame: _Frame, names: Mapping[int, str]) -> Record:
    """List every box of a track, under the track's class. A listed box that is in no track stays as it is."""
    record = frame.record
    if not frame.filled and max(frame.track_ids, default=NO_TRACK) == NO_TRACK:
        return record
    original, below = record.detections, record.below
    parts = [original, below] if len(below) else [original]
    if frame.filled:
        _, filled_classes, scores, boxes = zip(*frame.filled, strict=True)
        parts.append(Detections.of(np.round(boxes, BOX_DECIMALS), scores, filled_classes))
    found = concatenate(parts) if len(parts) > 1 else original

    track_ids = np.array(frame.track_ids + [box.track for box in frame.filled])
    class_ids = np.array(frame.class_ids + [box.class_id for box in frame.filled])
    rows = np.arange(len(track_ids))
    is_tracked, is_interpolated = track_ids != NO_TRACK, rows >= len(frame.track_ids)
    is_below = (rows >= len(original)) & ~is_interpolated
    is_outvoted = is_tracked & (class_ids != found.class_ids)
    detected_as = np.where(is_outvoted, found.class_ids, SAME_CLASS)
    has_outvoted = is_outvoted.any()
    top_classes = found.top_classes
    if has_outvoted:
        top_classes = with_best_class(top_classes, np.where(is_outvoted, class_ids, found.class_ids))
    tracks = TrackColumns(track_ids, is_interpolated, is_below, detected_as)
    found = replace(
        found,
        top_classes=top_classes,
        names=names,
        tracks=tracks,
        capped=original.capped,
        invalid=original.invalid,
        cut_off_at=original.cut_off_at,
    )
    if len(parts) > 1 or has_outvoted:
        order = report_order(found.boxes, found.scores, found.class_ids)
        found = found[order[(is_tracked | ~is_below)[order]]]
    if len(below):
        below = below[~is_tracked[is_below]]
    # A new record, since a `Written` one would keep its old texts.
    size_wh = record.width, record.height
    return Record(record.image, *size_wh, found, below, frame=record.frame, time=record.time, taken=record.taken)
