"""Explain B as a port of A: search on some images, and confirm on held-out ones."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from detpost.arrays import Ints, Pixels
from detpost.causes.replay.evidence import Evidence
from detpost.causes.replay.finding import CLOSE, Finding, describe_way
from detpost.causes.replay.hypothesis import Hypothesis
from detpost.causes.replay.options import flags_of
from detpost.causes.replay.replayer import Replayer
from detpost.causes.replay.search import ReplaySearch
from detpost.causes.replay.start import LOWEST_THRESHOLD, MAX_INFERENCES, Start, start_of
from detpost.causes.replay.threshold import dropped_boxes, replay_thresholds
from detpost.core.text import counted
from detpost.detector.api import Detector
from detpost.detector.runner import BudgetExhausted, InferenceBudget
from detpost.diff.cause import Cause, Replay
from detpost.diff.classify import SERIOUS, classify
from detpost.diff.compare import Comparison
from detpost.errors import log

_SEARCH_IMAGES = 14
_HELD_OUT_IMAGES = 30
_IMAGES_FOR_A = 6
_INFERENCES_FOR_A = 100
_INFERENCES_FOR_PRUNING = 12
_FEWEST_HELD_OUT_TO_SPARE = 4


def explain_port(
    comparison: Comparison, detector: Detector, read: Callable[[int], Pixels], budget: InferenceBudget
) -> tuple[list[Cause], Replay]:
    """Return the causes, which replace the comparison's own. `read` gives the image of a pair."""
    aligned = comparison.aligned
    thresholds = replay_thresholds(comparison)
    threshold = thresholds.searched
    rules = replace(comparison.rules, threshold=threshold, by_class={})
    outcome = classify(*aligned.tables, rules)
    changes = np.bincount(outcome.column("image", *aligned.tables)[outcome.is_serious], minlength=len(aligned.pairs))
    if not changes.any() and threshold <= thresholds.lowest:
        return comparison.causes, Replay([f"above a score of {threshold:.3g} nothing differs"])
    notes = []
    if threshold == thresholds.lowest and threshold > (comparison.rules.threshold or 1):
        notes.append(f"replayed above a score of {threshold:.3g}")

    start = start_of(comparison.a, detector, threshold, min(thresholds.lowest, comparison.rules.threshold or 1))
    is_scoreless = not comparison.b.coverage.has_scores
    if is_scoreless:  # its threshold is unknown, and may be lower than A's
        floor = min(start.stated.selection.floor, LOWEST_THRESHOLD)
        start = start._replace(stated=start.stated.changed(floor=floor))
    widest = replace(start.stated.selection, floor=min(start.stated.selection.floor, thresholds.lowest))
    replayer = Replayer(detector, start.card, widest, read, budget)
    names = start.card.names
    if not isinstance(names, tuple):
        names = tuple(detector.names.values())
    for_a, for_b = (
        Evidence(replayer, aligned, table, replace(rules, score_steps=(0, step)), names)
        for table, step in zip(aligned.tables, rules.score_steps, strict=True)
    )
    if is_scoreless:
        for_b = replace(for_b, rules=replace(for_b.rules, threshold=widest.floor))
    searched, held_out = _split_images(changes, for_b)
    reference = _reproduce_a(for_a, start, searched[:_IMAGES_FOR_A], notes)

    search = ReplaySearch(for_b, reference)
    images = [*searched, *held_out]
    held_out = _search_and_confirm(search, for_b, searched, held_out)
    dropped = dropped_boxes(for_b, search, images, thresholds, comparison.b.conf)
    finding = Finding(for_b, search, reference, start.default, changes, images, held_out, dropped)
    causes, replay = finding.conclude(notes, comparison.causes)
    return causes, replace(replay, inferences=budget.spent)


def _search_and_confirm(
    search: ReplaySearch, evidence: Evidence, searched: list[int], held_out: list[int]
) -> list[int]:
    """Run the search, and return the images that it has still not used to choose the input."""
    images = [*searched, *held_out]
    budget = evidence.replayer.budget
    search_limit = MAX_INFERENCES - len(images)  # the final hypothesis needs one inference for each image

    log.info("replaying the model on %s", counted(len(searched), "image"))
    budget.limit = search_limit - _INFERENCES_FOR_PRUNING
    search.run(searched)
    budget.limit = search_limit
    search.drop_idle(images)
    with suppress(BudgetExhausted):
        search.prune(held_out or searched)

    log.info(
        "checking the best replay on %s, after %s", counted(len(images), "image"), counted(budget.spent, "inference")
    )
    budget.limit = math.inf
    search.fit_post_processing(images, is_final=True)  # a mistake in NMS shows in few images, so it is sought in all
    if len(held_out) < _FEWEST_HELD_OUT_TO_SPARE:
        return held_out
    if not evidence.outcome(search.best, held_out, search.faults).count(*SERIOUS):
        return held_out
    if evidence.exactness(search.best, held_out, search.faults) > evidence.exactness(
        search.best, searched, search.faults
    ):
        return held_out
    # A mistake of the input, such as the interpolation, may reach none of the images that were searched.
    log.info("varying the input on the images that still differ")
    before = search.best
    budget.limit = search_limit
    used = search.refine_on_worst(held_out)
    budget.limit = math.inf
    if search.best == before:
        return held_out
    search.drop_idle(images)
    search.fit_post_processing(images, is_final=True)
    return [image for image in held_out if image not in used]


def _split_images(changes: Ints, evidence: Evidence) -> tuple[list[int], list[int]]:
    """Split the most changed images into a search set and a held-out set."""
    table = evidence.table
    boxes = np.bincount(table.image[table.above(evidence.rules.threshold, 0)], minlength=len(changes))
    order: list[int] = np.lexsort((-boxes, -changes.clip(max=30), boxes == 0, changes == 0)).tolist()
    searched = order[: 2 * _SEARCH_IMAGES : 2]
    return searched, [image for image in order[: _SEARCH_IMAGES + _HELD_OUT_IMAGES] if image not in searched]


def _reproduce_a(evidence: Evidence, start: Start, images: list[int], notes: list[str]) -> Hypothesis:
    """Check that the replay gives A. If A was made otherwise, as by another program, find out how."""

    def gives_a(hypothesis: Hypothesis) -> bool:
        misses = evidence.outcome(hypothesis, images).count(*SERIOUS)
        return misses <= evidence.box_count(images) / 50 and evidence.exactness(hypothesis, images) >= CLOSE

    if gives_a(start.stated):
        return start.stated
    log.info("finding out how A was made")
    evidence.replayer.budget.limit = _INFERENCES_FOR_A
    search = ReplaySearch(evidence, start.stated)
    search.run(images)
    search.drop_idle(images)
    with suppress(BudgetExhausted):
        if gives_a(search.best):
            way = describe_way(search, start.default, flags_of(search.best, start.default))
            notes.append(f"A is reproduced by {way}")
            return search.best
    notes.append("this model does not reproduce A, so B is compared with how detpost runs it")
    return start.stated
