"""View a model's outputs as Candidates. It only slices and joins, so it works on NumPy and CuPy arrays alike."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, cycle, pairwise, product, starmap
from math import prod
from typing import Any, TypeAlias

import numpy as np
from msgspec.structs import replace

from detpost.core.candidates import GRID_CODINGS, Array, Candidates
from detpost.errors import ModelError
from detpost.model.card import Output, ShapeSpec, Tensor
from detpost.model.priors import prior_table, priors_per_cell, row_count
from detpost.shapes.points import PointCoding

# Joins (B, n, C) arrays along n into one of the given type. The first argument names the buffer to reuse.
Join: TypeAlias = Callable[[str, Sequence[Array], str], Array]

COLUMNS_PER_ANCHOR = {"boxes": 4, "objectness": 1}


def join_on_host(_use: str, parts: Sequence[Array], dtype: str) -> Array:
    return np.concatenate(parts, axis=1, dtype=dtype, casting="unsafe")


def column_widths(output: Output, tensor: Tensor, total: int) -> list[int] | None:
    """Return the number of columns of each of a tensor's roles, or None if they do not add up to `total`."""
    open_ended = "scores" in tensor.columns and "class_ids" not in output.roles
    sizes = {"boxes": 4 * output.bins, "centres": 2, "sizes": 2, "keypoints": output.skip}
    widths = [sizes.get(role, 1) for role in tensor.columns]
    spare = total - sum(widths)
    if "boxes" in tensor.columns and "keypoints" not in output.roles:  # the skipped columns come last
        spare -= output.skip
    if spare < 0 or (spare and not open_ended):
        return None
    if open_ended:
        widths[tensor.columns.index("scores")] += spare
    return widths


def read_candidates(
    output: Output,
    arrays: Mapping[str, Array],
    size_wh: tuple[int, int] | None,
    batch: int | None = None,
    join: Join = join_on_host,
    shape: ShapeSpec | None = None,
) -> Candidates:
    """Read the outputs as a card with named tensors describes them. Priors need `size_wh`, the input's size."""
    parts = _by_role(output, arrays, join)
    if shape is not None and shape.tensor is not None:
        parts |= _by_role(_keypoints_only(output, shape), arrays, join)
    elif shape is None and output.coding != "rotated":
        parts.pop("keypoints", None)
    elif shape is not None and shape.masks is not None:
        parts["keypoints"] = parts["scores"]  # only kept rows with extras carry their row's number
    rows = {role: part.shape[1] for role, part in parts.items() if role not in ("counts", "unused")}
    if len(set(rows.values())) > 1:
        raise ModelError(f"the outputs differ in their number of rows: {rows}")
    if "centres" in parts:
        halves = [parts.pop(role).transpose(0, 2, 1) for role in ("centres", "sizes")]
        parts["boxes"] = join("boxes", halves, "float32").transpose(0, 2, 1)
    _unify_score_types(parts, join)
    if batch is not None and parts["scores"].shape[0] != batch:
        parts = _for_each_image(parts, batch, join)
    single = {role: parts[role][:, :, 0] for role in ("objectness", "class_ids", "owners") if role in parts}
    last = parts["scores"].shape[2] - 1
    return Candidates(
        boxes=parts["boxes"],
        scores=parts["scores"],
        counts=parts["counts"][:, 0, 0] if "counts" in parts else None,
        priors=_priors(output, size_wh, rows["scores"]) if output.coding in GRID_CODINGS else None,
        variances=output.variances,
        coding=output.coding,
        y_first=output.y_first,
        activation=output.activation,
        background={"none": None, "first": 0, "last": last}[output.background],
        nms=output.nms,
        extras=parts.get("keypoints"),
        **single,
        **({} if shape is None else _shape_fields(output, shape, arrays)),
    )


def _unify_score_types(parts: dict[str, Array], join: Join) -> None:
    """Convert scores and objectness to the same float type, in place in `parts`."""
    score_type = _score_type(parts["scores"])
    type_code = "e" if score_type == "float16" else "f"  # comparing codes is quicker than comparing types
    for role in ("scores", "objectness"):
        if role in parts and parts[role].dtype.char != type_code:
            parts[role] = join(role, [parts[role]], score_type)


def _for_each_image(parts: dict[str, Array], batch: int, join: Join) -> dict[str, Array]:
    """Give each image a copy of a list of rows that covers the whole batch. Selection then picks its rows."""
    if "owners" not in parts:
        raise ModelError(f"the model took {batch} images and answered for {parts['scores'].shape[0]}; use --batch 1")
    return {
        role: join(f"repeated {role}", [part] * batch, part.dtype.name).reshape(batch, *part.shape[1:])
        for role, part in parts.items()
    }


@lru_cache(maxsize=16)
def _keypoints_only(output: Output, shape: ShapeSpec) -> Output:
    """Describe the keypoints' separate outputs as if the model had no others."""
    return replace(output, tensors=(shape.tensor,), skip=(shape.points or 0) * (shape.values or 0))


