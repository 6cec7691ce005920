"""The one owner of an output folder: a run, a drawing, a gallery, an export or a selection's copies.

`OutputFolder` locks the folder, keeps every write and removal inside it, and makes each file appear whole.
`FileSet` adds a manifest, for outputs that replace an earlier set of files and must leave all others alone.
"""

import errno
import filecmp
import hashlib
import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Self

from filelock import FileLock, Timeout

from detpost.core.files import PARTIAL_SUFFIX, atomic_writer, real_path, sha256_of, write_atomically
from detpost.core.keys import key_problem
from detpost.errors import UsageError, log
from detpost.runs.layout import BLURRED, SCRATCH
from detpost.runs.manifest import Listed, read_manifest

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


class FolderBusy(UsageError):
    """Another process holds the folder's lock."""


class OutputFolder:
    """A context manager. Files are named by their path below the folder, with forward slashes.

    Unfinished files and the lock lie in `scratch`. They are removed on leaving, or after a kill on the next entry.
    """

    def __init__(self, path: Path) -> None:
        if str(path) == "-":
            raise UsageError("this output is a folder, and cannot be printed with '-'; give a folder's name")
        self.path = path  # as the user gave it, for messages
        self.root = path.absolute()  # the caller may change the current folder meanwhile
        self.scratch = self.root / SCRATCH
        self.is_locked = False  # some network file systems have no locks
        self.advice = "choose another --out"  # after a failed write
        self._lock_path = self.scratch / "lock"
        self._identity: os.stat_result | None = None
        self._partial_numbers = count()

    def __enter__(self) -> Self:
        if os.path.lexists(self.root) and not self.root.is_dir():
            raise UsageError(f"{self.path} is a file, where a folder has to go; choose another --out")
        with self.writing(), ExitStack() as cleanup:
            self.scratch.mkdir(parents=True, exist_ok=True)
            self._real_root = real_path(self.root)
            cleanup.callback(self._remove_scratch)
            self._lock(cleanup)
            # While the lock file is open no other file can get its inode number, so it identifies the folder.
            self._identity = os.fstat(cleanup.enter_context(self._lock_path.open("ab")).fileno())
            cleanup.callback(self._tidy)
            self._remove_partials()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def _lock(self, cleanup: ExitStack) -> None:
        try:
            cleanup.enter_context(FileLock(self._lock_path, timeout=0, thread_local=False))
        except Timeout:
            raise FolderBusy(
                f"another detpost is writing to {self.path}; wait for it, or choose another --out"
            ) from None
        except (OSError, NotImplementedError) as error:
            log.warning("cannot lock %s (%s); start no second run on it", self.path, getattr(error, "strerror", error))
        else:
            self.is_locked = True

    def _tidy(self) -> None:
        """Remove the unfinished files, and the lock file while it is held, so that no other process can lose it."""
        if self._is_in_place():
            with suppress(OSError):
                self._remove_partials()
                self._lock_path.unlink()

    def _remove_scratch(self) -> None:
        # Windows deletes no open file. So there the lock file goes now, unless another process has it by then.
        with suppress(OSError):
            if os.name == "nt":
                self._lock_path.unlink(missing_ok=True)
            self.scratch.rmdir()

    def _remove_partials(self) -> None:
        for partial in list(self.scratch.glob(f".*{PARTIAL_SUFFIX}")):
            partial.unlink()

    def _is_in_place(self) -> bool:
        with suppress(OSError):
            return self._identity is None or os.path.samestat(self._identity, self._lock_path.stat())
        return False

    def _check_in_place(self) -> None:
        if not self._is_in_place():
            raise UsageError(f"{self.path} was moved, removed or replaced during the run, so the run has stopped")

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Check that the folder is still the one that was locked, and turn an OSError into advice."""
        self._check_in_place()
        try:
            yield
        except OSError as error:
            self._check_in_place()
            advice = self.advice
            if error.errno in DISK_FULL:
                advice = "what was finished is kept, and the same command goes on"
            raise UsageError(f"cannot write to {self.path}: {error.strerror}; {advice}") from error

    def holds(self, name: str) -> bool:
        """Tell whether a name stays inside the folder, also once the links on its way are followed."""
        if key_problem(self.root, name) is not None:
            return False
        return real_path((self.root / name).parent).is_relative_to(self._real_root)

    def check_place(self, name: str) -> Path:
        """Return where a file goes, or refuse a name that cannot be a file in this folder."""
        if not self.holds(name):
            raise UsageError(f"{name} leads out of {self.path}; remove any link on its way, or choose another --out")
        for parent in PurePosixPath(name).parents:
            if (self.root / parent).is_dir():
                break
            if os.path.lexists(self.root / parent):
                raise UsageError(f"{self.path / parent} is a file, where a folder has to go; choose another --out")
        return self.root / name

    def make_place(self, name: str) -> Path:
        """Return `check_place`, with its folder made."""
        path = self.check_place(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def new_partial(self) -> Path:
        """Return a free path for an unfinished file."""
        return self.scratch / f".{next(self._partial_numbers)}{PARTIAL_SUFFIX}"

    def write(self, name: str, content: bytes) -> None:
        """Write a file whole. The caller knows that any file of this name is detpost's."""
        with self.writing():
            write_atomically(self.make_place(name), content, self.scratch)

    def has_copy(self, source: Path, name: str) -> bool:
        """Tell whether a file's copy is there already. Refuse another file of that name."""
        target = self.check_place(name)
        if not os.path.lexists(target):
            return False
        if not filecmp.cmp(source, target, shallow=False):
            raise UsageError(f"another file is in the way at {self.path / name}")
        return True

    def copy(self, source: Path, name: str) -> bool:
        """Copy a file with its modification time. Return False if an equal one is there; never replace another."""
        if self.has_copy(source, name):
            return False
        status, partial = source.stat(), self.new_partial()
        shutil.copyfile(source, partial)
        os.utime(partial, ns=(status.st_atime_ns, status.st_mtime_ns))
        partial.replace(self.make_place(name))
        return True

    def remove(self, name: str) -> None:
        """Remove a file of detpost's if it is still there, and the folders that are then empty."""
        if not self.holds(name) or (self.root / name).is_dir():
            return
        with suppress(FileNotFoundError, NotADirectoryError):
            (self.root / name).unlink()
        for parent in PurePosixPath(name).parents[:-1]:
            try:
                (self.root / parent).rmdir()
            except OSError as error:  # mostly not empty, or gone already
                if error.errno in DISK_FULL:
                    raise


