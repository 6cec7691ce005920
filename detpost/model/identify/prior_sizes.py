"""Measure the sizes of a head's anchors, which are seldom in the file.

An object is shown at several scales, so that one anchor after another finds it. All must give it the same size, which
fixes the anchors' ratios. Their common scale comes from the centres, which are known in pixels: SSD's offsets are in
units of the prior, and a box that the canvas cuts off is twice as wide as its centre is far from the edge.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, product
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs

from detpost.arrays import Bools, Floats, Ints
from detpost.model.card import Anchors, Input, Output
from detpost.model.identify.experiment import Experiment
from detpost.model.identify.proposals import Proposal
from detpost.model.identify.scored_boxes import CONFIDENT, ENOUGH_BOXES, ScoredBoxes, one_per_object
from detpost.model.identify.views import ProbeImage, View
from detpost.model.layouts import read_candidates
from detpost.model.priors import anchors_of, prior_table, row_places

_ZOOMS = (2.4, 1.8, 1.35, 1.0, 0.75, 0.55, 0.4, 0.28, 0.2)
_FURTHER_ZOOMS = (4.0, 3.1, 0.24, 0.17, 0.14, 0.11)  # for fitting, which needs the outermost anchors too
_MOST_OBJECTS = 4  # of each image
_ENOUGH_SCORE = 0.75  # summed over an anchor's rows, for it to count as measured
_ROWS_FOR_SCALE = 12
_MOST_CUT_ROUNDS = 4
_OTHER_OBJECT = 64  # times an object's area: no wrong anchor gives such a box, so it is of the surroundings
_OUTLIERS = 0.05  # the share of the evidence that is ignored: an anchor far from an object's size misjudges it
# In log size. Measured on real heads, the right anchors are off by less, and those of another set by more.
_MISMATCH = 0.15
_SCALE_ERROR = 0.2
_SCATTER = 0.12  # the most by which one object's log size may typically vary between cuts


class ZoomScene(NamedTuple):
    """An image, and the point of its base view to zoom in on. Readings that share a scene share its inferences."""

    image: ProbeImage
    focus: Floats

    def objects(self, experiment: Experiment, output: Output, spec: Input) -> ScoredBoxes:
        """Return the object at the focus, and then the strongest others."""
        rows = experiment.boxes(self.image, output, spec, "base")
        rows = rows.take(rows.scores >= CONFIDENT)
        # In a crowd, the object at the focus may be one of the weakest.
        at_focus = np.flatnonzero((np.abs(rows.centres - self.focus) < rows.sides / 4).all(axis=1))
        rows = rows.take(np.r_[at_focus[:1], : len(rows.scores)])
        return one_per_object(rows, share=0).take(slice(_MOST_OBJECTS))


class _Rows(NamedTuple):
    """The candidates that found the objects, over all views. Lengths are in pixels of the base view."""

    objects: Ints
    anchors: Ints  # numbered through all levels
    scores: Floats
    centres: Floats
    sizes: Floats
    cell_centres: Floats

    def take(self, chosen: Bools) -> "_Rows":
        columns: list[Any] = [column[chosen] for column in self]
        return _Rows(*columns)


@dataclass(frozen=True)
class SizeFit:
    """Factors on the width and height of each anchor that was tested."""

    ratios: Floats  # (anchors, 2) logarithms, up to a common scale; NaN for an anchor that found nothing
    weights: Floats  # (anchors,) the summed scores
    scale: float | None  # the logarithm of the common scale, if it could be measured
    scatter: float = 0.0  # the mean error in log size that the factors leave

    @property
    def mismatch(self) -> float:
        """The typical log factor by which the anchors disagree with one another."""
        seen = self.weights > 0
        errors = (self.ratios[seen] ** 2).mean(axis=1)
        worst_first = np.argsort(-errors)
        weights = self.weights[seen][worst_first]
        counted = weights.cumsum() > _OUTLIERS * weights.sum()
        return float(np.sqrt(np.average(errors[worst_first], weights=weights * counted)))

    @property
    def holds(self) -> bool:
        """Whether the anchors are right as they are."""
        return self.mismatch < _MISMATCH and abs(self.scale or 0) < _SCALE_ERROR

    @property
    def contradicts(self) -> bool:
        """Whether it shows given anchors to be wrong. The common scale is rough, so only a large error counts."""
        follows_zoom = self.scatter < _SCALE_ERROR  # or else sizes are no ruler
        return follows_zoom and (self.mismatch >= _MISMATCH or abs(self.scale or 0) >= 1.5 * _SCALE_ERROR)

    @property
    def shows_sizes(self) -> bool:
        """Whether it compares two anchors, or else contradicts the scale of one."""
        return bool(np.count_nonzero(self.weights) > 1) or (self.scale is not None and not self.holds)

    @property
    def confirms_most(self) -> bool:
        """Whether they hold, with their scale and at least half of them measured."""
        return self.holds and self.scale is not None and bool(np.mean(self.weights > 0) >= 0.5)

    def with_scales(self, scales_xy: Floats) -> "SizeFit":
        """Return the fit with these log scales of the widths and of the heights."""
        return replace(self, ratios=self.ratios + scales_xy - scales_xy.mean(), scale=float(scales_xy.mean()))

    def applied_to(self, anchors: Anchors, are_priors: bool = False) -> Anchors:
        """Return the corrected anchors. One that found nothing is scaled like those nearest to it in area."""
        given = np.concatenate(anchors)
        log_areas = np.log(given).sum(axis=1)
        seen = np.flatnonzero(self.weights)
        seen = seen[np.argsort(log_areas[seen])]
        guesses = np.interp(log_areas, log_areas[seen], self.ratios[seen].mean(axis=1))
        factors = np.where(np.isnan(self.ratios), guesses[:, None], self.ratios)
        logs = np.log(given) + factors + (self.scale or 0)
        oblong = np.sqrt(np.average((logs[:, 0] - logs[:, 1]) ** 2, weights=self.weights))
        if are_priors and oblong < _SCALE_ERROR:
            # They are square. Offsets that fall short inflate a side, so the smaller one is nearer to the truth.
            logs[:] = logs[:, [np.average(logs, axis=0, weights=self.weights).argmin()]]
        sizes = iter(np.exp(logs).clip(0.1, 1e5).round(1).tolist())
        return tuple(tuple(tuple(next(sizes)) for _ in level) for level in anchors)


def with_fitted_anchors(proposal: Proposal, fit: SizeFit, how: str) -> Proposal:
    output = proposal.reading.output
    anchors = fit.applied_to(anchors_of(output), are_priors=output.coding == "prior")
    reading = replace(
        proposal.reading, output=structs.replace(output, anchors=anchors, prior_sizes=()), assumes_anchors=True
    )
    evidence = f"no usual set fits, so {(fit.weights > 0).sum()} of {len(fit.weights)} were fitted {how}"
    sizes = chain.from_iterable(anchors)
    unfitted = tuple(size for size, weight in zip(sizes, fit.weights, strict=True) if not weight)
    return replace(proposal, verdict=replace(proposal.verdict, reading=reading), priors=evidence, unfitted=unfitted)


def fit_sizes(
    experiment: Experiment, scenes: Sequence[ZoomScene], output: Output, spec: Input, thorough: bool = False
) -> SizeFit | None:
    """Measure the anchors on the objects of some scenes. Returns None if too few candidates find them."""
    rows = _rows_of(experiment, scenes, output, spec, thorough)
    if not len(rows.scores):
        return None
    fit = _fit_without_cuts(rows, output)
    if output.coding == "prior":
        return fit
    cuts = partial(_cuts_of_objects, experiment, scenes, output, spec, rows)
    if not thorough:
        return replace(fit, scale=_agreed(cuts(fit.ratios)))

    # An object is cut where its box is thought to be, so a box that is far too large is only partly corrected.
    correction = np.zeros(2)
    for _ in range(_MOST_CUT_ROUNDS):
        scales = cuts(fit.ratios + correction)
        step = np.array([np.median(of_axis) if of_axis else np.log(0.5) for of_axis in scales])
        correction += step
        if np.abs(step).max() < _SCALE_ERROR and _agreed(scales) is not None:
            return fit.with_scales(correction)
    return fit


def rough_fit(experiment: Experiment, scene: ZoomScene, output: Output, spec: Input) -> SizeFit | None:
    """Fit without the cuts, which depend on the reading. Further readings then need no further inference."""
    rows = _rows_of(experiment, [scene], output, spec, thorough=True)
    return _fit_without_cuts(rows, output) if len(rows.scores) else None


def _rows_of(experiment: Experiment, scenes: Sequence[ZoomScene], output: Output, spec: Input, thorough: bool) -> _Rows:
    """Return the rows that find the scenes' objects at any scale, of the anchors that have enough of them."""
    zooms = (*_ZOOMS, *_FURTHER_ZOOMS) if thorough else _ZOOMS
    found = [_Rows(np.zeros(0, int), np.zeros(0, int), np.zeros(0), *np.zeros((3, 0, 2)))]
    for number, scene in enumerate(scenes):
        objects = scene.objects(experiment, output, spec)
        if not len(objects.scores):
            continue
        for view in _zoomed_views(View(scene.image, "base", spec.size_wh), scene.focus, zooms):
            of_view = _rows_on_objects(experiment, view, output, spec, objects)
            found.append(of_view._replace(objects=of_view.objects + number * _MOST_OBJECTS))
    rows = _Rows(*map(np.concatenate, zip(*found, strict=True)))
    return rows.take(np.bincount(rows.anchors, rows.scores)[rows.anchors] >= _ENOUGH_SCORE)


