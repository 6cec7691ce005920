"""Test a reading of a model's outputs by its behaviour: under the right one, the boxes follow the image.

The model is shown four views of an image. Moving the image by whole strides checks positions, units and the order of
rows. Mirroring it checks where a box's centre lies, and squeezing it checks which size is the width. Two more checks
catch wrong anchors: neighbouring candidates must decode to the same box, and boxes on known objects must fit them.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from detpost.arrays import Floats, Ints
from detpost.core.boxes import box_iou
from detpost.core.candidates import Candidates, Kept
from detpost.core.placement import Placement, Units
from detpost.graph.origins import Origins
from detpost.model.card import Input, Output
from detpost.model.identify.scored_boxes import (
    CONFIDENT,
    ENOUGH_BOXES,
    FAIR_SCORE,
    ScoredBoxes,
    best_ious,
    concentric,
    consensus_of,
    drift_of,
    following,
    one_per_object,
    widening_of,
)
from detpost.model.identify.views import ProbeImage, View, ViewKind, shift_for
from detpost.model.layouts import read_candidates

_HIGH_SCORE = 0.6  # from this score on, it should find the same object in every view
# Shares of the boxes that move with the image. Between the two, the test is inconclusive.
_FOLLOWING = 0.55
_NOT_FOLLOWING = 0.35
_MOST_DRIFT = 0.12  # see `drift_of`; with the right reading, 74 real detectors stayed within 0.04
# Limits on mean IoU. They lie between what 24 real detectors gave, and what they gave with swapped columns.
_GOOD_IOU = 0.78
FAIR_IOU = 0.68
BAD_IOU = 0.59
_BAD_IOU_IF_SMALL = 0.45  # small boxes overlap less even when they are right
_SMALL_SIDE = 32  # pixels of the input
_LOOSELY_BOXED = ("face", "dining table")  # detectors differ on where these end
# Limits on the result of `widening_of`.
_SWAPPED = 1.15
_SURELY_SWAPPED = 1.65


class OutOfInferences(Exception):
    """The experiment may run no more. It is no ModelError, which would only end the test of one reading."""


@dataclass(frozen=True)
class Sample:
    """A model's outputs for one image, or as another runtime saved them."""

    arrays: Mapping[str, NDArray[Any]]
    size_wh: tuple[int, int] | None
    batch: int | None = None
    image_wh: tuple[int, int] | None = None  # the image size that was passed to the model

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: array.shape for name, array in self.arrays.items()}

    def in_pixels(self, points: Floats, units: Units) -> Floats:
        """Convert (..., 2) points to pixels of the input."""
        assert self.size_wh is not None
        return Placement(self.image_wh or self.size_wh, self.size_wh, self.size_wh).to_input(points, units)

    def describe(self) -> str:
        return "; ".join(f"{name} {array.dtype} {array.shape}" for name, array in self.arrays.items())


@dataclass(frozen=True, eq=False)
class Trial:
    """The result of testing one reading on one image."""

    status: Literal["passed", "failed", "open"] = "open"
    reason: str = ""
    confirmed: bool = False  # the model found an object, and every view confirmed it
    high_scores: bool = False  # the best score was high in every view
    fit: float | None = None  # the mean IoU of all boxes that should coincide
    strength: float = 0.0  # the summed scores of the best boxes that the mirrored view confirms
    responds: bool = True  # the boxes depend on the image at all
    wrong_units: bool = False  # several boxes miss the image's move by the same share
    is_near_miss: bool = False  # it failed only by a mirror in which the boxes still overlap, as false ones may
    repeats: bool = False  # the strong boxes repeat one another, so they need NMS
    objects: ScoredBoxes | None = None  # one box for each object in the base view
    labels: tuple[tuple[str, int], ...] = ()  # the known objects that were found, each with the model's class id

    @property
    def decisive(self) -> bool:
        """Whether the reading failed on known objects or in its units, so that no other image can change the result."""
        is_clear = self.status == "failed" and self.high_scores and not self.is_near_miss
        return is_clear and (bool(self.labels) or self.wrong_units)

    @property
    def moved(self) -> bool:
        """Whether the boxes moved with the image, whatever the other views showed."""
        return self.responds and (self.status == "passed" or self.fit is not None)

    @property
    def weight(self) -> tuple[int, bool]:
        """Orders a reading's trials by how much they show. A failure yields only to a confirmation as confident."""
        if self.confirmed or self.status == "failed":
            return 2 + int(self.high_scores), self.confirmed
        return int(self.moved), self.status == "open"


