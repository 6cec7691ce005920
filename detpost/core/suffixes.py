"""Which file names are taken for images and for videos."""

import os
from collections.abc import Sequence

IMAGE_SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".hif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".mpo"),
    *(".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"),
)
WRITTEN_SUFFIXES = (".bmp", ".jfif", ".jpe", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
VIDEO_SUFFIXES = (
    *(".3gp", ".asf", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf"),
    *(".ogv", ".ts", ".webm", ".wmv"),
    *(".264", ".265", ".h264", ".h265", ".hevc"),
)


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_video(name: str) -> bool:
    return name.lower().endswith(VIDEO_SUFFIXES)


def image_name(key: str) -> str:
    """Return the name for the annotated image: the key, with ".jpg" added if its format is not written."""
    return key if os.path.splitext(key)[1].lower() in WRITTEN_SUFFIXES else key + ".jpg"  # noqa: PTH122


def videos_by_stem(videos: Sequence[str]) -> dict[str, str]:
    """Return the videos by their keys without the suffixes. They keep their suffixes if only those differ."""
    stems = [video.rpartition(".")[0] if is_video(video) else video for video in videos]
    if len({stem.casefold() for stem in stems}) < len(videos):
        stems = list(videos)
    return dict(zip(stems, videos, strict=True))
