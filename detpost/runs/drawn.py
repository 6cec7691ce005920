"""A folder that `draw` writes. A list in it tells which files are ours, so that no other is replaced or removed."""

import hashlib
import json
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple, Self

from detpost.core.files import PARTIAL_SUFFIX, atomic_writer, lands_inside, sha256_of, write_atomically
from detpost.core.text import counted, first_few
from detpost.errors import UsageError, log
from detpost.runs import claim
from detpost.runs.run import IMAGES
from detpost.runs.sources import CROPS, DRAWN

_BLURRED = ".detpost-blurred"  # an empty file that marks the folder


class _File(NamedTuple):
    name: str
    sha256: str | None = None  # an older list has names alone
    key: str | None = None  # of its source


class DrawnFolder:
    """A context manager that holds the folder's lock."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        self._path, self._overwrite, self._scratch = path, overwrite, path / ".detpost-drawing"
        self._earlier: dict[str, list[_File]] = {}  # after an interruption, either of two may be there
        self._written: dict[str, _File] = {}

    def __enter__(self) -> Self:
        with ExitStack() as held:
            self._scratch.mkdir(parents=True, exist_ok=True)
            claim.lock(self._scratch / "lock", self._path, held)
            held.callback(shutil.rmtree, self._scratch, ignore_errors=True)
            self._list = held.enter_context((self._path / DRAWN).open("a+b", buffering=0))
            self._list.seek(0)
            for line in self._list.read().splitlines():
                with suppress(ValueError, TypeError):
                    fields = json.loads(line)
                    file = _File(fields) if isinstance(fields, str) else _File(*map(str, fields))
                    self._earlier.setdefault(file.name, []).append(file)
            self._held = held.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._held.close()

    def start(self, blurred: bool) -> None:
        """A folder to be shared starts empty, so that neither a failure nor a kill leaves a plain drawing in it."""
        if not blurred:
            with suppress(FileNotFoundError):
                (self._path / _BLURRED).unlink()
                log.warning("%s held blurred images, which these replace; it is no longer fit to share", self._path)
            return
        there = (path for name in (IMAGES, CROPS) for path in sorted((self._path / name).rglob("*")))
        names = (path.relative_to(self._path).as_posix() for path in there if path.is_symlink() or not path.is_dir())
        if others := [name for name in names if not name.endswith("/.DS_Store") and not self._is_removable(name)]:
            raise UsageError(
                f"{self._path} holds {counted(len(others), 'file')} that would stay unblurred, as draw did not write "
                f"them or they changed since: {first_few(others, 3)}; remove them, or choose another --out"
            )
        for name in self._earlier:
            if self._is_removable(name):
                self._remove(name)
        self._earlier.clear()
        (self._path / _BLURRED).touch()

    def write(self, name: str, key: str, content: bytes) -> None:
        if self._is_free(name):
            self._note(_File(name, hashlib.sha256(content).hexdigest(), key))
            write_atomically(self._path / name, content, self._scratch)

    @contextmanager
    def writing(self, name: str, key: str) -> Iterator[Path]:
        """Yield a file to fill, which gets its name once the block ends without an error."""
        is_free, partial = self._is_free(name), self._scratch / f"video{PARTIAL_SUFFIX}"
        yield partial
        if is_free:
            self._note(_File(name, sha256_of(partial), key))
            partial.replace(self._path / name)

    def finish(self, failed: Collection[str]) -> None:
        """Remove the rest of earlier drawings, whose crops would pass for this one's. A failed source keeps its own."""
        kept = list(self._written.values())
        for name, files in self._earlier.items():
            path, key = self._path / name, files[-1].key
            with suppress(ValueError, OSError):
                if name in self._written or not (lands_inside(path, self._path) and path.is_file()):
                    continue
                if (failed if key is None else key in failed) or not self._is_ours(name):
                    kept += dict.fromkeys(files)
                    continue
                self._remove(name)
        self._list.close()
        with atomic_writer(self._path / DRAWN, self._scratch) as listed:
            listed.writelines(map(_line, kept))

    def _remove(self, name: str) -> None:
        (self._path / name).unlink()
        with suppress(OSError):
            for parent in PurePosixPath(name).parents[:-1]:
                (self._path / parent).rmdir()

    def _is_removable(self, name: str) -> bool:
        path = self._path / name
        with suppress(ValueError, OSError):
            return name in self._earlier and lands_inside(path, self._path) and path.is_file() and self._is_ours(name)
        return False

    def _is_free(self, name: str) -> bool:
        path = self._path / name
        if not lands_inside(path, self._path):
            raise UsageError(f"{path.parent} leads out of {self._path}; choose another --out")
        if os.path.lexists(path) and not self._overwrite:
            if name not in self._earlier or not path.is_file():
                raise UsageError(f"{path} is in the way; pass --overwrite, or another --out")
            return self._is_ours(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        return True

    def _is_ours(self, name: str) -> bool:
        if self._overwrite or {None, sha256_of(self._path / name)} & {file.sha256 for file in self._earlier[name]}:
            return True
        log.warning(
            "%s was changed since it was drawn, and is left as it is; --overwrite replaces it", self._path / name
        )
        return False

    def _note(self, file: _File) -> None:
        self._written[file.name] = file
        self._list.write(b"\n" + _line(file))  # the line before may be torn


def _line(file: _File) -> bytes:
    return json.dumps(file if file.sha256 else file.name).encode() + b"\n"
