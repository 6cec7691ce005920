"""Fit error bands on one half of the images, and judge them on the other."""

import hashlib
from dataclasses import asdict, dataclass, fields
from typing import Any, NamedTuple

import msgspec
import numpy as np

from detpost import ops
from detpost.arrays import Floats
from detpost.core.bands import MAX_WEIGHT, OUTWARDS, QUANTILES, Bands, edge_scales, quantiles_of
from detpost.evaluation.evaluate import Evaluation
from detpost.runs.header import RunHeader

MIN_BOXES = 30  # in each half
_MAX_FITTED = 2500  # more boxes hardly move eighteen weights
_STEPS = 100
_RATES = np.array([0.001, 0.05, 0.05])  # the median is in box sizes, the others are logarithms
_NARROWEST = 1e-6


class Hits(NamedTuple):
    scores: Floats  # (n)
    sizes: Floats  # (n, 4) the box's width or height over the image's longer side
    errors: Floats  # (n, 4) the true edge minus the box's, over the box's width or height

    def take(self, rows: Any) -> "Hits":
        return Hits(*(column[rows] for column in self))


@dataclass(frozen=True)
class BandQuality:
    loss: float
    q_risk: list[float | None]  # None where every edge is exact
    coverage: float  # the share of true edges between the outer quantiles
    mean_width: float  # in box sizes


@dataclass(frozen=True)
class BandStudy:
    fitted_boxes: int
    held_out_boxes: int
    fit: Bands | None = None
    quality: BandQuality | None = None
    constant: BandQuality | None = None  # of a band for each edge that ignores score and size
    reason: str | None = None  # why there is no fit

    def lines(self) -> list[str]:
        if self.fit is None or self.quality is None or self.constant is None:
            return [f"there are no error bands, since {self.reason}"]
        low, high = self.fit.score_range
        lines = [
            f"error bands (10-90%): fitted on {self.fitted_boxes:,} boxes with scores of {low:.3g} to {high:.3g}, "
            f"judged on {self.held_out_boxes:,} of other images",
            f"  {'':17}  coverage   width     loss  q-risk 10%    50%    90%",
        ]
        for name, quality in {"by score and size": self.quality, "constant": self.constant}.items():
            risks = "".join(f"{'-' if risk is None else format(risk, '.3f'):>7}" for risk in quality.q_risk)
            lines.append(
                f"  {name:17}  {quality.coverage:8.1%}  {quality.mean_width:6.1%}  {quality.loss:7.4f}     {risks}"
            )
        if None in self.quality.q_risk:
            lines.append("  there is no q-risk, since every edge is exact")
        elif self.quality.loss >= self.constant.loss:
            lines.append("  score and size tell no more than the constant band here")
        return lines

    def as_json(self) -> dict[str, Any]:
        nothing = {field.name: None for field in fields(BandQuality)} | {"q_risk": [None] * len(QUANTILES)}
        return {
            "quantiles": list(QUANTILES),
            **(asdict(self.quality) if self.quality else nothing),
            "constant": asdict(self.constant) if self.constant else nothing,
            "fitted_boxes": self.fitted_boxes,
            "held_out_boxes": self.held_out_boxes,
            "score_range": self.fit and list(self.fit.score_range),
            "reason": self.reason,
        }


def study(evaluation: Evaluation) -> BandStudy:
    """Fit and judge bands on the boxes that hit an object."""
    alignment, hit = evaluation.alignment, evaluation.matches.hit
    labels = alignment.labels
    # Bands are later looked up by a box's best score, so its further labels teach nothing.
    rows = np.flatnonzero((hit >= 0) & evaluation.working & (labels.rank == 0))
    boxes, image = labels.boxes[rows], labels.image[rows]
    lengths = edge_scales(boxes)
    sizes = lengths / alignment.sizes.max(1)[image, None]
    if not alignment.sized or np.isnan(sizes).any():
        return BandStudy(0, 0, reason="the images' sizes are unknown (see --images)")
    hits = Hits(labels.scores[rows], sizes, (alignment.objects.boxes[hit[rows]] - boxes) / lengths)
    is_held = np.array([is_held_out(record.title) for record in alignment.records(0)], bool)[image]
    return study_halves(hits.take(~is_held), hits.take(is_held), evaluation.results.info)


