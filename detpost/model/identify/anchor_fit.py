"""Fit anchors for a head that has none of the usual sets, and test them on a view that they were not fitted to."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
from msgspec import structs

from detpost.core.boxes import centres_of
from detpost.model.card import Table
from detpost.model.identify.evidence import judge
from detpost.model.identify.prior_sizes import (
    SizeFit,
    ZoomScene,
    anchor_numbers,
    confident_rows,
    fit_sizes,
    rough_fit,
    with_fitted_anchors,
)
from detpost.model.identify.proposals import Proposal, Subject
from detpost.model.identify.scored_boxes import CONFIDENT, ENOUGH_BOXES, one_per_object
from detpost.model.identify.views import ProbeImage, View
from detpost.ops.cpu_nms import suppress

MOST_SCENES = 4
_MOST_GUESSED = 0.1  # the share of the boxes that may come from anchors which could not be measured
_LESS_SCATTER = 0.92  # with the right coding, real heads leave at most this share of a wrong one's scatter


def scenes_of(proposal: Proposal, subject: Subject, images: Sequence[ProbeImage]) -> Iterator[ZoomScene]:
    """Yield a scene around the strongest object of each image that has one."""
    spec = subject.input_for(proposal.input)
    for image in images:
        objects = one_per_object(subject.experiment.boxes(image, proposal.reading.output, spec, "base"))
        if objects.best_score >= CONFIDENT:
            yield ZoomScene(image, objects.centres[0])


def best_codings(proposals: Sequence[Proposal], scene: ZoomScene, subject: Subject, given: Table) -> list[Proposal]:
    """Return the codings of the first proposal's columns under which an object's size follows a zoom best.

    Fitted anchors hide a wrong coding from every test at a single scale.
    """
    alike = [proposal for proposal in proposals if proposal.columns == proposals[0].columns]
    options: dict[object, Proposal] = {}
    for proposal in chain(alike, *(_in_other_codings(each, subject, given) for each in alike)):
        options.setdefault((proposal.decoding, proposal.reading.output.variances), proposal)
    fits = {}
    for proposal in options.values():
        fit = rough_fit(subject.experiment, scene, proposal.reading.output, subject.input_for(proposal.input))
        if fit is not None:
            fits[proposal] = fit
    # A coding that puts most rows off their objects leaves few, which may scatter little.
    most = max((fit.weights.sum() for fit in fits.values()), default=0)
    scatters = {proposal: fit.scatter for proposal, fit in fits.items() if fit.weights.sum() > most / 2}

    def is_near_best(proposal: Proposal) -> bool:
        # Swapped axes follow a zoom just as well, so only the views can tell those apart.
        y_first = proposal.reading.output.y_first
        least = min(scatter for other, scatter in scatters.items() if other.reading.output.y_first == y_first)
        return scatters[proposal] <= least / _LESS_SCATTER + 0.001  # exact heads differ by rounding alone

    return list(filter(is_near_best, scatters)) or alike[:1]


def _in_other_codings(proposal: Proposal, subject: Subject, given: Table) -> Iterator[Proposal]:
    """Yield YOLO's other coding of sizes, or SSD's without its variances, as MXNet's RetinaFace was trained."""
    output = proposal.reading.output
    others: dict[str, Table] = {
        "anchor": {"coding": "anchor-exp"},
        "anchor-exp": {"coding": "anchor"},
        "prior": {"variances": (1.0, 1.0)},
    }
    keys = others.get(output.coding)
    if keys and not keys.keys() & given.keys():
        reading = replace(proposal.reading, output=structs.replace(output, **keys))
        if judge(reading, subject.sample, subject.clues).is_allowed:
            yield replace(proposal, verdict=replace(proposal.verdict, reading=reading))


def fitted(proposal: Proposal, scenes: Sequence[ZoomScene], subject: Subject) -> tuple[Proposal, SizeFit] | None:
    """Return the proposal with fitted anchors, and their check on a held-out view. Returns None if none pass it.

    It starts with the first scene, and whatever stands in the way brings one more: an unmeasured scale the next of
    `scenes`, boxes from guessed anchors their image, and a failed check its view.
    """
    experiment = subject.experiment
    spec = subject.input_for(proposal.input)
    first, *unused = scenes
    # Which rows belong to an object depends on the anchors, so a rough fit comes before the exact one.
    rough = rough_fit(experiment, first, proposal.reading.output, spec)
    if rough is not None:
        proposal = with_fitted_anchors(proposal, rough, "")
    used = [first]
    # The probe's objects may be false ones to this model, so anchors from there must hold on one of the user's too.
    of_user = [scene.image for scene in unused if not scene.image.objects][:1] if first.image.objects else []
    held_out = iter((*of_user, first.image.reframed, *first.image.variants))
    while len(used) <= MOST_SCENES:
        fit = fit_sizes(experiment, used, proposal.reading.output, spec, thorough=True)
        if fit is None or fit.scale is None:
            if not unused:
                break
            used.insert(0, unused.pop(0))  # the scale is measured on the first
            continue
        proposal = with_fitted_anchors(proposal, fit, f"on {used[0].image.name}")
        further = _scene_of_guessed_anchors(proposal, fit, used, subject)
        if further is None:
            further, check = _check(proposal, held_out, subject)
            if check is not None and check.holds:
                return proposal, check
        if further is None:
            break
        used.append(further)
    return None


def _check(
    proposal: Proposal, held_out: Iterator[ProbeImage], subject: Subject
) -> tuple[ZoomScene | None, SizeFit | None]:
    """Measure the anchors on the next of the images that says anything of them."""
    spec = subject.input_for(proposal.input)
    for image in held_out:
        for scene in scenes_of(proposal, subject, [image]):
            check = fit_sizes(subject.experiment, [scene], proposal.reading.output, spec)
            if check is not None and (check.scale is not None or not check.holds):
                return scene, check
    return None, None


def _scene_of_guessed_anchors(
    proposal: Proposal, fit: SizeFit, used: list[ZoomScene], subject: Subject
) -> ZoomScene | None:
    """Return a scene around a box whose anchor was not measured, if too many of the images' boxes are such."""
    output = proposal.reading.output
    spec = subject.input_for(proposal.input)
    numbers = anchor_numbers(output, spec.size_wh)
    guessed = []
    total = 0
    for image in subject.images():
        rows, boxes, scores, _ = confident_rows(subject.experiment, View(image, "base", spec.size_wh), output, spec)
        best = suppress(boxes[scores >= CONFIDENT].astype(np.float32), 0.5)
        total += len(best)
        for row in best:
            if not fit.weights[numbers[rows[row]]]:
                guessed.append((scores[row], ZoomScene(image, centres_of(boxes[row]))))
    if len(guessed) <= _MOST_GUESSED * total:
        return None
    # A box or two that no other scale of their image shows again are false ones.
    if len(guessed) < ENOUGH_BOXES:
        guessed = [(score, scene) for score, scene in guessed if all(scene.image is not each.image for each in used)]
    return max(guessed, key=lambda pair: pair[0])[1] if guessed else None