def _shape_fields(output: Output, shape: ShapeSpec, arrays: Mapping[str, Array]) -> dict[str, Any]:
    fields: dict[str, Any] = {"shape": shape.kind}
    if shape.prototypes is not None:
        maps = arrays[shape.prototypes]
        fields["prototypes"] = maps.transpose(0, 3, 1, 2) if shape.channels_last else maps
    if shape.masks is not None:
        masks = arrays[shape.masks]
        images = 1 if "B" not in output.tensors[0].axes else masks.shape[0]
        fields["row_masks"] = masks.reshape(images, prod(masks.shape[:-2]) // images, *masks.shape[-2:])
    if shape.values:
        scale = output.variances[0] if output.coding == "prior" else 1
        fields["points"] = PointCoding(shape.origin or "plain", shape.values, bool(shape.logits), output.y_first, scale)
    return fields


def named_columns(output: Output, arrays: Mapping[str, Array], role: str) -> Array:
    """Return the (B, N, C) columns of one role, on the host."""
    return columns_by_role(output, arrays)[role]


def columns_by_role(output: Output, arrays: Mapping[str, Array]) -> dict[str, Array]:
    return _by_role(output, arrays, join_on_host)


def _by_role(output: Output, arrays: Mapping[str, Array], join: Join) -> dict[str, Array]:
    if output.shared_scores:
        return _with_shared_scores(output, arrays, join)
    parts: dict[str, Array] = {}
    for tensor in output.tensors:
        named = zip(tensor.names, cycle(priors_per_cell(output, 1)))
        levels = [part for name, anchors in named for part in _by_anchor(arrays[name], name, tensor.axes, anchors)]
        whole = levels[0] if len(levels) == 1 else join(tensor.names[0], levels, _score_type(levels[0]))
        for role, columns in _column_slices(output, tensor, whole.shape[2]):
            parts[role] = whole[:, :, columns]
    return parts


def _with_shared_scores(output: Output, arrays: Mapping[str, Array], join: Join) -> dict[str, Array]:
    """Give each anchor its own rows: all cells of all levels for the first anchor, then all for the second."""
    anchors = priors_per_cell(output, 1)[0]
    parts: dict[str, list[Array]] = {role: [] for role in output.roles}
    for tensor in output.tensors:
        levels = [_as_batch_rows_columns(arrays[name], name, tensor.axes) for name in tensor.names]
        for anchor, level in product(range(anchors), levels):
            for role, start, width in shared_columns(tensor, level.shape[2], anchors, anchor):
                parts[role].append(level[:, :, start : start + width])
    return {role: join(f"shared {role}", views, _score_type(views[0])) for role, views in parts.items()}


def shared_columns(tensor: Tensor, total: int, anchors: int, anchor: int) -> Iterator[tuple[str, int, int]]:
    """Yield each role's first column and width for one of the anchors that share their class scores."""
    start = 0
    for role in tensor.columns:
        width = COLUMNS_PER_ANCHOR.get(role, total - start)
        copies = anchors if role in COLUMNS_PER_ANCHOR else 1
        if width < 1 or start + copies * width > total:
            raise ModelError(f"output {tensor.names[0]!r} has too few columns for {anchors} anchors and their scores")
        yield role, start + anchor % copies * width, width
        start += copies * width


@lru_cache(maxsize=64)
def _column_slices(output: Output, tensor: Tensor, total: int) -> list[tuple[str, slice]]:
    widths = column_widths(output, tensor, total)
    if widths is None:
        raise ModelError(
            f"output {tensor.names[0]!r} has {total} columns, which do not hold {', '.join(tensor.columns)}"
        )
    slices: list[tuple[str, slice]] = list(
        zip(tensor.columns, starmap(slice, pairwise([0, *accumulate(widths)])), strict=True)
    )
    if sum(widths) < total:
        slices.append(("keypoints", slice(sum(widths), total)))
    return slices


def _score_type(array: Array) -> str:
    return "float16" if array.dtype.char == "e" else "float32"


def _by_anchor(array: Array, name: str, axes: str, anchors: int) -> list[Array]:
    """Return (B, N, C) views of an output: one for each anchor if it is a map, and otherwise just one."""
    if "A" in axes and len(array.shape) == len(axes):
        axis = axes.index("A")
        slices = (array[(slice(None),) * axis + (anchor,)] for anchor in range(array.shape[axis]))
        return [_as_batch_rows_columns(part, name, axes.replace("A", "")) for part in slices]
    whole = _as_batch_rows_columns(array, name, axes)
    if "H" not in axes or anchors == 1:
        return [whole]
    width = whole.shape[2] // anchors
    return [whole[:, :, anchor * width : (anchor + 1) * width] for anchor in range(anchors)]


def _as_batch_rows_columns(array: Array, name: str, axes: str) -> Array:
    if len(array.shape) == 3 and axes in ("BNC", "BCN"):
        return array if axes == "BNC" else array.transpose(0, 2, 1)
    if len(array.shape) != len(axes) or any(size != 1 for size, a in zip(array.shape, axes, strict=True) if a == "1"):
        raise ModelError(f"output {name!r} has the shape {tuple(array.shape)}, which does not fit the axes {axes}")
    if "1" in axes:
        array = array[(*(0 if letter == "1" else slice(None) for letter in axes), ...)]
        axes = axes.replace("1", "")
    for pair, merged in (("HW", "N"), ("PC", "C")):
        if pair in axes:
            axis = axes.index(pair)
            size = array.shape[axis] * array.shape[axis + 1]
            array = array.reshape(*array.shape[:axis], size, *array.shape[axis + 2 :])
            axes = axes.replace(pair, merged)
    for letter in "BNC":
        if letter not in axes:
            array = array[None]
            axes = letter + axes
    return array.transpose(*map(axes.index, "BNC"))


def _priors(output: Output, size_wh: tuple[int, int] | None, rows: int) -> Array:
    if size_wh is None or not output.strides:
        raise ModelError(f"{output.coding} boxes need the input's size (imgsz) and the card's output.strides")
    if row_count(output, output.strides, size_wh) is None:
        raise ModelError(f"the anchors, prior sizes or offsets are not for the {len(output.strides)} strides")
    table = prior_table(output, size_wh)
    if len(table) != rows:
        grid = f"strides {list(output.strides)} at {size_wh[0]}x{size_wh[1]} give {len(table)}"
        raise ModelError(f"the output has {rows} rows, but {grid}; check --imgsz and the card's output.strides")
    return table