@dataclass(frozen=True)
class Experiment:
    """Tests readings of one model."""

    run: Callable[[View, Input], Sample]  # must cache, since all readings share the views; may raise OutOfInferences
    strongest: Callable[[Candidates], Kept]  # of the first image, without NMS
    trace: Callable[[View, Input], Origins] = lambda _view, _spec: Origins()
    live: bool = True  # False for saved outputs, which are the same for every image

    def sample(self, image: ProbeImage, spec: Input, kind: ViewKind = "base") -> Sample:
        return self.run(View(image, kind, spec.size_wh), spec)

    def test(self, image: ProbeImage, output: Output, spec: Input, weak_too: bool = True) -> Trial:
        """Test a reading on an image. Raises ModelError if the model fails, or if its outputs do not fit the reading.

        With `weak_too`, a model that finds nothing is tested on its strongest rows, however weak they are.
        """
        trial = self.test_once(image, output, spec, weak_too)
        has_queries = not output.nms and "class_ids" not in output.roles
        if has_queries and image.objects and trial.responds and not trial.confirmed:
            trial = self._test_on_known_objects(image, output, spec) or trial
        if trial.status != "failed" or trial.decisive:
            return trial
        if image.is_variant:
            return replace(trial, status="open")
        # One box that comes and goes can fail a correct reading. A wrong one fails again.
        again = self.test_once(image.reframed, output, spec)
        if again.confirmed:
            return replace(again, objects=trial.objects)
        assert trial.objects is not None
        if trial.high_scores:
            is_scant = (trial.objects.scores >= _HIGH_SCORE).sum() < ENOUGH_BOXES and (again.fit or 0) >= BAD_IOU
        else:
            is_scant = len(trial.objects.scores) < ENOUGH_BOXES
        if is_scant and again.status != "failed":
            return replace(trial, status="open")
        return trial

    def test_once(self, image: ProbeImage, output: Output, spec: Input, weak_too: bool = False) -> Trial:
        base = self.boxes(image, output, spec, "base")
        found_object = base.best_score >= CONFIDENT
        if not len(base.scores) or not (weak_too or found_object):
            return Trial(reason=f"the model finds nothing in {image.name}")

        objects = one_per_object(base)
        consensus = consensus_of(base) if found_object else None
        consensus_iou = consensus.iou if consensus and output.nms else None
        repeats = consensus is not None and consensus.mostly_repeats and consensus.iou > FAIR_IOU
        if not self._responds(image, output, spec):
            reason = "its boxes do not depend on the image" if self.live else "saved outputs cannot be tested"
            return Trial(reason=reason, fit=consensus_iou, responds=False, repeats=repeats, objects=objects)

        moved = self.boxes(image, output, spec, "moved")
        trial = _test_move(objects, base.best_score, moved, shift_for(spec.size_wh), image.name)
        if trial.status == "failed" and (box_iou(objects.boxes, np.r_[0, 0, spec.size_wh]) > FAIR_IOU).all():
            trial = Trial(reason=f"its only boxes on {image.name} fill the input, and so cannot move")
        trial = replace(trial, repeats=repeats, objects=objects)
        if trial.status != "passed" or not found_object:
            return trial

        mirrored = self.boxes(image, output, spec, "mirrored")
        squeezed = self.boxes(image, output, spec, "squeezed")
        trial = _judged(trial, mirrored, squeezed, consensus_iou, View(image, "base", spec.size_wh), output)
        drift = drift_of(objects, moved, shift_for(spec.size_wh))
        if trial.status != "failed" and drift > _MOST_DRIFT:
            reason = f"the boxes' units are not the input's: they miss a move of {image.name} by {drift:.0%}"
            return replace(trial, status="failed", reason=reason, confirmed=False, wrong_units=True)
        return trial

    def _test_on_known_objects(self, image: ProbeImage, output: Output, spec: Input) -> Trial | None:
        """Confirm a reading whose box fits a known object of an image that fills the input.

        A DETR at a small size sees objects in the canvas around the other views, and different ones in each.
        """
        filling = View(image, "base", spec.size_wh, (0, 0, *spec.size_wh))
        objects, mirrored = (
            one_per_object(self.boxes_in(view, output, spec)) for view in (filling, replace(filling, kind="mirrored"))
        )
        base = replace(filling, window=None)
        ious, labels = _match_known_objects(objects, base)
        in_mirror, _ = _match_known_objects(mirrored, base)
        in_both = (min(iou, in_mirror.get(label, 0)) for label, iou in ious.items() if label not in _LOOSELY_BOXED)
        fit = max(in_both, default=0)
        if fit < _GOOD_IOU:
            return None
        reason = f"its box on a known object of {image.name} fits by an overlap of {fit:.2f}, also when mirrored"
        strength = float(objects.scores[:ENOUGH_BOXES].sum())
        high_scores = objects.best_score >= _HIGH_SCORE
        return Trial("passed", reason, True, high_scores, fit, strength, objects=objects, labels=labels)

    def _responds(self, image: ProbeImage, output: Output, spec: Input) -> bool:
        before = _candidates(output, self.sample(image, spec)).boxes
        after = _candidates(output, self.sample(image, spec, "moved")).boxes
        return before.shape != after.shape or not np.allclose(before, after, rtol=1e-4, atol=1e-5, equal_nan=True)

    def boxes(self, image: ProbeImage, output: Output, spec: Input, kind: ViewKind) -> ScoredBoxes:
        return self.boxes_in(View(image, kind, spec.size_wh), output, spec)

    def boxes_in(self, view: View, output: Output, spec: Input) -> ScoredBoxes:
        """Return the strongest candidates of a view, without NMS."""
        sample = self.run(view, spec)
        kept = self.strongest(_candidates(output, sample))
        in_pixels = sample.in_pixels(kept.boxes.reshape(-1, 2, 2), output.units).reshape(-1, 4)
        return ScoredBoxes(view.to_base(in_pixels), kept.scores[:, 0].astype(float), kept.class_ids[:, 0])


