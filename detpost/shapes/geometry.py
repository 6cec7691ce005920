"""What a label file states of an object besides its box: flags, an area, and its shapes as they were drawn."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from detpost.arrays import Bools, Floats
from detpost.shapes.masks import edges_of
from detpost.shapes.outlines import Outline, RunLengths

Corners: TypeAlias = tuple[float, float, float, float]  # left, top, right, bottom


class Geometry(NamedTuple):
    """One object's shapes, in the units of its box. Unlike a mask, an outline needs no image size."""

    outline: Outline | None = None
    keypoints: Floats | None = None  # (points, 3) x, y, and a score or COCO's visibility
    rotated: Floats | None = None  # (4, 2)

    @property
    def is_empty(self) -> bool:
        return self.outline is None and self.keypoints is None and self.rotated is None

    def scaled(self, size_wh: Sequence[float]) -> "Geometry":
        outline, keypoints, rotated = self
        return Geometry(
            outline and outline._replace(polygons=tuple(polygon * size_wh for polygon in outline.polygons)),
            None if keypoints is None else keypoints * (*size_wh, 1),
            None if rotated is None else rotated * size_wh,
        )

    def bounds(self) -> Corners | None:
        """Return the box of an object that has none of its own."""
        if self.rotated is not None:
            points = self.rotated
        elif self.outline is not None:
            points = np.concatenate([*self.outline.polygons, *map(_corner_points, self.outline.runs)])
        elif self.keypoints is not None:
            points = self.keypoints[self.keypoints.any(1), :2]
        else:
            return None
        return bounds(*points.T.tolist()) if len(points) else (0.0, 0.0, 0.0, 0.0)


NO_GEOMETRY = Geometry()


def bounds(xs: Sequence[float], ys: Sequence[float]) -> Corners:
    return min(xs), min(ys), max(xs), max(ys)


def _corner_points(mask: RunLengths) -> Floats:
    height = mask.size_wh[1]
    x, y = np.divmod(edges_of(mask.counts, mask.size_wh).reshape(-1, 2) - (0, 1), height)
    if not len(x):
        return np.empty((0, 2))
    top, bottom = 0, height
    if (x[:, 0] == x[:, 1]).all():  # no run goes on into the next column
        top, bottom = y.min(), y.max() + 1
    return np.array([(x.min(), top), (x.max() + 1, bottom)], float)


class Details(NamedTuple):
    """What no model gives, and an export hands on from one labelling format to another."""

    attributes: Mapping[str, Any] | None = None  # by name; "occluded" is one
    hidden: Bools | None = None  # marks the keypoints that are labelled but not visible
    polygons: tuple[Floats, ...] = ()  # the mask as it was drawn, in pixels


NO_DETAILS = Details()


@dataclass(frozen=True, eq=False)
class Annotations:
    """Optional columns, with a row for each box. Index with a slice, a mask or indices to get a subset."""

    crowd: Bools
    difficult: Bools
    areas: Floats  # as stated; NaN where the box's own area stands in
    geometry: NDArray[np.object_]  # of `Geometry`
    details: NDArray[np.object_]  # of `Details`, or None

    @classmethod
    def of(
        cls,
        geometry: Sequence[Geometry],
        crowd: Any = False,
        difficult: Any = False,
        areas: Any = np.nan,
        details: Sequence[Details | None] | None = None,
    ) -> "Annotations":
        """Build from a value a box, or from one value for all."""
        count = len(geometry)
        return cls(
            np.full(count, crowd, bool),
            np.full(count, difficult, bool),
            np.full(count, areas, float),
            np.fromiter(geometry, object, count),
            np.full(count, None) if details is None else np.fromiter(details, object, count),
        )

    @classmethod
    def concat(cls, parts: Sequence["Annotations"]) -> "Annotations":
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*map(np.concatenate, columns))

    def __getitem__(self, rows: Any) -> "Annotations":
        return Annotations(
            self.crowd[rows], self.difficult[rows], self.areas[rows], self.geometry[rows], self.details[rows]
        )
