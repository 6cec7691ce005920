"""The time at which a photo was taken: all of its metadata that an annotated image keeps."""

from collections.abc import Mapping
from contextlib import suppress

from PIL import Image
from PIL.ExifTags import IFD, Base

_TIMES = (
    *(Base.DateTimeOriginal, Base.SubsecTimeOriginal, Base.OffsetTimeOriginal),
    *(Base.DateTimeDigitized, Base.SubsecTimeDigitized, Base.OffsetTimeDigitized),
)
_LONGEST = 32


def capture_time(image: Image.Image) -> bytes | None:
    """Return EXIF that holds the image's times alone."""
    with suppress(Exception):  # like a viewer, pass over unreadable EXIF
        # The base method, because the PNG reader's own would decode the image.
        if not (source := Image.Image.getexif(image)):
            return None
        return times_as_exif(source.get_ifd(IFD.Exif), source.get(Base.DateTime))
    return None


def times_as_exif(details: Mapping[int, object], changed: object) -> bytes | None:
    exif = Image.Exif()
    if times := {tag: text[:_LONGEST] for tag in _TIMES if isinstance(text := details.get(tag), str)}:
        exif[IFD.Exif] = times
    if isinstance(changed, str):  # some trail cameras write no other
        exif[Base.DateTime] = changed[:_LONGEST]
    return exif.tobytes() if exif else None
