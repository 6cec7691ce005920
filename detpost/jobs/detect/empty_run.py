"""Why a whole run found nothing."""

from collections.abc import Sequence
from dataclasses import replace

from msgspec.structs import replace as changed

from detpost.core.detections import Pixels
from detpost.detector.api import Detector
from detpost.detector.engine import Engine, prepare
from detpost.graph.scan import QUANTISED
from detpost.model.card import Input

_FAINT = 0.05


def explain_empty_run(detector: Detector, images: Sequence[Pixels], best_recorded: float) -> str:
    """Look again at a few of the run's images, without a threshold and with the other input range."""
    spec, selection = detector.card.input, detector.selection
    best = max(best_recorded, _best_score(detector, spec, images))
    text = f"nothing was found above --conf {selection.conf:g}; the best score was {best:.3g}"
    if selection.classes is not None:
        return f"{text} among --classes"
    if best >= max(_FAINT, selection.conf / 2):
        return f"{text}, so a lower --conf would show boxes"
    if detector.deployment.engine.session.signature.image.dtype != "uint8" and not any(spec.mean):
        divide = 1 if spec.divide > 1 else 255
        other = _best_score(detector, changed(spec, divide=divide), images)
        if other > max(selection.conf, 0.25):
            return f"{text}. The input range may be wrong: with --divide {divide} it is {other:.2g}"
    if detector.deployment.file.operators & QUANTISED and best < 0.001 and not detector.baked.nms:
        return (
            f"{text}. Quantisation has probably collapsed the scores: where they share one scale with pixel "
            "coordinates, they all round to 0. Leave the last layers out of the quantisation"
        )
    if detector.baked.conf:
        text += f" (the graph itself drops scores up to {detector.baked.conf:g})"
    return f"{text}. If there are objects, the input range or colours are likely wrong: see `detpost inspect --try`"


def _best_score(detector: Detector, spec: Input, images: Sequence[Pixels]) -> float:
    session = detector.deployment.engine.session
    engine = Engine(session, changed(detector.card, input=spec))
    everything = replace(detector.selection, conf=0, floor=0, max_det=1, multi_label=False)
    batches = ([prepare(pixels, spec)] for pixels in images)
    return max((float(engine.run(batch, everything)[0].scores.max(initial=0)) for batch in batches), default=0.0)
