"""What keypoints and rotated boxes share: both are arrays of (boxes, points, values), NaN for a box without."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
import numpy as np

from detpost.arrays import MAX_CELLS, MAX_NUMBER, Floats

Coordinate: TypeAlias = Annotated[float, msgspec.Meta(ge=-MAX_NUMBER, le=MAX_NUMBER)]

# With v a point's x and y:
#   plain   v, in the boxes' units
#   prior   the row's prior's centre + v * scale * its size
#   box     the box's top left + v * its size
PointOrigin: TypeAlias = Literal["plain", "prior", "box"]


class PointCoding(msgspec.Struct, frozen=True):
    origin: PointOrigin = "plain"
    values: int = 3  # of a point: x, y and perhaps a score
    logits: bool = False
    y_first: bool = False
    scale: float = 1.0

    def decode(self, columns: Floats, boxes: Floats, priors: Floats | None) -> Floats:
        """Return (n, points, 3): x and y in the boxes' units, and a score, which is 1 where the model gives none."""
        given = columns.reshape(len(columns), columns.shape[1] // self.values, self.values)
        points = np.ones((*given.shape[:2], 3), np.float32)
        points[..., : self.values] = given
        places: Floats = points[..., 1::-1] if self.y_first else points[..., :2]
        if self.origin == "prior":
            assert priors is not None
            places = priors[:, None, :2] + places * self.scale * priors[:, None, 2:4]
        elif self.origin == "box":
            places = boxes[:, None, :2] + places * (boxes[:, None, 2:] - boxes[:, None, :2])
        points[..., :2] = places
        if self.logits:
            points[..., 2] = 0.5 + 0.5 * np.tanh(points[..., 2] / 2)
        points[~np.isfinite(points).all(axis=2)] = 0  # a broken point is one that was not seen
        return points


def concat(parts: Sequence[Floats | None], box_counts: Sequence[int]) -> Floats:
    """Join columns. Missing parts and missing points become NaN."""
    point_count, values = max(part.shape[1:] for part in parts if part is not None)
    padded = []
    for part, box_count in zip(parts, box_counts, strict=True):
        if part is not None and part.shape[1] == point_count:
            padded.append(part)
            continue
        padded.append(np.full((box_count, point_count, values), np.nan))
        if part is not None:
            padded[-1][:, : part.shape[1]] = part
    return np.concatenate(padded)


def transform(points: Floats, scale_xy: Sequence[float], shift_xy: Sequence[float]) -> Floats:
    moved = points.copy()
    moved[..., :2] *= np.asarray(scale_xy, points.dtype)
    moved[..., :2] += np.asarray(shift_xy, points.dtype)
    return moved


def point_count(points: Floats) -> int:
    return int(points.shape[1])


def split(points: Floats) -> list[Floats | None]:
    """Return each box's points, or None for a box that lacks any of them."""
    is_whole = np.ravel(np.isfinite(points).all((1, 2)))
    return [shape if whole else None for shape, whole in zip(points, is_whole, strict=True)]


def to_json(points: Floats) -> list[Any]:
    return [None if shape is None else shape.tolist() for shape in split(points)]


def from_json(shapes: Sequence[Any]) -> Floats:
    given = {row: shape for row, shape in enumerate(shapes) if shape is not None and len(shape)}
    first = next(iter(given.values()))
    if any(len(shape) != len(first) for shape in given.values()):
        raise ValueError("the boxes of one image differ in their number of keypoints")
    if len(shapes) * len(first) > MAX_CELLS:
        raise ValueError(f"{len(shapes):,} boxes with {len(first):,} keypoints are more than a record may hold")
    points = np.full((len(shapes), len(first), len(first[0])), np.nan)
    points[list(given)] = list(given.values())
    return points


def json_bytes(points: Floats) -> int:
    return 16 * points.size
