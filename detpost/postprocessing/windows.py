"""Where a mask is read from the prototypes, and the contract that both tracers keep, to the byte.

A mask is where the weighted sum of the prototypes, interpolated linearly at each pixel's centre, is above 0, within its
box. Down a column of the image that sum is linear between two rows of cells, so a tracer finds where it crosses 0
and never visits the pixels: the work follows the box's width, and the memory its outline.

1. A cell's logit is the float32 of the sum over the channels, in order and in float64; 0 if that is not finite.
2. Column x lies at p = x * step_x + start_x, clipped to the window. With f = float32(p - floor(p)), each row of cells
   gives v = logit[floor(p)] * (1 - f) + logit[the next, or the last] * f in float32.
3. The column has an edge at `top` if its first v is above 0, at `bottom` if its last is, and between rows j and j + 1
   if only one of theirs is: at ceil((j + v[j] / (v[j] - v[j + 1]) - start_y) / step_y) in float64, clipped to the box.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from detpost.core.candidates import Candidates, Kept
from detpost.core.placement import Placement, Units
from detpost.shapes.masks import Edges

# Mirrors `Window` in cuda/masks.cu. Starts count from the window's first cell; right and bottom are excluded.
WINDOW = np.dtype(
    [
        *((name, "f8") for name in ("step_x", "step_y", "start_x", "start_y")),
        *((name, "i4") for name in ("image", "row", "image_height", "left", "top", "right", "bottom")),
        *((name, "i4") for name in ("cell_x", "cell_y", "cells_across", "cells_down", "workspace")),
    ],
    align=True,
)
Windows: TypeAlias = NDArray[np.void]
# Returns each window's edges, in any order and with pairs that undo one another.
Tracer: TypeAlias = Callable[[Candidates, Windows], list[Edges]]


def windows_of(kept: Kept, image: int, placement: Placement, units: Units, cells_wh: tuple[int, int]) -> Windows:
    pixels = np.ceil(placement.to_image(kept.boxes, units)).reshape(-1, 2, 2)
    low = pixels[:, 0]
    high = pixels.max(axis=1)
    per_input = np.divide(cells_wh, placement.input_wh)
    step = per_input * placement.scale_xy
    start = 0.5 * step + per_input * placement.offset_xy - 0.5
    first = np.floor(low * step + start).clip(0, np.subtract(cells_wh, 1))
    last = (np.floor((high - 1) * step + start) + 1).clip(first, np.subtract(cells_wh, 1))
    windows = np.zeros(len(low), WINDOW)
    windows["image"] = image
    windows["row"] = kept.rows
    windows["image_height"] = placement.image_wh[1]
    windows["step_x"], windows["step_y"] = step
    windows["start_x"], windows["start_y"] = (start - first).T
    windows["left"], windows["top"], windows["right"], windows["bottom"] = np.hstack([low, high]).T
    windows["cell_x"], windows["cell_y"] = first.T
    windows["cells_across"], windows["cells_down"] = (last - first + 1).T
    return windows