class FileSet:
    """Replaces the files that a manifest lists by a new set. Nothing changes until `commit`.

    The manifest holds each file's checksum, so a file that was edited since counts as the user's.
    """

    def __init__(self, folder: OutputFolder, manifest: str, overwrite: bool) -> None:
        self._folder = folder
        self._manifest = manifest
        self._overwrite = overwrite
        self._staged: dict[str, tuple[Listed, Path]] = {}
        self._earlier: dict[str, list[Listed]] = {}  # after an interruption, either of two versions may be there
        with folder.writing():
            for listed in read_manifest(folder.root / manifest):
                if folder.holds(listed.name):
                    self._earlier.setdefault(listed.name, []).append(listed)

    def is_listed(self, name: str) -> bool:
        return name in self._earlier

    def is_unchanged(self, name: str) -> bool:
        """Tell whether the file is there as detpost wrote it."""
        path = self._folder.root / name
        if name not in self._earlier or path.is_symlink() or not path.is_file():
            return False
        checksums = {listed.sha256 for listed in self._earlier[name]}
        return None in checksums or sha256_of(path) in checksums

    def is_edited(self, name: str) -> bool:
        """Tell whether the user has changed or replaced a file that detpost wrote."""
        return name in self._earlier and os.path.lexists(self._folder.root / name) and not self.is_unchanged(name)

    def check_free(self, name: str) -> None:
        """Refuse a name that cannot be written, or whose file is not detpost's to replace."""
        path = self._folder.check_place(name)
        shown = self._folder.path / name
        if path.is_dir():
            raise UsageError(f"{shown} is a folder, where a file has to go; choose another --out")
        if os.path.lexists(path) and not (self._overwrite or self.is_unchanged(name)):
            raise UsageError(
                f"{shown} is in the way: detpost did not write it, or it has changed since; "
                "pass --overwrite, or another --out"
            )

    def add(self, name: str, content: bytes, key: str | None = None) -> None:
        with self._folder.writing():
            self.check_free(name)
            partial = self._folder.new_partial()
            partial.write_bytes(content)
        self._staged[name] = Listed(name, hashlib.sha256(content).hexdigest(), key), partial

    def add_partial(self, name: str, partial: Path, key: str | None = None) -> None:
        """Add a file that the caller has written to the folder's `new_partial()`, and closed."""
        with self._folder.writing():
            self.check_free(name)
            self._staged[name] = Listed(name, sha256_of(partial), key), partial

    def outdated(self) -> Iterator[str]:
        """Yield the earlier files that `commit` will remove, or replace by others."""
        for name, versions in self._earlier.items():
            path = self._folder.root / name
            if name not in self._staged:
                if path.is_file() and not self._stays(versions[-1], ()):
                    yield name
            elif path.is_file() and sha256_of(path) != self._staged[name][0].sha256:
                yield name

    def remove_earlier(self) -> None:
        """Remove the earlier set now. Edited files go only with `overwrite`."""
        with self._folder.writing():
            for name in self._earlier:
                if self._overwrite or not self.is_edited(name):
                    self._folder.remove(name)

    def commit(self, failed_keys: Collection[str] = ()) -> None:
        """Put the new files in place and remove the rest of the earlier set, apart from the failed sources' files."""
        new = [listed for listed, _ in self._staged.values()]
        with self._folder.writing():
            # Both sets are listed while the files move, so that an interrupted command can be repeated.
            self._write_manifest([*(listed for versions in self._earlier.values() for listed in versions), *new])
            for name, (_, partial) in self._staged.items():
                partial.replace(self._folder.make_place(name))
            kept = []
            for name in self._stale_names():
                if self._stays(self._earlier[name][-1], failed_keys):
                    kept += self._earlier[name]
                else:
                    self._folder.remove(name)
            self._write_manifest([*new, *kept])

    def _stale_names(self) -> Iterator[str]:
        """Yield the earlier names that lead to no new file, which one may do where the file system ignores case."""
        root = self._folder.root
        new_names = {name.casefold(): name for name in self._staged}
        for name in self._earlier:
            similar = new_names.get(name.casefold())
            is_new = similar is not None and (root / name).exists() and (root / name).samefile(root / similar)
            if not is_new and name not in self._staged:
                yield name

    def _stays(self, listed: Listed, failed_keys: Collection[str]) -> bool:
        if not os.path.lexists(self._folder.root / listed.name):
            return False
        has_failed = bool(failed_keys) if listed.key is None else listed.key in failed_keys
        return has_failed or self.is_edited(listed.name)

    def _write_manifest(self, files: Iterable[Listed]) -> None:
        with atomic_writer(self._folder.root / self._manifest, self._folder.scratch) as manifest:
            for listed in dict.fromkeys(files):
                fields = [field for field in listed if field is not None]
                manifest.write(json.dumps(fields).encode() + b"\n")


def refuse_blurred_folder(path: Path) -> None:
    """Refuse to put sharp images at `path` if it is, or lies in, a folder of blurred images, which may be shared."""
    real = real_path(path)
    for folder in (real, *real.parents):
        if os.path.lexists(folder / BLURRED):
            raise UsageError(f"{folder} holds blurred images for sharing, and these would be sharp; write elsewhere")
