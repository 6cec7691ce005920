"""detpost's own run folder, or a detections.jsonl on its own."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from detpost.core.text import tidy_label
from detpost.data.coverage import Coverage
from detpost.data.dataset import Dataset
from detpost.errors import FormatError
from detpost.formats.reading import HEAD_BYTES, ReadRequest, has_keys, has_list, looks_like_coco
from detpost.runs.records import parse_record
from detpost.runs.report import report_block
from detpost.runs.run import HEADER, RECORDS, REPORT, read_run


def sniff(request: ReadRequest) -> list[Path]:
    path = request.path
    if request.is_folder:
        is_run = (path / RECORDS).exists() or (path / HEADER).exists()
    elif path.name in (HEADER, RECORDS) and path.with_name(HEADER).exists() and path.with_name(RECORDS).exists():
        is_run = True
    else:
        is_run = _holds_records(path, request.head)
    return [path] if is_run else []


def _holds_records(path: Path, head: str) -> bool:
    """Tell our own records from a script's JSON Lines, which may share their name and keys."""
    if not head:
        return path.suffix == ".jsonl"
    if not head.startswith("{") or looks_like_coco(head):
        return False
    if has_list(head, "below|also") or (path.name == HEADER and has_keys(head, "format")):
        return True
    if has_keys(head, "image", "detections", "box", "class_id", "mask|keypoints|rotated"):
        return True  # read as a script's, a malformed shape would be dropped in silence
    lines = head.split("\n")
    if len(lines) == 1 and len(head) > HEAD_BYTES // 2:  # too long a line to try
        return path.suffix == ".jsonl" and head.startswith('{"image":')
    first_with_boxes = next((line for line in lines if re.search(r"\[\s*\{", line)), lines[0])
    try:
        parse_record(first_with_boxes.encode())
    except ValueError:
        return False
    return True


def read(request: ReadRequest, _files: Sequence[Path]) -> Dataset:
    """Open the run. Its records are streamed, and its names are those of the header."""
    run = read_run(request.path)
    return Dataset(
        request.path,
        "run folder" if run.header else "records",
        run,
        run.names,
        Coverage.of_run(run),
        run.header,
        bare_ids=bool(run.header),
        further_are_detections=run.labels_are_detections,
    )


def is_report_of_run(path: Path) -> bool:
    """Tell whether a file is the report of the run that it lies in, and has not been edited."""
    if path.name != REPORT or not path.with_name(HEADER).is_file():
        return False
    with suppress(OSError, UnicodeError, FormatError), path.open(encoding="utf-8") as report:
        run = read_run(path.parent)
        blocks = (report_block(record, run.info.report_shapes) for record in run)
        return all(report.read(len(block)) == block for block in blocks) and not report.read(1)
    return False


def has_gaps_beyond_report(folder: Path) -> bool:
    """Tell whether a run is tracked, or may lack boxes in ways that its report does not show."""
    run = read_run(folder)
    coverage = Coverage.of_run(run)
    if run.info.tracked or not coverage.finished or coverage.searched is not None or coverage.every > 1:
        return True
    return any(record.error is None and coverage.record_gap(record) is not None for record in run)


def in_memory(dataset: Dataset) -> Dataset:
    """Read all of a run's records, and add the class names that only they have."""
    records = sorted(dataset, key=lambda record: record.key)
    names: dict[int, str] = {}
    numbered: dict[int, str] = {}
    for record in records:
        for class_id, name in (*record.detections.names.items(), *record.below.names.items()):
            if name == str(class_id):
                numbered[class_id] = name
            elif names.setdefault(class_id, name) != name and tidy_label(names[class_id]) != tidy_label(name):
                both = f"{names[class_id]!r}, and {name!r} in {record.title}"
                raise FormatError(f"{dataset.path}: class {class_id} is called {both}; an id can have only one label")
    names = {**dataset.names, **names}
    return replace(dataset, records=records, names=numbered | names if names else {})
