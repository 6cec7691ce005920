"""Rotated boxes, each as (4, 2) corners in order around it. The kernels' rotated.cuh has the same arithmetic."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from detpost.arrays import BOX_DECIMALS, Floats
from detpost.shapes import points as point_arrays
from detpost.shapes.kind import SHIFT, AsBox, Decoding, MatchedBoxes, Pen, ShapeKind, fixed_point, svg_path
from detpost.shapes.points import Coordinate

_Corner = tuple[Coordinate, Coordinate]


def corners_of(boxes: Floats, angles: Floats) -> Floats:
    """Turn (n, 4) centres and sizes by radians, clockwise on the screen. The width runs along the angle."""
    cos, sin = (value.astype(boxes.dtype) for value in _cos_and_sin(angles.astype(np.float64)))
    centre, half_width, half_height = boxes[:, :2], boxes[:, 2:3] * 0.5, boxes[:, 3:] * 0.5
    along, across = half_width * np.stack([cos, sin], axis=1), half_height * np.stack([-sin, cos], axis=1)
    back, front = centre - along, centre + along
    return np.stack([back - across, front - across, front + across, back + across], axis=1)


def sides_of(corners: Floats) -> tuple[Floats, Floats]:
    """Return the (n, 2) lengths of the sides, the longer first, and that side's angle."""
    sides = corners[:, 1:3] - corners[:, :2]
    lengths, rows = np.linalg.norm(sides, axis=2), np.arange(len(sides))
    x, y = sides[rows, lengths.argmax(axis=1)].T
    return np.sort(lengths)[:, ::-1], np.arctan2(y, x)


def _cos_and_sin(angles: Floats) -> tuple[Floats, Floats]:
    """By the series of a quarter of the angle, within 1e-13. The libraries of CPUs and GPUs differ in the last bit."""
    turns = angles / (2 * np.pi)
    quarter = (turns - np.rint(turns)) * (np.pi / 2)
    square, cos, sin = quarter * quarter, np.ones_like(quarter), np.ones_like(quarter)
    for power in range(14, 0, -2):
        cos, sin = 1 - cos * square / (power * (power - 1)), 1 - sin * square / (power * (power + 1))
    sin = sin * quarter
    for _ in range(2):
        cos, sin = cos * cos - sin * sin, 2 * sin * cos
    return cos, sin


def upright_around(corners: Floats) -> Floats:
    return np.concatenate([corners.min(axis=-2), corners.max(axis=-2)], axis=-1)


def rectangle_around(points: Floats) -> list[float]:
    """Return the centre, size and radians of the smallest rectangle, which `corners_of` turns back."""
    import cv2

    origin = points.mean(0)  # OpenCV has only float32
    centre, size, degrees = cv2.minAreaRect((points - origin).astype(np.float32))
    return [*(origin + centre).tolist(), *size, float(np.radians(degrees))]


def least_turned(corners: Floats) -> tuple[Floats, float]:
    """Return a rotated box as labelling tools hold it: a centre and size, and degrees clockwise from 0 to 360.

    Of the four ways, the one with the least turn leaves the handles where one expects them.
    """
    x, y, width, height, radians = rectangle_around(corners)
    quarters = round(radians / (np.pi / 2))
    if quarters % 2:
        width, height = height, width
    return np.array([x, y, width, height]), round(float(np.degrees(radians)) - 90 * quarters, 3) % 360


def rotated_iou(a: Floats, b: Floats) -> Floats:
    """Return the exact IoU of (n, 4, 2) parallelograms, pair by pair, in float64; 0 where one has no area.

    With b mapped onto the unit square, the shared area is that of a's outline with every point pressed into the square.
    Unlike clipping, this has no special case for edges that touch or coincide.
    """
    a, b = a.astype(np.float64), b.astype(np.float64)
    first, second, points = b[:, 1:2] - b[:, :1], b[:, 3:] - b[:, :1], a - b[:, :1]
    area = _cross(first, second)
    with np.errstate(all="ignore"):
        x, y = _cross(points, second) / area, _cross(first, points) / area
        parts = _area_left_of(x, y, np.roll(x, -1, axis=1), np.roll(y, -1, axis=1))
        shared = np.abs((parts[:, 0] + parts[:, 1] + parts[:, 2] + parts[:, 3]) * area[:, 0])
        iou = shared / (np.abs(_cross(a[:, 1] - a[:, 0], a[:, 3] - a[:, 0])) + np.abs(area[:, 0]) - shared)
    return np.where(np.isfinite(iou), np.minimum(iou, 1), 0)


