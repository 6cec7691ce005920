"""What a model's file tells without being parsed: importing `onnx` would double the time to a first result."""

import mmap
from dataclasses import dataclass
from pathlib import Path

from detpost.core import cache
from detpost.core.files import sha256_of
from detpost.errors import ModelError

# Their outputs' sizes depend on the picture.
RAGGED = frozenset({"NonMaxSuppression", "NonZero", "Compress", "Loop", "If", "Unique"})
# They take their scale from the whole batch, so a picture's result would depend on its batch mates.
BATCH_WIDE = frozenset({"DynamicQuantizeLinear", "DynamicQuantizeMatMul"})
QUANTISED = BATCH_WIDE | {"QuantizeLinear", "DequantizeLinear", "QLinearConv"}
_TELLING = RAGGED | QUANTISED | {"TopK", "GridSample", "RoiAlign", "Exp", "Softmax"}


@dataclass(frozen=True)
class GraphFile:
    sha256: str
    operators: frozenset[str]  # the telling ones, subgraphs included


def describe_file(path: Path) -> GraphFile:
    try:
        status = path.stat()
        if not status.st_size:
            raise ModelError(f"{path} is empty, not an ONNX model")
        key = [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns, sorted(_TELLING)]
        if known := cache.recall("files", key):
            return GraphFile(known[0], frozenset(known[1]))
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            operators = [name for name in _TELLING if content.find(_as_op_type(name)) >= 0]
        digest = sha256_of(path)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    cache.remember("files", key, [digest, operators])
    return GraphFile(digest, frozenset(operators))


def _as_op_type(name: str) -> bytes:
    """Return the name as protobuf stores field 4 of a node: tag, length, text."""
    return bytes([4 << 3 | 2, len(name)]) + name.encode()
