"""Read images as upright 8-bit BGR arrays, and encode them again."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TypeAlias

import cv2
import numpy as np
from PIL.Image import Image

from detpost.core.detections import Pixels
from detpost.errors import ImageError, UsageError
from detpost.media.decoders import decode, from_pillow
from detpost.media.headers import read_header
from detpost.settings import MAX_PIXELS, PathLike

ImageLike: TypeAlias = PathLike | Pixels | Image


@dataclass(frozen=True)
class _Encoding:
    format: str
    suffix: str
    max_side: int
    options: tuple[int, ...] = ()


_JPEG = _Encoding("JPEG", ".jpg", 65_500, (cv2.IMWRITE_JPEG_QUALITY, 92))
_TIFF = _Encoding("TIFF", ".tif", 2**31 - 1)
_ENCODINGS = {
    **dict.fromkeys((".jpg", ".jpeg", ".jpe", ".jfif"), _JPEG),
    **dict.fromkeys((".tif", ".tiff"), _TIFF),
    ".png": _Encoding("PNG", ".png", 1_000_000),  # with no options OpenCV uses its quickest settings
    ".webp": _Encoding("WebP", ".webp", 16_383, (cv2.IMWRITE_WEBP_QUALITY, 90)),
    ".bmp": _Encoding("BMP", ".bmp", 2**31 - 1),
}


def read_image(path: str | os.PathLike[str], max_pixels: int = MAX_PIXELS) -> Pixels:
    """Return the first frame as (height, width, 3) BGR, upright. The content decides the format, not the name."""
    with file_errors(Path(path)), Path(path).open("rb") as file:
        header = read_header(file)
        width, height = header.upright_size
        if width * height > max_pixels:
            raise ImageError(
                f"the picture has {width * height:,} pixels ({width} x {height}) and the limit is {max_pixels:,}; "
                "raise it with --max-pixels"
            )
        return decode(file, header)


def to_pixels(image: ImageLike) -> Pixels:
    """Return a new, upright BGR array."""
    if isinstance(image, str | os.PathLike):
        try:
            return read_image(image)
        except ImageError as error:
            raise ImageError(f"{os.fspath(image)}: {error}") from error
    if isinstance(image, Image) and image.width and image.height:
        return from_pillow(image)
    if not isinstance(image, np.ndarray) or image.dtype != np.uint8 or image.shape[2:] != (3,) or not image.size:
        found = f"{image.dtype} {image.shape}" if isinstance(image, np.ndarray) else type(image).__name__
        raise UsageError(f"expected a path, a PIL image or an (H, W, 3) uint8 BGR array, found {found}")
    return image.copy()  # a generator may refill its array while this image waits for its batch


def image_size(path: str | os.PathLike[str]) -> tuple[int, int]:
    """Return the upright (width, height), without decoding."""
    with file_errors(Path(path)), Path(path).open("rb") as file:
        return read_header(file).upright_size


def image_name(key: str) -> str:
    """Return the name for the annotated image: the key, with ".jpg" added if its format is not written."""
    return key if _suffix(key) in _ENCODINGS else key + ".jpg"


def encode_image(pixels: Pixels, name: str | os.PathLike[str]) -> bytes:
    """Encode BGR pixels, with no metadata, in the format of the name's suffix."""
    encoding = _ENCODINGS.get(_suffix(name))
    if encoding is None:
        raise ImageError(f"pictures cannot be written as {_suffix(name)!r}; use one of {', '.join(_ENCODINGS)}")
    height, width = pixels.shape[:2]
    refusal = f"{encoding.format} cannot hold a picture of {width} x {height} pixels"
    if max(width, height) > encoding.max_side:
        raise ImageError(f"{refusal}; its longest side is {encoding.max_side}")
    try:
        done, data = cv2.imencode(encoding.suffix, pixels, encoding.options)
    except cv2.error as error:
        raise ImageError(refusal) from error
    if not done:
        raise ImageError(refusal)
    return data.tobytes()


def _suffix(name: str | os.PathLike[str]) -> str:
    return PurePosixPath(name).suffix.lower()


@contextmanager
def file_errors(path: Path) -> Iterator[None]:
    """Turn a failure to read an image's or video's file into an ImageError."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe could wait for ever
            raise ImageError("not a regular file")
        yield
    except FileNotFoundError as error:
        raise ImageError("the file does not exist") from error
    except OSError as error:
        raise ImageError(f"the file cannot be read ({error.strerror})") from error