def _fit_without_cuts(rows: _Rows, output: Output) -> SizeFit:
    count = sum(map(len, anchors_of(output)))
    ratios, scatter = _ratios(rows, count)
    fit = SizeFit(ratios, np.bincount(rows.anchors, rows.scores, count).astype(float), None, scatter)
    scales_xy = _scales_from_offsets(rows, ratios) if output.coding == "prior" else None
    return fit if scales_xy is None else fit.with_scales(scales_xy)


def _agreed(by_axis: list[list[float]]) -> float | None:
    """Return the log scale that the cut boxes imply, if they agree on one."""
    scales = np.concatenate(by_axis)
    if len(scales) < ENOUGH_BOXES or np.median(np.abs(scales - np.median(scales))) >= _SCATTER:
        return None
    return float(np.median(scales))


def _cuts_of_objects(
    experiment: Experiment,
    scenes: Sequence[ZoomScene],
    output: Output,
    spec: Input,
    rows: _Rows,
    ratios: Floats,
) -> list[list[float]]:
    """Return the log scales of the widths and of the heights, from cutting the first two objects."""
    by_axis: list[list[float]] = [[], []]
    for index in np.unique(rows.objects)[:2]:
        of_object = rows.objects == index
        size = np.median(rows.sizes[of_object] * np.exp(ratios[rows.anchors[of_object]]), axis=0)
        centre = np.median(rows.centres[of_object], axis=0)
        box = np.r_[centre - size / 2, centre + size / 2]
        scene = scenes[index // _MOST_OBJECTS]
        target = scene.objects(experiment, output, spec).take([index % _MOST_OBJECTS])._replace(boxes=box[None])
        base = View(scene.image, "base", spec.size_wh)
        for axis, scale in _scales_from_cuts(experiment, base, output, spec, target, ratios):
            by_axis[axis].append(scale)
    return by_axis


def _zoomed_views(base: View, focus: Floats, zooms: tuple[float, ...]) -> Iterator[View]:
    """Yield views of each scale. The focus stays near the middle, at another place in its cell each time."""
    for step, zoom in enumerate(zooms):
        nudge = np.array([step * 7 % 23, step * 11 % 19]) - 10
        middle = np.divide(base.size_wh, 2)
        target = middle + (focus - middle) * min(zoom, 1 / zoom**2) + nudge
        yield base.zoomed(zoom, focus, target)


def _rows_on_objects(experiment: Experiment, view: View, output: Output, spec: Input, objects: ScoredBoxes) -> _Rows:
    rows, boxes, scores, class_ids = confident_rows(experiment, view, output, spec)
    priors = prior_table(output, spec.size_wh)[rows]
    found = ScoredBoxes(view.to_base(boxes), scores, class_ids)
    zoom = view.frame()[1][0] / replace(view, window=None).frame()[1][0]
    reach = np.maximum(0.25 * objects.sides, 0.5 * priors[:, None, 4:] / zoom)
    distances = (np.abs(found.centres[:, None] - objects.centres) / reach).max(axis=2)
    distances[class_ids[:, None] != objects.class_ids] = np.inf
    distances[found.sides.prod(axis=1)[:, None] > _OTHER_OBJECT * objects.sides.prod(axis=1)] = np.inf
    corner = view.frame()[0]
    # Where the canvas cuts the image, it may cut the object too.
    low = np.where(corner < 0, 0, -np.inf)
    high = np.where(corner + view.frame()[1] > spec.size_wh, spec.size_wh, np.inf)
    in_canvas = view.from_base(objects.boxes)
    distances[:, ((in_canvas[:, :2] < low) | (in_canvas[:, 2:] > high)).any(axis=1)] = np.inf
    cell_centres = view.to_base(np.tile(priors[:, :2], 2))[:, :2]
    anchors = anchor_numbers(output, spec.size_wh)[rows]
    columns = _Rows(distances.argmin(axis=1), anchors, scores, found.centres, found.sides, cell_centres)
    on_object = (distances.min(axis=1) < 1) & (found.sides > 0).all(axis=1)
    return columns.take(on_object)


def confident_rows(
    experiment: Experiment, view: View, output: Output, spec: Input
) -> tuple[Ints, Floats, Floats, Ints]:
    """Return the numbers, boxes, scores and class ids of a view's confident rows."""
    sample = experiment.run(view, spec)
    candidates = read_candidates(output, sample.arrays, sample.size_wh, sample.batch)
    kept = experiment.strongest(replace(candidates, extras=candidates.scores[:, :, :1]))  # with extras, it has the rows
    assert kept.rows is not None
    confident = kept.scores[:, 0] >= CONFIDENT / 2
    return kept.rows[confident], kept.boxes[confident], kept.scores[confident, 0], kept.class_ids[confident, 0]


def anchor_numbers(output: Output, size_wh: tuple[int, int]) -> Ints:
    """Return the number of each row's anchor."""
    firsts = np.cumsum([0, *map(len, anchors_of(output))])
    level, _, prior = row_places(output, size_wh).T
    numbers: Ints = firsts[level] + prior
    return numbers


def _ratios(rows: _Rows, count: int) -> tuple[Floats, float]:
    """Solve log size + anchor's factor = object's log size, by least squares that give outliers little weight.

    Returns the factors, and the mean error of the strong rows.
    """
    objects = rows.objects.max() + 1
    design = np.hstack([np.eye(count)[rows.anchors], -np.eye(objects)[rows.objects]])
    # A slight pull towards the given anchors settles the common scale, also of groups that share no object.
    pull = np.diag(np.r_[np.full(count, 1e-2), np.full(objects, 1e-9)])
    targets = -np.log(rows.sizes)
    weights = rows.scores.astype(float)
    for _ in range(4):
        weighted = design.T * weights
        solution = np.linalg.solve(weighted @ design + pull, weighted @ targets)
        errors = np.abs(design @ solution - targets)
        weights = rows.scores / (1 + (errors.max(axis=1) / 0.1) ** 2)
    ratios: Floats = solution[:count] - np.average(solution[rows.anchors], axis=0, weights=rows.scores)
    ratios[np.bincount(rows.anchors, minlength=count) == 0] = np.nan
    return ratios, float(np.average(errors.mean(axis=1), weights=rows.scores**2))


def _scales_from_offsets(rows: _Rows, ratios: Floats) -> Floats | None:
    """Find the log scales of the widths and of the heights at which different cells point to the same centre.

    Weak rows fall short of the centre, and a faint object's rows are partly its neighbours'. Both would inflate the
    scale, so it rests on the strongest rows of the clearest object.
    """
    if len(rows.scores) < _ROWS_FOR_SCALE:
        return None
    rows = rows.take(rows.objects == np.bincount(rows.objects, rows.scores**2).argmax())
    offsets = (rows.centres - rows.cell_centres) * np.exp(ratios[rows.anchors])
    weights = rows.scores[:, None] ** 4 / rows.sizes.prod(axis=1, keepdims=True)
    cell_spread = rows.cell_centres - np.average(rows.cell_centres, axis=0, weights=weights[:, 0])
    covariance = -(weights * cell_spread * offsets).sum(axis=0)
    if not (covariance > 0).all():
        return None
    scales: Floats = np.log((weights * cell_spread**2).sum(axis=0) / covariance)
    return scales


def _scales_from_cuts(
    experiment: Experiment, base: View, output: Output, spec: Input, target: ScoredBoxes, ratios: Floats
) -> Iterator[tuple[int, float]]:
    """Move an object partly off each edge of the canvas, and yield the axis and the log scale of each cut box."""
    centre = target.centres[0]
    size = target.sides[0]
    anchors = anchor_numbers(output, spec.size_wh)
    for axis, far_edge in product((0, 1), (False, True)):
        place = np.divide(spec.size_wh, 2)
        place[axis] = spec.size_wh[axis] - 0.2 * size[axis] if far_edge else 0.2 * size[axis]
        rows, boxes, scores, class_ids = confident_rows(experiment, base.zoomed(1, centre, place), output, spec)
        found = ScoredBoxes(boxes, scores, class_ids)
        lengths = found.sides[:, axis] * np.exp(ratios[anchors[rows], axis])
        depths = spec.size_wh[axis] - found.centres[:, axis] if far_edge else found.centres[:, axis]
        near = (np.abs(found.centres - place) < 0.5 * size).all(axis=1) & (class_ids == target.class_ids[0])
        is_cut = near & (lengths < 0.9 * size[axis]) & (depths > 0)
        if is_cut.any():
            yield axis, float(np.average(np.log(2 * depths[is_cut] / lengths[is_cut]), weights=scores[is_cut]))
