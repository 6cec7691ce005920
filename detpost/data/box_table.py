"""All boxes of one dataset in flat arrays, so that it is compared or scored without a loop over its images."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detpost.arrays import Bools, Floats, Ints
from detpost.core.boxes import areas, box_iou, touching_pairs
from detpost.core.detections import Detections
from detpost.core.record import Record, Thresholds
from detpost.shapes.geometry import NO_GEOMETRY, Annotations
from detpost.shapes.table import box_like, stacks_of


@dataclass(frozen=True, eq=False)
class BoxTable:
    """A row for each label of each box, sorted by image. Index with a mask or indices to get a subset."""

    image: Ints  # the index of the record
    boxes: Floats
    scores: Floats
    classes: Ints  # once aligned, comparable between the sides; -1 for a class that the ground truth lacks
    file_ids: Ints  # the class ids as the dataset has them
    rank: Ints  # 0 for a box's best label
    listed: Bools  # above the dataset's own threshold
    ignored: Bools  # an object of the ground truth that is neither to be found nor missed
    annotations: Annotations | None = None  # of ground truth
    shapes: Mapping[str, NDArray[Any]] = field(default_factory=dict)  # a stack for each kind that both sides have

    @classmethod
    def of(cls, records: Sequence[Record], shapes: Collection[str] = (), annotated: bool = False) -> "BoxTable":
        """Flatten records in their order, with the shapes of these kinds. A box's labels follow one another."""
        parts = [found for record in records for found in (record.detections, record.below)]
        box_counts = [len(found) for found in parts]
        depths = np.array([found.top_classes.shape[1] for found in parts], int).repeat(box_counts)
        class_ids = np.concatenate([np.empty(0, int), *(found.top_classes.ravel() for found in parts)])
        scores = np.concatenate([np.empty(0), *(found.top_scores.ravel() for found in parts)])
        boxes = np.concatenate([np.empty((0, 4)), *(found.boxes for found in parts)])
        labels = np.flatnonzero(class_ids >= 0)
        first_labels = depths.cumsum() - depths
        box_rows = np.searchsorted(first_labels, labels, "right") - 1
        image, is_below = np.divmod(np.arange(len(parts)).repeat(box_counts)[box_rows], 2)
        stacks = stacks_of(shapes, [found.shapes for found in parts], box_counts)
        stacks = {name: stack[box_rows] for name, stack in stacks.items()}
        annotations = _annotations(parts)[box_rows] if annotated else None
        ids, rank = class_ids[labels], labels - first_labels[box_rows]
        ignored = np.zeros(len(labels), bool)
        return cls(image, boxes[box_rows], scores[labels], ids, ids, rank, is_below == 0, ignored, annotations, stacks)

    def __len__(self) -> int:
        return len(self.image)

    def __getitem__(self, rows: Any) -> "BoxTable":
        columns = {name: column for name, column in vars(self).items() if name != "shapes" and column is not None}
        return BoxTable(
            **{name: column[rows] for name, column in columns.items()},
            shapes={name: stack[rows] for name, stack in self.shapes.items()},
        )

    @property
    def further(self) -> Bools:
        """Mark the labels that are not their box's best."""
        return self.rank > 0

    @property
    def crowd(self) -> Bools:
        return np.zeros(len(self), bool) if self.annotations is None else self.annotations.crowd

    @property
    def regular(self) -> Bools:
        """Mark the objects that a detector has to find."""
        return ~(self.crowd | self.ignored)

    @property
    def stated_areas(self) -> Floats:
        """NaN where the file states none."""
        return np.full(len(self), np.nan) if self.annotations is None else self.annotations.areas

    @property
    def areas(self) -> Floats:
        return np.where(np.isnan(self.stated_areas), areas(self.boxes), self.stated_areas)

    def with_shapes(self, **stacks: NDArray[Any]) -> "BoxTable":
        return replace(self, shapes={**self.shapes, **stacks})

    def without_shapes(self, keep: Collection[str] = ()) -> "BoxTable":
        return replace(self, shapes={name: stack for name, stack in self.shapes.items() if name in keep})

    def above(self, threshold: float | None, score_step: float, by_class: Mapping[int, float] | None = None) -> Bools:
        """Mark the boxes that count. Undoing a fault changes scores, so the run's own thresholds tell nothing here."""
        rounded = Thresholds(score_step=score_step)
        return rounded.above_by_class(self.scores, self.classes, self.listed, threshold, by_class or {}) & ~self.further


def _annotations(parts: Sequence[Detections]) -> Annotations:
    columns = [found.annotations or Annotations.of([NO_GEOMETRY] * len(found)) for found in parts if len(found)]
    return Annotations.concat([Annotations.of([]), *columns])


def rows_by_group(groups: Ints, count: int) -> list[Ints]:
    """Return the rows of each group from 0 to `count` - 1, in their order. Rows of a negative group are left out."""
    order = np.argsort(groups, kind="stable")
    return [*np.split(order, np.searchsorted(groups[order], np.arange(count)))[1:]]


def rank_by_score(groups: Ints, scores: Floats) -> Ints:
    """Return each row's rank in its group, from 0 for the best score. The earlier row wins a tie."""
    order = np.lexsort((-scores, groups))
    ranks = np.empty(len(order), int)
    ranks[order] = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    return ranks


def overlapping(a: BoxTable, b: BoxTable, least: float) -> tuple[Ints, Ints, Floats]:
    """Return the pairs of rows in one image whose IoU is at least `least` (and not 0), and that IoU."""
    found: list[tuple[Any, Any, Any]] = [(np.empty(0, np.intp), np.empty(0, np.intp), np.empty(0))]
    for i, j in touching_pairs(a.image, a.boxes, b.image, b.boxes):
        iou = _forgiving_iou(a.boxes[i], b.boxes[j])
        for name, as_box in box_like(a.shapes, b.shapes):
            iou = as_box.pairing_iou(a.shapes[name][i], b.shapes[name][j], iou)
        close = (iou >= least) & (iou > 0)
        found.append((i[close], j[close], iou[close]))
    i, j, iou = map(np.concatenate, zip(*found, strict=True))
    return i, j, iou


def _forgiving_iou(a: Floats, b: Floats) -> Floats:
    """Return IoU, but 1 for equal boxes without area, and a high value for tiny ones that rounding moved."""
    iou = box_iou(a, b)
    gap = np.abs(a - b).max(axis=-1, initial=0)
    return np.where(gap == 0, 1, np.where(gap <= 1, np.maximum(iou, 0.75), iou))
