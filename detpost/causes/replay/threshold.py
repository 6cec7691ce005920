"""A script seldom states its score threshold. The replay searches above its lowest score, and then looks below."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from detpost.causes.replay.evidence import Evidence
from detpost.causes.replay.search import ReplaySearch
from detpost.causes.replay.start import LOWEST_THRESHOLD
from detpost.data.box_table import BoxTable
from detpost.data.dataset import Dataset
from detpost.diff.classify import SERIOUS, Rules, classify
from detpost.diff.compare import Comparison
from detpost.diff.thresholds import roundest
from detpost.settings import DEFAULT_CONF

_FEWEST_SCORES = 5  # for their end to mean something
_FEWEST_WEAK_BOXES = 4
_FEWEST_DROPPED = 3
_LEAST_RISE = 0.03  # of a threshold that only a few boxes show
_NOISE_MARGIN = 3  # times the median gap between matched scores


class ReplayThresholds(NamedTuple):
    searched: float  # both sides are complete above it
    lowest: float  # A is complete above it


class DroppedBoxes(NamedTuple):
    """What B's higher threshold takes from a replay."""

    threshold: float
    boxes: int


def replay_thresholds(comparison: Comparison) -> ReplayThresholds:
    rules, (a, b) = comparison.rules, comparison.aligned.tables
    a_scores, b_scores = (table.scores[table.above(None, 0)] for table in (a, b))
    if rules.by_class:
        complete_above = max(_complete_above(comparison.a, a, rules), _complete_above(comparison.b, b, rules))
        threshold = max(rules.lowest_threshold or 0, complete_above)
    elif rules.threshold is not None:
        threshold = rules.threshold
    else:
        threshold = float(min(a_scores.min(initial=1), b_scores.min(initial=1))) - max(rules.score_steps)
    if not rules.compares_scores:
        stated = comparison.a.conf
        threshold = stated if stated and rules.lowest_threshold is None else min(threshold, stated or DEFAULT_CONF)
        return ReplayThresholds(threshold, threshold)

    lowest = threshold
    higher = comparison.higher_threshold
    if higher is not None and higher.side == "B" and not rules.by_class:
        lowest = higher.other_threshold
    if comparison.b.conf is None and len(b_scores) >= _FEWEST_SCORES:
        b_end = float(b_scores.min()) - rules.score_steps[1] / 2 - 1e-6
        if lowest < threshold or (b_end > threshold and _may_start_at(b_end, threshold, comparison)):
            # Where scores are rounded, the lowest value may stand for scores on both sides of the threshold.
            above_lowest = b_end + rules.score_steps[1]
            threshold = max(threshold, above_lowest if np.median(b_scores) > above_lowest else b_end)
    least = min(LOWEST_THRESHOLD, float(a_scores.max(initial=0)) / 4)
    return ReplayThresholds(max(threshold, least), max(lowest, least))


def _may_start_at(b_end: float, threshold: float, comparison: Comparison) -> bool:
    """A few weak boxes are no sign of a threshold. If they are all that differs, the search must look at them."""
    a, b = comparison.aligned.tables
    weak_boxes = (a.above(threshold, 0) & (a.scores < b_end - 0.01)).sum()
    rules = replace(comparison.rules, threshold=b_end, by_class={})
    return bool(weak_boxes >= _FEWEST_WEAK_BOXES or classify(a, b, rules).count(*SERIOUS) > weak_boxes)


def _complete_above(side: Dataset, table: BoxTable, rules: Rules) -> float:
    """Return the score above which a side has the boxes of every class.

    A side that states no floor may share A's threshold for a class, unless it has weaker boxes of that class.
    """
    if side.coverage.floor is not None:
        return side.coverage.floor
    ends = [table.scores[table.classes == index].min(initial=conf) for index, conf in rules.by_class.items()]
    if rules.threshold is not None:
        ends.append(table.scores[~np.isin(table.classes, list(rules.by_class))].min(initial=rules.threshold))
    return float(max(ends))


def dropped_boxes(
    evidence: Evidence, search: ReplaySearch, images: Sequence[int], thresholds: ReplayThresholds, stated: float | None
) -> DroppedBoxes | None:
    """Return the boxes that the replay has under B's lowest score, if any. `stated` is B's threshold, if known."""
    if thresholds.searched <= thresholds.lowest:
        return None
    table = evidence.table[evidence.table.above(None, 0)]
    b_end, half_step = float(table.scores.min(initial=1)), evidence.rules.score_steps[1] / 2
    noise = evidence.noise(search.best, images, search.faults)
    limit = stated or min(b_end - half_step, thresholds.searched) - _NOISE_MARGIN * noise
    lowered = search.best.changed(conf=thresholds.lowest, floor=thresholds.lowest)
    counts = np.bincount(table.image, minlength=len(evidence.aligned.pairs))
    weak: list[float] = []
    for image in images:
        if stated is not None or counts[image] < counts.max():  # in the fullest images, a cap may have dropped them
            scores = evidence.replayer.detections(image, lowered).scores
            weak += scores[scores < limit].tolist()
    if len(weak) < (1 if stated else _FEWEST_DROPPED):
        return None
    threshold = stated or roundest(max(weak), b_end + half_step)
    if stated is None and threshold < thresholds.lowest + _LEAST_RISE and len(weak) < _FEWEST_SCORES:
        return None
    return DroppedBoxes(threshold, len(weak))
