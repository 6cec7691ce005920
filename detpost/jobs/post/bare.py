"""Tensors saved as bare values, as `fwrite` and `tofile` do. The model supplies their type and shape."""

from collections.abc import Mapping, Sequence
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detpost.core.text import first_few
from detpost.errors import ModelError, log
from detpost.jobs.post.arrays import ExpectedOutput, assign
from detpost.jobs.post.npy import Arrays, read_bare_values

# Many runtimes hand an output of the first type to the caller as the second.
_CONVERTED = {"float16": "float32", "int64": "int32"}
_LARGEST_INTEGER = 2**24  # no class id or count is larger, and the bytes of any whole float32 but 0 are
# By the channels' axis. In the right order, real heads stayed under 0.4 with their channels first, and else under 2.2.
_CLEAR_RATIOS = {1: 2, -1: 4}


def read_bare(files: Mapping[str, Path], outputs: Sequence[ExpectedOutput], batch: int) -> Arrays:
    """Return the model's outputs for a batch. Raises ModelError, with both sizes, if no file fits one of them."""
    sizes = {label: path.stat().st_size for label, path in files.items()}

    def fits(label: str, output: ExpectedOutput) -> bool:
        return _type_that_fits(sizes[label], output, batch) is not None

    def misfit(output: ExpectedOutput, rows: int = -1) -> str:
        shape = _shape_of(output, batch, rows)
        size = prod(side for side in shape if side >= 0) * np.dtype(output.dtype).itemsize
        needed = f"a multiple of {size:,}" if -1 in shape else f"{size:,}"
        sides = ", ".join("rows" if side < 0 else str(side) for side in shape)
        found = " and ".join(f"{size:,}" for size in sizes.values())
        text = f"found {found} bytes, but the output {output.name} takes {needed} bytes ({output.dtype}, {sides})"
        if len(files) < len(outputs):
            text += f"; the model has {len(outputs)} outputs, and each needs a file of its own"
        return text

    labels = assign(list(files), outputs, fits, misfit)
    arrays = {}
    rows = -1
    # Where the rows are free, the floats tell their number, and that tells the integers' width.
    for output in sorted(outputs, key=lambda output: not output.dtype.startswith("float")):
        label = labels[output.name]
        dtype = _type_that_fits(sizes[label], output, batch, rows)
        if dtype is None:
            raise ModelError(misfit(output, rows))
        array = read_bare_values(files[label], dtype).reshape(_shape_of(output, batch, rows))
        if output.has_free_rows and "N" in output.axes:
            rows = array.shape[output.axes.index("N")]
        if dtype == "int32" and array.max(initial=0) > _LARGEST_INTEGER:  # some runtimes write every output as floats
            array = array.view(np.float32)
        arrays[output.name] = array
    for axes in ("BCN", "BNC", "BCHW", "BHWC"):
        heads = {output.name: arrays[output.name] for output in outputs if output.axes == axes and not output.ragged}
        arrays |= _in_model_order(heads, axes)
    return {output.name: arrays[output.name] for output in outputs}


def _in_model_order(heads: Arrays, axes: str) -> Arrays:
    """Transpose heads that were saved with their channels at the other end, which their size cannot show.

    Each channel has its own typical value. Read in the wrong order, it is a mix of them all, and the means are alike.
    """
    stated, saved = (1, -1) if axes[1] == "C" else (-1, 1)

    def spread(head: NDArray[Any]) -> Any:
        return np.std(np.moveaxis(head, stated, 0).reshape(head.shape[stated], -1).mean(axis=1, dtype=np.float64))

    transposed = {
        name: np.moveaxis(head.reshape(np.moveaxis(head, stated, saved).shape), saved, stated)
        for name, head in heads.items()
        if 1 not in head.shape[1:]
    }
    if not transposed:
        return heads
    with np.errstate(all="ignore"):
        ratios = np.clip([spread(transposed[name]) / spread(heads[name]) for name in transposed], 0.01, 100)
    if not np.log(ratios).mean() > np.log(_CLEAR_RATIOS[stated]):
        return heads
    log.warning("%s: the channels were saved at the other end, and are read so", first_few(list(transposed)))
    return {name: np.ascontiguousarray(head) for name, head in transposed.items()}


def _shape_of(output: ExpectedOutput, batch: int, rows: int) -> list[int]:
    """Return the output's shape. `rows` stands for a number that depends on the image, and is -1 until it is known."""
    open_sides = {"B": batch, "N": rows} if output.has_free_rows else {"B": batch}
    return [open_sides.get(axis, side) for axis, side in zip(output.axes, output.shape, strict=True)]


def _type_that_fits(size: int, output: ExpectedOutput, batch: int, rows: int = -1) -> str | None:
    shape = _shape_of(output, batch, rows)
    values = prod(side for side in shape if side >= 0)
    dtypes = output.dtype, _CONVERTED.get(output.dtype, output.dtype)
    if -1 in shape:  # the size then says little about the type
        return next((dtype for dtype in dtypes if not size % (values * np.dtype(dtype).itemsize)), None)
    return next((dtype for dtype in dtypes if size == values * np.dtype(dtype).itemsize), None)
