"""A table with a row for each box, and one for each image that has none."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence

from detpost.core.record import Record
from detpost.core.text import escape

COLUMNS = "image frame width height status class_id label score left top right bottom error"


def table_text(records: Iterable[Record]) -> Iterator[str]:
    # Without the byte-order mark, Excel reads the file in a local code page.
    yield "\ufeff" + COLUMNS.replace(" ", ",") + "\r\n"
    for record in records:
        text = io.StringIO()
        csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(_rows(record))
        yield text.getvalue()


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
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@", "'")) else text
