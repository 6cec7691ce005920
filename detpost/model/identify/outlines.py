"""Fit anchors to the outlines of objects on a plain background, for a model that was trained at a single scale."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import cv2
import numpy as np

from detpost.arrays import Floats, Pixels
from detpost.core.boxes import box_iou
from detpost.model.card import Table
from detpost.model.identify.experiment import BAD_IOU, Trial
from detpost.model.identify.prior_sizes import SizeFit, anchor_numbers, confident_rows, with_fitted_anchors
from detpost.model.identify.proposals import Proposal, Subject
from detpost.model.identify.scored_boxes import CONFIDENT, ScoredBoxes
from detpost.model.identify.views import ProbeImage, View
from detpost.model.priors import anchors_of

_FEWEST_OUTLINES = 4
_WIDEST_GAP = 8  # pixels between the parts of one outline
_MOST_FOREGROUND = 0.1  # of an image with a plain background
_SHIFTS = ((5, 11), (-11, 5), (-5, -8))  # pixels; they put an object at other places in its cell


def fitted_to_outlines(likeliest: list[Proposal], subject: Subject, is_last_resort: bool) -> Proposal | None:
    """Return the reading and value range whose boxes match most outlines, once its anchors are fitted to them."""
    if not likeliest:
        return None
    size_wh = subject.input_for({}).size_wh
    images = list(subject.images())
    views = _filling_views(images, size_wh, (0, 0))
    best = _best_on(views, likeliest, subject)
    examples = [image for image in images if not image.objects]
    # One object says little of others. But where the user gave few images, theirs are all the objects that matter.
    if best is None and is_last_resort and len(examples) < _FEWEST_OUTLINES:
        views += [view for shift in _SHIFTS for view in _filling_views(examples, size_wh, shift)]
        best = _best_on(views, likeliest, subject)
    return best


def _best_on(views: list[View], likeliest: list[Proposal], subject: Subject) -> Proposal | None:
    attempts = product(likeliest, subject.suitable_ranges())
    fits = (_fitted(proposal, values, views, subject) for proposal, values in attempts)
    return max(filter(None, fits), key=lambda proposal: proposal.trial.strength, default=None)


def _filling_views(images: list[ProbeImage], size_wh: tuple[int, int], shift: tuple[int, int]) -> list[View]:
    """Return each image and its mirror image at the scale that the model was trained on: filling the input."""
    return [View(image, kind, size_wh, (*shift, *size_wh)) for image in images for kind in ("base", "mirrored")]


def _fitted(proposal: Proposal, values: Table, views: list[View], subject: Subject) -> Proposal | None:
    """Fit the anchors to the outlines under the boxes' centres. Returns None unless the boxes then match them."""
    table = proposal.input | values
    output = proposal.reading.output
    spec = subject.input_for(table)
    numbers = anchor_numbers(output, spec.size_wh)
    matched = []  # for each row that lies on an outline: the view and outline, its anchor, its score, and both boxes
    strays = 0
    for view in views:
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
    if len(best) < max(_FEWEST_OUTLINES, 2 * len(set(anchors[best]))):
        return None
    # An object and its mirror image have the same outline's size, and are held out together.
    objects = [(view.image, view.window, *(box[2:] - box[:2])) for (view, _), box in zip(places, targets, strict=True)]
    held_out = [_held_out_iou(row, objects, found, targets) for row in best]
    if np.average(held_out, weights=scores[best]) < BAD_IOU:
        return None
    reason = f"{len(best)} boxes match the outlines of their objects by an overlap of {fit:.2f}"
    trial = Trial("passed", reason, confirmed=True, fit=fit, strength=float(ious @ scores[best]))
    fitted = with_fitted_anchors(proposal, SizeFit(ratios, weights, 0), "to the outlines of objects")
    return replace(fitted, input=table, trials={places[0][0].image: trial})


def _held_out_iou(row: int, objects: Sequence[object], found: ScoredBoxes, targets: Floats) -> float:
    """Return how a box matches its outline if its anchor, which stands in for the class, is fitted to other objects."""
    others = (found.class_ids == found.class_ids[row]) & [other != objects[row] for other in objects]
    if not others.any():
        return 0.0
    errors = np.log((targets[:, 2:] - targets[:, :2]) / found.sides.clip(1e-3))
    half = found.sides[row] * np.exp(np.average(errors[others], axis=0, weights=found.scores[others])) / 2
    return float(box_iou(np.r_[found.centres[row] - half, found.centres[row] + half], targets[row]))


def _outlines(pixels: Pixels) -> ScoredBoxes:
    """Return a box around each patch that stands out from the background, or none if that is not plain."""
    grey = cv2.cvtColor(pixels, cv2.COLOR_BGR2GRAY)
    contrast = np.abs(grey - np.median(grey)).astype(np.uint8)
    _, foreground = cv2.threshold(contrast, 0, 1, cv2.THRESH_OTSU)
    # Growing the patches joins the bright parts of one object. The padding cancels the growth at the left and top.
    patches = cv2.dilate(np.pad(foreground, _WIDEST_GAP // 2), np.ones((_WIDEST_GAP + 1,) * 2, np.uint8))
    stats = cv2.connectedComponentsWithStats(patches)[2][1:]
    corners, sides = stats[:, :2], stats[:, 2:4] - _WIDEST_GAP
    is_object = (sides.max(axis=1) >= 12) & (patches.mean() < _MOST_FOREGROUND)
    boxes: Floats = np.hstack([corners, corners + sides])[is_object].astype(float)
    return ScoredBoxes(boxes, np.ones(len(boxes)), np.zeros(len(boxes), int))
