"""Pair the boxes of two sides, and say what became of each."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum

import numpy as np

from detpost.arrays import Bools, Floats, Ints
from detpost.core.boxes import box_iou
from detpost.data.box_table import BoxTable, overlapping
from detpost.data.match import best_pairs
from detpost.shapes.table import box_like

_NMS_MARGIN = 0.07  # an overlap this close under the NMS threshold may land on either side of it
_MOST_SWAPS = 0.15  # as a share of the pairs; more are a drift
_FEWEST_OF_A_GROUP = 3
_SAME_SIZE = 0.05  # pixels


class Kind(IntEnum):
    UNCHANGED = 0
    MOVED = 1
    RESCORED = 2
    RELABELLED = 3
    LOST = 4
    GAINED = 5
    FLICKER = 6
    SWAPPED = 7
    RESHAPED = 8

    @property
    def word(self) -> str:
        return self.name.lower()


SERIOUS = (Kind.LOST, Kind.GAINED, Kind.RELABELLED, Kind.MOVED, Kind.RESHAPED, Kind.RESCORED)
HARMLESS = (Kind.FLICKER, Kind.SWAPPED)


@dataclass(frozen=True)
class Rules:
    match_iou: float = 0.5
    box_tol: float = 2.0  # pixels
    box_share: float = 0.02  # of the box's side; the larger of the two tolerances counts
    score_tol: float = 0.05  # infinite if a side has no scores
    shape_tol: float = 0.1
    threshold: float | None = None  # None for each side's listed boxes
    by_class: Mapping[int, float] = field(default_factory=dict)  # for these common classes, in place of `threshold`
    box_step: float = 0.0  # the two formats' rounding, in pixels
    score_steps: tuple[float, float] = (0.0, 0.0)
    nms_iou: float | None = None  # where both sides are known to use the same
    may_swap: bool = True  # NMS may have chosen between neighbouring candidates
    flat_labels: bool = False  # a side lists a box's further labels as boxes of their own

    @property
    def compares_scores(self) -> bool:
        return math.isfinite(self.score_tol)

    @property
    def score_slack(self) -> float:
        return self.score_tol + sum(self.score_steps) / 2 + 1e-9

    @property
    def lowest_threshold(self) -> float | None:
        return min((conf for conf in (self.threshold, *self.by_class.values()) if conf is not None), default=None)

    def above(self, table: BoxTable, side: int) -> Bools:
        return table.above(self.threshold, self.score_steps[side], self.by_class)

    def moved(self, a: Floats, b: Floats) -> Bools:
        sides = np.tile(np.maximum(a[:, 2:] - a[:, :2], b[:, 2:] - b[:, :2]), 2)
        allowed = np.maximum(self.box_tol, self.box_share * sides) + self.box_step + 1e-9
        beyond: Bools = np.any(np.abs(a - b) > allowed, axis=1)
        return beyond

    def mirrored(self) -> "Rules":
        return replace(self, score_steps=(self.score_steps[1], self.score_steps[0]))


@dataclass(frozen=True, eq=False)
class Outcome:
    """One entry for each pair, and for each lone box above the threshold."""

    kinds: Ints
    a: Ints  # rows of A's table; -1 for no box
    b: Ints
    iou: Floats
    matched: Bools  # both boxes are above the threshold
    similarity: Floats | None = None  # of a matched pair's shapes, once they are measured; else NaN

    @classmethod
    def of_pairs(cls, count: int) -> "Outcome":
        """Return the outcome of two tables whose boxes agree row by row."""
        rows = np.arange(count)
        return cls(np.full(count, Kind.UNCHANGED), rows, rows, np.ones(count), np.ones(count, bool))

    def count(self, *kinds: Kind) -> int:
        return int(np.isin(self.kinds, kinds).sum())

    def serious_counts(self) -> dict[str, int]:
        """Count the kinds of serious change that occur."""
        return {kind.word: self.count(kind) for kind in SERIOUS if self.count(kind)}

    @property
    def is_serious(self) -> Bools:
        return np.isin(self.kinds, SERIOUS)

    @property
    def pairs(self) -> tuple[Ints, Ints]:
        """A's and B's rows of all pairs, including those with one box under the threshold."""
        is_pair = (self.a >= 0) & (self.b >= 0)
        return self.a[is_pair], self.b[is_pair]

    def matched_rows(self, a: BoxTable, b: BoxTable) -> tuple[BoxTable, BoxTable]:
        return a[self.a[self.matched]], b[self.b[self.matched]]

    def column(self, name: str, a: BoxTable, b: BoxTable) -> Ints:
        """Return "image" or "classes" for each entry: that of A's box if there is one, or else of B's."""
        in_a = np.append(getattr(a, name), 0)[self.a]
        in_b = np.append(getattr(b, name), 0)[self.b]
        return np.where(self.a >= 0, in_a, in_b)

    def mirrored(self) -> "Outcome":
        opposites = np.array([{Kind.LOST: Kind.GAINED, Kind.GAINED: Kind.LOST}.get(kind, kind) for kind in Kind])
        return Outcome(opposites[self.kinds], self.b, self.a, self.iou, self.matched, self.similarity)


def classify(a: BoxTable, b: BoxTable, rules: Rules) -> Outcome:
    # Ties must not be decided by which side is called A, so the content decides who goes first.
    if _checksum(a) > _checksum(b):
        return _Matcher(b, a, rules.mirrored()).run().mirrored()
    return _Matcher(a, b, rules).run()


def _checksum(table: BoxTable) -> bytes:
    return hashlib.sha256(b"".join(part.tobytes() for part in (table.boxes, table.scores, table.classes))).digest()


class _Matcher:
    """Pairs boxes in rounds, from the closest kind of pair to the loosest. An edge is a pair that overlaps."""

    def __init__(self, a: BoxTable, b: BoxTable, rules: Rules) -> None:
        self.a, self.b = a, b
        self.rules = rules
        self.a_above, self.b_above = rules.above(a, 0), rules.above(b, 1)
        self.a_free, self.b_free = np.ones(len(a), bool), np.ones(len(b), bool)
        self.i, self.j, self.iou = self._find_edges()
        self.score_gaps = np.abs(a.scores[self.i] - b.scores[self.j])
        self.weights = 1 + self.iou - np.minimum(self.score_gaps, 1) / 4
        for name, as_box in box_like(a.shapes, b.shapes):  # two boxes that cross have the same upright one
            self.weights += as_box.iou(a.shapes[name][self.i], b.shapes[name][self.j]) / 2
        self.kinds = np.full(len(self.i), -1)  # of the edges that were taken
        self.taken: list[Ints] = []

    def _find_edges(self) -> tuple[Ints, Ints, Floats]:
        """Return the overlapping pairs with at least one box above the threshold, and their IoU."""
        least = min(self.rules.match_iou, self.rules.nms_iou or 1)

        def between(a_rows: Ints, b_rows: Ints) -> tuple[Ints, Ints, Floats]:
            i, j, iou = overlapping(self.a[a_rows], self.b[b_rows], least)
            return a_rows[i], b_rows[j], iou

        i, j, iou = between(np.flatnonzero(self.a_above), np.arange(len(self.b)))
        more_i, more_j, more_iou = between(np.flatnonzero(~self.a_above), np.flatnonzero(self.b_above))
        return np.append(i, more_i), np.append(j, more_j), np.append(iou, more_iou)

    def run(self) -> Outcome:
        a, b, i, j, rules = self.a, self.b, self.i, self.j, self.rules
        near = self.iou >= rules.match_iou
        same_class = a.classes[i] == b.classes[j]
        both_above = self.a_above[i] & self.b_above[j]
        further_label = a.further[i] | b.further[j]
        same_score = self._has_same_score()

        matches = self._take(self._best(near & same_class & both_above), Kind.UNCHANGED)
        self.kinds[matches[~same_score[matches]]] = Kind.RESCORED
        self.kinds[matches[rules.moved(a.boxes[i[matches]], b.boxes[j[matches]])]] = Kind.MOVED
        self._take(self._best(near & same_class & same_score & ~both_above & ~further_label), Kind.FLICKER)
        self._take(self._best(near & both_above), Kind.RELABELLED)
        other_label_won = self._best(near & same_class & same_score & further_label)
        self._take(other_label_won, Kind.UNCHANGED if rules.flat_labels else Kind.SWAPPED)
        if rules.may_swap:
            self._take_swaps(matches, same_class & both_above & same_score)
        crossed = self._take(self._best(near & same_class & ~both_above & ~further_label), Kind.LOST)
        self.kinds[crossed[self.b_above[j[crossed]]]] = Kind.GAINED

        edges = np.concatenate(self.taken)
        lost, gained = np.flatnonzero(self.a_free & self.a_above), np.flatnonzero(self.b_free & self.b_above)
        lone_count = len(lost) + len(gained)
        return Outcome(
            kinds=np.concatenate([self.kinds[edges], self._kinds_of_lone_boxes(lost, gained)]),
            a=np.concatenate([i[edges], lost, np.full(len(gained), -1)]),
            b=np.concatenate([j[edges], np.full(len(lost), -1), gained]),
            iou=np.concatenate([self.iou[edges], np.zeros(lone_count)]),
            matched=np.concatenate([both_above[edges], np.zeros(lone_count, bool)]),
        )

    def _has_same_score(self) -> Bools:
        """Mark the edges whose scores agree. Without scores on a side, nothing excuses a label under the threshold."""
        if self.rules.compares_scores:
            return self.score_gaps <= self.rules.score_slack
        a_passes = self.rules.above(replace(self.a, rank=np.zeros_like(self.a.rank)), 0)
        b_passes = self.rules.above(replace(self.b, rank=np.zeros_like(self.b.rank)), 1)
        return a_passes[self.i] & b_passes[self.j]

    def _best(self, wanted: Bools) -> Ints:
        """Return the best matching among the wanted edges whose boxes are both still free."""
        edges = np.flatnonzero(wanted & self.a_free[self.i] & self.b_free[self.j])
        return edges[best_pairs(self.i[edges], self.j[edges], self.weights[edges])]

    def _take(self, edges: Ints, kind: Kind) -> Ints:
        self.a_free[self.i[edges]] = False
        self.b_free[self.j[edges]] = False
        self.kinds[edges] = kind
        self.taken.append(edges)
        return edges

    def _take_swaps(self, matches: Ints, alike: Bools) -> None:
        """Find where NMS chose another candidate: among the moved matches, and among boxes too far apart to match."""
        a, b, i, j = self.a, self.b, self.i, self.j
        # Another candidate has its own box and its own, similar score. With the very same score, the box itself moved.
        is_rival = alike & (self.score_gaps > 0) & ~_has_same_size(a.boxes[i], b.boxes[j])
        distant = self._best(is_rival & (self.iou > (self.rules.nms_iou or np.inf)))
        edges = np.append(matches, distant)
        swapped = np.append((self.kinds[matches] == Kind.MOVED) & is_rival[matches], is_rival[distant])
        if swapped.any():
            swapped &= ~_is_systematic(a[i[edges]], b[j[edges]], swapped)
        self.kinds[matches[swapped[: len(matches)]]] = Kind.SWAPPED
        self._take(distant[swapped[len(matches) :]], Kind.SWAPPED)

    def _kinds_of_lone_boxes(self, lost: Ints, gained: Ints) -> Ints:
        close_in_a = _narrowly_kept(self.a, lost, self.a_above & ~self.a_free, self.rules)
        close_in_b = _narrowly_kept(self.b, gained, self.b_above & ~self.b_free, self.rules)
        kinds = np.repeat([Kind.LOST, Kind.GAINED], [len(lost), len(gained)])
        if not _is_one_sided(int(close_in_a.sum()), int(close_in_b.sum())):
            kinds[np.append(close_in_a, close_in_b)] = Kind.SWAPPED
        return kinds


def _narrowly_kept(side: BoxTable, rows: Ints, paired: Bools, rules: Rules) -> Bools:
    """Mark the lone boxes that just escaped a stronger neighbour's NMS, and so may fall to it on the other side."""
    narrow = np.zeros(len(rows), bool)
    if rules.nms_iou is None or not rules.may_swap or not len(rows):
        return narrow
    lone, others = side[rows], side[paired]
    i, j, _ = overlapping(lone, others, rules.nms_iou - _NMS_MARGIN)
    iou = box_iou(lone.boxes[i], others.boxes[j])
    for name, as_box in box_like(side.shapes):
        iou = as_box.iou(lone.shapes[name][i], others.shapes[name][j])
    could_suppress = (lone.classes[i] == others.classes[j]) & (lone.scores[i] <= others.scores[j])
    narrow[i[could_suppress & (iou <= rules.nms_iou + 0.005)]] = True
    return narrow


