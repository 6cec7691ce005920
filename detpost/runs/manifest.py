"""The list of the files that a command wrote into a folder."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Listed(NamedTuple):
    """A line of a manifest."""

    name: str
    sha256: str | None = None  # the first release listed names alone
    key: str | None = None  # of the source that the file was made from


def read_manifest(path: Path) -> Iterator[Listed]:
    """Skip damaged lines: their files then count as the user's."""
    with suppress(FileNotFoundError), path.open("rb") as manifest:
        for line in manifest:
            with suppress(ValueError, TypeError):
                fields = json.loads(line)
                yield Listed(fields) if isinstance(fields, str) else Listed(*map(str, fields))
