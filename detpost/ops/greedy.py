"""Exact greedy non-maximum suppression in NumPy, without a Python loop over boxes.

Boxes are taken in rounds. A sweep along x lists the few pairs that can overlap enough, and the greedy rule is then
solved on those pairs. The cost follows the number of such pairs, not the square of the number of boxes.
"""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from detpost.core.detections import Floats, Ints

_FIRST_ROUND = 2048
_SMALLEST_ROUND = 64
# A round with more pairs than this is cut down: in a dense crowd its first boxes suppress most of the others.
_PAIR_BUDGET = 150_000

_Windows: TypeAlias = tuple[Ints, Ints]  # for each box, its first partner and how many follow


def suppress(
    boxes: Floats, iou: float, groups: Ints | None = None, rows: Ints | None = None, enough: int | None = None
) -> Ints:
    """Return the ascending indices that survive among finite float32 boxes, which are sorted best first.

    Only boxes of one group suppress each other, and never two of one row. The work may stop early once `enough`
    rows have survived; what is returned is then the start of the full answer.
    """
    if len(boxes) < 2:
        return np.arange(len(boxes))
    sweep = _Sweep(boxes, iou, groups, rows)
    kept = np.empty(0, np.intp)
    start, size = 0, _FIRST_ROUND
    while start < len(boxes):
        fresh = np.arange(start, min(start + size, len(boxes)))
        survivors = sweep.survivors(kept, fresh, may_refuse=size > _SMALLEST_ROUND)
        if survivors is None:
            size //= 4
            continue
        kept = np.concatenate([kept, survivors])
        start += size
        size = max(min(size * 2, _FIRST_ROUND), len(kept))
        if enough is not None and len(kept if rows is None else np.unique(rows[kept])) >= enough:
            break
    return kept


class _Sweep:
    def __init__(self, boxes: Floats, iou: float, groups: Ints | None, rows: Ints | None) -> None:
        self._iou = np.float32(iou)
        self._rows = rows
        self._columns = np.empty((5, len(boxes)), np.float32)
        self._columns[:4] = boxes.T
        left, top, right, bottom, area = self._columns
        np.multiply(right - left, bottom - top, out=area)
        self._left = left.astype(np.float64)
        # A box that starts further right than this cannot overlap enough. The margin covers float32 rounding.
        self._reach = self._left + np.maximum(right - self._left, 0) * (1.0001 - iou)
        if groups is not None:
            # Only the sweep sees the groups laid side by side; overlaps come from the untouched coordinates.
            shift = groups * (4 * (float(np.abs(boxes).max()) + 1))
            self._left += shift
            self._reach += shift

    def survivors(self, kept: Ints, fresh: Ints, may_refuse: bool) -> Ints | None:
        """Return the fresh boxes that survive, or None if they make too many pairs."""
        fresh = self._by_left(fresh)
        if len(kept):
            kept = self._by_left(kept)
            _, after = self._overlapping(kept, fresh, self._windows(kept, fresh))
            before, _ = self._overlapping(fresh, kept, self._windows(fresh, kept))
            fresh = fresh[~np.isin(fresh, np.concatenate([after, before]))]
        first = np.arange(1, len(fresh) + 1)
        counts = self._left[fresh].searchsorted(self._reach[fresh], "right") - first
        if may_refuse and counts.sum() > _PAIR_BUDGET:
            return None
        one, other = self._overlapping(fresh, fresh, (first, counts))
        alive = np.zeros(len(self._left), bool)
        alive[fresh] = True
        return _resolve(alive, np.minimum(one, other), np.maximum(one, other)).nonzero()[0]

    def _by_left(self, indices: Ints) -> Ints:
        return indices[self._left[indices].argsort()]

    def _windows(self, sources: Ints, targets: Ints) -> _Windows:
        lefts = self._left[targets]
        first = lefts.searchsorted(self._left[sources])
        return first, lefts.searchsorted(self._reach[sources], "right") - first

    def _overlapping(self, sources: Ints, targets: Ints, windows: _Windows) -> tuple[Ints, Ints]:
        first, counts = windows
        partners = (first - counts.cumsum() + counts).repeat(counts)
        partners += np.arange(len(partners))
        other = targets.take(partners)
        a = self._columns.take(sources, axis=1).repeat(counts, axis=1)
        b = self._columns.take(other, axis=1)
        sides = np.minimum(a[2:4], b[2:4], out=a[2:4])
        sides -= np.maximum(a[:2], b[:2], out=a[:2])
        np.maximum(sides, np.float32(0), out=sides)
        shared = sides[0] * sides[1]
        hits = (shared / (a[4] + b[4] - shared) > self._iou).nonzero()[0]
        one, other = sources.repeat(counts).take(hits), other.take(hits)
        if self._rows is None:
            return one, other
        apart = self._rows[one] != self._rows[other]
        return one[apart], other[apart]


def _resolve(alive: NDArray[np.bool_], better: Ints, worse: Ints) -> NDArray[np.bool_]:
    """Apply the greedy rule to overlapping pairs: a box that nothing threatens is kept, and its victims fall."""
    while len(better):
        safe = alive.copy()
        safe[worse] = False
        alive[worse[safe.take(better)]] = False
        undecided = (alive.take(better) & alive.take(worse)).nonzero()[0]
        better, worse = better.take(undecided), worse.take(undecided)
    return alive
