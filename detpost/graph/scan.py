"""What a model's file tells without being parsed: importing `onnx` would double the time to a first result."""

import mmap
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from detpost.core import cache
from detpost.core.files import sha256_of
from detpost.errors import ModelError

# Their outputs' sizes depend on the image.
RAGGED = frozenset({"NonMaxSuppression", "NonZero", "Compress", "Loop", "If", "Unique"})
# They take their scale from the whole batch, so an image's result would depend on its batch mates.
BATCH_WIDE = frozenset({"DynamicQuantizeLinear", "DynamicQuantizeMatMul"})
QUANTISED = BATCH_WIDE | {"QuantizeLinear", "DequantizeLinear", "QLinearConv"}
_TELLING = RAGGED | QUANTISED | {"Conv", "TopK", "GridSample", "RoiAlign", "Exp", "Softmax"}
# An entry of a tensor's external_data: the key "location", then the value's tag and length.
_LOCATION = re.compile(rb"\x0a\x08location\x12([\x01-\x7f]|[\x80-\xff][\x01-\x07])")


@dataclass(frozen=True)
class GraphFile:
    sha256: str  # of the file itself
    operators: frozenset[str]  # the telling ones, subgraphs included
    external: Mapping[str, str]  # the SHA-256 of each file of weights that it refers to


def describe_file(path: Path) -> GraphFile:
    try:
        if not path.stat().st_size:
            raise ModelError(f"{path} is empty, not an ONNX model")
        digest, operators, locations = _remembered(path, _scan)
        external = {}
        for name in locations:
            if PurePath(name).anchor or ".." in PurePath(name).parts:
                raise ModelError(f"{path} refers to weights outside its folder ({name}), which is not allowed")
            if not (path.parent / name).is_file():
                raise ModelError(f"{path} keeps its weights in {name}, which is missing; put that file beside it")
            external[name] = _remembered(path.parent / name, sha256_of)
    except OSError as error:
        raise ModelError(f"cannot read {error.filename or path}: {error.strerror}") from error
    return GraphFile(digest, frozenset(operators), external)


def _remembered(path: Path, examine: Callable[[Path], Any]) -> Any:
    status = path.stat()
    key = [
        str(path.resolve()),
        status.st_size,
        status.st_mtime_ns,
        status.st_ctime_ns,
        examine.__name__,
        *sorted(_TELLING),
    ]
    if (known := cache.recall("files", key)) is None:
        known = examine(path)
        # Within one tick of the file system's clock, another write would leave the same times.
        if time.time() - max(status.st_mtime, status.st_ctime) > 2:
            cache.remember("files", key, known)
    return known


def weight_files(path: Path) -> list[str]:
    """Return the names of the files in which a model keeps its weights."""
    return _scan(path)[2] if path.stat().st_size else []


def _scan(path: Path) -> tuple[str, list[str], list[str]]:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        operators = [name for name in _TELLING if content.find(_as_op_type(name)) >= 0]
        spans = [(found.end(), found[1]) for found in _LOCATION.finditer(content)]
        names = {content[at : at + (size[0] & 127) + 128 * sum(size[1:])] for at, size in spans}
    return sha256_of(path), operators, sorted(name.decode(errors="replace") for name in names)


def _as_op_type(name: str) -> bytes:
    """Return the name as protobuf stores field 4 of a node: tag, length, text."""
    return bytes([4 << 3 | 2, len(name)]) + name.encode()
