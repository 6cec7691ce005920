"""Picking the best: argmax, top-k and NMS. NaN ranks last, ties go to the lower index, and indices are int64."""

from numbers import Real
from typing import Any

from detpost.core.candidates import Array
from detpost.errors import UsageError
from detpost.ops import cpu, cuda
from detpost.ops.arguments import as_arrays, check_integer, expect_shape


def argmax(x: Any, axis: int = -1) -> Array:
    """Return the index of the largest value along an axis, or 0 where all are NaN. An empty axis is an error."""
    index, (x,) = as_arrays(x=x)
    axis = check_integer("axis", axis)
    if not -x.ndim <= axis < x.ndim:
        raise UsageError(f"expected x of a shape with an axis {axis}, found {x.shape}")
    if not x.shape[axis]:
        raise UsageError(f"expected x of a shape with 1 or more along axis {axis}, found {x.shape}: the axis is empty")
    axis %= x.ndim
    if index is None:
        return cpu.argmax(x, axis)
    return cuda.argmax(cuda.gpu_on_current_stream(index), x, axis)


def top_k(x: Any, k: int) -> tuple[Array, Array]:
    """Return the k largest values along the last axis, largest first and in x's type, and their indices.

    A `k` that is longer than the axis is an error. On a GPU, each row of a 64-bit type is read `k` times, so cast to
    float32 for a large `k`.
    """
    index, (x,) = as_arrays(x=x)
    k = check_integer("k", k, 0)
    if not x.ndim or x.shape[-1] < k:
        raise UsageError(f"expected x of shape (..., {k} or more) for k = {k}, found {x.shape}")
    if index is None:
        return cpu.top_k(x, k)
    return cuda.top_k(cuda.gpu_on_current_stream(index), x, k)


def nms(boxes: Any, scores: Any, iou: float, class_ids: Any = None) -> Array:
    """Return the indices that greedy NMS keeps, by falling score.

    Boxes are (N, 4), as left, top, right and bottom, and are compared in float32. A kept box suppresses those of its
    class that overlap it by more than `iou`. NaN scores and boxes that are not finite are dropped. On a GPU this runs
    in one block, and waits for the number kept, which is the result's length.
    """
    index, (boxes, scores, class_ids) = as_arrays(boxes=boxes, scores=scores, class_ids=class_ids)
    if boxes.shape == (0,):  # an empty list
        boxes = boxes.reshape(0, 4)
    if boxes.ndim != 2 or boxes.shape[1] != 4:
        raise UsageError(f"expected boxes of shape (N, 4), found {boxes.shape}")
    expect_shape("scores", scores, boxes.shape[:1], f"boxes of shape {boxes.shape}")
    expect_shape("class_ids", class_ids, boxes.shape[:1], f"boxes of shape {boxes.shape}")
    if not (isinstance(iou, Real) and 0 <= float(iou) <= 1):
        raise UsageError(f"expected iou from 0 to 1, found {iou!r}")
    if index is None:
        return cpu.nms(boxes, scores, float(iou), class_ids)
    return cuda.nms(cuda.gpu_on_current_stream(index), boxes, scores, float(iou), class_ids)
