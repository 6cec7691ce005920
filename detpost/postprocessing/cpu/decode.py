"""Box codings in NumPy. `core.candidates` states each formula."""

import numpy as np
from numpy.typing import NDArray

from detpost.arrays import Floats, Ints
from detpost.core.boxes import cxcywh_to_xyxy, xywh_to_xyxy
from detpost.core.candidates import WITH_SIGMOID, Array, Candidates
from detpost.shapes.rotated import corners_of, upright_around


def take_rows(table: Array, rows: Ints) -> Array:
    """Gather rows of an (N, C) view along whichever axis lies closest in memory."""
    if table.T.flags.c_contiguous:
        return table.T.take(rows, axis=1).T
    return table[rows]


def decode(candidates: Candidates, image: int, rows: Ints) -> NDArray[np.float32]:
    """Return the corners of some rows, in the model's units."""
    if candidates.coding == "rotated":
        return upright_around(rotated_corners(candidates, image, rows)).astype(np.float32, copy=False)
    values = take_rows(candidates.boxes[image], rows).astype(np.float32, copy=False)
    if values.shape[1] > 4:
        values = _expectations(values)
    if candidates.y_first:
        values = values[:, [1, 0, 3, 2]]
    corners: Floats
    match candidates.coding:
        case "xyxy":
            corners = values
        case "yxyx":
            corners = values[:, [1, 0, 3, 2]]
        case "xywh":
            corners = xywh_to_xyxy(values)
        case "cxcywh":
            corners = cxcywh_to_xyxy(values)
        case _:
            assert candidates.priors is not None
            corners = _from_priors(values, candidates.priors[rows], candidates)
    return corners.astype(np.float32, copy=False)


def rotated_corners(candidates: Candidates, image: int, rows: Ints) -> Floats:
    boxes = take_rows(candidates.boxes[image], rows).astype(np.float32, copy=False)
    return corners_of(boxes, extras_of(candidates, image, rows)[:, 0])


def extras_of(candidates: Candidates, image: int, rows: Ints) -> Floats:
    assert candidates.extras is not None
    return np.ascontiguousarray(take_rows(candidates.extras[image], rows), np.float32)


def sigmoid(logits: Floats) -> NDArray[np.float32]:
    return (1 / (1 + np.exp(-logits, dtype=np.float64))).astype(np.float32)  # type: ignore[no-any-return]


def _from_priors(values: Floats, priors: Floats, candidates: Candidates) -> Floats:
    centres = priors[:, :2]
    sizes = priors[:, 2:4]
    strides = priors[:, 4:]
    shifts = values[:, :2]
    factors = values[:, 2:]
    match candidates.coding:
        case "distribution":
            return np.hstack([centres - shifts * sizes, centres + factors * sizes])
        case "offset":
            shifts = shifts * sizes
        case "prior":
            first, second = map(np.float32, candidates.variances)
            shifts = shifts * first * sizes
            factors = _exp(factors * second)
        case "anchor":
            doubled = (sigmoid(values) if candidates.activation in WITH_SIGMOID else values) * np.float32(2)
            shifts = (doubled[:, :2] - np.float32(0.5)) * strides
            factors = doubled[:, 2:] * doubled[:, 2:]
        case "tanh":
            shifts = np.tanh(shifts, dtype=np.float64).astype(np.float32) * strides
            factors = sigmoid(factors)
        case "anchor-exp":
            if candidates.activation in WITH_SIGMOID:
                shifts = sigmoid(shifts)
            shifts = shifts * strides
            factors = _exp(factors)
    return cxcywh_to_xyxy(np.hstack([shifts + centres, factors * sizes]))


def _exp(values: Floats) -> Floats:
    return np.exp(values, dtype=np.float64).astype(np.float32)


def _expectations(logits: Floats) -> Floats:
    bins = logits.shape[1] // 4
    runs = logits.astype(np.float64).reshape(-1, 4, bins)
    weights = np.exp(runs - runs.max(axis=2, keepdims=True))
    distances: Floats = ((weights * np.arange(bins)).sum(axis=2) / weights.sum(axis=2)).astype(np.float32)
    return distances
