"""Names for the kinds of NumPy array that the package passes around, and the limits of their stored values."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.floating[Any]]
Ints: TypeAlias = NDArray[np.integer[Any]]
Bools: TypeAlias = NDArray[np.bool_]
Pixels: TypeAlias = NDArray[np.uint8]  # (height, width, 3) BGR

BOX_DECIMALS = 2  # of a stored coordinate
MAX_NUMBER = 1e15  # of any value that is read
MAX_CELLS = 20_000_000  # an image's boxes, times the labels or the keypoints of the box with the most
