"""Find the image or the frame that a record describes, for `draw` and `view`."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from detpost.core.record import Record
from detpost.data.dataset import Dataset
from detpost.errors import ImageError, UsageError
from detpost.media.video import Frame, Video


def images_folder(dataset: Dataset) -> Path:
    """Return the absolute folder that the keys are relative to."""
    if dataset.source_root is not None:
        return dataset.source_root.absolute()
    stored = dataset.info.sources.root
    gone = f"its images are not in {stored} any more; " if stored else ""
    raise UsageError(f"{dataset.path}: {gone}pass the images' folder with --images")


def require_some_source(dataset: Dataset) -> None:
    """Refuse a folder with none of the images, such as an unmounted disk's, before earlier output is removed."""
    for record in dataset:
        path = dataset.source_path(record.image)
        if record.error is None and path is not None and os.path.exists(path):  # noqa: PTH110 (never raises)
            return
    if any(record.error is None for record in dataset):
        raise UsageError(
            f"{dataset.path}: none of its images is in {dataset.source_root}; pass the images' folder with --images"
        )


def clip_of(record: Record) -> str | None:
    """Return the key of a frame's video, or None for an image."""
    return None if record.frame is None else record.image


def frame_numbered(record: Record, frames: Iterator[Frame], video: Video) -> Frame:
    """Read on in a video's frames as far as the record's."""
    for frame in frames:
        if frame.number == record.frame:
            return frame
    raise ImageError(video.damage or f"the video has no frame {record.frame}")


def check_size(size_wh: Sequence[int], record: Record) -> None:
    """Raise ImageError if the image has another size than the record, or its masks, state."""
    masks = record.detections.masks
    recorded = (record.width, record.height) if masks is None else masks.size_wh
    if recorded[0] and tuple(size_wh) != recorded:
        raise ImageError("the image is {}x{}, but was {}x{} in the run".format(*size_wh, *recorded))