def is_held_out(key: str) -> bool:
    return hashlib.sha256(key.encode(errors="surrogatepass")).digest()[0] % 2 == 1


def study_halves(fitted: Hits, held_out: Hits, run: RunHeader | None = None) -> BandStudy:
    fitted_count, held_out_count = len(fitted.scores), len(held_out.scores)
    if min(fitted_count, held_out_count) < MIN_BOXES:
        need = f"each half of the images needs {MIN_BOXES} boxes that hit an object"
        return BandStudy(
            fitted_count, held_out_count, reason=f"{need}, and they have {fitted_count:,} and {held_out_count:,}"
        )
    constant = np.broadcast_to(np.quantile(fitted.errors, QUANTILES, axis=0).T, (held_out_count, 4, len(QUANTILES)))
    if fitted_count > _MAX_FITTED:
        fitted = fitted.take(np.linspace(0, fitted_count - 1, _MAX_FITTED).astype(int))
    bands = _fit(fitted)
    if run is not None:
        bands = msgspec.structs.replace(
            bands, model=run.model.name, model_sha256=run.model.sha256, input=run.card.input or msgspec.UNSET
        )
    quality = _quality(bands.errors(held_out.scores, held_out.sizes), held_out.errors)
    return BandStudy(len(fitted.scores), held_out_count, bands, quality, _quality(constant, held_out.errors))


def _fit(hits: Hits) -> Bands:
    """Minimise the quantile loss with Adam, starting from the constant band.

    Errors count outwards from the box, so that all four edges can share their slopes.
    """
    target = hits.errors * OUTWARDS
    low, median, high = np.quantile(target, QUANTILES, axis=0)
    weights = np.zeros((6, 3))
    weights[:4] = np.column_stack([median, *np.log(np.maximum([median - low, high - median], _NARROWEST))])
    start = Bands(_span(hits.scores), _span(hits.sizes), _frozen(weights))
    features = start.features(hits.scores, hits.sizes).reshape(-1, 6)
    mean, square = np.zeros((2, *weights.shape))
    best_weights, best_loss = weights, np.inf
    for step in range(1, _STEPS + 1):
        predicted = quantiles_of(features @ weights)
        result = ops.quantile_loss(predicted, target.ravel(), QUANTILES)
        if float(result.loss) < best_loss:
            best_weights, best_loss = weights, float(result.loss)
        inner, middle, outer = result.gradient.T
        # The median moves all three quantiles; the slope of an exponential is its own value.
        halves = predicted[:, 0] - predicted[:, 1], predicted[:, 2] - predicted[:, 1]
        gradient = (np.stack([inner + middle + outer, inner * halves[0], outer * halves[1]]) @ features).T
        mean = 0.8 * mean + 0.2 * gradient
        square = 0.99 * square + 0.01 * gradient**2
        direction = mean / (1 - 0.8**step) / (np.sqrt(square / (1 - 0.99**step)) + 1e-12)
        weights = weights - _RATES * (1 - step / _STEPS) * direction
    return msgspec.structs.replace(start, weights=_frozen(best_weights))


def _span(values: Floats) -> tuple[float, float]:
    return float(values.min()), float(values.max())


def _frozen(weights: Floats) -> Any:
    return tuple(map(tuple, weights.clip(-MAX_WEIGHT, MAX_WEIGHT).tolist()))


def _quality(predicted: Floats, errors: Floats) -> BandQuality:
    result = ops.quantile_loss(predicted, errors, QUANTILES)
    low, high = predicted[..., 0], predicted[..., -1]
    risks = [float(risk) if errors.any() else None for risk in result.q_risk]
    is_inside = (low <= errors) & (errors <= high)
    return BandQuality(float(result.loss), risks, float(is_inside.mean()), float((high - low).mean()))
