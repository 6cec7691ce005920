"""From kept rows to Detections: once, on the host, for both post-processors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from detpost.core.boxes import box_iou
from detpost.core.candidates import Coding, Kept, Selection
from detpost.core.detections import Detections
from detpost.core.placement import Placement, Units
from detpost.errors import ImageError
from detpost.shapes.table import SHAPES

HIGHEST_SCORE = 1.01  # quantisation may overshoot 1 a little


def merge_repeats(kept: Kept, selection: Selection) -> Kept:
    """Merge the rows in which a model repeats one box for each of its labels."""
    if selection.merged:
        kept = _merge_classes(kept, selection)
    slots: dict[bytes, int] = {}
    class_ids = kept.class_ids.copy()
    scores = kept.scores.copy()
    for row, box in enumerate(kept.boxes):
        slot = slots.setdefault(box.tobytes(), row)
        labels = int((class_ids[slot] >= 0).sum())
        fresh = class_ids[row, 0] not in class_ids[slot]
        if fresh and labels < selection.top_k and scores[row, 0] > selection.conf32:
            class_ids[slot, labels] = class_ids[row, 0]
            scores[slot, labels] = scores[row, 0]
    return kept.subset(list(slots.values()), class_ids, scores)


def _merge_classes(kept: Kept, selection: Selection) -> Kept:
    """Finish the work of a model's own NMS, which took merged classes for different ones."""
    given = kept.class_ids[:, 0]
    class_ids = kept.class_ids.copy()
    class_ids[:, 0] = [selection.merged_into.get(class_id, class_id) for class_id in given.tolist()]
    alive = np.ones(len(given), bool)
    for row in np.flatnonzero(np.isin(given, list(selection.merged_into))):
        rivals = alive[:row] & (class_ids[:row, 0] == class_ids[row, 0]) & (given[:row] != given[row])
        alive[row] = not (box_iou(kept.boxes[:row][rivals], kept.boxes[row]) > np.float32(selection.iou)).any()
    return kept.subset(alive, class_ids, kept.scores)


def in_model_units(kept: Kept, names: Mapping[int, str]) -> Detections:
    return Detections(
        kept.boxes,
        kept.class_ids,
        kept.scores,
        names,
        kept.capped,
        kept.invalid,
        cut_off_at=kept.cut_off_at,
        shapes=kept.shapes,
    )


@dataclass(frozen=True)
class Finisher:
    """Turns one model's kept rows into an image's boxes, or says what was wrong. Another process can be sent one."""

    labelled: bool  # the model gives class ids itself
    names: Mapping[int, str]
    units: Units
    selection: Selection
    coding: Coding

    def __call__(self, kept: Kept, placement: Placement) -> Detections | ImageError:
        if self.labelled:
            kept = merge_repeats(kept, self.selection)
        found = in_model_units(kept, self.names)
        if self.selection.by_class:
            found = with_passing_labels(found, self.selection)
        if self.coding == "offset":  # nothing keeps these sizes positive, so a negative one is no sign of a misreading
            found = found[(found.boxes[:, 2:] > found.boxes[:, :2]).all(axis=1)]
        try:
            return in_image(found, placement, self.units, self.selection.conf)
        except ImageError as error:
            return error


def with_passing_labels(found: Detections, selection: Selection) -> Detections:
    """Drop the further labels that are not above their own class's threshold."""
    kept = selection.above(found.top_scores, found.top_classes)
    kept[:, 0] = True
    order = np.argsort(~kept, axis=1, kind="stable")
    classes = np.where(kept, found.top_classes, -1)
    scores = np.where(kept, found.top_scores, np.float32(0))
    return replace(
        found, top_classes=np.take_along_axis(classes, order, 1), top_scores=np.take_along_axis(scores, order, 1)
    )


def in_image(found: Detections, placement: Placement, units: Units, conf: float) -> Detections:
    """Move the boxes to the image's pixels. Raises ImageError for values that no detector can mean."""
    if len(found) and found.scores.max() > HIGHEST_SCORE:
        raise ImageError(f"the model gave a score of {found.scores.max():.3g}, outside 0..1; check its layout")
    extent = max(placement.extent(units))
    # Weak boxes of a correctly read model are sometimes wild; confident ones are not.
    confident = found.boxes[found.scores > max(conf, 0.25)].tolist()
    slack = 0.05 * extent
    far = 2 * extent
    for left, top, right, bottom in confident:  # for the usual few, quicker than NumPy
        if right < left - slack or bottom < top - slack or left > far or top > far or min(right, bottom) < -extent:
            box = f"{left:.4g}, {top:.4g}, {right:.4g}, {bottom:.4g}"
            raise ImageError(f"the model gave the impossible box ({box}); check its layout")
    if confident and extent >= 32 and all(abs(edge) <= 1.5 for box in confident for edge in box):
        raise ImageError("the model's boxes are fractions, and its layout takes them for pixels; check its layout")
    boxes = placement.to_image(found.boxes, units)
    for name, column in found.shapes.items():
        decoding = SHAPES[name].decoding
        if decoding is not None:
            to_image = partial(placement.points_to_image, units=units)
            found = found.with_shapes(**{name: decoding.in_image(column, to_image, placement.image_wh)})
    # What lies wholly in the padding is not in the image.
    inside = boxes[:, 2:] > boxes[:, :2]
    found = found.with_boxes(boxes)
    if np.count_nonzero(inside) < inside.size:
        found = found[inside.all(axis=1)]
    return found.in_report_order()
