"""Cover the frames of a video in which the model missed an object, since one such frame is enough to show a face.

Boxes are matched from each frame to the next. Where a chain of boxes ends, and a similar one starts nearby soon after,
or the same track goes on, the whole way between the two is covered in the frames between. Each chain is also continued
a little at both ends. Frames are counted as they were run, so the rules are the same with --every.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import chain
from math import ceil
from typing import NamedTuple

import numpy as np

from detpost.arrays import Floats
from detpost.core.boxes import centres_of
from detpost.core.detections import Detections
from detpost.core.record import Record, concatenate
from detpost.core.tracks import NO_TRACK
from detpost.data.match import greedy_pairs

_USUAL_RATE = 25  # frames a second; at a higher rate, the next two limits grow with it
_HELD_FRAMES = 6
_LONGEST_GAP = 60  # frames
_SPEED_ERROR = 0.1  # so a box on a curve grows by this share of its distance from the straight way
_FARTHEST = 8  # box sizes, across a gap; one box size a frame at most
_SIZE_RATIO = 2.5  # between two boxes of one object
_GROWTH = 0.1  # what each frame of a gap adds to that ratio, for an object that comes nearer or moves away


class _End(NamedTuple):
    """The first or the last box of a chain."""

    frame: int
    box: Floats
    class_id: int
    track: int
    outward: Floats  # how far each edge moves with each frame beyond the chain


def gap_boxes(records: Sequence[Record], every: int) -> list[list[Floats]]:
    """Return for each frame the boxes that cover its gaps. One in `every` frames of the video was run."""
    frames = [record.detections for record in records]
    pace = _pace(records)
    firsts, lasts = _chain_ends(frames)
    extra: list[list[Floats]] = [[] for _ in frames]
    for ends, direction in (firsts, -1), (lasts, 1):
        for end in ends:
            for steps in range(1, min(round(_HELD_FRAMES * pace), len(frames)) + 1):
                frame = end.frame + direction * steps
                if 0 <= frame < len(frames):
                    # Half a frame more, since the speed is only an estimate.
                    extra[frame] += _way(end.box, end.box + end.outward * (steps + 0.5))
    for last, first in chain(_gaps(lasts, firsts, every, round(_LONGEST_GAP * pace)), _gaps_in_tracks(lasts, firsts)):
        way = _way(last.box, first.box)
        for frame in range(last.frame + 1, first.frame):
            extra[frame] += way
        for frame, box in chain(_curve(last, first), _sharp_turn(last, first)):
            extra[frame].append(box)
    return extra


def with_gap_boxes(found: Detections, boxes: Sequence[Floats], size_wh: Sequence[int]) -> Detections:
    """Add a frame's `gap_boxes`, cut to the frame."""
    if not boxes:
        return found
    clipped = np.unique(np.clip(boxes, 0, np.tile(size_wh, 2)), axis=0)
    return concatenate([found, Detections.of(clipped, np.ones(len(clipped)), np.zeros(len(clipped), int))])


def _pace(records: Sequence[Record]) -> float:
    """Return how many times faster than usual the frames follow one another, and at least 1."""
    times = [record.time for record in records if record.time is not None]
    seconds = max(times, default=0) - min(times, default=0)
    return max((len(times) - 1) / seconds / _USUAL_RATE, 1) if seconds else 1


def _chain_ends(frames: Sequence[Detections]) -> tuple[list[_End], list[_End]]:
    """Return the chains' first boxes and their last ones, each in the order of the frames."""
    firsts, lasts = [], []
    previous_rows: dict[int, int] = {}
    for frame, found in enumerate(frames):
        next_rows = _matches(found, frames[frame + 1]) if frame + 1 < len(frames) else {}
        columns = found.boxes.astype(float), found.class_ids.tolist(), found.track_ids.tolist()
        for row, (box, class_id, track) in enumerate(zip(*columns, strict=True)):
            if row not in previous_rows:
                inner = frames[frame + 1].boxes[next_rows[row]] if row in next_rows else box
                firsts.append(_End(frame, box, class_id, track, _shift(inner, box)))
            if row not in next_rows:
                inner = frames[frame - 1].boxes[previous_rows[row]] if row in previous_rows else box
                lasts.append(_End(frame, box, class_id, track, _shift(inner, box)))
        previous_rows = {next_row: row for row, next_row in next_rows.items()}
    return firsts, lasts


def _matches(found: Detections, following: Detections) -> dict[int, int]:
    """Pair the rows of two frames one to one, the nearest first."""
    distances = _distances(found.boxes[:, None], following.boxes[None])
    is_near = (distances <= 1) & (found.class_ids[:, None] == following.class_ids[None])
    return greedy_pairs(*np.argwhere(is_near)[distances[is_near].argsort(kind="stable")].T)


def _gaps(lasts: Sequence[_End], firsts: Sequence[_End], every: int, longest: int) -> Iterator[tuple[_End, _End]]:
    """Link each chain's end to its likeliest continuation, and each start to its likeliest origin."""
    for last in lasts:
        first = _likeliest(last, _within(firsts, last.frame + 2, last.frame + 1 + longest), every)
        if first is not None:
            yield last, first
    for first in firsts:
        origin = _likeliest(first, _within(lasts, first.frame - 1 - longest, first.frame - 2), every)
        if origin is not None:
            yield origin, first


