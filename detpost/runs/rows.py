"""What the readers share: from one row a box to records."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, TypeAlias

import numpy as np
from msgspec import Meta

from detpost.core.detections import Detections, Floats, Ints
from detpost.core.record import Record

MAX_TEXT_BYTES = 2**30
MAX_NUMBER = 1e15
MAX_ID = 2**31 - 1
Finite: TypeAlias = Annotated[float, Meta(ge=-MAX_NUMBER, le=MAX_NUMBER)]
ClassId: TypeAlias = Annotated[int, Meta(ge=0, le=MAX_ID)]

_FRAME = re.compile(
    r"(.+\.(?:mp4|m4v|mov|mkv|avi|webm|mpe?g|m2?ts|ts|wmv|flv|3gp|ogv)|(?>.+?://).+)#([0-9]{1,9})", re.I
)
_FEWEST_TO_JUDGE = 20


def titled(title: str, width: int = 0, height: int = 0, error: str | None = None) -> Record:
    """Return a record without boxes; "clip.mp4#12" is a video's frame."""
    if match := _FRAME.fullmatch(title):
        return Record(match[1], width, height, error=error, frame=int(match[2]))
    return Record(title, width, height, error=error)


def filled(
    blanks: Sequence[Record], owners: Ints, boxes: Floats, scores: Floats, class_ids: Ints, names: Mapping[int, str]
) -> list[Record]:
    """Give each row to the record that `owners` points at, keeping the rows' order."""
    order = np.argsort(owners, kind="stable")
    boxes, scores, class_ids = boxes[order], scores[order, None], class_ids[order, None]
    ends = np.searchsorted(owners[order], np.arange(len(blanks) + 1)).tolist()
    records = []
    for one, start, end in zip(blanks, ends, ends[1:], strict=False):
        found = Detections(boxes[start:end], class_ids[start:end], scores[start:end], names)
        records.append(Record(one.image, one.width, one.height, found, one.below, one.error, one.frame))
    return sorted(records, key=lambda record: record.key)


def numbered(labels: Sequence[str]) -> tuple[dict[str, int], dict[int, str]]:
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


def from_centres(cxcywh: Floats) -> Floats:
    return np.hstack([cxcywh[:, :2] - cxcywh[:, 2:] / 2, cxcywh[:, :2] + cxcywh[:, 2:] / 2])


def reason_of(error: Exception) -> str:
    """Put msgspec's complaint in plainer words."""
    return re.sub(r"Expected float [<>]= \S+", "Expected a finite number", str(error).replace("`", ""))
