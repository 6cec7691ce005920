"""Explain B as a quantised form of A: find the harmful quantisers, fix them, and confirm on held-out images."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np
from onnx import ModelProto

from detpost.arrays import Pixels
from detpost.causes.quantisation import effects
from detpost.causes.quantisation.culprits import TRIALS_FOR_ACCOMPLICES, find_accomplices, find_culprits
from detpost.causes.quantisation.effects import TensorStatistics
from detpost.causes.quantisation.variants import VariantRunner
from detpost.causes.replay.start import MAX_INFERENCES, start_of
from detpost.causes.table import QUANTISER
from detpost.core.text import counted
from detpost.data.agreement import agreement
from detpost.data.box_table import BoxTable
from detpost.detector.api import Detector
from detpost.detector.engine import prepare
from detpost.detector.runner import InferenceBudget
from detpost.diff.cause import Cause, Replay
from detpost.diff.classify import SERIOUS, classify
from detpost.diff.compare import Comparison
from detpost.errors import log
from detpost.graph.quantisers import QdqModel, Quantiser, form_of, output_quantisers
from detpost.settings import DEFAULT_CONF

_SEARCH_IMAGES = 4
_HELD_OUT_IMAGES = 16
# Levels of agreement. docs/quantisation.md has the figures behind them.
_HARMLESS = 0.95
_AGREES = 0.7
_CLEAR_GAIN = 0.05
_UNSUPPORTED = {
    "QOperator": "its operators compute in integers; quantise it again with quant_format=QuantFormat.QDQ",
    "dynamic": "it chooses its scales anew for each image, so there is no fixed range to blame",
    "float16": "it has no quantisers",
}


@dataclass(frozen=True)
class _Finding:
    lines: list[str]  # the answer first
    causes: list[Cause] = field(default_factory=list)
    fixed_model: ModelProto | None = None


@dataclass(frozen=True)
class _Suspects:
    """What the search found."""

    culprits: dict[Quantiser, float]  # with the agreement that each leaves alone
    accomplices: list[Quantiser]
    tensors: dict[Quantiser, TensorStatistics]  # of all quantisers

    def describe(self, quantiser: Quantiser) -> str:
        if quantiser in self.culprits:
            role = f"alone it leaves {self.culprits[quantiser]:.2f}"
        elif quantiser in self.accomplices:
            role = "harmful with the others"
        else:
            role = "it goes with its layer's weights"
        return f"  {effects.describe(quantiser, self.tensors[quantiser])}; {role}"

    def calibration_advice(self) -> list[str]:
        overrunning = sum(tensor.overruns(quantiser) for quantiser, tensor in self.tensors.items())
        if overrunning <= len(self.tensors) / 4:
            return []
        share = f"{overrunning:,} of {len(self.tensors):,}"
        return [f"{share} tensors overrun their range in these images: {effects.CALIBRATION}"]


def explain_quantised(
    comparison: Comparison,
    detector: Detector,
    models: tuple[ModelProto, ModelProto],
    read: Callable[[int], Pixels],
    budget: InferenceBudget,
) -> tuple[list[Cause], Replay, ModelProto | None]:
    """Return the cause and the fixed model, if any. The detector runs the first model, the float one."""
    pair = _ModelPair(comparison, detector, models, read, budget)
    side = pair.quantised_side()
    found = pair.search() if form_of(models[1]) == "QDQ" else pair.read_scales()
    lines = list(found.lines)
    causes = [replace(cause, side=side) for cause in found.causes]
    if side is None:
        lines.insert(
            0, "these two models do not reproduce A and B, so something else differs too; try one -m for a port"
        )
        causes = []
    elif side == "A":
        lines.append("A is the quantised model's run, and B the float model's")
    return causes, Replay(lines, budget.spent), found.fixed_model


class _ModelPair:
    """Both models' boxes in a few images. The first images are for the search, and the rest are held out."""

    def __init__(
        self,
        comparison: Comparison,
        detector: Detector,
        models: tuple[ModelProto, ModelProto],
        read: Callable[[int], Pixels],
        budget: InferenceBudget,
    ) -> None:
        self._comparison = comparison
        self._float_model, self._quantised_model = models
        self._budget = budget
        threshold = _threshold(comparison)
        self._rules = replace(comparison.rules, threshold=threshold, by_class={}, score_steps=(0, 0), box_step=0)
        b_is_float = comparison.b.info.model.sha256 == detector.info().model.sha256
        float_side = comparison.b if b_is_float else comparison.a
        start = start_of(float_side, detector, threshold, comparison.rules.threshold)
        self._runner = VariantRunner(detector, start.card, start.stated.selection, budget)

        searched, held_out = _split_images(comparison, threshold)
        self._search_count = len(searched)
        self._image_indices = [*searched, *held_out]  # in the comparison
        self._images = [prepare(read(index), start.card.input) for index in self._image_indices]
        self._float_boxes = self._runner.boxes(self._float_model, self._images, as_deployed=True)
        self._quantised_boxes = self._runner.boxes(self._quantised_model, self._images, as_deployed=True)
        self._agreement = agreement(self._float_boxes, self._quantised_boxes, self._runner.floor)

    def quantised_side(self) -> str | None:
        """Tell which side the quantised model gives, if the float one gives the other."""
        float_boxes, quantised_boxes = self._float_boxes, self._quantised_boxes
        if_b = min(self._agreement_with(0, float_boxes), self._agreement_with(1, quantised_boxes))
        if_a = min(self._agreement_with(1, float_boxes), self._agreement_with(0, quantised_boxes))
        best, crossed = max(if_a, if_b), min(if_a, if_b)
        # The models must be nearer to the sides than those are to each other, or they do not account for the diff.
        if best < _AGREES or 1 - best > (1 - crossed) / 2 + 0.01:
            return None
        return "B" if if_b >= if_a else "A"

    def _agreement_with(self, side: int, replayed: BoxTable) -> float:
        recorded = self._comparison.above[side]
        rows = [np.flatnonzero(recorded.image == index) for index in self._image_indices]
        places = np.arange(len(rows)).repeat([len(of_image) for of_image in rows])
        recorded = replace(recorded[np.concatenate(rows)], image=places)
        has_scores = self._comparison.aligned.sides[side].coverage.has_scores

        def comparable(table: BoxTable) -> BoxTable:
            # The sides may number their classes otherwise than the model does.
            scores = table.scores if has_scores else np.ones(len(table))
            return replace(table, classes=np.zeros_like(table.classes), scores=scores)

        return agreement(comparable(replayed[replayed.listed]), comparable(recorded), self._runner.threshold)

    def read_scales(self) -> _Finding:
        """Say what the outputs' scales show, for a form of model that cannot be searched."""
        form = form_of(self._quantised_model)
        scales = output_quantisers(self._quantised_model)
        lines = [f"the search for quantisers is not supported for a {form} model: {_UNSUPPORTED[form]}"]
        lines += [self._describe_agreement(), *(f"  {effects.describe(scale)}" for scale in scales)]
        crushing = list(filter(effects.crushes_scores, scales))
        if not crushing:
            return _Finding(lines)
        changes = self._comparison.outcome.count(*SERIOUS)
        parameters = {"tensors": [scale.name for scale in crushing], "quantisers": list(map(effects.to_json, crushing))}
        detail = f"read from the model, not tried: {effects.describe(crushing[0])}"
        return _Finding(lines, [Cause(QUANTISER.kind, detail, effects.SHARED_SCALE, None, changes, None, parameters)])

    def search(self) -> _Finding:
        if self._agreement >= _HARMLESS:
            return _Finding([f"this quantisation does no real harm: {self._describe_agreement()}"])
        qdq = QdqModel(self._quantised_model, self._float_model)
        all_bypassed = self._runner.boxes(qdq.bypassed(qdq.quantisers), self._images[: self._search_count])
        searched_boxes = self._float_boxes[self._float_boxes.image < self._search_count]
        reachable = agreement(searched_boxes, all_bypassed, self._runner.floor)
        notes = []
        if qdq.without_original or reachable < _HARMLESS:
            unmatched = (
                f"{counted(qdq.without_original, 'stored tensor')} of the quantised model match none in the other"
            )
            notes.append(f"with every quantiser bypassed, the agreement is {reachable:.2f}; {unmatched}")
        if reachable < _AGREES:
            advice = "pass the very file that was quantised"
            return _Finding([f"the quantised model was not made from this float model as it stands; {advice}", *notes])
        if not qdq.quantisers:
            answer = "no quantiser of this model has a fixed scale that can be bypassed"
            return _Finding([answer, self._describe_agreement()])
        found = self._confirm(qdq, self._find_suspects(qdq, all_bypassed))
        return replace(found, lines=found.lines + notes)

    def _find_suspects(self, qdq: QdqModel, all_bypassed: BoxTable) -> _Suspects:
        runner = self._runner
        images = self._images[: self._search_count]

        def agreement_without(quantisers: Collection[Quantiser]) -> float:
            return agreement(all_bypassed, runner.boxes(qdq.bypassed(quantisers), images), runner.floor)

        log.info("searching %s on %s", counted(len(qdq.quantisers), "quantiser"), counted(len(images), "image"))
        tensors = effects.measure(qdq, runner, images)
        trials = (MAX_INFERENCES - self._budget.spent - len(self._images)) // len(images)
        culprits = find_culprits(_by_suspicion(tensors), agreement_without, trials - TRIALS_FOR_ACCOMPLICES)
        # A level of the head whose scores are crushed may have had no object in these few images.
        decoding = qdq.decoding()
        accomplices = [quantiser for quantiser in filter(effects.crushes_scores, decoding) if quantiser not in culprits]
        accomplices += find_accomplices(decoding, [*culprits, *accomplices], agreement_without)
        return _Suspects(culprits, accomplices, tensors)

    def _confirm(self, qdq: QdqModel, suspects: _Suspects) -> _Finding:
        """Leave the suspects in float, and judge that model on the held-out images."""
        chosen = qdq.with_followers([*suspects.culprits, *suspects.accomplices])
        fixed_model = qdq.bypassed(chosen)
        fixed_boxes = self._quantised_boxes
        if chosen:
            fixed_boxes = self._runner.boxes(fixed_model, self._images, as_deployed=True)
        expected, broken, fixed = map(self._held_out, (self._float_boxes, self._quantised_boxes, fixed_boxes))
        before = agreement(expected, broken, self._runner.floor)
        after = agreement(expected, fixed, self._runner.floor)
        if after < before + _CLEAR_GAIN:
            if before >= _AGREES:
                answer = "no quantiser stands out from the rounding of all the others"
            else:
                answer = "no few quantisers were found that fix the model"
            return _Finding([f"{answer}: {self._describe_agreement()}", *suspects.calibration_advice()])

        proven = after >= _AGREES and 1 - after <= (1 - before) / 2
        share = f"{len(chosen):,} of {counted(len(suspects.tensors), 'quantiser')}"
        rise = f"agreement with the float model rises from {before:.2f} to {after:.2f} on {self._describe_held_out()}"
        lines = [f"the model is {'fixed' if proven else 'only partly fixed'} with {share} in float: {rise}"]
        lines += [*map(suspects.describe, chosen), *suspects.calibration_advice()]

        changes = classify(expected, broken, self._rules).serious_counts()
        left = classify(expected, fixed, self._rules).serious_counts()
        # By kind: a lost box that is back counts, although the remaining quantisers may move it.
        explained = sum(max(0, count - left.get(kind, 0)) for kind, count in changes.items())
        worst = chosen[0]
        harm = "the harm" if proven else "part of the harm"
        summary = f"{share} does {harm}" if len(chosen) == 1 else f"{share} do {harm}, above all"
        cause = Cause(
            QUANTISER.kind,
            detail=f"{summary}: {effects.describe(worst, suspects.tensors[worst])}",
            bug=effects.effect_of(worst, suspects.tensors[worst]).bug,
            explains=explained,
            of=sum(changes.values()),
            parameters=_parameters(chosen, suspects) | {"agreement": [round(before, 3), round(after, 3)]},
            left=left,
            undone=True,
            proven=proven,
        )
        return _Finding(lines, [cause], fixed_model)

    def _held_out(self, table: BoxTable) -> BoxTable:
        """Return the boxes of the held-out images, or all if there is only one image."""
        if len(self._images) == self._search_count:
            return table
        return table[table.image >= self._search_count]

    def _describe_held_out(self) -> str:
        count = len(self._images) - self._search_count
        if not count:
            return "the one image with boxes; there is no other to confirm it on"
        return counted(count, "held-out image")

    def _describe_agreement(self) -> str:
        return f"agreement with the float model is {self._agreement:.2f} of 1 on {counted(len(self._images), 'image')}"


