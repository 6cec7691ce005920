"""Scan a model's file without parsing it, since importing `onnx` would double the time to a first result."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath

from msgspec import Struct

from detpost.core import cache
from detpost.core.files import cache_folder
from detpost.core.text import first_few
from detpost.errors import ModelError

# Their outputs' sizes depend on the image.
RAGGED = frozenset({"NonMaxSuppression", "NonZero", "Compress", "Loop", "If", "Unique"})
# They take their scale from the whole batch, so an image's result would depend on the others in its batch.
BATCH_WIDE = frozenset({"DynamicQuantizeLinear", "DynamicQuantizeMatMul"})
QUANTISED = BATCH_WIDE | {"QuantizeLinear", "DequantizeLinear", "QLinearConv"}
NESTING = frozenset({"If", "Loop", "Scan", "SequenceMap"})  # they hold graphs
_SCANNED = RAGGED | QUANTISED | NESTING | {"Conv", "TopK", "GridSample", "RoiAlign", "Exp", "Softmax"}
# An entry of a tensor's external_data: the key "location", then the value's tag and length.
_LOCATION = re.compile(rb"\x0a\x08location\x12([\x01-\x7f]|[\x80-\xff][\x01-\x07])")
_BLOCK_BYTES = 16 * 2**20
_LONGEST_MATCH = 2048


class GraphFile(Struct, frozen=True):
    sha256: str  # of the file itself
    operators: frozenset[str]  # those of `_SCANNED` that it holds, subgraphs included
    external: Mapping[str, str]  # the SHA-256 of each file of weights that it refers to

    def copy_path(self, kind: str, version: int) -> Path:
        """Return where the cache keeps a converted copy. `version` is that of the conversion."""
        # Retraining can change the weights beside a graph file and leave that file as it was.
        key = " ".join([str(version), self.sha256, *self.external.values()])
        return cache_folder() / kind / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.onnx"


def describe_file(path: Path) -> GraphFile:
    try:
        if not path.stat().st_size:
            raise ModelError(f"{path} is empty, not an ONNX model")
        operators, locations = cache.of_file(path, _scan, *sorted(_SCANNED))
        external = {}
        for name in locations:
            if PurePath(name).anchor or ".." in PurePath(name).parts:
                raise ModelError(f"{path} refers to weights outside its folder ({name}), which is not allowed")
            if not (path.parent / name).is_file():
                raise ModelError(f"{path} keeps its weights in {name}, which is missing; put that file beside it")
            external[name] = cache.file_digest(path.parent / name)
        return GraphFile(cache.file_digest(path), frozenset(operators), external)
    except OSError as error:
        raise ModelError(f"cannot read {error.filename or path}: {error.strerror}") from error


def ensure_unchanged(path: Path, file: GraphFile) -> None:
    """Raise ModelError unless a model and its weights are still those that were described."""
    with suppress(ModelError):
        if describe_file(path) == file:
            return
    what = f"{path} or its weights ({first_few(file.external)})" if file.external else path
    raise ModelError(
        f"{what} changed while in use, and the earlier weights are needed again; "
        "restore them to go on, or start anew with the new ones"
    )


@contextmanager
def unchanged(path: Path, file: GraphFile) -> Iterator[None]:
    """Check after the block that the model is unchanged. If it changed, that error replaces the block's own."""
    try:
        yield
    except Exception:
        ensure_unchanged(path, file)
        raise
    ensure_unchanged(path, file)


def weight_files(path: Path) -> list[str]:
    """Return the names of the files in which a model keeps its weights."""
    return _scan(path)[1]


def _scan(path: Path) -> tuple[list[str], list[str]]:
    """Return the scanned operators that a model holds, and the names of its files of weights."""
    operators: set[str] = set()
    names = set()
    content = b""
    # Read, not mapped: a mapped file that is emptied meanwhile crashes the process.
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            content = content[-_LONGEST_MATCH:] + block
            operators.update([name for name in _SCANNED - operators if _as_op_type(name) in content])
            for found in _LOCATION.finditer(content):
                length = (found[1][0] & 127) + 128 * sum(found[1][1:])  # a varint of one or two bytes
                end = found.end() + length
                if end <= len(content):
                    names.add(content[found.end() : end])
    return sorted(operators), sorted(name.decode(errors="replace") for name in names)


def _as_op_type(name: str) -> bytes:
    """Return the name as protobuf stores field 4 of a node: tag, length, text."""
    return bytes([4 << 3 | 2, len(name)]) + name.encode()
