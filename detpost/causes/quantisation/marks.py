"""Marks that quantisation leaves in the boxes themselves: sizes on a grid, and a ceiling on one level's scores."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from detpost.arrays import Floats
from detpost.causes.fitted.fault import Fit
from detpost.causes.fitted.scene import FitClues, Scene
from detpost.data.box_table import BoxTable

_FEWEST_SIZES = 12
_MOST_SIZES = 400
_STEPS_ACROSS = np.arange(12, 400, 0.05)  # how many steps of a grid may span an image
_FINEST_STEP = 1.5  # pixels; any finer grid may be plain rounding
_FEWEST_AT_CEILING = 4
_SAME_SCORE = 2e-4


def fit_box_grid(clues: FitClues) -> Iterator[Fit]:
    """Look for one step of which all widths and heights are multiples. Unlike edges, they ignore any padding."""
    scene = clues.scene
    letterboxed = np.repeat(scene.sizes.max(axis=1, keepdims=True), 2, axis=1)
    for spans in (letterboxed, scene.sizes):
        steps_across = _steps_across(scene, spans)
        if steps_across is None:
            continue
        step = float(np.nanmedian(spans[scene.candidate.image].max(axis=1))) / steps_across
        if step >= max(_FINEST_STEP, 3 * scene.rules.box_step):
            what = f"boxes lie on a grid of about {step:.1f} px, 1/{steps_across:.0f} of the image"
            parameters = {"step": round(step, 2), "steps": round(steps_across, 1)}
            yield Fit(what, np.nan_to_num(spans) / steps_across, parameters)
            return


def _steps_across(scene: Scene, spans: Floats) -> float | None:
    """Return the number of steps of a grid that only the candidate lies on.

    `spans` is the width and height that the model's input covers in each image's pixels.
    """
    sizes = _relative_sizes(scene.candidate, scene.sizes, spans)
    if len(sizes) < _FEWEST_SIZES:
        return None
    fits = _grid_fits(sizes)
    if fits.max() < 0.9:
        return None
    fits[_grid_fits(_relative_sizes(scene.reference, scene.sizes, spans)) > 0.6] = 0
    if fits.max() < 0.9:
        return None
    # Sizes on a grid also fit every finer one that divides it.
    coarsest = _STEPS_ACROSS[np.argmax(fits >= 0.9)]
    return float(_STEPS_ACROSS[np.argmax(np.where(1.1 * coarsest > _STEPS_ACROSS, fits, 0))])


def _relative_sizes(side: BoxTable, image_sizes: Floats, spans: Floats) -> Floats:
    boxes = side.boxes
    unclipped = (boxes[:, :2] > 0.5) & (boxes[:, 2:] < image_sizes[side.image] - 1.5) & ~side.further[:, None]
    sizes: Floats = ((boxes[:, 2:] - boxes[:, :2]) / spans[side.image])[unclipped]
    distinct: Floats = np.unique(sizes.round(5))  # a box that never moves, as in a video, is one piece of evidence
    return distinct[:: len(distinct) // _MOST_SIZES + 1]


def _grid_fits(sizes: Floats) -> Floats:
    """Return for each grid 1 if all sizes lie on it, and about 0 if they have nothing to do with it."""
    phases = np.outer((2 * np.pi * _STEPS_ACROSS).astype(np.float32), sizes.astype(np.float32))  # far faster in float32
    fits: Floats = np.cos(phases).sum(axis=1) / max(len(sizes), 1)
    return fits


def undo_box_grid(steps_wh: Floats, scene: Scene) -> Scene:
    """Move each edge towards its partner's, by a step at most."""
    partners, rows = scene.outcome().pairs
    boxes = scene.candidate.boxes.copy()
    reach = np.tile(steps_wh[scene.candidate.image[rows]], 2)
    boxes[rows] += (scene.reference.boxes[partners] - boxes[rows]).clip(-reach, reach)
    return replace(scene, candidate=replace(scene.candidate, boxes=boxes))


def fit_level_ceilings(clues: FitClues) -> Iterator[Fit]:
    """Look for a score that boxes of one size pile up at and do not pass."""
    scene = clues.scene
    if not scene.rules.compares_scores:
        return
    partners, rows = clues.outcome.pairs
    expected = scene.reference.scores[partners]
    candidate = scene.candidate[rows]
    sides = (candidate.boxes[:, 2:] - candidate.boxes[:, :2]).max(axis=1, initial=0)
    relative_sides = sides / np.nan_to_num(scene.sizes.max(axis=1), nan=1)[candidate.image]
    sunk = expected > candidate.scores + scene.rules.score_slack
    scores, counts = np.unique(candidate.scores[sunk], return_counts=True)

    ceilings = {}  # with the range of the sides of its boxes
    for ceiling in scores[counts >= _FEWEST_AT_CEILING].tolist():
        piled = np.abs(candidate.scores - ceiling) <= _SAME_SCORE
        smallest, largest = np.percentile(relative_sides[piled], [25, 75])
        has_that_size = (relative_sides >= smallest) & (relative_sides <= largest)
        should_pass = has_that_size & (expected > ceiling + scene.rules.score_slack)
        # Most such boxes stop at a ceiling, whereas they pass a mere quantisation step.
        if (should_pass & piled).sum() > max(0.6 * should_pass.sum(), 1):
            ceilings[ceiling] = np.percentile(sides[piled], [10, 90]).tolist()
    if not ceilings:
        return

    stops = (f"at {score:.2f} for boxes of about {low:.0f} to {high:.0f} px" for score, (low, high) in ceilings.items())
    what = f"scores stop {' and '.join(stops)}"
    if candidate.scores.max() > max(ceilings) + _SAME_SCORE:
        what += ", and not for others"
    lowest = min(ceilings)
    figures = np.round([lowest, *ceilings[lowest]], 4).tolist()
    yield Fit(what, list(ceilings), dict(zip(("ceiling", "smallest", "largest"), figures, strict=True)))


def undo_level_ceilings(ceilings: Sequence[float], scene: Scene) -> Scene:
    """Give each box at a ceiling its partner's score, if that is higher."""
    partners, rows = scene.outcome().pairs
    scores = scene.candidate.scores.copy()
    piled = (np.abs(scores[rows, None] - np.array(ceilings)) <= _SAME_SCORE).any(axis=1)
    scores[rows[piled]] = np.maximum(scores[rows], scene.reference.scores[partners])[piled]
    return replace(scene, candidate=replace(scene.candidate, scores=scores))
