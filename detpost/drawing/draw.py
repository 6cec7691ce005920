"""Draw boxes and their captions."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from numbers import Integral
from pathlib import Path
from typing import Any, TypedDict

import cv2
import numpy as np
from numpy.typing import NDArray

from detpost.core.boxes import areas
from detpost.core.detections import Detections, Pixels, printed_boxes
from detpost.drawing.bands import draw_bands
from detpost.drawing.captions import Box, CaptionPlacer, Ink, caption_mask
from detpost.drawing.colors import class_color, text_color
from detpost.drawing.fonts import check_font, line_height
from detpost.errors import UsageError
from detpost.settings import PathLike, optional_path

MAX_STYLE_PIXELS = 1000
_MIN_FONT_SIZE = 7
_MIN_EMS_FOR_SCORES = 10  # in a narrower image, captions with scores would hide all of it


@dataclass(frozen=True)
class Style:
    line_width: int | None = None  # pixels; None follows the image's size
    font_size: int | None = None  # likewise
    font: Path | None = None  # tried before the built-in and system fonts
    captions: bool = True
    scores: bool = True


class StyleOptions(TypedDict, total=False):
    line_width: int | None
    font_size: int | None
    font: PathLike | None
    no_captions: bool
    no_scores: bool


def style_of(options: Mapping[str, Any]) -> Style:
    """Take the style among a function's keywords, and check it."""
    sizes = options.get("line_width"), options.get("font_size")
    style = Style(
        *sizes, optional_path(options.get("font")), not options.get("no_captions"), not options.get("no_scores")
    )
    check_style(style)
    return style


def check_style(style: Style) -> None:
    """Raise UsageError if the style cannot be drawn."""
    for option, value in ("--line-width", style.line_width), ("--font-size", style.font_size):
        if value is not None and not (isinstance(value, Integral) and 1 <= value <= MAX_STYLE_PIXELS):
            raise UsageError(f"{option} must be from 1 to {MAX_STYLE_PIXELS} pixels, found {value}")
    if style.font is not None:
        check_font(Path(style.font))


def draw(pixels: Pixels, detections: Detections, style: Style = Style()) -> Pixels:
    """Return a copy of the (height, width, 3) BGR pixels with the boxes drawn on it, weakest first."""
    check_style(style)
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3:
        raise UsageError(f"expected uint8 pixels of shape (height, width, 3), found {pixels.dtype} {pixels.shape}")
    canvas = pixels.copy()
    height, width = canvas.shape[:2]
    if not len(detections) or not canvas.size:
        return canvas

    extent = _viewed_extent(width, height, detections)
    line_width = style.line_width or max(1, round(extent / 320))
    size = style.font_size or _font_size(extent, height)
    ranked = _strongest_first(detections)
    boxes = _pixel_boxes(ranked, width, height)
    captions = _captions(ranked, boxes, style, size, width, height) if style.captions else []
    class_ids = ranked.class_ids.tolist()
    if ranked.bands is not None:  # first, so that no band tints an outline or a caption
        for index in reversed(range(len(boxes))):
            draw_bands(canvas, boxes[index], ranked.bands[index], line_width, class_color(class_ids[index])[::-1])
    for index in reversed(range(len(boxes))):
        _outline(canvas, boxes[index], line_width, class_color(class_ids[index])[::-1])
        if captions:
            mask, x, y = captions[index]
            area = canvas[y : y + mask.shape[0], x : x + mask.shape[1]]
            area[:] = cv2.LUT(cv2.cvtColor(mask, cv2.COLOR_GRAY2BGR), _ink_ramp(class_ids[index]))
    return canvas


def _viewed_extent(width: int, height: int, detections: Detections) -> float:
    """Return the size to scale lines and captions to: part of a large image with many small boxes."""
    extent = math.sqrt(width * height)
    if extent > 2000 and len(detections) >= 12:
        typical = float(np.median(np.sqrt(np.abs(areas(detections.boxes)))))
        # Whole steps, so that the frames of a video mostly agree.
        while extent > max(1400, 16 * typical):
            extent /= 2.5
    return extent


def _font_size(extent: float, height: int) -> int:
    size = max(_MIN_FONT_SIZE, round(5.5 + extent / 62))
    size -= size % (1 << max(0, size.bit_length() - 4))  # few distinct sizes, so that cached text is reused
    while size > _MIN_FONT_SIZE and line_height(size) > height:
        size -= 1
    return size


def _strongest_first(detections: Detections) -> Detections:
    """Order totally, so that the image does not depend on the order of the rows."""
    return detections[np.lexsort((*detections.boxes.T[::-1], detections.class_ids, -detections.scores))]


def _pixel_boxes(detections: Detections, width: int, height: int) -> list[Box]:
    """Round as the report does, and keep each box inside the image and at least a pixel large."""
    corners = printed_boxes(np.nan_to_num(detections.boxes).clip(0, [width, height, width, height])).astype(np.int64)
    start = np.minimum(corners[:, :2], [width - 1, height - 1])
    boxes: list[Box] = np.hstack([start, np.maximum(corners[:, 2:], start + 1)]).tolist()
    return boxes


def _captions(
    ranked: Detections, boxes: list[Box], style: Style, size: int, width: int, height: int
) -> list[tuple[Ink, int, int]]:
    font = None if style.font is None else Path(style.font)
    placer = CaptionPlacer(width, height, size)
    with_scores = style.scores and width >= _MIN_EMS_FOR_SCORES * size
    captions = []
    for box, class_ids, scores in zip(boxes, ranked.top_classes.tolist(), ranked.top_scores.tolist(), strict=True):
        labels = [
            (ranked.label(class_id), f" {score:.0%}" if with_scores else "")
            for class_id, score in zip(class_ids, scores, strict=True)
            if class_id >= 0
        ]
        mask = caption_mask(labels, size, font, width)[:height]
        captions.append((mask, *placer.place(box, mask.shape[1], mask.shape[0])))
    return captions


def _outline(canvas: Pixels, box: Box, line_width: int, bgr: tuple[int, ...]) -> None:
    """Draw inwards from the box's edge: corners are square, and a box at the image's edge keeps its line."""
    left, top, right, bottom = box
    for inset in range(min(line_width, (right - left + 1) // 2, (bottom - top + 1) // 2)):
        cv2.rectangle(canvas, (left + inset, top + inset), (right - 1 - inset, bottom - 1 - inset), bgr)


@lru_cache(maxsize=2048)
def _ink_ramp(class_id: int) -> NDArray[np.uint8]:
    """Return the look-up table from text coverage to BGR, from the class's colour to its text's."""
    background = class_color(class_id)
    ramp = np.linspace(background[::-1], text_color(background)[::-1], 256)
    return ramp.round().astype(np.uint8).reshape(256, 1, 3)
