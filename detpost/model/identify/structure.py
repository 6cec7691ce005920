"""Turn what the graph states about its outputs into evidence: the readings that it rules out, and the head's grids."""

from collections import Counter
from itertools import product
from math import gcd, prod
from typing import Literal, NamedTuple

import numpy as np

from detpost.arrays import Floats
from detpost.core.candidates import GRID_CODINGS, ON_LOGITS, WITH_SIGMOID
from detpost.errors import ModelError
from detpost.graph.origins import PROBABILITIES, Origins, ValueForm
from detpost.model.card import MAX_BINS, Output
from detpost.model.identify.experiment import Sample
from detpost.model.layouts import columns_by_role
from detpost.model.priors import cells, row_count, row_places

_NEAR_CELL = 0.15  # the share of the input by which a decoded box typically lies from its cell, at most
_POWERS_OF_TWO = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)


class Head(NamedTuple):
    """The grids of a convolutional head, in the order of its rows."""

    strides: tuple[int, ...]
    cell_rounding: Literal["ceil", "floor"]
    levels: bool  # each grid has its own outputs
    per_cell: tuple[int, ...] | None  # None for maps, whose channels do not show it
    anchor_major: bool


def contradiction(output: Output, origins: Origins, size_wh: tuple[int, int] | None) -> str | None:
    """Return what the graph states against a reading, if anything."""
    if not origins.forms:
        return None
    for tensor in output.tensors:
        if origins.filters and "counts" not in tensor.columns and origins.constant.intersection(tensor.names):
            return f"the output {tensor.names[0]} is a constant"
    try:
        forms = columns_by_role(output, origins.forms)
        row_cells = columns_by_role(output, origins.cells)
    except ModelError:
        return None
    box_roles = [role for role in ("boxes", "centres", "sizes") if role in forms]
    box_forms = np.concatenate([forms[role][0, :1].ravel() for role in box_roles])
    box_cells = row_cells[box_roles[0]][0, :, 0]
    return (
        _against_scores(output, forms)
        or _against_classes(output, forms, row_cells, origins)
        or _against_boxes(output, box_forms, box_cells)
        or _against_rows(output, [row_cells[role][0] for role in (*box_roles, "scores")], origins, size_wh)
    )


def _against_scores(output: Output, forms: dict[str, Floats]) -> str | None:
    for role in ("scores", "objectness"):
        if role not in forms:
            continue
        columns = forms[role][0, :1]
        if np.isin(columns, (ValueForm.DECODED, ValueForm.EXP)).any():
            return f"the graph treats some of the {role} as positions or sizes"
        takes_activation = output.activation in (ON_LOGITS if role == "scores" else WITH_SIGMOID)
        if takes_activation and np.isin(columns, PROBABILITIES).any():
            return f"the graph has already made probabilities of the {role}"
    return None


def _against_classes(
    output: Output, forms: dict[str, Floats], row_cells: dict[str, Floats], origins: Origins
) -> str | None:
    """Check that the first class is not an objectness. Its boxes would pass every test."""
    if not origins.layers or "boxes" not in forms or {"objectness", "class_ids"} & {*output.roles}:
        return None
    scores = forms["scores"][0, :1]
    is_unmixed = np.isin(scores, (ValueForm.RAW, ValueForm.SIGMOID, ValueForm.SOFTMAX)).all()
    if scores.size < 2 or output.background != "none" or not is_unmixed:
        return None
    layers = columns_by_role(output, origins.layers)
    first, *others = layers["scores"][0, 0]
    if not first or len(set(others)) > 1:
        return None
    if others[0] not in (0, first):
        return "the first class has a convolution of its own, as an objectness has"
    cells = row_cells["scores"][0, :, 0]
    if first in layers["boxes"][0, 0] and (cells == cells[0]).sum() > 1:
        return "one convolution gives the boxes and scores of several anchors, and such a head has an objectness"
    return None


def _against_boxes(output: Output, forms: Floats, box_cells: Floats) -> str | None:
    if not forms.size:
        return None
    if (forms == ValueForm.SOFTMAX).any():
        return "the graph applies a softmax to some of the box values"
    if (forms == ValueForm.PRODUCT).all():
        return "the box values would be products of probabilities"
    if output.bins > 1 and (forms == ValueForm.SIGMOID).any():
        return "the graph applies a sigmoid to the bins of the boxes' edges"
    if output.coding not in GRID_CODINGS:
        # A convolution gives the same values wherever an object lies, so they cannot be its position.
        if np.isin(forms, (ValueForm.RAW, ValueForm.SIGMOID)).all() and box_cells.all() and np.ptp(box_cells):
            return "the graph adds no grid to the boxes, so they are not decoded"
    elif (forms == ValueForm.DECODED).any():
        return "the graph has already decoded the boxes"
    elif output.coding in ("prior", "anchor-exp") and np.isin(forms[2:], (ValueForm.SIGMOID, ValueForm.EXP)).any():
        return "the sizes went through a function in the graph, so they are no logarithms"
    return None


def _against_rows(
    output: Output, tables: list[Floats], origins: Origins, size_wh: tuple[int, int] | None
) -> str | None:
    """Check that each row comes from one cell, and that this is the cell of the row's prior."""
    if not all(table.size and table.all() for table in tables):
        return None
    rows = tables[0][:, :1]
    if any(len(table) != len(rows) or (table != rows).any() for table in tables):
        return "a row would mix the values of several cells"
    if output.coding not in GRID_CODINGS or size_wh is None:
        return None
    if row_count(output, output.strides, size_wh) is None:
        return None
    firsts = np.array([origins.grids.get(cells(size_wh, stride, output.cell_rounding), 0) for stride in output.strides])
    level, cell, _ = row_places(output, size_wh).T
    if not np.array_equal(firsts[level] + cell, rows[:, 0]):
        return "the graph's rows come from other cells than the priors"
    return None


