"""The causes that a diff can name. A new one is a row here, and the functions that the row names.

The order matters: of two causes that fit equally well, the earlier is named, and rows edit a replay in this order.
"""

from typing import NamedTuple

from detpost.causes.fitted import classes, places, scores, shapes, warps
from detpost.causes.fitted.fault import Aspect, FittedCause
from detpost.causes.fitted.places import warp_cause
from detpost.causes.quantisation import marks
from detpost.causes.replay import inputs, outputs, suppression
from detpost.causes.replay.canvases import RESAMPLERS
from detpost.causes.replay.hypothesis import Hypothesis, ReplayedCause, Stage, each
from detpost.causes.replay.suppression import HandWrittenNms, nms_cause


class ObservedCause(NamedTuple):
    """A cause that is read off the results, the headers or the model, and that nothing has to fit or replay."""

    kind: str
    bug: str


THRESHOLD = ObservedCause("threshold", "the score threshold in the script, or --conf")
SETTINGS = ObservedCause("settings", "an option or a card differs between the two commands")
EMPTY = ObservedCause("empty", "quantisation collapsed the scores, or the input range or the layout is wrong")
TURNED_IMAGES = ObservedCause("orientation", "the EXIF orientation is honoured on one side only")
QUANTISER = ObservedCause("quantiser", "a tensor's range does not suit its quantiser; keep it in float")

_LETTERBOX = "scaling back must first subtract the padding, and only what was really added"
_EXIF = "the EXIF orientation is honoured on one side only, or the image was mirrored"

