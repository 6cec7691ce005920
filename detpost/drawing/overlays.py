"""What is drawn under the boxes: the trails of tracks, and the lines and regions that objects are counted by."""

import math
from collections import deque
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from detpost.arrays import Floats, Pixels
from detpost.core.boxes import centres_of
from detpost.core.detections import Detections
from detpost.core.record import Record
from detpost.core.region import Line, Region
from detpost.core.tracks import NO_TRACK
from detpost.drawing.captions import caption_mask
from detpost.drawing.colors import Color, class_color
from detpost.drawing.draw import draw, font_size_for, line_width_for
from detpost.drawing.style import Style

_TRAIL_SECONDS = 1.0
_LEAST_TRAIL = 4  # frames, where they lie far apart
_USUAL_FPS = 30  # for frames without a time
_ARROW_LENGTH = 14  # line widths
_WHITE, _BLACK = (255, 255, 255), (0, 0, 0)
_FAR = 2**24  # pixels; OpenCV draws with 32-bit integers


class Annotator:
    """Draws photos, or the frames of one video in their order."""

    def __init__(self, style: Style, lines: Sequence[Line] = (), region: Region | None = None) -> None:
        self._style, self._lines, self._region = style, lines, region
        self._recent: deque[tuple[float, dict[int, Floats]]] = deque()  # each frame's time, and its centres by track

    def __call__(self, pixels: Pixels, record: Record) -> Pixels:
        """Return a copy of the pixels with the record's boxes on it."""
        found = record.detections
        trails = {} if record.frame is None else self._trails(record)
        if not (trails or self._lines or self._region):
            return draw(pixels, found, self._style)
        canvas = pixels.copy()
        width = self._style.line_width or line_width_for(math.sqrt(canvas.shape[0] * canvas.shape[1]))
        self._draw_marks(canvas, width)
        for track, points in trails.items():
            _draw_path(canvas, np.array(points), class_color(track)[::-1], width)
        return draw(canvas, found, self._style)

    def _trails(self, record: Record) -> dict[int, list[Floats]]:
        """Remember a frame, and return the recent centres of each track that is in it."""
        found = record.detections
        time = (record.frame or 0) / _USUAL_FPS if record.time is None else record.time
        centres = dict(zip(found.track_ids.tolist(), centres_of(found.boxes), strict=True))
        centres.pop(NO_TRACK, None)
        self._recent.append((time, centres))
        while len(self._recent) > _LEAST_TRAIL and time - self._recent[0][0] > _TRAIL_SECONDS:
            self._recent.popleft()
        return {track: [earlier[track] for _, earlier in self._recent if track in earlier] for track in centres}

    def _draw_marks(self, canvas: Pixels, width: int) -> None:
        """White on black shows on any background, and is no class's colour."""
        paths, names = [], []
        if self._region is not None:
            for polygon, name in zip(self._region.polygons, self._region.names, strict=True):
                paths.append(np.concatenate([polygon, polygon[:1]]))
                names.append((name, polygon[0]))
        for line in self._lines:
            paths += [np.array([line.start, line.end]), _arrow(line, _ARROW_LENGTH * width)]
            names.append((line.name, np.array(line.start)))
        for color, thickness in (_BLACK, width + 2), (_WHITE, width):
            for path in paths:
                _draw_path(canvas, path, color, thickness)
        for name, corner in names:
            if name and self._style.captions:
                _draw_name(canvas, name, corner, self._style)


def only_tracked(found: Detections) -> Detections:
    """Leave the flickers out of a frame of a tracked video."""
    return found[found.track_ids != NO_TRACK]


def _arrow(line: Line, length: float) -> Floats:
    """Return the path of an arrow that points forward from the middle of a line."""
    middle = np.mean([line.start, line.end], axis=0)
    ahead = np.array(line.forward) * length
    tip, aside = middle + ahead, ahead[::-1] * (0.25, -0.25)
    return np.array([middle, tip, tip - 0.35 * ahead + aside, tip, tip - 0.35 * ahead - aside])


def _draw_path(canvas: Pixels, points: Floats, color: Color, width: int) -> None:
    cv2.polylines(canvas, [points.round().clip(-_FAR, _FAR).astype(np.int32)], False, color, width, cv2.LINE_AA)


def _draw_name(canvas: Pixels, name: str, corner: Floats, style: Style) -> None:
    height, width = canvas.shape[:2]
    size = style.font_size or font_size_for(math.sqrt(width * height), height)
    ink = caption_mask([(name, "")], size, None if style.font is None else Path(style.font), width)[:height]
    left, top = np.clip(corner, 0, (width - ink.shape[1], height - ink.shape[0])).astype(int)
    canvas[top : top + ink.shape[0], left : left + ink.shape[1]] = 255 - ink[..., None]
