"""Check the anchors of a reading, and replace those that it only assumes if they do not hold.

The model's own boxes at several scales are the first ruler (`prior_sizes`). A model that was trained at a single scale
gives no such ruler. Then the objects' `outlines` are one, if they stand out from a plain background.
Fitted anchors are used only if they hold on views or objects that they were not fitted to.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice

import numpy as np

from detpost.model.card import Table
from detpost.model.catalog import CUSTOM
from detpost.model.identify.anchor_fit import MOST_SCENES, best_codings, fitted, scenes_of
from detpost.model.identify.choose import CLEARLY_STRONGER, FIT_MARGIN, precedence
from detpost.model.identify.experiment import Trial
from detpost.model.identify.outlines import fitted_to_outlines
from detpost.model.identify.prior_sizes import SizeFit, ZoomScene, fit_sizes
from detpost.model.identify.proposals import Proposal, Subject
from detpost.model.identify.views import ProbeImage
from detpost.model.priors import anchors_of

_MOST_DECODINGS = 3
_SIZE_MARGIN = 0.03  # errors in log size that are closer than this count as equal


def with_measured_anchors(
    chosen: Proposal | None, proposals: list[Proposal], subject: Subject, given: Table
) -> Proposal | None:
    """Check the chosen reading's anchors. If they fail, try the readings whose boxes at least move with the image."""
    if chosen is not None and not _is_measurable(chosen):
        return None if _has_outsized_anchors(chosen, subject) else chosen
    likeliest = _best_of_each_decoding(proposals)
    if chosen is None:
        chosen = _fitted_by_scales(likeliest, subject, given)
    else:
        chosen = _checked(_with_best_usual_set(chosen, proposals, subject), likeliest, subject, given)
    if chosen is not None and chosen.trial.confirmed:
        return chosen
    outlined = fitted_to_outlines(likeliest, subject, is_last_resort=chosen is None)
    if outlined is None and chosen is not None and _has_outsized_anchors(chosen, subject):
        return None
    return outlined or chosen


def with_own_anchors(proposals: list[Proposal], subject: Subject, given: Table) -> Proposal | None:
    """Return a reading with fitted anchors, if its strong boxes move with the image and the usual ones do not hold."""
    likeliest = _best_of_each_decoding([proposal for proposal in proposals if proposal.trial.high_scores])
    fit = _measurement(likeliest[0], subject) if likeliest else None
    if fit is None or fit.holds:
        return None
    with_own = _fitted_by_scales(likeliest, subject, given)
    return with_own if with_own is not None and with_own.trial.confirmed else None


def with_given_anchors(
    chosen: Proposal | None, proposals: list[Proposal], subject: Subject, given: Table
) -> Proposal | None:
    """Check the user's anchors, which a repository's config often gives stale. They are never replaced."""
    if chosen is None:
        return _confirmed_by_measuring(proposals, subject, given)
    is_measurable = chosen.reading.output.anchors and chosen.trial.moved and chosen.trial.objects is not None
    fit = _measurement(chosen, subject) if is_measurable else None
    if fit is not None and fit.scale is None and not chosen.labels:  # boxes that are far too large hide the cuts
        scenes = list(islice(_clearest_scenes(chosen, subject), 1))
        spec = subject.input_for(chosen.input)
        thorough = fit_sizes(subject.experiment, scenes, chosen.reading.output, spec, thorough=True)
        fit = replace(fit, scale=thorough.scale if thorough else None)
    if fit is not None and fit.contradicts:
        _fail(chosen, "the given anchors give an object the wrong size as it is zoomed and cut off")
    return chosen


def _checked(chosen: Proposal, likeliest: list[Proposal], subject: Subject, given: Table) -> Proposal | None:
    """Return the proposal if its anchors hold, else one with fitted anchors. Returns None if neither can be used."""
    fit = _measurement(chosen, subject)
    if fit is None:
        return chosen if chosen.labels or not chosen.reading.assumes_anchors else _with_unmeasured_anchors(chosen)
    if fit.holds:
        return chosen
    _fail(chosen, "the anchors give one object different sizes at different scales")
    # A reading of no family may have passed only because its anchors were nearer. A family knows its preprocessing.
    alike = [chosen, *(other for other in likeliest if other.columns == chosen.columns)]
    return _fitted_by_scales(sorted(alike, key=lambda other: other.reading.family.name == CUSTOM.name), subject, given)


