"""TIFFs as instruments write them: several bands, deep or signed samples, any layout. Pillow reads the rest."""

from contextlib import suppress
from itertools import islice
from typing import Any, BinaryIO

import numpy as np
import tifffile
from tifffile import PHOTOMETRIC

from detpost.arrays import Pixels
from detpost.errors import ImageError
from detpost.media.capture_time import ExifTimes, times_among
from detpost.media.levels import chosen_bands, to_bgr
from detpost.settings import Levels

_ORIENTATION = 274
_TIMES = (306, 36867)  # DateTime, and DateTimeOriginal where TIFF/EP puts it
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
    def _bands(self) -> int:
        """The number of bands, not counting alpha."""
        return int(self._page.samplesperpixel - sum(map(bool, self._page.extrasamples)))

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
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # (separate bands, height, width, interleaved bands)
        samples = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, 2)
        no_data = None
        with suppress(TypeError, ValueError):
            no_data = float(page.tags.valueof(_GDAL_NO_DATA))
        if not levels.bands:
            samples = samples[..., : self._bands]
        bands = chosen_bands(samples, levels, self._is_colour)
        pixels = to_bgr(bands, levels, no_data)
        return ~pixels if page.photometric == PHOTOMETRIC.MINISWHITE else pixels


def count_full_pages(file: BinaryIO, most: int) -> int:
    """Count a TIFF's pages up to `most`, without its overviews and transparency masks."""
    pages: Any = tifffile.TiffFile(file, name="image.tif").pages
    full = (page for page in pages if not page.is_reduced and not page.is_mask)
    return len(list(islice(full, most)))
