"""Whether a video file is as long as it says. FFmpeg takes an early end for the end."""

from typing import BinaryIO

_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"


def is_cut_short(file: BinaryIO, size: int, demuxer: str) -> bool | None:
    """Return None for a container whose length in bytes is not checked here."""
    check = {"mov": _boxes, "matroska": _segment, "avi": _chunks, "mpegts": _packets}.get(demuxer.split(",")[0])
    return None if check is None else check(file, size)


def _boxes(file: BinaryIO, size: int) -> bool:
    at = 0
    while len(head := _read(file, at, 16)) >= 8:
        length = int.from_bytes(head[8:] if head[:4] == b"\0\0\0\1" else head[:4])
        if length < 8:  # the box runs to the end
            return False
        if (at := at + length) > size:
            return head[4:8] in (b"mdat", b"moof", b"moov")  # phones append data of their own, which is no box
    return False


def _segment(file: BinaryIO, size: int) -> bool:
    before, _, rest = _read(file, 0, 1024).partition(_MATROSKA_SEGMENT)
    if not rest:
        return False
    width = 9 - rest[0].bit_length()
    unknown = (1 << 7 * width) - 1  # as in a live recording
    length = int.from_bytes(rest[:width]) & unknown
    return length != unknown and len(before) + len(_MATROSKA_SEGMENT) + width + length > size


def _chunks(file: BinaryIO, size: int) -> bool:
    at = 0
    while at < size and (head := _read(file, at, 8)).startswith(b"RIFF") and head[4:] != b"\xff" * 4:
        at += 8 + int.from_bytes(head[4:], "little")
    return at > size


def _packets(file: BinaryIO, size: int) -> bool:
    return not any(size >= last and _read(file, size - last, 1) == b"G" for last in (188, 204))


def _read(file: BinaryIO, at: int, count: int) -> bytes:
    file.seek(at)
    return file.read(count)