def _measurement(proposal: Proposal, subject: Subject) -> SizeFit | None:
    """Measure the anchors on the clearest object that shows their sizes. A vague one would inflate them."""
    spec = subject.input_for(proposal.input)
    for scene in islice(_clearest_scenes(proposal, subject), MOST_SCENES):
        fit = fit_sizes(subject.experiment, [scene], proposal.reading.output, spec)
        if fit is not None and fit.shows_sizes:
            return fit
        if proposal.labels and proposal.trial.confirmed:  # the known objects have shown the sizes
            break
    return None


def _clearest_scenes(proposal: Proposal, subject: Subject) -> Iterator[ZoomScene]:
    """A confirmation with high scores is clear enough, which mostly spares a look at the user's images."""
    first = [proposal.image] if proposal.image and proposal.trial.confirmed and proposal.trial.high_scores else []
    yield from scenes_of(proposal, subject, first)
    yield from (scene for scene in _scenes_by_clarity(proposal, subject) if scene.image not in first)


def _scenes_by_clarity(proposal: Proposal, subject: Subject) -> Iterator[ZoomScene]:
    images = subject.by_clarity(proposal, subject.images())
    if proposal.image is not None and proposal.image.is_variant:
        images.append(proposal.image)
    return scenes_of(proposal, subject, images)


def _fitted_by_scales(proposals: list[Proposal], subject: Subject, given: Table) -> Proposal | None:
    """Return the reading that explains the boxes best, with anchors that are fitted and tested."""
    if not proposals:
        return None
    scenes = list(_scenes_by_clarity(proposals[0], subject))
    if not scenes:
        return None
    for proposal in best_codings(proposals, scenes[0], subject, given):
        result = fitted(proposal, scenes, subject)
        passed = None if result is None else _if_it_passes(*result, scenes[0], subject)
        if passed is not None:
            return passed if _differ(passed, proposal) else _with_anchors_of(proposal, passed)
    return None


def _if_it_passes(proposal: Proposal, check: SizeFit, scene: ZoomScene, subject: Subject) -> Proposal | None:
    """Test fitted anchors in the views. A weak model's boxes are loose there, so most anchors must then have held."""
    trials: dict[ProbeImage, Trial] = {}
    for image in dict.fromkeys(chain([scene.image], subject.images_and_variants())):
        tested = subject.tested(proposal.verdict, proposal.input, image)
        if tested.fits_well:
            return replace(proposal, trials=tested.trials)
        trials |= tested.trials
    loose = replace(proposal, trials=trials)
    is_vouched_for = loose.trial.confirmed or proposal.reading.family.name != CUSTOM.name
    return loose if check.confirms_most and is_vouched_for and loose.trial.status != "failed" else None


def _differ(ours: Proposal, theirs: Proposal) -> bool:
    """Return whether the anchors that were fitted differ from the others by more than a fit can tell."""
    fitted_sizes, other_sizes = (np.concatenate(anchors_of(proposal.reading.output)) for proposal in (ours, theirs))
    weights = np.array([float(tuple(size) not in ours.unfitted) for size in fitted_sizes.tolist()])
    ratios = np.log(fitted_sizes / other_sizes)
    scale = float(np.average(ratios.mean(axis=1), weights=weights))
    return not SizeFit(ratios - scale, weights, scale).holds


def _with_anchors_of(original: Proposal, confirmed: Proposal) -> Proposal:
    return replace(confirmed, verdict=original.verdict, priors="", unfitted=())


def _confirmed_by_measuring(proposals: list[Proposal], subject: Subject, given: Table) -> Proposal | None:
    """Accept given anchors that measuring arrives at too. A weak model fails the views even with its own."""
    moving = [each for each in proposals if each.reading.output.anchors and each.trial.moved and each.trial.fit]
    likeliest = _best_of_each_decoding(moving, with_given=True)
    if not likeliest:
        return None
    scene = next(_clearest_scenes(likeliest[0], subject), None)
    for proposal in best_codings(likeliest, scene, subject, given)[:1] if scene else ():
        fit = _measurement(proposal, subject)
        if fit is not None and fit.confirms_most:
            assert proposal.image is not None
            reason = "the given anchors give one object the same size at all scales"
            return replace(proposal, trials={proposal.image: replace(proposal.trial, status="passed", reason=reason)})
    outlined = fitted_to_outlines(likeliest, subject, is_last_resort=True)
    if outlined is None:
        return None
    original = next(proposal for proposal in likeliest if proposal.decoding == outlined.decoding)
    return None if _differ(outlined, original) else _with_anchors_of(original, outlined)


