"""The kinds of shape. A new kind is a module with a `ShapeKind`, and a row here."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from detpost.shapes.keypoints import KEYPOINTS
from detpost.shapes.kind import AsBox, ShapeKind
from detpost.shapes.masks import MASKS
from detpost.shapes.rotated import ROTATED

SHAPES: dict[str, ShapeKind] = {kind.name: kind for kind in (MASKS, KEYPOINTS, ROTATED)}


def in_table_order(columns: Mapping[str, Any]) -> dict[str, Any]:
    """Return the columns that are not None in the order of `SHAPES`, in which they are stored, listed and drawn."""
    return {name: columns[name] for name in sorted(columns, key=list(SHAPES).index) if columns[name] is not None}


def stacks_of(
    names: Iterable[str], parts: Sequence[Mapping[str, Any]], box_counts: Sequence[int]
) -> dict[str, NDArray[Any]]:
    """Return a stack for each of these kinds, given the columns and the number of boxes of each part."""
    return {name: SHAPES[name].stack([part.get(name) for part in parts], box_counts) for name in names}


def box_like(*sides: Mapping[str, Any]) -> Iterator[tuple[str, AsBox]]:
    """Yield the kinds that all sides have, and that stand in for the upright box."""
    for name, kind in SHAPES.items():
        if kind.as_box is not None and all(name in shapes for shapes in sides):
            yield name, kind.as_box


def svg_paths(shapes: Mapping[str, Any]) -> dict[str, Any]:
    """Return what the viewer draws for one box, given its shapes by kind."""
    paths: dict[str, Any] = {}
    for name, shape in shapes.items():
        if shape is not None:
            paths |= SHAPES[name].svg(shape)
    return paths