def _parameters(chosen: Sequence[Quantiser], suspects: _Suspects) -> dict[str, object]:
    quantisers = [
        effects.to_json(quantiser, suspects.tensors[quantiser]) | {"agreement_alone": suspects.culprits.get(quantiser)}
        for quantiser in chosen
    ]
    return {"tensors": [name for quantiser in chosen for name in quantiser.tensors], "quantisers": quantisers}


def _threshold(comparison: Comparison) -> float:
    """Raise the diff's threshold towards the usual one: far below that, even a good quantisation agrees on little."""
    if not any(side.coverage.has_scores for side in comparison.aligned.sides):
        return DEFAULT_CONF
    scores = np.concatenate([table.scores for table in comparison.above])
    lowest = comparison.rules.threshold or float(scores.min())
    return max(lowest, min(DEFAULT_CONF, float(scores.max()) / 2))


def _split_images(comparison: Comparison, threshold: float) -> tuple[list[int], list[int]]:
    """Split the images that have boxes into a search set, every other one of the most changed, and a held-out set."""
    image_count = len(comparison.aligned.pairs)
    changes = np.bincount(comparison.column("image")[comparison.outcome.is_serious], minlength=image_count)
    with_boxes = {image for table in comparison.above for image in table.image[table.scores >= threshold].tolist()}
    order = [image for image in np.argsort(-changes, kind="stable").tolist() if image in with_boxes]
    order = order or [int(changes.argmax())]
    searched = order[: 2 * _SEARCH_IMAGES : 2]
    others = [image for image in order if image not in searched]
    # From the most to the least changed, so that the figure holds for the run and not just for its worst images.
    spread = np.linspace(0, len(others) - 1, min(len(others), _HELD_OUT_IMAGES)).round().astype(int)
    return searched, [others[index] for index in spread]


def _by_suspicion(tensors: dict[Quantiser, TensorStatistics]) -> list[Quantiser]:
    """Take in turn the noisiest, those that lose most values, and the last, whose errors nothing averages out."""
    noisiest = sorted(tensors, key=lambda quantiser: -tensors[quantiser].error)
    emptiest = sorted(tensors, key=lambda quantiser: -tensors[quantiser].vanished)
    in_turn = chain.from_iterable(zip(noisiest, emptiest, reversed(tensors), strict=True))
    return list(dict.fromkeys([*filter(effects.crushes_scores, reversed(tensors)), *in_turn]))
