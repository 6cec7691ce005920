"""Detections from a file of any format, with what that format can and cannot tell."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from detpost.core.record import Record
from detpost.errors import FormatError
from detpost.runs.run import Run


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
    fractions: bool = False  # boxes are fractions of the picture, whose size is not known
    clipped: bool = True  # boxes end at the picture's edges
    lists_empty: bool = True  # a picture without boxes has a record too
    flat_labels: bool = False  # a box's further labels stand as boxes of their own
    further_are_detections: bool = False  # they went through NMS, or the model needs none
    source_root: Path | None = None  # the folder that the keys are relative to

    def section(self, name: str) -> dict[str, Any]:
        section = self.header.get(name)
        return section if isinstance(section, dict) else {}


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
        conf=run.threshold("conf"),
        floor=run.threshold("floor"),
        further_are_detections=run.labels_are_detections,
        source_root=run.source_root,
    )
