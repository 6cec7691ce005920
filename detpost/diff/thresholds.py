"""Choose the scores above which two sides are compared, and say where that leaves boxes out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from detpost.core.labels import thresholds_for
from detpost.core.text import counted, first_few
from detpost.data.align import Alignment
from detpost.data.box_table import BoxTable
from detpost.data.coverage import Gap
from detpost.data.dataset import Dataset
from detpost.diff.classify import Rules, classify
from detpost.errors import Notice, UsageError
from detpost.settings import DEFAULT_CONF

ClassConfs: TypeAlias = Sequence[tuple[str | int, float]]  # --conf CLASS=X, as given

_FEWEST_WEAK_BOXES = 5
_CHANCE = 0.002  # that a side without a higher threshold has no weak box
_TOP_SCORE_DRIFT = 0.06  # a fault in the scores moves the images' best ones further than this, in the median
_FLOAT32_ERROR = 1e-6


class HigherThreshold(NamedTuple):
    """One side's threshold, stated or inferred, which keeps boxes of the other side out of the comparison."""

    side: str
    threshold: float
    other_threshold: float
    boxes: int

    @property
    def other_side(self) -> str:
        return "A" if self.side == "B" else "B"


@dataclass(frozen=True)
class ChosenThresholds:
    rules: Rules
    notes: list[str] = field(default_factory=list)
    gaps: list[Notice] = field(default_factory=list)
    higher: HigherThreshold | None = None


def choose_thresholds(aligned: Alignment, rules: Rules, class_confs: ClassConfs) -> ChosenThresholds:
    """`rules.threshold` and `class_confs` are what --conf asked for."""
    asked = replace(rules, by_class=_by_class_index(aligned, class_confs))
    if not all(side.coverage.has_scores for side in aligned.sides):
        return _without_scores(aligned, asked)
    notes: list[str] = []
    threshold = _common_threshold(aligned, rules, notes)
    chosen = replace(rules, threshold=threshold, by_class=_class_thresholds(aligned, asked, notes))
    higher = _higher_threshold(aligned, asked, chosen)
    gap = _unmet_request(aligned, asked, chosen)
    if gap is None and higher is not None:
        skipped = f"{counted(higher.boxes, 'box', 'boxes')} of {higher.other_side}"
        message = f"the higher threshold of {higher.side} leaves {skipped} uncompared; choose the threshold with --conf"
        gap = Notice(Gap.UNDER_FLOOR, message)
    return ChosenThresholds(chosen, notes, [] if gap is None else [gap], higher)


def roundest(low: float, high: float) -> float:
    """Return the threshold between two scores that a person would most likely type."""
    for steps in (10, 20, 100):
        threshold = math.floor(high * steps + 1e-4) / steps
        if threshold >= low:
            return threshold
    return round(high, 4)


def _by_class_index(aligned: Alignment, class_confs: ClassConfs) -> dict[int, float]:
    """Give the classes of --conf their common indices. An id is A's, and a name that of either side."""
    a, b = aligned.sides
    a_indices, b_indices = aligned.class_of_id
    # B's ids are made negative, so that they can be found only by name.
    indices = a_indices | {-1 - class_id: index for class_id, index in b_indices.items()}
    names = {**a.names, **{-1 - class_id: name for class_id, name in b.names.items()}}
    by_id = thresholds_for(class_confs, names, a.class_count)
    return {indices[class_id]: conf for class_id, conf in by_id.items() if class_id in indices}


def _without_scores(aligned: Alignment, asked: Rules) -> ChosenThresholds:
    """Every box of a side without scores counts, so --conf applies only to the other side."""
    scored = [side for side in aligned.sides if side.coverage.has_scores]
    if asked.lowest_threshold is not None and not scored:
        raise UsageError("--conf cannot be applied, since neither side has scores", code=Gap.NO_SCORES)
    name = "B" if aligned.sides[0].coverage.has_scores else "A"
    gaps = [side.coverage.threshold_gap(asked.lowest_threshold) for side in scored]
    return ChosenThresholds(
        replace(asked, score_tol=np.inf, may_swap=False),
        [f"{name} has no scores, so only boxes and classes are compared"],
        [gap for gap in gaps if gap is not None],
    )


def _own_threshold(side: Dataset, table: BoxTable) -> float | None:
    if side.conf is not None:
        return max(side.conf, side.coverage.model_floor or 0)
    if table.listed.all():
        return None
    # Records without a header tell it roughly: it lies between their `below` boxes and the others.
    return float(table.scores[~table.listed].max())


def _has_recorded_down_to(side: Dataset, conf: float | None) -> bool:
    return conf is not None and side.coverage.reaches(conf, side)


def _highest(*thresholds: float | None) -> float | None:
    return max((threshold for threshold in thresholds if threshold is not None), default=None)


def _common_threshold(aligned: Alignment, asked: Rules, notes: list[str]) -> float | None:
    a, b = aligned.sides
    stated = list(map(_own_threshold, aligned.sides, aligned.tables))
    threshold = asked.threshold
    for side, conf in zip(aligned.sides, stated, strict=True):
        if not _has_recorded_down_to(side, asked.threshold):
            threshold = _highest(threshold, conf)
    if a.conf is not None and b.conf is not None and stated[0] != stated[1]:
        notes.append(f"the thresholds differ (A {stated[0]:g}, B {stated[1]:g}); compared at {threshold:g}")
    for side_index, name in enumerate("AB"):
        if stated[side_index] is not None:
            continue
        end = _abrupt_end(aligned, side_index, replace(asked, threshold=threshold))
        if end is not None:
            threshold = _just_under(end, asked)
            notes.append(f"{name} states no threshold, but its scores end at {end:.3g}; compared from there")
        elif threshold is not None and asked.threshold is None:
            notes += _notes_on_weaker_boxes(name, aligned.tables[side_index], threshold - asked.score_tol)
    return threshold


