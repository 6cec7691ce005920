"""The boxes that a model gives for one view, and measures of how they differ from those of another."""

from typing import Any, NamedTuple

import numpy as np

from detpost.arrays import Bools, Floats, Ints
from detpost.core.boxes import box_iou, centres_of
from detpost.model.identify.views import SQUEEZE_XY
from detpost.ops.cpu_nms import suppress

CONFIDENT = 0.3  # from this score on, the model has found an object
FAIR_SCORE = 0.5  # below this, a box may be a false one, of any shape
_MOST_OBJECTS = 30
ENOUGH_BOXES = 3  # for what they show not to be chance


class ScoredBoxes(NamedTuple):
    """The strongest candidates of one view, best first, in the base view's pixels."""

    boxes: Floats
    scores: Floats
    class_ids: Ints

    def take(self, rows: Any) -> "ScoredBoxes":
        return ScoredBoxes(self.boxes[rows], self.scores[rows], self.class_ids[rows])

    @property
    def best_score(self) -> float:
        return float(self.scores.max(initial=0))

    @property
    def centres(self) -> Floats:
        return centres_of(self.boxes)

    @property
    def sides(self) -> Floats:
        sides: Floats = np.abs(self.boxes[:, 2:] - self.boxes[:, :2])
        return sides


class Consensus(NamedTuple):
    iou: float  # of the strong candidates with the strongest one at their place
    mostly_repeats: bool  # most of them have such a stronger neighbour


def _strong(rows: ScoredBoxes, share: float) -> ScoredBoxes:
    """Keep the rows that reach a share of the best score, or all rows if none is confident."""
    if rows.best_score < CONFIDENT:
        return rows
    return rows.take(rows.scores >= rows.best_score * share)


def one_per_object(rows: ScoredBoxes, share: float = 0.4) -> ScoredBoxes:
    """Keep one box for each object, or for each of the strongest places if the model finds no object."""
    rows = _strong(rows, share)
    return rows.take(suppress(rows.boxes.astype(np.float32), 0.5)[:_MOST_OBJECTS])


def widening_of(objects: ScoredBoxes, squeezed: ScoredBoxes) -> float:
    """Return 0 if the boxes narrow with a squeezed image, 1 if they keep their shape, and 2 if they widen."""
    same = concentric(objects.boxes[:, None], squeezed.boxes[None])
    rows = np.flatnonzero(same.any(axis=1))
    if not len(rows):
        return 0.0
    before = objects.take(rows)
    after = squeezed.take(same[rows].argmax(axis=1))
    change = np.average(_log_aspect(after) - _log_aspect(before), weights=before.scores**4)
    return float(change / np.log(SQUEEZE_XY[1] / SQUEEZE_XY[0]))


def _log_aspect(rows: ScoredBoxes) -> Floats:
    sides = np.log(rows.sides.clip(1e-3))
    aspect: Floats = sides[:, 0] - sides[:, 1]
    return aspect


def concentric(a: Floats, b: Floats) -> Bools:
    apart = np.abs(a[..., :2] + a[..., 2:] - b[..., :2] - b[..., 2:]) / 2
    near: Bools = np.all(apart <= 0.2 * np.maximum(a[..., 2:] - a[..., :2], b[..., 2:] - b[..., :2]), axis=-1)
    return near


def following(objects: ScoredBoxes, moved: ScoredBoxes, shift: Ints) -> tuple[Bools, Bools]:
    """Mark the boxes that moved with the image, and those that stayed where they were."""
    score_change = np.abs(np.log(moved.scores / objects.scores[:, None]))
    if objects.best_score >= CONFIDENT:
        comparable = (score_change < 0.9) & (objects.class_ids[:, None] == moved.class_ids)
    else:  # A small change of logit multiplies a weak score, and a weak row's class is arbitrary.
        comparable = score_change < 2.3

    def distance_to_nearest(boxes: Floats) -> Floats:
        distances = np.abs(objects.boxes[:, None] - boxes).mean(axis=2)
        nearest: Floats = np.where(comparable, distances, np.inf).min(axis=1, initial=np.inf)
        return nearest

    if_moved = distance_to_nearest(moved.boxes)
    if_fixed = distance_to_nearest(moved.boxes + shift)
    allowed = np.clip(0.2 * objects.sides.mean(axis=1), 2, max(0.4 * shift.mean(), 2))
    return (if_moved <= allowed) & (if_moved < if_fixed), (if_fixed <= allowed) & (if_fixed <= if_moved)


def drift_of(objects: ScoredBoxes, moved: ScoredBoxes, shift: Ints) -> float:
    """Return the share of the image's move by which most boxes overshoot it, or else fall short of it, on one axis.

    This shows units that are slightly wrong, such as pixels of another size. Those boxes still overlap in every view.
    """
    others = one_per_object(moved, 0.1)
    iou = box_iou(objects.boxes[:, None], others.boxes[None])
    matched = iou.max(axis=1, initial=0) > 0.3
    if matched.sum() < ENOUGH_BOXES:
        return 0.0
    errors = (others.centres[iou.argmax(axis=1)] - objects.centres)[matched] / shift
    low, high = np.quantile(errors, (0.25, 0.75), axis=0)
    shared = np.maximum(low, -high)
    are_alike = high - low < shared  # those of an unsteady model each miss the move in their own way
    return float(shared.max(initial=0, where=are_alike))


def best_ious(objects: ScoredBoxes, other_view: ScoredBoxes) -> Floats:
    """Return each object's best IoU in another view. Classes are ignored: a mirrored left hand is a right hand."""
    others = one_per_object(other_view, 0.1)
    best: Floats = box_iou(objects.boxes[:, None], others.boxes[None]).max(axis=1, initial=0)
    return best


def consensus_of(rows: ScoredBoxes) -> Consensus | None:
    """Compare strong candidates with the strongest one at their place. Returns None if too few have such a one."""
    rows = _strong(rows, 0.3)
    same = concentric(rows.boxes[:, None], rows.boxes[None]) & (rows.class_ids[:, None] == rows.class_ids)
    strongest = same.argmax(axis=1)
    is_repeat = strongest < np.arange(len(strongest))
    if is_repeat.sum() < ENOUGH_BOXES:
        return None
    ious = box_iou(rows.boxes[is_repeat], rows.boxes[strongest[is_repeat]])
    return Consensus(float(np.average(ious, weights=rows.scores[is_repeat])), bool(is_repeat.mean() > 0.5))
