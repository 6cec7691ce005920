"""Exact greedy non-maximum suppression of rotated boxes."""

import numpy as np

from detpost.arrays import Floats, Ints
from detpost.core.boxes import shared_areas
from detpost.shapes.rotated import rotated_iou, upright_around

# The best boxes suppress most others. In blocks, the others are never compared among themselves.
_BLOCK = 256


def suppress_rotated(corners: Floats, iou: float, groups: Ints | None, most: int) -> Ints:
    """Return the ascending indices that survive among corners that are sorted best first; `most` at least."""
    upright = upright_around(corners)
    threshold = float(np.float32(iou))

    def clashes(better: Ints, worse: Ints) -> tuple[Ints, Ints]:
        near = (shared_areas(upright[better, None], upright[worse]) > 0) & (better[:, None] < worse)
        i, j = np.nonzero(near if groups is None else near & (groups[better, None] == groups[worse]))
        over = rotated_iou(corners[better[i]], corners[worse[j]]) > threshold
        return i[over], j[over]

    kept = np.empty(0, np.intp)
    for start in range(0, len(corners), _BLOCK):
        block = np.arange(start, min(start + _BLOCK, len(corners)))
        block = np.delete(block, clashes(kept, block)[1])
        alive = [True] * len(block)
        for better, worse in zip(*(side.tolist() for side in clashes(block, block)), strict=True):
            alive[worse] = alive[worse] and not alive[better]
        kept = np.concatenate([kept, block[np.array(alive, bool)]])
        # Several labels of one box are several entries, so only boxes that differ count.
        if len(kept) >= most and len(np.unique(corners[kept], axis=0)) >= most:
            break
    return kept
