"""Describes a device array to a kernel: the `View` struct of ops/view.cuh."""

import numpy as np

from detpost.core.candidates import Array
from detpost.errors import UsageError

ELEMENT_TYPES = tuple(map(np.dtype, ("f4", "f2", "f8", "i8", "i4", "i2", "i1", "u8", "u4", "u2", "u1")))
VIEW = np.dtype([("data", "u8"), ("strides", "i8", (3,)), ("type", "i4")], align=True)

_CODES = {dtype: code for code, dtype in enumerate(ELEMENT_TYPES)}


def view_of(array: Array | None) -> tuple[int, tuple[int, ...], int]:
    """Return the fields of a `View`. Axes of length one broadcast."""
    if array is None:
        return 0, (0, 0, 0), 0
    if array.dtype not in _CODES:
        raise UsageError(f"expected an array of integers or floats, found {array.dtype}")
    strides = [stride if length > 1 else 0 for length, stride in zip(array.shape, array.strides, strict=True)]
    return array.data.ptr, (*strides, 0, 0)[:3], _CODES[array.dtype]
