"""Box codings in NumPy. `core.candidates` states each formula."""

import numpy as np
from numpy.typing import NDArray

from detpost.core.boxes import corners_from_cxcywh, corners_from_xywh
from detpost.core.candidates import Array, Candidates
from detpost.core.detections import Floats, Ints


def take_rows(table: Array, rows: Ints) -> Array:
    """Gather rows of an (N, C) view along whichever axis lies closest in memory."""
    if table.T.flags.c_contiguous:
        return table.T.take(rows, axis=1).T
    return table[rows]


def decode(candidates: Candidates, image: int, rows: Ints) -> NDArray[np.float32]:
    """Return the corners of some rows, in the model's units."""
    values = take_rows(candidates.boxes[image], rows).astype(np.float32, copy=False)
    corners: Floats
    match candidates.coding:
        case "xyxy":
            corners = values
        case "yxyx":
            corners = values[:, [1, 0, 3, 2]]
        case "xywh":
            corners = corners_from_xywh(values)
        case "cxcywh":
            corners = corners_from_cxcywh(values)
        case "prior":
            centres, sizes = _priors(candidates, rows)
            shift, growth = np.float32(candidates.variances[0]), np.float32(candidates.variances[1])
            factors = np.exp(values[:, 2:] * growth, dtype=np.float64).astype(np.float32)
            corners = corners_from_cxcywh(np.hstack([values[:, :2] * shift * sizes + centres, factors * sizes]))
        case "distribution":
            centres, sizes = _priors(candidates, rows)
            distances = values if values.shape[1] == 4 else _expectations(values)
            corners = np.hstack([centres - distances[:, :2] * sizes, centres + distances[:, 2:] * sizes])
    return corners.astype(np.float32, copy=False)


def _priors(candidates: Candidates, rows: Ints) -> tuple[Floats, Floats]:
    assert candidates.priors is not None
    priors = candidates.priors[rows]
    return priors[:, :2], priors[:, 2:]


def _expectations(logits: Floats) -> Floats:
    bins = logits.shape[1] // 4
    runs = logits.astype(np.float64).reshape(-1, 4, bins)
    weights = np.exp(runs - runs.max(axis=2, keepdims=True))
    distances: Floats = ((weights * np.arange(bins)).sum(axis=2) / weights.sum(axis=2)).astype(np.float32)
    return distances
