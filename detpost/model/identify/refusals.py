"""Explain why a model cannot be read, and what to do about it."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

import numpy as np

from detpost.core.text import counted
from detpost.errors import ModelError, Notice, suggestion
from detpost.graph.origins import Origins
from detpost.graph.scan import QUANTISED
from detpost.model.card import Card, Table, as_table, parse_card
from detpost.model.identify.evidence import Standing, Verdict
from detpost.model.identify.experiment import Sample
from detpost.model.identify.graph_text import axes_of, statements
from detpost.model.identify.parts import usual_resizing
from detpost.model.identify.proposals import Proposal, Subject
from detpost.model.identify.readings import Reading
from detpost.model.identify.structure import contradiction, head_of

SEARCH_LIMIT = "search-limit"
_CARD_HINT = "describe them under [output] in a card"
_MOST_LISTED = 16  # outputs
_BOX_KEYS = (
    "coding",
    "units",
    "activation",
    "anchors",
    "prior_sizes",
    "variances",
    "cell_offset",
    "even_cells",
    "y_first",
    "bins",
)
_CLASSIFIER = Notice("classifier", "this model is a classifier, not a detector: it gives no boxes")
_MAPS = Notice(
    "image-maps",
    f"this model gives maps of the image, as for segmentation or depth, not boxes; if they are boxes, {_CARD_HINT}",
)
_QUANTISED = (
    "this model is quantised, which may have ruined its outputs, as when scores share one scale with pixel "
    "coordinates; if its float form runs, leave the last layers out of the quantisation"
)
_NO_LAYOUT = "no known layout fits this model's outputs"
_NO_ROWS = Notice(
    "unknown-layout",
    "the model gave no box for the probe image, and no family has its outputs; "
    f"pass images that show its objects, or {_CARD_HINT}",
)
_TELLING_FIT = 0.3  # wrong anchors reach this, and wrong columns do not
_ROW_WIDTHS = (5, 6, 7, 15, 17)  # one row of this many columns may be a single detection


def check_task(metadata: Mapping[str, str]) -> None:
    """Refuse a model whose metadata says that it is a classifier."""
    if metadata.get("task") == "classify":
        raise ModelError(_CLASSIFIER.message, code=_CLASSIFIER.code)


def check_outputs(sample: Sample, given: Table, forced: bool, origins: Origins) -> None:
    """Refuse a classifier, a single map of the image, and a card that names an output which does not exist."""
    if len(sample.arrays) == 1:
        (shape,) = sample.shapes.values()
        flat = len(shape) == 2 or shape[2:] == (1, 1)
        if flat and shape[0] == (sample.batch or 1) and shape[1] not in _ROW_WIDTHS:
            raise _refusal(_CLASSIFIER, sample)
        if not forced and _holds_only_maps(sample, origins):
            raise _refusal(_MAPS, sample)
    for tensor in parse_card({"output": given}, "the card").output.tensors:
        for name in tensor.names:
            if name not in sample.arrays:
                hint = suggestion(name, sample.arrays)
                message = f"the card's output.tensors names {name!r}, but there is no such output{hint}"
                raise _refusal(Notice("unknown-output", message), sample)


def check_anchor_levels(subject: Subject, given: Table) -> None:
    """Refuse anchors for another number of levels than the graph's head has."""
    size_wh = subject.sample.size_wh
    head = head_of(subject.clues.origins, size_wh) if size_wh and "anchors" in given else None
    if head is not None and len(head.strides) != len(given["anchors"]):
        levels = counted(len(given["anchors"]), "stride")
        raise ModelError(f"the anchors are for {levels}, but the model has {list(head.strides)}", code="wrong-layout")


def ambiguous(subject: Subject, best: Proposal, rival: Proposal) -> ModelError:
    """Return the error for two equally good readings that give different results."""
    first, second = best.reading, rival.reading
    if first.family.name == second.family.name:
        fix = "say which under [output] in a card"
    elif best.trial.status == rival.trial.status == "passed" or not subject.experiment.live:
        fix = f"pass --layout {first.family.name} or --layout {second.family.name}"
    else:  # a flag that no test has passed may give wrong boxes
        fix = f"no test could tell which, so pass images that show its objects, or {_CARD_HINT}"
    lines = [f"the outputs can be read as {_summary(first)} or as {_summary(second)}; {fix}"]
    lines += _learned(subject.sample, subject.clues.origins)
    lines += _draft_card(subject, first, None)
    return ModelError("\n  ".join(lines), code="ambiguous-layout")


