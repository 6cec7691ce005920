"""What a quantiser does to its tensor, measured on real images and put in plain words."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from detpost.detector.engine import Prepared
from detpost.explain.bench import Bench
from detpost.graph.quantisers import QdqModel, Quantiser

SHARED_SCALE = "scores and boxes were quantised as one tensor; leave what follows the last convolutions in float"
CALIBRATION = "the calibration images were too few, or unlike these, or prepared otherwise"
_ONE_SCALE = "one scale serves channels of very different sizes; quantise per channel, or leave the layer in float"
_TOO_COARSE = "the tensor needs finer steps than its range allows; leave it in float, or give it 16 bits"
_COARSE_SCORES = 0.015  # four times the step that scores get on a scale of their own


@dataclass(frozen=True)
class Values:
    """What a tensor holds in float."""

    least: float
    greatest: float
    error: float  # of quantising it, as a share of its root mean square

    def overrun(self, quantiser: Quantiser) -> bool:
        margin = 0.05 * (quantiser.high - quantiser.low)
        return self.least < quantiser.low - margin or self.greatest > quantiser.high + margin


def measure(qdq: QdqModel, bench: Bench, images: Sequence[Prepared]) -> dict[Quantiser, Values]:
    model, outputs = qdq.measuring()
    answers = bench.outputs(model, [name for names in outputs.values() for name in names], images)
    found = {}
    for quantiser, names in outputs.items():
        least, greatest, energy, noise = np.array([[answer[name] for answer in answers] for name in names], float)
        error = np.sqrt(noise.sum() / (energy.sum() or 1))
        found[quantiser] = Values(float(least.min()), float(greatest.max()), float(np.nan_to_num(error)))
    return found


def crushes_scores(quantiser: Quantiser) -> bool:
    return quantiser.mixed and quantiser.step > _COARSE_SCORES


def effect(quantiser: Quantiser, values: Values | None = None) -> tuple[str, str]:
    """Return what it does, and the usual mistake behind that."""
    if crushes_scores(quantiser):
        levels = round(1 / quantiser.step) + 1
        result = "every score becomes 0" if levels == 1 else f"only {levels} different scores are left"
        return f"scores share a scale with boxes, so a step is {quantiser.step:.3g} and {result}", SHARED_SCALE
    if values is None:
        return "", ""
    if values.overrun(quantiser):
        return f"its values run from {values.least:.3g} to {values.greatest:.3g}, and are cut off", CALIBRATION
    off = f"off by {values.error:.1%} of their usual size"
    if quantiser.stored:
        return f"these stored values are {off}", _TOO_COARSE if quantiser.per_channel else _ONE_SCALE
    return f"its values are rounded to steps of {quantiser.step:.3g}, and are then {off}", _TOO_COARSE


def described(quantiser: Quantiser, values: Values | None = None) -> str:
    scale = f"{quantiser.name} (range {quantiser.low:.3g} to {quantiser.high:.3g}, step {quantiser.step:.3g})"
    return ": ".join(filter(None, [scale, effect(quantiser, values)[0]]))
