"""Draw keypoints, joined by limbs where their number tells which skeleton they are."""

from itertools import pairwise

import cv2
import numpy as np

from detpost.core.detections import Floats, Mask, Pixels
from detpost.drawing.colors import Color
from detpost.drawing.outlines import SHIFT, fixed_point

_MIN_POINT_SCORE = 0.5
_ANGLES = np.linspace(0, 2 * np.pi, 16, endpoint=False)
_CIRCLE = np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)]) * (1 << SHIFT)  # OpenCV's small circles are diamonds

_GREEN, _CYAN, _ORANGE, _YELLOW, _PINK = (90, 235, 70), (245, 225, 25), (20, 140, 255), (10, 225, 255), (200, 95, 255)
_FEW = _ORANGE, _CYAN, _GREEN, _PINK, _YELLOW, (255, 255, 255)  # a colour each for the landmarks of a face
# Chains of points with their BGR colour, by the number of points.
_SKELETONS: dict[int, list[tuple[tuple[int, ...], Color]]] = {
    17: [  # COCO's person. The sides differ in colour, so that a swap shows.
        ((3, 1, 0, 2, 4), _GREEN),
        ((5, 6), _GREEN),
        ((11, 12), _GREEN),
        ((9, 7, 5, 11, 13, 15), _CYAN),
        ((10, 8, 6, 12, 14, 16), _ORANGE),
    ],
    21: [  # a hand: the wrist, then four points a finger, from the thumb on
        ((0, 1, 2, 3, 4), _ORANGE),
        ((0, 5, 6, 7, 8), _YELLOW),
        ((0, 9, 10, 11, 12), _GREEN),
        ((0, 13, 14, 15, 16), _CYAN),
        ((0, 17, 18, 19, 20), _PINK),
    ],
}


def is_seen(points: Floats) -> Mask:
    seen: Mask = (points[..., 2] >= _MIN_POINT_SCORE) & np.isfinite(points).all(axis=-1)
    return seen


def draw_skeleton(canvas: Pixels, points: Floats, side: float, line_width: int) -> None:
    """`points` is (points, 3). `side` is the size of their box, which the dots must not fill."""
    seen = np.flatnonzero(is_seen(points))
    centres = fixed_point(points[seen, :2])
    places = dict(zip(seen.tolist(), centres.tolist(), strict=True))
    radius = max(0.75, min(1.25 * line_width, side / (20 + len(points))))
    limb = max(1, round(radius * 0.65))
    colors = dict(enumerate(_FEW)) if len(points) <= len(_FEW) else {}
    for chain, color in _SKELETONS.get(len(points), ()):
        colors |= dict.fromkeys(chain, color)
        for start, end in pairwise(chain):
            if start in places and end in places:
                cv2.line(canvas, places[start], places[end], color, limb, cv2.LINE_AA, SHIFT)
    rims, dots = (centres[:, None] + np.rint(_CIRCLE * own).astype(np.int32) for own in (radius * 1.3, radius * 0.9))
    for number, rim, dot in zip(places, rims, dots, strict=True):
        if radius >= 2:  # sets the dot off from its limbs and from a bright ground
            cv2.fillConvexPoly(canvas, rim, (30, 30, 30), cv2.LINE_AA, SHIFT)
        cv2.fillConvexPoly(canvas, dot, colors.get(number, _GREEN), cv2.LINE_AA, SHIFT)
