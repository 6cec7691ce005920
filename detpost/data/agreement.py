"""Score how well two sets of boxes agree, as one number that changes smoothly with them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from detpost.arrays import Bools, Floats, Ints
from detpost.core.detections import Detections
from detpost.core.record import Record
from detpost.data.box_table import BoxTable, overlapping
from detpost.data.match import best_pairs
from detpost.shapes.kind import MatchedBoxes
from detpost.shapes.table import SHAPES

_LEAST_IOU = 0.3
# `exactness` counts score gaps on a logarithmic scale between these two.
_EXACT_GAP = 0.002
_UNRELATED_GAP = 0.6
_WHOLE_PIXELS = 2  # scripts cut boxes to whole pixels, a size as well as a corner
_THINNEST = 8  # pixels


def agreement(reference: BoxTable, candidate: BoxTable, floor: float = 0.0, image_sizes: Floats | None = None) -> float:
    """Return 1 for the same boxes with the same scores, and 0 if no box is shared.

    A box weighs its score above `floor`, so one that only just passes hardly counts. A matched pair shares its IoU
    times the lower weight. The result is the shared weight as a part of the total; it is 1 if both sides are empty.
    Given each image's width and height, the similarity of a pair's shapes takes the IoU's place where it is lower.
    """
    reference = reference[(reference.scores > floor) & ~reference.further]
    candidate = candidate[(candidate.scores > floor) & ~candidate.further]
    if not len(reference) and not len(candidate):
        return 1.0
    rows, partners, iou = same_class_pairs(reference, candidate, _LEAST_IOU)
    if image_sizes is not None:
        a, b = reference[rows], candidate[partners]
        boxes = MatchedBoxes(a.boxes, b.boxes, image_sizes[a.image])
        for name in a.shapes:
            iou = np.fmin(iou, SHAPES[name].similarity(a.shapes[name], b.shapes[name], boxes)[0])
    shared = iou * (np.minimum(reference.scores[rows], candidate.scores[partners]) - floor)
    matched = best_pairs(rows, partners, shared)
    total = (reference.scores - floor).sum() + (candidate.scores - floor).sum()
    return float(2 * shared[matched].sum() / total)


def exactness(
    tables: tuple[BoxTable, BoxTable], counted: tuple[Bools, Bools], box_step: float, score_step: float
) -> float:
    """Return 1 for the same boxes with the same scores, and 0 if no box is shared.

    `agreement` is linear, and barely moves for a wrong interpolation. This is logarithmic, so that a step towards the
    same outputs shows at any distance. It is the mean over the `counted` rows, and the steps are the sides' rounding.
    """
    a, b = tables
    rows, partners, _ = same_class_pairs(a, b, 0.5)
    sides = np.tile(a.boxes[rows, 2:] - a.boxes[rows, :2], 2).clip(_THINNEST)
    shifts = (np.abs(a.boxes[rows] - b.boxes[partners]) - _WHOLE_PIXELS - box_step).clip(0) / sides
    of_pairs = _exactness_of(score_gaps(a.scores[rows], b.scores[partners], score_step) + shifts.max(1, initial=0) / 2)
    parts = []
    for is_counted, paired_rows in zip(counted, (rows, partners), strict=True):
        best = np.zeros(len(is_counted))
        np.maximum.at(best, paired_rows, of_pairs)
        parts.append(best[is_counted])
    return _mean_or_one(parts)


def score_exactness(scores: Iterable[tuple[Floats, Floats]], score_step: float) -> float:
    """Return the `exactness` of scores alone, given those of both sides for each image."""
    parts = []
    for a, b in scores:
        gaps = score_gaps(a[:, None], b, score_step)
        parts += [_exactness_of(gaps.min(axis=axis, initial=1)) for axis in (0, 1)]
    return _mean_or_one(parts)


def score_gaps(a: Floats, b: Floats, score_step: float) -> Floats:
    """Return how far scores differ, beyond rounding to this step. It is infinite for a side without scores."""
    gaps: Floats = (np.abs(a - b) - score_step / 2).clip(0)
    return gaps


def _exactness_of(gaps: Floats) -> Floats:
    values: Floats = (1 - np.log1p(gaps / _EXACT_GAP) / np.log1p(_UNRELATED_GAP / _EXACT_GAP)).clip(0)
    return values


def _mean_or_one(parts: Sequence[Floats]) -> float:
    values = np.concatenate(parts)
    return float(values.mean()) if len(values) else 1.0


def same_class_pairs(a: BoxTable, b: BoxTable, least_iou: float) -> tuple[Ints, Ints, Floats]:
    """Return the rows of `a` and `b` that have the same image and class and at least this IoU, and their IoU."""
    rows, partners, iou = overlapping(a, b, least_iou)
    same = a.classes[rows] == b.classes[partners]
    return rows[same], partners[same], iou[same]


def best_label_table(detections: Sequence[Detections], conf: float = 0.0) -> BoxTable:
    """Return a row for each box, with its best label. Images are numbered in order, and rows above `conf` listed."""
    table = BoxTable.of([Record("", detections=found) for found in detections])
    return replace(table, listed=table.scores > conf)[~table.further]
