"""Judge the readings of a model's outputs before any test: what rules each out, and which traits speak for it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from msgspec import structs

from detpost.arrays import Floats
from detpost.core.candidates import GRID_CODINGS
from detpost.core.signature import Signature
from detpost.errors import ModelError, Notice
from detpost.graph.origins import Origins
from detpost.model.card import Output, Table
from detpost.model.catalog import Family
from detpost.model.identify.experiment import Sample
from detpost.model.identify.inputs import fills_for, matches
from detpost.model.identify.plausible import Findings, examine
from detpost.model.identify.readings import Reading, readings, spelled_family
from detpost.model.identify.shapes import ROTATED, column_options, shape_options
from detpost.model.identify.structure import contradiction, has_softmax_on_classes, lies_on_grid, stated_bins
from detpost.model.layouts import named_columns, read_candidates
from detpost.model.priors import strides_giving

# Traits of the values that count for a family whose card lists them.
_MARKS = {
    "constant_objectness": "objectness is 1 in every row",
    "gated": "only the objectness keeps empty rows down",
    "offsets": "the box values are no corners",
    "one_class": "the only class is near 1 wherever there is an object",
    "exclusive": "the class scores of every row add up to 1",
    "points": "the columns of key points hold positions",
}
# And those that count for any reading.
_GENERAL_MARKS = {
    "object": "it finds an object",
    "background": "the background column wins in most rows",
    "corners": "the boxes are ordered corners",
    "whole": "the class column holds whole numbers",
}


@dataclass(frozen=True)
class Clues:
    """All that is known of a model apart from its outputs."""

    signature: Signature | None = None
    metadata: Mapping[str, str] = field(default_factory=dict)
    operators: frozenset[str] = frozenset()
    origins: Origins = field(default_factory=Origins)
    stated_classes: int | None = None  # by the model itself
    given_classes: int | None = None  # by the user, who may have picked the wrong file
    shapes: Table = field(default_factory=dict)  # the [shapes] that the model or a card states


class Standing(NamedTuple):
    """The rule that orders readings which the experiment cannot tell apart. Larger is better."""

    from_metadata: bool
    needs_no_anchors: bool  # that are not in the file; some exports give a head both with and without its decoding
    outputs_read: int
    traits: int
    conventions: int  # minus the number of ways in which it departs from its family's usual form


@dataclass(frozen=True)
class Verdict:
    reading: Reading
    findings: Findings
    reasons: dict[str, str]  # a description of each kind of evidence for the reading
    departures: int

    @property
    def from_metadata(self) -> bool:
        return "metadata" in self.reasons

    @property
    def is_named(self) -> bool:
        """Whether the model's metadata or the names of its outputs point to the reading's family."""
        return self.from_metadata or "outputs" in self.reasons

    @property
    def traits(self) -> set[str]:
        """The kinds of evidence that bear on this reading in particular."""
        return self.reasons.keys() - {"object", "background", "corners", "input", "operators", "spelling"}

    @property
    def is_allowed(self) -> bool:
        findings = self.findings
        return not (findings.impossible or findings.contradiction or (findings.objections and not self.from_metadata))

    @property
    def standing(self) -> Standing:
        traits = len(self.reasons.keys() - {"spelling"})
        return Standing(
            self.from_metadata, not self.reading.assumes_anchors, len(self.reading.claimed), traits, -self.departures
        )


def verdicts_on(families: Sequence[Family], given: Table, sample: Sample, clues: Clues) -> Iterator[Verdict]:
    """Judge every reading that the outputs' shapes allow. `given` holds the keys of [output] that are settled."""
    shapes = sample.shapes
    families = [(spelled_family(shapes) or family) if family.name == "spelled" else family for family in families]
    bins = stated_bins(clues.origins)
    for columns in [{}] if "skip" in given else column_options(clues.shapes, shapes, sample.arrays):
        for family in families:
            usual = family.table.get("output", {})
            if (columns and "skip" in usual) or (columns == ROTATED and usual.get("coding") in GRID_CODINGS):
                continue
            other_bins = bins - {usual["bins"]} if "bins" in usual and "bins" not in given else ()
            for keys in [columns, *(columns | {"bins": count} for count in sorted(other_bins))]:
                for reading in readings(family, given | keys, shapes, sample.size_wh, sample.batch):
                    yield judge(reading, sample, clues)
                    if "units" not in given and _may_be_in_resized_pixels(reading.output, sample, clues.origins):
                        resized = structs.replace(reading.output, units=clues.origins.resized_wh)
                        yield judge(replace(reading, output=resized), sample, clues)


