"""Find the hypothesis under which a replay comes closest to one side of a diff."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import product

from detpost.causes.fitted.fault import Fault
from detpost.causes.replay.evidence import Evidence, without_score_faults
from detpost.causes.replay.hypothesis import Hypothesis, ReplayedCause, Stage
from detpost.causes.replay.inputs import resizings
from detpost.causes.replay.options import feed_alike
from detpost.causes.replay.tuning import Tuning
from detpost.causes.table import causes_between, replayed_causes
from detpost.detector.runner import BudgetExhausted

_ROUNDS = 3
_RACE_IMAGES = 3
_EXACT = 0.97
_FAR = 0.5
_CLEAR_GAIN = 0.02  # in exactness: more than chance
_CLEAR_GAIN_IN_NOISE = 0.04
_NEARLY_EXACT = 0.85


class ReplaySearch:
    """`best` and `faults` hold the best explanation so far."""

    def __init__(self, evidence: Evidence, start: Hypothesis) -> None:
        self.best = start
        self.faults: list[Fault] = []
        self.tried_everything = False
        self.ran_out = False  # of inferences
        self.tuning: Tuning | None = None  # the latest
        self._evidence = evidence
        self._start = start
        self._port = evidence.replayer.port
        self._input_causes = replayed_causes(Stage.MAIN_INPUT, Stage.INPUT)
        # A hypothesis is judged on the side as it is, and with each of these sets of faults undone.
        self._fault_sets: list[list[Fault]] = [[]]

    def run(self, images: Sequence[int]) -> None:
        try:
            self._run_rounds(images)
        except BudgetExhausted:
            self.ran_out = True

    def _run_rounds(self, images: Sequence[int]) -> None:
        for round_number in range(_ROUNDS):
            self.fit_post_processing(images)
            input_before = self.best.input
            worst = self._worst_first(images)
            if self._is_exact(worst):
                return
            if round_number == 0:
                self._race(self._grid(), worst, finalists=6, by_scores=True)
                self.fit_post_processing(worst[:_RACE_IMAGES])
                self._refine(replayed_causes(Stage.INPUT), worst)
            else:
                if self.best.input == self._start.input:  # the worst images may have misled the first round
                    worst = [*worst[_RACE_IMAGES:], *worst[:_RACE_IMAGES]]
                self._refine(self._input_causes, worst)
            self.tried_everything = True
            if self.best.input == input_before and (round_number or self._exactness(self.best, images) >= _FAR):
                return

    def refine_on_worst(self, images: Sequence[int]) -> list[int]:
        """Vary each setting of the input on the worst of further images, and return those images."""
        worst = self._worst_first(images)[:_RACE_IMAGES]
        with suppress(BudgetExhausted):
            self._refine(replayed_causes(Stage.INPUT) + replayed_causes(Stage.MAIN_INPUT), worst)
        return worst

    def fit_post_processing(self, images: Sequence[int], is_final: bool = False) -> None:
        """Choose what follows the model, for the best input: NMS, and the faults that can be fitted."""
        self._fit_faults(images)
        before = self.best
        self.tuning = Tuning(self._evidence, self._start, self.best, self.faults, images)
        self.best = self.tuning.run(is_final)
        if self.best != before:
            self._fit_faults(images)

    def prune(self, images: Sequence[int]) -> None:
        """Take back each mistake of the input that these images do not bear out."""
        for cause in reversed(self._input_causes):
            plainer = self._without(cause)
            affected = self._most_affected([plainer], images)
            if not affected:
                continue
            exactness = self._exactness(self.best, affected)
            least_gain = _CLEAR_GAIN if exactness >= _NEARLY_EXACT else _CLEAR_GAIN_IN_NOISE
            if exactness < self._exactness(plainer, affected) + least_gain:
                self.best = plainer

    def drop_idle(self, images: Sequence[int]) -> None:
        """Take back each mistake that changes no image's input, such as the padding's grey without padding."""
        for cause in self._input_causes:
            plainer = self._without(cause)
            if not self._most_affected([plainer], images):
                self.best = plainer

    def _without(self, cause: ReplayedCause) -> Hypothesis:
        return self.best.changed(**cause.settings_of(self._start))

    def _fit_faults(self, images: Sequence[int]) -> None:
        def merit(faults: list[Fault]) -> float:
            return self._evidence.exactness(self.best, images, faults) - _CLEAR_GAIN * len(faults)

        self._add_fault_sets(self._evidence.fit(self.best, images))
        self.faults = max(self._fault_sets, key=merit)
        self._fault_sets = [[]]
        self._add_fault_sets(self.faults)

    def _add_fault_sets(self, faults: list[Fault]) -> None:
        for fault_set in (faults, without_score_faults(faults)):
            if fault_set not in self._fault_sets:
                self._fault_sets.append(fault_set)

    def _exactness(self, hypothesis: Hypothesis, images: Sequence[int]) -> float:
        return max(self._evidence.exactness(hypothesis, images, faults) for faults in self._fault_sets)

    def _merit(self, hypothesis: Hypothesis, images: Sequence[int]) -> float:
        return self._exactness(hypothesis, images) - _CLEAR_GAIN / 4 * len(causes_between(hypothesis, self._start))

    def _is_exact(self, worst: Sequence[int]) -> bool:
        return self._exactness(self.best, worst[:_RACE_IMAGES]) >= _EXACT

    def _worst_first(self, images: Sequence[int]) -> list[int]:
        def shortfall(image: int) -> float:
            return (1 - self._exactness(self.best, [image])) * (0.1 + min(self._evidence.box_count([image]), 20))

        return sorted(images, key=shortfall, reverse=True)

    def _grid(self) -> list[Hypothesis]:
        grid = [self.best]
        for cause in replayed_causes(Stage.MAIN_INPUT):
            for settings, base in product(cause.values(self._start, self._port), grid):
                option = base.changed(**settings)
                if not any(feed_alike(option.input, other.input, self._port) for other in grid):
                    grid.append(option)
        # Pillow antialiases, which changes a small input so much that it would hide the right resize.
        ways = resizings(self._start, self._port)
        grid += [self.best.changed(**way, interpolation="antialias") for way in ways]
        # A wrong score would hide the right input, and trying it costs no inference.
        scorings = [None, "class"] if self._evidence.replayer.has_objectness else [None]
        return [option.changed(scoring=scoring) for scoring in scorings for option in grid]

    def _refine(self, causes: Iterable[ReplayedCause], worst: Sequence[int]) -> None:
        for cause in causes:
            if self._is_exact(worst):
                return
            options = [self.best.changed(**settings) for settings in cause.values(self._start, self._port)]
            self._race([self._without(cause), *options], worst)
        if not self._is_exact(worst):
            self._bisect_pad(worst)

    def _bisect_pad(self, worst: Sequence[int]) -> None:
        def padded(level: int) -> Hypothesis:
            return self.best.changed(pad=min(max(level, 0), 255))

        level = self.best.input.pad
        images = self._most_affected([padded(255 - level)], worst)[:1]
        if not images:
            return
        for step in (64, 32, 16, 8, 4, 2, 1):
            level = max((level, level - step, level + step), key=lambda grey: self._exactness(padded(grey), images))
        self._race([padded(level)], worst)

    def _most_affected(self, options: Sequence[Hypothesis], images: Sequence[int]) -> list[int]:
        """Return the few images that the options feed in the most ways, if in any other than the best one does."""
        replayer = self._evidence.replayer

        def distinct_inputs(image: int) -> int:
            return len({replayer.input_key(image, option) for option in (self.best, *options)})

        affected = [image for image in images if distinct_inputs(image) > 1]
        return sorted(affected, key=distinct_inputs, reverse=True)[:_RACE_IMAGES]

    def _race(
        self, options: Sequence[Hypothesis], images: Sequence[int], finalists: int = 2, by_scores: bool = False
    ) -> None:
        """Try all options on one image, and the finalists on more. The winner must clearly beat the best so far."""
        images = self._most_affected(options, images)
        if not images:
            return
        leaders = sorted(options, key=lambda option: -self._merit(option, images[:1]))[:finalists]
        if by_scores:
            # Where boxes are misplaced too, the scores lead to the input, and the input to the misplacement.
            score_exactness = self._evidence.score_exactness
            leaders += sorted(options, key=lambda option: -score_exactness(option, images[:1]))[:3]
            likeliest = max(leaders, key=lambda option: score_exactness(option, images))
            self._add_fault_sets(self._evidence.fit(likeliest, images))
        winner = max(leaders, key=lambda option: self._merit(option, images))
        if self._exactness(winner, images) > self._exactness(self.best, images) + _CLEAR_GAIN:
            self.best = winner
