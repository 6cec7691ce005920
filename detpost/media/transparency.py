"""Remove what transparency hides. Decoding drops the alpha channel, which brings erased pixels back to sight."""

import io
import os
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL.Image import Image
from PIL.PngImagePlugin import PngImageFile

from detpost.arrays import Pixels
from detpost.errors import ImageError
from detpost.media.decoders import upright
from detpost.media.given import HeldImage
from detpost.media.headers import Header, decoding, load_pixels, orientation_of, png_pixel_chunks, read_header
from detpost.media.images import file_errors
from detpost.media.video import Frame
from detpost.settings import Levels

_WHITE = 255
_PNG_COLOR_TYPE_AT = 25
_PNG_WITH_PALETTE = 3
_PNG_WITH_ALPHA = 4, 6


def visible_pixels(pixels: Pixels, source: HeldImage, levels: Levels = Levels()) -> Pixels:
    """Lay the BGR pixels that were read from `source` over white, as a viewer shows them."""
    if isinstance(source, Image):
        with decoding(source.format or "PIL"):
            alpha = _pillow_alpha(source)
            orientation = orientation_of(source.format or "PIL", source.copy())
    elif isinstance(source, str | os.PathLike):
        with file_errors(Path(source)), Path(source).open("rb") as file:
            alpha, orientation = _alpha_and_orientation(file, levels)
    elif isinstance(source, bytes):
        alpha, orientation = _alpha_and_orientation(io.BytesIO(source), levels)
    else:
        return pixels
    if alpha is None:
        return pixels
    return _over_white(pixels, upright(alpha, orientation)[..., None])


def visible_frame(pixels: Pixels, frame: Frame) -> Pixels:
    """As `visible_pixels`, for a video's frame. Raise ImageError if its transparency cannot be decoded."""
    if frame.has_lost_alpha:
        raise ImageError("the video's transparency cannot be decoded, so what it hides would show")
    source = frame.stored if frame.with_alpha is None else frame.with_alpha
    if not (source.format.has_palette or any(component.is_alpha for component in source.format.components)):
        return pixels
    alpha = source.to_ndarray(format="rgba")[..., 3:].repeat(3, axis=2)
    # As a frame of its own, it is turned just as the pixels were.
    return _over_white(pixels, replace(frame, stored=type(frame.stored).from_ndarray(alpha, "bgr24")).pixels())


def _alpha_and_orientation(file: BinaryIO, levels: Levels) -> tuple[Pixels | None, int]:
    header = read_header(file, levels)
    with decoding(header.format):
        return _file_alpha(file, header, levels), header.orientation


def _file_alpha(file: BinaryIO, header: Header, levels: Levels) -> Pixels | None:
    if header.format == "PNG":  # its header's image has no pixels
        return _png_alpha(file)
    alpha = _pillow_alpha(header.image) if isinstance(header.image, Image) else header.image.alpha(levels)
    if header.format != "TIFF" or alpha is not None:
        return alpha
    from detpost.media.rasters import transparency_mask  # tifffile is slow to import

    return transparency_mask(file)


def _png_alpha(file: BinaryIO) -> Pixels | None:
    """A PNG without an alpha channel or a palette can mark only one colour as transparent, which hides no detail."""
    file.seek(_PNG_COLOR_TYPE_AT)
    color_type = file.read(1)[0]
    if color_type in _PNG_WITH_ALPHA:
        return _pillow_alpha(PngImageFile(io.BytesIO(png_pixel_chunks(file))))
    if color_type == _PNG_WITH_PALETTE:
        file.seek(0)
        return _pillow_alpha(PngImageFile(file))
    return None


def _pillow_alpha(image: Image) -> Pixels | None:
    if not image.has_transparency_data:
        return None
    load_pixels(image)
    return np.asarray(image.convert("RGBA").getchannel("A"))


def _over_white(pixels: Pixels, alpha: Pixels) -> Pixels:
    darkness = (_WHITE - pixels).astype(np.uint16) * alpha // _WHITE
    return np.asarray(_WHITE - darkness, np.uint8)
