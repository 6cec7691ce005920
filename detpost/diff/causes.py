"""Name what lies behind the differences, but only where undoing it explains most of them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from detpost.diff import faults
from detpost.diff.classify import SERIOUS, Kind, Outcome
from detpost.diff.faults import Fault, Scene

_SAMPLE_BOXES, _SAMPLE_PAIRS = 3_000, 300_000
_MOST_AT_ONCE = 3
_BETTER = 0.9  # a later, less plain fault must leave at most this share of what an earlier one leaves


@dataclass(frozen=True)
class Cause:
    kind: str
    detail: str
    bug: str
    explains: int  # changes; with several causes, all of them together
    of: int
    side: str | None = None
    parameters: dict[str, float] = field(default_factory=dict)
    left: dict[str, int] = field(default_factory=dict)  # by kind, once it is undone


@dataclass(frozen=True, eq=False)
class _Blame:
    fault: Fault
    side: str

    def undo(self, scene: Scene) -> Scene:
        return self.fault.undo(scene) if self.side == "B" else self.fault.undo(scene.mirrored()).mirrored()


@dataclass(frozen=True, eq=False)
class _State:
    scene: Scene
    outcome: Outcome
    cost: float


def find_causes(scene: Scene, outcome: Outcome, inputs_wh: Sequence[tuple[int, int]]) -> list[Cause]:
    changes = outcome.count(*SERIOUS)
    if not changes:
        return []
    if empty := _empty_side(outcome, changes):
        return [empty]
    generators: list[Callable[[Scene, Outcome], Iterator[Fault]]] = [
        lambda one, _: faults.misplacements(one, inputs_wh),
        faults.mislabellings,
        faults.misscorings,
        faults.repetitions,
    ]
    # While faults are fitted, a moved box is never put down to NMS.
    state = _judged(_sample(replace(scene, rules=replace(scene.rules, may_swap=False)), outcome))
    blamed: list[_Blame] = []
    while len(blamed) < _MOST_AT_ONCE and state.cost:
        options = [(found, generate) for generate in generators if (found := _best(state, generate))]
        if not options:
            break
        (blame, state), generate = min(options, key=lambda option: option[0][1].cost)
        generators.remove(generate)
        blamed.append(blame)
    if not blamed:
        return []
    for blame in blamed:
        scene = blame.undo(scene)
    after = scene.outcome()
    explained = changes - after.count(*SERIOUS)
    if explained * 2 <= changes:
        return []
    left = {kind.word: count for kind in SERIOUS if (count := after.count(kind))}
    return [
        Cause(
            one.fault.kind,
            f"{one.side}'s {one.fault.what}",
            one.fault.bug,
            explained,
            changes,
            one.side,
            one.fault.parameters,
            left,
        )
        for one in blamed
    ]


def _empty_side(outcome: Outcome, changes: int) -> Cause | None:
    bug = "quantisation collapsed the scores, or the input range or the layout is wrong"
    for side, kind in (("B", Kind.LOST), ("A", Kind.GAINED)):
        missing = outcome.count(kind)
        # Boxes that only sank under the threshold are a matter of scores.
        sunk = int(((outcome.kinds == kind) & (outcome.iou > 0)).sum())
        found = len(outcome.kinds) - missing
        if found <= 0.02 * missing and sunk * 2 <= missing:
            what = f"only {found:,} of the boxes" if found else "nothing at all"
            return Cause("empty", f"{side} found {what}", bug, missing, changes, side)
    return None


def _sample(scene: Scene, outcome: Outcome) -> Scene:
    """Keep evenly spread images, preferring those that changed: faults are fitted on these, and checked on all."""
    counts = [np.bincount(side.image, minlength=len(scene.sizes)) for side in (scene.right, scene.faulty)]
    boxes, pairs = np.minimum(*counts), counts[0] * counts[1]
    if boxes.sum() <= _SAMPLE_BOXES and pairs.sum() <= _SAMPLE_PAIRS:
        return scene
    serious = np.isin(outcome.kinds, SERIOUS)
    rows = outcome.a[serious], outcome.b[serious]
    changed = np.union1d(scene.right.image[rows[0][rows[0] >= 0]], scene.faulty.image[rows[1][rows[1] >= 0]])
    order = changed[np.argsort(changed * 0.6180339887 % 1)]
    load = np.maximum(
        boxes[order].cumsum() / _SAMPLE_BOXES, np.minimum(pairs[order], _SAMPLE_PAIRS / 20).cumsum() / _SAMPLE_PAIRS
    )
    chosen = order[: max(1, int((load <= 1).sum()))]

    def thinned(side: faults.Table) -> faults.Table:
        side = side[np.isin(side.image, chosen)]
        by_score = np.lexsort((-side.scores, side.image))
        ranks = np.arange(len(side)) - np.searchsorted(side.image, side.image)
        return side[np.sort(by_score[ranks < max(150, 600 // len(chosen))])]

    return replace(scene, right=thinned(scene.right), faulty=thinned(scene.faulty))


def _judged(scene: Scene) -> _State:
    """Place, class and score are charged apart, so that mending one of two faults shows as progress."""
    outcome = scene.outcome()
    a, b = scene.right[outcome.a[outcome.matched]], scene.faulty[outcome.b[outcome.matched]]
    gaps = np.abs(a.scores - b.scores)
    flaws = scene.rules.moved(a.boxes, b.boxes), a.classes != b.classes, gaps > scene.rules.score_slack
    # The small terms let the closer of two fits win where the tolerances cannot tell them apart.
    cost = sum(0.6 * flaw.sum() for flaw in flaws) + outcome.count(Kind.LOST, Kind.GAINED)
    closeness = (1 - outcome.iou[outcome.matched]).sum() + np.minimum(gaps, 0.1).sum()
    return _State(scene, outcome, float(cost + 0.5 * closeness) if cost else 0.0)


def _best(state: _State, generate: Callable[[Scene, Outcome], Iterator[Fault]]) -> tuple[_Blame, _State] | None:
    best = None
    agreeing = _agreeing(state)
    for side, scene, outcome in (
        ("B", state.scene, state.outcome),
        ("A", state.scene.mirrored(), state.outcome.mirrored()),
    ):
        for fault in generate(scene, outcome):
            blame = _Blame(fault, side)
            after = _judged(blame.undo(state.scene))
            gain = state.cost - after.cost
            # A true cause makes boxes agree; only missing NMS is mended by removing some.
            won = _agreeing(after) - agreeing if fault.kind != "missing-nms" else gain
            worthwhile = gain >= 0.15 * state.cost and won >= fault.least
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
