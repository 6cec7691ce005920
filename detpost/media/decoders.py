"""Decode an image whose header has been read, to upright 8-bit BGR."""

import io
import threading
from typing import Any, BinaryIO, cast

import cv2
import numpy as np
import simplejpeg  # type: ignore[import-untyped]
from numpy.typing import NDArray
from PIL import Image

from detpost.core.detections import Pixels
from detpost.errors import ImageError
from detpost.media.headers import Header, decoding, ends_early, load_pixels, orientation_of, png_pixel_chunks

# Sensors of up to 14 bits store their values in 16. The top byte of those is a nearly black image.
_LOW_RANGE = 1 << 14
_FLIPS = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}  # EXIF orientation to cv2.flip's code; 5 to 8 transpose first
_BITS_PER_SAMPLE = 258
_TIFF_EXTENT_TAGS = ((273, 279), (324, 325))  # offsets and byte counts of strips, and of tiles
_OPENCV_LOG: Any = getattr(cv2.utils, "logging", cv2)  # where setLogLevel lives depends on the version
_OPENCV_LOG_LOCK = threading.Lock()
_SILENT = 0


def decode(file: BinaryIO, header: Header) -> Pixels:
    with decoding(header.format):
        return _upright_bgr(_DECODERS.get(header.format, _with_pillow)(file, header.image), header.orientation)


def from_pillow(image: Image.Image) -> Pixels:
    """Convert a caller's image as its file would be read: turned by its EXIF orientation, and without alpha."""
    with decoding(name := image.format or "PIL"):
        load_pixels(image)
        own = image.copy()
        return _upright_bgr(_with_pillow(io.BytesIO(), own), orientation_of(name, own))


def _upright_bgr(samples: NDArray[Any], orientation: int) -> Pixels:
    pixels: NDArray[Any] = _to_8_bits(samples)
    if pixels.ndim == 2:
        pixels = cv2.cvtColor(pixels, cv2.COLOR_GRAY2BGR)
    if orientation >= 5:
        pixels = cv2.transpose(pixels)
    if orientation in _FLIPS:
        pixels = cv2.flip(pixels, _FLIPS[orientation])
    return pixels


def _jpeg(file: BinaryIO, image: Image.Image) -> NDArray[Any]:
    """Use the one libjpeg binding that raises on damage, where OpenCV and Pillow fill the rest with grey."""
    file.seek(0)
    try:
        pixels: Pixels = simplejpeg.decode_jpeg(file.read(), "BGR", fastdct=False, fastupsample=False, strict=True)
    except ValueError as error:
        reason = str(error).lower()
        if "premature end" in reason or ("corrupt" in reason and "extraneous bytes" not in reason):
            raise
        return _with_pillow(file, image)  # a camera's harmless quirk, or rare chroma sampling
    return pixels


def _png(file: BinaryIO, image: Image.Image) -> NDArray[Any]:
    return _with_opencv(png_pixel_chunks(file), "PNG")


def _tiff(file: BinaryIO, image: Image.Image) -> NDArray[Any]:
    tags = cast(Any, image).tag_v2
    end = file.seek(0, io.SEEK_END)
    for offsets, counts in _TIFF_EXTENT_TAGS:  # checked here because libtiff prints its complaints
        if any(sum(extent) > end for extent in zip(tags.get(offsets, ()), tags.get(counts, ()), strict=False)):
            raise ends_early("TIFF")
    if image.mode not in ("RGB", "RGBA") or 16 not in tags.get(_BITS_PER_SAMPLE, ()):
        return _with_pillow(file, image)
    file.seek(0)
    with _OPENCV_LOG_LOCK:  # Pillow keeps only the top byte of colour; OpenCV logs every tag it does not know
        level = _OPENCV_LOG.setLogLevel(_SILENT)
        try:
            return _with_opencv(file.read(), "TIFF")
        finally:
            _OPENCV_LOG.setLogLevel(level)


def _with_opencv(data: bytes, format_name: str) -> NDArray[Any]:
    samples = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)
    if samples is None:
        raise ImageError(f"the {format_name} data is damaged")
    return samples


def _with_pillow(file: BinaryIO, image: Image.Image) -> NDArray[Any]:
    load_pixels(image)
    if image.mode.startswith(("I", "F")):
        return np.asarray(image)
    image.info.pop("transparency", None)  # dropped anyway, and convert() warns about it
    return cv2.cvtColor(np.asarray(image if image.mode == "RGB" else image.convert("RGB")), cv2.COLOR_RGB2BGR)


def _to_8_bits(samples: NDArray[Any]) -> Pixels:
    """Scale samples that use their type's usual range; stretch the others from darkest to brightest."""
    if samples.dtype == np.uint8:
        return samples
    is_float = samples.dtype.kind == "f"
    known = samples[np.isfinite(samples)] if is_float else samples
    low, high = (float(known.min()), float(known.max())) if known.size else (0.0, 0.0)
    if not is_float and low >= 0 and high < 1 << 16 and (high >= _LOW_RANGE or low == high):
        return np.asarray(samples >> 8, np.uint8)
    if (is_float and low >= 0 and high <= 1) or low == high:
        low, high = 0.0, 1.0
    scaled = np.nan_to_num(samples.astype(np.float32), copy=False, nan=low).clip(low, high)
    scaled -= low
    scaled *= 255 / (high - low)
    pixels: Pixels = np.rint(scaled, out=scaled).astype(np.uint8)
    return pixels


_DECODERS = {"JPEG": _jpeg, "PNG": _png, "TIFF": _tiff}
