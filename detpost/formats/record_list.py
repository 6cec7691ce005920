"""A run's records as one JSON list, as `jq -s` or `json.dump` saves them.

Read as a script's JSON, they would lose what they say of their gaps, such as the classes that were searched.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from detpost.core.documents import json_errors
from detpost.core.text import read_text, tidy_label
from detpost.data.coverage import Coverage
from detpost.data.dataset import Dataset
from detpost.errors import FormatError
from detpost.formats.reading import MAX_TEXT_BYTES, ReadRequest, has_keys, has_list
from detpost.formats.run import in_memory
from detpost.runs.records import checked_fields, record_from


def sniff(request: ReadRequest) -> list[Path]:
    head = request.head
    is_list = head.startswith("[") and has_keys(head, "image", "detections") and has_list(head, "below|also")
    return [request.path] if is_list else []


def read(request: ReadRequest, _files: Sequence[Path]) -> Dataset:
    with json_errors(request.path):
        entries = json.loads(read_text(request.path, MAX_TEXT_BYTES))
    records = []
    for number, entry in enumerate(entries, 1):
        try:
            records.append(record_from(checked_fields(entry)))
        except ValueError as error:
            raise FormatError(f"{request.path}, entry {number}: {error}") from error
    limits = [frozenset(record.searched) for record in records if record.searched is not None]
    coverage = Coverage(searched=frozenset.intersection(*limits) if limits else None)
    dataset = in_memory(Dataset(request.path, "records", records, coverage=coverage))
    names = {class_id: tidy_label(name) for class_id, name in dataset.names.items()}
    return replace(dataset, names=names).with_detections(lambda found: replace(found, names=names))
