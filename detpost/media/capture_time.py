"""The time at which a photo or video was taken. It is the only metadata that an annotated image keeps."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import date, datetime, timedelta
from typing import TypeAlias

from PIL import Image
from PIL.ExifTags import IFD, Base

from detpost.media.exif import byte_tags

ExifTimes: TypeAlias = Mapping[int, str]  # by tag

# Each time has three tags: the date and clock, the fraction of a second, and the offset from UTC.
_ORIGINAL = (Base.DateTimeOriginal, Base.SubsecTimeOriginal, Base.OffsetTimeOriginal)
_DIGITIZED = (Base.DateTimeDigitized, Base.SubsecTimeDigitized, Base.OffsetTimeDigitized)
_TAGS = (*_ORIGINAL, *_DIGITIZED, Base.DateTime)
_EXIF_PREFIX = b"Exif\0\0"  # some writers have it twice
_MAX_LENGTH = 32
_PADDING = " \0"
_EXIF_DATE = re.compile(r"^(\d{4})[:/.](\d\d)[:/.](\d\d)")
_DATE_AND_CLOCK = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d")
_OFFSET = re.compile(r"[+-](0\d|1[0-4]):?[0-5]\d|Z")
# A clock that was never set counts from 1904, 1970 or 1980, or from one of these days.
_FIRST_YEAR = 1990
_RESET_DAYS = (date(2000, 1, 1), date(2001, 1, 1))
_LATEST_KNOWN_YEAR = 2026  # for a computer whose own clock is behind
# QuickTime's own key has the local time, where creation_time is in UTC.
_VIDEO_KEYS = ("com.apple.quicktime.creationdate", "creation_time", "date")


def exif_times(image: Image.Image) -> ExifTimes:
    """Return the tags that hold an image's times."""
    block = image.info.get("exif")
    if isinstance(block, bytes):
        return times_in_block(block)
    with suppress(Exception):  # like a viewer, ignore unreadable EXIF
        # The base method, because the PNG reader's own would decode the image.
        exif = Image.Image.getexif(image)
        if exif:
            first_directory = {tag: exif.get(tag) for tag in (Base.DateTime, *_ORIGINAL)}
            return times_among(first_directory | exif.get_ifd(IFD.Exif))
    return {}


def times_in_block(block: bytes) -> ExifTimes:
    """Return the times in the bytes of an EXIF segment or chunk."""
    tags = byte_tags(block.removeprefix(_EXIF_PREFIX).removeprefix(_EXIF_PREFIX), _TAGS)
    return times_among({tag: value.partition(b"\0")[0].decode("latin-1") for tag, value in tags.items()})


def times_among(tags: Mapping[int, object]) -> ExifTimes:
    """Pick the times from the tags of a file's first directory and of its Exif directory."""
    values = {tag: tags.get(tag) for tag in _TAGS}
    return {tag: value[:_MAX_LENGTH] for tag, value in values.items() if isinstance(value, str)}


def times_as_exif(times: ExifTimes) -> bytes | None:
    """Encode the times as EXIF that holds nothing else."""
    if not times:
        return None
    exif = Image.Exif()
    details = {tag: value for tag, value in times.items() if tag != Base.DateTime}
    if details:
        exif[IFD.Exif] = details
    if Base.DateTime in times:
        exif[Base.DateTime] = times[Base.DateTime]
    return exif.tobytes()


def photo_taken(times: ExifTimes) -> str | None:
    """Return when a photo was taken in ISO 8601, or None if its tags state no sensible time."""
    if not times:
        return None
    stated = {tag: value.strip(_PADDING) for tag, value in times.items() if value.strip(_PADDING + ":")}
    for clock, fraction, offset in (_ORIGINAL, _DIGITIZED):
        text = stated.get(clock, "")
        if text[-3:-2] == ":" and len(text) == len("2026:05:06 07:08:09"):
            if stated.get(fraction, "").isdecimal():
                text += f".{stated[fraction]}"
            if _OFFSET.fullmatch(stated.get(offset, "")):
                text += stated[offset]
        taken = parse_time(text)
        if taken is not None:
            return iso_time(taken)
    if Base.DateTimeOriginal in stated or Base.DateTimeDigitized in stated:
        return None  # the camera's clock was wrong, so a sensible DateTime is that of a later edit
    taken = parse_time(stated.get(Base.DateTime, ""))  # some trail cameras write no other time
    return None if taken is None else iso_time(taken)


def video_start(metadata: Mapping[str, str]) -> datetime | None:
    """Return when a recording began, or None if its container states no sensible time."""
    return next(filter(None, (parse_time(metadata.get(key, "")) for key in _VIDEO_KEYS)), None)


def frame_taken(start: datetime | None, seconds: float | None) -> str | None:
    """Return when a frame was taken in ISO 8601, given its time within the video."""
    if start is None or seconds is None:
        return None
    try:
        return iso_time(start + timedelta(milliseconds=round(seconds * 1000)))
    except (OverflowError, ValueError):  # a damaged time stamp
        return None


def parse_time(text: str) -> datetime | None:
    """Read a time as EXIF or ISO 8601 writes it. Return None for anything else, and for a clock that was not set."""
    text = _EXIF_DATE.sub(r"\1-\2-\3", text.strip(_PADDING))
    if not _DATE_AND_CLOCK.match(text):
        return None
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        return None
    last_year = max(date.today().year, _LATEST_KNOWN_YEAR) + 1
    if not _FIRST_YEAR <= time.year <= last_year or time.date() in _RESET_DAYS:
        return None
    return time


def iso_time(time: datetime) -> str:
    """Write a time with no more digits than it has."""
    is_in_milliseconds = time.microsecond and time.microsecond % 1000 == 0
    return time.isoformat(timespec="milliseconds" if is_in_milliseconds else "auto")
