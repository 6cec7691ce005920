"""A label file's name for each image: inside the folder, and unique on any file system."""

import hashlib
import os
import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

from detpost.core.text import counted, first_few
from detpost.errors import log

_NOT_ON_WINDOWS = r'(?i)[\x00-\x1f<>:"\\|?*]|[. ]$|^(?=(con|prn|aux|nul|com[1-9]|lpt[1-9]) *(\.|$))'
# Surrogates other than those which stand for a byte cannot be part of a name.
_FORBIDDEN = re.compile(_NOT_ON_WINDOWS if os.name == "nt" else r"[\x00\ud800-\udc7f\udd00-\udfff]")
_MOST_BYTES = 255


def label_paths(keys: Sequence[tuple[str, int | None]], suffix: str) -> list[str]:
    """Return a relative path for each (image, frame)."""
    usual = [_path(image, frame, suffix, False) for image, frame in keys]
    wanted = [_inside(path) for path in usual]
    taken = {_folded(path[: slash.start()]) for path in wanted for slash in re.finditer("/", path)}
    counts = Counter(map(_folded, wanted))
    alone = [counts[_folded(path)] == 1 and _folded(path) not in taken for path in wanted]
    taken.update(counts)
    tried: Counter[str] = Counter()
    for index, (image, frame) in enumerate(keys):
        if not alone[index]:
            # Neither keeps the short name: a trainer would take that file for the labels of both.
            path = longer = _inside(_path(image, frame, suffix, True))
            while _folded(path) in taken:
                tried[_folded(longer)] += 1
                path = _inside(f"{longer.removesuffix(suffix)}~{tried[_folded(longer)]}{suffix}")
            taken.add(_folded(path))
            wanted[index] = path
    moved = [f"{key[0]} -> {new}" for key, old, new in zip(keys, usual, wanted, strict=True) if old != new]
    if moved:
        log.warning(
            "%s got another name, as the usual one is shared or cannot lie in the folder: %s",
            counted(len(moved), "label file"),
            first_few(moved),
        )
    return wanted


def _path(image: str, frame: int | None, suffix: str, with_extension: bool) -> str:
    stem = image if with_extension else posixpath.splitext(image)[0]
    return stem + ("" if frame is None else f"_{frame:06d}") + suffix


def _inside(path: str) -> str:
    parts = ("__" if part == ".." else _FORBIDDEN.sub("_", part) for part in path.split("/") if part not in ("", "."))
    return "/".join(map(_short, parts))


def _short(part: str) -> str:
    raw = os.fsencode(part)
    if len(raw) <= _MOST_BYTES:
        return part
    return f"{part[:40]}~{hashlib.sha256(raw).hexdigest()[:16]}{part[-4:]}"


def _folded(path: str) -> str:
    return unicodedata.normalize("NFC", path).casefold()
