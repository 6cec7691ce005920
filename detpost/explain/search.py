"""Find the hypothesis under which a replay comes closest to one side of a diff."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import accumulate, product

import numpy as np

from detpost.diff.causes.find import Blame
from detpost.explain.evidence import Evidence
from detpost.explain.hypotheses import INPUT_FACTS, POST_FACTS, Hypothesis, choices, feed_alike, nms_boxes_choices
from detpost.explain.replay import OutOfInferences

_ROUNDS, _TELLING = 3, 3
_EXACT = 0.97  # closeness
_GAIN = 0.02  # in closeness, that counts as more than chance
_PRICE = 1.35  # a further mistake after the model must divide the misses by this
_MOST_ROWS = 12_000  # before NMS, in the images that its settings are tuned on
_IOUS = (0.5, 0.7, 0.6, 0.4, 0.3, 0.45, 0.65, 0.2, 0.8, 0.1, 0.9, 0.55, 0.35, 0.25, 0.75, 0.15, 0.85, 0.95, 0.0, 1.0)
_NO_CAP = 100_000  # scripts seldom have one
_MAIN_FACTS = ("color", "values", "resize")


class Search:
    """`best` and `blames` hold the best explanation so far."""

    def __init__(self, evidence: Evidence, start: Hypothesis) -> None:
        self._evidence, self._replayer, self._start = evidence, evidence.replayer, start
        self.best, self.blames = start, list[Blame]()
        self._views: list[list[Blame]] = [[]]  # the side as it is, and with suspected faults undone
        self.finished = False  # every hypothesis was tried
        self.ran_out = True  # of inferences, until `run` has come to its end

    def run(self, images: Sequence[int]) -> None:
        with suppress(OutOfInferences):
            for number in range(_ROUNDS):
                self.settle(images)
                before, worst = self.best, self._worst_first(images)
                if self._is_exact(worst):
                    break
                if number == 0:
                    self._race(self._grid(), worst, finalists=6, by_scores=True)
                    self.settle(worst[:_TELLING])
                self._refine(worst, [name for name in INPUT_FACTS if number or name not in _MAIN_FACTS])
                self.finished = True
                if self.best.input == before.input:
                    break
            self.ran_out = False

    def look_again(self, images: Sequence[int]) -> list[int]:
        """Vary each fact of the input on the worst of further images, and return those."""
        worst = self._worst_first(images)[:_TELLING]
        with suppress(OutOfInferences):
            self._refine(worst, sorted(INPUT_FACTS, key=_MAIN_FACTS.__contains__))
        return worst

    def settle(self, images: Sequence[int]) -> None:
        """Choose what follows the model, for the best input: NMS, and the faults that can be fitted."""
        self._fit(images)
        before, self.best = self.best, self._tuned(images)
        if self.best != before:
            self._fit(images)

    def prune(self, images: Sequence[int]) -> None:
        """Take back each fact of the input that these images do not bear out."""
        for name in reversed(INPUT_FACTS):
            plainer = self.best.with_fact(name, self._start.fact(name))
            telling = self._telling([plainer], images)
            if telling and self._closeness(self.best, telling) < self._closeness(plainer, telling) + _GAIN:
                self.best = plainer

    def drop_idle(self, images: Sequence[int]) -> None:
        """Take back each fact that changes no image's feed, such as the padding's grey without padding."""
        for name in INPUT_FACTS:
            if not self._telling([plainer := self.best.with_fact(name, self._start.fact(name))], images):
                self.best = plainer

    def _fit(self, images: Sequence[int]) -> None:
        self._suspect(self.best, images)
        merits = [self._evidence.closeness(self.best, images, view) - _GAIN * len(view) for view in self._views]
        self.blames = self._views[int(np.argmax(merits))]
        self._views = [[], *[self.blames] * bool(self.blames), *[_apart_from_scores(self.blames)] * bool(self.blames)]

    def _suspect(self, hypothesis: Hypothesis, images: Sequence[int]) -> None:
        if blames := self._evidence.fit(hypothesis, images):
            self._views += [blames, _apart_from_scores(blames)]

    def _closeness(self, hypothesis: Hypothesis, images: Sequence[int]) -> float:
        views = {tuple(view): view for view in self._views}.values()
        return max(self._evidence.closeness(hypothesis, images, view) for view in views)

    def _is_exact(self, worst: Sequence[int]) -> bool:
        return self._closeness(self.best, worst[:_TELLING]) >= _EXACT

    def _worst_first(self, images: Sequence[int]) -> list[int]:
        def shortfall(image: int) -> float:
            return (1 - self._closeness(self.best, [image])) * (0.1 + min(self._evidence.boxes([image]), 20))

        return sorted(images, key=shortfall, reverse=True)

    def _grid(self) -> list[Hypothesis]:
        grid = [self.best]
        for name in _MAIN_FACTS:
            values = choices(name, self._start.input, self._replayer.port)
            for option in [own.with_fact(name, value) for value, own in product(values, grid)]:
                if not any(feed_alike(option.input, other.input, self._replayer.port) for other in grid):
                    grid.append(option)
        # A wrong score would hide the right input, and trying it costs no inference.
        scorings = ("product", "class")[: 1 + self._replayer.has_objectness]
        return [own.with_fact("scoring", scoring) for scoring in scorings for own in grid]

    def _refine(self, worst: Sequence[int], names: Iterable[str]) -> None:
        for name in names:
            if self._is_exact(worst):
                return
            values = [self._start.fact(name), *choices(name, self._start.input, self._replayer.port)]
            self._race([self.best.with_fact(name, value) for value in values], worst)
        if not self._is_exact(worst):
            self._refine_pad(worst)

    def _refine_pad(self, worst: Sequence[int]) -> None:
        def padded(level: int) -> Hypothesis:
            return self.best.with_fact("pad", (min(max(level, 0), 255),))

        level = self.best.input.pad
        if image := self._telling([padded(255 - level)], worst)[:1]:
            for step in (64, 32, 16, 8, 4, 2, 1):
                level = max((level, level - step, level + step), key=lambda own: self._closeness(padded(own), image))
            self._race([padded(level)], worst)

    def _telling(self, options: Sequence[Hypothesis], images: Sequence[int]) -> list[int]:
        """Return the images that the options feed in the most ways, if in any other than the best hypothesis does."""

        def feeds(image: int) -> int:
            return len({self._replayer.feed(image, own.input) for own in (self.best, *options)})

        return sorted((image for image in images if feeds(image) > 1), key=feeds, reverse=True)[:_TELLING]

    def _race(
        self, options: Sequence[Hypothesis], images: Sequence[int], finalists: int = 2, by_scores: bool = False
    ) -> None:
        """Try all options on one image and the finalists on more. The winner must clearly beat the best so far."""
        if not (telling := self._telling(options, images)):
            return
        leaders = sorted(options, key=lambda own: -self._merit(own, telling[:1]))[:finalists]
        if by_scores:
            # Where boxes are misplaced too, the scores lead to the input, and that to the misplacement.
            alike = sorted(options, key=lambda own: -self._evidence.score_closeness(own, telling[:1]))[:3]
            leaders += alike
            self._suspect(max(leaders, key=lambda own: self._evidence.score_closeness(own, telling)), telling)
        winner = max(leaders, key=lambda own: self._merit(own, telling))
        if self._closeness(winner, telling) > self._closeness(self.best, telling) + _GAIN:
            self.best = winner

    def _merit(self, hypothesis: Hypothesis, images: Sequence[int]) -> float:
        return self._closeness(hypothesis, images) - _GAIN / 4 * len(hypothesis.differs(self._start))

    def _tuned(self, images: Sequence[int]) -> Hypothesis:
        """Return the best input with the post-processing that leaves the fewest misses, for the fewest mistakes."""
        rows = accumulate(self._replayer.rows(image, self.best) for image in images)
        images = [image for image, total in zip(images, rows, strict=True) if total <= _MOST_ROWS] or images[:1]
        plain = self.best
        for name in POST_FACTS:
            plain = plain.with_fact(name, self._start.fact(name))
        most = int(np.bincount(self._evidence.table.image[~self._evidence.table.further]).max(initial=0))
        if most > plain.fact("max_det"):
            plain = plain.with_fact("max_det", _NO_CAP)
        misses: dict[tuple[object, ...], int] = {}

        def cost(hypothesis: Hypothesis) -> float:
            if (key := tuple(map(hypothesis.fact, (*POST_FACTS, "least_objectness", "truncated")))) not in misses:
                blames = self.blames if hypothesis.scoring == "product" else _apart_from_scores(self.blames)
                misses[key] = self._evidence.misses(hypothesis, images, blames)
            return (misses[key] + 0.5) * _PRICE ** len(hypothesis.differs(plain))

        def varied(own: Hypothesis, name: str, values: Iterable[object]) -> list[Hypothesis]:
            return [own, *(own.with_fact(name, value) for value in values)]

        def in_whole_pixels(own: Hypothesis) -> Hypothesis:
            return min(varied(own, "truncated", ("no", "corners", "sizes")), key=cost)

        if cost(plain) < 1 or cost(plain := in_whole_pixels(plain)) < 1:
            return plain
        best = plain
        if self._replayer.has_objectness:
            gates = varied(plain, "least_objectness", (self._start.least_objectness, 0))
            scorings = [plain, *(own.with_fact("scoring", how) for own in gates for how in ("class", "objectness"))]
            # Without NMS, the repeats would drown the difference.
            best = min(scorings, key=lambda own: min(map(cost, varied(own, "iou", [1.0]))))
        best = min(varied(best, "max_det", [most] * (most >= 5)), key=cost)
        options = [
            best.with_fact("nms", True).with_fact("agnostic", agnostic).with_fact("nms_boxes", boxes)
            for boxes, agnostic in product(nms_boxes_choices(), (False, True))
        ]
        coarse = [min(varied(own, "iou", (0.3, 0.6, 0.8, 1.0)), key=cost) for own in options]
        for own in sorted(coarse, key=cost)[:3]:
            own = min(varied(in_whole_pixels(own), "iou", (plain.fact("iou"), *_IOUS)), key=cost)
            near = (round(own.fact("iou") + step, 2) for step in (0.01, -0.01, 0.02, -0.02))
            own = min(varied(own, "iou", [iou for iou in near if 0 < iou < 1]), key=cost)
            best = min(best, own, key=cost)
        close_calls = varied(plain, "iou", [plain.fact("iou") + step for step in (0.01, -0.01, 0.02, -0.02)])
        best = min(*close_calls, *varied(best, "multi_label", [not best.fact("multi_label")]), key=cost)
        return min(varied(best, "max_det", [plain.fact("max_det")]), key=cost)


def _apart_from_scores(blames: list[Blame]) -> list[Blame]:
    """A wrong input shifts scores, and a factor may fit that by chance."""
    return [blame for blame in blames if not blame.fault.kind.startswith("score")]
