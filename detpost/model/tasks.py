"""Models that do more than find boxes, or something else."""

import re
from collections.abc import Mapping
from contextlib import suppress
from math import prod

from detpost.errors import ModelError
from detpost.model.card import Table
from detpost.model.choose import choose
from detpost.model.evidence import Clues, Sample, Verdict

_REFUSED = {
    "obb": "this model finds rotated boxes (task obb), and detpost handles only upright ones",
    "classify": "this model is a classifier, not a detector: it gives no boxes",
}
_COCO_KEY_POINTS = 17 * 3


def refuse_other_tasks(metadata: Mapping[str, str]) -> None:
    if reason := _REFUSED.get(metadata.get("task", "")):
        raise ModelError(reason)


def choose_boxes(sample: Sample, clues: Clues, layout: str | None, given: Table) -> Verdict:
    """Choose a reading, setting aside the columns of masks or key points."""
    shapes = [array.shape for array in sample.arrays.values()]
    if len(shapes) == 1 and _is_class_vector(shapes[0], sample.batch):
        raise ModelError(f"{_REFUSED['classify']}\noutputs: {sample.describe()}")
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


def _unusual(prototypes: int) -> tuple[bool, int]:
    return prototypes != 32, prototypes


def _is_class_vector(shape: tuple[int, ...], batch: int | None) -> bool:
    # One row of six or seven columns may be a single detection.
    flat = len(shape) == 2 or (len(shape) == 4 and shape[2:] == (1, 1))
    return flat and shape[0] == (batch or 1) and shape[1] not in (6, 7)
