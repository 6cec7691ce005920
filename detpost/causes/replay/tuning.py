"""Choose what follows the model, for a given input. It works on stored outputs, so it costs no inference."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, product
from typing import Any

import numpy as np

from detpost.causes.fitted.fault import Fault
from detpost.causes.replay.evidence import LEAST_NOISE, MOST_NOISE, Evidence, without_score_faults
from detpost.causes.replay.hypothesis import Hypothesis, ReplayedCause, Stage
from detpost.causes.table import causes_between, replayed_causes

_PRICE = 1.35  # each further mistake must divide the misses by this
_MOST_ROWS = 12_000  # before NMS, in the images that are used
_SCREENED_IMAGES = 5
_COARSE_IOUS = (0.5, 0.7, 0.3, 0.1, 0.9, 1.0)
_IOU_STEPS = (0.01, -0.01, 0.02, -0.02)
_NMS_FINALISTS = 3
_NO_CAP = 100_000  # scripts seldom have one
_FEWEST_AT_A_LOW_CAP = 3  # images that have just that many boxes
_LOW_CAP = 5
_MOST_KEPT_CLASSES = 6
_BOXES_A_KEPT_CLASS = 5
_THRESHOLDS = tuple(step / 20 for step in range(2, 19))
_SEPARATE_THRESHOLDS = (0.25, 0.4, 0.45, 0.5)


class _Misses:
    """Counts the boxes that a hypothesis gets wrong in some images, and remembers each one that was tried."""

    def __init__(self, evidence: Evidence, images: Sequence[int], faults: Sequence[Fault]) -> None:
        self.tried: dict[Any, tuple[Hypothesis, int]] = {}
        self._evidence, self._images, self._faults = evidence, images, faults

    def __call__(self, hypothesis: Hypothesis) -> int:
        key = hypothesis.after_model
        if key not in self.tried:
            faults = self._faults if hypothesis.get("scoring") is None else without_score_faults(self._faults)
            self.tried[key] = hypothesis, int(self._evidence.misses(hypothesis, self._images, faults).sum())
        return self.tried[key][1]


class Tuning:
    """Finds the post-processing that leaves the fewest misses, for the fewest mistakes."""

    def __init__(
        self, evidence: Evidence, start: Hypothesis, best: Hypothesis, faults: Sequence[Fault], images: Sequence[int]
    ) -> None:
        """`best` has the input to keep, and `start` the reference's post-processing."""
        totals = accumulate(evidence.replayer.row_count(image, best) for image in images)
        images = [image for image, total in zip(images, totals, strict=True) if total <= _MOST_ROWS] or images[:1]
        self._evidence = evidence = evidence.tolerating_noise(best, images, faults)
        self._start = start
        self._images, self._faults = images, faults
        self._port = evidence.replayer.port
        self._boxes = evidence.box_count(images)
        self._box_counts = np.bincount(evidence.table.image[~evidence.table.further & evidence.table.listed])

        self._plain = best  # with no mistake after the model
        for cause in replayed_causes(Stage.NMS, Stage.OUTPUT, Stage.TUNED):
            self._plain = self._plain.changed(**cause.settings_of(start))
        if self._box_counts.max(initial=0) > self._plain.selection.max_det:
            self._plain = self._plain.changed(max_det=_NO_CAP)

        self._misses = _Misses(evidence, images, faults)
        # The many forms of NMS are first tried on the images that tell most.
        by_image = evidence.misses(self._plain, images, faults)
        self._telling = sorted(images, key=lambda image: -by_image[image])[:_SCREENED_IMAGES]
        self._screened_misses = _Misses(evidence, self._telling, faults)

    def run(self, is_final: bool) -> Hypothesis:
        """The rarer forms of NMS take long to try, so the input must be right, or close if the search `is_final`."""
        if not self._misses(self._plain):
            return self._plain
        plain = self._best_truncation(self._plain)
        if not self._misses(plain):
            return plain

        best = self._best_scoring(plain) if self._evidence.replayer.has_objectness else plain
        best = self._best_threshold(best)
        best = self._best_value(best, "whole_input_pixels", [True])
        best = self._best_value(best, "max_det", self._caps())
        best = self._best_value(best, "classes", self._class_lists())
        best = self._best_nms(best, tries_all=self._has_input_within(MOST_NOISE if is_final else LEAST_NOISE))
        best = self._best_threshold(best)
        for cause in replayed_causes(Stage.OUTPUT):
            options = [best.changed(**settings) for settings in cause.values(self._start, self._port)]
            if cause.only_drops:
                options = self._sparing_filters(options, best)
            best = min([best, *options], key=self._cost)
        close_call = self._best_value(plain, "iou", [plain.selection.iou + step for step in _IOU_STEPS])
        best = min(close_call, best, key=self._cost)
        for cause in causes_between(best, plain):  # a later mistake may have made an earlier one needless
            best = min(best, best.changed(**cause.settings_of(plain)), key=self._cost)
        return best

    def is_doubtful(self, best: Hypothesis, cause: ReplayedCause) -> bool:
        """Tell whether a mistake rests on too few boxes, or another one explains them as well. Call it after `run`."""
        mistakes = causes_between(best, self._plain)
        if cause not in mistakes:
            return False
        left = self._misses(best)
        gain = self._misses(best.changed(**cause.settings_of(self._plain))) - left
        if gain < cause.fewest_boxes or left > gain / 2 + self._boxes // 100:
            return True
        if left and cause.only_drops and not self._evidence.rules.compares_scores:
            return True  # all filters drop much the same weak boxes
        screened = self._screened_misses(best)
        rivals = [rival for rival, misses in self._screened_misses.tried.values() if misses <= screened]
        rivals += [rival for rival, _ in self._misses.tried.values()]
        for rival in rivals:
            others = causes_between(rival, self._plain)
            if cause not in others and len(others) <= len(mistakes) and self._misses(rival) <= left:
                return True
        return False

    def fitting_ious(self, best: Hypothesis) -> tuple[float, float]:
        """Return the lowest and the highest of the usual thresholds that do as well as that of `best`."""

        def furthest(step: float) -> float:
            iou = best.selection.iou
            while 0 < iou + step < 1 and self._misses(best.changed(iou=round(iou + step, 2))) <= self._misses(best):
                iou = round(iou + step, 2)
            return iou

        return furthest(-0.05), furthest(0.05)

    def _cost(self, hypothesis: Hypothesis, misses: Callable[[Hypothesis], int] | None = None) -> float:
        count = (misses or self._misses)(hypothesis)
        return (count + 0.5) * _PRICE ** len(causes_between(hypothesis, self._plain))

    def _sparing_filters(self, filters: Sequence[Hypothesis], best: Hypothesis) -> list[Hypothesis]:
        """Return the filters that spare the script's boxes, as its own does. Any filter removes many weak ones."""
        most = self._evidence.unexplained(best, self._images, self._faults) + self._boxes // 100
        return [tried for tried in filters if self._evidence.unexplained(tried, self._images, self._faults) <= most]

    def _best_value(self, hypothesis: Hypothesis, key: str, values: Iterable[Any]) -> Hypothesis:
        """Try other values for one setting. In a tie, the hypothesis stays as it is."""
        return min([hypothesis, *(hypothesis.changed(**{key: value}) for value in values)], key=self._cost)

    def _best_threshold(self, hypothesis: Hypothesis) -> Hypothesis:
        if self._evidence.rules.compares_scores:
            return hypothesis
        return self._best_value(hypothesis, "conf", _THRESHOLDS)

    def _best_truncation(self, hypothesis: Hypothesis) -> Hypothesis:
        return self._best_value(hypothesis, "truncated", (None, "corners", "sizes", "inclusive"))

    def _caps(self) -> list[int]:
        most = int(self._box_counts.max(initial=0))
        is_reached = most >= _LOW_CAP or (most > 0 and (self._box_counts == most).sum() >= _FEWEST_AT_A_LOW_CAP)
        return [most] if is_reached else []

    def _class_lists(self) -> list[tuple[int, ...]]:
        """Return the side's classes, if they are so few that a script may have chosen them."""
        found = self._evidence.found_classes()
        # Among a few boxes, most classes are absent by chance, and a list would excuse any missing box.
        most = min(_MOST_KEPT_CLASSES, len(self._evidence.names) // 2, self._boxes // _BOXES_A_KEPT_CLASS)
        return [found] if 0 < len(found) <= most else []

    def _best_scoring(self, plain: Hypothesis) -> Hypothesis:
        thresholds = plain.get("least_objectness"), self._start.get("least_objectness"), None
        options = [
            plain.changed(least_objectness=threshold, scoring=scoring)
            for threshold, scoring in product(thresholds, ("class", "objectness"))
        ]
        # If NMS is missing too, the repeats would drown the difference.
        best = min([plain, *options], key=lambda option: self._cost(self._best_value(option, "iou", [1.0])))
        if best.get("scoring") is None:
            return best
        other_threshold = "least_objectness" if best.get("scoring") == "class" else "least_class_score"
        return self._best_value(best, other_threshold, _SEPARATE_THRESHOLDS)

    def _has_input_within(self, noise: float) -> bool:
        """Whatever its NMS does, a script with this input has its boxes among those from before NMS."""
        return self._evidence.noise(self._plain.changed(iou=1.0), self._telling, self._faults) <= noise

    def _best_nms(self, best: Hypothesis, tries_all: bool) -> Hypothesis:
        forms = [best.changed(nms=True, agnostic=agnostic) for agnostic in (False, True)]
        if not tries_all:
            return min([best, *(self._roughly_best_iou(form, (0.3, 0.7, 1.0)) for form in forms)], key=self._cost)
        usual = min([best, *map(self._with_best_iou, forms)], key=self._cost)
        if not self._misses(usual) and usual.selection.iou == self._plain.selection.iou:
            return usual
        # Once nothing is missed, only a single other mistake could do as well as the other IoU.
        ious = (0.3, 0.7) if self._misses(usual) else ()
        variants = [settings for cause in replayed_causes(Stage.NMS) for settings in cause.values(best, self._port)]
        options = [self._roughly_best_iou(form.changed(**variant), ious) for variant in variants for form in forms]
        promising = [option for option in options if self._screened_misses(option) < self._screened_misses(best)]
        finalists = sorted(promising, key=self._screened_cost)[:_NMS_FINALISTS]
        return min([usual, *(map(self._with_best_iou, finalists) if ious else finalists)], key=self._cost)

    def _screened_cost(self, hypothesis: Hypothesis) -> float:
        return self._cost(hypothesis, self._screened_misses)

    def _roughly_best_iou(self, option: Hypothesis, ious: Iterable[float]) -> Hypothesis:
        return min([option, *(option.changed(iou=iou) for iou in ious)], key=self._screened_cost)

    def _with_best_iou(self, option: Hypothesis) -> Hypothesis:
        """Close in on the threshold, from round values to less usual ones."""
        if self._misses(option):
            option = self._best_value(option, "iou", (self._plain.selection.iou, *_COARSE_IOUS))
        for steps in (0.1, -0.1), (0.05, -0.05), _IOU_STEPS:
            if not self._misses(option):
                break
            if steps == _IOU_STEPS:
                option = self._best_truncation(option)
            nearby = (round(option.selection.iou + step, 2) for step in steps)
            option = self._best_value(option, "iou", [iou for iou in nearby if 0 <= iou < 1])
        return option
