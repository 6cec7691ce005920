"""Write a single output file: whole or not at all, and never over an input or over a file of someone else's."""

import filecmp
import hashlib
import os
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, TypeAlias

from detpost.core import cache
from detpost.core.files import PARTIAL_SUFFIX, atomic_writer, real_path, sha256_of
from detpost.errors import UsageError
from detpost.runs.output_folder import refuse_blurred_folder
from detpost.runs.run import HEADER, RECORDS, REPORT

FileMark: TypeAlias = re.Pattern[bytes]  # found near the start of a file that detpost wrote, which may be replaced
Content: TypeAlias = str | bytes | Iterable[str]

MODEL_NOTE = "Saved by detpost."  # starts the doc_string of a model that detpost saves
GALLERY_NOTE = "<!-- A gallery by detpost view, which replaces this file. -->\n"

PAGE = re.compile(rb"\A<!doctype html>.{0,200}content=\"default-src 'none'; img-src data:; style-src 'sha256-", re.S)
GALLERY_PAGE = re.compile(rb"\A" + re.escape(GALLERY_NOTE.strip().encode()))
SUMMARY = re.compile(rb"\A(## .*\n(\s|- .*\n)*)?### detpost diff: ")
BANDS = re.compile(rb'\A\{\s*"bands_format"')
MISTAKES = re.compile(rb"\A\xef\xbb\xbfimage,kind,label,score,left,top,right,bottom,frame,object_label,iou(,run)?\r\n")
MODEL = re.compile(re.escape(MODEL_NOTE.encode()))

_SIGNATURE_BYTES = 4096
# People edit any other output, so the cache keeps its checksum. Pages are not edited, but often copied over.
_UNCHECKED = None, PAGE, GALLERY_PAGE
_CHECKSUMS = "outputs"  # the kind of entry in the cache


def check_output(path: Path, signature: FileMark | None = None, inputs: Iterable[Path] = ()) -> None:
    """Refuse now what `save_output` would refuse after the work. Without a signature, only it can judge a file."""
    if str(path) == "-":
        raise UsageError("this output cannot be printed with '-'; give a file's name")
    if path.is_dir():
        raise UsageError(f"{path} is a folder; give a file's name")
    if path.is_symlink() and not path.exists():
        raise UsageError(f"{path} is in the way: it is a link that leads nowhere; choose another name")
    if signature == PAGE:  # it holds images
        refuse_blurred_folder(path)
    if not path.exists():
        folder = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
        if not folder.is_dir():
            raise UsageError(f"cannot write {path}: {folder} is not a folder")
        return
    for source in inputs:
        for file in (source, source / HEADER, source / RECORDS, source / REPORT):
            if file.exists() and path.samefile(file):
                raise UsageError(f"{path} is one of the inputs; choose another name")
    if signature is not None and not _is_stream(path) and path.stat().st_size and not has_mark(path, signature):
        raise UsageError(f"{path} is in the way, and this command did not write it; remove it, or choose another name")
    if signature not in _UNCHECKED and not _is_stream(path) and _is_edited(path):
        raise UsageError(f"{path} has been edited since detpost wrote it; remove it, or choose another name")


def check_outputs(outputs: Mapping[str, tuple[Path | None, FileMark | None]], inputs: Sequence[Path]) -> None:
    """Check the files that several options name, each under its flag. No two may be the same."""
    flags: dict[str, str] = {}
    for flag, (path, signature) in outputs.items():
        if path is None:
            continue
        earlier = flags.setdefault(os.path.realpath(path), flag)
        if earlier != flag:
            raise UsageError(f"{earlier} and {flag} both name {path}; give each a file of its own")
        check_output(path, signature, inputs)


def save_output(
    path: Path,
    content: Content,
    signature: FileMark | None = None,
    inputs: Iterable[Path] = (),
    overwrite: bool = False,
) -> None:
    """Write text, bytes or pieces of text.

    An existing file is replaced if it is empty or has the `signature`. For a format without one, the file must be
    empty or equal, or `overwrite` must be set. An input is never replaced. A link stays, and its target is written.
    """
    try:
        check_output(path, signature, inputs)
        if _is_stream(path):
            with path.open("ab") as stream:
                _write(stream, content)
        else:
            _replace(path, content, _why_it_must_stay(path, signature, overwrite), signature not in _UNCHECKED)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error


def _why_it_must_stay(path: Path, signature: FileMark | None, overwrite: bool) -> str | None:
    """Return why a file at `path` may be replaced only by the same content, or None if by any."""
    if signature is None and not overwrite:
        return "exists with other content; pass --overwrite, or another --out"
    # People work through this list and write in it, and may have moved it, or lost the cache, since.
    if signature == MISTAKES and cache.recall(_CHECKSUMS, os.path.realpath(path)) is None:
        return "has other content, and may have been edited; remove it, or choose another name"
    return None


def _replace(path: Path, content: Content, objection: str | None, keeps_checksum: bool) -> None:
    target = real_path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    # The prefix finds what a killed attempt left. It is a hash, as the target's name may be as long as a name can be.
    prefix = "." + hashlib.sha256(os.fsencode(target.name)).hexdigest()[:12]
    for leftover in list(target.parent.glob(f"{prefix}*{PARTIAL_SUFFIX}")):
        leftover.unlink(missing_ok=True)
    with atomic_writer(target, prefix=prefix) as file:
        _write(file, content)
        file.flush()
        partial = Path(file.name)
        if target.exists():
            if objection and target.stat().st_size and not filecmp.cmp(partial, target, shallow=False):
                raise UsageError(f"{path} {objection}")
            shutil.copymode(target, partial)
        if keeps_checksum:  # the old content's too, in case this is interrupted
            checksums = [sha256_of(version) for version in (partial, target) if version.exists()]
            cache.remember(_CHECKSUMS, str(target), checksums)


def _write(file: BinaryIO, content: Content) -> None:
    if isinstance(content, bytes):
        file.write(content)
        return
    for piece in [content] if isinstance(content, str) else content:
        file.write(piece.encode(errors="backslashreplace"))


def _is_stream(path: Path) -> bool:
    """Tell a device or a pipe, which is written to and not replaced. /dev/stdout may lead to a regular file."""
    return path.exists() and (not path.is_file() or path.parent in (Path("/dev"), Path("/dev/fd")))


def _is_edited(path: Path) -> bool:
    checksums = cache.recall(_CHECKSUMS, os.path.realpath(path))
    return checksums is not None and path.stat().st_size > 0 and sha256_of(path) not in checksums


def has_mark(path: Path, signature: FileMark) -> bool:
    with path.open("rb") as file:
        return signature.search(file.read(_SIGNATURE_BYTES)) is not None
