"""Cut each box out of its image."""

from collections.abc import Iterator
from math import ceil

import cv2
import numpy as np

from detpost.arrays import Floats, Pixels
from detpost.core.detections import Detections
from detpost.shapes.rotated import least_turned

_LONGEST_SIDE = 32_000  # OpenCV warps nothing larger


def crops(pixels: Pixels, found: Detections) -> Iterator[Pixels]:
    """Yield each box's pixels, which may be none. A rotated box is cut along its own sides."""
    for box, shapes in zip(found.boxes.clip(0).tolist(), found.shapes_by_box(), strict=True):
        left, top, right, bottom = box
        crop = pixels[int(top) : ceil(bottom), int(left) : ceil(right)]
        if "rotated" in shapes and crop.size:
            crop = _straightened(crop, shapes["rotated"] - (int(left), int(top)), max(pixels.shape))
        yield crop


def _straightened(crop: Pixels, corners: Floats, image_side: int) -> Pixels:
    """Lay the longer side level, as a plate or a line of text is read. What lies outside the image is black."""
    cxcywh, degrees = least_turned(corners)
    x, y, width, height = cxcywh.tolist()
    if not degrees or max(width, height, *crop.shape) > min(_LONGEST_SIDE, 2 * image_side):
        return crop
    if height > width:
        width, height = height, width
        degrees += 90 if degrees > 180 else -90
    size_wh = max(round(width), 1), max(round(height), 1)
    centre = x - 0.5, y - 0.5  # OpenCV counts from a pixel's centre
    matrix = cv2.getRotationMatrix2D(centre, degrees, 1)
    matrix[:, 2] += (np.array(size_wh) - 1) / 2 - centre
    return np.asarray(cv2.warpAffine(crop, matrix, size_wh), np.uint8)
