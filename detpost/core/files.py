"""Files that appear whole or not at all, and the folder where detpost caches its work."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

from detpost.settings import PathLike

PARTIAL_SUFFIX = ".detpost-partial"


def real_path(path: PathLike) -> Path:
    """Follow a path's links. `Path.resolve` raises for a loop, which the code that opens the path explains better."""
    return Path(os.path.realpath(path))


@contextmanager
def atomic_writer(path: PathLike, scratch: Path | None = None, prefix: str = ".") -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` once the block ends without an error.

    Until then it lies beside `path`, or in the folder `scratch` on the same file system. Its name starts with
    `prefix`.
    """
    # The name is short and unrelated to the target's, which may already be as long as a name can be.
    # Strings, since pathlib would take as long as the writing.
    name = f"{prefix}{os.urandom(6).hex()}{PARTIAL_SUFFIX}"
    partial = os.path.join(scratch or os.path.dirname(path), name)  # noqa: PTH118, PTH120
    try:
        with open(partial, "xb") as file:  # noqa: PTH123
            yield file
        os.replace(partial, path)  # noqa: PTH105
    except BaseException:
        Path(partial).unlink(missing_ok=True)
        raise


def write_atomically(path: PathLike, content: bytes, scratch: Path | None = None) -> None:
    with atomic_writer(path, scratch) as file:
        file.write(content)


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cache_folder() -> Path:
    """Return DETPOST_CACHE or the user's cache folder. It may not exist yet."""
    if chosen := os.environ.get("DETPOST_CACHE"):
        return Path(chosen)
    import platformdirs

    return platformdirs.user_cache_path("detpost", appauthor=False)


class FileState(NamedTuple):
    """What tells whether a file was written since."""

    path: str  # absolute
    size: int
    modified_ns: int

    @classmethod
    def of(cls, path: str | os.PathLike[str]) -> "FileState | None":
        """Return None for a file that cannot be reached."""
        try:
            status = os.stat(path)  # noqa: PTH116
        except (OSError, ValueError):
            return None
        return cls(os.path.abspath(path), status.st_size, status.st_mtime_ns)  # noqa: PTH100
