"""Read an image's format, size and orientation from its bytes, without decoding it."""

import io
import re
import struct
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from itertools import takewhile
from typing import TYPE_CHECKING, BinaryIO

from msgspec import Struct
from PIL import Image, ImageFile

from detpost.errors import ImageError
from detpost.media import jpeg
from detpost.settings import Levels

if TYPE_CHECKING:
    from detpost.media.rasters import Raster

# Format, how its files start, and the Pillow class that reads it. Image.open would import every plug-in
# and apply Pillow's pixel limit in place of ours.
_FORMATS = (
    ("JPEG", rb"\xff\xd8\xff", "PIL.JpegImagePlugin:JpegImageFile"),
    ("PNG", rb"\x89PNG\r\n\x1a\n", "PIL.PngImagePlugin:PngImageFile"),
    ("WebP", rb"RIFF....WEBP", "PIL.WebPImagePlugin:WebPImageFile"),
    ("TIFF", rb"II[*+]\0|MM\0[*+]", "PIL.TiffImagePlugin:TiffImageFile"),
    ("BMP", rb"BM.{12}.\0\0\0", "PIL.BmpImagePlugin:BmpImageFile"),
    ("GIF", rb"GIF8[79]a", "PIL.GifImagePlugin:GifImageFile"),
    ("AVIF", rb"....ftyp(....)*avi[fs]", "PIL.AvifImagePlugin:AvifImageFile"),
    ("HEIF", rb"....ftyp(he[iv][cxms]|m[is]f1)", "pillow_heif:HeifImageFile"),
    ("JPEG 2000", rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51", "PIL.Jpeg2KImagePlugin:Jpeg2KImageFile"),
    ("PNM", rb"P[1-6]\s", "PIL.PpmImagePlugin:PpmImageFile"),
)
_ORIENTATION_TAG = 0x0112
_PNG_SIGNATURE_SIZE = 8
_PNG_ORIENTATION_TEXTS = (b"exif\0", b"Raw profile type exif\0", b"XML:com.adobe.xmp\0")
# The magic number, the width and the height. Pixels hardly ever spell these by chance.
_PNM_HEADER = re.compile(rb"P[1-6]\s(?:\s|#.{0,999}\n)*+\d+\s+\d+\s")
_PILLOW_LOCK = threading.Lock()


class Header(Struct, frozen=True):
    format: str
    image: "Image.Image | Raster"  # opened, not yet decoded
    size_wh: tuple[int, int]
    orientation: int  # the EXIF turn, 1 to 8, that the decoded pixels still need

    @property
    def upright_size(self) -> tuple[int, int]:
        width, height = self.size_wh
        return (height, width) if self.orientation >= 5 else (width, height)


def read_header(file: BinaryIO, levels: Levels = Levels()) -> Header:
    """Parse the header. The file must stay open for as long as the header's image is used."""
    start = file.read(64)
    if not start:
        raise ImageError("the file is empty")
    for name, signature, reader in _FORMATS:
        if re.match(signature, start, re.DOTALL):
            raster = _raster(file, levels) if name == "TIFF" else None
            if raster:
                return Header(name, raster, raster.size_wh, raster.orientation)
            module, _, attribute = reader.partition(":")
            opener = getattr(import_module(module), attribute)
            file.seek(0)
            with decoding(name):
                image = _open(opener, io.BytesIO(_png_metadata(file)) if name == "PNG" else file)
            return Header(name, image, image.size, orientation_of(name, image))
    raise ImageError(f"not an image in a known format ({', '.join(row[0] for row in _FORMATS)})")


def starts_like_image(file: BinaryIO) -> bool:
    start = file.read(64)
    return any(re.match(signature, start, re.DOTALL) for _, signature, _ in _FORMATS)


def holds_more_than_decoded(file: BinaryIO, header: Header, levels: Levels = Levels()) -> bool:
    """Return whether the file has frames, pages, bands or a video that decoding leaves out. Previews do not count."""
    if header.format == "JPEG":
        return jpeg.holds_more(file)
    if header.format in ("HEIF", "AVIF") and jpeg.holds_video(file):
        return True
    # Bands that the user chose are all that was asked for.
    if not isinstance(header.image, Image.Image) and not levels.bands and header.image.has_spare_bands:
        return True
    with suppress(ImageError), decoding(header.format):  # damage after the first image does not fail that one
        if header.format == "TIFF":
            from detpost.media.rasters import holds_further_images

            file.seek(0)
            return holds_further_images(file)
        if header.format == "PNG":
            return _is_animated_png(file) or _is_png_stream(file)
        if header.format == "PNM":
            file.seek(1)
            return _PNM_HEADER.search(file.read()) is not None
        return bool(getattr(header.image, "is_animated", False))
    return False


def _is_animated_png(file: BinaryIO) -> bool:
    kinds = (kind for kind, _ in _png_chunks(file))
    before_pixels = list(takewhile(lambda kind: kind != b"IDAT", kinds))
    return b"acTL" in before_pixels and b"fdAT" in kinds


def _is_png_stream(file: BinaryIO) -> bool:
    file.seek(_PNG_SIGNATURE_SIZE + sum(size for _, size in _png_chunks(file)))
    return file.read(4) == b"\x89PNG"


def _raster(file: BinaryIO, levels: Levels) -> "Raster | None":
    """Open a TIFF with tifffile. Return None for one that Pillow is to read."""
    from detpost.media.rasters import Raster

    file.seek(0)
    with decoding("TIFF"):
        raster = Raster(file)
        if raster.is_cut_short():  # checked here because libtiff prints its complaints
            raise ends_early("TIFF")
        if raster.is_readable and (levels.bands or not raster.is_everyday):
            return raster
    return None


@contextmanager
def decoding(format_name: str) -> Iterator[None]:
    """Turn whatever a decoder raises on bad data, which may be any exception, into an ImageError."""
    try:
        yield
    except ImageError:
        raise
    except MemoryError as error:
        raise ImageError("there is not enough memory to decode the image") from error
    except Exception as error:
        if re.search("truncated|premature end|end of file|not enough", str(error), re.IGNORECASE):
            raise ends_early(format_name) from error
        raise ImageError(f"the {format_name} data is damaged, or of a kind that cannot be read") from error


def ends_early(format_name: str) -> ImageError:
    return ImageError(f"the {format_name} data ends early")


def load_pixels(image: Image.Image) -> None:
    """Decode with Pillow, whatever its own pixel limit, and even if it is set to fill a damaged image with black."""
    with _PILLOW_LOCK:
        limit, is_lenient = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES
    if is_lenient or (limit is not None and image.width * image.height > limit):
        with _own_pillow_settings():
            image.load()
    else:
        image.load()


def _open(opener: Callable[[BinaryIO], Image.Image], file: BinaryIO) -> Image.Image:
    try:
        return opener(file)
    except Image.DecompressionBombError:  # a few readers apply Pillow's limit this early
        file.seek(0)
        with _own_pillow_settings():
            return opener(file)


@contextmanager
def _own_pillow_settings() -> Iterator[None]:
    """Change Pillow's process-wide settings, and put them back: the caller's own code may rely on them."""
    with _PILLOW_LOCK:
        before = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES
        Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = None, False
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = before


def png_pixel_chunks(file: BinaryIO) -> bytes:
    """Return the PNG with only the chunks that hold pixels, each verified: libpng prints its complaints."""
    file.seek(0)
    parts = [file.read(_PNG_SIGNATURE_SIZE)]
    for kind, size in _png_chunks(file):
        if kind in (b"IHDR", b"PLTE", b"IDAT", b"IEND"):
            chunk = file.read(size)
            if zlib.crc32(memoryview(chunk)[4:-4]) != int.from_bytes(chunk[-4:]):
                raise ImageError("the PNG data is damaged")
            parts.append(chunk)
    return b"".join(parts)


def _png_metadata(file: BinaryIO) -> bytes:
    """Return the PNG without its pixels. The orientation may follow them, and Pillow would decode to get there."""
    parts = [file.read(_PNG_SIGNATURE_SIZE)]
    for kind, size in _png_chunks(file):
        if kind in (b"IHDR", b"eXIf", b"tEXt", b"zTXt", b"iTXt"):
            chunk = file.read(size)
            if kind in (b"IHDR", b"eXIf") or chunk.startswith(_PNG_ORIENTATION_TEXTS, 8):
                parts.append(chunk)
    return b"".join(parts) + b"\0\0\0\0IDAT"


def _png_chunks(file: BinaryIO) -> Iterator[tuple[bytes, int]]:
    """Yield each chunk's kind and whole size, with the file at the chunk's start."""
    end = file.seek(0, io.SEEK_END)
    position = _PNG_SIGNATURE_SIZE
    kind = b""
    while kind != b"IEND":
        file.seek(position)
        length, kind = struct.unpack(">I4s", file.read(8).ljust(8))
        size = length + 12
        if position + size > end:
            raise ends_early("PNG")
        file.seek(position)
        yield kind, size
        position += size


def orientation_of(format_name: str, image: Image.Image) -> int:
    """Return the EXIF orientation, 1 to 8, that the decoded pixels still need."""
    if format_name in ("TIFF", "HEIF"):  # their readers turn the pixels themselves
        return 1
    if format_name == "JPEG":  # viewers heed only EXIF here
        image.info.pop("xmp", None)
    with suppress(Exception):  # like a viewer, show an image with unreadable EXIF as it is stored
        # The base method, because the PNG reader's own would decode the image.
        orientation = Image.Image.getexif(image).get(_ORIENTATION_TAG, 1)
        if orientation in range(1, 9):
            return int(orientation)
    return 1
