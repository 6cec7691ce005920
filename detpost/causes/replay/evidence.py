"""How well a replay reproduces one side of a diff."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from detpost.arrays import Floats, Ints
from detpost.causes.fitted.fault import Aspect, Fault
from detpost.causes.fitted.scene import FitClues, Scene
from detpost.causes.fitted.search import fit_faults
from detpost.causes.replay.hypothesis import Hypothesis
from detpost.causes.replay.replayer import Replayer
from detpost.core.joining import canonical_label
from detpost.core.record import Record
from detpost.data.agreement import exactness, score_exactness, score_gaps
from detpost.data.align import Alignment
from detpost.data.box_table import BoxTable
from detpost.diff.classify import Kind, Outcome, Rules

_MOST_BOXES = 300
_TOP_SCORES = 10
_THINNEST = 8  # pixels
# Another resampler or decoder leaves a median gap in the scores between these two.
LEAST_NOISE = 0.001
MOST_NOISE = 0.03
_NOISE_PEAK = 5  # times the median
_NOISY_SCORE_TOL = 0.15
_NOISY_BOX_SHARE = 0.1


@dataclass(frozen=True, eq=False)
class Evidence:
    replayer: Replayer
    aligned: Alignment
    table: BoxTable  # the side to reproduce
    rules: Rules  # with the replay as A
    names: Sequence[str]  # the model's classes
    tolerated_noise: float = 0.0  # in scores

    def outcome(self, hypothesis: Hypothesis, images: Sequence[int], faults: Sequence[Fault] = ()) -> Outcome:
        return self._scene(hypothesis, images, faults).outcome()

    def misses(self, hypothesis: Hypothesis, images: Sequence[int], faults: Sequence[Fault]) -> Ints:
        """Count the changes in each image, including those that NMS may have made."""
        scene = self._scene(hypothesis, images, faults).without_swaps()
        outcome = scene.outcome()
        is_miss = outcome.is_serious
        if self.tolerated_noise:  # it carries boxes across the threshold
            scores = outcome.column("scores", *scene.sides)
            is_miss &= outcome.matched | (scores > (scene.rules.threshold or 0) + self.tolerated_noise)
        return np.bincount(outcome.column("image", *scene.sides)[is_miss], minlength=len(scene.sizes))

    def unexplained(self, hypothesis: Hypothesis, images: Sequence[int], faults: Sequence[Fault]) -> int:
        """Count the side's boxes that the replay lacks."""
        return self._scene(hypothesis, images, faults).without_swaps().outcome().count(Kind.GAINED)

    def noise(self, hypothesis: Hypothesis, images: Sequence[int], faults: Sequence[Fault]) -> float:
        """Return the median gap between the scores of matched boxes, which is 0 if the input is the same."""
        scene = self._scene(hypothesis, images, faults)
        replayed, target = scene.outcome().matched_rows(*scene.sides)
        gaps = score_gaps(replayed.scores, target.scores, self.score_step)
        return float(np.median(gaps)) if len(gaps) else 0.0

    def tolerating_noise(self, hypothesis: Hypothesis, images: Sequence[int], faults: Sequence[Fault]) -> "Evidence":
        """Return evidence whose misses leave out what a slightly different input does, so that NMS shows through."""
        noise = self.noise(hypothesis, images, faults)
        if not LEAST_NOISE < noise < MOST_NOISE:
            return self
        rules = replace(self.rules, score_tol=max(self.rules.score_tol, _NOISY_SCORE_TOL), box_share=_NOISY_BOX_SHARE)
        return replace(self, rules=rules, tolerated_noise=_NOISE_PEAK * noise)

    def found_classes(self) -> tuple[int, ...]:
        """Return the model's ids of the classes that the side has."""
        found = set(self.table.classes[self.table.above(None, 0)].tolist())
        return tuple(sorted(class_id for class_id, index in self._class_indices.items() if index in found))

    def fit(self, hypothesis: Hypothesis, images: Sequence[int]) -> list[Fault]:
        """Return the faults that a script may have added after the model and NMS."""
        scene = self._raw_scene(hypothesis, images)
        faults = fit_faults(FitClues(scene, scene.outcome(), [hypothesis.input.size_wh]), only_b=True)
        # A missing NMS is replayed, and a shift of a pixel is how a script rounds.
        return [fault for fault in faults if fault.cause.aspect != Aspect.COUNT and not _is_rounding(fault)]

    def exactness(self, hypothesis: Hypothesis, images: Sequence[int], faults: Sequence[Fault] = ()) -> float:
        """Return 1 for the same boxes with the same scores, and 0 where no box is shared."""
        scene = self._scene(hypothesis, images, faults).thinned(np.array(images), _MOST_BOXES)
        counted = scene.rules.above(scene.reference, 0), scene.rules.above(scene.candidate, 1)
        return exactness(scene.sides, counted, scene.rules.box_step, self.score_step)

    def score_exactness(self, hypothesis: Hypothesis, images: Sequence[int]) -> float:
        """Compare only the top scores, which no mistake in a box's place or class can change."""
        scene = self._raw_scene(hypothesis, images)

        def top_scores(side: BoxTable, image: int) -> Floats:
            scores = side.scores[(side.image == image) & side.above(self.rules.threshold, 0)]
            return np.sort(scores)[::-1][:_TOP_SCORES]

        pairs = ((top_scores(scene.reference, image), top_scores(scene.candidate, image)) for image in images)
        return score_exactness(pairs, self.score_step)

    def box_count(self, images: Sequence[int]) -> int:
        return int((np.isin(self.table.image, images) & self.table.above(self.rules.threshold, 0)).sum())

    @property
    def score_step(self) -> float:
        """What the side rounds its scores to; infinite if it has none."""
        return self.rules.score_steps[1] if self.rules.compares_scores else np.inf

    def _scene(self, hypothesis: Hypothesis, images: Sequence[int], faults: Sequence[Fault]) -> Scene:
        """Set the replay against the side, with the faults undone."""
        scene = self._raw_scene(hypothesis, images)
        for fault in faults:
            scene = fault.undo(scene)
        reference, candidate = (_comparable(side, scene.sizes) for side in scene.sides)
        return replace(scene, reference=reference, candidate=candidate)

    def _raw_scene(self, hypothesis: Hypothesis, images: Sequence[int]) -> Scene:
        order = np.sort(images)
        records = [Record("", detections=self.replayer.detections(image, hypothesis)) for image in order.tolist()]
        sizes = self.aligned.sizes.copy()
        sizes[order] = [self.replayer.size_wh(image) for image in order.tolist()]
        table = BoxTable.of(records)
        listed = table.scores > hypothesis.selection.conf
        replayed = replace(table, image=order[table.image], classes=self._common_classes(table.file_ids), listed=listed)
        if not self.rules.compares_scores:  # then the threshold is one more setting to find
            replayed = replayed[listed]
        return Scene(replayed, self.table[np.isin(self.table.image, order)], sizes, self.rules)

    def _common_classes(self, class_ids: Ints) -> Ints:
        first_unknown = len(self.aligned.class_names)
        indices = [self._class_indices.get(class_id, first_unknown + class_id) for class_id in class_ids.tolist()]
        return np.array(indices, np.int64)

    @cached_property
    def _class_indices(self) -> dict[int, int]:
        """The diff's class for each of the model's ids: by name, or else as the sides number them, A before B."""
        indices: dict[int, int] = {}
        for table in reversed(self.aligned.tables):
            indices.update(np.unique([table.file_ids, table.classes], axis=1).T.tolist())
        by_name = {canonical_label(name): index for index, name in enumerate(self.aligned.class_names)}
        for class_id, name in enumerate(self.names):
            if name and canonical_label(name) in by_name:
                indices[class_id] = by_name[canonical_label(name)]
        return indices


def without_score_faults(faults: Sequence[Fault]) -> list[Fault]:
    """Leave out the faults that may fit by chance, where a wrong input has shifted the scores."""
    return [fault for fault in faults if fault.kind not in ("score-scale", "score-ceiling")]


def _is_rounding(fault: Fault) -> bool:
    return fault.kind == "offset" and max(map(abs, fault.fit.parameters.values())) <= 2


def _comparable(table: BoxTable, sizes: Floats) -> BoxTable:
    """Leave out what lies outside the image, as `detect` does and a script need not, and widen thin boxes."""
    limits = sizes[table.image]
    boxes = np.fmin(table.boxes.clip(0), np.tile(limits, 2))
    inside = np.all((boxes[:, 2:] >= np.maximum(boxes[:, :2], 1)) & ~(boxes[:, :2] > limits - 1), axis=1)
    # Cut to whole pixels, a thin box would no longer overlap itself.
    margins = (_THINNEST - (boxes[:, 2:] - boxes[:, :2])).clip(0) / 2
    return replace(table, boxes=boxes + np.hstack([-margins, margins]))[inside]
