"""A run's records as columns, and as a summary for a notebook."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from detpost.core.detections import EDGES
from detpost.core.record import Record
from detpost.core.text import counted, html_table

COLUMNS = ("image", "label", "class_id", "score", *EDGES, "width", "height", "frame", "time")


def box_columns(records: Iterable[Record]) -> dict[str, list[Any]]:
    columns: dict[str, list[Any]] = {name: [] for name in COLUMNS}
    for record in records:
        found = record.detections
        own = found.labels, found.class_ids.tolist(), found.scores.tolist(), *found.boxes.T.tolist()
        shared = record.image, record.width, record.height, record.frame, record.time
        image, *rest = ([value] * len(found) for value in shared)
        for column, values in zip(columns.values(), (image, *own, *rest), strict=True):
            column += values
    return columns


def summary_html(title: str, records: Iterable[Record]) -> str:
    totals: Counter[str] = Counter()
    boxes: Counter[str] = Counter()
    for record in records:
        totals.update(images=1, failed=record.error is not None)
        boxes.update(record.detections.labels)
    failed = f" ({totals['failed']:,} failed)" * bool(totals["failed"])
    scope = f"{counted(totals['images'], 'image')}{failed}, {counted(boxes.total(), 'box', 'boxes')}"
    return html_table([title, scope], [("class", "boxes"), *boxes.most_common()])
