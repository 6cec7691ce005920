"""Draw a box's upright outline."""

from collections.abc import Sequence
from typing import TypeAlias

import cv2
import numpy as np

from detpost.arrays import Pixels
from detpost.drawing.colors import text_color

Box: TypeAlias = Sequence[int]  # left, top, right, bottom; the last two lie just outside

_DARK = 70  # of 255
_SAMPLES = 16  # along each side
_WHITE = 255, 255, 255


def is_dark(pixels: Pixels) -> bool:
    """Tell whether most of an image is dark, from a few of its pixels."""
    height, width = pixels.shape[:2]
    samples = pixels[:: max(1, height // _SAMPLES), :: max(1, width // _SAMPLES)]
    return bool(2 * np.count_nonzero(samples < _DARK) > samples.size)


def draw_upright(canvas: Pixels, box: Box, line_width: int, bgr: tuple[int, ...]) -> None:
    """Draw inwards from the box's edge: corners are square, and a box at the image's edge keeps its line."""
    left, top, right, bottom = box
    for inset in range(min(line_width, (right - left + 1) // 2, (bottom - top + 1) // 2)):
        cv2.rectangle(canvas, (left + inset, top + inset), (right - 1 - inset, bottom - 1 - inset), bgr)


def draw_rim(canvas: Pixels, box: Box, line_width: int, bgr: tuple[int, ...]) -> None:
    """Draw a white line inside the outline of a dark colour, which a dark scene would swallow."""
    if text_color(bgr[::-1]) == _WHITE:
        left, top, right, bottom = box
        inside = left + line_width, top + line_width, right - line_width, bottom - line_width
        draw_upright(canvas, inside, max(1, line_width // 3), _WHITE)
