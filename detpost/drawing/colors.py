"""One fixed colour for each class, and the text colour that reads best on it."""

import colorsys
from functools import lru_cache
from typing import TypeAlias

Color: TypeAlias = tuple[int, int, int]

# Neighbours differ in hue and brightness, since classes with close ids tend to share an image.
_PALETTE = (
    *(0x1F5FFF, 0xFFD60A, 0xE0192D, 0x19D3F5, 0xFF8A14, 0x8A2BE2, 0x7CE82B, 0xFF5FC8, 0x00806E, 0xFFB8A0),
    *(0x2B2F9E, 0x2EF0B0, 0xA3124F, 0xC9B3FF, 0x8F5410, 0x8FC7FF, 0xC814B4, 0xE4F57A, 0x12B03C, 0xFF7066),
)
_GOLDEN_RATIO = 0.6180339887498949
_SHADES = ((0.85, 1.0), (0.9, 0.65), (0.45, 1.0))  # saturation and value


@lru_cache(maxsize=2048)
def class_color(class_id: int) -> Color:
    """Return (red, green, blue), which depends on nothing but the id."""
    if 0 <= class_id < len(_PALETTE):
        red, green, blue = _PALETTE[class_id].to_bytes(3)
    else:
        shade = colorsys.hsv_to_rgb(class_id * _GOLDEN_RATIO % 1, *_SHADES[class_id % len(_SHADES)])
        red, green, blue = (round(255 * channel) for channel in shade)
    return red, green, blue


@lru_cache(maxsize=1024)
def text_color(background: Color) -> Color:
    """Return white where its WCAG contrast reaches 4.5, else black, whose contrast is then higher than that."""
    red, green, blue = (
        c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in (v / 255 for v in background)
    )
    luminance = 0.2126 * red + 0.7152 * green + 0.0722 * blue
    return (255, 255, 255) if 1.05 / (luminance + 0.05) >= 4.5 else (0, 0, 0)
