"""Choose among the tested readings of a model.

1. A reading that the experiment confirms beats one whose boxes only move with the image, and that one beats the rest.
2. Of those that are left, one that fits clearly worse than another drops out.
3. The highest `Standing` wins. If that reading has failed its test, none is chosen.
4. If two readings stand equally high and give different results, the model is refused.
"""

from dataclasses import replace

from detpost.model.identify import refusals
from detpost.model.identify.experiment import Trial, results_differ
from detpost.model.identify.proposals import Proposal, Subject

FIT_MARGIN = 0.035  # fits closer than this count as equal
CLEARLY_STRONGER = 1.25  # a preprocessing must be, to replace one that is listed earlier


def choose(proposals: list[Proposal], subject: Subject, forced: bool = False) -> Proposal | None:
    """Return the best proposal, if any is good enough. Raises ModelError if two equally good ones disagree.

    Each reading's ways of preprocessing come in their order of preference. A `forced` layout needs no evidence.
    """
    finalists = _confirmed(proposals, subject, forced) or _unconfirmed(proposals, forced)
    if not finalists:
        return None
    best_fit = max(proposal.trial.fit or 0 for proposal in finalists)
    finalists = [proposal for proposal in finalists if (proposal.trial.fit or best_fit) >= best_fit - FIT_MARGIN]

    best = max(finalists, key=precedence)
    if best.trial.status == "failed":
        return None
    for rival in finalists:
        if _is_rival(rival, best):
            raise refusals.ambiguous(subject, best, rival)
    return best


def precedence(proposal: Proposal) -> tuple[object, ...]:
    """After the standing, a family's rank settles the preprocessing, and the fit settles the anchors."""
    return proposal.verdict.standing, -proposal.reading.family.match.rank, proposal.trial.fit or 0


def _confirmed(proposals: list[Proposal], subject: Subject, forced: bool) -> list[Proposal]:
    """Return each confirmed reading with the first preprocessing under which it finds about as much as any."""
    confirmed = [proposal for proposal in proposals if proposal.is_confirmed or (forced and proposal.trial.confirmed)]
    finalists: dict[object, Proposal] = {}
    for witness in confirmed:
        image = witness.image
        assert image is not None
        rivals = (other for other in confirmed if other.image is image and other.decoding == witness.decoding)
        needed = max(other.trial.strength for other in rivals) / CLEARLY_STRONGER
        for proposal in proposals:
            trial = proposal.trials.get(image, Trial())
            is_preferred = proposal.is_first_choice and not subject.is_opposed(proposal.input)
            works_well = is_preferred and _works_well(trial, witness.trial)
            if proposal.reads_as(witness) and (works_well or trial.strength >= needed):
                lent = proposal if proposal in confirmed else replace(proposal, trials=witness.trials)
                finalists.setdefault((proposal.reading.family.name, proposal.reading.output), lent)
    return list(finalists.values())


def _works_well(trial: Trial, witness: Trial) -> bool:
    """Return whether a first choice stays. Another range may seem stronger through false or repeated boxes."""
    if trial.status != "passed" or trial.objects is None or witness.objects is None:
        return False
    return trial.confirmed or trial.objects.best_score > witness.objects.best_score


def _unconfirmed(proposals: list[Proposal], forced: bool) -> list[Proposal]:
    """Return the readings that show most, with those that failed: a likelier one's failure counts against the rest."""
    usable = [proposal for proposal in proposals if proposal.is_first_choice and (forced or _is_credible(proposal))]
    # A decoding that failed must not come back in a family under whose preprocessing the model finds nothing.
    failed = [proposal for proposal in usable if proposal.trial.status == "failed"]
    refuted = {proposal.decoding for proposal in failed}
    usable = [proposal for proposal in usable if proposal in failed or proposal.decoding not in refuted]
    # Strong boxes that move with the image show that the model finds objects. A reading that finds none is then wrong.
    if any(proposal.trial.high_scores and proposal.trial.moved for proposal in failed):
        return []
    return [proposal for proposal in usable if proposal.trial.moved] or usable


def _is_credible(proposal: Proposal) -> bool:
    """Return whether anything speaks for an unconfirmed reading, and nothing about it needs a confirmation."""
    verdict = proposal.verdict
    if verdict.findings.unproven:
        return False
    return bool(
        verdict.reasons.keys() - {"input", "operators", "spelling"} or verdict.findings.blind or proposal.trial.moved
    )


def _is_rival(rival: Proposal, best: Proposal) -> bool:
    """Return whether a reading is as well supported as the best one, and gives different results."""
    if rival.decoding == best.decoding or rival.trial.status == "failed":
        return False
    if best.trial.confirmed and best.reading.assumes_anchors and rival.reading.assumes_anchors:
        return False  # their sizes differ until the anchors are measured, which also tests the coding
    standing = rival.verdict.standing
    if not best.trial.confirmed:
        is_undecided = best.trial.status != "passed" or results_differ(rival.trial, best.trial)
        return standing == best.verdict.standing and is_undecided
    # A mere convention, such as the order of the outputs, must not decide between two confirmed readings.
    is_equal = standing._replace(conventions=0) == best.verdict.standing._replace(conventions=0)
    same_scene = rival.image is best.image and rival.input == best.input
    return is_equal and same_scene and results_differ(rival.trial, best.trial)
