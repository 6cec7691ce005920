"""Mistakes in reading a model's output: how to make them, and their description. `b` is the port, `a` the reference."""

from dataclasses import replace

import numpy as np

from detpost.causes.replay.hypothesis import Hypothesis, RawRows
from detpost.core.boxes import areas, xywh_to_xyxy, xyxy_to_xywh
from detpost.core.text import counted

# Scripts that round boxes before NMS decide close calls either way, as a threshold this near would.
_SAME_IOU = 0.025
# From corners to the corners that an NMS sees when it takes these four numbers for x, y, width and height.
_AS_CORNER_AND_SIZE = np.kron([[1, 1], [0, 1]], np.eye(2))
_AS_CENTRE_AND_SIZE = np.kron([[0.5, -0.5], [0.5, 1.5]], np.eye(2))


def describe_agnostic(b: Hypothesis, _: Hypothesis) -> str:
    if b.selection.agnostic:
        return "lets boxes of different classes suppress each other"
    return "runs NMS by class"


def has_other_iou(b: Hypothesis, a: Hypothesis) -> bool:
    return b.selection.iou != 1 and abs(b.selection.iou - a.selection.iou) > _SAME_IOU


def lacks_nms(b: Hypothesis, a: Hypothesis) -> bool:
    return b.selection.iou == 1 and 1 - a.selection.iou > _SAME_IOU


def describe_iou(b: Hypothesis, a: Hypothesis) -> str:
    what = f"suppresses above an IoU of {b.selection.iou:g}"
    return f"{what}, not {a.selection.iou:g}" if a.get("nms") else what


def describe_multi_label(b: Hypothesis, _: Hypothesis) -> str:
    return "lets every class of a box compete" if b.selection.multi_label else "takes only a box's best class"


def describe_nms_boxes(b: Hypothesis, _: Hypothesis) -> str:
    given = "centres and sizes" if b.get("nms_boxes") == "centres" else "corners"
    return f"hands {given} to an NMS that wants x, y, width, height"


def with_boxes_for_nms(rows: RawRows, hypothesis: Hypothesis) -> RawRows:
    """Set the boxes that the script's NMS sees.

    `nms_boxes` says what it is handed in place of x, y, width and height. `truncated` says whether "corners" or
    "sizes" are cut to whole pixels first, or the last pixel is "inclusive", which are no mistakes.
    """
    handed, truncated = hypothesis.get("nms_boxes"), hypothesis.get("truncated")
    if handed is None and (truncated is None or rows.rotated is not None):
        return rows
    boxes = rows.boxes
    if handed != "input corners":
        boxes = rows.placement.points_to_image(boxes.reshape(-1, 2, 2), "input").reshape(-1, 4)
    if handed == "clipped corners":
        boxes = boxes.clip(0, np.tile(rows.placement.image_wh, 2))
    if truncated == "corners":
        boxes = np.trunc(boxes)
    elif truncated == "inclusive":
        boxes = boxes + np.array([0, 0, 1, 1])
    elif truncated == "sizes":
        boxes = xywh_to_xyxy(np.trunc(xyxy_to_xywh(boxes)))
    if handed == "centres":
        boxes = boxes @ _AS_CENTRE_AND_SIZE
    elif handed is not None:
        boxes = boxes @ _AS_CORNER_AND_SIZE
    # To OpenCV, any two boxes without an area are the same one.
    return replace(rows, boxes_for_nms=np.where((areas(boxes) == 0)[:, None], np.array([-2.0, -2, -1, -1]), boxes))


def with_whole_input_pixels(rows: RawRows, hypothesis: Hypothesis) -> RawRows:
    if not hypothesis.get("whole_input_pixels") or rows.rotated is not None:
        return rows
    for_nms = rows.boxes if rows.boxes_for_nms is None else rows.boxes_for_nms
    return replace(rows, boxes=np.trunc(rows.boxes), boxes_for_nms=for_nms)


def describe_scoring(b: Hypothesis, _: Hypothesis) -> str:
    score = "class score" if b.get("scoring") == "class" else "objectness"
    return f"takes the {score} alone for the score"


def with_one_score(rows: RawRows, hypothesis: Hypothesis) -> RawRows:
    """Score by "class" or by "objectness" alone, as `scoring` says. The other may have its own threshold."""
    scoring = hypothesis.get("scoring")
    if scoring is None or rows.objectness is None:
        return rows
    conf = hypothesis.selection.conf32
    class_scores = rows.scores / rows.objectness
    is_best = class_scores == class_scores.max(axis=1, keepdims=True)
    passes = is_best & (class_scores > (hypothesis.get("least_class_score") or conf))
    passes &= rows.objectness > (hypothesis.get("least_objectness") or conf)
    scores = class_scores if scoring == "class" else rows.objectness
    return replace(rows, scores=np.where(passes, scores, np.float32(0)))


def with_objectness_threshold(rows: RawRows, hypothesis: Hypothesis) -> RawRows:
    threshold = hypothesis.get("objectness_threshold")
    if threshold is None or rows.objectness is None:
        return rows
    return replace(rows, scores=np.where(rows.objectness > threshold, rows.scores, np.float32(0)))


def describe_classes(b: Hypothesis, _: Hypothesis) -> str:
    return f"keeps only the class ids {', '.join(map(str, b.selection.classes or ()))}"


def describe_cap(b: Hypothesis, a: Hypothesis) -> str:
    return f"keeps up to {counted(b.selection.max_det, 'box', 'boxes')} an image, not {a.selection.max_det:,}"


def cap_bug(b: Hypothesis, _: Hypothesis) -> str:
    if b.selection.max_det == 1:
        return "only the best box is taken, or the IoU is NaN, so that NMS drops every other box"
    return "a slice such as keep[:100], or top_k="
