"""From the table of candidates to the final boxes: the contract of `core.candidates`, and then `postprocessing.finish`.

There are two differences. A box has only its best label. And `max_det` is applied last, so a result is full exactly
when boxes may have been cut off.
"""

from collections.abc import Mapping, Set
from dataclasses import dataclass, fields, replace

import numpy as np

from detpost.bundling import suppress
from detpost.bundling.builder import Symbol, arange, concat, where
from detpost.bundling.columns import ColumnBlock
from detpost.bundling.decode import ACTIVATIONS, decode_boxes, rotated_corners
from detpost.bundling.inputs import GraphPlacement
from detpost.core.candidates import Selection
from detpost.core.placement import Units
from detpost.model.card import Output


@dataclass(frozen=True)
class Survivors:
    """Parallel tensors, with a row for each box that is still in the running."""

    rows: Symbol  # of the candidates
    scores: Symbol
    class_ids: Symbol
    boxes: Symbol  # in the model's units

    def take(self, indices: Symbol) -> "Survivors":
        return Survivors(*(getattr(self, field.name)[indices] for field in fields(self)))


def select_boxes(
    parts: Mapping[str, ColumnBlock], priors: Symbol | None, output: Output, selection: Selection
) -> Survivors:
    """Score, decode and suppress the candidates. The survivors are sorted best first."""
    rows, scores, class_ids = _passing(parts, output, selection)
    if output.coding == "rotated":
        corners = corners_of_rows(parts, rows)
        boxes = concat([corners.min(1), corners.max(1)], axis=1)
        is_finite = corners.reshape(-1, 8).is_finite().all(1)
    else:
        columns = parts["boxes"]._replace(values=parts["boxes"].values[rows])
        boxes = decode_boxes(columns, None if priors is None else priors[rows], output)
        is_finite = boxes.is_finite().all(1)
    # A box without an area suppresses nothing and is dropped in the end. ONNX's NMS would turn it right side out.
    usable = is_finite & (boxes[:, 2:] > boxes[:, :2]).all(1)
    found = Survivors(rows, scores, class_ids, boxes).take(usable.nonzero())
    found = _suppressed(found.take(found.scores.falling_order()), parts, output, selection)
    if "class_ids" in parts:  # such a model repeats a box for each of its labels
        found = found.take(suppress.first_of_equal(found.boxes))
    return found


def corners_of_rows(parts: Mapping[str, ColumnBlock], rows: Symbol) -> Symbol:
    return rotated_corners(parts["boxes"].values[rows], parts["keypoints"].values[rows][:, :1])


def _passing(parts: Mapping[str, ColumnBlock], output: Output, selection: Selection) -> tuple[Symbol, Symbol, Symbol]:
    """Return the rows whose best class is above the threshold, with its score and id."""
    of_classes, of_objectness = ACTIVATIONS[output.activation]
    rows = _worth_reading(parts, output, selection).nonzero()
    values = parts["scores"].values[rows]
    scores = where(values.is_finite(), of_classes(values), 0)
    if "objectness" in parts:
        scores = scores * of_objectness(parts["objectness"].values[rows])

    width = parts["scores"].width
    background = {"none": -1, "first": 0, "last": width - 1}[output.background]
    if "class_ids" in parts:
        class_ids = parts["class_ids"].values[rows][:, 0].astype("int64")
        best = where(~class_ids.equals(background), scores[:, 0], 0)
    else:
        scores = scores * (np.arange(width) != background)
        class_ids = _best_classes(scores, width, selection)
        best = scores.max(1)
    passing = (best > selection.conf32).nonzero()
    return rows[passing], best[passing], class_ids[passing]


def _best_classes(scores: Symbol, width: int, selection: Selection) -> Symbol:
    """Return each row's best column. A tie goes to the class whose id is lowest once classes are merged."""
    if not selection.merged:
        return scores.argmax(1)
    order = sorted(range(width), key=lambda class_id: selection.merged_into.get(class_id, class_id))
    return scores.graph.integers(order)[scores[:, order].argmax(1)]


def _worth_reading(parts: Mapping[str, ColumnBlock], output: Output, selection: Selection) -> Symbol:
    """Mark the rows that are no padding and may pass. These few operations are all that touch every score."""
    of_classes, of_objectness = ACTIVATIONS[output.activation]
    if "objectness" in parts:
        objectness = parts["objectness"].values[:, 0]
        wanted = objectness.is_finite() & (of_objectness(objectness) > selection.floor32)
    else:
        wanted = (of_classes(parts["scores"].values) > selection.conf32).any(1)
    if "counts" in parts:
        wanted &= arange(wanted.length()).astype("float32") < parts["counts"].values[0, 0]
    if "owners" in parts:
        wanted &= parts["owners"].values[:, 0].equals(0)
    if "class_ids" in parts:
        class_ids = parts["class_ids"].values[:, 0]
        wanted &= class_ids.is_finite() & ~(class_ids < 0)
    return wanted


def cut_off_score(parts: Mapping[str, ColumnBlock], output: Output, selection: Selection, limits: Set[int]) -> Symbol:
    """Return [0], or the score up to which boxes may be missing because the model had no room, as in `post.limits`.

    That is the weakest score of all boxes, or of one class, if they are as many as one of the limits.
    """
    _, scores, class_ids = _passing(parts, output, selection)
    # One more entry keeps the tensors from being empty, and its id stands for all classes.
    scores = concat([scores, scores.like([0])])
    class_ids = concat([class_ids, class_ids.like([-1])])
    groups = class_ids.apply("Unique")[:, None]
    is_member = (groups.equals(class_ids) | (groups < 0)) & (class_ids > -1)
    is_full = is_member.astype("float32").sum(1)[:, None].equals(sorted(limits)).any(1)
    return where(is_full, where(is_member, scores, np.inf).min(1), 0).max(0).reshape(1)


def _suppressed(found: Survivors, parts: Mapping[str, ColumnBlock], output: Output, selection: Selection) -> Survivors:
    given_ids = found.class_ids
    found = replace(found, class_ids=_merged(given_ids, selection))
    if not output.nms:
        if "class_ids" in parts and selection.merged:
            return found.take(suppress.suppress_across_ids(found.boxes, found.class_ids, given_ids, selection.iou))
        return found
    groups = found.class_ids * 0 if selection.agnostic else found.class_ids
    if output.coding == "rotated":
        corners = corners_of_rows(parts, found.rows)
        return found.take(suppress.suppress_rotated(found.boxes, corners, groups, selection.iou))
    return found.take(suppress.suppress_upright(found.boxes, groups, selection.iou))


def _merged(class_ids: Symbol, selection: Selection) -> Symbol:
    """Replace each id by the first one with the same name."""
    if not selection.merged:
        return class_ids
    last = max(selection.merged_into)
    table = class_ids.like([selection.merged_into.get(class_id, class_id) for class_id in range(last + 1)])
    return where(class_ids > last, class_ids, table[class_ids.minimum(last)])


def final_boxes(found: Survivors, placement: GraphPlacement, units: Units, max_det: int) -> tuple[Survivors, Symbol]:
    """Return the best survivors that lie in the image, sorted by left edge, and their boxes in its pixels."""
    boxes = placement.clipped(placement.points_to_image(found.boxes.reshape(-1, 2, 2), units)).reshape(-1, 4)
    inside = (boxes[:, 2:] > boxes[:, :2]).all(1).nonzero()[:max_det]
    order = inside[(-boxes[inside][:, 0]).falling_order()]
    return found.take(order), boxes[order]
