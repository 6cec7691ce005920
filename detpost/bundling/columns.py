"""View a model's outputs as one table of candidates, as `model.layouts` and `model.priors` do."""

from collections.abc import Mapping
from itertools import cycle, product
from math import prod
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from detpost.bundling.builder import Symbol, arange, concat
from detpost.model.card import Card, Output, Tensor
from detpost.model.layouts import column_widths, shared_columns
from detpost.model.priors import anchors_of, priors_per_cell


class RawOutput(NamedTuple):
    """One of the model's outputs. `shape` is from a trial run, so only its columns hold for every image."""

    values: Symbol
    shape: tuple[int, ...]


class ColumnBlock(NamedTuple):
    """A float32 (rows, width) matrix for the first image of the batch."""

    values: Symbol
    width: int

    def part(self, start: int, width: int) -> "ColumnBlock":
        return self if width == self.width else ColumnBlock(self.values[:, start : start + width], width)


def read_columns(card: Card, outputs: Mapping[str, RawOutput]) -> dict[str, ColumnBlock]:
    """Return the columns of each role. As in a card, "keypoints" also stands for mask coefficients and angles."""
    parts = _by_role(card.output, outputs)
    shapes = card.shapes
    if shapes is not None and shapes.tensor is not None:
        width = (shapes.points or 0) * (shapes.values or 0)
        parts |= _by_role(replace(card.output, tensors=(shapes.tensor,), skip=width), outputs)
    if "centres" in parts:
        parts["boxes"] = ColumnBlock(concat([parts["centres"].values, parts["sizes"].values], axis=1), 4)
    return parts


def _by_role(output: Output, outputs: Mapping[str, RawOutput]) -> dict[str, ColumnBlock]:
    if output.shared_scores:
        return _with_shared_scores(output, outputs)
    parts: dict[str, ColumnBlock] = {}
    for tensor in output.tensors:
        named = zip(tensor.names, cycle(priors_per_cell(output, 1)))
        whole = _joined([_by_anchor(outputs[name], tensor, anchors) for name, anchors in named])
        widths = column_widths(output, tensor, whole.width)
        assert widths is not None  # the detector has read these outputs
        start = 0
        for role, width in zip(tensor.columns, widths, strict=True):
            parts[role] = whole.part(start, width)
            start += width
        if start < whole.width:
            parts["keypoints"] = whole.part(start, whole.width - start)
    return parts


def _with_shared_scores(output: Output, outputs: Mapping[str, RawOutput]) -> dict[str, ColumnBlock]:
    anchors = priors_per_cell(output, 1)[0]
    parts: dict[str, list[ColumnBlock]] = {role: [] for role in output.roles}
    for tensor in output.tensors:
        levels = [_as_matrix(outputs[name], tensor.axes) for name in tensor.names]
        for anchor, level in product(range(anchors), levels):
            for role, start, width in shared_columns(tensor, level.width, anchors, anchor):
                parts[role].append(level.part(start, width))
    return {role: _joined(blocks) for role, blocks in parts.items()}


def _joined(parts: list[ColumnBlock]) -> ColumnBlock:
    return ColumnBlock(concat([part.values for part in parts]), parts[0].width)


def _by_anchor(raw: RawOutput, tensor: Tensor, anchors: int) -> ColumnBlock:
    """Return an output's rows. Those of a map go anchor by anchor."""
    whole = _as_matrix(raw, tensor.axes)
    if "A" in tensor.axes or "H" not in tensor.axes:
        return whole
    width = whole.width // anchors
    return _joined([whole.part(anchor * width, width) for anchor in range(anchors)])


def _as_matrix(raw: RawOutput, axes: str) -> ColumnBlock:
    first_image = raw.values[tuple(0 if letter in "B1" else slice(None) for letter in axes)]
    left = [letter for letter in axes if letter not in "B1"]
    order = [left.index(letter) for letter in "ANHWPC" if letter in left]
    width = prod(size for size, letter in zip(raw.shape, axes, strict=True) if letter in "PC")
    return ColumnBlock(first_image.astype("float32").transpose(*order).reshape(-1, width), width)


def prior_rows(output: Output, input_wh: Symbol) -> Symbol:
    """Return float32 (N, 5): the centre, size and stride of each row's prior. At a fixed size, runtimes fold this."""
    levels = [_level_priors(output, level, input_wh) for level in range(len(output.strides))]
    if output.shared_scores:
        return concat(levels, axis=1).reshape(-1, 5)
    if not output.anchor_major and not any("H" in tensor.axes for tensor in output.tensors):
        levels = [priors.transpose(1, 0, 2) for priors in levels]
    return concat([priors.reshape(-1, 5) for priors in levels])


def _level_priors(output: Output, level: int, input_wh: Symbol) -> Symbol:
    """Return (priors per cell, cells, 5)."""
    stride = output.strides[level]
    anchors = np.array(anchors_of(output)[level])[:, None]
    spare = stride - 1 if output.cell_rounding == "ceil" else 0
    cells_wh = (input_wh + spare) / stride
    across = cells_wh[0]
    count = across * cells_wh[1]
    numbers = arange(count)[:, None]
    cells_xy = concat([numbers % across, numbers / across], axis=1).astype("float64")

    size_wh = input_wh.astype("float64")
    pitch = size_wh / cells_wh.astype("float64") if output.even_cells else stride
    offsets = output.cell_offset if output.prior_offsets is None else np.array(output.prior_offsets[level])[:, None]
    centres = (cells_xy + offsets) * pitch + output.pixel_offset
    sizes = size_wh.like(anchors)
    if output.anchor_side:
        sizes = sizes * (size_wh / output.anchor_side)
    parts = (centres, 2), (sizes, 2), (size_wh.like(stride), 1)
    return concat([part.astype("float32").expand(len(anchors), count, width) for part, width in parts], axis=2)
