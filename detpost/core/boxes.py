"""Arithmetic on corner boxes."""

import numpy as np

from detpost.core.detections import Floats


def areas(boxes: Floats) -> Floats:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def shared_areas(a: Floats, b: Floats) -> Floats:
    """Return the intersections of (..., 4) boxes, with broadcasting."""
    width = np.minimum(a[..., 2], b[..., 2]) - np.maximum(a[..., 0], b[..., 0])
    height = np.minimum(a[..., 3], b[..., 3]) - np.maximum(a[..., 1], b[..., 1])
    shared: Floats = np.maximum(width, 0) * np.maximum(height, 0)
    return shared


def overlaps(a: Floats, b: Floats) -> Floats:
    """Return the IoU of (..., 4) boxes, with broadcasting; 0 where both are empty."""
    shared = shared_areas(a, b)
    union = areas(a) + areas(b) - shared
    iou: Floats = np.divide(shared, union, out=np.zeros_like(shared), where=union > 0)
    return iou


def corners_from_cxcywh(boxes: Floats) -> Floats:
    half = boxes[..., 2:] * 0.5
    return np.concatenate([boxes[..., :2] - half, boxes[..., :2] + half], axis=-1)


def corners_from_xywh(boxes: Floats) -> Floats:
    return np.concatenate([boxes[..., :2], boxes[..., :2] + boxes[..., 2:]], axis=-1)
