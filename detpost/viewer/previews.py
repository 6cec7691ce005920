"""Make the small copies of images that a page shows, as files in its folder or as data inside it.

A page draws on these copies and not on the sources, since a browser cannot tell whether a source has been replaced.
"""

import base64
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeAlias

import cv2
import numpy as np
from PIL.Image import Image

from detpost.arrays import Pixels
from detpost.core.files import real_path
from detpost.core.iterators import in_order
from detpost.core.record import Record
from detpost.core.text import escape
from detpost.data.recorded_images import check_size, frame_numbered
from detpost.errors import ImageError
from detpost.media.headers import Header, read_header
from detpost.media.images import file_errors, read_reduced
from detpost.media.transparency import visible_frame, visible_pixels
from detpost.media.video import Frame, Video
from detpost.runs.ledger import stamp_of
from detpost.settings import Levels, usable_cores
from detpost.viewer.folder import GalleryFolder, name_for
from detpost.viewer.model import ImageResults
from detpost.viewer.sources import SourceFile, SourceFinder

_ReadPixels: TypeAlias = Callable[[int], Pixels]  # given the longer side that is needed


class _Quality(NamedTuple):
    longer_side: int
    quality: int


_THUMBNAIL = _Quality(384, 72)
_COPY = _Quality(1280, 78)
_FINE_COPY = _Quality(2048, 82)  # where the page cannot open the source for a closer look
_EMBEDDED = [_Quality(*step) for step in ((1024, 70), (640, 55), (512, 45), (400, 40), (256, 40), (96, 30))]
_BYTES_A_SIDE = 40  # a photo's WebP seldom has fewer bytes than its longer side times this
_MOST_IN_BROWSER = 120_000_000  # pixels
_PLAIN_PNG = b"\x08\x00", b"\x08\x02"  # depth and colour type: 8-bit grey, and 8-bit RGB


class Preview(NamedTuple):
    size_wh: tuple[int, int] | None
    name: str | None = None  # in its store; None if there is nothing to show
    has_copy: bool = False  # larger than the thumbnail
    source: SourceFile | None = None
    browser_shows_source: bool = False
    problem: str | None = None  # why the source cannot be shown


class FolderStore:
    """Keeps NAME.jpg and, for a larger image, NAME-large.jpg."""

    def __init__(self, folder: GalleryFolder) -> None:
        self._folder = folder

    def save(self, name: str, size_wh: Sequence[int], copy: _Quality, read: _ReadPixels) -> tuple[str, bool]:
        """Write the files that no earlier build has made. Return the name, and whether there is a large copy."""
        wanted = {}
        if max(size_wh) > _THUMBNAIL.longer_side:
            wanted[f"{name}-large.jpg"] = copy
        wanted[f"{name}.jpg"] = _THUMBNAIL
        missing = [file for file in wanted if not self._folder.keep(file)]
        if missing:
            pixels = read(copy.longer_side)
            # The thumbnail comes from the large copy even if that is kept, so its bytes are always the same.
            for file, encoding in wanted.items():
                pixels = _shrunk(pixels, encoding.longer_side)
                if file in missing:
                    _, encoded = cv2.imencode(".jpg", pixels, (cv2.IMWRITE_JPEG_QUALITY, encoding.quality))
                    self._folder.write(file, encoded.tobytes())
        return name, len(wanted) > 1

    def earlier(self, name: str) -> tuple[str | None, bool]:
        """As `save`, with only what an earlier build has left."""
        if not self._folder.keep(f"{name}.jpg"):
            return None, False
        return name, self._folder.keep(f"{name}-large.jpg")


class EmbeddedStore:
    """Keeps each image as a data: URL of at most `most_bytes`."""

    def __init__(self, most_bytes: int) -> None:
        self.urls: dict[str, str] = {}
        self._content_names: dict[str, str] = {}
        self._most_bytes = most_bytes
        self._encodings = [step for step in _EMBEDDED if step.longer_side * _BYTES_A_SIDE <= most_bytes]

    def save(self, name: str, size_wh: Sequence[int], copy: _Quality, read: _ReadPixels) -> tuple[str, bool]:
        if name in self._content_names:
            return self._content_names[name], False
        pixels = read(self._encodings[0].longer_side)
        for encoding in self._encodings:
            small = _shrunk(pixels, encoding.longer_side)
            _, webp = cv2.imencode(".webp", small, (cv2.IMWRITE_WEBP_QUALITY, encoding.quality))
            encoded = base64.b64encode(webp.tobytes()).decode()
            if len(encoded) <= self._most_bytes:
                break
        content_name = self._content_names[name] = name_for(encoded)[:12]
        self.urls[content_name] = f"data:image/webp;base64,{encoded}"
        return content_name, False


class _FrameReader:
    """Reads on in one video for as long as its frames are asked for in order."""

    def __init__(self, max_pixels: int) -> None:
        self._max_pixels = max_pixels
        self._stack = ExitStack()
        self._path: Path | None = None
        self._last_number = 0
        self._frames: Iterator[Frame] = iter(())

    def frame(self, path: Path, record: Record) -> Frame:
        number = record.frame or 0
        if path != self._path or number <= self._last_number:
            self.close()
            self._video = self._stack.enter_context(Video(path, self._max_pixels))
            self._path, self._frames = path, self._video.frames()
        self._last_number = number
        return frame_numbered(record, self._frames, self._video)

    def close(self) -> None:
        self._path = None
        self._stack.close()


