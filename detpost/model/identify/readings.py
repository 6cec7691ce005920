"""Every way in which a family's tensors can be laid on a set of outputs, judged by shape alone."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice, product
from math import prod
from typing import Any, TypeAlias

from msgspec.structs import replace

from detpost.core.candidates import GRID_CODINGS
from detpost.model.card import Output, Table, Tensor, merge_tables, parse_card
from detpost.model.catalog import Family
from detpost.model.catalog import family as family_named
from detpost.model.layouts import column_widths
from detpost.model.priors import cells, priors_per_cell, row_count, strides_giving

Shapes: TypeAlias = Mapping[str, tuple[int, ...]]

_MOST_BINDINGS = 200
_SPELLED_CODINGS = {"x1y1x2y2": "xyxy", "xyxy": "xyxy", "y1x1y2x2": "yxyx", "yxyx": "yxyx", "cxcywh": "cxcywh"}
_SPELLED_ROLES = {"batchno": "owners", "batch": "owners", "classid": "class_ids", "label": "class_ids"}
_SPELLED_ROLES |= {"score": "scores", "conf": "scores"}
_LEVEL_STRIDES = (4, 8, 16, 32, 64, 128)


@dataclass(frozen=True)
class Reading:
    family: Family
    output: Output  # with every tensor named
    detours: int  # how many alternatives of the family it takes
    rows: int
    classes: int | None  # score columns; None where the model gives class ids
    assumes_anchors: bool = False  # they are the family's, and other models of it have others

    @property
    def claimed(self) -> list[str]:
        return [name for tensor in self.output.tensors for name in tensor.names]

    @property
    def named_as_usual(self) -> bool:
        named = list(zip(self.family.match.outputs, self.output.tensors, strict=False))
        return bool(named) and all(re.fullmatch(usual, name, re.I) for usual, tensor in named for name in tensor.names)

    @property
    def spelled_as_usual(self) -> bool:
        usual = self.family.table.get("output", {}).get("tensors", ())
        return [tensor["axes"] for tensor in usual] == [tensor.axes for tensor in self.output.tensors]

    @property
    def sideways(self) -> bool:
        """Thousands of classes in few rows are rather rows and columns swapped."""
        return (self.classes or 0) > max(self.rows, 2000)


@dataclass(frozen=True)
class _Fit:
    tensor: Tensor
    rows: tuple[int, ...] | None  # per level; None for counts
    columns: int
    batch: int


def readings(
    family: Family, given: Table, shapes: Shapes, size_wh: tuple[int, int] | None, batch: int | None = None
) -> Iterator[Reading]:
    """Yield the usual readings first. `given` holds keys of [output] that are settled."""
    usual = family.table.get("output", {})
    choices: dict[str, list[Any]] = {
        key: [usual.get(key), *others] for key, others in family.alternatives.items() if key not in (*given, "input")
    }
    picks = sorted(product(*(range(len(values)) for values in choices.values())), key=lambda p: sum(map(bool, p)))
    seen = set()
    for pick in picks:
        # An alternative that is a table sets several keys at once.
        chosen = [
            values[index] if isinstance(values[index], dict) else {key: values[index]}
            for (key, values), index in zip(choices.items(), pick, strict=True)
            if index
        ]
        output = parse_card(merge_tables(*({"output": keys} for keys in (usual, *chosen, given))), family.name).output
        if output in seen:
            continue
        seen.add(output)
        options = [list(_fits(output, tensor, shapes, size_wh, batch)) for tensor in output.tensors]
        for fits in islice(filter(_agree, product(*options)), _MOST_BINDINGS) if options else ():
            if reading := _reading(family, output, fits, len(chosen), size_wh):
                yield dataclasses.replace(reading, assumes_anchors=bool(output.anchors) and "anchors" not in given)


def _agree(fits: tuple[_Fit, ...]) -> bool:
    names = [name for fit in fits for name in fit.tensor.names]
    with_rows = [fit for fit in fits if fit.rows is not None]
    alike = {(fit.rows, fit.batch, "B" in fit.tensor.axes) for fit in with_rows}
    return len(names) == len(set(names)) and len(alike) == 1


def _reading(
    family: Family, output: Output, fits: tuple[_Fit, ...], detours: int, size_wh: tuple[int, int] | None
) -> Reading | None:
    levels = next(fit.rows for fit in fits if fit.rows is not None)
    output = replace(output, tensors=tuple(fit.tensor for fit in fits))
    if output.coding in GRID_CODINGS and size_wh is not None:
        strides = _strides(output, levels, size_wh)
        if strides is None:
            return None
        output = replace(output, strides=strides)
    scores = next(fit for fit in fits if "scores" in fit.tensor.columns)
    widths = column_widths(output, scores.tensor, scores.columns) or []
    classes = None if "class_ids" in output.roles else widths[scores.tensor.columns.index("scores")]
    if classes is not None and classes < 2 and (output.background != "none" or output.activation == "softmax"):
        return None
    return Reading(family, output, detours, sum(levels), classes)


def _strides(output: Output, levels: tuple[int, ...], size_wh: tuple[int, int]) -> tuple[int, ...] | None:
    if output.strides:
        return output.strides if row_count(output, output.strides, size_wh) == sum(levels) else None
    if not output.levels and "H" not in output.tensors[0].axes:
        return next(strides_giving(levels[0], size_wh, output), None)
    by_cells = {prod(cells(size_wh, stride, output.cell_rounding)): stride for stride in reversed(_LEVEL_STRIDES)}
    counts = priors_per_cell(output, len(levels))
    strides = [by_cells.get(rows // count, 0) for rows, count in zip(levels, counts, strict=False)]
    return tuple(strides) if all(strides) and row_count(output, tuple(strides), size_wh) == sum(levels) else None


def _fits(
    output: Output, tensor: Tensor, shapes: Shapes, size_wh: tuple[int, int] | None, batch: int | None
) -> Iterator[_Fit]:
    anchors = priors_per_cell(output, 1)[0] if "H" in tensor.axes else 1
    for axes in _spellings(tensor, shapes):
        found = []
        for name in tensor.names or shapes:
            shape = shapes.get(name)
            if shape is None or len(shape) != len(axes):
                continue
            sizes = dict(zip(axes, shape, strict=True))
            images, (columns, odd) = sizes.get("B", 1), divmod(sizes.get("C", 1), 1 if "A" in axes else anchors)
            if odd or sizes.get("A", anchors) != anchors or column_widths(output, tensor, columns) is None:
                continue
            if any(size != 1 for letter, size in zip(axes, shape, strict=True) if letter == "1"):
                continue
            if batch is not None and images != batch and ("B" in axes or "owners" not in output.roles):
                continue
            if "H" in axes and size_wh and (sizes["W"], sizes["H"]) not in [cells(size_wh, s) for s in _LEVEL_STRIDES]:
                continue
            rows = None if "counts" in tensor.columns else (anchors * prod(sizes.get(letter, 1) for letter in "NHW"),)
            found.append(_Fit(replace(tensor, axes=axes, name=name), rows, columns, images))
        if output.levels or len(tensor.names) > 1:
            yield from _level_fits(found, tensor)
        else:
            yield from found


def _level_fits(found: list[_Fit], tensor: Tensor) -> Iterator[_Fit]:
    """Group outputs of equal width into sets with one output a level, the finest first."""
    for columns in dict.fromkeys(fit.columns for fit in found):
        by_rows: dict[tuple[int, ...], list[_Fit]] = {}
        for fit in found:
            if fit.columns == columns and fit.rows:
                by_rows.setdefault(fit.rows, []).append(fit)
        order = list(by_rows) if tensor.names else sorted(by_rows, reverse=True)
        if len(order) < 2 or len(tensor.names) not in (0, len(order)):
            continue
        # Scores and boxes may be equally wide; then each level offers two outputs, in the same order.
        for fits in zip(*(by_rows[rows] for rows in order), strict=False):
            names = tuple(fit.tensor.names[0] for fit in fits)
            yield _Fit(replace(fits[0].tensor, name=names), tuple(rows[0] for rows in order), columns, fits[0].batch)


def _spellings(tensor: Tensor, shapes: Shapes) -> list[str]:
    """List a tensor's possible axes: exporters drop and add axes of size one."""
    axes = tensor.axes
    if tensor.names:
        return [axes]
    if "counts" in tensor.columns:
        return ["B", "BC", "", "B11", "B111"]
    spellings = [axes, axes.replace("B", ""), axes.replace("NC", "N1C"), axes.replace("BN", "B1N")]
    if len(tensor.columns) == 1 and tensor.columns != ("boxes",) and "C" not in axes:
        spellings += [axes + "C", axes.replace("B", "") + "C"]
    if "B" not in axes:
        spellings += ["1" + axes, "11" + axes]
    # An NPU pads every output to one rank.
    for rank in {len(shape) for shape in shapes.values() if len(shape) > max(len(axes), 3)} if "H" not in axes else ():
        spare = "1" * (rank - len(axes))
        spellings += [axes[:at] + spare + axes[at:] for at in range(len(axes), 0, -1)]
    return list(dict.fromkeys(spellings))


