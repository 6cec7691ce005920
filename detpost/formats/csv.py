"""A table with a row for each box, and one for each image that has none: written and read."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from detpost.core.detections import EDGES
from detpost.core.documents import MAX_ID
from detpost.core.record import Record
from detpost.core.text import escape, read_text
from detpost.errors import FormatError
from detpost.formats.truth import parse_number
from detpost.runs.results import MAX_TEXT_BYTES, Results, fill_records, real_names, step_of

COLUMNS = "image frame width height status class_id label score left top right bottom error"
_NEEDED = {"image", "class_id", "score", *EDGES}
_FORMULA = ("=", "+", "-", "@", "'")


def table_text(records: Iterable[Record]) -> Iterator[str]:
    # Without the byte-order mark, Excel reads the file in a local code page.
    yield "\ufeff" + COLUMNS.replace(" ", ",") + "\r\n"
    for record in records:
        yield "".join(",".join(map(_field, row)) + "\r\n" for row in _rows(record))


def _field(value: object) -> str:
    """Quote all text and nothing else, which the csv module does only from Python 3.12."""
    if isinstance(value, str):
        return '"' + value.replace('"', '""') + '"'
    return "" if value is None else str(value)


def _rows(record: Record) -> Iterator[Sequence[object]]:
    found, image, no_box = record.detections, (_cell(record.image), record.frame), [None] * 7
    if record.error is not None:
        yield *image, None, None, "failed", *no_box, _cell(record.error)
    elif not len(found):
        yield *image, record.width, record.height, "nothing found", *no_box, None
    rows = zip(found.class_ids.tolist(), found.labels, found.scores.tolist(), found.boxes.tolist(), strict=True)
    for class_id, label, score, box in rows:
        yield *image, record.width, record.height, "found", class_id, _cell(label), score, *box, None


def _cell(text: str) -> str:
    """Keep a spreadsheet from taking text for a formula."""
    text = escape(text)
    return f"'{text}" if text.lstrip().startswith(_FORMULA) else text


def _uncelled(text: str) -> str:
    return text[1:] if text.startswith("'") and text[1:].lstrip().startswith(_FORMULA) else text


def separator_of(text: str) -> str | None:
    """Return the separator, if the text starts with our table's header. A spreadsheet may have saved it again."""
    header = text.lstrip().partition("\n")[0].lower()
    return next((mark for mark in ",;\t" if {name.strip('" ') for name in header.split(mark)} >= _NEEDED), None)


def read_csv(path: Path, separator: str) -> Results:
    blanks: dict[tuple[str, int | None], tuple[int, Record]] = {}
    names: dict[int, str] = {}
    rows = []
    for place, row in _read_rows(path, separator):
        if not (image := _uncelled(row["image"])):
            raise FormatError(f"{place}: this row names no image")
        frame, width, height = (_whole(row, name, place) for name in ("frame", "width", "height"))
        error = _uncelled(row.get("error", "")) if row.get("status", "").strip().lower() == "failed" else None
        blank = Record(image, width or 0, height or 0, error=error, frame=frame)
        owner, _ = blanks.setdefault((image, frame), (len(blanks), blank))
        if not any(row[name].strip() for name in _NEEDED - {"image"}):
            continue
        if (class_id := _whole(row, "class_id", place)) is None:
            raise FormatError(f"{place}: this box has no class_id")
        label = _uncelled(row.get("label", "")) or str(class_id)
        if names.setdefault(class_id, label) != label:
            raise FormatError(f"{place}: class {class_id} is called both {names[class_id][:40]!r} and {label[:40]!r}")
        score, left, top, right, bottom = (_number(row, name, place) for name in ("score", *EDGES))
        if not 0 <= score <= 1 or right < left or bottom < top:
            raise FormatError(f"{place}: expected a score from 0 to 1, and left and top before right and bottom")
        rows.append([owner, class_id, score, left, top, right, bottom])
    table, names = np.array(rows, float).reshape(-1, 7), real_names(names)
    owners, class_ids = table[:, :2].astype(int).T
    return Results(
        path,
        "CSV",
        fill_records([blank for _, blank in blanks.values()], owners, table[:, 3:], table[:, 2], class_ids, names),
        names,
        box_step=step_of(table[:, 3:], (1, 0.1), 0.01),
        score_step=step_of(table[:, 2], (0.01, 0.001), 0.0001),
        flat_labels=True,
    )


def _read_rows(path: Path, separator: str) -> Iterator[tuple[str, dict[str, str]]]:
    text = io.StringIO(read_text(path, MAX_TEXT_BYTES))
    reader, header = csv.reader(text, delimiter=separator, skipinitialspace=True), list[str]()
    try:
        for cells in reader:
            place = f"{path}, line {reader.line_num}"
            if not "".join(cells).strip():
                continue
            if not header:
                header = [name.strip().lower() for name in cells]
            if "".join(cells[len(header) :]).strip() or not set(header[: len(cells)]) >= _NEEDED:
                raise FormatError(f"{place}: expected the header's {len(header)} columns, found {len(cells)}")
            if [cell.strip().lower() for cell in cells] != header:  # which repeats in files joined end to end
                yield place, dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise FormatError(f"{path}, line {reader.line_num}: this is not valid CSV ({error})") from error


def _number(row: dict[str, str], name: str, place: str) -> float:
    # A decimal comma; in 1,234 it could as well part thousands, which is refused.
    text = row[name].strip()
    return parse_number(text if re.fullmatch("[1-9][0-9]*,[0-9]{3}", text) else text.replace(",", "."), name, place)


def _whole(row: dict[str, str], name: str, place: str) -> int | None:
    if not row.get(name, "").strip():
        return None
    if not 0 <= (value := _number(row, name, place)) <= MAX_ID or not value.is_integer():
        raise FormatError(f"{place}: {name} must be a whole number from 0, found {value:g}")
    return int(value)
