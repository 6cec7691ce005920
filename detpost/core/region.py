"""The parts of an image that --region gives, and the lines that --line gives."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from msgspec import Struct

from detpost.arrays import Bools, Floats
from detpost.core.boxes import box_corners
from detpost.errors import UsageError

PolygonLike: TypeAlias = str | Sequence[float] | Sequence[Sequence[float]] | Floats
RegionLike: TypeAlias = PolygonLike | Sequence[PolygonLike] | Mapping[str, PolygonLike]
LineLike: TypeAlias = RegionLike  # each with two corners


class Region(Struct, frozen=True, eq=False):
    """The union of one or more polygons."""

    polygons: tuple[Floats, ...]  # each (corners, 2), in pixels
    names: tuple[str | None, ...]  # of each polygon; None for one that was given without

    def by_name(self) -> dict[str, "Region"]:
        """Split into the regions of each name, in the order given. A polygon without a name is called by its place."""
        polygons: dict[str, list[Floats]] = {}
        for number, (name, polygon) in enumerate(zip(self.names, self.polygons, strict=True), 1):
            polygons.setdefault(name or f"region {number}", []).append(polygon)
        return {name: Region(tuple(parts), (name,) * len(parts)) for name, parts in polygons.items()}

    @property
    def outline(self) -> str:
        """The corners as text that needs no escaping. Equal regions have equal texts."""
        return "~".join(sorted("_".join(f"{value:g}" for value in polygon.flat) for polygon in self.polygons))

    def holds(self, points: Floats) -> Bools:
        """Mark the points (..., 2) inside. Of two regions with a common edge, a point on it is in exactly one."""
        inside: Bools = np.logical_or.reduce([_in_polygon(points, polygon) for polygon in self.polygons])
        return inside

    def reaching(self, width: int, height: int) -> Bools:
        """Mark the polygons whose bounds reach into an image of this size."""
        return np.array(
            [(polygon.min(0) < (width, height)).all() and (polygon.max(0) > 0).all() for polygon in self.polygons]
        )


class Line(Struct, frozen=True):
    """A line segment that objects cross. Forward is left to right across one that is drawn from top to bottom."""

    start: tuple[float, float]  # in pixels
    end: tuple[float, float]
    name: str | None = None

    @property
    def forward(self) -> tuple[float, float]:
        """The unit vector that points across the line, in the forward direction."""
        length = math.dist(self.start, self.end)
        return (self.end[1] - self.start[1]) / length, (self.start[0] - self.end[0]) / length


def _in_polygon(points: Floats, polygon: Floats) -> Bools:
    x, y = points[..., 0], points[..., 1]
    inside = np.zeros(x.shape, bool)
    for edge in zip(polygon.tolist(), np.roll(polygon, 1, 0).tolist(), strict=True):
        (x0, y0), (x1, y1) = sorted(edge, key=lambda corner: corner[1])
        inside ^= (y0 <= y) & (y < y1) & ((x - x0) * (y1 - y0) < (y - y0) * (x1 - x0))
    return inside


def parse_region(value: RegionLike) -> Region:
    """Read left, top, right, bottom; or the corners of a polygon; or several such, each perhaps with a name."""
    parts = _named_parts(value, "--region")
    return Region(tuple(_parse_polygon(part) for _, part in parts), tuple(name for name, _ in parts))


def parse_lines(value: LineLike | None) -> tuple[Line, ...]:
    """Read the two ends of a line as x, y, x, y; or several such, each perhaps with a name."""
    if value is None:
        return ()
    return tuple(_parse_line(part, name) for name, part in _named_parts(value, "--line"))


def _named_parts(value: Any, option: str) -> list[tuple[str | None, Any]]:
    """Split a value into its polygons or lines. A name is a mapping's key, or stands before "=" in a text."""
    if isinstance(value, Mapping) and value:
        return [(str(name), part) for name, part in value.items()]
    has_several = isinstance(value, list | tuple | np.ndarray) and any(map(_is_whole_polygon, value))
    parts: list[tuple[str | None, Any]] = []
    for part in value if has_several else [value]:
        if isinstance(part, str) and "=" in part:
            name, _, numbers = part.rpartition("=")
            if not name.strip():
                raise UsageError(f"{option} {part!r} has no name before its =")
            parts.append((name.strip(), numbers))
        else:
            parts.append((None, part))
    return parts


def _is_whole_polygon(item: Any) -> bool:
    """Tell a list's item that is a rectangle or polygon from one that is a number or a corner."""
    if isinstance(item, str):
        return len(item.replace(",", " ").split()) > 1
    if not isinstance(item, list | tuple | np.ndarray):
        return False
    return len(item) > 2 or (len(item) == 2 and not np.isscalar(item[0]))


def _parse_numbers(value: Any) -> Floats:
    """Return no numbers unless all are coordinates."""
    try:
        numbers = np.array(value.replace(",", " ").split() if isinstance(value, str) else value, float).ravel()
    except (TypeError, ValueError):
        return np.empty(0)
    return numbers if (np.abs(numbers) < 1e9).all() else np.empty(0)


def _parse_line(value: Any, name: str | None) -> Line:
    numbers = _parse_numbers(value)
    if len(numbers) != 4:
        raise UsageError(f"--line must be its two ends, X,Y,X,Y; not {value!r}")
    if np.abs(numbers).max() <= 1:
        raise UsageError(f"--line is in pixels, and {value!r} looks like fractions of the image")
    x0, y0, x1, y1 = numbers.tolist()
    if (x0, y0) == (x1, y1):
        raise UsageError(f"--line {value!r} has no length: its two ends are the same point")
    return Line((x0, y0), (x1, y1), name)


def _parse_polygon(value: Any) -> Floats:
    numbers = _parse_numbers(value)
    if len(numbers) < 4 or len(numbers) % 2:
        raise UsageError(f"--region must be LEFT,TOP,RIGHT,BOTTOM or three or more corners X,Y,X,Y,X,Y; not {value!r}")
    if np.abs(numbers).max() <= 1:
        raise UsageError(f"--region is in pixels, and {value!r} looks like fractions of the image")
    corners = numbers.reshape(-1, 2)
    if len(corners) == 2:
        if not (corners[0] < corners[1]).all():
            raise UsageError(f"--region {value!r} is empty; a rectangle is LEFT,TOP,RIGHT,BOTTOM, not a place and size")
        corners = box_corners(numbers)
    if np.linalg.matrix_rank(corners - corners[0]) < 2:
        raise UsageError(f"--region {value!r} is empty: its corners lie on one line")
    return corners
