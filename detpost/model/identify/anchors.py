"""Check the anchors that a reading assumes, and fit others where they do not hold.

The model's own boxes at several scales are the first ruler (`prior_sizes`). A model that was trained at a single scale
gives no such ruler. Then the objects' outlines are one, if they stand out from a plain background.
"""

from dataclasses import replace

import cv2
import numpy as np
from msgspec import structs

from detpost.arrays import Floats, Pixels
from detpost.core.boxes import box_iou
from detpost.model.card import Table
from detpost.model.identify.experiment import CONFIDENT, FAIR_IOU, ScoredBoxes, Trial
from detpost.model.identify.prior_sizes import SizeFit, anchor_numbers, confident_rows, fit_sizes
from detpost.model.identify.proposals import Proposal, Subject
from detpost.model.identify.views import View
from detpost.model.priors import anchors_of

# In log size. Measured on real heads, the right anchors are off by less, and those of another set by more.
_MISMATCH = 0.1
_SCALE_ERROR = 0.2
_MOST_DECODINGS = 3
_FEWEST_OUTLINES = 4
_MOST_FOREGROUND = 0.1  # of an image with a plain background


def with_measured_anchors(chosen: Proposal | None, proposals: list[Proposal], subject: Subject) -> Proposal | None:
    """Check the chosen reading's anchors. If they fail, try the readings whose boxes at least move with the image."""
    if chosen is not None and not _is_measurable(chosen):
        return chosen
    likeliest = _best_of_each_decoding(proposals)[:_MOST_DECODINGS]

    if chosen is None:
        measured = filter(None, (_measured_by_scales(proposal, subject) for proposal in likeliest))
        fitting = [proposal for proposal in measured if proposal.fits_well]
        chosen = max(fitting, key=lambda proposal: proposal.trial.fit or 0, default=None)
    else:
        chosen = _measured_by_scales(chosen, subject)
    if chosen is not None and chosen.trial.confirmed:
        return chosen

    ranges = subject.suitable_ranges()
    outlined = (_fitted_to_outlines(proposal, values, subject) for proposal in likeliest for values in ranges)
    return max(filter(None, outlined), key=lambda proposal: proposal.trial.strength, default=chosen)


def _best_of_each_decoding(proposals: list[Proposal]) -> list[Proposal]:
    """Return them by falling fit. Wrong anchors spoil the fit in any value range, so the scores choose the range."""
    by_decoding: dict[object, Proposal] = {}
    for proposal in sorted(filter(_is_measurable, proposals), key=lambda proposal: -(proposal.trial.fit or 0)):
        best = by_decoding.setdefault(proposal.decoding, proposal)
        differs_in_input_only = proposal.reading == best.reading and proposal.image is best.image
        if differs_in_input_only and not best.is_listed and proposal.trial.strength > best.trial.strength:
            by_decoding[proposal.decoding] = proposal
    return list(by_decoding.values())


def _is_measurable(proposal: Proposal) -> bool:
    output = proposal.reading.output
    has_sizes = proposal.reading.assumes_anchors or (output.coding == "prior" and output.variances != (1, 1))
    return has_sizes and proposal.trial.moved and proposal.trial.fit is not None


def _measured_by_scales(proposal: Proposal, subject: Subject) -> Proposal | None:
    """Return the proposal if its anchors hold, else one with fitted anchors. Returns None if neither can be used."""
    output = proposal.reading.output
    image = proposal.image
    assert image is not None and proposal.trial.objects is not None
    fit = fit_sizes(subject.experiment, image, output, subject.input_for(proposal.input), proposal.trial.objects)
    if fit is None or (fit.scale is None and np.count_nonzero(fit.weights) < 2):
        if proposal.reading.assumes_anchors and not proposal.labels:  # no known object shows the sizes either
            proposal.trials = {image: replace(proposal.trial, confirmed=False)}
        return proposal
    if fit.mismatch < _MISMATCH and abs(fit.scale or 0) < _SCALE_ERROR:
        return proposal
    if fit.scale is not None:
        fitted = _with_anchors(proposal, fit, f"on {image.name}")
        fitted.trials = subject.tested(fitted.verdict, proposal.input, image).trials
        if fitted.trial.confirmed:
            return fitted
    reason = f"the anchors give one object different sizes at different scales of {image.name}"
    proposal.trials = {image: replace(proposal.trial, status="failed", reason=reason, confirmed=False)}
    return None


