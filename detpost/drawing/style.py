"""The options of drawing."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any, TypedDict

from detpost.errors import UsageError, log
from detpost.settings import PathLike, flag_name, optional_path

MAX_STYLE_PIXELS = 1000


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
    font = optional_path(options.get("font"))
    style = Style(
        options.get("line_width"),
        options.get("font_size"),
        None if font is None else font.absolute(),  # it is opened later, perhaps from another folder
        captions=not options.get("no_captions"),
        scores=not options.get("no_scores"),
    )
    if not style.captions:
        for name in ("font", "font_size", "no_scores"):
            if options.get(name):
                log.warning("%s has no effect with --no-captions", flag_name(name))
    check_style(style)
    return style


def check_style(style: Style) -> None:
    """Raise UsageError if the style cannot be drawn."""
    for option, value in ("--line-width", style.line_width), ("--font-size", style.font_size):
        if value is not None and not (isinstance(value, Integral) and 1 <= value <= MAX_STYLE_PIXELS):
            raise UsageError(f"{option} must be from 1 to {MAX_STYLE_PIXELS} pixels, found {value}")
    if style.font is not None:
        from detpost.drawing.fonts import check_font  # a job checks its style before it loads what draws

        check_font(Path(style.font))