def no_reading(
    subject: Subject, verdicts: Sequence[Verdict], tested: Sequence[Proposal], given_layout: str | None
) -> ModelError:
    """Return the error for a model without a usable reading: the cause, what each output showed, and a draft card."""
    sample = subject.sample
    if not given_layout and _holds_only_maps(sample, subject.clues.origins):
        return _refusal(_MAPS, sample)

    nearest = _nearest(tested, sample)
    likeliest = _likeliest(verdicts, subject)
    reading = None
    if nearest is not None:
        cause = _failed_test(nearest)
        reading = nearest.reading
    elif likeliest is not None and (given_layout or len(likeliest.reading.claimed) == len(sample.arrays)):
        cause = _objection(likeliest, given_layout)
        reading = likeliest.reading
    elif given_layout:
        message = f"the outputs do not have the shapes of the {given_layout} layout; choose another --layout or card"
        cause = Notice("wrong-layout", message)
    elif not all(array.size for array in sample.arrays.values()):
        cause = _NO_ROWS
    else:
        cause = Notice("unknown-layout", f"{_NO_LAYOUT}; if it is a detector, {_CARD_HINT}")

    lines = [cause.message]
    lacks_anchors = nearest is not None and nearest.has_priors and nearest.trial.fit is not None
    if subject.clues.operators & QUANTISED and verdicts and not lacks_anchors:
        lines.append(_QUANTISED)
    lines += _learned(sample, subject.clues.origins)
    lines += _draft_card(subject, reading, nearest)
    return ModelError("\n  ".join(lines), code=cause.code)


def unfinished(subject: Subject, verdicts: Sequence[Verdict], tested: Sequence[Proposal], why: str) -> ModelError:
    """Return the error for a search that reached its limit, with a draft of the reading that had come furthest."""
    nearest = _nearest(tested, subject.sample)
    verdict = nearest.verdict if nearest else _likeliest(verdicts, subject)
    lines = [f"{why}; pass a few images that show its objects clearly, or complete the card below"]
    lines += _learned(subject.sample, subject.clues.origins)
    lines += _draft_card(subject, verdict.reading if verdict else None, nearest)
    return ModelError("\n  ".join(lines), code=SEARCH_LIMIT)


def _refusal(cause: Notice, sample: Sample) -> ModelError:
    return ModelError(f"{cause.message}\n  outputs: {sample.describe()}", code=cause.code)


def _nearest(tested: Sequence[Proposal], sample: Sample) -> Proposal | None:
    """Return the tested reading that came nearest to passing."""
    relevant = []
    for proposal in tested:
        # Any reading of a few of the outputs may fail. That says nothing about the model, unless their names fit.
        is_telling = proposal.verdict.is_named or len(proposal.reading.claimed) == len(sample.arrays)
        if proposal.trial.fit or (proposal.trial.status == "failed" and is_telling):
            relevant.append(proposal)
    return max(relevant, key=lambda proposal: (proposal.trial.fit or 0, proposal.trial.high_scores), default=None)


def _failed_test(nearest: Proposal) -> Notice:
    fix = _CARD_HINT
    if nearest.has_priors and nearest.trial.fit is not None:
        fix = "its anchors are not in the file and could not be measured, so put them into the card below"
    elif nearest.reading.output.anchors and nearest.trial.fit is not None:
        fix = "the given anchors may not be those that it was trained with, so try without them"
    if not nearest.trial.labels:  # the boxes may be false ones, or those of a hard image
        fix += ", or pass more images that show its objects clearly"
    detail = f"read as {_name_of(nearest.verdict)}, {nearest.trial.reason}"
    if nearest.trial.status == "passed":
        detail += ", but further checks did not confirm it"
    return Notice("failed-test", f"no reading of this model's outputs passes its test: {detail}; {fix}")


def _objection(verdict: Verdict, given_layout: str | None) -> Notice:
    """Return the strongest objection to a reading, and how to overcome it."""
    findings = verdict.findings
    objections = [*map(str, findings.impossible), findings.contradiction, *findings.objections, *findings.unproven]
    objection = next(filter(None, objections), "nothing but the shapes speaks for it")
    fix = "set output.coding, units, activation and any prior_sizes in a card" if findings.impossible else _CARD_HINT
    if objection in findings.unproven:
        fix = f"pass images that show its objects, or {fix}"
    if given_layout:
        return Notice("wrong-layout", f"the outputs do not fit the layout: read as {given_layout}, {objection}; {fix}")
    return Notice("unknown-layout", f"{_NO_LAYOUT}: read as {_name_of(verdict)}, {objection}; {fix}")


def _name_of(verdict: Verdict) -> str:
    """Name a reading's family only if the model's metadata or output names point to it, and else its columns."""
    if verdict.is_named:
        return verdict.reading.family.name
    output = verdict.reading.output
    return f"{' + '.join(output.roles)} ({output.coding})"