def _with_anchors(proposal: Proposal, fit: SizeFit, how: str) -> Proposal:
    output = proposal.reading.output
    anchors = fit.applied_to(anchors_of(output))
    reading = replace(
        proposal.reading, output=structs.replace(output, anchors=anchors, prior_sizes=()), assumes_anchors=True
    )
    evidence = f"no usual set fits, so {(fit.weights > 0).sum()} of {len(fit.weights)} were fitted {how}"
    return replace(proposal, verdict=replace(proposal.verdict, reading=reading), priors=evidence)


def _fitted_to_outlines(proposal: Proposal, values: Table, subject: Subject) -> Proposal | None:
    """Fit the anchors to the outlines under the boxes' centres. Returns None unless the boxes then match them."""
    table = proposal.input | values
    output = proposal.reading.output
    spec = subject.input_for(table)
    numbers = anchor_numbers(output, spec.size_wh)
    matched = []  # for each row that lies on an outline: the view and outline, its anchor, its score, and both boxes
    strays = 0
    for view in _filling_views(subject):
        outlines = _outlines(view.render())
        if not len(outlines.boxes):
            continue
        rows, boxes, scores, class_ids = confident_rows(subject.experiment, view, output, spec)
        offsets = np.abs(ScoredBoxes(boxes, scores, class_ids).centres[:, None] - outlines.centres)
        distances = (offsets / outlines.sides.max(axis=1, keepdims=True)).max(axis=2)
        for row, nearest in enumerate(distances.argmin(axis=1)):
            if distances[row, nearest] < 0.25:
                matched.append(((view, nearest), numbers[rows[row]], scores[row], boxes[row], outlines.boxes[nearest]))
            elif scores[row] >= CONFIDENT:
                strays += 1
    if len(matched) <= strays:
        return None

    places, *columns = zip(*matched, strict=True)
    anchors, scores, boxes, targets = map(np.array, columns)
    found = ScoredBoxes(boxes, scores, anchors)
    count = sum(map(len, anchors_of(output)))
    weights = np.bincount(anchors, scores, count).astype(float)
    errors = np.log((targets[:, 2:] - targets[:, :2]) / found.sides.clip(1e-3))
    ratios = np.full((count, 2), np.nan)
    for anchor in np.unique(anchors):
        ratios[anchor] = np.average(errors[anchors == anchor], axis=0, weights=scores[anchors == anchor])

    best = [places.index(place) for place in dict.fromkeys(places)]  # rows come best first
    halves = found.sides * np.exp(ratios[anchors]) / 2
    ious = box_iou(np.hstack([found.centres - halves, found.centres + halves]), targets)[best]
    fit = float(np.average(ious, weights=scores[best]))
    if fit < FAIR_IOU or len(best) < max(_FEWEST_OUTLINES, 2 * len(set(anchors[best]))):
        return None
    reason = f"{len(best)} boxes match the outlines of their objects by an overlap of {fit:.2f}"
    trial = Trial("passed", reason, confirmed=True, fit=fit, strength=float(ious @ scores[best]))
    fitted = _with_anchors(proposal, SizeFit(ratios, weights, 0), "to the outlines of objects")
    return replace(fitted, input=table, trials={places[0][0].image: trial})


def _filling_views(subject: Subject) -> list[View]:
    """Return each image and its mirror image at the scale that the model was trained on: filling the input."""
    size_wh = subject.input_for({}).size_wh
    images = subject.images()
    return [View(image, kind, size_wh, (0, 0, *size_wh)) for image in images for kind in ("base", "mirrored")]


def _outlines(pixels: Pixels) -> ScoredBoxes:
    """Return a box around each patch that stands out from the background, or none if that is not plain."""
    grey = cv2.cvtColor(pixels, cv2.COLOR_BGR2GRAY)
    contrast = np.abs(grey - np.median(grey)).astype(np.uint8)
    _, foreground = cv2.threshold(contrast, 0, 1, cv2.THRESH_OTSU)
    patches = cv2.morphologyEx(foreground, cv2.MORPH_CLOSE, np.ones((5, 5), np.uint8))
    stats = cv2.connectedComponentsWithStats(patches)[2][1:]
    stats = stats[(stats[:, 2:4].max(axis=1) >= 12) & (patches.mean() < _MOST_FOREGROUND)]
    boxes: Floats = np.hstack([stats[:, :2], stats[:, :2] + stats[:, 2:4]]).astype(float)
    return ScoredBoxes(boxes, np.ones(len(boxes)), np.zeros(len(boxes), int))
