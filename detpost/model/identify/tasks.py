"""Models that do more than find boxes, or something else."""

import re
from collections.abc import Mapping
from contextlib import suppress
from math import prod

from detpost.errors import ModelError
from detpost.model.card import Table
from detpost.model.identify.choose import choose
from detpost.model.identify.evidence import Clues, Sample, Verdict

_REFUSED = {
    "obb": "this model finds rotated boxes (task obb), and detpost handles only upright ones",
    "classify": "this model is a classifier, not a detector: it gives no boxes",
}
_MAPS = (
    "this model gives maps of the picture, as for segmentation or depth, not boxes; if they are boxes, pass --layout"
)
_ANCHORS = (
    "these look like raw heads with three anchors a cell, whose sizes are not in the file; export the model with its "
    "decoding (--grid for YOLOv7), or pass --layout yolov8-levels if it has no anchors"
)
_COCO_KEY_POINTS = 17 * 3


def refuse_other_tasks(metadata: Mapping[str, str]) -> None:
    if reason := _REFUSED.get(metadata.get("task", "")):
        raise ModelError(reason)


def choose_boxes(sample: Sample, clues: Clues, layout: str | None, given: Table) -> Verdict:
    """Choose a reading, setting aside the columns of masks or key points."""
    shapes = [array.shape for array in sample.arrays.values()]
    if len(shapes) == 1 and _is_class_vector(shapes[0], sample.batch):
        raise ModelError(f"{_REFUSED['classify']}\noutputs: {sample.describe()}")
    if layout is None and "tensors" not in given and shapes and all(_is_map(shape, sample.size_wh) for shape in shapes):
        raise ModelError(f"{_MAPS}\noutputs: {sample.describe()}")
    try:
        return _choose_beside_extras(sample, clues, layout, given)
    except ModelError as error:
        if layout is None and len(shapes) > 1 and all(map(_has_anchors, shapes)):
            raise ModelError(f"{_ANCHORS}\noutputs: {sample.describe()}") from error
        raise


def _choose_beside_extras(sample: Sample, clues: Clues, layout: str | None, given: Table) -> Verdict:
    shapes = [array.shape for array in sample.arrays.values()]
    if "skip" in given:
        return choose(sample, clues, layout, given)
    key_points = re.findall(r"[0-9]{1,4}", clues.metadata.get("kpt_shape", "")[:40])
    if key_points:
        return choose(sample, clues, layout, given | {"skip": prod(map(int, key_points))})
    if len(shapes) == 2 and sorted(map(len, shapes)) == [3, 4]:
        prototypes = max(shapes, key=len)
        if min(prototypes[1:]) > 4:
            with suppress(ModelError):
                return choose(sample, clues, layout, given | {"skip": min(prototypes[1], prototypes[3], key=_unusual)})
    try:
        return choose(sample, clues, layout, given)
    except ModelError:
        # Without metadata, only the usual pose head can be told by its width.
        if len(shapes) == 1 and {5 + _COCO_KEY_POINTS, 6 + _COCO_KEY_POINTS} & set(shapes[0]):
            with suppress(ModelError):
                return choose(sample, clues, layout, given | {"skip": _COCO_KEY_POINTS})
        raise


def _is_map(shape: tuple[int, ...], size_wh: tuple[int, int] | None) -> bool:
    if size_wh is None or len(shape) < 3:
        return False
    sizes = [(size_wh[1] // stride, size_wh[0] // stride) for stride in (1, 2, 4)]
    return shape[-2:] in sizes or (len(shape) == 4 and shape[1:3] in sizes)


def _has_anchors(shape: tuple[int, ...]) -> bool:
    if len(shape) == 5:
        return 3 in shape[1:]
    return len(shape) == 4 and any(width % 3 == 0 and width >= 3 * 6 for width in (shape[1], shape[3]))


def _unusual(prototypes: int) -> tuple[bool, int]:
    return prototypes != 32, prototypes


def _is_class_vector(shape: tuple[int, ...], batch: int | None) -> bool:
    # One row of six or seven columns may be a single detection.
    flat = len(shape) == 2 or (len(shape) == 4 and shape[2:] == (1, 1))
    return flat and shape[0] == (batch or 1) and shape[1] not in (6, 7)
