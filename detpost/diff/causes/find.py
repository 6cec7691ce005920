"""Name what lies behind the differences, but only where undoing it explains most of them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from detpost.diff.causes import faults, quantisation
from detpost.diff.causes.faults import Fault, Scene
from detpost.diff.causes.misplacements import misplacements
from detpost.diff.classify import SERIOUS, Kind, Outcome

_SAMPLE_BOXES, _BOXES_AN_IMAGE = 2_500, 60
_MOST_AT_ONCE = 3
_CLEARLY = 0.15  # the share of the disagreement that counts as more than chance
_BETTER = 0.9  # a later, less plain fault must leave at most this share of what an earlier one leaves

_Generator: TypeAlias = Callable[[Scene, Outcome], Iterator[Fault]]


@dataclass(frozen=True)
class Cause:
    kind: str
    detail: str
    bug: str
    explains: int | None  # changes; with several causes, all of them together; None where nothing was measured
    of: int
    side: str | None = None  # None where the data cannot tell
    parameters: dict[str, Any] = field(default_factory=dict)
    left: dict[str, int] = field(default_factory=dict)  # by kind, once it is undone
    undone: bool = False  # it was undone or replayed, and what is left was counted
    proven: bool = False  # running the model again reproduced B, or mended it
    flags: list[str] = field(default_factory=list)  # of `detect`: those that reproduce B, for all causes together
    shape: str | None = None  # the shapes that are at fault; None for the boxes


@dataclass(frozen=True, eq=False)
class Blame:
    fault: Fault
    side: str
    rival: Fault | None = None  # on the other side, and fits as well

    def undo(self, scene: Scene) -> Scene:
        return self.fault.undo(scene) if self.side == "B" else self.fault.undo(scene.mirrored()).mirrored()

    def cause(self, explains: int, of: int, left: dict[str, int]) -> Cause:
        fault, detail = self.fault, f"{self.side}'s {self.fault.what}"
        if self.rival is not None:
            other = "A" if self.side == "B" else "B"
            detail += f"; or {other}'s {'do' if self.rival.what == fault.what else self.rival.what}"
        side = None if self.rival else self.side
        return Cause(fault.kind, detail, fault.bug, explains, of, side, fault.parameters, left, undone=True)


@dataclass(frozen=True, eq=False)
class _State:
    scene: Scene
    outcome: Outcome
    cost: float


def find_causes(scene: Scene, outcome: Outcome, inputs_wh: Sequence[tuple[int, int]]) -> list[Cause]:
    """Name the faults of the boxes. `outcome` is that of the boxes alone."""
    if scene.right.shapes:  # undoing a fault moves boxes, and would leave their shapes behind
        slanted = scene.right.rotated is not None
        scene = replace(scene, right=scene.right.without_shapes(), faulty=scene.faulty.without_shapes())
        outcome = scene.outcome() if slanted and outcome.count(*SERIOUS) else outcome
    changes = outcome.count(*SERIOUS)
    if not changes:
        return []
    causes = _confirmed(fit_faults(scene, outcome, inputs_wh), scene, changes, one_in=2)
    return causes or _empty_side(outcome, changes) or _quantisation_marks(scene, outcome, changes)


def _quantisation_marks(scene: Scene, outcome: Outcome, changes: int) -> list[Cause]:
    """These are their own evidence, and come amid the noise of other quantisers, so they need not explain most."""
    blamed = []
    for side, view in ("B", (scene, outcome)), ("A", (scene.mirrored(), outcome.mirrored())):
        blamed += [Blame(fault, side) for fault in quantisation.marks(*view)]
    return _confirmed(blamed, scene, changes, one_in=10)


def _confirmed(blamed: Sequence[Blame], scene: Scene, changes: int, one_in: int) -> list[Cause]:
    """Undo the faults, and name them if that removes more than one in so many of the changes."""
    if not blamed:
        return []
    for blame in blamed:
        scene = blame.undo(scene)
    after = scene.outcome()
    explained = changes - after.count(*SERIOUS)
    return [blame.cause(explained, changes, left_in(after)) for blame in blamed if explained * one_in > changes]


def left_in(outcome: Outcome) -> dict[str, int]:
    return {kind.word: count for kind in SERIOUS if (count := outcome.count(kind))}


def fit_faults(
    scene: Scene, outcome: Outcome, inputs_wh: Sequence[tuple[int, int]], only_b: bool = False
) -> list[Blame]:
    """Return the faults whose undoing, in this order, removes the most disagreement."""
    if not len(outcome.kinds):
        return []
    generators: list[_Generator] = [
        lambda suspected, _: misplacements(suspected, inputs_wh),
        faults.mislabellings,
        faults.misscorings,
        faults.repetitions,
    ]
    # While faults are fitted, a moved box is never put down to NMS.
    state = _judged(_sample(replace(scene, rules=replace(scene.rules, may_swap=False)), outcome))
    blamed: list[Blame] = []
    while len(blamed) < _MOST_AT_ONCE and state.cost:
        options = [(found, generate) for generate in generators if (found := _best(state, generate, only_b))]
        if not options:
            break
        (blame, state), generate = min(options, key=lambda option: option[0][1].cost)
        generators.remove(generate)
        blamed.append(blame)
    return blamed


def _empty_side(outcome: Outcome, changes: int) -> list[Cause]:
    bug = "quantisation collapsed the scores, or the input range or the layout is wrong"
    for side, kind in (("B", Kind.LOST), ("A", Kind.GAINED)):
        missing = outcome.count(kind)
        # Boxes that only sank under the threshold are a matter of scores.
        sunk = int(((outcome.kinds == kind) & (outcome.iou > 0)).sum())
        found = len(outcome.kinds) - missing
        if found <= 0.02 * missing and sunk * 2 <= missing:
            what = f"only {found:,} of the boxes" if found else "nothing at all"
            return [Cause("empty", f"{side} found {what}", bug, missing, changes, side)]
    return []


def _sample(scene: Scene, outcome: Outcome) -> Scene:
    """Keep evenly spread images, those that changed first: faults are fitted on these, and checked on all."""
    serious = np.isin(outcome.kinds, SERIOUS)
    rows = outcome.a[serious], outcome.b[serious]
    changed = np.union1d(scene.right.image[rows[0][rows[0] >= 0]], scene.faulty.image[rows[1][rows[1] >= 0]])
    images = np.union1d(scene.right.image, scene.faulty.image)
    order = images[np.lexsort((images * 0.6180339887 % 1, ~np.isin(images, changed)))]
    most = max(_BOXES_AN_IMAGE, 300 // len(order))
    counts = [np.bincount(side.image, minlength=len(scene.sizes))[order] for side in (scene.right, scene.faulty)]
    return scene.thinned(order[np.minimum(counts, most).sum(axis=0).cumsum() <= _SAMPLE_BOXES], most)


def _judged(scene: Scene) -> _State:
    """Cost a scene's disagreement: place, class and score apart, so that mending one shows."""
    outcome = scene.outcome()
    a, b = scene.right[outcome.a[outcome.matched]], scene.faulty[outcome.b[outcome.matched]]
    gaps = np.abs(a.scores - b.scores)
    flaws = scene.rules.moved(a.boxes, b.boxes), a.classes != b.classes, gaps > scene.rules.score_slack
    # The small terms let the closer of two fits win where the tolerances cannot tell them apart.
    cost = sum(0.6 * flaw.sum() for flaw in flaws) + outcome.count(Kind.LOST, Kind.GAINED)
    closeness = (1 - outcome.iou[outcome.matched]).sum() + np.minimum(gaps, 0.1).sum()
    return _State(scene, outcome, float(cost + 0.5 * closeness) if cost else 0.0)


