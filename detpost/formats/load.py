"""Detections and ground truth of any format, measured against the pictures where the format has no sizes."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from detpost.core.boxes import pixels_from_fractions
from detpost.core.joining import join_images, join_labels
from detpost.errors import FormatError, ImageError, UsageError
from detpost.formats.coco import read_index
from detpost.formats.recognise import lacks_sizes, read_results, read_truth, with_sizes
from detpost.formats.truth import Annotated, Notes, Truth, files_under
from detpost.media.images import IMAGE_SUFFIXES, image_size
from detpost.runs.results import Results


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


def load_truth(path: Path, *, images: Path | None = None, names: Sequence[str] | None = None) -> Truth:
    """`images` is the pictures' folder or a COCO annotation file. `names` serves only classes that have none."""
    if images is not None and not images.exists():
        raise UsageError(f"--images: there is no folder or file {images}")
    truth = read_truth(path, IMAGE_SUFFIXES)
    if names is not None:
        truth = _named(truth, {class_id: name for class_id, name in enumerate(names) if name})
    root = images if images is not None and images.is_dir() else truth.image_root or _picture_folder(truth)
    truth = replace(truth, image_root=root)
    source = images or root
    return _measured(truth, source) if source and truth.fractions else truth


def _named(truth: Truth, names: dict[int, str]) -> Truth:
    if not truth.names:
        return replace(truth, names=names)
    ids = join_labels(truth.names, names)
    if truth.has_ids or len(set(ids.values())) < len(truth.names):
        return truth
    table = np.array([ids[made_up] for made_up in range(len(ids))])
    images = [replace(one, class_ids=table[one.class_ids]) for one in truth.images]
    return replace(truth, images=images, names={ids[old]: name for old, name in truth.names.items()}, has_ids=True)


def _picture_folder(truth: Truth) -> Path | None:
    """Look where each format's tools put the pictures; instances_val2017.json belongs to val2017."""
    here = truth.path.absolute() if truth.path.is_dir() else truth.path.absolute().parent
    split = truth.path.stem.rpartition("_")[2]
    keys = [one.key for one in truth.images[:20]]
    folders = [here, *(base / name for base in (here, here.parent) for name in ("JPEGImages", "images", split, "data"))]
    for folder in (*folders, here / "images" / split, here.parent / "images" / split, here.parent):
        # A key may be too long for a file name, for which Path.is_file raises.
        for name in (key + suffix for key in keys for suffix in ("", ".jpg", ".png")):
            if Path(name).suffix.lower() in IMAGE_SUFFIXES and os.path.isfile(folder / name):  # noqa: PTH113
                return folder
    return None


def _measured(truth: Truth, source: Path) -> Truth:
    """Boxes become pixels only if every picture with objects has a size."""
    notes, sizes = Notes(), {}
    if source.is_dir():
        keys = [file.relative_to(source).as_posix() for file in files_under(source, IMAGE_SUFFIXES)]
    else:
        sizes = {one.file_name or one.coco_url or str(one.id): one.size for one in read_index(source).images}
        keys = list(sizes)
    pictures = join_images([one.key for one in truth.images], keys)
    images: list[Annotated] = []
    for one in truth.images:
        key = pictures.get(one.key, one.key)
        width, height = sizes.get(key, (0, 0))
        if one.key in pictures and not sizes:
            with suppress(ImageError):  # told below, as a picture without a size
                width, height = image_size(source / key)
        if not width and len(one.boxes):
            notes.add("picture", f"missing or unreadable in {source}, and so without a size", one.key)
        images.append(replace(one, key=key, width=width, height=height))
    if any(len(one.boxes) and not one.width for one in images):
        return replace(truth, images=images, notes=(*truth.notes, *notes.told()))
    images = [
        replace(one, boxes=pixels_from_fractions(one.boxes, np.array([one.width, one.height] * 2))) for one in images
    ]
    return replace(truth, images=images, fractions=False)
