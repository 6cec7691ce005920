"""Resize an image in the graph, with the arithmetic of the library that `model.preprocess.resize` calls.

ONNX's Resize has no area filter and rounds differently, and one grey level can move a quantised model's scores. Here
linear and nearest give OpenCV's bytes, and area and cubic come within one level. The antialiased filters give Pillow's
bytes, except where a version of it runs the vertical pass first. The whole image is never converted to floats.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from detpost.bundling.builder import Symbol, arange, concat, where

_OPENCV_ONE = 2**11  # a weight of 1 in each library's fixed-point arithmetic
_PILLOW_ONE = 2**22


class _Axis(NamedTuple):
    """One side of the image before and after resizing, as int64 scalars."""

    source: Symbol
    target: Symbol

    def step(self) -> Symbol:
        """Return the source pixels per target pixel. The two divisions round as OpenCV's do."""
        return 1 / (self.target.astype("float64") / self.source.astype("float64"))

    def pixels(self) -> Symbol:
        return arange(self.target).astype("float64")

    def clamped(self, indices: Symbol) -> Symbol:
        return indices.astype("int64").clip(0, self.source - 1)


class _Taps(NamedTuple):
    """Each target pixel is a weighted sum of source pixels. Both tensors are (taps, target pixels)."""

    indices: Symbol
    weights: Symbol


def resized_planes(image: Symbol, size_wh: Symbol, interpolation: str) -> Symbol:
    """Turn a uint8 (H, W, 3) image into float32 (3, height, width) grey levels."""
    shape = image.shape()
    return FILTERS[interpolation](image, _Axis(shape[1], size_wh[0]), _Axis(shape[0], size_wh[1])).astype("float32")


def _nearest(image: Symbol, x: _Axis, y: _Axis) -> Symbol:
    columns, rows = (axis.clamped(axis.pixels() * axis.step()) for axis in (x, y))
    return image[rows][:, columns].transpose(2, 0, 1)


def _linear(image: Symbol, x: _Axis, y: _Axis) -> Symbol:
    across = _linear_taps(x, snaps_to_edge=True)
    down = _linear_taps(y, snaps_to_edge=False)
    # Only the rows that are needed are read. Transposed, a column is one block of memory, which gathers quickly.
    columns = _transposed(image[down.indices.reshape(-1)], x.source)
    left, right = (columns[across.indices[tap]].astype("int32") * across.weights[tap][:, None] for tap in (0, 1))
    rows = ((left + right) / 16).reshape(-1, 2, y.target) * down.weights / 2**16
    levels = (rows[:, 0] + rows[:, 1] + 2) / 4
    return levels.reshape(x.target, -1).transpose(1, 0).reshape(3, y.target, x.target)


def _linear_taps(axis: _Axis, snaps_to_edge: bool) -> _Taps:
    centres = ((axis.pixels() + 0.5) * axis.step() - 0.5).astype("float32")
    if snaps_to_edge:
        centres = centres.clip(0, (axis.source - 1).astype("float32"))
    before = centres.apply("Floor")
    share = (centres - before)[None]
    weights = (concat([1 - share, share]) * _OPENCV_ONE).apply("Round").astype("int32")
    return _Taps(axis.clamped(before + before.like([[0], [1]])), weights)


def _cubic(image: Symbol, x: _Axis, y: _Axis) -> Symbol:
    def taps(axis: _Axis) -> _Taps:
        centres = ((axis.pixels() + 0.5) * axis.step() - 0.5).astype("float32")
        indices = centres.apply("Floor") + centres.like([[-1], [0], [1], [2]])
        return _Taps(axis.clamped(indices), _cubic_kernel(indices - centres, -0.75))

    return _separable(image, x, y, taps(x), taps(y)).apply("Round").clip(0, 255)


