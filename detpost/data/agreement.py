"""Score how well two sets of boxes agree, as one number that changes smoothly with them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from detpost.arrays import Floats, Ints
from detpost.core.detections import Detections
from detpost.core.record import Record
from detpost.data.box_table import BoxTable, overlapping
from detpost.data.match import best_pairs
from detpost.shapes.kind import MatchedBoxes
from detpost.shapes.table import SHAPES

_LEAST_IOU = 0.3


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


def same_class_pairs(a: BoxTable, b: BoxTable, least_iou: float) -> tuple[Ints, Ints, Floats]:
    """Return the rows of `a` and `b` that have the same image and class and at least this IoU, and their IoU."""
    rows, partners, iou = overlapping(a, b, least_iou)
    same = a.classes[rows] == b.classes[partners]
    return rows[same], partners[same], iou[same]


def best_label_table(detections: Sequence[Detections], conf: float = 0.0) -> BoxTable:
    """Return a row for each box, with its best label. Images are numbered in order, and rows above `conf` listed."""
    table = BoxTable.of([Record("", detections=found) for found in detections])
    return replace(table, listed=table.scores > conf)[~table.further]
