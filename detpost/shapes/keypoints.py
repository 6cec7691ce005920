"""Keypoints: how they are decoded, joined into skeletons, compared and drawn."""

import re
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from detpost.arrays import BOX_DECIMALS, Bools, Floats
from detpost.shapes import points as point_arrays
from detpost.shapes.kind import SHIFT, Decoding, KeptRows, MatchedBoxes, Pen, ShapeKind, fixed_point, svg_path
from detpost.shapes.points import Coordinate

MAX_KEYPOINTS = 2_000  # of one box
MIN_POINT_SCORE = 0.5  # a point with a lower score is not seen, and is exported as not labelled
HIDDEN, VISIBLE = 1, 2  # COCO's visibility; 0 is "not labelled"
# Chains of points, by the number of points.
SKELETONS: dict[int, tuple[tuple[int, ...], ...]] = {
    # COCO's person: head, shoulders, hips, the left side and the right
    17: ((3, 1, 0, 2, 4), (5, 6), (11, 12), (9, 7, 5, 11, 13, 15), (10, 8, 6, 12, 14, 16)),
    # A hand: the wrist, then four points a finger, from the thumb on
    21: tuple((0, *range(first, first + 4)) for first in range(1, 21, 4)),
}

_SPREAD = 0.1  # of the box's size; COCO's constants, which suit only its 17 points, run from 0.05 to 0.21
_MOST_SVG_DOTS = 150

_ANGLES = np.linspace(0, 2 * np.pi, 16, endpoint=False)
_CIRCLE = np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)]) * (1 << SHIFT)  # OpenCV's small circles are diamonds
_GREEN, _CYAN, _ORANGE, _YELLOW, _PINK = (90, 235, 70), (245, 225, 25), (20, 140, 255), (10, 225, 255), (200, 95, 255)
# A face has no limbs, so its few points get a colour each, and a swap shows.
_LANDMARK_COLORS = _ORANGE, _CYAN, _GREEN, _PINK, _YELLOW, (255, 255, 255)
# A BGR colour for each chain of a skeleton. A body's sides differ, so that a swap shows.
_CHAIN_COLORS = {17: (_GREEN, _GREEN, _GREEN, _CYAN, _ORANGE), 21: (_ORANGE, _YELLOW, _GREEN, _CYAN, _PINK)}


class Skeleton(NamedTuple):
    """What a data set says of a class's keypoints. All indices count from 0."""

    names: tuple[str, ...] = ()
    links: tuple[tuple[int, int], ...] = ()
    stated_mirror: tuple[int, ...] = ()

    @classmethod
    def numbered(cls, count: int) -> "Skeleton":
        return cls(tuple(str(number) for number in range(1, count + 1)))

    @property
    def mirror(self) -> tuple[int, ...]:
        """The point that each becomes in a mirrored image; empty unless that is stated, or the names have sides."""
        if self.stated_mirror:
            return self.stated_mirror
        names = [name.lower() for name in self.names]
        other_side = {"left": "right", "right": "left"}
        mirrored = [re.sub("left|right", lambda side: other_side[side[0]], name) for name in names]
        if mirrored == names or sorted(mirrored) != sorted(set(names)):
            return ()
        return tuple(map(names.index, mirrored))


_PAIRED_PARTS = "eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle"
PERSON = Skeleton(  # COCO's
    ("nose", *(f"{side}_{part}" for part in _PAIRED_PARTS for side in ("left", "right"))),
    tuple(link for chain in SKELETONS[17] for link in pairwise(chain)),
)


def is_seen(points: Floats) -> Bools:
    seen: Bools = (points[..., 2] >= MIN_POINT_SCORE) & np.isfinite(points).all(axis=-1)
    return seen


def point_similarity(distances: Floats, box_size: Floats) -> Floats:
    similarity: Floats = np.exp(-0.5 * (distances / (_SPREAD * box_size.clip(1))) ** 2)
    return similarity


def _in_image(points: Floats, to_image: Callable[[Floats], Floats], size_wh: tuple[int, int]) -> Floats:
    places = to_image(points[..., :2]).clip(0, size_wh)
    return np.dstack([places.astype(np.float32), points[..., 2]])


