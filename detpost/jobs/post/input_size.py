"""The size of the model's input where nothing states it: read from the grid, or else held against the boxes."""

from collections.abc import Iterable
from math import isqrt

import numpy as np

from detpost.arrays import Floats
from detpost.core.placement import Placement
from detpost.errors import UsageError

ASK_FOR_SIZE = "pass the size that the model ran at with --imgsz WxH"

# Rows of the usual grids for each cell of the coarsest level, and that level's stride.
_GRIDS = ((21, 32), (63, 32), (85, 64), (255, 64), (15, 32))
_MARGIN = 0.1  # of the input's side: how far a correct box may reach out of the image
_ENOUGH_BOXES = 20
_LEAST_REACH = 0.85  # of the input's side, by the furthest of enough boxes


class AssumedSize:
    """Gathers confident boxes in pixels of the input, and refuses a size that they contradict."""

    def __init__(self) -> None:
        self._boxes = 0
        self._outside = 0
        self._reach = 0.0

    def add(self, boxes: Floats, placement: Placement) -> None:
        corners = boxes.reshape(-1, 2, 2)
        margin = np.multiply(placement.input_wh, _MARGIN)
        start, end = placement.offset_xy - margin, np.add(placement.offset_xy, placement.resized_wh) + margin
        self._boxes += len(boxes)
        self._outside += int(((corners < start) | (corners > end)).any(axis=(1, 2)).sum())
        self._reach = max(self._reach, float((corners / placement.input_wh).max(initial=0)))

    def check(self, size: str) -> None:
        if self._outside > self._boxes / 20:
            found = f"{self._outside:,} of {self._boxes:,} boxes would lie outside the image"
        elif self._boxes >= _ENOUGH_BOXES and self._reach < _LEAST_REACH:
            found = f"all {self._boxes:,} boxes would lie in its first {self._reach:.0%}"
        else:
            return
        raise UsageError(f"nothing states the input size, and at {size} {found}; {ASK_FOR_SIZE}")


def size_from_grid(shapes: Iterable[tuple[int, ...]]) -> tuple[int, int] | None:
    """Return the input size that the usual strides imply. A count of rows can only tell a square one."""
    shapes = [shape for shape in shapes if shape]
    channels_first = {shape[-2:] for shape in shapes}
    channels_last = {shape[-3:-1] for shape in shapes}
    return _size_from_maps(channels_first) or _size_from_maps(channels_last) or _size_from_rows(shapes)


def _size_from_maps(grids: set[tuple[int, ...]]) -> tuple[int, int] | None:
    """Look for three feature maps of the strides 8, 16 and 32."""
    for rows, columns in sorted((grid for grid in grids if len(grid) == 2 and min(grid) > 3), reverse=True):
        if {(rows // 2, columns // 2), (rows // 4, columns // 4)} <= grids:
            return 8 * columns, 8 * rows
    return None


def _size_from_rows(shapes: list[tuple[int, ...]]) -> tuple[int, int] | None:
    sides = {side for shape in shapes for side in shape}
    rows = max(sides, default=0)
    cells = isqrt(rows)
    if rows >= 64 and cells**2 == rows and {rows // 4, rows // 16} <= sides:  # an array for each level
        return 8 * cells, 8 * cells
    for per_cell, stride in _GRIDS:
        cells = isqrt(rows // per_cell)
        if rows and per_cell * cells**2 == rows:
            return stride * cells, stride * cells
    return None