def results_differ(a: Trial, b: Trial) -> bool:
    """Return whether two readings of one view give different boxes, classes or scores."""
    if a.objects is None or b.objects is None:
        return a.objects is not b.objects
    same = box_iou(a.objects.boxes[:, None], b.objects.boxes[None]) > FAIR_IOU
    same &= a.objects.class_ids[:, None] == b.objects.class_ids
    same &= np.abs(a.objects.scores[:, None] - b.objects.scores) < 0.15
    share_of_a = np.average(same.any(axis=1), weights=a.objects.scores)
    share_of_b = np.average(same.any(axis=0), weights=b.objects.scores)
    return bool(min(share_of_a, share_of_b) < 0.7)


def _candidates(output: Output, sample: Sample) -> Candidates:
    return read_candidates(output, sample.arrays, sample.size_wh, sample.batch)


def _test_move(objects: ScoredBoxes, base_score: float, moved: ScoredBoxes, shift: Ints, name: str) -> Trial:
    """Test whether the boxes moved with the image. Only confident boxes can fail."""
    follows, stays = following(objects, moved, np.tile(shift, 2))
    weak = base_score < CONFIDENT
    weights = None if weak else objects.scores
    share_following = float(np.average(follows, weights=weights))
    count = f"{follows.sum()} of {len(follows)} {'weak boxes' if weak else 'boxes'} moved with {name}"
    if share_following >= _FOLLOWING:
        return Trial("passed", count)

    reason = f"only {count}"
    if stays.any():
        reason += f", and {stays.sum()} stayed put"
    lower_score = min(base_score, moved.best_score)
    failed = share_following < _NOT_FOLLOWING and lower_score >= CONFIDENT
    return Trial("failed" if failed else "open", reason, high_scores=lower_score >= _HIGH_SCORE)