def spelled_family(shapes: Shapes) -> Family | None:
    """Describe outputs whose names spell their columns, such as "batchno_classid_score_x1y1x2y2"."""
    tensors, coding = [], None
    for name, shape in shapes.items():
        words = [re.sub(r"(?<=[a-z])s$", "", word) for word in re.split(r"[\W_]+", name.lower())]
        words = [word for word in words if word not in ("final", "output", "nms")]
        roles = ["boxes" if word in _SPELLED_CODINGS else _SPELLED_ROLES.get(word) for word in words]
        if words and all(roles) and shape and shape[-1] == len(roles) + 3 * roles.count("boxes"):
            tensors.append({"name": name, "axes": "BNC"[-len(shape) :], "columns": roles})
            coding = next((_SPELLED_CODINGS[word] for word in words if word in _SPELLED_CODINGS), coding)
    roles = [role for tensor in tensors for role in tensor["columns"]]
    if (
        coding is None
        or "scores" not in roles
        or len(set(roles)) < len(roles)
        or any(len(t["axes"]) < 2 for t in tensors)
    ):
        return None
    usual = family_named("spelled")
    output = usual.table["output"] | {"tensors": tensors, "coding": coding}
    return replace(usual, table=usual.table | {"output": output}, match=replace(usual.match, outputs=(".*",), needs=()))
