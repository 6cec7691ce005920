"""Detections from a file of any format, with what that format can and cannot tell."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from detpost.core.detections import Detections, Floats, Ints
from detpost.core.record import Record
from detpost.core.suffixes import is_video
from detpost.errors import FormatError
from detpost.runs.header import RunHeader, parse_header
from detpost.runs.run import Run

MAX_TEXT_BYTES = 2**30
_FRAME = re.compile(r"(.+)#([0-9]{1,9})")
_FEWEST_TO_JUDGE = 20


@dataclass(frozen=True, eq=False)
class Results:
    path: Path  # as the user gave it
    format: str  # in words, such as "COCO results"
    records: list[Record]
    names: Mapping[int, str] = field(default_factory=dict)  # empty if the classes have only ids
    has_ids: bool = True  # False where the format has only names, so that the ids are made up
    has_scores: bool = True  # if not, every score is 1
    header: Mapping[str, Any] = field(default_factory=dict)  # run.json
    conf: float | None = None
    floor: float | None = None
    box_step: float = 0.01  # an edge is off by half of this at most, in the boxes' own units
    score_step: float = 0.0001
    fractions: bool = False  # boxes are fractions of the image, whose size is not known
    clipped: bool = True  # boxes end at the image's edges
    lists_empty: bool = True  # an image without boxes has a record too
    flat_labels: bool = False  # a box's further labels stand as boxes of their own
    further_are_detections: bool = False  # they went through NMS, or the model needs none
    source_root: Path | None = None  # the folder that the keys are relative to

    @cached_property
    def info(self) -> RunHeader:
        return parse_header(self.header)


def from_run(path: Path, run: Run) -> Results:
    names: dict[int, str] = {}
    for record in run.records:
        for found in (record.detections, record.below):
            # A class without a name is labelled with its id.
            for class_id, name in found.names.items():
                if name != str(class_id) and names.setdefault(class_id, name) != name:
                    both = f"{names[class_id]!r}, and {name!r} in {record.title}"
                    raise FormatError(f"{run.path}: class {class_id} is called {both}; an id can have only one label")
    return Results(
        path,
        "run folder" if run.header else "records",
        run.records,
        run.names | names,
        header=run.header,
        conf=run.info.settings.conf,
        floor=run.info.settings.floor,
        further_are_detections=run.labels_are_detections,
        source_root=run.source_root,
    )


def blank_record(title: str, width: int = 0, height: int = 0, error: str | None = None) -> Record:
    """Return a record without boxes; "clip.mp4#12" is a video's frame."""
    if (match := _FRAME.fullmatch(title)) and (is_video(match[1]) or "://" in match[1]):
        return Record(match[1], width, height, error=error, frame=int(match[2]))
    return Record(title, width, height, error=error)


def fill_records(
    blanks: Sequence[Record], owners: Ints, boxes: Floats, scores: Floats, class_ids: Ints, names: Mapping[int, str]
) -> list[Record]:
    """Give each row to the record that `owners` points at, keeping the rows' order."""
    order = np.argsort(owners, kind="stable")
    boxes, scores, class_ids = boxes[order], scores[order, None], class_ids[order, None]
    ends = np.searchsorted(owners[order], np.arange(len(blanks) + 1)).tolist()
    records = []
    for blank, start, end in zip(blanks, ends, ends[1:], strict=False):
        found = Detections(boxes[start:end], class_ids[start:end], scores[start:end], names)
        records.append(Record(blank.image, blank.width, blank.height, found, blank.below, blank.error, blank.frame))
    return sorted(records, key=lambda record: record.key)


def number_labels(labels: Sequence[str]) -> tuple[dict[str, int], dict[int, str]]:
    """Return each label's id, and the names. There are no names if all labels are ids; otherwise ids are made up."""
    distinct = sorted(set(labels))
    if all(re.fullmatch("0|[1-9][0-9]{0,8}", label) for label in distinct):
        return {label: int(label) for label in distinct}, {}
    return {label: index for index, label in enumerate(distinct)}, dict(enumerate(distinct))


def step_of(values: Floats, coarser: Sequence[float], usual: float) -> float:
    """Return the first step that all values are multiples of. A few round numbers prove nothing."""
    if values.size >= _FEWEST_TO_JUDGE:
        for step in coarser:
            parts = (values.ravel()[:64] / step, values / step)
            if all(np.abs(part - np.rint(part)).max() < 1e-6 for part in parts):
                return step
    return usual