def _judged(
    trial: Trial, mirrored: ScoredBoxes, squeezed: ScoredBoxes, consensus: float | None, base: View, output: Output
) -> Trial:
    """Fail, confirm or reopen a trial whose boxes moved with the image. If the views say little, it stays passed."""
    objects = trial.objects
    assert objects is not None
    weights = objects.scores**4  # boxes with low scores come and go between views
    in_mirror = best_ious(objects, mirrored)
    mirror_iou = float(np.average(in_mirror, weights=weights))
    known_ious, labels = _match_known_objects(objects, base)
    squeezed_iou = float(np.average(best_ious(objects, squeezed), weights=weights))
    ious = [mirror_iou, squeezed_iou, consensus]
    widening = widening_of(objects, one_per_object(squeezed, 0.1))
    if known_ious:
        ious.append(float(np.mean(list(known_ious.values()))))
    fit = float(np.mean([iou for iou in ious if iou is not None]))
    high_scores = min(objects.best_score, mirrored.best_score, squeezed.best_score) >= _HIGH_SCORE
    strength = float(np.sort(objects.scores * (in_mirror > 0.5))[-3:].sum())
    trial = replace(trial, fit=fit, strength=strength, labels=labels, high_scores=high_scores)

    on_grid = bool(output.strides)
    sized = [iou for label, iou in known_ious.items() if label not in _LOOSELY_BOXED]
    # Decoded boxes that are misread are all wrong. If only some are, the model is unsteady, as DETR is at a small size.
    telling_iou = mirror_iou if on_grid else float(in_mirror.max())
    failure = _failure(trial, widening, consensus, telling_iou, sized, base.image.name)
    if failure is not None:
        is_near_miss = telling_iou >= BAD_IOU and not _failure(trial, widening, consensus, 1, sized, base.image.name)
        return replace(trial, status="failed", reason=failure, is_near_miss=is_near_miss)

    keeps_shape = widening <= _SWAPPED
    views_agree = keeps_shape and min(fit, mirror_iou) >= FAIR_IOU
    if views_agree and mirror_iou >= _GOOD_IOU:
        return replace(trial, reason=f"{trial.reason}; other views agree by an overlap of {fit:.2f}", confirmed=True)
    if keeps_shape and not on_grid and len(sized) > 1 and np.mean(sized) >= FAIR_IOU:
        return replace(trial, reason=f"{trial.reason}, and fit {len(sized)} of its known objects", confirmed=True)
    if not views_agree and mirrored.best_score >= CONFIDENT:
        reason = f"{trial.reason}, but other views agree only by an overlap of {fit:.2f}"
        return replace(trial, status="open", reason=reason)
    return trial


def _failure(
    trial: Trial, widening: float, consensus: float | None, mirror_iou: float, known_ious: list[float], name: str
) -> str | None:
    """Return why the views rule the reading out, if they do."""
    objects = trial.objects
    assert objects is not None
    is_sure = objects.best_score >= FAIR_SCORE
    if is_sure and widening > (_SWAPPED if trial.high_scores else _SURELY_SWAPPED):
        return f"widths and heights are swapped when {name} is squeezed"
    is_small = np.average(objects.sides.min(axis=1), weights=objects.scores**4) < _SMALL_SIDE
    least_consensus = _BAD_IOU_IF_SMALL if is_small else BAD_IOU
    if consensus is not None and consensus < least_consensus and objects.best_score >= _HIGH_SCORE:
        return f"neighbouring candidates disagree on their box (overlap {consensus:.2f})"
    least_mirror_iou = least_consensus
    if not is_small and len(objects.scores) >= ENOUGH_BOXES:  # a single object may have no clear outline, as a palm
        least_mirror_iou = FAIR_IOU
    elif len(objects.scores) == 1 and not trial.labels:
        least_mirror_iou = _BAD_IOU_IF_SMALL
    if trial.high_scores and mirror_iou < least_mirror_iou:
        return f"the boxes are elsewhere once {name} is mirrored (overlap {mirror_iou:.2f})"
    if is_sure and len(known_ious) > 1 and np.median(known_ious) < BAD_IOU:
        return f"the boxes have the wrong size for the objects in {name} (overlap {np.median(known_ious):.2f})"
    return None


def _match_known_objects(objects: ScoredBoxes, view: View) -> tuple[dict[str, float], tuple[tuple[str, int], ...]]:
    """Return the best IoU for each known label that was found, and the label and class id of each box on one."""
    image = view.image
    if not image.objects:
        return {}, ()
    corner, size = view.frame()
    known = np.array([box for _, box in image.objects]) * np.tile(size / image.size_wh, 2) + np.tile(corner, 2)
    iou = box_iou(objects.boxes[:, None], known[None])
    nearest = iou.argmax(axis=1)
    best = iou.max(axis=1)
    on_object = concentric(objects.boxes, known[nearest]) & (best > 0.15) & (objects.scores >= CONFIDENT)
    # A detector of everyday things finds the person. Any other may have false boxes here, which say nothing of sizes.
    if not any(image.objects[index][0] in ("person", "face") for index in nearest[on_object]):
        on_object &= best >= BAD_IOU

    rows = np.flatnonzero(on_object)
    labels = tuple((image.objects[nearest[row]][0], int(objects.class_ids[row])) for row in rows)
    # A class means one kind of object. On other kinds than the one that it fits best, its boxes are false ones.
    kinds: dict[int, str] = {}
    ious: dict[str, float] = {}
    for overlap, (label, class_id) in sorted(zip(best[rows].tolist(), labels, strict=True), reverse=True):
        if kinds.setdefault(class_id, label) == label:
            ious.setdefault(label, overlap)
    return ious, labels