def _gaps_in_tracks(lasts: Sequence[_End], firsts: Sequence[_End]) -> Iterator[tuple[_End, _End]]:
    """Link each chain's end to the next chain of its track, however much later that starts."""
    starts: dict[int, list[_End]] = {}
    for first in firsts:
        if first.track != NO_TRACK:
            starts.setdefault(first.track, []).append(first)
    for last in lasts:
        for first in _within(starts.get(last.track, ()), last.frame + 1, firsts[-1].frame)[:1]:
            yield last, first


def _within(ends: Sequence[_End], first_frame: int, last_frame: int) -> Sequence[_End]:
    start = bisect_left(ends, first_frame, key=lambda end: end.frame)
    return ends[start : bisect_right(ends, last_frame, key=lambda end: end.frame)]


def _likeliest(end: _End, candidates: Sequence[_End], every: int) -> _End | None:
    """Return the candidate that lies nearest to where the object was, or to where it was heading."""
    if not candidates:
        return None
    boxes = np.array([other.box for other in candidates])
    elapsed = np.abs([other.frame - end.frame for other in candidates])
    from_place = _distances(end.box, boxes)
    from_course = _distances(end.box + end.outward * elapsed[:, None], boxes)
    is_reachable = (from_place <= np.minimum(elapsed * every, _FARTHEST)) | (from_course <= 2)
    # A model that loses an object often changes its label too, so another class only counts against a candidate.
    is_other_class = np.array([other.class_id != end.class_id for other in candidates])
    costs = np.minimum(from_place, from_course) + elapsed / _LONGEST_GAP + is_other_class
    costs[~is_reachable] = np.inf
    if is_reachable.any():
        return candidates[int(costs.argmin())]
    # Only as a last resort, since any large box lies near a small one when measured by its own size.
    is_grown = (_distances(end.box, boxes, _SIZE_RATIO + _GROWTH * elapsed * every) <= 1) & ~is_other_class
    return candidates[int(np.where(is_grown, elapsed, np.inf).argmin())] if is_grown.any() else None


def _distances(boxes: Floats, others: Floats, size_ratio: float | Floats = _SIZE_RATIO) -> Floats:
    """Return the distance of the centres in box sizes, or infinity if the sizes are too different for one object."""
    sizes, other_sizes = _sizes(boxes), _sizes(others)
    larger = np.maximum(sizes, other_sizes)
    distances = np.linalg.norm(_shift(boxes, others)[..., :2], axis=-1) / larger
    return np.where(larger <= size_ratio * np.minimum(sizes, other_sizes), distances, np.inf)


def _sizes(boxes: Floats) -> Floats:
    return np.asarray(np.abs(boxes[..., 2:] - boxes[..., :2]).max(axis=-1, initial=1))


def _shift(start: Floats, end: Floats) -> Floats:
    """Return how far the centre moves, as an offset for all four edges."""
    return np.tile(centres_of(end - start), 2)


def _curve(last: _End, first: _End) -> Iterator[tuple[int, Floats]]:
    """Yield a box for each frame of a gap, on the cubic curve that leaves and reaches its ends at their speeds."""
    frames = first.frame - last.frame
    reach = frames / 3
    controls = np.array([last.box, last.box + last.outward * reach, first.box + first.outward * reach, first.box])
    share = np.arange(1, frames)[:, None] / frames
    weights = np.array([1, 3, 3, 1]) * share ** np.arange(4) * (1 - share) ** np.arange(4)[::-1]
    boxes = weights @ controls
    swing = np.abs(boxes - (last.box + share * (first.box - last.box))).max(axis=1, keepdims=True)
    return enumerate(boxes + _SPEED_ERROR * swing * [-1, -1, 1, 1], last.frame + 1)


def _sharp_turn(last: _End, first: _End) -> Iterator[tuple[int, Floats]]:
    """Yield a box for each frame of a gap along the straight courses of its ends, if those meet within it."""
    frames = first.frame - last.frame
    elapsed = np.arange(1, frames)[:, None]
    onward, backward = last.box + last.outward * elapsed, first.box + first.outward * (frames - elapsed)
    distances = _distances(onward, backward)
    if distances.min(initial=np.inf) > 1:
        return iter(())
    turn = distances.argmin()
    boxes = np.where(elapsed <= elapsed[turn], onward, backward)
    error = np.abs(_shift(onward[turn], backward[turn])).max()
    return enumerate(boxes + error * np.array([-1, -1, 1, 1]), last.frame + 1)


def _way(start: Floats, end: Floats) -> list[Floats]:
    """Return boxes that cover every place on the straight way from one box to another."""
    length = np.abs(_shift(start, end)).max() / max(_sizes(start), _sizes(end))
    stops = np.linspace(start, end, max(ceil(length), 1) + 1).reshape(-1, 2, 2)
    corners = np.concatenate([stops[:-1], stops[1:]], axis=1)
    return list(np.concatenate([corners.min(axis=1), corners.max(axis=1)], axis=1))
