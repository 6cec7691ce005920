"""Bring the records of 0.1.0 up to date. That release did not note when a model had no room for further boxes."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from detpost.core.files import atomic_writer
from detpost.core.record import Record
from detpost.postprocessing.limits import cut_off_score
from detpost.runs.header import RunHeader
from detpost.runs.records import parse_record, record_line

# Its runs do not state the model's limit either, so any of the usual ones may be it.
_USUAL_LIMITS = frozenset({10, 20, 25, 30, 40, 50, 100, 200, 300})


def migrated(record: Record, header: RunHeader) -> Record:
    """Mark a record as cut off if it has as many boxes as a usual limit allows, in all or of one class."""
    found = record.detections
    if record.error is not None or found.capped or found.cut_off_at:
        return record
    # A model spends a slot on each label of a box.
    parts = found, record.below
    scores = np.concatenate([part.top_scores[part.top_classes >= 0] for part in parts])
    class_ids = np.concatenate([part.top_classes[part.top_classes >= 0] for part in parts])
    weakest = cut_off_score(scores, class_ids, _USUAL_LIMITS, classes=None if header.baked.nms else ())
    if not weakest:
        return record
    return replace(record, detections=replace(found, capped=weakest > (header.settings.conf or 0), cut_off_at=weakest))


def migrate_file(records: Path, header: RunHeader, scratch: Path) -> None:
    """Store the marks, before a continued run gets a header that no longer shows which release made its records."""
    with records.open("rb") as old:
        if all(_migrated_line(line, header) == line for line in old):
            return
    with atomic_writer(records, scratch) as new, records.open("rb") as old:
        for line in old:
            new.write(_migrated_line(line, header))


def _migrated_line(line: bytes, header: RunHeader) -> bytes:
    with suppress(ValueError):  # the journal deals with a damaged or unfinished line
        record = parse_record(line)
        marked = migrated(record, header)
        if marked is not record and line.endswith(b"\n"):
            return record_line(marked).encode() + b"\n"
    return line
