"""Find the images that a dataset describes, for the keys and sizes that its format lacks."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from detpost.core.boxes import pixels_from_fractions
from detpost.core.joining import join_images
from detpost.core.keys import key_problem
from detpost.core.record import Record
from detpost.core.suffixes import IMAGE_SUFFIXES, is_image
from detpost.core.text import counted
from detpost.core.walk import files_under
from detpost.data.dataset import Dataset
from detpost.data.recorded_images import key_exists
from detpost.data.shape_columns import geometry_of, shapes_in_pixels, with_geometry
from detpost.errors import FormatError, ImageError, UsageError, log
from detpost.formats.building import blank_record
from detpost.formats.coco.index import read_index
from detpost.formats.reading import Notes
from detpost.media.images import image_size
from detpost.media.video import read_frame


def _images_in(source: Path, wanted: Iterable[str]) -> tuple[list[str], Callable[[str], tuple[int, int]]]:
    """Return the keys of a folder's or a COCO file's images, and a function that gives a key's size.

    A folder that has all `wanted` keys as they are is not searched. It may be the root of the disk.
    """
    if source.is_dir():
        keys = list(wanted)
        if not all(is_image(key) and key_exists(source, key) for key in keys):
            files = files_under(source, IMAGE_SUFFIXES, hidden_files=True)
            keys = [file.relative_to(source).as_posix() for file in files]
        return keys, lambda key: image_size(source / key)
    sizes = {image.key: image.size for image in read_index(source).images}
    return list(sizes), sizes.__getitem__


def find_image_folder(dataset: Dataset) -> Path | None:
    """Look where each format's tools put the images; instances_val2017.json belongs to val2017."""
    here = dataset.path.absolute() if dataset.path.is_dir() else dataset.path.absolute().parent
    split = dataset.path.stem.rpartition("_")[2]
    keys = [record.title for record in list(dataset)[:20]]
    names = [key + suffix for key in keys for suffix in ("", ".jpg", ".png")]
    names = [name for name in names if Path(name).suffix.lower() in IMAGE_SUFFIXES]
    nearby = [base / name for base in (here, here.parent) for name in ("JPEGImages", "images", split, "data")]
    for folder in (here, *nearby, here / "images" / split, here.parent / "images" / split, here.parent):
        # A key may be too long for a file name, for which Path.is_file raises.
        if any(os.path.isfile(folder / name) for name in names):  # noqa: PTH113
            return folder
    return None


def keyed_by_files(dataset: Dataset, folder: Path) -> Dataset:
    """Give each image the key of its file in the folder, where that is clear."""
    images = dict.fromkeys(record.image for record in dataset if record.frame is None)
    if not images:  # the frames of videos keep their keys, and may stay a stream
        return dataset
    paired = join_images(images, _images_in(folder, images)[0])
    return replace(
        dataset, records=[replace(record, image=paired.get(record.image, record.image)) for record in dataset]
    )


def with_sizes(dataset: Dataset, source: Path) -> Dataset:
    """Give results without a size the key and size of their image, and turn fractions into pixels."""
    keys, size_of = _images_in(source, (record.title for record in dataset))
    paired = join_images([record.title for record in dataset], keys)
    videos = {record.image for record in dataset if record.frame is not None and record.title not in paired}
    video_sizes = {key: _video_size(source, key) for key in videos}
    records, unknown = [], []
    for record in dataset:
        if record.width or record.error is not None:
            records.append(record)
            continue
        try:
            size_wh = size_of(paired[record.title]) if record.title in paired else video_sizes.get(record.image, (0, 0))
        except ImageError as error:
            raise FormatError(f"cannot tell the size of {source / paired[record.title]}: {error}") from error
        if size_wh[0]:
            record = _in_pixels(dataset, record, paired.get(record.title, record.title), size_wh)
        elif len(record.detections) or len(record.below):
            unknown.append(record.title)
            if dataset.fractions:
                record = Record(record.image, error="its size is unknown, as --images lacks it", frame=record.frame)
        records.append(record)
    longest = max((max(record.width, record.height) for record in records), default=0)
    if unknown:
        problem = f"{source} gives no size for {counted(len(unknown), 'image')} of {dataset.path}, such as {unknown[0]}"
        if dataset.fractions and not longest:
            raise UsageError(f"--images: {problem}")
        log.warning("%s", problem)
    box_step = dataset.box_step * max(longest, 1) if dataset.fractions else dataset.box_step
    return replace(dataset, records=sorted(records, key=lambda record: record.key), fractions=False, box_step=box_step)


def _video_size(folder: Path, key: str) -> tuple[int, int]:
    """Return zeros for a video that is not there, or cannot be read."""
    if key_problem(folder, key) is None:
        with suppress(ImageError):
            height, width = read_frame(folder / key, 0).shape[:2]
            return width, height
    return 0, 0


def _in_pixels(dataset: Dataset, record: Record, key: str, size_wh: tuple[int, int]) -> Record:
    found, below = shapes_in_pixels(dataset, record, size_wh), record.below
    if dataset.fractions:
        found = found.with_boxes(found.boxes * (size_wh * 2))
        if len(below):
            below = below.with_boxes(below.boxes * (size_wh * 2))
    return replace(blank_record(key, *size_wh), detections=found, below=below, time=record.time, taken=record.taken)


def ground_truth_in_pixels(dataset: Dataset, source: Path) -> Dataset:
    """Add the images' sizes, and turn fractions into pixels if every image with objects has one.

    Otherwise the fractions stay, since no object may be dropped, and the results may still have the sizes.
    """
    keys, size_of = _images_in(source, (record.title for record in dataset))
    paired = join_images([record.title for record in dataset], keys)
    records, notes = [], Notes()
    for record in dataset:
        key, size_wh = paired.get(record.title, record.title), (0, 0)
        if record.title in paired:
            with suppress(ImageError):  # noted below
                size_wh = size_of(key)
        if not size_wh[0] and len(record.detections):
            notes.add("image", f"missing or unreadable in {source}, and so without a size", record.title)
        records.append(replace(blank_record(key, *size_wh), detections=record.detections))
    if notes.to_lines():
        return replace(dataset, records=records, notes=(*dataset.notes, *notes.to_lines()))
    return replace(dataset, records=list(map(_scaled_objects, records)), fractions=False)


def _scaled_objects(record: Record) -> Record:
    found, size_wh = record.detections, (record.width, record.height)
    found = found.with_boxes(pixels_from_fractions(found.boxes, np.array(size_wh * 2)))
    if found.annotations is not None:
        found = with_geometry(found, [shapes.scaled(size_wh) for shapes in geometry_of(found)])
    return replace(record, detections=found)
