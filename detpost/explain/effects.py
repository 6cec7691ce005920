"""What a quantiser does to its tensor, measured on real images and put in plain words."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from detpost.detector.engine import Prepared
from detpost.explain.bench import Bench
from detpost.graph.quantisers import QdqModel, Quantiser

SHARED_SCALE = "scores and boxes were quantised as one tensor; leave what follows the last convolutions in float"
DECODING = "the decoding of boxes was quantised too; leave what follows the last convolutions in float"
CALIBRATION = "the calibration images were too few, or unlike these, or prepared otherwise"
_ONE_SCALE = "one scale serves channels of very different sizes; quantise per channel, or leave the layer in float"
_TOO_COARSE = "the tensor needs finer steps than its range allows; leave it in float, or give it 16 bits"
_MANY = 0.1
_COARSE_SCORES = 0.05  # the drift that a diff allows by default


@dataclass(frozen=True)
class Values:
    """What a tensor holds in float."""

    least: float
    greatest: float
    error: float  # of quantising it, as a share of its root mean square
    vanished: float  # the share of its values that round to 0
    decodes: bool  # it lies behind the last learned layers

    def overrun(self, quantiser: Quantiser) -> bool:
        margin = 0.05 * (quantiser.high - quantiser.low)
        return self.least < quantiser.low - margin or self.greatest > quantiser.high + margin


def measure(qdq: QdqModel, bench: Bench, images: Sequence[Prepared]) -> dict[Quantiser, Values]:
    model, outputs = qdq.measuring()
    answers = bench.outputs(model, [name for names in outputs.values() for name in names], images)
    found, decoding = {}, qdq.decoding()
    for quantiser, names in outputs.items():
        least, greatest, *sums = np.array([[answer[name] for answer in answers] for name in names], float)
        energy, noise, before, after = np.nan_to_num(sums).sum(axis=1).tolist()
        error, vanished = (noise / (energy or 1)) ** 0.5, (before - after) / (before or 1)
        found[quantiser] = Values(float(least.min()), float(greatest.max()), error, vanished, quantiser in decoding)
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
    if values.vanished > _MANY and not values.decodes:
        what = f"the range is so wide that {values.vanished:.0%} of its values round to 0"
    else:
        what = f"rounding changes its values by {values.error:.1%}" + " as the boxes are decoded" * values.decodes
    if values.decodes:
        return what, DECODING
    return what, _ONE_SCALE if quantiser.stored and not quantiser.per_channel else _TOO_COARSE


def described(quantiser: Quantiser, values: Values | None = None) -> str:
    span = f"range {quantiser.low:.3g} to {quantiser.high:.3g}, step {quantiser.step:.3g}"
    scale = f"{quantiser.name} ({'stored, ' * quantiser.stored}{span})"
    return ": ".join(filter(None, [scale, effect(quantiser, values)[0]]))
