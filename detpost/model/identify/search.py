"""Test a model's possible readings, the likeliest kinds first, until the experiment confirms one.

The family that the metadata names comes first, then all families, then those in other value ranges, and then readings
that are put together from parts. If the model finds no object at all, its weak rows are tested.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product

from msgspec import structs

from detpost.errors import ModelError
from detpost.model import catalog
from detpost.model.card import Table
from detpost.model.identify import refusals
from detpost.model.identify.anchors import with_given_anchors, with_measured_anchors, with_own_anchors
from detpost.model.identify.choose import choose
from detpost.model.identify.evidence import Verdict, has_required_evidence, judge, verdicts_on
from detpost.model.identify.experiment import OutOfInferences, Trial
from detpost.model.identify.padding import refuse_boxes_in_padding
from detpost.model.identify.parts import search_parts, try_codings, usual_resizing
from detpost.model.identify.proposals import Proposal, Subject
from detpost.model.identify.readings import DENSE_ROWS
from detpost.model.identify.views import ProbeImage
from detpost.model.layouts import named_columns
from detpost.model.priors import strides_giving

_MOST_IN_OTHER_RANGES = 6  # readings
_CLEARLY_BETTER = 0.06  # in fit, to replace a family's box coding
_BEST_FIT = 0.93  # that real detectors reach


def find_reading(subject: Subject, layout: str | None, given: Table) -> Proposal:
    """Return the reading to use, or raise ModelError. `given` holds the keys of [output] that a card or flag states."""
    forced = layout is not None or "tensors" in given
    refusals.check_outputs(subject.sample, given, forced, subject.clues.origins)
    family = catalog.family(layout or catalog.CUSTOM.name) if forced else None
    verdicts = _ranked_verdicts(family, given, subject)
    proposals = [proposal for verdict in _allowed(verdicts, forced) for proposal in _ways_to_feed(verdict, subject)]
    try:
        chosen = _search(proposals, subject, given, forced)
    except OutOfInferences as error:
        raise refusals.unfinished(subject, verdicts, proposals, str(error)) from error
    if forced and chosen is None and proposals:  # a given layout is used even though it failed
        chosen = proposals[0]
    if chosen is None:
        refusals.check_anchor_levels(subject, given)
        raise refusals.no_reading(subject, verdicts, proposals, family.name if family else None)
    if not forced:
        refuse_boxes_in_padding(chosen, subject)

    if "input" not in chosen.reading.family.table and not chosen.verdict.from_metadata:
        chosen.input = usual_resizing(chosen.reading, subject.clues.operators) | chosen.input
    if "nms" not in given and _is_unsuppressed_list(chosen, subject):
        reading = replace(chosen.reading, output=structs.replace(chosen.reading.output, nms=True))
        chosen.verdict = replace(chosen.verdict, reading=reading)
    return chosen


def _search(proposals: list[Proposal], subject: Subject, given: Table, forced: bool) -> Proposal | None:
    """Return the best proposal, if any is good enough. Those that the search comes up with are added to the list."""
    named = [proposal for proposal in proposals if proposal.verdict.from_metadata]
    _test_on_images(named, subject, weak_too=True)
    chosen = choose(named, subject, forced)
    has_anchors = bool(given.keys() & {"anchors", "prior_sizes"})
    if chosen is None:
        _test_families(proposals, subject)
        # Training mostly gives a model anchors of its own. No other range or reading makes up for those.
        fitted = None if has_anchors or _any_confirmed(proposals) else with_own_anchors(proposals, subject, given)
        if fitted is not None:
            return fitted
        _test_the_rest(proposals, subject, given, forced)
        chosen = choose(proposals, subject, forced)
    if chosen is not None and not forced:
        chosen = _with_best_coding(chosen, subject, given)
    if has_anchors:
        # A whole card, as a run stores it, is not measured again.
        return chosen if "tensors" in given else with_given_anchors(chosen, proposals, subject, given)
    return with_measured_anchors(chosen, proposals, subject, given)


def _ranked_verdicts(family: catalog.Family | None, given: Table, subject: Subject) -> list[Verdict]:
    """Judge the readings of the given family, or else of all that have the evidence they need. The likeliest lead."""
    verdicts = verdicts_on([family] if family else catalog.families(), given, subject.sample, subject.clues)
    if family is None:
        verdicts = filter(has_required_evidence, verdicts)
    return sorted(verdicts, key=lambda verdict: (verdict.standing, -verdict.reading.family.match.rank), reverse=True)


def _allowed(verdicts: list[Verdict], forced: bool) -> list[Verdict]:
    """Drop the readings that the graph or the values rule out. A given layout keeps those that are possible at all."""
    allowed = [verdict for verdict in verdicts if verdict.is_allowed]
    if forced and not allowed:
        return [verdict for verdict in verdicts if not verdict.findings.impossible]
    # Read as class logits, the offsets of keypoints give boxes that pass every test, even where the model sees nothing.
    with_points = [
        verdict.reading for verdict in allowed if "points" in verdict.reasons and verdict.reading.output.strides
    ]
    taken = {name for reading in with_points for name in reading.claimed}
    return [verdict for verdict in allowed if verdict.reading.output.skip or taken.isdisjoint(verdict.reading.claimed)]


def _ways_to_feed(verdict: Verdict, subject: Subject) -> list[Proposal]:
    """Pair a reading with each preprocessing that its family lists, and with one that suits the model if none does."""
    family = verdict.reading.family
    usual = family.table.get("input", {})
    if verdict.from_metadata:
        return [Proposal(verdict, usual)]
    alternatives = (usual | alternative for alternative in family.alternatives.get("input", ()))
    listed = [usual, *filter(subject.suits, alternatives)]
    if subject.clues.origins.expects_negatives:
        listed.sort(key=subject.is_opposed)
    else:
        listed[1:] = sorted(listed[1:], key=subject.is_opposed)
    listed.sort(key=lambda table: not subject.suits(table))  # a saturated model seems strong, so it must not lead
    first_choice = next(filter(subject.suits, listed), None)
    proposals = [Proposal(verdict, table, is_first_choice=table is first_choice) for table in listed]
    if first_choice is None:
        ranges = subject.suitable_ranges()
        if ranges:
            return [*proposals, Proposal(verdict, usual | ranges[0], is_listed=False)]
        proposals[0].is_first_choice = True
    return proposals


def _test_families(proposals: list[Proposal], subject: Subject) -> None:
    """Test on the first few images, and if those confirm nothing, on the clearest of the others."""
    _test_on_images(proposals, subject)
    undecided = _undecided(proposals)
    if not undecided or _any_confirmed(proposals):
        return
    with suppress(ModelError):  # the outputs do not fit the reading, as its trials already say
        if subject.pick_clearer_images(undecided[0]):
            _test_on_images(proposals, subject)


def _test_the_rest(proposals: list[Proposal], subject: Subject, given: Table, forced: bool) -> None:
    """Widen the search until a reading is confirmed, and add the further proposals to the list."""
    if any(_has_wrong_sizes(proposal, given) for proposal in proposals):
        return  # another reading would only pass on an image that shows less
    if not _any_confirmed(proposals):
        others = list(_in_other_ranges(proposals, subject))
        _test_on_images(others, subject)
        # Among so many ranges, a confirmation with low scores may be luck.
        confirmed = [other for other in others if other.trial.confirmed and other.trial.high_scores]
        _test_beside(proposals, confirmed, subject)
        proposals += confirmed
    if not _any_confirmed(proposals) and not forced and subject.responds():
        proposals += search_parts(subject, given)
    if not _any_confirmed(proposals):
        _test_on_images([proposal for proposal in proposals if proposal.is_first_choice], subject, weak_too=True)


def _has_wrong_sizes(proposal: Proposal, given: Table) -> bool:
    """Return whether the boxes follow the image, but in units of their own, or with given anchors that do not fit."""
    trial = proposal.trial
    output = proposal.reading.output
    if not output.strides:
        return trial.wrong_units
    return "anchors" in given and proposal.is_first_choice and trial.decisive and trial.moved


def _any_confirmed(proposals: list[Proposal]) -> bool:
    return any(proposal.is_confirmed for proposal in proposals)


def _in_other_ranges(tested: list[Proposal], subject: Subject) -> Iterator[Proposal]:
    likeliest = [proposal for proposal in _undecided(tested) if proposal.is_first_choice]
    for proposal in likeliest[:_MOST_IN_OTHER_RANGES]:
        # A first layer without a batch norm may seem saturated in the right range, so the family's own are tried too.
        ranges = [*subject.suitable_ranges(), *proposal.reading.family.alternatives.get("input", ())]
        tables = [proposal.input, *(proposal.input | values for values in ranges)]
        for table in subject.distinct(tables)[1:]:
            yield Proposal(proposal.verdict, table, is_listed=False, is_first_choice=False)


def _test_beside(proposals: list[Proposal], witnesses: list[Proposal], subject: Subject) -> None:
    """Test each first choice on the image that confirmed its reading in another range, to compare the two."""
    for proposal, witness in product(proposals, witnesses):
        image = witness.image
        assert image is not None
        if proposal.is_first_choice and proposal.reads_as(witness) and image not in proposal.trials:
            proposal.trials[image] = _test(proposal, image, subject, weak_too=False)


def _test_on_images(proposals: list[Proposal], subject: Subject, weak_too: bool = False) -> None:
    """Test on image after image, until a reading is confirmed. With `weak_too`, a pass of the likeliest will do."""
    images = subject.images_and_variants()
    while not _any_confirmed(proposals):
        undecided = _undecided(proposals)
        if not undecided or (weak_too and undecided[0].trial.status == "passed"):
            return
        image = next(images, None)
        if image is None:
            return
        for proposal in undecided:
            if image.is_variant and proposal.trial.high_scores and proposal.trial.status != "passed":
                continue  # a close-up could only hide what strong boxes have shown against the reading
            if image not in proposal.trials or (weak_too and proposal.trials[image].objects is None):
                proposal.trials[image] = _test(proposal, image, subject, weak_too)


def _undecided(proposals: list[Proposal]) -> list[Proposal]:
    """Leave out the families that failed on known objects: given enough images, a variant would pass by luck."""
    if proposals and not proposals[0].trial.responds:
        return []
    # A wrong range gives noise, so a failure in a family's second choice says nothing of its first.
    telling = (proposal for proposal in proposals if proposal.is_first_choice or not proposal.is_listed)
    decided = {proposal.reading.family.name for proposal in telling if proposal.trial.decisive}
    responding = (proposal for proposal in proposals if proposal.trial.responds and not proposal.trial.decisive)
    return [proposal for proposal in responding if proposal.reading.family.name not in decided]


def _test(proposal: Proposal, image: ProbeImage, subject: Subject, weak_too: bool) -> Trial:
    experiment = subject.experiment
    spec = subject.input_for(proposal.input)
    try:
        if proposal.verdict.findings.blind:  # this image may give the rows that the earlier ones did not
            verdict = judge(proposal.reading, experiment.sample(image, spec), subject.clues)
            if verdict.findings.impossible:
                return Trial("failed", verdict.findings.impossible[0].message)
            proposal.verdict = verdict
        return experiment.test(image, proposal.reading.output, spec, weak_too)
    except ModelError as error:
        return Trial(reason=str(error))


def _with_best_coding(chosen: Proposal, subject: Subject, given: Table) -> Proposal:
    """Keep a family's layout and preprocessing, but take another box coding if that fits clearly better."""
    needed = (chosen.trial.fit or 1) + _CLEARLY_BETTER
    is_open = chosen.reading.output.strides and chosen.reading.family.name != "custom" and chosen.trial.responds
    if chosen.image is None or chosen.verdict.from_metadata or not is_open or needed > _BEST_FIT:
        return chosen
    others = try_codings(subject, chosen.reading, chosen.input, chosen.image, given)
    better = [other for other in others if other.trial.confirmed and (other.trial.fit or 0) > needed]
    return replace(max(better, key=lambda other: other.trial.fit or 0, default=chosen), input=chosen.input)


def _is_unsuppressed_list(chosen: Proposal, subject: Subject) -> bool:
    """Return whether a list with class ids holds a head's candidates, or the best of them, and so still needs NMS."""
    reading = chosen.reading
    output = reading.output
    sample = subject.sample
    operators = subject.clues.operators
    if output.nms or reading.classes is not None or "NonMaxSuppression" in operators:
        return False
    if chosen.trial.repeats and not chosen.verdict.from_metadata and "GridSample" not in operators:
        return True
    if "counts" in output.roles or reading.rows <= DENSE_ROWS or sample.size_wh is None:
        return False
    grids = (strides_giving(reading.rows, sample.size_wh, structs.replace(output, per_cell=count)) for count in (1, 3))
    is_padded = named_columns(output, sample.arrays, "boxes").any(axis=2).mean() <= 0.5
    return not is_padded and (reading.rows > 2000 or any(map(any, grids)))
