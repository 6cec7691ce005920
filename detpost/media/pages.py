"""Tell whether a file holds more than the image or video track that is run: further pages, frames, bands or tracks."""

import os
from contextlib import suppress
from itertools import islice
from pathlib import Path

from detpost.core.suffixes import is_video
from detpost.errors import ImageError
from detpost.media import jpeg
from detpost.settings import PathLike

_PHOTO_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif")


def has_more_pages(path: PathLike) -> bool:
    """Return False for a file that cannot be read: that is reported where it is decoded."""
    if is_video(os.fspath(path)) or not os.path.isfile(path):  # noqa: PTH113
        return False
    with suppress(OSError, ImageError), open(path, "rb") as file:  # noqa: PTH123
        start = file.read(2)
        if start == jpeg.START_OF_IMAGE:  # the usual case needs no image library
            return jpeg.holds_more(file, is_named_as_photo=os.fspath(path).lower().endswith(_PHOTO_SUFFIXES))
        if start:
            from detpost.media.headers import holds_more_than_decoded, read_header

            file.seek(0)
            return holds_more_than_decoded(file, read_header(file))
    return False


def has_more_tracks(path: PathLike) -> bool:
    """As `has_more_pages`, for the video tracks of a video. Cover art does not count."""
    if not is_video(os.fspath(path)) or not os.path.isfile(path):  # noqa: PTH113
        return False
    from detpost.media.video import Video

    with suppress(ImageError), Video(Path(path)) as video:
        return video.has_more_tracks
    return False


def has_more_frames(path: PathLike, count: int) -> bool:
    """Tell whether a video has over `count` frames. It is decoded, since the number that a file states may be wrong."""
    if not is_video(os.fspath(path)) or not os.path.isfile(path):  # noqa: PTH113
        return False
    from detpost.media.video import Video

    with suppress(ImageError), Video(Path(path)) as video:
        return any(islice(video.frames(), count, None)) or video.damage is not None
    return True
