"""A lazy stream of images and their detections."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from detpost.arrays import Pixels
from detpost.core.detections import Detections
from detpost.core.files import FileState
from detpost.core.iterators import in_batches, in_order
from detpost.core.suffixes import is_video
from detpost.errors import DetpostError, ImageError, UsageError
from detpost.media.given import HeldImage, ImageLike, held, is_one_image
from detpost.settings import Levels, PathLike


class Taken(NamedTuple):
    """An image on its way to the model."""

    image: HeldImage  # what the caller gets back
    pixels: Pixels | None = None  # if they had to be taken at once
    folder: str | None = None  # the working folder that a relative path was given in

    def located(self) -> HeldImage:
        """Return the image, with a relative path made absolute if the caller has changed folder since."""
        return _located(self.image, self.folder) if isinstance(self.image, str | os.PathLike) else self.image


def _located(path: PathLike, folder: str | None) -> PathLike:
    return path if folder is None or Path(folder) == Path.cwd() else Path(folder, path)


Decode = Callable[[HeldImage], Pixels]
Find = Callable[[Sequence[Pixels], Sequence[FileState | None]], Sequence[Detections | ImageError]]


def take_images(images: Iterable[ImageLike], decode: Decode, folder: str | None = None) -> Generator[Taken, None, None]:
    """Take each image, before its source goes on. Files are left for the threads to decode."""
    for image in map(held, images):
        is_file = isinstance(image, str | os.PathLike | bytes)
        yield Taken(image, None if is_file else decode(image), folder)


def take_frames(
    source: ImageLike | Iterable[ImageLike], decode: Decode, levels: Levels, max_pixels: int
) -> Generator[Taken, None, None]:
    """As `take_images`, with folders and patterns listed, and videos read frame by frame.

    The listing is made at once, since the caller may change its list or its working folder before it iterates.
    """
    from detpost.runs.sources import collect

    if isinstance(source, str | os.PathLike):
        found = collect([os.fspath(source)], videos=True)
        source = (found.root / key for key in found.keys)
    elif is_one_image(source) or not isinstance(source, Iterable):
        raise UsageError(f"stream() takes a video, a folder or an iterable of images, not {type(source).__name__}")
    if isinstance(source, list | tuple):
        return _frames_of(tuple(source), decode, levels, max_pixels, str(Path.cwd()))
    return _frames_of(source, decode, levels, max_pixels, None)  # type: ignore[arg-type]


def _frames_of(
    images: Iterable[ImageLike], decode: Decode, levels: Levels, max_pixels: int, folder: str | None
) -> Generator[Taken, None, None]:
    for image in images:
        if isinstance(image, str | os.PathLike) and is_video(os.fspath(image)):
            yield from _video_frames(Path(_located(image, folder)), levels, max_pixels)
        else:
            yield from take_images([image], decode, folder)


def _video_frames(path: Path, levels: Levels, max_pixels: int) -> Iterator[Taken]:
    from detpost.media.video import Video

    try:
        with Video(path, max_pixels) as video:
            for frame in video.frames():
                pixels = frame.pixels(levels)
                yield Taken(pixels, pixels)
    except ImageError as error:
        raise ImageError(f"{path}: {error}") from error
    if video.damage is not None:
        raise ImageError(f"{path}: {video.damage}")


def _file_state(image: HeldImage) -> FileState | None:
    """Return the state of the file that a path names, or that PIL opened."""
    path = image if isinstance(image, str | os.PathLike) else getattr(image, "filename", None)
    return FileState.of(path) if path else None


def with_detections(
    images: Generator[Taken, None, None], decode: Decode, find: Find, batch: int, threads: int
) -> Generator[tuple[HeldImage, Detections], None, None]:
    """Yield each image with its detections, in order. An error is raised in its turn, after the results before it."""
    failures: list[Exception] = []

    def until_failure() -> Iterator[Taken]:
        try:
            yield from images
        except Exception as error:
            failures.append(error)

    def work(taken: list[Taken]) -> list[tuple[HeldImage, Detections | DetpostError]]:
        decoded, errors = [], []
        located = [entry.located() for entry in taken]
        # Taken first: a file that changes while it is read must look changed later.
        files = list(map(_file_state, located))
        try:
            for image, entry in zip(located, taken, strict=True):
                decoded.append(decode(image) if entry.pixels is None else entry.pixels)
        except DetpostError as error:
            errors.append(error)
        return list(zip((entry.image for entry in taken), [*find(decoded, files), *errors], strict=False))

    with closing(images), closing(in_order(work, in_batches(until_failure(), batch), threads)) as batches:
        for results in batches:
            for image, found in results:
                if isinstance(found, DetpostError):
                    raise found
                yield image, found
    if failures:
        raise failures.pop()
