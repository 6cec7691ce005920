"""Images as a caller of the Python functions gives them."""

import os
from inspect import iscoroutinefunction
from typing import IO, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from detpost.arrays import Pixels
from detpost.errors import ImageError, UsageError
from detpost.media.decoders import from_pillow
from detpost.media.images import read_image, read_photo
from detpost.media.levels import with_levels
from detpost.settings import MAX_PIXELS, Levels, PathLike

ImageLike: TypeAlias = PathLike | bytes | bytearray | memoryview | IO[bytes] | Image | NDArray[Any]
HeldImage: TypeAlias = PathLike | bytes | Image | NDArray[Any]

_EXPECTED = "expected a path, an image file's bytes, a binary file, a PIL image, or a uint8 array in BGR or grey"
_LONGEST_PATH = 4096


def is_one_image(value: object) -> bool:
    """Tell an image from a collection of them. Several kinds of image are iterable too."""
    if isinstance(value, np.ndarray):
        return value.ndim != 4
    # A camera has a method `read` too, but only a file has `seek`.
    return isinstance(value, str | os.PathLike | bytes | bytearray | memoryview | Image) or hasattr(value, "seek")


def held(image: ImageLike) -> HeldImage:
    """Return the image in a form that stays as it is. A generator may refill its buffer while this image waits."""
    if isinstance(image, str | os.PathLike | bytes):
        return image
    if isinstance(image, bytearray | memoryview):
        return bytes(image)
    if isinstance(image, np.ndarray):
        return image.copy()
    if isinstance(image, Image):
        return image
    if not hasattr(image, "seek"):
        raise UsageError(f"{_EXPECTED}; found {type(image).__name__}")
    if iscoroutinefunction(image.read):
        raise UsageError(f"this {type(image).__name__} is asynchronous; pass its bytes, from `await file.read()`")
    if getattr(image, "closed", False) or hasattr(image, "encoding"):
        raise UsageError('the file is closed, or open for text; open it with mode "rb"')
    if image.seekable():  # as Pillow does, so that a file that was just written can be read
        image.seek(0)
    return image.read()


def to_pixels(image: HeldImage, levels: Levels = Levels(), max_pixels: int = MAX_PIXELS) -> Pixels:
    """Return an upright BGR array, which may be the one given."""
    if isinstance(image, str | os.PathLike):
        try:
            return read_image(image, max_pixels, levels)
        except ImageError as error:
            name = os.fspath(image)
            if len(name) > _LONGEST_PATH:
                raise ImageError(f"{name[:40]}... is too long for a path; decode base64 to bytes first") from None
            raise ImageError(f"{name}: {error}") from error
    if isinstance(image, bytes):
        return read_photo("", max_pixels, levels, with_exif=False, content=image).pixels
    if isinstance(image, Image):
        if not 0 < image.width * image.height <= max_pixels:
            raise ImageError(
                f"the image has {image.width} x {image.height} pixels, and the limit is 1 to {max_pixels:,}"
            )
        return from_pillow(image, levels)
    is_grey = image.ndim == 2 or image.shape[2:] == (1,)
    if image.dtype not in (np.uint8, np.uint16) or not (is_grey or image.shape[2:] == (3,)) or not image.size:
        raise UsageError(f"{_EXPECTED}, (H, W, 3) or (H, W); found {image.dtype} {image.shape}")
    return with_levels(image.reshape(image.shape[:2]) if is_grey else image, levels)
