"""Facts and files that are slow to make. Losing the cache costs time, never a result: a damaged entry is a miss."""

import hashlib
import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from detpost.core.files import cache_folder, sha256_of, write_atomically
from detpost.errors import log

_FORMAT = 2  # part of each entry's name, so that releases can share a cache


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def _entry(kind: str, key: Any) -> Path:
    return cache_folder() / kind / f"{_digest([_FORMAT, key])[:32]}.json"


def _checked(entry: Path, value: Any) -> dict[str, Any]:
    return {"value": value, "check": _digest([entry.name, json.dumps(value)])}


def recall(kind: str, key: Any) -> Any:
    entry = _entry(kind, key)
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        stored = json.loads(entry.read_bytes())
        if stored == _checked(entry, stored["value"]):
            return stored["value"]
    return None


def remember(kind: str, key: Any, value: Any) -> None:
    entry = _entry(kind, key)
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(entry, json.dumps(_checked(entry, value)).encode())
    except OSError as error:
        log.debug("cannot cache in %s: %s", entry.parent, error)


def of_file(path: Path, examine: Callable[[Path], Any], *rules: str) -> Any:
    """Return `examine(path)`, which is called again only once the file or the `rules` have changed."""
    status = path.stat()
    key = [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns, examine.__name__, *rules]
    if (known := recall("files", key)) is None:
        # Within one tick of the file system's clock, another write would leave the same times.
        settled = time.time() - max(status.st_mtime, status.st_ctime) > 2
        known = examine(path)
        if settled:
            remember("files", key, known)
    return known


def file_digest(path: Path) -> str:
    return str(of_file(path, sha256_of))


def store(path: Path, content: bytes) -> None:
    """Write a file in the cache folder, and seal it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content)
    seal(path)


def seal(path: Path) -> None:
    """Note the content of a file in the cache folder as the right one."""
    # A power cut could otherwise lose the content and keep the times, by which later runs trust it unread.
    with suppress(OSError), path.open("r+b") as file:
        os.fsync(file.fileno())
    remember("seals", _place(path), file_digest(path))


def is_sealed(path: Path) -> bool:
    return recall("seals", _place(path)) is not None


def is_sound(path: Path) -> bool:
    """Tell whether a file is there, and holds what it was sealed with."""
    with suppress(OSError):
        return (sealed := recall("seals", _place(path))) is not None and sealed == file_digest(path)
    return False


def _place(path: Path) -> str:
    return path.relative_to(cache_folder()).as_posix()  # the folder may be copied to another machine