def _may_be_in_resized_pixels(output: Output, sample: Sample, origins: Origins) -> bool:
    is_resized = origins.resized_wh not in (None, sample.size_wh)
    return is_resized and output.units == "input" and output.coding not in GRID_CODINGS


def has_required_evidence(verdict: Verdict) -> bool:
    return all(verdict.reasons.keys() & need.split("|") for need in verdict.reading.family.match.needs)


def judge(reading: Reading, sample: Sample, clues: Clues) -> Verdict:
    """Collect the evidence about a reading that needs no further inference."""
    findings = _examine(reading, sample, clues.origins)
    reasons = _from_names(reading, clues) | _from_structure(reading, sample, clues)
    marks = {mark: _MARKS[mark] for mark in reading.family.match.marks} | _GENERAL_MARKS
    reasons |= {mark: text for mark, text in marks.items() if mark in findings.marks}

    order = [list(sample.arrays).index(tensor.names[0]) for tensor in reading.output.tensors]
    misfits_names = clues.given_classes not in (None, reading.classes, reading.object_classes)
    departures = reading.detours + (order != sorted(order)) + (not reading.has_usual_axes)
    if reading.classes is not None:
        departures += misfits_names
    elif "small_ids" not in findings.marks:  # a column of whole pixels could pass for class ids in any order of columns
        departures += len(reading.family.alternatives)
    verdict = Verdict(reading, findings, reasons, departures)
    findings.unproven += _open_points(verdict, sample, clues)
    return verdict


def _examine(reading: Reading, sample: Sample, origins: Origins) -> Findings:
    output = reading.output
    try:
        findings = examine(read_candidates(output, sample.arrays, sample.size_wh), output, sample.size_wh)
    except ModelError as error:
        return Findings(impossible=[Notice("output-shape", str(error))])
    if reading.sideways:
        findings.objections.append(f"there would be {reading.classes} classes")
    # Where the graph's threshold leaves no row, the types still tell scores from class ids.
    score_names = [name for tensor in output.tensors if "scores" in tensor.columns for name in tensor.names]
    if findings.blind and any(sample.arrays[name].dtype in (np.int32, np.int64) for name in score_names):
        findings.objections.append("the scores would be integers")
    if output.skip and "keypoints" in output.roles:
        points = named_columns(output, sample.arrays, "keypoints")
        if points.size and _are_points(np.median(points[0], axis=0), output):
            findings.marks.add("points")
    if findings.impossible:
        return findings

    findings.objections += _neglected_outputs(reading, sample, origins)
    findings.contradiction = contradiction(output, origins, sample.size_wh)
    on_grid = None if findings.contradiction else lies_on_grid(output, origins, sample)
    if on_grid:
        findings.marks.add("grid")
    elif on_grid is not None:
        findings.contradiction = "the boxes would not lie on the grid that the graph adds to them"
    return findings


def _neglected_outputs(reading: Reading, sample: Sample, origins: Origins) -> Iterator[str]:
    """Object to reading a raw head without its classes, or without a level. The rest would pass every test."""
    grids = {name: origins.grids_of(cells) for name, cells in origins.cells.items()}
    used = {grid for name in reading.claimed for grid in grids.get(name, ())}
    if reading.output.coding not in GRID_CODINGS or not used:
        return
    for name in sorted(grids.keys() - reading.claimed):
        # Offsets of keypoints lie on both sides of 0. Logits are far below it in nearly every cell.
        holds_logits = bool(grids[name]) and np.quantile(sample.arrays[name], 0.9) < -1
        if holds_logits and (reading.classes == 1 or used.isdisjoint(grids[name])):
            yield f"the output {name} would be left unread, though it holds the head's logits"


def _are_points(medians: Floats, output: Output) -> bool:
    """Judge columns by their medians. Decoded points are pixels. Offsets, unlike class logits, are often positive."""
    if output.coding in GRID_CODINGS:
        return bool(0.3 <= (medians > 0).mean() <= 0.7)
    return bool(medians[[0, 1, -2, -1]].min() > 2)


