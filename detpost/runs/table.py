"""A run's records as columns, and as a summary for a notebook."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from detpost.core.boxes import EDGES
from detpost.core.record import Record
from detpost.core.text import counted, html_table
from detpost.errors import log

COLUMNS = (
    "image",
    "label",
    "class_id",
    "score",
    *EDGES,
    "width",
    "height",
    "frame",
    "time",
    "taken",
    "track",
    "interpolated",
)


def box_columns(records: Iterable[Record]) -> dict[str, list[Any]]:
    columns: dict[str, list[Any]] = {name: [] for name in COLUMNS}
    failed = capped = 0
    for record in records:
        found = record.detections
        failed += record.error is not None
        capped += found.capped
        of_boxes = found.to_table()
        of_boxes.setdefault("track", [None] * len(found))
        of_boxes.setdefault("interpolated", [False] * len(found))
        for name, column in columns.items():
            column += of_boxes[name] if name in of_boxes else [getattr(record, name)] * len(found)
    if failed:
        log.warning("%s failed in the run, and the table has no rows for them", counted(failed, "image"))
    if capped:
        log.warning("boxes were cut off in %s of the run, and the table lacks them", counted(capped, "image"))
    return columns


def summary_html(title: str, records: Iterable[Record]) -> str:
    totals: Counter[str] = Counter()
    boxes: Counter[str] = Counter()
    for record in records:
        totals.update(images=1, failed=record.error is not None)
        boxes.update(record.detections.labels)
    failed = f" ({totals['failed']:,} failed)" if totals["failed"] else ""
    scope = f"{counted(totals['images'], 'image')}{failed}, {counted(boxes.total(), 'box', 'boxes')}"
    return html_table([title, scope], [("class", "boxes"), *boxes.most_common()])
