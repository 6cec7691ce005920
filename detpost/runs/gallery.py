"""A gallery on the disk: its page, and beside it a folder of files that are named after what they show."""

import hashlib
import os
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from detpost.core.files import PARTIAL_SUFFIX, write_atomically
from detpost.errors import UsageError
from detpost.runs import claim
from detpost.runs.sources import GALLERY, gallery_files

_SIGNATURE = b"<!-- A gallery by detpost view, which replaces this file. -->\n"
_NOTE = b"detpost view keeps a gallery's thumbnails and boxes here. Move this folder together with its page.\n"


def name_for(*facts: object) -> str:
    """Return a file's stem, given all that its content depends on."""
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:24]


class GalleryFolder:
    """A context manager that holds the folder's lock."""

    def __init__(self, page: Path) -> None:
        self.page, self.path = page, page.with_name(f"{page.stem}_files")
        self._used: set[str] = set()

    def __enter__(self) -> Self:
        if os.path.lexists(self.page) and not _is_gallery(self.page):
            raise _in_the_way(self.page)
        is_ours = (self.path / GALLERY).is_file()
        if os.path.lexists(self.path) and not (is_ours or (self.path.is_dir() and not any(self.path.iterdir()))):
            raise _in_the_way(self.path)
        if not is_ours:
            self.path.mkdir(parents=True, exist_ok=True)
            (self.path / GALLERY).write_bytes(_NOTE)
        self._held = ExitStack()
        claim.lock(self.path / ".lock", self.path, self._held)
        return self

    def __exit__(self, *exception: object) -> None:
        self._held.close()

    def keep(self, name: str) -> bool:
        """Keep an earlier build's file, and tell whether there is one. A power cut leaves a file empty."""
        with suppress(FileNotFoundError):
            if (self.path / name).stat().st_size:
                self._used.add(name)
        return name in self._used

    def write(self, name: str, content: bytes) -> None:
        write_atomically(self.path / name, content)
        self._used.add(name)

    def finish(self, text: str) -> None:
        """Save the page, and remove the files that only earlier pages used."""
        write_atomically(self.page, _SIGNATURE + text.encode(errors="backslashreplace"))
        for name in gallery_files(str(self.path)) - self._used - {GALLERY}:
            (self.path / name).unlink()
        for partial in self.path.glob(f".*{PARTIAL_SUFFIX}"):
            partial.unlink()


def _is_gallery(page: Path) -> bool:
    if page.is_symlink() or not page.is_file():
        return False
    with page.open("rb") as file:
        return file.read(len(_SIGNATURE)).strip() == _SIGNATURE.strip()


def _in_the_way(path: Path) -> UsageError:
    return UsageError(f"{path} is in the way, and `detpost view` did not write it; choose another --out")
