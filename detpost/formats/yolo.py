"""YOLO's text labels: a class id and a box's centre and size as fractions of the picture."""

from collections.abc import Mapping

import numpy as np
import yaml

from detpost.core.labels import MAX_CLASSES
from detpost.core.record import Record
from detpost.core.text import escape
from detpost.errors import FormatError

LABELS, NAMES, DATA = "labels", "classes.txt", "data.yaml"


def label_text(record: Record, scores: bool = False) -> str:
    found = record.detections
    if not len(found):
        return ""
    if not (record.width and record.height):
        raise FormatError(f'{record.title} has no "width" and "height", which YOLO labels are fractions of')
    # Trainers discard a whole picture for one value outside 0..1.
    corners = np.clip(found.boxes / ([record.width, record.height] * 2), 0, 1)
    cxcywh = np.hstack([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]])
    return "".join(
        " ".join([str(class_id), *(f"{value:.6f}" for value in box), *([f"{score:g}"] if scores else [])]) + "\n"
        for class_id, box, score in zip(found.class_ids.tolist(), cxcywh.tolist(), found.scores.tolist(), strict=True)
    )


def names_text(names: Mapping[int, str]) -> str:
    return "".join(f"{name}\n" for name in _by_position(names))


def data_text(names: Mapping[int, str]) -> str:
    listed = _by_position(names)
    data = {"train": "images", "val": "images", "nc": len(listed), "names": dict(enumerate(listed))}
    return str(yaml.safe_dump(data, sort_keys=False, allow_unicode=True))


def _by_position(names: Mapping[int, str]) -> list[str]:
    """Readers skip blank lines, which would shift every later class, so a gap is named by its id."""
    count = max(names, default=-1) + 1
    if count > MAX_CLASSES:
        raise FormatError(f"class id {count - 1:,} is too high for a names file, which holds {MAX_CLASSES:,} at most")
    return [escape(names.get(class_id, "")).strip() or str(class_id) for class_id in range(count)]
