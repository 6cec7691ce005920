"""Arithmetic on corner boxes."""

from collections.abc import Iterator

import numpy as np

from detpost.arrays import Floats, Ints

EDGES = ("left", "top", "right", "bottom")
CORNERS = np.array([[0, 1], [2, 1], [2, 3], [0, 3]])  # clockwise from the top left
_PAIRS_AT_ONCE = 300_000


def areas(boxes: Floats) -> Floats:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def centres_of(boxes: Floats) -> Floats:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def box_corners(boxes: Floats) -> Floats:
    """Return upright boxes as rotated ones."""
    return boxes[..., CORNERS]


def shared_areas(a: Floats, b: Floats) -> Floats:
    """Return the intersections of (..., 4) boxes, with broadcasting."""
    width = np.minimum(a[..., 2], b[..., 2]) - np.maximum(a[..., 0], b[..., 0])
    height = np.minimum(a[..., 3], b[..., 3]) - np.maximum(a[..., 1], b[..., 1])
    shared: Floats = np.maximum(width, 0) * np.maximum(height, 0)
    return shared


def box_iou(a: Floats, b: Floats) -> Floats:
    """Return the IoU of (..., 4) boxes, with broadcasting; 0 where both are empty."""
    shared = shared_areas(a, b)
    union = areas(a) + areas(b) - shared
    iou: Floats = np.divide(shared, union, out=np.zeros_like(shared), where=union > 0)
    return iou


def cxcywh_to_xyxy(boxes: Floats) -> Floats:
    half = boxes[..., 2:] * 0.5
    return np.concatenate([boxes[..., :2] - half, boxes[..., :2] + half], axis=-1)


def xywh_to_xyxy(boxes: Floats) -> Floats:
    return np.concatenate([boxes[..., :2], boxes[..., :2] + boxes[..., 2:]], axis=-1)


def xyxy_to_xywh(boxes: Floats) -> Floats:
    return np.concatenate([boxes[..., :2], boxes[..., 2:] - boxes[..., :2]], axis=-1)


def touching_pairs(a_image: Ints, a: Floats, b_image: Ints, b: Floats) -> Iterator[tuple[Ints, Ints]]:
    """Yield, in bounded chunks, the pairs of rows that lie in one image and meet along x. `b_image` is sorted."""
    first = np.searchsorted(b_image, a_image)
    counts = np.searchsorted(b_image, a_image, "right") - first
    ends = counts.cumsum()
    # An inside-out box still meets its own copy.
    a_left, a_right = np.minimum(a[:, 0], a[:, 2]), np.maximum(a[:, 0], a[:, 2])
    b_left, b_right = np.minimum(b[:, 0], b[:, 2]), np.maximum(b[:, 0], b[:, 2])
    start = 0
    while start < len(a_image):
        stop = max(start + 1, int(np.searchsorted(ends, ends[start] - counts[start] + _PAIRS_AT_ONCE)))
        repeats = counts[start:stop]
        i = np.arange(start, stop).repeat(repeats)
        j = (first[start:stop] - repeats.cumsum() + repeats).repeat(repeats) + np.arange(len(i))
        meet = (a_right[start:stop].repeat(repeats) >= b_left[j]) & (a_left[start:stop].repeat(repeats) <= b_right[j])
        yield i[meet], j[meet]
        start = stop


def pixels_from_fractions(boxes: Floats, extent: Floats) -> Floats:
    """Scale up, and give back the whole pixels that six decimals blurred: an overlap at a threshold depends on them."""
    scaled = boxes * extent
    return np.where(np.abs(scaled - np.rint(scaled)) <= 1e-6 * extent, np.rint(scaled), scaled)
