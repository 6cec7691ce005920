"""Tensors saved as bare values, as `fwrite` and `tofile` do. The model supplies their type and shape."""

from collections.abc import Mapping, Sequence
from math import prod
from pathlib import Path

import numpy as np

from detpost.jobs.post.arrays import ExpectedOutput, assign
from detpost.jobs.post.npy import Arrays, read_bare_values

# Many runtimes hand an output of the first type to the caller as the second.
_CONVERTED = {"float16": "float32", "int64": "int32"}


def read_bare(files: Mapping[str, Path], outputs: Sequence[ExpectedOutput], batch: int) -> Arrays:
    """Return the model's outputs for a batch. Raises ModelError, with both sizes, if no file fits one of them."""
    sizes = {label: path.stat().st_size for label, path in files.items()}

    def fits(label: str, output: ExpectedOutput) -> bool:
        return _type_that_fits(sizes[label], output, batch) is not None

    def misfit(output: ExpectedOutput) -> str:
        shape = _shape_of(output, batch)
        size = prod(side for side in shape if side >= 0) * np.dtype(output.dtype).itemsize
        needed = f"a multiple of {size:,}" if -1 in shape else f"{size:,}"
        sides = ", ".join("rows" if side < 0 else str(side) for side in shape)
        found = " and ".join(f"{size:,}" for size in sizes.values())
        return f"found {found} bytes, but the output {output.name} takes {needed} bytes ({output.dtype}, {sides})"

    labels = assign(list(files), outputs, fits, misfit)
    arrays = {}
    for output in outputs:
        label = labels[output.name]
        dtype = _type_that_fits(sizes[label], output, batch)
        assert dtype is not None
        arrays[output.name] = read_bare_values(files[label], dtype).reshape(_shape_of(output, batch))
    return arrays


def _shape_of(output: ExpectedOutput, batch: int) -> list[int]:
    """Return the output's shape, with -1 for a number of rows that depends on the image."""
    open_sides = {"B": batch, "N": -1} if output.has_free_rows else {"B": batch}
    return [open_sides.get(axis, side) for axis, side in zip(output.axes, output.shape, strict=True)]


def _type_that_fits(size: int, output: ExpectedOutput, batch: int) -> str | None:
    shape = _shape_of(output, batch)
    values = prod(side for side in shape if side >= 0)
    if -1 in shape:  # the size then says nothing about the type
        return None if size % (values * np.dtype(output.dtype).itemsize) else output.dtype
    dtypes = output.dtype, _CONVERTED.get(output.dtype, output.dtype)
    return next((dtype for dtype in dtypes if size == values * np.dtype(dtype).itemsize), None)
