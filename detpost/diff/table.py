"""All boxes of one side in flat arrays, so that a whole run is compared without a loop over its images."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detpost.core.boxes import overlaps, touching_pairs
from detpost.core.detections import Floats, Ints

Mask = NDArray[np.bool_]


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
        """Return the boxes that count. A score that was rounded down to the threshold still does."""
        if threshold is None:
            return self.listed & ~self.further
        return np.where(self.listed, self.scores + score_step / 2, self.scores) * ~self.further > threshold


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
    """IoU, but equal boxes give 1 even without an area, and a box of a few pixels survives rounding."""
    iou, gap = overlaps(a, b), np.abs(a - b).max(axis=-1, initial=0)
    return np.where(gap == 0, 1, np.where(gap <= 1, np.maximum(iou, 0.75), iou))
