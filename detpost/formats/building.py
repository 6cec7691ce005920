"""Build records and datasets from what a reader has found."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from detpost.arrays import Floats, Ints
from detpost.core.detections import Detections
from detpost.core.joining import split_title
from detpost.core.record import Record
from detpost.core.text import tidy_label
from detpost.errors import FormatError
from detpost.formats.reading import ReadRequest, parse_points
from detpost.shapes.geometry import NO_GEOMETRY, Annotations, Geometry

_FEWEST_TO_JUDGE = 20


def blank_record(title: str, width: int = 0, height: int = 0, error: str | None = None) -> Record:
    """Return a record without boxes; "clip.mp4#12" is a video's frame."""
    image, frame = split_title(title)
    return Record(image, width, height, error=error, frame=frame)


def fill_records(blanks: Sequence[Record], owners: Ints, found: Detections) -> list[Record]:
    """Give each box to the record that `owners` points at, keeping the boxes' order."""
    order = np.argsort(owners, kind="stable")
    found = found[order]
    ends = np.searchsorted(owners[order], np.arange(len(blanks) + 1)).tolist()
    return [
        replace(blank, detections=found[start:end]) for blank, (start, end) in zip(blanks, pairwise(ends), strict=True)
    ]


def annotated(found: Detections, geometry: Sequence[Geometry], **columns: Any) -> Detections:
    """Add the boxes' geometry and the other columns of `Annotations`, unless there is nothing to add."""
    if not columns and all(shapes is NO_GEOMETRY or shapes.is_empty for shapes in geometry):
        return found
    return replace(found, annotations=Annotations.of(geometry, **columns))


def number_labels(labels: Iterable[str]) -> tuple[dict[str, int], dict[int, str]]:
    """Return each label's id, and the names. There are no names if all labels are ids; otherwise ids are made up."""
    tidy = {label: unicodedata.normalize("NFC", label) for label in set(labels)}
    places = {name: index for index, name in enumerate(sorted(set(tidy.values())))}
    if all(re.fullmatch("0|[1-9][0-9]{0,8}", name) for name in places):
        return {label: int(name) for label, name in tidy.items()}, {}
    return {label: places[name] for label, name in tidy.items()}, dict(enumerate(places))


def real_names(names: Mapping[int, str], first_id: int = 0) -> dict[int, str]:
    """Return no names if each is only its id, as a class without a name is labelled. Beside "A", "0" is a name."""
    named = {class_id: tidy_label(name) for class_id, name in names.items() if name}
    return {} if all(name == str(class_id - first_id) for class_id, name in named.items()) else named


def step_of(values: Floats, coarser: Sequence[float], usual: float) -> float:
    """Return the first step that all values are multiples of. A few round numbers prove nothing."""
    if values.size >= _FEWEST_TO_JUDGE:
        for step in coarser:
            if _are_whole(values.ravel()[:64] / step) and _are_whole(values / step):
                return step
    return usual


def _are_whole(values: Floats) -> bool:
    return bool(np.abs(values - np.rint(values)).max() < 1e-6)


def score_step_of(scores: Floats) -> float:
    return step_of(scores, (0.01, 0.001), 0.0001)


def sigmas_of(stated: Iterable[Any], request: ReadRequest, path: Path) -> tuple[float, ...]:
    """Return the keypoints' sigmas, if all the lists that a file has agree."""
    try:
        lists = {tuple(parse_points(given, 1, "sigmas").ravel().tolist()) for given in stated if given}
    except FormatError:
        lists = {(0.0,)}
    if len(lists) > 1 or any(min(sigmas) <= 0 for sigmas in lists):
        request.notes.add("file", "whose sigmas are not one list of numbers above 0, read without them", path)
        return ()
    return lists.pop() if lists else ()