def _open_points(verdict: Verdict, sample: Sample, clues: Clues) -> Iterator[str]:
    """Yield what only the experiment can settle about a reading."""
    reading = verdict.reading
    output = reading.output
    signature = clues.signature
    if signature is not None and "extra" not in verdict.reasons:
        for port in signature.other_inputs:
            if len(port.shape) in (1, 2) and port.shape != (1,):
                yield f"the input {port.name} may change the boxes' units"
    for name, shape in sample.shapes.items():
        could_be_boxes = shape[-2:] in ((reading.rows, 4), (4, reading.rows))
        if name not in reading.claimed and ((could_be_boxes and not verdict.is_named) or not verdict.traits):
            yield f"the output {name} would be left unread"
    if output.levels and len(output.tensors) == 1 and not _shows_split(verdict, clues.origins):
        yield "nothing shows where the boxes end and the scores begin"
    if output.coding in ("cxcywh", "xywh") and reading.family.table.get("output", {}).get("coding") == "xyxy":
        yield "any positive values could be sizes"
    if output.activation == "percent":
        yield "any values up to 100 could be percentages"


def _shows_split(verdict: Verdict, origins: Origins) -> bool:
    """Return whether anything shows where a raw head's boxes end. With anchors, it can have any width."""
    reading = verdict.reading
    output = reading.output
    if verdict.reasons.keys() & {"metadata", "stated_classes", "classes", "one_class", "points"}:
        return True
    if reading.assumes_anchors:  # a model with classes of its own mostly has anchors of its own, so it must be tested
        return False
    has_no_spare_column = reading.classes == 1 and "A" in output.tensors[0].axes
    return has_no_spare_column or "bins" in verdict.findings.marks or has_softmax_on_classes(output, origins)


def _from_names(reading: Reading, clues: Clues) -> dict[str, str]:
    family = reading.family
    reasons = {}
    stated = {key: clues.metadata[key] for key in family.match.metadata if key in clues.metadata}
    if stated and all(matches(family.match.metadata[key], value) for key, value in stated.items()):
        entries = (f"{key}={value}" for key, value in stated.items() if len(value) < 40)
        reasons["metadata"] = f"metadata {', '.join(entries)}"
    if reading.named_as_usual:
        reasons["outputs"] = f"outputs named {', '.join(tensor.names[0] for tensor in reading.output.tensors)}"
    if clues.signature is not None:
        image = clues.signature.image
        description = f"{image.name} {image.dtype} {'NHWC' if image.channels_last else 'NCHW'}"
        if family.match.input and matches(family.match.input, description):
            reasons["input"] = f"input {description}"
        others = [port.name for port in clues.signature.other_inputs]
        if others and all(fills_for(others, family.table.get("input", {}).get("extra", {})).values()):
            reasons["extra"] = f"further input {', '.join(others)}"
    return reasons


def _from_structure(reading: Reading, sample: Sample, clues: Clues) -> dict[str, str]:
    match = reading.family.match
    output = reading.output
    reasons = {}
    if output.coding in GRID_CODINGS and sample.size_wh:
        reasons["rows_per_cell"] = f"{reading.rows} rows are the priors of strides {list(output.strides)}"
    elif match.rows_per_cell and sample.size_wh:
        strides = next(strides_giving(reading.rows, sample.size_wh, Output(per_cell=match.rows_per_cell)), None)
        if strides:
            reasons["rows_per_cell"] = (
                f"{reading.rows} rows are {match.rows_per_cell} a cell at strides {list(strides)}"
            )
    if reading.rows in match.rows or (match.strides and match.strides == output.strides):
        reasons["rows"] = f"{reading.rows} rows, as is usual"
    if reading.classes in match.classes:
        reasons["classes"] = f"{reading.classes} score columns, as is usual"
    if clues.stated_classes is not None and clues.stated_classes in (reading.classes, reading.object_classes):
        reasons["stated_classes"] = f"{clues.stated_classes} classes, as the model states"
    if match.operators and set(match.operators) <= clues.operators:
        reasons["operators"] = f"the graph holds {', '.join(match.operators)}"
    if match.deepest_stride is not None and match.deepest_stride == clues.origins.deepest_stride:
        reasons["deepest_stride"] = f"the coarsest feature map has stride {match.deepest_stride}"
    if "shapes" in reading.family.table and not output.skip and any(shape_options(reading, {}, sample.shapes)):
        reasons["keypoints"] = "further outputs have the shapes of key points"
    if reading.has_usual_axes:
        reasons["spelling"] = "the usual axes"
    return reasons
