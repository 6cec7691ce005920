"""The kinds of shape. A new kind is a module with a `ShapeKind`, and a row here."""

from collections.abc import Mapping
from typing import Any

from detpost.shapes.keypoints import KEYPOINTS
from detpost.shapes.kind import ShapeKind
from detpost.shapes.masks import MASKS
from detpost.shapes.rotated import ROTATED

SHAPES: dict[str, ShapeKind] = {kind.name: kind for kind in (MASKS, KEYPOINTS, ROTATED)}


def in_table_order(columns: Mapping[str, Any]) -> dict[str, Any]:
    """Return the columns that are not None in the order of `SHAPES`, in which they are stored, listed and drawn."""
    return {name: columns[name] for name in sorted(columns, key=list(SHAPES).index) if columns[name] is not None}


def svg_paths(shapes: Mapping[str, Any]) -> dict[str, Any]:
    """Return what the viewer draws for one box, given its shapes by kind."""
    paths: dict[str, Any] = {}
    for name, shape in shapes.items():
        if shape is not None:
            paths |= SHAPES[name].svg(shape)
    return paths
