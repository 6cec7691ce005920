"""Name the causes of a comparison's changes, without running a model."""

from dataclasses import replace

import numpy as np

from detpost.causes.fitted.scene import FitClues, Scene
from detpost.causes.fitted.search import find_box_causes, find_marks
from detpost.causes.fitted.shape_search import defines_box, find_shape_causes
from detpost.causes.settings import split_by_effect
from detpost.causes.table import EMPTY, SETTINGS, THRESHOLD, TURNED_IMAGES
from detpost.core.text import counted
from detpost.diff.cause import Cause
from detpost.diff.classify import SERIOUS, Kind, Outcome
from detpost.diff.compare import Comparison
from detpost.settings import parse_size


def with_causes(comparison: Comparison) -> Comparison:
    """Return the comparison with the causes that its boxes, shapes and headers show."""
    aligned = comparison.aligned
    stated_sizes = (side.info.card.input.get("size") for side in aligned.sides)
    input_sizes = [parse_size(size) for size in stated_sizes if size]
    scene = Scene(*aligned.tables, aligned.sizes, comparison.rules)

    shape_causes, scene = find_shape_causes(FitClues(scene, comparison.outcome, input_sizes))
    box_outcome = scene.outcome() if shape_causes else comparison.box_outcome
    causes = _box_causes(FitClues(scene, box_outcome, input_sizes)) or _turned_images(comparison)

    notes = list(comparison.notes)
    effective, idle = split_by_effect(comparison)
    if idle:
        notes.append(f"nothing in the boxes shows that this setting changed them: {', '.join(map(str, idle))}")
    if effective:
        detail = f"the same model ran with other settings: {', '.join(map(str, effective))}"
        stated = Cause(SETTINGS.kind, detail, SETTINGS.bug, None, comparison.box_outcome.count(*SERIOUS))
        causes = [stated, *(cause for cause in causes if cause.kind != "missing-nms")]
    return replace(comparison, causes=causes + _higher_threshold(comparison) + shape_causes, notes=notes)


def _higher_threshold(comparison: Comparison) -> list[Cause]:
    higher = comparison.higher_threshold
    if higher is None or comparison.rules.by_class:
        return []
    boxes = f"{counted(higher.boxes, 'box', 'boxes')} of {higher.other_side}"
    detail = f"{higher.side} keeps only scores above {higher.threshold:g}, which leaves out {boxes}"
    changes = comparison.box_outcome.count(*SERIOUS)
    parameters = {"threshold": higher.threshold, "boxes": higher.boxes}
    return [Cause(THRESHOLD.kind, detail, THRESHOLD.bug, None, changes, higher.side, parameters)]


def _box_causes(clues: FitClues) -> list[Cause]:
    scene, outcome = clues.scene, clues.outcome
    shapes = scene.reference.shapes
    if shapes:  # undoing a fault moves boxes, and would leave their shapes behind
        scene = replace(scene, reference=scene.reference.without_shapes(), candidate=scene.candidate.without_shapes())
        if any(map(defines_box, shapes)) and outcome.count(*SERIOUS):
            outcome = scene.outcome()
    if not outcome.count(*SERIOUS):
        return []
    clues = FitClues(scene, outcome, clues.input_sizes)
    return find_box_causes(clues) or _empty_side(outcome) or find_marks(clues)


def _empty_side(outcome: Outcome) -> list[Cause]:
    for side, kind in (("B", Kind.LOST), ("A", Kind.GAINED)):
        missing = outcome.count(kind)
        found = len(outcome.kinds) - missing
        # Boxes that only sank under the threshold are a matter of scores.
        sunk = int(((outcome.kinds == kind) & (outcome.iou > 0)).sum())
        if found <= 0.02 * missing and sunk * 2 <= missing:
            what = f"only {found:,} of the boxes" if found else "nothing at all"
            return [Cause(EMPTY.kind, f"{side} found {what}", EMPTY.bug, missing, outcome.count(*SERIOUS), side)]
    return []


def _turned_images(comparison: Comparison) -> list[Cause]:
    """Blame EXIF orientation if most changes lie in images whose width and height are swapped."""
    outcome, aligned = comparison.box_outcome, comparison.aligned
    changes = outcome.count(*SERIOUS)
    if not changes:
        return []
    is_turned = np.array([a.width != a.height and (a.width, a.height) == (b.height, b.width) for a, b in aligned.pairs])
    explained = int(is_turned[outcome.column("image", *aligned.tables)[outcome.is_serious]].sum())
    if explained * 2 <= changes:
        return []
    detail = f"width and height are swapped in {counted(int(is_turned.sum()), 'image')}"
    return [Cause(TURNED_IMAGES.kind, detail, TURNED_IMAGES.bug, explained, changes)]