def has_softmax_on_classes(output: Output, origins: Origins) -> bool:
    """Return whether the graph applies a softmax to just those columns that a reading takes for classes."""
    try:
        forms = columns_by_role(output, origins.forms) if origins.forms else {}
    except ModelError:
        return False
    return bool(forms) and all(
        ((table == ValueForm.SOFTMAX) == (role == "scores")).all() for role, table in forms.items()
    )


def lies_on_grid(output: Output, origins: Origins, sample: Sample) -> bool | None:
    """Return whether the boxes that the graph has decoded lie at their cells, in this reading's units and order.

    Returns None if the graph does not show it.
    """
    if output.coding in GRID_CODINGS or "boxes" not in output.roles or not origins.forms or sample.size_wh is None:
        return None
    try:
        forms = columns_by_role(output, origins.forms)["boxes"][0, :1]
        numbers = columns_by_role(output, origins.cells)["scores"][0, :, 0]
    except ModelError:
        return None
    boxes = columns_by_role(output, sample.arrays)["boxes"][0].astype(np.float32)
    if not (forms == ValueForm.DECODED).any() or not origins.grids_of(numbers) or len(boxes) != len(numbers):
        return None

    first, second = boxes[:, :2], boxes[:, 2:]
    centres = {"cxcywh": first, "rotated": first, "xywh": first + second / 2}.get(output.coding, (first + second) / 2)
    if (output.coding == "yxyx") != output.y_first:
        centres = centres[:, ::-1]
    distances = np.abs(sample.in_pixels(centres, output.units) / sample.size_wh - origins.places_of(numbers))
    is_real = boxes.any(axis=1) & np.isfinite(boxes).all(axis=1)
    return bool(np.median(distances[is_real], axis=0).max() < _NEAR_CELL) if is_real.any() else None


def head_of(origins: Origins, size_wh: tuple[int, int]) -> Head | None:
    """Return the grids that the outputs come from, or None if the graph does not show them."""
    traced = [numbers for numbers in map(_traced_columns, origins.cells.values()) if origins.grids_of(numbers)]
    if not traced:
        return None
    grids = max((origins.grids_of(numbers) for numbers in traced), key=len)
    levels = False
    if len(grids) == 1:
        grids = sorted({origins.grids_of(numbers)[0] for numbers in traced}, reverse=True)
        levels = len(grids) > 1
    found = _strides_of(grids, size_wh)
    if found is None:
        return None

    counts = {}
    anchor_major = False
    for rows in filter(len, map(_row_cells, traced)):
        for grid in origins.grids_of(rows):
            first = origins.grids[grid]
            of_grid = rows[(rows >= first) & (rows < first + prod(grid))]
            counts[grid] = len(of_grid) // prod(grid)
            anchor_major |= counts[grid] > 1 and bool(of_grid[0] != of_grid[1])
    per_cell = tuple(counts[grid] for grid in grids) if all(map(counts.get, grids)) else None
    return Head(*found, levels, per_cell, anchor_major)


def fewest_per_cell(head: Head, origins: Origins) -> tuple[int, ...]:
    """Return the fewest priors that each level of maps could have. A level with more values in a cell has more."""
    widths: Counter[tuple[int, int]] = Counter()
    for numbers in origins.cells.values():
        for grid in origins.grids_of(numbers)[:1]:
            widths[grid] += numbers.size // prod(grid)
    if not head.levels or len(widths) != len(head.strides):
        return (1,) * len(head.strides)
    return tuple(widths[grid] // gcd(*widths.values()) for grid in sorted(widths, reverse=True))


def _traced_columns(numbers: Floats) -> Floats:
    """Leave out the columns of an output whose cells are unknown, such as the sums over a distribution's bins."""
    for axis in range(numbers.ndim):
        is_known = numbers.any(axis=tuple(other for other in range(numbers.ndim) if other != axis))
        numbers = numbers.compress(is_known, axis)
    return numbers


def stated_bins(origins: Origins) -> set[int]:
    """Return the bins for each edge that the raw columns could be, where the graph has made scores of the others."""
    if not any((forms == ValueForm.SIGMOID).any() for forms in origins.forms.values()):
        return set()
    rows = (forms[0, 0] for forms in origins.forms.values() if forms.ndim == 3 and forms.size)
    widths = {int((row == ValueForm.RAW).sum()) for row in rows}
    return {width // 4 for width in widths if width % 4 == 0 and 4 < width <= 4 * MAX_BINS}


def _strides_of(
    grids: list[tuple[int, int]], size_wh: tuple[int, int]
) -> tuple[tuple[int, ...], Literal["ceil", "floor"]] | None:
    roundings: tuple[Literal["ceil", "floor"], ...] = ("ceil", "floor")
    for options, rounding in product((_POWERS_OF_TWO, range(1, max(size_wh) + 1)), roundings):
        by_grid = {cells(size_wh, stride, rounding): stride for stride in reversed(options)}
        if all(grid in by_grid for grid in grids):
            return tuple(by_grid[grid] for grid in grids), rounding
    return None


def _row_cells(numbers: Floats) -> Floats:
    """Return the cell of each row of an output. The result is empty for a map."""
    table = numbers.squeeze()
    if table.ndim == 1:
        return table
    if table.ndim == 2:
        for rows in (table, table.T):
            if (rows == rows[:, :1]).all():
                return rows[:, 0]
    return np.zeros(0)
