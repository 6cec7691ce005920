"""CSV that a spreadsheet opens as it is meant: in UTF-8, and with text that stays text."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

from detpost.core.text import escape

_FORMULA_STARTS = ("=", "+", "-", "@", "'")


def csv_text(columns: Sequence[str], parts: Iterable[Iterable[Sequence[object]]]) -> Iterator[str]:
    """Yield the header, then each part's rows."""
    # Without the byte-order mark, Excel reads the file in a local code page.
    yield "\ufeff" + ",".join(columns) + "\r\n"
    for rows in parts:
        yield "".join(cells(row) + "\r\n" for row in rows)


def cells(values: Iterable[object]) -> str:
    """Return a row, or a part of one, without a line end."""
    return ",".join(map(_field, values))


repeated_cells = lru_cache(4096)(cells)  # for tuples that come again and again, such as a class with a small count


def _field(value: object) -> str:
    """Quote all text and nothing else, which the csv module does only from Python 3.12."""
    if not isinstance(value, str):
        return "" if value is None else str(value)
    text = escape(value)
    if text.lstrip().startswith(_FORMULA_STARTS):
        text = f"'{text}"
    return '"' + text.replace('"', '""') + '"'


def plain_cell(text: str) -> str:
    """Remove the mark that kept a cell from being taken for a formula."""
    return text[1:] if text.startswith("'") and text[1:].lstrip().startswith(_FORMULA_STARTS) else text
