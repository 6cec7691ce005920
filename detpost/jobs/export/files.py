"""Putting an export in place without harm to what is there."""

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

from detpost.core.files import PARTIAL_SUFFIX, atomic_writer, lands_inside, sha256_of
from detpost.core.text import counted, first_few
from detpost.errors import UsageError

MANIFEST = ".detpost-export"


def write_file(out: Path, text: Iterable[str], overwrite: bool) -> None:
    if out.exists() and not out.is_file():
        raise UsageError(f"{out} is a folder or a device, and this format is one file; give -o a file's name")
    out.parent.mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256()
    with atomic_writer(out) as file:
        for piece in map(str.encode, text):
            digest.update(piece)
            file.write(piece)
        if not overwrite and out.exists() and sha256_of(out) != digest.hexdigest():
            raise UsageError(f"{out} exists with other content; pass --overwrite, or another --out")


def write_folder(out: Path, files: Iterable[tuple[str, str]], overwrite: bool) -> None:
    """Write (relative path, text) pairs. Nothing changes until all of them are made and have a free place.

    The manifest holds a digest of each file, so a label that was corrected by hand counts as the user's.
    """
    if out.exists() and not out.is_dir():
        raise UsageError(f"{out} is a file, and this format is a folder; give -o a folder's name")
    out.mkdir(parents=True, exist_ok=True)
    root, earlier = out.resolve(), _read_manifest(out / MANIFEST)

    def is_ours(name: str) -> bool:
        return (root / name).is_file() and (name, sha256_of(root / name)) in earlier

    with TemporaryDirectory(PARTIAL_SUFFIX, ".", root) as scratch:
        digests: dict[str, str] = {}
        foreign = []
        for number, (name, text) in enumerate(files):
            target, content = root / name, text.encode()
            if not lands_inside(target, root):
                raise UsageError(f"{(out / name).parent} is a link that leads out of {out}; choose another --out")
            if target.is_dir():
                raise UsageError(f"{out / name} is a folder, where a file has to go; choose another --out")
            if blocker := next((one for one in Path(name).parents if _is_no_folder(root / one)), None):
                raise UsageError(f"{out / blocker} is a file, where a folder has to go; choose another --out")
            if os.path.lexists(target) and not (overwrite or is_ours(name)):
                foreign.append(name)
            Path(scratch, str(number)).write_bytes(content)
            digests[name] = hashlib.sha256(content).hexdigest()
        if foreign:
            raise UsageError(
                f"{out} holds {counted(len(foreign), 'file')} that detpost did not write, or that changed since: "
                f"{first_few(foreign)}; pass --overwrite, or another --out"
            )
        # Both versions are listed while the files move, so an interrupted export can be repeated.
        _write_manifest(root / MANIFEST, [*earlier, *digests.items()])
        for number, name in enumerate(digests):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            Path(scratch, str(number)).replace(root / name)
        # Where case does not count, an earlier name may now lead to a new file.
        fresh = {(root / name).stat().st_ino for name in digests}
        for name in {name for name, _ in earlier} - digests.keys():
            if lands_inside(root / name, root) and is_ours(name) and (root / name).stat().st_ino not in fresh:
                (root / name).unlink()
        _write_manifest(root / MANIFEST, digests.items())


def _is_no_folder(path: Path) -> bool:
    return os.path.lexists(path) and not path.is_dir()


def _read_manifest(path: Path) -> set[tuple[str, str]]:
    if not path.exists():
        return set()
    try:
        with path.open("rb") as file:
            return {(str(name), str(digest)) for name, digest in map(json.loads, file)}
    except (ValueError, TypeError) as error:
        raise UsageError(f"{path}, the list of the last export's files, is damaged; delete it") from error


def _write_manifest(path: Path, entries: Iterable[tuple[str, str]]) -> None:
    with atomic_writer(path) as file:
        file.writelines(f"{json.dumps(entry)}\n".encode() for entry in entries)
