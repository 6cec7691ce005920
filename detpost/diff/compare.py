"""The comparison of two sides, from records to verdict."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from detpost.arrays import Ints
from detpost.data.align import NOMINAL_SIDE, Alignment, align
from detpost.data.box_table import BoxTable
from detpost.data.dataset import Dataset
from detpost.data.image_pairs import Problem
from detpost.diff.cause import Cause, Replay
from detpost.diff.classify import HARMLESS, SERIOUS, Kind, Outcome, Rules, classify
from detpost.diff.gaps import find_gaps
from detpost.diff.header_changes import Difference, differences
from detpost.diff.reshaped import with_reshaped
from detpost.diff.thresholds import ClassConfs, HigherThreshold, choose_thresholds
from detpost.errors import Notice, UsageError


@dataclass(frozen=True, eq=False)
class Comparison:
    aligned: Alignment
    rules: Rules
    outcome: Outcome
    box_outcome: Outcome  # before the shapes were compared
    settings: list[Difference]
    gaps: list[Notice]  # what could not be compared
    notes: list[str]
    strict: bool
    higher_threshold: HigherThreshold | None = None
    causes: list[Cause] = field(default_factory=list)
    replay: Replay | None = None

    @property
    def a(self) -> Dataset:
        return self.aligned.sides[0]

    @property
    def b(self) -> Dataset:
        return self.aligned.sides[1]

    @property
    def problems(self) -> list[Problem]:
        return self.aligned.problems

    @property
    def unequal_images(self) -> int:
        """The number of images that are missing, failed or of another size on one side."""
        return sum(problem.differs for problem in self.problems)

    @property
    def differing_kinds(self) -> tuple[Kind, ...]:
        return (*SERIOUS, *HARMLESS) if self.strict else SERIOUS

    @property
    def differs(self) -> bool:
        return bool(self.outcome.count(*self.differing_kinds) or self.unequal_images)

    @property
    def same(self) -> bool:
        return not self.differs and not self.gaps

    @property
    def warnings(self) -> list[str]:
        return [gap.message for gap in self.gaps]

    @property
    def shapes(self) -> list[str]:
        """The kinds of shape that were compared."""
        return list(self.aligned.tables[0].shapes)

    @property
    def box_changes(self) -> int:
        return self.outcome.count(*SERIOUS) - self.outcome.count(Kind.RESHAPED)

    @cached_property
    def counts(self) -> dict[str, int]:
        by_kind = np.bincount(self.outcome.kinds, minlength=len(Kind))
        counts = {"images": len(self.aligned.pairs), "matched": int(self.outcome.matched.sum())}
        return counts | {kind.word: int(by_kind[kind]) for kind in (*SERIOUS, *HARMLESS, Kind.UNCHANGED)}

    @cached_property
    def above(self) -> tuple[BoxTable, BoxTable]:
        """Each side's boxes that were compared."""
        a, b = self.aligned.tables
        return a[self.rules.above(a, 0)], b[self.rules.above(b, 1)]

    def column(self, name: str) -> Ints:
        """Return "image" or "classes" for each entry of the outcome."""
        return self.outcome.column(name, *self.aligned.tables)


def compare(
    a: Dataset, b: Dataset, rules: Rules | None = None, class_confs: ClassConfs = (), strict: bool = False
) -> Comparison:
    """Compare two sides, without naming causes. `rules` gives the tolerances and the plain --conf."""
    aligned = align(a, b)
    if not aligned.pairs and not any(problem.differs for problem in aligned.problems):
        raise UsageError("every image failed on both sides, so there is nothing to compare")
    settings = differences(a, b)
    thresholds = choose_thresholds(aligned, _rules_for_formats(aligned, rules or Rules(), settings), class_confs)
    rules = thresholds.rules
    box_outcome = classify(*aligned.tables, rules)
    outcome = with_reshaped(*aligned.tables, aligned.sizes, rules, box_outcome)
    gaps = [*thresholds.gaps, *find_gaps(aligned, rules, outcome)]
    notes = [*aligned.notes, *thresholds.notes, *_notes_on_flicker(aligned, outcome, rules)]
    return Comparison(aligned, rules, outcome, box_outcome, settings, gaps, notes, strict, thresholds.higher)


def _rules_for_formats(aligned: Alignment, rules: Rules, settings: list[Difference]) -> Rules:
    """Add to the user's tolerances what the sides state of their rounding and their NMS."""
    a, b = aligned.sides
    longest_side = float(np.nanmax(aligned.sizes, initial=NOMINAL_SIDE))
    box_steps = [side.box_step * longest_side if side.fractions else side.box_step for side in (a, b)]
    stated_ious = {side.info.settings.iou for side in (a, b) if side.header}
    nms_iou = stated_ious.pop() if len(stated_ious) == 1 and a.info.needs_nms and b.info.needs_nms else None
    uses_nms = any(side.info.needs_nms or side.info.baked.nms for side in (a, b))
    return replace(
        rules,
        box_step=sum(box_steps) / 2,
        score_steps=(a.score_step, b.score_step),
        nms_iou=nms_iou if nms_iou and nms_iou > 0 else None,
        may_swap=uses_nms and not any(difference.changes_boxes for difference in settings),
        flat_labels=a.flat_labels or b.flat_labels,
    )


def _notes_on_flicker(aligned: Alignment, outcome: Outcome, rules: Rules) -> list[str]:
    """Say where a lone box near the threshold may be flicker, which only the other side's weaker boxes could show."""
    threshold = rules.threshold
    if threshold is None or not rules.compares_scores:
        return []
    lost = outcome.a[(outcome.kinds == Kind.LOST) & (outcome.b < 0)]
    gained = outcome.b[(outcome.kinds == Kind.GAINED) & (outcome.a < 0)]
    a, b = aligned.tables
    notes = []
    for side_index, lone_scores in ((1, a.scores[lost]), (0, b.scores[gained])):
        floor = aligned.sides[side_index].coverage.floor or threshold
        has_weaker_boxes = floor < threshold or (aligned.tables[side_index].scores <= threshold).any()
        near = int((lone_scores <= threshold + rules.score_tol).sum())
        if near and not has_weaker_boxes:
            name = "AB"[side_index]
            notes.append(
                f"{near:,} of the lost or gained boxes may be flicker: {name} has no boxes below the threshold"
            )
    return notes
