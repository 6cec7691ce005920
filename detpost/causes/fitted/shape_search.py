"""Find the fitted causes of changed shapes. A cause is named only where undoing it fixes most of them."""

from dataclasses import replace

import numpy as np

from detpost.arrays import Bools, Floats, Ints
from detpost.causes.fitted.fault import Fault
from detpost.causes.fitted.scene import FitClues, Scene
from detpost.causes.fitted.search import faults_of
from detpost.data.box_table import BoxTable
from detpost.diff.cause import Cause
from detpost.diff.classify import SERIOUS, Kind, Outcome
from detpost.diff.reshaped import compare_shapes, with_reshaped
from detpost.shapes.rotated import ROTATED, sides_of, upright_around

_SAMPLE_PAIRS = 150
_AS_GOOD = 0.9  # of the best gain; the first fault that reaches it is the plainest


def find_shape_causes(clues: FitClues) -> tuple[list[Cause], Scene]:
    """Return at most one cause for each kind of shape, and the scene in which they are undone."""
    causes = []
    for shape in clues.scene.reference.shapes:
        before = clues.outcome
        changes = before.count(*SERIOUS)
        reshaped = before.count(Kind.RESHAPED)
        # A wrong outline also moves the upright box, perhaps out of its partner's reach.
        if not (changes if defines_box(shape) else reshaped):
            continue
        found = _fit_and_undo(shape, clues)
        if found is None:
            continue
        fault, scene = found
        after = with_reshaped(*scene.sides, scene.sizes, scene.rules, scene.outcome())
        # A reshaped box may turn out to be rescored as well.
        explained = max(changes - after.count(*SERIOUS), reshaped - after.count(Kind.RESHAPED))
        if explained * 2 > reshaped:
            causes.append(replace(fault.report(explained, changes, after.serious_counts()), shape=shape))
            clues = FitClues(scene, after, clues.input_sizes)
    return causes, clues.scene


def defines_box(shape: str) -> bool:
    """Tell whether the upright box is only the bounds of this kind of shape's corners."""
    return shape == ROTATED.name


@np.errstate(all="ignore")
def _fit_and_undo(shape: str, clues: FitClues) -> tuple[Fault, Scene] | None:
    scene = clues.scene
    rows, partners = _pairs_by_centre(scene, shape) if defines_box(shape) else _pairs_in_place(clues.outcome)
    pairs = replace(
        scene,
        reference=scene.reference[rows].without_shapes(keep=[shape]),
        candidate=scene.candidate[partners].without_shapes(keep=[shape]),
    )
    fault = _best_fault(shape, replace(clues, scene=pairs))
    if fault is None:
        return None
    undone = fault.undo(pairs)
    reference = _with_shapes(scene.reference, rows, shape, undone.reference, scene.sizes)
    candidate = _with_shapes(scene.candidate, partners, shape, undone.candidate, scene.sizes)
    return fault, replace(scene, reference=reference, candidate=candidate)


def _pairs_in_place(outcome: Outcome) -> tuple[Ints, Ints]:
    in_place = outcome.matched & np.isin(outcome.kinds, (Kind.UNCHANGED, Kind.RESCORED, Kind.RESHAPED))
    return outcome.a[in_place], outcome.b[in_place]


def _pairs_by_centre(scene: Scene, shape: str) -> tuple[Ints, Ints]:
    """Pair outlines whatever their angles, by the squares at their centres."""

    def squares(side: BoxTable) -> BoxTable:
        corners = side.shapes[shape]
        centres = corners.mean(axis=1)
        half_widths = sides_of(corners)[0][:, 1:] / 2
        boxes = np.c_[centres - half_widths, centres + half_widths]
        return replace(side.without_shapes(), boxes=np.where(np.isnan(boxes), side.boxes, boxes))

    outcome = replace(scene, reference=squares(scene.reference), candidate=squares(scene.candidate)).outcome()
    return outcome.a[outcome.matched], outcome.b[outcome.matched]


def _weighted_sample(changed: Bools) -> tuple[Ints, Ints]:
    """Return rows, and how many each stands for. Changed pairs show what a fault fixes, and others what it breaks."""
    rows, weights = [], []
    for group in (np.flatnonzero(changed), np.flatnonzero(~changed)):
        step = len(group) // _SAMPLE_PAIRS + 1
        rows.append(group[::step])
        weights.append(np.full(len(rows[-1]), step))
    return np.concatenate(rows), np.concatenate(weights)


def _best_fault(shape: str, clues: FitClues) -> Fault | None:
    pairs = clues.scene
    similarity, changed = compare_shapes(*pairs.sides, pairs.sizes, pairs.rules)
    if not changed.any():
        return None
    rows, weights = _weighted_sample(changed)
    sample = replace(pairs, reference=pairs.reference[rows], candidate=pairs.candidate[rows])
    similarity, changed = similarity[rows], changed[rows]
    sample_clues = FitClues(sample, Outcome.of_pairs(len(rows)), clues.input_sizes)

    gains: dict[Fault, int] = {}
    for fault in faults_of(shape, sample_clues, "B") + faults_of(shape, sample_clues, "A"):
        undone = fault.undo(sample)
        suspected = undone if fault.side == "B" else undone.mirrored()
        new_similarity, still_changed = compare_shapes(*suspected.sides, pairs.sizes, pairs.rules)
        # Noise carries a borderline pair over the tolerance; only a true cause takes most of the error away.
        fixed = changed & ~still_changed & (1 - new_similarity < (1 - similarity) / 2)
        gain = int(weights[fixed].sum() - weights[still_changed & ~changed].sum())
        fixes_most = weights[changed & still_changed].sum() * 2 < weights[changed].sum()
        if gain >= fault.fit.least_gain and fixes_most:
            gains[fault] = gain
    if not gains:
        return None
    best, *others = (fault for fault, gain in gains.items() if gain >= _AS_GOOD * max(gains.values()))
    rivals = (other.fit for other in others if other.side != best.side and other.kind == best.kind)
    return replace(best, rival=next(rivals, None))


def _with_shapes(side: BoxTable, rows: Ints, shape: str, source: BoxTable, sizes: Floats) -> BoxTable:
    """Return a copy of a side in which these rows have the shapes of `source`."""
    shapes = side.shapes[shape].copy()
    shapes[rows] = source.shapes[shape]
    boxes = side.boxes
    if defines_box(shape):
        bounds = upright_around(shapes)
        boxes = np.where(np.isnan(bounds), boxes, np.fmin(bounds.clip(0), np.tile(sizes[side.image], 2)))
    return replace(side.with_shapes(**{shape: shapes}), boxes=boxes)
