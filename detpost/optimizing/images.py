"""Split the user's images into those that shape the variants and those that judge them."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from detpost.core.text import counted, first_few
from detpost.errors import ImageError, Notice, UsageError, warn
from detpost.media.images import read_image
from detpost.runs.sources import Sources
from detpost.settings import Levels

TOO_FEW = "too-few-images"  # the code of that error
_FEWEST = 20
_MOST_CALIBRATED = 32  # ranges are means, which more images hardly change
_MOST_CHECKED = 200  # without ground truth; agreement is then known to about 0.005


@dataclass(frozen=True)
class Images:
    """The two sets share no image. Each is in a fixed, shuffled order, so its first few are a fair sample."""

    calibration: list[Path]
    held_out: list[Path]


def split_images(sources: Sources, levels: Levels, check_all: bool) -> Images:
    """Leave out unreadable images, and copies, which could put one image on both sides."""
    most = len(sources) if check_all else _MOST_CALIBRATED + _MOST_CHECKED
    usable: dict[bytes, Path] = {}
    unreadable = []
    for index in np.random.default_rng(0).permutation(len(sources)):
        path = sources.root / sources.keys[index]
        try:
            usable.setdefault(hashlib.sha256(read_image(path, levels=levels).tobytes()).digest(), path)
        except ImageError as error:
            unreadable.append(f"{sources.keys[index]} ({error})")
        if len(usable) == most:
            break
    if unreadable:
        warn(Notice("image-skipped", f"left out {counted(len(unreadable), 'image')}: {first_few(unreadable, 3)}"))
    if len(usable) < _FEWEST:
        raise UsageError(
            f"too few images to decide: --images holds {counted(len(usable), 'different image')}, and calibrating "
            f"and checking take at least {_FEWEST}; about 100 are better",
            code=TOO_FEW,
        )
    paths = list(usable.values())
    count = min(len(paths) // 3, _MOST_CALIBRATED)
    return Images(paths[:count], paths[count:])
