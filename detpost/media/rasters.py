"""TIFFs as instruments write them: several bands, deep or signed samples, any layout. Pillow reads the rest."""

import json
from contextlib import suppress
from itertools import chain, islice
from math import prod
from typing import Any, BinaryIO

import numpy as np
import tifffile
from numpy.typing import NDArray
from tifffile import PHOTOMETRIC

from detpost.arrays import Pixels
from detpost.errors import ImageError
from detpost.media.capture_time import ExifTimes, times_among
from detpost.media.levels import chosen_bands, to_bgr
from detpost.settings import Levels

_ORIENTATION = 274
_TIMES = (306, 36867)  # DateTime, and DateTimeOriginal where TIFF/EP puts it
_METAMORPH_PLANES = 33629  # has a value for each plane
_GDAL_NO_DATA = 42113
_MAX_BYTES_PER_PIXEL = 16  # that --max-pixels allows for


class Raster:
    """The first page of a TIFF, not yet decoded."""

    def __init__(self, file: BinaryIO) -> None:
        self._page: Any = tifffile.TiffFile(file, name="image.tif").pages.first
        self.size_wh: tuple[int, int] = int(self._page.imagewidth), int(self._page.imagelength)
        orientation = self._page.tags.valueof(_ORIENTATION)
        self.orientation = int(orientation) if orientation in range(1, 9) else 1

    @property
    def is_readable(self) -> bool:
        """Whether the samples are intensities, and not a palette's indices, ink or the like."""
        plain = PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB
        return bool(self._page.photometric in plain and self._page.bitspersample not in range(8))

    @property
    def is_everyday(self) -> bool:
        """Whether this is 8-bit grey or RGB."""
        page = self._page
        return bool(page.dtype == np.uint8 and page.samplesperpixel == (3 if self._is_colour else 1))

    @property
    def _is_colour(self) -> bool:
        return bool(self._page.photometric == PHOTOMETRIC.RGB)

    @property
    def _alpha_bands(self) -> list[int]:
        """The indices of the bands that hold transparency."""
        page = self._page
        if self._is_colour and page.samplesperpixel == 4 and not page.extrasamples:
            return [3]  # OpenCV writes RGBA without the tag. A file with a band of data has it, as "unspecified"
        first_extra = page.samplesperpixel - len(page.extrasamples)
        return [first_extra + index for index, kind in enumerate(page.extrasamples) if kind]

    @property
    def _bands(self) -> int:
        """The number of bands, not counting alpha."""
        return int(self._page.samplesperpixel - len(self._alpha_bands))

    @property
    def has_spare_bands(self) -> bool:
        """Whether there are more bands than the one or three that are taken by default."""
        return self._bands not in (1, 3)

    def is_cut_short(self) -> bool:
        page = self._page
        ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=False))
        return bool(max(ends, default=0) > page.parent.filehandle.size)

    def check_size(self, max_pixels: int) -> None:
        if self._page.nbytes > max_pixels * _MAX_BYTES_PER_PIXEL:
            size = f"the image's {self._page.samplesperpixel:,} bands take {self._page.nbytes:,} bytes"
            raise ImageError(
                f"{size} and the limit is {max_pixels * _MAX_BYTES_PER_PIXEL:,}; raise it with --max-pixels"
            )

    def exif_times(self) -> ExifTimes:
        tags = self._page.tags
        by_name = tags.valueof("ExifTag") or {}
        by_number = {tifffile.TIFF.EXIF_TAGS.get(name, None): value for name, value in by_name.items()}
        return times_among({tag: tags.valueof(tag) for tag in _TIMES} | by_number)

    def decode(self, levels: Levels) -> Pixels:
        page = self._page
        if page.dtype is None or page.dtype.kind not in "uif":
            raise ImageError("the TIFF's samples are complex, or of a kind that cannot be read")
        samples = self._samples()
        no_data = None
        with suppress(TypeError, ValueError):
            no_data = float(page.tags.valueof(_GDAL_NO_DATA))
        if not levels.bands:
            samples = samples[..., : self._bands]
        bands = chosen_bands(samples, levels, self._is_colour)
        pixels = to_bgr(bands, levels, no_data)
        return ~pixels if page.photometric == PHOTOMETRIC.MINISWHITE else pixels

    def alpha(self, levels: Levels) -> Pixels | None:
        """Return the transparency in 8 bits, unless there is none or --image-bands takes its band for data."""
        bands = self._alpha_bands
        if not bands or bands[0] + 1 in (levels.bands or ()):
            return None
        alpha = self._samples()[..., bands[0]]
        opaque = 1 if alpha.dtype.kind == "f" else np.iinfo(alpha.dtype).max
        return np.asarray(np.rint(np.nan_to_num(alpha / opaque).clip(0, 1) * 255), np.uint8)

    def _samples(self) -> NDArray[Any]:
        """Return (height, width, bands)."""
        # (separate bands, height, width, interleaved bands)
        planes: NDArray[Any] = self._page.asarray(squeeze=False, maxworkers=1)[:, 0]
        return np.asarray(planes[0]) if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, 2)


def holds_further_images(file: BinaryIO) -> bool:
    """Tell whether a TIFF has more than its first page shows. Overviews and transparency masks do not count."""
    tiff: Any = tifffile.TiffFile(file, name="image.tif")
    first = tiff.pages.first
    # A camera's raw file starts with a preview.
    if first.is_reduced or _is_stack(first):
        return True
    further = chain(islice(tiff.pages, 1, None), first.pages or ())
    return any(not page.is_reduced and not page.is_mask for page in further)


def transparency_mask(file: BinaryIO) -> Pixels | None:
    """Return in 8 bits the mask that a TIFF may keep in a page of its own, as GDAL does."""
    file.seek(0)
    tiff: Any = tifffile.TiffFile(file, name="image.tif")
    first = tiff.pages.first
    for page in chain(islice(tiff.pages, 1, None), first.pages or ()):
        if page.is_mask and page.shape == (first.imagelength, first.imagewidth):
            return np.where(page.asarray(maxworkers=1), np.uint8(255), np.uint8(0))
    return None


def _is_stack(page: Any) -> bool:
    """Tell whether one page stands for several planes, as microscopes and ImageJ store a large stack."""
    if page.imagedepth > 1:
        return True
    if '"truncated": true' in (page.shaped_description or ""):
        return bool(prod(json.loads(page.shaped_description)["shape"]) > page.size)
    if _METAMORPH_PLANES in page.tags:
        return bool(page.tags[_METAMORPH_PLANES].count > 1)
    return bool((page.parent.imagej_metadata or {}).get("images", 1) > 1)