CAUSES: tuple[FittedCause | ReplayedCause | ObservedCause, ...] = (
    warp_cause("axes-swapped", "the model gives y first, as TensorFlow's do", warps.swapped_axes),
    warp_cause("orientation", _EXIF, warps.turns),
    warp_cause("box-format", "the writer and the reader disagree on what the four numbers mean", warps.box_formats),
    warp_cause(
        "scale", "the image's size was passed as height, width where width, height was meant", warps.swapped_size
    ),
    # In images of one size, any shift is some letterbox's padding, so only a usual size comes before the offset.
    warp_cause("padding", _LETTERBOX, warps.usual_padding),
    warp_cause("padding", "the paddings of x and y were mixed up", warps.swapped_padding),
    warp_cause("padding", "padding moves a box, and leaves its size alone", warps.padding_in_sizes),
    warp_cause(
        "scale", "a stretch needs a factor for each axis, and a letterbox that of the longer side", warps.one_factor
    ),
    warp_cause("scale", "the boxes must be divided by the factor that the image was resized by", warps.inverted_factor),
    warp_cause("offset", "a crop's or a tile's origin, or a fixed padding, was not accounted for", warps.offsets),
    warp_cause("scale", warps.UNSCALED, warps.scales),
    warp_cause("scale", "sizes are decoded wrongly, as by half sizes", warps.growths),
    warp_cause("padding", _LETTERBOX, warps.unusual_padding),
    FittedCause("orientation", Aspect.PLACE, _EXIF, places.fit_some_turned, places.undo_some_turned),
    FittedCause(
        "clipping",
        Aspect.PLACE,
        "x is clipped to the image's width and y to its height, after scaling back; image.shape is height, width",
        places.fit_clipping,
        places.undo_clipping,
    ),
    FittedCause(
        "class-shift",
        Aspect.CLASS,
        "one side counts a background class, or starts at 1",
        classes.fit_shift,
        classes.undo_shift,
    ),
    FittedCause(
        "class-map",
        Aspect.CLASS,
        "the two id lists were mixed up; the right --names aligns them",
        classes.fit_coco_ids,
        classes.undo_coco_ids,
    ),
    FittedCause(
        "class-map",
        Aspect.CLASS,
        "the list of class names is another one, or in another order",
        classes.fit_renaming,
        classes.undo_renaming,
    ),
    FittedCause(
        "double-sigmoid",
        Aspect.SCORE,
        "the graph already ends in a sigmoid",
        scores.fit_double_sigmoid,
        scores.undo_double_sigmoid,
    ),
    FittedCause(
        "score-ceiling",
        Aspect.SCORE,
        "quantisation saturates them; calibrate on images with clear objects, or keep the last layers in float",
        scores.fit_ceiling,
        scores.undo_ceiling,
    ),
    FittedCause(
        "score-scale",
        Aspect.SCORE,
        "objectness is multiplied in on one side only, or a dequantisation scale is wrong",
        scores.fit_factor,
        scores.undo_factor,
    ),
    FittedCause(
        "missing-nms",
        Aspect.COUNT,
        "NMS is missing, or its overlap threshold is much higher",
        scores.fit_repeats,
        scores.undo_repeats,
    ),
    FittedCause(
        "box-grid",
        Aspect.MARK,
        "box coordinates are quantised; keep the box decoding in float",
        marks.fit_box_grid,
        marks.undo_box_grid,
    ),
    FittedCause(
        "score-ceiling",
        Aspect.MARK,
        "quantisation saturates the head, level by level; calibrate on objects of every size, or keep it in float",
        marks.fit_level_ceilings,
        marks.undo_level_ceilings,
    ),
    FittedCause(
        "mask-uncut",
        "masks",
        "the prototypes light up all over the image, so each mask must be cleared outside its box",
        shapes.fit_uncut_masks,
        shapes.undo_uncut_masks,
    ),
    FittedCause(
        "mask-padding",
        "masks",
        "the prototypes were stretched over the whole image; crop the letterbox's padding off them first",
        shapes.fit_mask_padding,
        shapes.undo_mask_padding,
    ),
    FittedCause(
        "keypoint-order",
        "keypoints",
        "left and right are the subject's own, not the viewer's; or a flip was undone without swapping the points",
        shapes.fit_mirrored_keypoints,
        shapes.undo_keypoint_order,
    ),
    FittedCause(
        "keypoint-order",
        "keypoints",
        "the sides number the points differently, as when left and right are swapped",
        shapes.fit_keypoint_order,
        shapes.undo_keypoint_order,
    ),
    FittedCause(
        "keypoint-place",
        "keypoints",
        "the boxes were brought back to the image's pixels, and the keypoints need the same steps",
        shapes.fit_keypoint_place,
        shapes.undo_keypoint_place,
    ),
    FittedCause(
        "angle-sign",
        "rotated",
        "in an image y points down, so a positive angle turns clockwise",
        shapes.fit_angle_sign,
        shapes.undo_angle_sign,
    ),
    FittedCause(
        "angle-offset",
        "rotated",
        "width and height were swapped without turning the angle, or the angle counts from the other axis",
        shapes.fit_quarter_turn,
        shapes.undo_quarter_turn,
    ),
    FittedCause(
        "angle-unit",
        "rotated",
        "the model gives radians, and cv2.boxPoints and cv2.RotatedRect take degrees",
        shapes.fit_angle_unit,
        shapes.undo_angle_unit,
    ),
    ReplayedCause(
        "color",
        Stage.MAIN_INPUT,
        keys=("color",),
        values=inputs.colors,
        what=inputs.describe_color,
        bug="cv2.imread gives BGR and Pillow RGB; see cv2.cvtColor(image, cv2.COLOR_BGR2RGB), or swapRB=",
        tried="RGB against BGR",
    ),
    ReplayedCause(
        "range",
        Stage.MAIN_INPUT,
        keys=("divide", "mean", "std"),
        values=inputs.normalisations,
        what=inputs.describe_normalisation,
        bug=inputs.normalisation_bug,
        tried="value ranges, means and deviations",
    ),
    ReplayedCause(
        "resize",
        Stage.MAIN_INPUT,
        keys=("resize", "place", "longest"),
        values=inputs.resizings,
        what=inputs.describe_resizing,
        bug=inputs.resizing_bug,
        tried="stretch and letterboxes",
    ),
    ReplayedCause(
        "resize",
        Stage.INPUT,
        keys=("crop",),
        values=each("crop", ("undone", "not undone")),
        what=inputs.describe_crop,
        bug="sharp's resize crops unless fit is given, and so does blobFromImage with crop=True",
        tried="a centre crop",
    ),
    ReplayedCause(
        "resize",
        Stage.INPUT,
        keys=("size",),
        values=inputs.sizes,
        what=lambda b, a: f"runs at {b.input.size} where A runs at {a.input.size}",
        bug="the size given to the resize",
    ),
    ReplayedCause(
        "resize",
        Stage.INPUT,
        keys=("interpolation",),
        values=inputs.every_value_of("interpolation"),
        what=lambda b, a: f"interpolates by {b.input.interpolation} where A does by {a.input.interpolation}",
        bug="interpolation= of cv2.resize; Pillow's resize is cubic by default, and always antialiases",
        tried="interpolation",
        is_slight=True,
    ),
    ReplayedCause(
        "resize",
        Stage.INPUT,
        keys=("resampler",),
        values=each("resampler", RESAMPLERS),
        what=lambda b, _a: f"interpolates by {b.get('resampler')}",
        bug="each image library has its own default filter",
        is_slight=True,
    ),
    ReplayedCause(
        "resize",
        Stage.INPUT,
        keys=("pad",),
        values=each("pad", (0, 114, 128, 255)),
        what=lambda b, a: f"pads with {b.input.pad} where A pads with {a.input.pad}",
        bug="np.zeros for the canvas, or value= of cv2.copyMakeBorder",
        tried="the padding's grey",
        is_slight=True,
    ),
    ReplayedCause(
        "resize",
        Stage.INPUT,
        keys=("never_enlarges",),
        values=each("never_enlarges", [True]),
        what="pads small images without enlarging them",
        bug="scaleup=False, or Pillow's thumbnail",
    ),
    # Either rounding of the resized sides is correct, and so is padding before resizing. They are never reported.
    ReplayedCause("resize", Stage.INPUT, keys=("pads_first",), values=each("pads_first", [True])),
    ReplayedCause("resize", Stage.INPUT, keys=("rounding",), values=inputs.every_value_of("rounding")),
    ReplayedCause("resize", Stage.INPUT, keys=("loses_a_pixel",), values=each("loses_a_pixel", [True])),
    ReplayedCause(  # for a side without scores; otherwise they show it
        "threshold",
        Stage.TUNED,
        keys=("conf",),
        what=lambda b, a: f"keeps scores above {b.selection.conf:g}, not {a.selection.conf:g}",
        bug=THRESHOLD.bug,
        only_drops=True,
    ),
    ReplayedCause(
        "score-scale",
        Stage.TUNED,
        keys=("scoring",),
        edit=outputs.with_one_score,
        what=outputs.describe_scoring,
        bug="the score is row[4] * row[5:].max()",
    ),
    ReplayedCause(
        "threshold",
        Stage.OUTPUT,
        keys=("objectness_threshold",),
        values=each("objectness_threshold", (0.3, 0.35, 0.4, 0.45, 0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8)),
        edit=outputs.with_objectness_threshold,
        what=lambda b, _a: f"drops boxes whose objectness is under {b.get('objectness_threshold'):g}",
        bug="a second threshold, on row[4] alone",
        only_drops=True,
    ),
    ReplayedCause(
        "classes",
        Stage.TUNED,
        keys=("classes",),
        what=outputs.describe_classes,
        bug="a test such as class_id == 0, or a loop over too few classes",
        fewest_boxes=5,
    ),
    ReplayedCause(
        "nms",
        Stage.TUNED,
        keys=("agnostic",),
        what=outputs.describe_agnostic,
        bug="cv2.dnn.NMSBoxes ignores classes; NMSBoxesBatched takes them",
        tried="NMS across classes, at any IoU, or on the wrong four numbers",
        fewest_boxes=1,
    ),
    ReplayedCause(
        "nms",
        Stage.TUNED,
        keys=("iou",),
        what=outputs.describe_iou,
        bug="the threshold given to NMS; cv2.dnn.NMSBoxes takes the score's first",
        is_present=outputs.has_other_iou,
    ),
    ReplayedCause(
        "missing-nms",
        Stage.TUNED,
        keys=("iou",),
        what="runs no NMS",
        bug="the NMS call is missing, or its result is not used",
        is_present=outputs.lacks_nms,
    ),
    ReplayedCause(
        "nms",
        Stage.OUTPUT,
        keys=("multi_label",),
        values=each("multi_label", (False, True)),
        what=outputs.describe_multi_label,
        bug="np.nonzero(scores > conf) against scores.argmax(axis=1)",
        fewest_boxes=1,
    ),
    ReplayedCause(
        "nms",
        Stage.TUNED,
        keys=("max_det",),
        what=outputs.describe_cap,
        bug=outputs.cap_bug,
    ),
    ReplayedCause(
        "nms",
        Stage.TUNED,
        keys=("nms",),
        what="runs NMS on a model that needs none",
        bug="an NMS call kept from another model",
    ),
    ReplayedCause(
        "nms",
        Stage.NMS,
        keys=("nms_boxes",),
        values=each("nms_boxes", ("corners", "clipped corners", "input corners", "centres")),
        edit=outputs.with_boxes_for_nms,
        what=outputs.describe_nms_boxes,
        bug="cv2.dnn.NMSBoxes(boxes, ...) takes [left, top, width, height]",
    ),
    nms_cause(
        "unclamped",
        HandWrittenNms(overlap=suppression.unclamped_iou),
        "does not clamp the overlap's sides at 0, so that boxes which lie diagonally apart suppress each other",
        "two negative sides give a positive area; use max(0, x2 - x1) * max(0, y2 - y1)",
        tried="the usual mistakes in a hand-written NMS",
    ),
    nms_cause(
        "over_smaller",
        HandWrittenNms(overlap=suppression.share_of_smaller),
        "divides the overlap by the smaller box's area in NMS",
        "IoU divides by the union, area_a + area_b - overlap",
    ),
    nms_cause(
        "over_weaker",
        HandWrittenNms(overlap=suppression.share_of_other),
        "divides the overlap by the weaker box's area in NMS",
        "overlap = w * h / area[idxs], as in imutils; IoU divides by the union",
    ),
    nms_cause(
        "over_stronger",
        HandWrittenNms(overlap=suppression.share_of_kept),
        "divides the overlap by the stronger box's area in NMS",
        "IoU divides by the union, area_a + area_b - overlap",
    ),
    nms_cause(
        "skipping",
        HandWrittenNms(skips_after_removal=True),
        "skips the next box whenever NMS removes one",
        "boxes.remove(box) inside `for box in boxes`, or erase or splice without stepping the index back",
    ),
    nms_cause(
        "unsorted",
        HandWrittenNms(order=suppression.unsorted),
        "runs NMS on the boxes in the model's order",
        "the boxes must be sorted by falling score first",
    ),
    nms_cause(
        "weakest_first",
        HandWrittenNms(order=suppression.weakest_first),
        "lets the weaker box win in NMS",
        "argsort gives rising scores; reverse it, or take the boxes from its end",
    ),
    nms_cause(
        "by_bottom_edge",
        HandWrittenNms(overlap=suppression.share_of_other, order=suppression.lowest_edge_first),
        "sorts the boxes for NMS by their bottom edge, and not by score",
        "imutils' non_max_suppression was called without probs=",
    ),
    nms_cause(
        "chained",
        HandWrittenNms(dropped_boxes_suppress=True),
        "lets a box that NMS has dropped suppress others",
        "the outer loop must skip the boxes that were removed",
    ),
    nms_cause(
        "plus_one",
        HandWrittenNms(boxes=suppression.as_fractions_plus_one),
        "adds 1 to the sides of boxes that are fractions, in NMS",
        "x2 - x1 + 1 is for whole pixels",
    ),
    nms_cause(
        "sizes_for_corners",
        HandWrittenNms(boxes=suppression.as_corner_and_size),
        "hands x, y, width, height to an NMS that wants corners",
        "torchvision.ops.nms and most hand-written ones take [left, top, right, bottom]",
    ),
    nms_cause(
        "best_of_class",
        HandWrittenNms(overlap=suppression.always),
        "keeps only the best box of each class",
        "the results are keyed by class, or the IoU is NaN",
    ),
    ReplayedCause(
        "box-grid",
        Stage.TUNED,
        keys=("whole_input_pixels",),
        edit=outputs.with_whole_input_pixels,
        what="cuts the boxes to whole pixels of the input before scaling them back",
        bug="int() or astype(int) comes before the multiplication by the image's factor",
        fewest_boxes=5,
    ),
    THRESHOLD,
    SETTINGS,
    EMPTY,
    TURNED_IMAGES,
    QUANTISER,
)


def fitted_causes(aspect: str) -> list[FittedCause]:
    return [cause for cause in CAUSES if isinstance(cause, FittedCause) and cause.aspect == aspect]


def replayed_causes(*stages: Stage) -> list[ReplayedCause]:
    """Return the replayed causes of these stages, or of all if none is given."""
    return [cause for cause in CAUSES if isinstance(cause, ReplayedCause) and (not stages or cause.stage in stages)]


def causes_between(found: Hypothesis, reference: Hypothesis) -> list[ReplayedCause]:
    """Return the replayed causes in which one hypothesis differs from another."""
    return [cause for cause in replayed_causes() if cause.separates(found, reference)]
