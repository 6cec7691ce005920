"""Detections of any format, measured against the pictures where the format has no sizes."""

import os
from collections.abc import Sequence
from pathlib import Path

from detpost.errors import FormatError, ImageError
from detpost.formats.recognise import lacks_sizes, read_results, with_sizes
from detpost.formats.results import Results
from detpost.media.images import IMAGE_SUFFIXES, image_size


def load_results(path: Path, *, images: Path | None = None, names: Sequence[str] | None = None) -> Results:
    """`images` is the pictures' folder or a COCO annotation file."""
    results = read_results(path, images=images, names=names)
    if images is None or not images.is_dir() or not lacks_sizes(results):
        return results
    files = (Path(folder, name) for folder, _, found in os.walk(images) for name in found)
    keys = [file.relative_to(images).as_posix() for file in files if file.suffix.lower() in IMAGE_SUFFIXES]

    def size_of(key: str) -> tuple[int, int]:
        try:
            return image_size(images / key)
        except ImageError as error:
            raise FormatError(f"cannot tell the size of {images / key}: {error}") from error

    return with_sizes(results, images, keys, size_of)
