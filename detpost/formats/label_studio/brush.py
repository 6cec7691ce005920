"""The masks of Label Studio's brush: an RGBA image, row by row, as runs packed into bits.

The header has the number of values (32 bits), a value's bits less 1 (5), and four sizes of a length, each less 1 (4).
A run has a flag (1), the index of its size (2) and its length less 1. Then comes one value to repeat if the flag is
set, and otherwise each value.
"""

from collections.abc import Sequence

import numpy as np

from detpost.shapes.masks import Bits

_CHANNELS = 4
_LENGTH_BITS = 3, 4, 8, 16
_LONGEST_RUN = 1 << _LENGTH_BITS[-1]


def encode(mask: Bits) -> list[int]:
    pixels = mask.ravel()
    changes = np.flatnonzero(np.diff(pixels, prepend=False))
    fields = [f"{pixels.size * _CHANNELS:032b}", f"{8 - 1:05b}", *(f"{size - 1:04b}" for size in _LENGTH_BITS)]
    for number, length in enumerate((np.diff(changes, prepend=0, append=pixels.size) * _CHANNELS).tolist()):
        value = 255 if number % 2 else 0
        for start in range(0, length, _LONGEST_RUN):
            stored = min(length - start, _LONGEST_RUN) - 1
            index = next(index for index, size in enumerate(_LENGTH_BITS) if stored < 1 << size)
            fields.append(f"1{index:02b}{stored:0{_LENGTH_BITS[index]}b}{value:08b}")
    bits = "".join(fields)
    return [int(bits[start : start + 8].ljust(8, "0"), 2) for start in range(0, len(bits), 8)]


def decode(data: Sequence[int], size_wh: tuple[int, int]) -> Bits:
    """Return the pixels that are more opaque than not. Raise ValueError for data that does not fit the size."""
    bits = "".join(f"{byte:08b}" for byte in bytes(data))
    position = 0

    def take(count: int) -> int:
        nonlocal position
        position += count
        return int(bits[position - count : position], 2)  # raises past the end

    total, value_bits = take(32), take(5) + 1
    length_bits = [take(4) + 1 for _ in range(4)]
    if total != size_wh[0] * size_wh[1] * _CHANNELS:
        raise ValueError("the mask has another size than its image")
    values, ends = [], [0]
    while ends[-1] < total:
        is_repeated = take(1)
        length = take(length_bits[take(2)]) + 1
        for step in [length] if is_repeated else [1] * length:
            values.append(take(value_bits))
            ends.append(ends[-1] + step)
    # A run holds as many pixels as it holds alpha values, which come last in each.
    pixel_counts = np.diff(np.minimum(ends, total) // _CHANNELS)
    is_painted: Bits = np.array(values) * 2 > max(values)
    return is_painted.repeat(pixel_counts).reshape(size_wh[::-1])
