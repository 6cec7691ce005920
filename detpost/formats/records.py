"""detections.jsonl: one record a line."""

import json
from typing import Any

import numpy as np

from detpost.core.detections import BOX_DECIMALS, Detections
from detpost.core.record import Record


def as_stored(found: Detections) -> Detections:
    """Round as the file does, and sort by the rounded values, so that reading it back changes nothing."""
    scores = found.top_scores.astype(np.float64)
    # Four significant digits: at a threshold of 0.001, four decimals would tie so many scores that AP moved.
    unit = 10.0 ** np.clip(3 - np.floor(np.log10(np.maximum(scores, 1e-18))), 4, 21)
    boxes = np.round(found.boxes.astype(np.float64), BOX_DECIMALS)
    rounded = np.rint(scores * unit) / unit
    return Detections(boxes, found.top_classes, rounded, found.names, found.capped, found.invalid).in_report_order()


def record_line(record: Record) -> str:
    """Return the record as JSON, without a line end. It is ASCII, so that any name survives any pipe."""
    fields: dict[str, Any] = {"image": record.image}
    if record.error is not None:
        return json.dumps(fields | {"error": record.error})
    found = record.detections
    fields |= {"width": record.width, "height": record.height}
    fields |= {"detections": _entries(found), "below": _entries(record.below)}
    if found.capped:
        fields["capped"] = True
    if found.invalid:
        fields["invalid"] = found.invalid
    return json.dumps(fields)


def _entries(found: Detections) -> list[dict[str, Any]]:
    entries = []
    for box, classes, scores in zip(
        found.boxes.tolist(), found.top_classes.tolist(), found.top_scores.tolist(), strict=True
    ):
        best, *also = (
            {"class_id": class_id, "label": found.label(class_id), "score": score}
            for rank, (class_id, score) in enumerate(zip(classes, scores, strict=True))
            if class_id >= 0 or not rank
        )
        entries.append({"box": box, **best, "also": also})
    return entries