def _cross(a: Floats, b: Floats) -> Floats:
    return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]


def _area_left_of(x0: Floats, y0: Floats, x1: Floats, y1: Floats) -> Floats:
    """Return the signed area of the unit square that lies to the left of each edge."""
    start, end, slope = y0.clip(0, 1), y1.clip(0, 1), (x1 - x0) / (y1 - y0)
    ends = x0 + (start - y0) * slope, x0 + (end - y0) * slope
    low, high = np.minimum(*ends), np.maximum(*ends)
    enters, leaves = low.clip(0, 1), high.clip(0, 1)
    summed = (leaves - enters) * (enters + leaves) * 0.5 + (np.maximum(high, 1) - np.maximum(low, 1))
    return np.where(start == end, 0, np.where(high > low, summed / (high - low), enters) * (end - start))


def _pairing_iou(a: Floats, b: Floats, upright: Floats) -> Floats:
    """Return the rotated IoU, since slanted neighbours share most of their upright boxes.

    Boxes about one centre are one object even at another angle, and keep their upright IoU if that is higher.
    """
    width = np.minimum(sides_of(a)[0][:, 1], sides_of(b)[0][:, 1])
    apart = np.linalg.norm(a.mean(axis=1) - b.mean(axis=1), axis=1) > np.maximum(width / 2, 1)
    return np.maximum(rotated_iou(a, b), np.where(apart, 0, upright))


def _similarity(a: Floats, b: Floats, _matched: MatchedBoxes) -> tuple[Floats, Floats]:
    distances = np.abs(a[:, :, None] - b[:, None]).max(axis=3)  # corners come in any order
    pixels = np.maximum(distances.min(axis=1), distances.min(axis=2)).max(axis=1)
    iou = np.where(pixels == 0, 1, rotated_iou(a, b))
    neither = np.isnan(a[:, 0, 0]) & np.isnan(b[:, 0, 0])
    return np.where(neither, np.nan, iou), pixels


def _merge(corners: Floats, groups: Sequence[list[int]], _size_wh: tuple[int, int]) -> Floats:
    """Return the smallest rectangle around each group."""
    import cv2

    merged = np.empty((len(groups), 4, 2), np.float32)
    for index, rows in enumerate(groups):
        if len(rows) == 1:
            merged[index] = corners[rows[0]]
        else:
            merged[index] = cv2.boxPoints(cv2.minAreaRect(corners[rows].reshape(-1, 2).astype(np.float32)))
    return merged


def _rounded(corners: Floats) -> Floats:
    return corners.astype(np.float64).round(BOX_DECIMALS) + 0.0  # adding 0 turns -0.0 into 0.0


def _report_line(corners: Floats) -> str:
    return "rotated: " + " ".join(f"({round(x)}, {round(y)})" for x, y in corners)


def _draw(corners: Floats, pen: Pen) -> None:
    """Draw the outline. Smoothing makes a line wider and paler, so it is a pixel thinner, on a contrasting one."""
    import cv2

    outline = [fixed_point(corners)]
    if pen.line_width > 1:
        cv2.polylines(pen.canvas, outline, True, pen.contrast, pen.line_width, cv2.LINE_AA, SHIFT)
    cv2.polylines(pen.canvas, outline, True, pen.color, max(1, pen.line_width - 1), cv2.LINE_AA, SHIFT)


def _svg(corners: Floats) -> dict[str, Any]:
    return {"rotated": svg_path([corners], "Z")} if np.isfinite(corners).all() else {}


ROTATED = ShapeKind(
    name="rotated",
    plural="rotated boxes",
    measure="rotated IoU",
    json_key="rotated",
    json_type=tuple[_Corner, _Corner, _Corner, _Corner],
    layer="outline",
    # Suppression has turned the angles into corners already. Clipped, they would no longer make a rectangle.
    decoding=Decoding(
        column=lambda rows: rows.extras.reshape(-1, 4, 2),
        in_image=lambda corners, to_image, _size_wh: to_image(corners).astype(np.float32),
    ),
    concat=point_arrays.concat,
    stack=point_arrays.concat,
    split=point_arrays.split,
    transform=point_arrays.transform,
    merge=_merge,
    similarity=_similarity,
    layout=point_arrays.point_count,
    rounded=_rounded,
    to_json=point_arrays.to_json,
    from_json=point_arrays.from_json,
    json_bytes=point_arrays.json_bytes,
    report_line=_report_line,
    draw=_draw,
    svg=_svg,
    as_box=AsBox(rotated_iou, _pairing_iou, upright_around),
)