def _has_same_size(a: Floats, b: Floats) -> Bools:
    """Mark the pairs whose size is unchanged: such a box moved, and NMS did not swap it."""
    change = b - a
    same: Bools = np.all(np.abs(change[:, 2:] - change[:, :2]) <= _SAME_SIZE, axis=1)
    return same


def _is_one_sided(ups: int, downs: int) -> bool:
    """Apply the sign test at three standard deviations: ten of ten are the fewest that fail it."""
    return (ups - downs) ** 2 > 9 * (ups + downs)


def _is_systematic(a: BoxTable, b: BoxTable, suspects: Bools) -> Bools:
    """Mark the suspected NMS swaps that are too many or too alike to be chance."""
    shifts = b.boxes[suspects] - a.boxes[suspects]
    too_many = len(shifts) > max(1, _MOST_SWAPS * len(suspects))
    if too_many or any(_is_one_sided(int((edge > 0).sum()), int((edge < 0).sum())) for edge in shifts.T):
        return suspects
    return suspects & (_in_mostly_suspect_group(a.image, suspects) | _in_mostly_suspect_group(a.classes, suspects))


def _in_mostly_suspect_group(groups: Ints, suspects: Bools) -> Bools:
    _, group_indices, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    counts = np.bincount(group_indices[suspects], minlength=len(sizes))
    marked: Bools = ((counts >= _FEWEST_OF_A_GROUP) & (counts * 2 > sizes))[group_indices]
    return marked
