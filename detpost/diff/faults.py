"""The faults that one side may have, fitted to the data. Each can be undone; `causes` judges whether that helps."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from detpost.core.detections import Floats, Ints
from detpost.diff import geometry
from detpost.diff.classify import Outcome, Rules, classify
from detpost.diff.table import Table, overlapping
from detpost.settings import DEFAULT_IOU

# COCO's 80 classes among its 91 category ids.
_COCO_IDS = np.delete(np.arange(91), [0, 12, 26, 29, 30, 45, 66, 68, 69, 71, 83])


@dataclass(frozen=True, eq=False)
class Scene:
    """Two sides, of which the second is suspected."""

    right: Table
    faulty: Table
    sizes: Floats  # of each image; NaN where unknown
    rules: Rules

    def mirrored(self) -> "Scene":
        return Scene(self.faulty, self.right, self.sizes, self.rules.mirrored())

    def outcome(self) -> Outcome:
        return classify(self.right, self.faulty, self.rules)


@dataclass(frozen=True, eq=False)
class Fault:
    kind: str
    what: str  # completes "B's ..."
    bug: str
    undo: Callable[[Scene], Scene]
    parameters: dict[str, float] = field(default_factory=dict)
    least: int = 2  # changes that it must explain; what was fitted needs more


def misplacements(scene: Scene, inputs_wh: Sequence[tuple[int, int]]) -> Iterator[Fault]:
    with np.errstate(all="ignore"):
        warps = list(geometry.warps(_hints(scene), inputs_wh))
    for warp in warps:
        least = 3 if warp.parameters else 2
        yield Fault(warp.kind, f"boxes {warp.what}", warp.bug, partial(_unwarped, warp), dict(warp.parameters), least)
    what = "boxes are turned or mirrored in some pictures"
    yield Fault("orientation", what, geometry.TURNS[0].bug, _turned_back, least=6)


def _hints(scene: Scene) -> geometry.Hints:
    """Pair the strongest box of each image, and of each class in it: that needs no overlap."""
    right, faulty = (side[side.listed & ~side.further] for side in (scene.right, scene.faulty))
    pairs = []
    for by_class in (0, 1):
        strongest = []
        for side in (right, faulty):
            order = np.argsort(-side.scores, kind="stable")
            keys, firsts = np.unique((side.image * 2**32 + side.classes * by_class)[order], return_index=True)
            strongest.append((keys, order[firsts]))
        _, i, j = np.intersect1d(strongest[0][0], strongest[1][0], return_indices=True)
        pairs.append((strongest[0][1][i], strongest[1][1][j]))
    # Where the classes are faulty too, they pair only strangers.
    i, j = pairs[0]
    if (right.classes[i] == faulty.classes[j]).sum() * 2 >= len(i):
        i, j = pairs[1]
    sizes, boxes = scene.sizes[right.image[i]], faulty.boxes[j]
    return geometry.Hints(right.boxes[i], np.where((boxes == 0) | (boxes == np.tile(sizes, 2)), np.nan, boxes), sizes)


def _unwarped(warp: geometry.Warp, scene: Scene) -> Scene:
    right, faulty = scene.right, scene.faulty
    own, others = scene.sizes[faulty.image], scene.sizes[right.image]
    with np.errstate(all="ignore"):
        restored = replace(faulty, boxes=np.nan_to_num(warp.undo(faulty.boxes, own)))
        if not (faulty.boxes <= np.tile(own, 2) + 1).all() or (faulty.boxes < -1).any():
            return replace(scene, faulty=restored)
        # The faulty side may have been clipped after the fault. What it lost so is taken from the other side too.
        warped = warp.apply(right.boxes, others)
        clipped = np.clip(warped, 0, np.tile(others, 2))
        if not (clipped != warped).any():
            return replace(scene, faulty=restored)
        visible = np.nan_to_num(warp.undo(clipped, others))
    gone = np.any((clipped[:, 2:] == clipped[:, :2]) & (warped[:, 2:] != warped[:, :2]), axis=1)
    if gone.mean() > 0.5:  # pushing the boxes out of sight explains nothing
        return replace(scene, faulty=restored)
    flat = np.any(faulty.boxes[:, 2:] == faulty.boxes[:, :2], axis=1)
    return replace(scene, right=replace(right, boxes=visible)[~gone], faulty=restored[~flat])


def _turned_back(scene: Scene) -> Scene:
    """Turn each image back by itself, where that makes most of its boxes fit."""
    faulty, count = scene.faulty, len(scene.sizes)
    counted = faulty.listed & ~faulty.further

    def fitting(boxes: Floats) -> Ints:
        _, rows, _ = overlapping(scene.right, replace(faulty, boxes=boxes)[counted], 0.85)
        return np.bincount(faulty.image[counted][np.unique(rows)], minlength=count)

    boxes, best = (
        faulty.boxes,
        np.maximum(fitting(faulty.boxes), np.bincount(faulty.image[counted], minlength=count) // 2),
    )
    for turn in geometry.TURNS:
        turned = np.nan_to_num(turn.undo(faulty.boxes, scene.sizes[faulty.image]))
        fits = fitting(turned)
        boxes, best = np.where((fits > best)[faulty.image, None], turned, boxes), np.maximum(best, fits)
    return replace(scene, faulty=replace(faulty, boxes=boxes))


def mislabellings(scene: Scene, outcome: Outcome) -> Iterator[Fault]:
    right, faulty = scene.right, scene.faulty
    # Overlap alone pairs the boxes here, since the classes are in doubt.
    blind = [replace(side, classes=np.zeros_like(side.classes)) for side in (right, faulty)]
    pairs = classify(blind[0], blind[1], scene.rules)
    i, j = pairs.a[pairs.matched], pairs.b[pairs.matched]
    wrong = right.classes[i] != faulty.classes[j]
    if wrong.sum() < 2:
        return
    shift, _ = Counter((faulty.own_ids[j] - right.own_ids[i])[wrong].tolist()).most_common(1)[0]
    several = len(np.unique(right.own_ids[i][faulty.own_ids[j] - right.own_ids[i] == shift])) > 1
    if shift and (several or abs(shift) == 1):
        bug = "one side counts a background class, or starts at 1"
        undo = partial(_by_ids, lambda ids: ids, lambda ids: ids - shift)
        yield Fault("class-shift", f"class ids are off by {shift:+d}", bug, undo, {"shift": shift}, 2 if several else 3)
    for start in (0, 1):
        what = "class ids are COCO's 91 category ids" + " minus 1" * start + ", where the other side counts 80 classes"
        undo = partial(_by_ids, lambda ids: _COCO_IDS.take(ids, mode="clip"), partial(np.add, start))
        yield Fault("class-map", what, "the two id lists were mixed up; the right --names aligns them", undo, least=3)

    votes = Counter(zip(faulty.classes[j].tolist(), right.classes[i].tolist(), strict=True))
    totals, mostly_wrong = Counter(faulty.classes[j].tolist()), wrong.mean() > 0.5
    mapping = {
        own: other
        for (own, other), count in votes.items()
        if own != other and count > 0.6 * totals[own] and (count >= 3 or mostly_wrong)
    }
    if mapping and sum(votes[pair] for pair in mapping.items()) >= 1.5 * len(mapping):
        bug = "the list of class names is another one, or in another order"
        what = f"classes are consistently renamed ({len(mapping)} of them)"
        yield Fault("class-map", what, bug, partial(_renamed, mapping), {"classes": len(mapping)}, least=4)


def _by_ids(for_right: Callable[[Ints], Ints], for_faulty: Callable[[Ints], Ints], scene: Scene) -> Scene:
    right = replace(scene.right, classes=for_right(scene.right.own_ids))
    return replace(scene, right=right, faulty=replace(scene.faulty, classes=for_faulty(scene.faulty.own_ids)))


def _renamed(mapping: dict[int, int], scene: Scene) -> Scene:
    known, places = np.unique(scene.faulty.classes, return_inverse=True)
    classes = np.array([mapping.get(one, one) for one in known.tolist()], np.int64)[places]
    return replace(scene, faulty=replace(scene.faulty, classes=classes))


def misscorings(scene: Scene, outcome: Outcome) -> Iterator[Fault]:
    paired = (outcome.a >= 0) & (outcome.b >= 0)
    right, faulty = scene.right.scores[outcome.a[paired]], scene.faulty.scores[outcome.b[paired]]
    if len(right) < 2:
        return
    listed = scene.faulty.scores[scene.faulty.listed]
    if listed.min(initial=1) >= 0.495 and listed.max(initial=0) <= 0.74:
        what, bug = "scores went through a sigmoid twice", "the graph already ends in a sigmoid"
        yield Fault("double-sigmoid", what, bug, partial(_rescored, lambda scores: 1 / (1 + np.exp(-scores))))

    ceiling, levels = float(listed.max(initial=0)), np.unique(listed)
    at_ceiling = (faulty >= ceiling - 0.02) & (right > ceiling + scene.rules.score_tol)
    stepped = len(levels) * 3 <= len(listed) and len(levels) <= 64
    if at_ceiling.sum() >= 2 or (stepped and right.max() > ceiling + scene.rules.score_tol):

        def capped(scores: Floats) -> Floats:
            nearest = levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, scores)]
            return np.minimum(np.where(stepped & (scores > levels[0]), nearest, scores), ceiling)

        what = f"scores stop at {ceiling:.2f}, and take {len(levels):,} distinct values"
        bug = "quantisation saturates them; calibrate on pictures with clear objects, or keep the last layers in float"
        yield Fault("score-ceiling", what, bug, partial(_rescored, capped), {"ceiling": ceiling, "levels": len(levels)})

    usable = (right > 0) & (faulty != 1)
    factor = float(np.median(faulty[usable] / right[usable])) if usable.any() else 1
    if factor > 0 and abs(factor - 1) > 0.02:
        threshold = scene.rules.threshold
        like = f"; a threshold of {threshold * factor:.3g} there equals {threshold:g}" if threshold else ""
        bug = "objectness is multiplied in on one side only, or a dequantisation scale is wrong"
        undo = partial(_rescored, lambda scores: np.minimum(scores * factor, max(ceiling, 1)))
        yield Fault("score-scale", f"scores are {factor:.3g} times as high{like}", bug, undo, {"factor": factor}, 3)


def _rescored(fault: Callable[[Floats], Floats], scene: Scene) -> Scene:
    """Give the sound side the same fault: a ceiling has no inverse."""
    right = scene.right
    own = scene.rules.threshold or right.scores[right.listed].min(initial=1) - 1e-3
    theirs = scene.rules.threshold or scene.faulty.scores[scene.faulty.listed].min(initial=1) - 1e-3
    threshold = max(theirs, float(fault(np.array([own]))[0]))
    if threshold >= scene.faulty.scores.max(initial=0):  # nothing would be left to compare
        return scene
    return replace(
        scene, right=replace(right, scores=fault(right.scores)), rules=replace(scene.rules, threshold=threshold)
    )


def repetitions(scene: Scene, outcome: Outcome) -> Iterator[Fault]:
    if (outcome.a < 0).sum() > (outcome.b < 0).sum():
        bug = "NMS is missing, or its overlap threshold is much higher"
        yield Fault("missing-nms", "boxes repeat one another", bug, _suppressed)


def _suppressed(scene: Scene) -> Scene:
    def leaders(side: Table) -> Table:
        counted = np.flatnonzero(side.listed & ~side.further)
        own = side[counted]
        i, j, _ = overlapping(own, own, scene.rules.nms_iou or DEFAULT_IOU)
        weaker = (own.scores[i] < own.scores[j]) | ((own.scores[i] == own.scores[j]) & (i > j))
        return side[np.delete(np.arange(len(side)), counted[i[weaker & (own.classes[i] == own.classes[j])]])]

    return replace(scene, right=leaders(scene.right), faulty=leaders(scene.faulty))
