"""Pick the one reading that a model's outputs allow, or refuse with the reason."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from math import prod

from detpost.errors import ModelError, suggestion
from detpost.model import catalog
from detpost.model.card import Table, parse_card
from detpost.model.identify.evidence import Clues, Sample, Verdict, judge
from detpost.model.identify.readings import readings

_CARD_HINT = "describe them under [output] in a card (start from: detpost inspect --layout NAME --card)"
_REFUSED = {
    "obb": "this model finds rotated boxes (task obb), and detpost handles only upright ones",
    "classify": "this model is a classifier, not a detector: it gives no boxes",
}
_MAPS = (
    "this model gives maps of the picture, as for segmentation or depth, not boxes; if they are boxes, pass --layout"
)
_ANCHORS = (
    "these look like raw heads with three anchors a cell, whose sizes are not in the file; export the model with its "
    "decoding (--grid for YOLOv7), or pass --layout yolov8-levels if it has no anchors"
)
_COCO_KEY_POINTS = 17 * 3


def choose(sample: Sample, clues: Clues, layout: str | None, given: Table) -> Verdict:
    """Choose a reading. `given` holds the keys of [output] that a card or a flag settles."""
    forced = layout is not None or "tensors" in given
    _require_named_outputs(sample, given)
    if layout is not None:
        families = [catalog.family(layout)]
    else:
        families = [catalog.CUSTOM] if forced else list(catalog.families())
    verdicts = list(_verdicts(families, sample, clues, given, forced))
    verdicts.sort(key=lambda verdict: (verdict.weight, -verdict.reading.family.match.rank), reverse=True)
    possible = [verdict for verdict in verdicts if not verdict.findings.impossible]
    # What the model says of itself is not overruled by a family that merely happens to fit.
    if not forced and any("metadata" in verdict.reasons for verdict in verdicts):
        possible = [verdict for verdict in possible if verdict.grounded and not verdict.findings.doubts] or [
            verdict for verdict in possible if "metadata" in verdict.reasons
        ]
    if not forced:
        possible = [verdict for verdict in possible if _convincing(verdict)]
    if not possible:
        raise ModelError(_refusal(sample, verdicts, families[0].name if forced else None))
    best = possible[0]
    for rival in possible[1:]:
        if rival.weight == best.weight and _decoding(rival) != _decoding(best) and not best.findings.blind:
            names = best.reading.family.name, rival.reading.family.name
            settle = f"pass --layout {names[0]} or --layout {names[1]}"
            if names[0] == names[1]:
                settle = "name each output under output.tensors in a card"
            raise ModelError(
                f"the outputs can be read as {_summary(best)} or as {_summary(rival)}; {settle}\n"
                f"outputs: {sample.describe()}"
            )
    return best


def _require_named_outputs(sample: Sample, given: Table) -> None:
    for tensor in parse_card({"output": given}, "the card").output.tensors:
        for name in tensor.names:
            if name not in sample.arrays:
                raise ModelError(
                    f"the card's output.tensors names {name!r}, but there is no such output"
                    f"{suggestion(name, sample.arrays)}\noutputs: {sample.describe()}"
                )


def _verdicts(
    families: list[catalog.Family], sample: Sample, clues: Clues, given: Table, forced: bool
) -> Iterator[Verdict]:
    shapes = {name: array.shape for name, array in sample.arrays.items()}
    for family in families:
        for reading in readings(family, given, shapes, sample.size_wh, sample.batch):
            verdict = judge(reading, sample, clues)
            if forced or all(verdict.reasons.keys() & need.split("|") for need in family.match.needs):
                yield verdict


def _convincing(verdict: Verdict) -> bool:
    if verdict.findings.unproven:
        return False
    if verdict.findings.doubts:
        return bool(verdict.reasons.keys() & {"metadata", "outputs", "rows_per_cell", "stated_classes"})
    return verdict.grounded or verdict.findings.blind or "values" in verdict.reasons


def _decoding(verdict: Verdict) -> tuple[object, ...]:
    reading, output = verdict.reading, verdict.reading.output
    columns = sorted((tensor.names, tensor.columns) for tensor in output.tensors)
    return columns, reading.rows, output.coding, output.units, output.activation, output.background, output.nms


def _summary(verdict: Verdict) -> str:
    parts = (f"{tensor.names[0]}: {', '.join(tensor.columns)}" for tensor in verdict.reading.output.tensors)
    return f"{verdict.reading.family.name} ({'; '.join(parts)}; {verdict.reading.output.coding})"


def _closeness(verdict: Verdict) -> tuple[int, int, int, tuple[int, ...]]:
    grounds = verdict.reasons.keys() - {"values", "spelling"}
    return len(verdict.reading.claimed), len(grounds), -len(verdict.findings.impossible), verdict.weight


def _refusal(sample: Sample, verdicts: list[Verdict], forced: str | None) -> str:
    outputs = f"outputs: {sample.describe()}"
    if not verdicts:
        if forced:
            return (
                f"the outputs do not have the shapes of the {forced} layout; choose another --layout or card\n{outputs}"
            )
        return (
            f"no known layout fits this model's outputs; if it is a detector, pass --layout or {_CARD_HINT}\n{outputs}"
        )
    closest = max(verdicts, key=_closeness)
    findings = closest.findings
    why = (findings.impossible or findings.unproven or findings.doubts or ["nothing but the shapes speaks for it"])[0]
    mend = "choose another --layout, or set output.coding, units and activation in a card"
    if not findings.impossible and not forced:
        mend = f"pass --layout {closest.reading.family.name} if that is right, or else {_CARD_HINT}"
    elif "raw offsets" in why:
        mend = 'for offsets from priors, set output.coding = "prior", strides, prior_sizes and variances in a card'
    lead = "the outputs do not fit the layout" if forced else "no known layout fits this model's outputs"
    return f"{lead}: read as {closest.reading.family.name}, {why}; {mend}\n{outputs}"


def refuse_other_tasks(metadata: Mapping[str, str]) -> None:
    if reason := _REFUSED.get(metadata.get("task", "")):
        raise ModelError(reason)


def choose_boxes(sample: Sample, clues: Clues, layout: str | None, given: Table) -> Verdict:
    """Choose a reading, setting aside the columns of masks or key points."""
    shapes = [array.shape for array in sample.arrays.values()]
    if len(shapes) == 1 and _is_class_vector(shapes[0], sample.batch):
        raise ModelError(f"{_REFUSED['classify']}\noutputs: {sample.describe()}")
    if layout is None and "tensors" not in given and shapes and all(_is_map(shape, sample.size_wh) for shape in shapes):
        raise ModelError(f"{_MAPS}\noutputs: {sample.describe()}")
    try:
        return _choose_beside_extras(sample, clues, layout, given)
    except ModelError as error:
        if layout is None and len(shapes) > 1 and all(map(_has_anchors, shapes)):
            raise ModelError(f"{_ANCHORS}\noutputs: {sample.describe()}") from error
        raise


def _choose_beside_extras(sample: Sample, clues: Clues, layout: str | None, given: Table) -> Verdict:
    shapes = [array.shape for array in sample.arrays.values()]
    if "skip" in given:
        return choose(sample, clues, layout, given)
    key_points = re.findall(r"[0-9]{1,4}", clues.metadata.get("kpt_shape", "")[:40])
    if key_points:
        return choose(sample, clues, layout, given | {"skip": prod(map(int, key_points))})
    if len(shapes) == 2 and sorted(map(len, shapes)) == [3, 4]:
        prototypes = max(shapes, key=len)
        if min(prototypes[1:]) > 4:
            with suppress(ModelError):
                return choose(sample, clues, layout, given | {"skip": min(prototypes[1], prototypes[3], key=_unusual)})
    try:
        return choose(sample, clues, layout, given)
    except ModelError:
        # Without metadata, only the usual pose head can be told by its width.
        if len(shapes) == 1 and {5 + _COCO_KEY_POINTS, 6 + _COCO_KEY_POINTS} & set(shapes[0]):
            with suppress(ModelError):
                return choose(sample, clues, layout, given | {"skip": _COCO_KEY_POINTS})
        raise


def _is_map(shape: tuple[int, ...], size_wh: tuple[int, int] | None) -> bool:
    if size_wh is None or len(shape) < 3:
        return False
    sizes = [(size_wh[1] // stride, size_wh[0] // stride) for stride in (1, 2, 4)]
    return shape[-2:] in sizes or (len(shape) == 4 and shape[1:3] in sizes)


def _has_anchors(shape: tuple[int, ...]) -> bool:
    if len(shape) == 5:
        return 3 in shape[1:]
    return len(shape) == 4 and any(width % 3 == 0 and width >= 3 * 6 for width in (shape[1], shape[3]))


def _unusual(prototypes: int) -> tuple[bool, int]:
    return prototypes != 32, prototypes


def _is_class_vector(shape: tuple[int, ...], batch: int | None) -> bool:
    # One row of six or seven columns may be a single detection.
    flat = len(shape) == 2 or (len(shape) == 4 and shape[2:] == (1, 1))
    return flat and shape[0] == (batch or 1) and shape[1] not in (6, 7)