def _has_outsized_anchors(proposal: Proposal, subject: Subject) -> bool:
    """Return whether unconfirmed anchors are for a much larger input, so that the model hardly has them."""
    output = proposal.reading.output
    if not proposal.reading.assumes_anchors or output.anchor_side or proposal.trial.confirmed:
        return False
    is_seen = subject.experiment.live and proposal.trial.responds
    return is_seen and bool(np.concatenate(output.anchors).max() > 2 * max(subject.input_for({}).size_wh))


def _with_unmeasured_anchors(proposal: Proposal) -> Proposal | None:
    """A family's usual anchors may be assumed. For a reading of no family, they would be a guess."""
    if proposal.reading.family.name == CUSTOM.name:
        _fail(proposal, "no object was found by more than one anchor")
        return None
    assert proposal.image is not None
    proposal.trials = {proposal.image: replace(proposal.trial, confirmed=False)}
    return proposal


def _fail(proposal: Proposal, reason: str) -> None:
    assert proposal.image is not None
    proposal.trials = {proposal.image: replace(proposal.trial, status="failed", reason=reason, confirmed=False)}


def _with_best_usual_set(chosen: Proposal, proposals: list[Proposal], subject: Subject) -> Proposal:
    """Choose among a family's sets of anchors that fit equally well: the first, unless another measures clearly better.

    Sets that differ by a common factor fit all views alike.
    """
    tied = [
        other
        for other in proposals
        if (other.reading.family, other.decoding, other.input) == (chosen.reading.family, chosen.decoding, chosen.input)
        and other.verdict.standing == chosen.verdict.standing
        and (other.image, other.trial.status, other.trial.confirmed)
        == (chosen.image, chosen.trial.status, chosen.trial.confirmed)
        and abs((other.trial.fit or 0) - (chosen.trial.fit or 0)) < FIT_MARGIN
    ]
    if len(tied) < 2:
        return chosen
    scenes = list(islice(_clearest_scenes(chosen, subject), 1))
    spec = subject.input_for(chosen.input)
    fits = list(filter(None, (fit_sizes(subject.experiment, scenes, other.reading.output, spec) for other in tied)))
    if len(fits) < len(tied):
        return tied[0]
    errors = np.array([fit.mismatch for fit in fits])
    if all(fit.scale is not None for fit in fits):
        errors = np.hypot(errors, [fit.scale or 0 for fit in fits])
    return tied[int(np.argmax(errors < errors.min() + _SIZE_MARGIN))]


def _best_of_each_decoding(proposals: list[Proposal], with_given: bool = False) -> list[Proposal]:
    """Return a proposal for each of the likeliest decodings."""
    by_decoding: dict[object, list[Proposal]] = {}
    for proposal in proposals:
        if with_given or _is_measurable(proposal):
            by_decoding.setdefault(proposal.decoding, []).append(proposal)
    return sorted(map(_best_fed, by_decoding.values()), key=precedence, reverse=True)[:_MOST_DECODINGS]


def _best_fed(alike: list[Proposal]) -> Proposal:
    """Choose a family's own preprocessing, unless another finds clearly more. Wrong anchors spoil the fit in any."""

    def strength(proposal: Proposal) -> float:
        by_image: dict[ProbeImage, float] = {}
        for other in (other for other in alike if other.input == proposal.input):
            for image, trial in other.trials.items():
                by_image[image] = max(by_image.get(image, 0), trial.strength)
        return sum(by_image.values())

    strongest = max(alike, key=lambda proposal: (strength(proposal), precedence(proposal)))
    needed = strength(strongest) / CLEARLY_STRONGER
    usual = (proposal for proposal in alike if proposal.is_first_choice and strength(proposal) >= needed)
    return max(usual, key=precedence, default=strongest)


def _is_measurable(proposal: Proposal) -> bool:
    return proposal.has_priors and proposal.trial.moved and proposal.trial.fit is not None
