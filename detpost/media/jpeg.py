"""Read a JPEG's metadata segments, and tell whether the file holds more than its first image."""

import io
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import BinaryIO, NamedTuple

from detpost.media.exif import byte_order, byte_tags

START_OF_IMAGE, END_OF_IMAGE = b"\xff\xd8", b"\xff\xd9"
EXIF, MPF = b"Exif\0", b"MPF\0"  # how these segments start
# Compressed pixels never hold these bytes. A pattern finds them sooner than `bytes.find` does.
NEXT_IMAGE = re.compile(rb"\xff\xd8\xff")

_START_OF_SCAN = 0xDA
_FRAMES = {0xC0, 0xC1, 0xC2}
_METADATA = {0xE1, 0xE2}  # EXIF and XMP; MPF and gain maps
_MP_ENTRIES = 0xB002
_MP_PREVIEW, _MP_VIEW, _MP_GAIN_MAP = 1, 2, 5  # an entry's class. Views are those of a stereo pair or a panorama
_AUXILIARY = (b"gainmap", b"hdrgm", b"iso:ts:21496", b"auxiliaryimage", b"depth")
_MOTION_PHOTO = (b"motionphoto", b"microvideo")
_IMAGE_BRANDS = (b"hei", b"hev", b"mif", b"avif")
_SMALLEST_STREAM = 4096  # bytes; a tiny photo has more bytes than pixels through its tables alone
_MOST_APPENDED = 16  # images that are looked at; a photo has only a few previews and maps


class Segment(NamedTuple):
    marker: int
    offset: int  # of its content, in the file
    content: bytes


def segments(file: BinaryIO, start: int = 0) -> Iterator[Segment]:
    """Yield the frame header and the EXIF, XMP and MPF segments of the JPEG at an offset."""
    file.seek(start + len(START_OF_IMAGE))
    while True:
        head = file.read(4)
        if len(head) < 4 or head[0] != 0xFF or head[1] == _START_OF_SCAN:
            return
        if head[1] == 0xFF:  # a marker may be padded
            file.seek(-3, io.SEEK_CUR)
            continue
        length = max(int.from_bytes(head[2:]) - 2, 0)
        if head[1] in _METADATA or head[1] in _FRAMES:
            yield Segment(head[1], file.tell(), file.read(length))
        else:
            file.seek(length, io.SEEK_CUR)


def exif_segment(file: BinaryIO) -> bytes:
    """Return the EXIF segment's content, which is empty if there is none."""
    return next((segment.content for segment in segments(file) if segment.content.startswith(EXIF)), b"")


def holds_more(file: BinaryIO, is_named_as_photo: bool = False) -> bool:
    """Tell whether a JPEG has a video or further photos. Previews, gain maps and depth maps do not count.

    Motion JPEG shows only once the whole file is read, which would be too slow for a folder of photos. So a file that
    is named as a photo is read only if it has more bytes than pixels, which a photo seldom has.
    """
    primary = list(segments(file))
    size = file.seek(-len(END_OF_IMAGE), io.SEEK_END)
    has_trailer = file.read() != END_OF_IMAGE
    may_have_video = has_trailer or _is_described_as(_MOTION_PHOTO, primary)
    if may_have_video and holds_video(file):
        return True
    if any(_lists_further_photo(file, index, primary) for index in primary if index.content.startswith(MPF)):
        return True
    may_be_stream = not is_named_as_photo or size > max(_frame_size(primary)[0], _SMALLEST_STREAM)
    return may_be_stream and _is_stream(file)


def _is_stream(file: BinaryIO) -> bool:
    """Tell whether a photo that no index lists follows the first, as in Motion JPEG. This reads the whole file."""
    primary = list(segments(file))
    scan_offset = file.tell()  # the EXIF thumbnail lies before it
    listed = {offset for index in primary if index.content.startswith(MPF) for _, offset in _mp_entries(index)}
    file.seek(0)
    offsets = (match.start() for match in islice(NEXT_IMAGE.finditer(file.read(), scan_offset), _MOST_APPENDED))
    return any(_is_full_photo(list(segments(file, offset)), primary) for offset in offsets if offset not in listed)


def holds_video(file: BinaryIO) -> bool:
    """Tell whether an image file has an MP4 inside, as a motion photo does. Each maker wraps it in its own way."""
    file.seek(0)
    content = file.read()
    position = content.find(b"ftyp", 8)  # a HEIC file starts with such a box itself
    while position >= 0:
        is_box = content[position - 4 : position - 1] == b"\0\0\0"
        if is_box and not content.startswith(_IMAGE_BRANDS, position + 4):
            return True
        position = content.find(b"ftyp", position + 4)
    return False


def _lists_further_photo(file: BinaryIO, index: Segment, primary: list[Segment]) -> bool:
    for kind, offset in _mp_entries(index)[1:]:
        file.seek(offset)
        if kind in (_MP_PREVIEW, _MP_GAIN_MAP) or file.read(2) != START_OF_IMAGE:  # editors leave the index behind
            continue
        if kind == _MP_VIEW or _is_full_photo(list(segments(file, offset)), primary):
            return True
    return False


def _mp_entries(index: Segment) -> list[tuple[int, int]]:
    """Return the class and the offset of each image in a multi-picture index."""
    block = index.content.removeprefix(MPF)
    with suppress(KeyError, struct.error):  # like a viewer, ignore an unreadable index
        entries = struct.iter_unpack(f"{byte_order(block)}IIIHH", byte_tags(block, [_MP_ENTRIES])[_MP_ENTRIES])
        return [(flags >> 16 & 0xFF, index.offset + len(MPF) + offset) for flags, _, offset, _, _ in entries]
    return []


def _is_full_photo(further: list[Segment], primary: list[Segment]) -> bool:
    """Judge an image whose class is undefined, as phones leave that of their maps, and Pillow that of its frames."""
    if _is_described_as(_AUXILIARY, further):
        return False
    pixels, channels = _frame_size(further)
    primary_pixels, primary_channels = _frame_size(primary)
    return 2 * pixels > primary_pixels and channels >= primary_channels


def _is_described_as(words: tuple[bytes, ...], image: list[Segment]) -> bool:
    """Tell whether an image's XMP or its gain map's header has one of the words, in either case."""
    descriptions = (segment.content.lower() for segment in image if segment.content.startswith((b"http:", b"urn:")))
    return any(word in description for description in descriptions for word in words)


def _frame_size(image: list[Segment]) -> tuple[int, int]:
    """Return the numbers of pixels and of channels."""
    for segment in image:
        if segment.marker in _FRAMES and len(segment.content) >= 6:
            _, height, width, channels = struct.unpack_from(">BHHB", segment.content)
            return width * height, channels
    return 0, 0