def _best(state: _State, generate: _Generator, only_b: bool) -> tuple[Blame, _State] | None:
    in_b = _best_on_side(state, "B", generate(state.scene, state.outcome))
    in_a = None if only_b else _best_on_side(state, "A", generate(state.scene.mirrored(), state.outcome.mirrored()))
    if in_a is None or in_b is None:
        return in_b or in_a
    # Most faults have an inverse of their own kind, which may fit a little better merely by shrinking the noise.
    alike = in_a[0].fault.kind == in_b[0].fault.kind
    blames_a = in_a[1].cost < _BETTER * in_b[1].cost - alike * _CLEARLY * state.cost
    (blame, after), (other, instead) = (in_a, in_b) if blames_a else (in_b, in_a)
    as_good = instead.cost <= after.cost + _CLEARLY * state.cost
    return replace(blame, rival=other.fault if as_good else None), after


def _best_on_side(state: _State, side: str, candidates: Iterator[Fault]) -> tuple[Blame, _State] | None:
    best, agreeing = None, _agreeing(state)
    for fault in candidates:
        blame = Blame(fault, side)
        after = _judged(blame.undo(state.scene))
        gain = state.cost - after.cost
        # A true cause makes boxes agree, unless what it did was to add boxes.
        won = gain if fault.adds_boxes else _agreeing(after) - agreeing
        worthwhile = gain >= _CLEARLY * state.cost and won >= fault.least
        if worthwhile and (best is None or after.cost < _BETTER * best[1].cost):
            best = blame, after
    return best


def _agreeing(state: _State) -> int:
    """Count the respects (place, class, score) in which matched boxes agree."""
    scene, outcome = state.scene, state.outcome
    a, b = scene.right[outcome.a[outcome.matched]], scene.faulty[outcome.b[outcome.matched]]
    placed = ~scene.rules.moved(a.boxes, b.boxes)
    steady = np.abs(a.scores - b.scores) <= scene.rules.score_slack
    return int(placed.sum() + (placed & (a.classes == b.classes)).sum() + (placed & steady).sum())
