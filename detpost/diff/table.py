"""All boxes of one side in flat arrays, so that a whole run is compared without a loop over its images."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from detpost.core.boxes import overlaps, touching_pairs
from detpost.core.detections import Floats, Ints, Mask
from detpost.core.record import Thresholds


@dataclass(frozen=True, eq=False)
class Table:
    """One row a label of a box, sorted by image."""

    image: Ints
    boxes: Floats
    scores: Floats
    classes: Ints  # comparable between the sides
    own_ids: Ints  # as the side numbers them
    listed: Mask  # above the side's own threshold
    further: Mask  # not its box's best label

    def __len__(self) -> int:
        return len(self.image)

    def __getitem__(self, rows: Any) -> "Table":
        return Table(*(getattr(self, field.name)[rows] for field in fields(self)))

    def above(self, threshold: float | None, score_step: float) -> Mask:
        """Mark the boxes that count. Undoing a fault changes scores, so the run's own thresholds tell nothing here."""
        return Thresholds(score_step=score_step).above(self.scores, self.listed, threshold) & ~self.further


def overlapping(a: Table, b: Table, least: float) -> tuple[Ints, Ints, Floats]:
    """Return the pairs of rows in one image whose IoU is at least `least` (and not 0), and that IoU."""
    found: list[tuple[Any, Any, Any]] = [(np.empty(0, np.intp), np.empty(0, np.intp), np.empty(0))]
    for i, j in touching_pairs(a.image, a.boxes, b.image, b.boxes):
        iou = forgiving_overlaps(a.boxes[i], b.boxes[j])
        close = (iou >= least) & (iou > 0)
        found.append((i[close], j[close], iou[close]))
    i, j, iou = map(np.concatenate, zip(*found, strict=True))
    return i, j, iou


def forgiving_overlaps(a: Floats, b: Floats) -> Floats:
    """Return IoU, but 1 for equal boxes without area, and high for tiny ones that rounding moved."""
    iou, gap = overlaps(a, b), np.abs(a - b).max(axis=-1, initial=0)
    return np.where(gap == 0, 1, np.where(gap <= 1, np.maximum(iou, 0.75), iou))
