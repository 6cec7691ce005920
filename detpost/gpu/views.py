"""Describes a device array to a kernel: the structs `View` of ops/view.cuh and `Rows` of ops/rows.cuh."""

from math import prod

import numpy as np
from numpy.typing import NDArray

from detpost.core.candidates import Array
from detpost.errors import UsageError

ELEMENT_TYPES = tuple(map(np.dtype, ("f4", "f2", "f8", "i8", "i4", "i2", "i1", "u8", "u4", "u2", "u1")))
VIEW = np.dtype([("data", "u8"), ("strides", "i8", (3,)), ("type", "i4")], align=True)
MOST_AXES = 8
ROWS = np.dtype(
    [
        ("data", "u8"),
        *((name, "i8", (MOST_AXES,)) for name in ("lengths", "strides")),
        *((name, "i8") for name in ("count", "length", "step")),
        *((name, "i4") for name in ("axes", "type")),
    ],
    align=True,
)

_CODES = {dtype: code for code, dtype in enumerate(ELEMENT_TYPES)}
_CODES[np.dtype(bool)] = _CODES[np.dtype("u1")]


def view_of(array: Array | None) -> tuple[int, tuple[int, ...], int]:
    """Return the fields of a `View`. Axes of length one broadcast."""
    if array is None:
        return 0, (0, 0, 0), 0
    strides = [stride if length > 1 else 0 for length, stride in zip(array.shape, array.strides, strict=True)]
    return array.data.ptr, (*strides, 0, 0)[:3], _code(array)


def rows_of(array: Array | None, axis: int | None = None) -> NDArray[np.void]:
    """Return a `Rows` whose rows run along an axis. Without one, each element is a row."""
    if array is None:
        return np.zeros(1, ROWS)
    axes = list(zip(array.shape, array.strides, strict=True))
    along = (1, 0) if axis is None else axes.pop(axis)
    lengths: list[int] = []
    strides: list[int] = []
    for length, stride in reversed(axes):
        if lengths and stride == lengths[-1] * strides[-1]:  # one axis instead of two spares the kernel a division
            lengths[-1] *= length
        elif length != 1:
            lengths.append(length)
            strides.append(stride)
    spare = [0] * (MOST_AXES - len(lengths))
    fields = array.data.ptr, lengths + spare, strides + spare, prod(lengths), *along, len(lengths), _code(array)
    return np.array([fields], ROWS)


def _code(array: Array) -> int:
    if array.dtype not in _CODES:
        raise UsageError(f"expected an array of integers or floats, found {array.dtype}")
    return _CODES[array.dtype]
