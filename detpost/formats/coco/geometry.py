"""Read the keys of a COCO entry that hold a mask, keypoints or a rotated box."""

from typing import Any

import msgspec
import numpy as np

from detpost.arrays import Floats
from detpost.core.documents import Count
from detpost.errors import FormatError
from detpost.formats.reading import parse_points
from detpost.shapes.geometry import NO_GEOMETRY, Geometry
from detpost.shapes.masks import counts_from_edges, edges_of, without_pairs
from detpost.shapes.outlines import Outline, RunLengths, check_size
from detpost.shapes.rotated import corners_of


class ShapeKeys(msgspec.Struct, gc=False, kw_only=True):
    """Any value passes here, so that a faulty shape does not cost the box."""

    segmentation: Any = None
    keypoints: Any = None
    rotated: Any = None
    obb: Any = None  # centre, size and radians, as hotcoco has it
    poly: Any = None  # Ultralytics' name for the corners


class _StoredRuns(msgspec.Struct):
    size: tuple[Count, Count]
    counts: str | list[Count]


def parse_geometry(entry: ShapeKeys) -> Geometry:
    if not (entry.segmentation or entry.keypoints or entry.rotated or entry.obb or entry.poly):
        return NO_GEOMETRY
    rotated = None
    if entry.obb:  # before the corners, whose rounding bends a thin box
        rectangle = parse_points(entry.obb, 5, '"obb"', 1)
        rotated = corners_of(rectangle[:, :4], rectangle[:, 4])[0]
    elif entry.rotated or entry.poly:
        rotated = parse_points(entry.rotated or entry.poly, 2, "a rotated box", 4)
    keypoints = parse_points(entry.keypoints, 3, '"keypoints"') if entry.keypoints else None
    outline = _outline(entry.segmentation) if entry.segmentation else None
    if rotated is not None and quadrilateral_of(outline) is not None:  # it repeats the corners, and is no mask
        outline = None
    return Geometry(outline, keypoints, rotated)


def quadrilateral_of(outline: Outline | None) -> Floats | None:
    """Return the corners of an outline that is one polygon of four, perhaps with the first repeated."""
    if outline is None or len(outline.polygons) != 1:
        return None
    points = outline.polygons[0]
    return points[:4] if len(points) == 4 or (len(points) == 5 and (points[0] == points[4]).all()) else None


def parse_polygons(segmentation: list[Any]) -> list[Any]:
    """Return the (points, 2) of each polygon. Some tools write a single one without a list around it."""
    parts = segmentation if isinstance(segmentation[0], list) else [segmentation]
    return [parse_points(part, 2, "a polygon") for part in parts if part]


def _outline(segmentation: Any) -> Outline | None:
    if isinstance(segmentation, list):
        with_area = tuple(polygon for polygon in parse_polygons(segmentation) if len(polygon) > 2)
        return Outline(with_area) if with_area else None
    try:
        runs = msgspec.convert(segmentation, _StoredRuns, strict=False)
    except msgspec.ValidationError as error:
        raise FormatError('"segmentation" must hold polygons, or "size" and "counts"') from error
    size_wh = runs.size[::-1]
    check_size(size_wh)
    if isinstance(runs.counts, str):
        edges_of(runs.counts, size_wh)  # checks them
        return Outline(runs=(RunLengths(size_wh, runs.counts),)) if runs.counts else None
    total = sum(runs.counts)
    if total != size_wh[0] * size_wh[1]:
        raise FormatError(f"a mask's runs cover {total:,} pixels, and its size is {size_wh[0]}x{size_wh[1]}")
    edges = without_pairs(np.cumsum(runs.counts)[: len(runs.counts) // 2 * 2])
    return Outline(runs=(RunLengths(size_wh, counts_from_edges(edges, size_wh)),))