def _notes_on_weaker_boxes(name: str, table: BoxTable, limit: float) -> list[str]:
    scores = table.scores[table.above(None, 0)]
    if (scores < limit).sum() < _FEWEST_WEAK_BOXES:
        return []
    return [f"{name} has a lower threshold, with scores down to {scores.min():.3g}; its weaker boxes are not compared"]


def _just_under(score: float, rules: Rules) -> float:
    return score - max(rules.score_steps) / 2 - 1e-9


def _abrupt_end(aligned: Alignment, side_index: int, rules: Rules) -> float | None:
    """Return a side's lowest score, if only a threshold explains why the other side's weaker boxes are missing.

    Places and classes may be wrong too, so this relies on numbers of boxes and on each image's best score.
    """
    table, other = aligned.tables[side_index], aligned.tables[1 - side_index]
    scores = table.scores[table.above(None, 0)]
    if not len(scores) or scores.min() == scores.max():  # a placeholder, which no threshold leaves behind
        return None
    end = float(scores.min())
    is_compared = other.above(rules.threshold, 0)
    is_weak = is_compared & (other.scores < _just_under(end, rules) - rules.score_tol / 4)
    weak, strong = int(is_weak.sum()), int((is_compared & ~is_weak).sum())
    if weak < _FEWEST_WEAK_BOXES or (strong / (weak + strong)) ** min(strong, len(scores)) > _CHANCE:
        return None
    if len(scores) < 0.6 * strong:  # strong boxes are missing too, as under a cap
        return None
    tops = np.zeros((2, len(aligned.pairs)))
    for top, side in zip(tops, (table, other), strict=True):
        np.maximum.at(top, side.image, side.scores)
    drifts = (tops[0] - tops[1])[tops.min(axis=0) > 0]
    if not len(drifts) or abs(np.median(drifts)) > _TOP_SCORE_DRIFT:
        return None
    outcome = classify(*aligned.tables, rules)
    matched_rows = (outcome.b, outcome.a)[side_index][outcome.matched]
    return end if is_weak[matched_rows].sum() < weak / 2 else None  # or else their scores have only risen


def _class_thresholds(aligned: Alignment, asked: Rules, notes: list[str]) -> dict[int, float]:
    """Return a threshold for each class that has its own, on a side or in --conf."""
    recorded = [
        {indices[class_id]: conf for class_id, conf in side.info.thresholds.by_class.items() if class_id in indices}
        for side, indices in zip(aligned.sides, aligned.class_of_id, strict=True)
    ]
    classes = sorted({*asked.by_class, *recorded[0], *recorded[1]})
    if not classes:
        return {}
    stated = list(map(_own_threshold, aligned.sides, aligned.tables))
    inferred = _common_threshold(aligned, replace(asked, threshold=None, by_class={}), [])
    by_class = {}
    for index in classes:
        wanted = asked.by_class.get(index, asked.threshold)
        threshold = wanted if inferred in stated else _highest(wanted, inferred)
        for side, class_confs, conf in zip(aligned.sides, recorded, stated, strict=True):
            if not _has_recorded_down_to(side, wanted):
                threshold = _highest(threshold, class_confs.get(index, conf), side.coverage.model_floor)
        assert threshold is not None
        by_class[index] = threshold
    listed = [f"{aligned.class_names[index]} {conf:g}" for index, conf in by_class.items()]
    notes.append(f"compared above a threshold of their own: {first_few(listed, 20)}")
    return by_class


def _unmet_request(aligned: Alignment, asked: Rules, chosen: Rules) -> Notice | None:
    """Return where --conf lies below what a side has recorded."""
    requests = [("", asked.threshold, chosen.threshold)]
    for index, conf in chosen.by_class.items():
        requests.append((f" for {aligned.class_names[index]}", asked.by_class.get(index, asked.threshold), conf))
    for where, wanted, used in requests:
        if wanted is not None and used is not None and used > wanted + _FLOAT32_ERROR:
            message = f"--conf {wanted:g} lies below what a side has recorded{where}, so it was compared at {used:.4g}"
            return Notice(Gap.UNDER_FLOOR, f"{message}; raise --conf, or detect again with a lower --floor")
    return None


def _higher_threshold(aligned: Alignment, asked: Rules, chosen: Rules) -> HigherThreshold | None:
    """Boxes under the default threshold count only if both sides asked for them: one may go that low just for AP."""
    lowest = asked.threshold
    if lowest is None:
        a_conf, b_conf = (side.conf for side in aligned.sides)
        lowest = DEFAULT_CONF if a_conf is None or a_conf != b_conf else min(a_conf, DEFAULT_CONF)
    wanted = replace(asked, threshold=lowest)
    for side_index, higher_side in enumerate("BA"):
        table = aligned.tables[side_index]
        is_skipped = table.listed & wanted.above(table, side_index) & ~chosen.above(table, side_index)
        if not is_skipped.any():
            continue
        threshold = max([chosen.threshold or 0, *chosen.by_class.values()])
        if aligned.sides[1 - side_index].conf is None:
            # Scores drift between the sides, so a few of the skipped ones may lie above the true threshold.
            low = float(np.sort(table.scores[is_skipped])[-_FEWEST_WEAK_BOXES:][0])
            threshold = roundest(low, threshold + max(asked.score_steps))
        other_threshold = max(lowest, aligned.sides[side_index].conf or 0)
        return HigherThreshold(higher_side, threshold, other_threshold, int(is_skipped.sum()))
    return None