def _area(image: Symbol, x: _Axis, y: _Axis) -> Symbol:
    enlarges = (x.target > x.source) | (y.target > y.source)

    def taps(axis: _Axis) -> _Taps:
        step = axis.step()
        start = axis.pixels() * step
        numbers = arange(step.astype("int64") + 2).astype("float64")[:, None]
        indices = start.astype("int64").astype("float64") + numbers
        covered = ((indices + 1).minimum(start + step) - indices.maximum(start)).maximum(0) / step
        # If either side grows, OpenCV gives all that the first pixel does not cover to the second.
        first = covered[0]
        two_taps = where(numbers < 1, first, where(numbers < 2, 1 - first, 0))
        return _Taps(axis.clamped(indices), where(enlarges, two_taps, covered).astype("float32"))

    return _separable(image, x, y, taps(x), taps(y)).apply("Round").clip(0, 255)


def _antialiased(kernel: Callable[[Symbol], Symbol], radius: int, image: Symbol, x: _Axis, y: _Axis) -> Symbol:
    def taps(axis: _Axis) -> _Taps:
        step = axis.source.astype("float64") / axis.target.astype("float64")
        width = step.maximum(1)
        centres = (axis.pixels() + 0.5) * step
        first = (centres - width * radius + 0.5).astype("int64").maximum(0)
        indices = first + arange((width * 2 * radius).astype("int64") + 1)[:, None]
        weights = where(indices < axis.source, kernel((indices.astype("float64") - centres + 0.5) / width), 0)
        scaled = weights / weights.sum(0) * _PILLOW_ONE
        return _Taps(axis.clamped(indices), where(scaled < 0, scaled - 0.5, scaled + 0.5).astype("int32"))

    def to_levels(sums: Symbol) -> Symbol:
        return ((sums + _PILLOW_ONE // 2) / _PILLOW_ONE).astype("float32").clip(0, 255).astype("uint8")

    return _separable(image, x, y, taps(x), taps(y), to_levels)


def _triangle_kernel(offsets: Symbol) -> Symbol:
    return (1 - abs(offsets)).maximum(0)


def _cubic_kernel(offsets: Symbol, slope: float = -0.5) -> Symbol:
    distance = abs(offsets)
    near = (distance * (slope + 2) - (slope + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * slope
    return where(distance < 1, near, where(distance < 2, far, 0))


def _separable(
    image: Symbol, x: _Axis, y: _Axis, across: _Taps, down: _Taps, after_pass: Callable[[Symbol], Symbol] = lambda v: v
) -> Symbol:
    columns = after_pass(_weighted_rows(_transposed(image, x.source), across))
    rows = after_pass(_weighted_rows(columns.reshape(-1, y.source).transpose(1, 0), down))
    return rows.reshape(-1, 3).transpose(1, 0).reshape(3, y.target, x.target)


def _transposed(image: Symbol, width: Symbol) -> Symbol:
    """Turn (H, W, 3) into (W, 3 * H), by way of a matrix, which ONNX Runtime transposes fastest."""
    return image.apply("Flatten", axis=1).transpose(1, 0).reshape(width, -1)


def _weighted_rows(matrix: Symbol, taps: _Taps) -> Symbol:
    """Sum the rows tap by tap, so that memory does not grow with the number of taps."""

    def add_tap(tap: Symbol, sums: Symbol) -> tuple[Symbol, bool]:
        return sums + matrix[taps.indices[tap]].astype(sums.dtype) * taps.weights[tap][:, None], True

    zeros = taps.weights.like(0).expand(taps.indices.shape()[1], matrix.shape()[1])
    return matrix.graph.loop(taps.indices.length(), zeros, add_tap)


FILTERS: dict[str, Callable[[Symbol, _Axis, _Axis], Symbol]] = {
    "linear": _linear,
    "nearest": _nearest,
    "cubic": _cubic,
    "area": _area,
    "antialias": partial(_antialiased, _triangle_kernel, 1),
    "antialias-cubic": partial(_antialiased, _cubic_kernel, 2),
}
