"""Facts about a model that are slow to work out. Losing the cache costs time, never a result."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from detpost.core.files import cache_folder, write_atomically
from detpost.errors import log


def _entry(kind: str, key: Any) -> Path:
    digest = hashlib.sha256(json.dumps(key, sort_keys=True, default=str).encode()).hexdigest()
    return cache_folder() / kind / f"{digest[:32]}.json"


def recall(kind: str, key: Any) -> Any:
    with suppress(OSError, ValueError):
        return json.loads(_entry(kind, key).read_bytes())
    return None


def remember(kind: str, key: Any, value: Any) -> None:
    entry = _entry(kind, key)
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(entry, json.dumps(value).encode())
    except OSError as error:
        log.debug("cannot cache in %s: %s", entry.parent, error)