@dataclass(frozen=True)
class Previews:
    store: FolderStore | EmbeddedStore
    finder: SourceFinder
    max_pixels: int
    is_shared: bool  # the page is meant to be passed on
    is_wanted: Callable[[ImageResults], bool] = lambda _: True

    def of(self, entries: Iterable[ImageResults]) -> Generator[tuple[ImageResults, Preview], None, None]:
        with closing(_FrameReader(self.max_pixels)) as frames:
            work = partial(self._with_preview, frames)
            for is_frame, group in groupby(entries, _is_frame):
                yield from in_order(work, group, 1 if is_frame else usable_cores())

    def _with_preview(self, frames: _FrameReader, entry: ImageResults) -> tuple[ImageResults, Preview]:
        stated_size = next(((record.width, record.height) for record in entry.records if record.width), None)
        if entry.error is not None or not self.is_wanted(entry):
            return entry, Preview(stated_size)
        problems = []
        for folder, record in self.finder.places(entry.records):
            try:
                source = self.finder.source_at(folder, record, entry.records)
                self._check_inside(source)
                if record.frame is None:
                    return entry, self._of_image(entry, source)
                return entry, self._of_frame(entry, source, frames, stated_size)
            except ImageError as error:
                problems.append(str(error))
        problem = problems[0] if problems else "the images' folder is not known; --images names it"
        return entry, self._from_earlier_build(entry, stated_size)._replace(problem=problem)

    def _check_inside(self, source: SourceFile) -> None:
        """A single file is written unattended and passed on, so it follows no link to a file that no run has read."""
        if not isinstance(self.store, EmbeddedStore) or source.is_verified:
            return
        if not real_path(source.path).is_relative_to(real_path(source.folder)):
            raise ImageError("the file lies outside the images' folder")

    def _name(self, entry: ImageResults, content_id: str | None) -> str:
        sizes = [(record.width, record.height) for record in entry.records]
        encodings = _THUMBNAIL, _COPY, _FINE_COPY
        return name_for(content_id, entry.named.key, sizes, self.finder.levels, encodings, self.is_shared)

    def _saved(
        self, entry: ImageResults, source: SourceFile, size_wh: tuple[int, int], copy: _Quality, read: _ReadPixels
    ) -> Preview:
        content_id = self.finder.checksum(entry.records) or stamp_of(source.path)
        name, has_copy = self.store.save(self._name(entry, content_id), size_wh, copy, read)
        return Preview(size_wh, name, has_copy, source)

    def _of_image(self, entry: ImageResults, source: SourceFile) -> Preview:
        levels = self.finder.levels
        with file_errors(source.path), source.path.open("rb") as file:
            header = read_header(file, levels)
            _check_size(header.upright_size, entry.records)
            browser_shows = not self.is_shared and levels == Levels() and _browser_shows(source.key, header, file)

        def read(longer_side: int) -> Pixels:
            pixels = read_reduced(source.path, longer_side, self.max_pixels, levels)
            return visible_pixels(pixels, source.path, levels) if self.is_shared else pixels

        preview = self._saved(entry, source, header.upright_size, _COPY if browser_shows else _FINE_COPY, read)
        return preview._replace(browser_shows_source=browser_shows)

    def _of_frame(
        self, entry: ImageResults, source: SourceFile, frames: _FrameReader, stated_size: tuple[int, int] | None
    ) -> Preview:
        def read(longer_side: int) -> Pixels:
            frame = frames.frame(source.path, source.record)
            pixels = frame.pixels(self.finder.levels)
            _check_size(pixels.shape[1::-1], entry.records)
            return visible_frame(pixels, frame) if self.is_shared else pixels

        if stated_size is not None:
            return self._saved(entry, source, stated_size, _COPY, read)
        pixels = read(_COPY.longer_side)
        return self._saved(entry, source, (pixels.shape[1], pixels.shape[0]), _COPY, lambda _: pixels)

    def _from_earlier_build(self, entry: ImageResults, size_wh: tuple[int, int] | None) -> Preview:
        """Show what was made of the image that was run. Not in a page for sharing: the user may have withdrawn it."""
        checksum = self.finder.checksum(entry.records)
        if self.is_shared or checksum is None or not isinstance(self.store, FolderStore):
            return Preview(size_wh)
        return Preview(size_wh, *self.store.earlier(self._name(entry, checksum)))


def _is_frame(entry: ImageResults) -> bool:
    return any(record.frame is not None for record in entry.records)


def _check_size(size_wh: Sequence[int], records: Sequence[Record]) -> None:
    """Raise ImageError unless the image has the size that one of the records states, if any does."""
    if all((record.width, record.height) != tuple(size_wh) for record in records):
        for record in records:
            check_size(size_wh, record)


def _shrunk(pixels: Pixels, longer_side: int) -> Pixels:
    height, width = pixels.shape[:2]
    scale = longer_side / max(width, height)
    if scale >= 1:
        return pixels
    size = max(1, round(width * scale)), max(1, round(height * scale))
    return np.asarray(cv2.resize(pixels, size, interpolation=cv2.INTER_AREA))


def _browser_shows(key: str, header: Header, file: BinaryIO) -> bool:
    """Tell whether browsers show the pixels that the model saw. They all heed the orientation of JPEG alone."""
    if escape(key) != key or "\\" in key:  # browsers refuse some such addresses
        return False
    image = header.image
    width, height = header.size_wh
    if not isinstance(image, Image) or image.mode not in ("RGB", "L") or width * height > _MOST_IN_BROWSER:
        return False
    if header.format == "PNG":
        file.seek(24)
        return header.orientation == 1 and file.read(2) in _PLAIN_PNG
    is_still = header.orientation == 1 and not getattr(image, "is_animated", False)
    return header.format == "JPEG" or (header.format in ("WebP", "BMP") and is_still)
