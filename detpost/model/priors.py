"""Grids of cells, and the prior boxes that lie on them."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from detpost.model.card import Output

_USUAL_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32), (8, 16, 32, 64, 128), (4, 8, 16, 32, 64))


def cells(size_wh: tuple[int, int], stride: int) -> tuple[int, int]:
    return -(-size_wh[0] // stride), -(-size_wh[1] // stride)


def row_count(size_wh: tuple[int, int], strides: tuple[int, ...], per_cell: tuple[int, ...]) -> int:
    grids = (cells(size_wh, stride) for stride in strides)
    return sum(across * down * count for (across, down), count in zip(grids, per_cell, strict=True))


def priors_per_cell(output: Output) -> tuple[int, ...]:
    return tuple(map(len, output.prior_sizes)) or (1,) * len(output.strides)


def strides_giving(rows: int, size_wh: tuple[int, int], per_cell: int = 1) -> Iterator[tuple[int, ...]]:
    """Yield the usual sets of strides whose grids have this many rows in all."""
    return (strides for strides in _USUAL_STRIDES if row_count(size_wh, strides, (per_cell,) * len(strides)) == rows)


@lru_cache(maxsize=16)
def prior_table(output: Output, size_wh: tuple[int, int]) -> NDArray[np.float32]:
    """Return (N, 4) centres and sizes in input pixels: level by level, row by row, size by size."""
    levels = []
    for stride, sizes in zip(output.strides, output.prior_sizes or [(s,) for s in output.strides], strict=True):
        across, down = cells(size_wh, stride)
        y, x, size = np.meshgrid(np.arange(down), np.arange(across), sizes, indexing="ij")
        pitch = np.divide(size_wh, (across, down)) if output.even_cells else stride
        centres = (np.stack([x, y], axis=-1) + output.cell_offset) * pitch + output.pixel_offset
        levels.append(np.concatenate([centres, np.stack([size, size], axis=-1)], axis=-1).reshape(-1, 4))
    table = np.concatenate(levels).astype(np.float32)
    table.flags.writeable = False
    return table
