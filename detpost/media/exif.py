"""Read tags from a block in TIFF's layout, as EXIF and the multi-picture index are.

Pillow converts all of a directory's tags, which takes half a millisecond for each of a camera's photos.
"""

import struct
from collections.abc import Collection
from contextlib import suppress

_EXIF_DIRECTORY = 0x8769
_BYTE_TYPES = (1, 2, 7)  # bytes, ASCII and undefined
_ENTRY_SIZE = 12


def byte_order(block: bytes) -> str:
    """Return the prefix that `struct` needs for the block's numbers."""
    return "<" if block.startswith(b"II") else ">"


def byte_tags(block: bytes, wanted: Collection[int]) -> dict[int, bytes]:
    """Return the wanted tags that hold text or bytes, from the first directory and the Exif directory."""
    order = byte_order(block)
    tags = {}
    with suppress(struct.error):  # like a viewer, keep what comes before any damage
        offsets = list(struct.unpack_from(f"{order}I", block, 4))
        for offset in offsets:
            (count,) = struct.unpack_from(f"{order}H", block, offset)
            entries = block[offset + 2 : offset + 2 + count * _ENTRY_SIZE]
            for tag, kind, size, value in struct.iter_unpack(f"{order}HHII", entries):
                if tag == _EXIF_DIRECTORY and len(offsets) == 1:
                    offsets.append(value)
                elif tag in wanted and kind in _BYTE_TYPES:
                    # Up to four bytes stand in place of their offset.
                    tags[tag] = block[value : value + size] if size > 4 else struct.pack(f"{order}I", value)[:size]
    return tags