def _learned(sample: Sample, origins: Origins) -> Iterator[str]:
    """Yield what the graph does to the input's size, and a line for each output."""
    stated = dict(statements(origins))
    yield from (stated[subject] for subject in ("size", "padding") if subject in stated)
    for name, array in islice(sample.arrays.items(), _MOST_LISTED):
        finite = array[np.isfinite(array)]
        notes = [f"values from {finite.min():.3g} to {finite.max():.3g}" if finite.size else "no values"]
        if f"output {name}" in stated:
            notes.append(stated[f"output {name}"])
        yield f"output {name} {array.dtype} {array.shape}: {'; '.join(notes)}"
    if len(sample.arrays) > _MOST_LISTED:
        yield f"and {len(sample.arrays) - _MOST_LISTED} more outputs"


def _draft_card(subject: Subject, reading: Reading | None, nearest: Proposal | None) -> Iterator[str]:
    """Yield the lines of a card to start from. What no test has shown is marked."""
    unknown = "  # UNKNOWN"
    boxes_moved = nearest is not None and (nearest.trial.fit or 0) >= _TELLING_FIT
    yield "draft card, to save beside the model as MODEL.toml once the lines marked UNKNOWN are right:"
    if reading is not None:  # a card that lists its tensors takes nothing from a family
        yield "[input]"
        usual = {"resize": "letterbox", "color": "rgb", "divide": 255} | reading.family.table.get("input", {})
        tried = usual | usual_resizing(reading, subject.clues.operators) | (nearest.input if nearest else {})
        for key in ("resize", "color", "divide", "mean", "std"):
            if key in tried:
                yield f"{key} = {json.dumps(tried[key])}{unknown}"
    yield "[output]"
    if reading is None:
        names = islice(subject.sample.shapes.items(), _MOST_LISTED)
        tensors = [
            {"name": name, "axes": axes_of(subject.clues.origins, name, shape), "columns": ["?"]}
            for name, shape in names
        ]
        keys: Table = {"coding": "?", "activation": "?"}
    else:
        table = as_table(Card(output=reading.output))["output"]
        tensors = table.pop("tensors")
        defaults = as_table(Card())["output"]
        keys = {key: value for key, value in table.items() if value != defaults.get(key) or key in _BOX_KEYS[:3]}
    yield "tensors = [" if boxes_moved else f"tensors = [{unknown}"
    for tensor in tensors:
        yield "  { " + ", ".join(f"{key} = {json.dumps(value)}" for key, value in tensor.items()) + " },"
    yield "]"
    for key, value in keys.items():
        line = f"{key} = {json.dumps(value)}"
        if key == "anchors" or (key == "prior_sizes" and nearest is not None and nearest.has_priors):
            line = re.sub(r"[0-9.]+", '"?"', line)  # left as they are, they would give boxes of the wrong size
        yield line if boxes_moved and key not in _BOX_KEYS else line + unknown


def _summary(reading: Reading) -> str:
    output = reading.output
    parts = [f"{tensor.names[0]}: {', '.join(tensor.columns)}" for tensor in output.tensors]
    parts.append(f"{output.coding}, y first" if output.y_first else output.coding)
    return f"{reading.family.name} ({'; '.join(parts)})"


def _likeliest(verdicts: Sequence[Verdict], subject: Subject) -> Verdict | None:
    """Return the most plausible reading, and if possible one that agrees with the graph."""
    ranked = sorted(verdicts, key=_plausibility, reverse=True)
    for verdict in ranked:
        if not contradiction(verdict.reading.output, subject.clues.origins, subject.sample.size_wh):
            return verdict
    return next(iter(ranked), None)


def _plausibility(verdict: Verdict) -> tuple[int, int, int, Standing]:
    return len(verdict.reading.claimed), len(verdict.traits), -len(verdict.findings.impossible), verdict.standing


def _holds_only_maps(sample: Sample, origins: Origins) -> bool:
    """Return whether every output is a map of the image that no grid of a detector's head could be."""
    shapes = sample.shapes.values()
    if sample.size_wh is None or not shapes or not all(_is_map(shape, sample.size_wh) for shape in shapes):
        return False
    head = head_of(origins, sample.size_wh)
    return head is None or min(head.strides) < 4


def _is_map(shape: tuple[int, ...], size_wh: tuple[int, int] | None) -> bool:
    """Return whether an output has the input's height and width, or a half or a quarter of them."""
    if size_wh is None or len(shape) < 3:
        return False
    sizes = [(size_wh[1] // stride, size_wh[0] // stride) for stride in (1, 2, 4)]
    return shape[-2:] in sizes or (len(shape) == 4 and shape[1:3] in sizes)