def _similarity(a: Floats, b: Floats, matched: MatchedBoxes) -> tuple[Floats, Floats]:
    """Average over the points that both sides see. One that a side sees and the other denies counts as 0."""
    a_area, b_area = (np.abs((boxes[:, 2:] - boxes[:, :2]).prod(axis=1)) for boxes in (matched.a, matched.b))
    box_size = np.sqrt((a_area + b_area) / 2)
    # Not every decoder clips.
    a_places, b_places = (np.fmin(side[..., :2].clip(0), matched.image_sizes[:, None]) for side in (a, b))
    low, high = np.sort(np.nan_to_num([a[..., 2], b[..., 2]]), axis=0)
    absent = np.isnan(a[..., 2]) | np.isnan(b[..., 2])
    # A score of 1 or 2 is a filler or COCO's flag, and no claim to see the point.
    denied = (high - low > MIN_POINT_SCORE) & ((high < 1) | absent)
    counted = (is_seen(a) & is_seen(b)) | denied
    counted |= (is_seen(a) | is_seen(b)) & ~counted.any(axis=1, keepdims=True)
    distances = np.where(denied, np.inf, np.linalg.norm(a_places - b_places, axis=2))
    counts = counted.sum(axis=1)
    total = point_similarity(distances, box_size[:, None]).sum(axis=1, where=counted)
    return total / np.where(counts, counts, np.nan), distances.max(axis=1, where=counted, initial=0)


def _split(points: Floats) -> list[Floats | None]:
    has_points = np.ravel(np.isfinite(points).any((1, 2)))
    return [shape if present else None for shape, present in zip(points, has_points, strict=True)]


def _merge(points: Floats, groups: Sequence[list[int]], _size_wh: tuple[int, int]) -> Floats:
    """Take each point from the row that has the highest score for it."""
    best_rows = [np.take(rows, points[rows, :, 2].argmax(axis=0)) for rows in groups]
    merged: Floats = points[np.array(best_rows, int).reshape(-1, points.shape[1]), np.arange(points.shape[1])]
    return merged


def _rounded(points: Floats) -> Floats:
    points = points.astype(np.float64)
    return np.dstack([points[..., :2].round(BOX_DECIMALS), points[..., 2].round(4)])


def _report_line(points: Floats) -> str | None:
    if not np.isfinite(points).all():
        return None
    words = (f"({round(x)}, {round(y)})" if score > MIN_POINT_SCORE else "-" for x, y, score in points)
    return f"keypoints: {' '.join(words)}"


def _draw(points: Floats, pen: Pen) -> None:
    """Draw dots, joined by limbs where their number tells which skeleton they are."""
    import cv2

    seen = np.flatnonzero(is_seen(points))
    centres = fixed_point(points[seen, :2])
    places = dict(zip(seen.tolist(), centres.tolist(), strict=True))
    radius = max(0.75, min(1.25 * pen.line_width, pen.box_size / (20 + len(points))))  # dots must not fill the box
    limb_width = max(1, round(radius * 0.65))
    colors = dict(enumerate(_LANDMARK_COLORS)) if len(points) <= len(_LANDMARK_COLORS) else {}
    for chain, color in zip(SKELETONS.get(len(points), ()), _CHAIN_COLORS.get(len(points), ()), strict=True):
        colors |= dict.fromkeys(chain, color)
        for start, end in pairwise(chain):
            if start in places and end in places:
                cv2.line(pen.canvas, places[start], places[end], color, limb_width, cv2.LINE_AA, SHIFT)
    rims = centres[:, None] + np.rint(_CIRCLE * (radius * 1.3)).astype(np.int32)
    dots = centres[:, None] + np.rint(_CIRCLE * (radius * 0.9)).astype(np.int32)
    for number, rim, dot in zip(places, rims, dots, strict=True):
        if radius >= 2:  # sets the dot off from its limbs and from a bright ground
            cv2.fillConvexPoly(pen.canvas, rim, (30, 30, 30), cv2.LINE_AA, SHIFT)
        cv2.fillConvexPoly(pen.canvas, dot, colors.get(number, _GREEN), cv2.LINE_AA, SHIFT)


def _svg(points: Floats) -> dict[str, Any]:
    seen = is_seen(points)
    if not seen.any():
        return {}
    chains = SKELETONS.get(len(points), ())
    groups: Sequence[Sequence[int]] = chains  # each gets a colour
    if len(points) <= len(_LANDMARK_COLORS):
        groups = [[number] for number in range(len(points))]
    elif not chains:
        groups = [range(min(len(points), _MOST_SVG_DOTS))]
    paths = []
    for group in groups:
        limbs = [points[list(ends), :2] for ends in pairwise(group) if chains and seen[list(ends)].all()]
        dots = [points[[number], :2] for number in group if seen[number]]
        paths.append({"limbs": svg_path(limbs), "dots": svg_path(dots, "h0")})
    return {"points": paths}


KEYPOINTS = ShapeKind(
    name="keypoints",
    plural="keypoints",
    measure="keypoint similarity",
    json_key="keypoints",
    json_type=Annotated[list[tuple[Coordinate, Coordinate, Coordinate]], msgspec.Meta(max_length=MAX_KEYPOINTS)],
    layer="line",
    decoding=Decoding(KeptRows.points, _in_image),
    concat=point_arrays.concat,
    stack=point_arrays.concat,
    split=_split,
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
)
