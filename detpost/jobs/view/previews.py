"""The gallery's previews: a thumbnail of each image, and a large copy where a browser cannot show the source."""

from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from typing import BinaryIO, NamedTuple

import cv2
from PIL.Image import Image

from detpost.arrays import Pixels
from detpost.core.iterators import in_order
from detpost.core.record import Record
from detpost.core.text import escape
from detpost.data.coverage import Coverage, Gap
from detpost.data.recorded_images import check_size, clip_of, frame_numbered
from detpost.errors import ImageError, Notice
from detpost.jobs.view.folder import GalleryFolder, name_for
from detpost.media.headers import Header, read_header
from detpost.media.images import file_errors, read_reduced
from detpost.media.transparency import visible_frame, visible_pixels
from detpost.media.video import Video
from detpost.pages.build import shrunk
from detpost.runs.ledger import stamp_of
from detpost.runs.sources import source_path
from detpost.settings import Levels, usable_cores


class _Jpeg(NamedTuple):
    longer_side: int
    quality: int


_THUMBNAIL = _Jpeg(384, 72)
_LARGE = _Jpeg(2048, 82)
_LARGE_FRAME = _Jpeg(1280, 78)  # smaller, since a video has many frames
_MOST_IN_BROWSER = 120_000_000  # pixels
_PLAIN_PNG = b"\x08\x00", b"\x08\x02"  # depth and colour type: 8-bit grey, and 8-bit RGB


class Preview(NamedTuple):
    size_wh: tuple[int, int]
    name: str | None = None  # of the files NAME.jpg and NAME-large.jpg; None if there is nothing to show
    large: str | None = None  # the large view shows the "source", the "copy", or else the thumbnail
    problem: str | None = None  # why the source cannot be shown
    gap: Notice | None = None  # why the record may not describe all of the source


class _Source(NamedTuple):
    path: Path
    gap: Notice | None

    def check_unchanged(self) -> None:
        if self.gap is not None and self.gap.code in (Gap.SOURCE_CHANGED, Gap.SOURCE_MISSING):
            raise ImageError(self.gap.message)


@dataclass(frozen=True)
class Previews:
    folder: GalleryFolder
    root: Path
    coverage: Coverage
    checksums: Mapping[str, str]  # of the sources as they were run, by key
    levels: Levels
    max_pixels: int
    portable: bool

    def of(self, records: Iterable[Record]) -> Generator[tuple[Record, Preview], None, None]:
        for clip, group in groupby(records, clip_of):
            if clip is None:
                yield from in_order(self._of_image, group, usable_cores())
            else:
                yield from self._of_clip(clip, group)

    def _source(self, key: str) -> _Source:
        path = source_path(self.root, key)
        return _Source(path, self.coverage.source_gap(key, path))

    def _name(self, record: Record, content_id: str | None) -> str:
        size = record.width, record.height
        return name_for(content_id, record.key, size, self.levels, _THUMBNAIL, _LARGE, self.portable)

    def _of_image(self, record: Record) -> tuple[Record, Preview]:
        if record.error is not None:
            return record, Preview((0, 0))
        try:
            source = self._source(record.image)
            with file_errors(source.path), source.path.open("rb") as file:
                header = read_header(file, self.levels)
                check_size(header.upright_size, record)
                large = _LARGE if self._needs_copy(record.image) or not _browser_shows(header, file) else None
            source.check_unchanged()
            read = partial(self._read, source.path, large or _THUMBNAIL)
            return record, self._saved(source, record, header.upright_size, large, read)
        except ImageError as error:
            return record, self._from_earlier_build(record, error)

    def _needs_copy(self, key: str) -> bool:
        # Browsers refuse some addresses with control characters or backslashes.
        return self.portable or self.levels != Levels() or escape(key) != key or "\\" in key

    def _read(self, path: Path, jpeg: _Jpeg) -> Pixels:
        pixels = read_reduced(path, jpeg.longer_side, self.max_pixels, self.levels)
        return visible_pixels(pixels, path, self.levels) if self.portable else pixels

    def _of_clip(self, key: str, records: Iterable[Record]) -> Generator[tuple[Record, Preview], None, None]:
        with ExitStack() as stack:
            source = cache(lambda: self._source(key))
            # Opened at the first frame that an earlier build does not have.
            video = cache(lambda: stack.enter_context(Video(source().path, self.max_pixels)))
            frames = cache(lambda: video().frames())

            def read(record: Record) -> Pixels:
                frame = frame_numbered(record, frames(), video())
                pixels = frame.pixels(self.levels)
                check_size(pixels.shape[1::-1], record)
                return visible_frame(pixels, frame) if self.portable else pixels

            for record in records:
                try:
                    source().check_unchanged()
                    size_wh = record.width, record.height
                    preview = self._saved(source(), record, size_wh, _LARGE_FRAME, partial(read, record))
                except ImageError as error:
                    preview = self._from_earlier_build(record, error)
                yield record, preview

    def _saved(
        self, source: _Source, record: Record, size_wh: tuple[int, int], large: _Jpeg | None, read: Callable[[], Pixels]
    ) -> Preview:
        """Write the previews that no earlier build has made."""
        name = self._name(record, self.checksums.get(record.image) or stamp_of(source.path))
        wanted = {f"{name}-large.jpg": large} if large else {}
        wanted[f"{name}.jpg"] = _THUMBNAIL
        missing = [file for file in wanted if not self.folder.keep(file)]
        if missing:
            pixels = read()
            # The thumbnail comes from the large copy even if that is kept, so its bytes are always the same.
            for file, jpeg in wanted.items():
                pixels = shrunk(pixels, jpeg.longer_side)
                if file in missing:
                    _, encoded = cv2.imencode(".jpg", pixels, (cv2.IMWRITE_JPEG_QUALITY, jpeg.quality))
                    self.folder.write(file, encoded.tobytes())
        return Preview(size_wh, name, "copy" if large else "source", gap=source.gap)

    def _from_earlier_build(self, record: Record, error: ImageError) -> Preview:
        """Show what was made of the image that was run. Not in a portable gallery: the user may have withdrawn it."""
        preview = Preview((record.width, record.height), problem=str(error))
        if self.portable or record.image not in self.checksums:
            return preview
        name = self._name(record, self.checksums[record.image])
        if not self.folder.keep(f"{name}.jpg"):
            return preview
        return preview._replace(name=name, large="copy" if self.folder.keep(f"{name}-large.jpg") else None)


def _browser_shows(header: Header, file: BinaryIO) -> bool:
    """Tell whether browsers show the pixels that the model saw. They all heed the orientation of JPEG alone."""
    image = header.image
    width, height = header.size_wh
    if not isinstance(image, Image) or image.mode not in ("RGB", "L") or width * height > _MOST_IN_BROWSER:
        return False
    if header.format == "PNG":
        file.seek(24)
        return header.orientation == 1 and file.read(2) in _PLAIN_PNG
    is_still = header.orientation == 1 and not getattr(image, "is_animated", False)
    return header.format == "JPEG" or (header.format in ("WebP", "BMP") and is_still)
