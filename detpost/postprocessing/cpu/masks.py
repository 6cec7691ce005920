"""Tracing masks in NumPy. `post.windows` states the contract."""

import numpy as np

from detpost.core.candidates import Candidates
from detpost.postprocessing.windows import Windows
from detpost.shapes.masks import Edges


def trace_on_cpu(candidates: Candidates, windows: Windows) -> list[Edges]:
    with np.errstate(all="ignore"):
        return [_trace(candidates, *window) for window in windows.tolist()]


def _trace(candidates: Candidates, step_x: float, step_y: float, start_x: float, start_y: float, *whole: int) -> Edges:
    image, row, height, left, top, right, bottom, cell_x, cell_y, across, down, _ = whole
    assert candidates.prototypes is not None and candidates.extras is not None
    cells = candidates.prototypes[image, :, cell_y : cell_y + down, cell_x : cell_x + across]
    weights = candidates.extras[image, row].astype(np.float32, copy=False)
    summed = np.einsum("c,chw->hw", weights, cells.astype(np.float32, copy=False), dtype=np.float64)
    logits = summed.T.astype(np.float32, order="C")
    logits[~np.isfinite(logits)] = 0

    places = (np.arange(left, right) * step_x + start_x).clip(0, across - 1)
    before = places.astype(np.intp)
    share = (places - before).astype(np.float32)[:, None]
    values = logits[before] * (1 - share) + logits[np.minimum(before + 1, across - 1)] * share

    inside = np.zeros((len(values), down + 2), bool)
    np.greater(values, 0, out=inside[:, 1:-1])
    x, below = np.nonzero(inside[:, 1:] != inside[:, :-1])
    upper, lower = (values[x, rows.clip(0, down - 1)].astype(np.float64) for rows in (below - 1, below))
    y = np.ceil((below - 1 + upper / (upper - lower) - start_y) / step_y)
    y[below == 0] = top
    y[below == down] = bottom
    edges: Edges = (x + left) * height + np.fmin(np.fmax(y, top), bottom).astype(np.int64)
    return edges
