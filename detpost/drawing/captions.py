"""Build captions from cached pieces of text, and find each a place in the image."""

import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import TypeAlias

import cv2
import numpy as np
from numpy.typing import NDArray

from detpost.drawing.fonts import line_height, render_text

Ink: TypeAlias = NDArray[np.uint8]
Box: TypeAlias = Sequence[int]  # left, top, right, bottom; the last two lie just outside

_MAX_NAME_LENGTH = 80
_MAX_SMALL_SIZE = 48  # larger text takes far more memory, so less of it is kept


def caption_mask(labels: Sequence[tuple[str, str]], size: int, font: Path | None, max_width: int) -> Ink:
    """Render (name, score) pairs on a line. If it is too wide, further labels go first, then the name's end."""
    margin = _margin(size)
    room = max_width - 2 * margin.shape[1]
    # Names and scores are rendered apart, since each recurs far more often than their pairs do.
    pieces: list[Ink] = []
    for name, score in labels:
        added = [_piece(", ", size, font)] if pieces else []
        added += [_piece(name, size, font), *_score(score, size, font)]
        width = sum(piece.shape[1] for piece in added)
        if width > room:
            if pieces:
                added = [_piece(", …", size, font)]
                pieces += added if added[0].shape[1] <= room else []
            else:
                pieces = _shortened(name, added[1:], size, font, room)
            break
        pieces += added
        room -= width
    return np.concatenate([margin, *pieces, margin], axis=1)[:, :max_width]


def _shortened(name: str, score: list[Ink], size: int, font: Path | None, room: int) -> list[Ink]:
    whole, ellipsis = _piece(name, size, font), _piece("…", size, font)
    score_width = sum(piece.shape[1] for piece in score)
    if room - score_width < 4 * size:  # the name says more than the score
        score, score_width = [], 0
    if whole.shape[1] <= room - score_width:
        return [whole, *score]
    kept = max(room - score_width - ellipsis.shape[1], 1)
    # End at the faintest column nearby, which is the gap between two letters.
    ink = whole[:, max(kept - size, 0) : kept].sum(axis=0)
    return [whole[:, : kept - int(ink[::-1].argmin())], ellipsis, *score]


def _piece(text: str, size: int, font: Path | None) -> Ink:
    return (_small_text if size <= _MAX_SMALL_SIZE else _large_text)(text, size, font)


def _score(text: str, size: int, font: Path | None) -> list[Ink]:
    """Set a score from single characters, so that a dozen renderings serve every score."""
    return [_piece(character, size, font) for character in text]


def _render(text: str, size: int, font: Path | None) -> Ink:
    if len(text) > _MAX_NAME_LENGTH:
        text = text[: _MAX_NAME_LENGTH - 1] + "…"
    visible = (ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs", "Zl", "Zp") else c for c in text)
    return render_text(unicodedata.normalize("NFC", "".join(visible)), size, font)


_small_text = lru_cache(maxsize=2048)(_render)
_large_text = lru_cache(maxsize=128)(_render)


@lru_cache(maxsize=64)
def _margin(size: int) -> Ink:
    return np.zeros((line_height(size), max(1, round(size / 4))), np.uint8)


class CaptionPlacer:
    """Remembers, on a coarse grid, what stronger boxes and their captions cover. Feed it the strongest first."""

    _LINE, _CAPTION = 1, 4  # what it costs to lie under each

    def __init__(self, width: int, height: int, size: int) -> None:
        self._width, self._height = width, height
        self._cell = max(1, size // 4)
        self._cost = np.zeros((height // self._cell + 1, width // self._cell + 1), np.uint8)

    def place(self, box: Box, width: int, height: int) -> tuple[int, int]:
        """Return the top left of a caption: at the box's first free corner, or else its least covered one."""
        left, top, right, bottom = box
        cell = self._cell
        columns = [max(0, min(x, self._width - width)) for x in (left, right - width)]
        rows = [max(0, min(y, self._height - height)) for y in (top - height, top, bottom - height, bottom)]
        best = None
        for x, y in dict.fromkeys((x, y) for y in rows for x in columns):
            area = self._cost[y // cell : (y + height) // cell, x // cell : (x + width) // cell]
            cost = cv2.sumElems(area)[0] if area.size else 0
            if best is None or cost < best[0]:
                best = cost, x, y, area
            if not cost:
                break
        assert best is not None
        _, x, y, area = best
        corners = (left // cell, top // cell), ((right - 1) // cell, (bottom - 1) // cell)
        cv2.rectangle(self._cost, *corners, (self._LINE,))
        area[:] = self._CAPTION
        return x, y
