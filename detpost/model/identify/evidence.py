"""What speaks for and against one reading of a model."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from detpost.core.candidates import GRID_CODINGS
from detpost.core.signature import Port, Signature
from detpost.errors import ModelError
from detpost.model.card import Output, Table
from detpost.model.identify.experiment import Sample
from detpost.model.identify.plausible import Findings, examine
from detpost.model.identify.readings import Reading
from detpost.model.layouts import named_columns, read_candidates
from detpost.model.priors import strides_giving

_MARKS = {
    "constant_objectness": "objectness is 1 in every row",
    "gated": "only the objectness keeps empty rows down",
    "corners": "the boxes are ordered corners",
    "offsets": "the box values are no corners",
    "one_class": "the only class is near 1 wherever there is an object",
    "points": "the columns of key points hold pixels",
}


@dataclass(frozen=True)
class Clues:
    """All that is known of a model beside its outputs."""

    signature: Signature | None = None
    metadata: Mapping[str, str] = field(default_factory=dict)
    operators: frozenset[str] = frozenset()
    stated_classes: int | None = None  # by the model itself
    given_classes: int | None = None  # by the user, who may have picked the wrong file
    shapes: Table = field(default_factory=dict)  # what the model or a card states of them


@dataclass(frozen=True)
class Verdict:
    reading: Reading
    findings: Findings
    reasons: dict[str, str]  # by kind of evidence
    weight: tuple[int, ...]  # larger is better, the most trusted kind first

    @property
    def grounded(self) -> bool:
        """Whether more speaks for the reading than that its shapes allow it."""
        return bool(self.reasons.keys() - {"values", "input", "operators", "spelling"})


def fills_for(names: list[str], patterns: Mapping[str, Any]) -> dict[str, Any]:
    def fill(name: str) -> Any:
        return patterns.get(name, next((how for key, how in patterns.items() if _fits(key, name)), None))

    return {name: fill(name) for name in names}


def _fits(pattern: str, text: str) -> bool:
    try:
        return re.fullmatch(pattern, text, re.IGNORECASE | re.DOTALL) is not None
    except re.error:  # a user's card holds plain names
        return False


def judge(reading: Reading, sample: Sample, clues: Clues) -> Verdict:
    try:
        findings = examine(
            read_candidates(reading.output, sample.arrays, sample.size_wh), reading.output, sample.size_wh
        )
    except ModelError as error:
        findings = Findings(impossible=[str(error)])
    if reading.sideways:
        findings.doubts.append(f"there would be {reading.classes} classes")
    match = reading.family.match
    reasons = (
        _from_metadata(reading, clues, findings) | _from_names(reading, clues) | _from_shapes(reading, sample, clues)
    )
    if reading.output.skip and "keypoints" in reading.output.roles and _holds_points(reading, sample):
        findings.marks.add("points")
    if findings.whole_classes:
        reasons["whole"] = "the class column holds whole numbers"
    if match.operators and set(match.operators) <= clues.operators:
        reasons["operators"] = f"the graph holds {', '.join(match.operators)}"
    reasons |= {mark: _MARKS[mark] for mark in match.marks if mark in findings.marks}
    sizes = [port.name for port in clues.signature.other_inputs if _is_size(port)] if clues.signature else []
    if sizes and "extra" not in reasons:
        findings.doubts.append(f"the input {sizes[0]} may change the boxes' units")
    if len(reading.claimed) < len(sample.arrays):
        findings.marks.add("partial")
    if reading.spelled_as_usual:
        reasons["spelling"] = "the usual axes"
    if findings.support:
        reasons["values"] = " and ".join(findings.support)
    if "metadata" not in reasons and "outputs" not in reasons:
        findings.unproven.extend(_unread_boxes(reading, sample))
    # Raw heads with anchors are as wide as any, so the width alone does not say where the boxes end.
    fused = reading.output.levels and len(reading.output.tensors) == 1
    if (
        fused
        and "bins" not in findings.marks
        and not reasons.keys() & {"metadata", "stated_classes", "classes", "one_class"}
    ):
        findings.unproven.append("nothing shows where the boxes end and the scores begin")

    def has(*kinds: str) -> int:
        return sum(kind in reasons for kind in kinds)

    order = [list(sample.arrays).index(tensor.names[0]) for tensor in reading.output.tensors]
    weight = (
        has("metadata"),
        -len(findings.doubts),
        -reading.assumes_anchors,
        len(reading.claimed),
        2 * has("stated_classes", "rows_per_cell", "extra")
        + has("whole", "rows", "constant_objectness", "gated", "offsets", "one_class", "points"),
        2 * has("outputs") + has("input"),
        has("operators"),
        len(findings.support),
        has("classes"),
        int(reading.classes is not None and reading.classes == clues.given_classes),
        int("small_ids" in findings.marks or reading.classes is not None),
        has("spelling"),
        -reading.detours,
        int(order == sorted(order)),
    )
    return Verdict(reading, findings, reasons, weight)


def _is_size(port: Port) -> bool:
    return len(port.shape) in (1, 2) and port.shape != (1,)


def _holds_points(reading: Reading, sample: Sample) -> bool:
    points = named_columns(reading.output, sample.arrays, "keypoints")
    return bool(points.size and np.median(points[0, :, [0, 1, -2, -1]], axis=1).min() > 2)


def _unread_boxes(reading: Reading, sample: Sample) -> list[str]:
    unread = (name for name in sample.arrays if name not in reading.claimed)
    return [
        f"the output {name} looks like the boxes and would be left unread"
        for name in unread
        if sample.arrays[name].shape[-2:] in ((reading.rows, 4), (4, reading.rows))
    ]


def _from_metadata(reading: Reading, clues: Clues, findings: Findings) -> dict[str, str]:
    stated = {key: clues.metadata[key] for key in reading.family.match.metadata if key in clues.metadata}
    against = [key for key, value in stated.items() if not _fits(reading.family.match.metadata[key], value)]
    if against or not stated:
        findings.doubts.extend(f"the metadata says {key}={stated[key][:40]}" for key in against[:1])
        return {}
    return {"metadata": "metadata " + ", ".join(f"{key}={value}" for key, value in stated.items() if len(value) < 40)}


def _from_names(reading: Reading, clues: Clues) -> dict[str, str]:
    match, reasons = reading.family.match, {}
    if reading.named_as_usual:
        reasons["outputs"] = f"outputs named {', '.join(tensor.names[0] for tensor in reading.output.tensors)}"
    if clues.signature is not None:
        image = clues.signature.image
        words = f"{image.name} {image.dtype} {'NHWC' if image.channels_last else 'NCHW'}"
        if match.input and _fits(match.input, words):
            reasons["input"] = f"input {words}"
        others = [port.name for port in clues.signature.other_inputs]
        if others and all(fills_for(others, reading.family.table.get("input", {}).get("extra", {})).values()):
            reasons["extra"] = f"further input {', '.join(others)}"
    return reasons


def _from_shapes(reading: Reading, sample: Sample, clues: Clues) -> dict[str, str]:
    match, reasons = reading.family.match, {}
    per_cell = match.rows_per_cell
    if per_cell and sample.size_wh:
        strides = reading.output.strides or next(
            strides_giving(reading.rows, sample.size_wh, Output(per_cell=per_cell)), ()
        )
        if strides:
            reasons["rows_per_cell"] = f"{reading.rows} rows are {per_cell} a cell at strides {list(strides)}"
    elif reading.output.coding in GRID_CODINGS and sample.size_wh:
        reasons["rows_per_cell"] = f"{reading.rows} rows are the priors of strides {list(reading.output.strides)}"
    if reading.rows in match.rows:
        reasons["rows"] = f"{reading.rows} rows, as is usual"
    if match.strides and match.strides == reading.output.strides:
        reasons["rows"] = "the usual strides"
    if reading.classes in match.classes:
        reasons["classes"] = f"{reading.classes} score columns, as is usual"
    if clues.stated_classes is not None:
        counts = clues.stated_classes, clues.stated_classes + (reading.output.background != "none")
        if reading.classes in counts:
            reasons["stated_classes"] = f"{clues.stated_classes} classes, as the model states"
    return reasons
