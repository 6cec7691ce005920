"""Users' text in files and in line-based output."""

import codecs
import re
from collections.abc import Sequence
from pathlib import Path

from detpost.errors import FormatError

# Controls, line separators, direction overrides, and the surrogates that stand for bytes which are not UTF-8.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SHORT = {"\n": "\\n", "\r": "\\r", "\t": "\\t"}


def escape(text: str) -> str:
    """Make text safe as part of one printed line."""
    return _UNSAFE.sub(_escaped, text)


def _escaped(match: re.Match[str]) -> str:
    code = ord(match[0])
    if 0xDC80 <= code <= 0xDCFF:
        return f"\\x{code - 0xDC00:02x}"
    return _SHORT.get(match[0]) or (f"\\x{code:02x}" if code < 0x80 else f"\\u{code:04x}")


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def aligned_table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Lay out rows with the first column to the left and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]


def read_text(path: Path, most_bytes: int, errors: str = "strict") -> str:
    """Read UTF-8, or UTF-16 with its byte-order mark as PowerShell writes it, with any line ends."""
    content = bytearray()
    try:
        with path.open("rb") as file:
            size = path.stat().st_size  # 0 for a pipe
            # In pieces, since read(n) claims n bytes of memory however short the file is.
            while max(size, len(content)) <= most_bytes and (piece := file.read(2**18)):
                content += piece
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror}") from error
    if max(size, len(content)) > most_bytes:
        raise FormatError(f"{path} is larger than {most_bytes // 2**20} MiB, the limit for this kind of file")
    try:
        text = content.decode(
            "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig", errors
        )
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise FormatError(f"{path}, line {line}: this is not UTF-8 text; save the file as UTF-8") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")
