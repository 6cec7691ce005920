"""Explain why a whole run found nothing."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from msgspec import structs

from detpost.arrays import Pixels
from detpost.detector.api import Detector
from detpost.detector.probe import experiment_for
from detpost.detector.runner import Inference, Runner
from detpost.errors import ModelError, Notice
from detpost.graph.scan import QUANTISED
from detpost.model.card import Input
from detpost.model.identify.inputs import VALUE_RANGES
from detpost.model.identify.views import ProbeImage
from detpost.model.preprocess import BYTE_TYPES
from detpost.postprocessing.cpu.select import select_on_cpu

_FAINT = 0.05  # a lower best score is noise, which a lower --conf would not turn into objects


def explain_empty_run(detector: Detector, images: Sequence[Pixels], best_recorded: float) -> Notice:
    """Run a few of the run's images again, without a threshold and with other value ranges, and report the cause."""
    selection = detector.selection
    scores = _score_runner(detector, images)
    best = max([best_recorded, *(scores.run(index, detector.card.input) for index in range(len(images)))])
    limit = "the classes' --conf" if selection.by_class else f"--conf {selection.conf:g}"
    text = f"nothing was found above {limit}; the best score was {best:.3g}"
    if selection.classes is not None:
        return Notice("empty-classes", f"{text} among --classes")
    if best >= max(_FAINT, selection.conf / 2):
        return Notice("empty-threshold", f"{text}, so a lower --conf would show boxes")

    spec = _better_range(detector, images, scores)
    if spec is not None:
        flags = _range_flags(spec, detector.card.input)
        better = max(scores.run(index, spec) for index in range(len(images)))
        return Notice("empty-range", f"{text}. The input range may be wrong: with {flags} it is {better:.2g}")
    if detector.deployment.file.operators & QUANTISED and best < 0.001 and not detector.baked.nms:
        return Notice(
            "empty-quantised",
            f"{text}. Quantisation has probably collapsed the scores: where they share one scale with pixel "
            "coordinates, they all round to 0. Leave the last layers out of the quantisation",
        )
    if detector.baked.conf:
        text += f" (the graph itself drops scores up to {detector.baked.conf:g})"
    return Notice("empty", f"{text}. No other input range showed objects either")


def doubt_from(cause: Notice, detector: Detector) -> str | None:
    """Return why the run proves no absence, if the cause lies with the model and not with the images."""
    advice = "if the images are empty, add one that shows an object to the run"
    if cause.code == "empty-range":
        return f"the model found nothing, but does in another input range; {advice}"
    if cause.code == "empty-quantised" and detector.identity.status != "passed":
        return f"the model found nothing, and quantisation may have collapsed its scores; {advice}"
    return None


def _score_runner(detector: Detector, images: Sequence[Pixels]) -> Runner[int, float]:
    """Return a runner that gives an image's best score, however low it is."""
    best_only = replace(detector.selection, conf=0, floor=0, max_det=1, multi_label=False)

    def best_score(inference: Inference) -> float:
        kept = select_on_cpu(inference.candidates(detector.card), best_only)[0]
        return float(kept.scores.max(initial=0))

    return Runner(detector.deployment.engine.session, images.__getitem__, best_score, best_only)


def _better_range(detector: Detector, images: Sequence[Pixels], scores: Runner[int, float]) -> Input | None:
    """Return a value range in which the model finds an object that every view confirms.

    A high score alone is not enough, because a wrong range can give confident noise.
    """
    if scores.session.signature.image.dtype in BYTE_TYPES:
        return None
    card = detector.card
    specs = [
        structs.replace(card.input, divide=values["divide"], mean=tuple(values["mean"]), std=tuple(values["std"]))
        for values in VALUE_RANGES
    ]
    specs = [spec for spec in specs if spec != card.input]
    experiment = experiment_for(scores.session)
    for index, pixels in enumerate(images):
        image = ProbeImage("an image", pixels)
        for spec in specs:
            with suppress(ModelError):
                trial = experiment.test(image, card.output, spec, weak_too=False)
                plausible = (trial.confirmed and trial.high_scores) or not trial.responds
                if plausible and scores.run(index, spec) > max(detector.selection.conf, 0.25):
                    return spec
    return None


def _range_flags(spec: Input, current: Input) -> str:
    flags = []
    if spec.divide != current.divide:
        flags.append(f"--divide {spec.divide:g}")
    if spec.mean != current.mean:
        flags.append("--mean " + ",".join(f"{value:g}" for value in spec.mean))
    if spec.std != current.std:
        flags.append("--std " + ",".join(f"{value:g}" for value in spec.std))
    return " ".join(flags)
