"""Arrays saved as .npy or .npz, or bare. Nothing is unpickled, and no size is believed before it is checked."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, TypeAlias

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from detpost.errors import FormatError

Arrays: TypeAlias = dict[str, NDArray[Any]]

SUFFIXES = (".npy", ".npz")
BARE_SUFFIXES = (".bin", ".raw")
MAX_BYTES = 2**30  # of one file's arrays, unpacked
MAX_ARRAYS = 64
_TOO_LARGE = f"it declares more than {MAX_BYTES // 2**30} GiB of values, the limit; save fewer images per file"


def read_tensors(path: Path) -> Arrays:
    """Return the arrays by name; that of a .npy file is called "". Errors hold no path, since they go into reports."""
    with _opened(path) as file:
        if not _is_archive(file):
            return {"": _array(file, path.stat().st_size)}
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
            if not 0 < len(members) <= MAX_ARRAYS:
                raise FormatError(f"it holds {len(members):,} arrays; expected from 1 to {MAX_ARRAYS}")
            if sum(member.file_size for member in members) > MAX_BYTES:
                raise FormatError(_TOO_LARGE)
            # zipfile unpacks the other methods without a bound.
            if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
                raise FormatError("it is not packed as numpy.savez packs")
            arrays = {}
            for member in members:
                with archive.open(member) as content:
                    arrays[member.filename.removesuffix(".npy")] = _array(content, member.file_size)
            return arrays


def is_bare(path: Path) -> bool:
    """Tell whether a file holds values without a header."""
    if path.suffix.lower() not in BARE_SUFFIXES:
        return False
    try:
        with _opened(path) as file:
            return not file.read(8).startswith((npy.MAGIC_PREFIX, b"PK\x03\x04"))
    except FormatError:  # it is reported when it is read
        return False


def read_bare_values(path: Path, dtype: str) -> NDArray[Any]:
    with _opened(path) as file:
        if path.stat().st_size > MAX_BYTES:
            raise FormatError(_TOO_LARGE)
        return np.fromfile(file, dtype)


def lone_shape(path: Path) -> tuple[int, ...] | None:
    """Return the shape in a .npy file's header, the size of a bare file, and None for any other file."""
    if is_bare(path):
        return (path.stat().st_size,)
    try:
        with _opened(path) as file:
            return _header(file)[0]
    except FormatError:
        return None


@contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise FormatError(f"it cannot be read ({error.strerror})") from error
    except (ValueError, TypeError, EOFError, RuntimeError, SyntaxError, TokenError, zipfile.error, zlib.error) as error:
        raise FormatError("it is damaged, or was not written by numpy.save or numpy.savez") from error


def _is_archive(file: IO[bytes]) -> bool:
    start = file.read(2)
    file.seek(0)
    return start == b"PK"


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    if npy.read_magic(file) == (1, 0):
        return npy.read_array_header_1_0(file)
    return npy.read_array_header_2_0(file)


def _array(file: IO[bytes], stored: int) -> NDArray[Any]:
    shape, _, dtype = _header(file)
    if dtype.hasobject:
        raise FormatError("it holds pickled objects, which are never loaded; save with numpy.savez(file, *outputs)")
    if dtype.kind not in "fiub":
        raise FormatError(f"it holds values of type {dtype.name}, not real numbers")
    size = prod(max(side, 1) for side in shape) * dtype.itemsize
    if size > MAX_BYTES:
        raise FormatError(_TOO_LARGE)
    if prod(shape) * dtype.itemsize > stored - file.tell():
        raise FormatError(f"it ends before the values of its shape {shape} do")
    file.seek(0)
    array = npy.read_array(file, allow_pickle=False)
    wide = dtype.kind == "f" and dtype.itemsize > 4
    with np.errstate(over="ignore"):  # what float32 cannot hold becomes infinite, and is reported as such
        return array.astype(np.float32 if wide else dtype.newbyteorder("="), order="C", copy=False)
