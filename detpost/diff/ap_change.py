"""Is B worse? The change in COCO's AP, how much of it the choice of images could explain, and whether it passes."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from detpost.arrays import Bools, Ints
from detpost.core.joining import join_images
from detpost.core.text import counted, first_few
from detpost.data.align import Alignment, align
from detpost.data.coverage import Guess
from detpost.data.dataset import Dataset
from detpost.diff.compare import Comparison
from detpost.errors import UsageError
from detpost.evaluation import bootstrap
from detpost.evaluation.caveats import Caveat, CaveatKind, Uncapped, find_caveats, objects_in_absent_images, without_cap
from detpost.evaluation.coco import CAP, coco_scores, within_cap
from detpost.evaluation.evaluate import lowest_score
from detpost.evaluation.evidence import missing_images, unreliable_records
from detpost.evaluation.match import detection_rows, match
from detpost.evaluation.unjoined import class_names_of, unsearched_objects

FEWEST_IMAGES = 20  # with fewer, a bootstrap's interval is too narrow
_MOST_IMAGES = 1_000_000
_NOTICEABLE = 0.001
_ROUNDING = 1e-12
# With these, the reference's AP says nothing of its model, so that any candidate would look as good.
_MISREAD = (CaveatKind.CLASS_SHIFT, CaveatKind.CLASS_MAP, CaveatKind.OTHER_IMAGES)

_ImageKey: TypeAlias = tuple[str, int]  # a name, and which of the images with that name it is


class ApOutcome(StrEnum):
    PASSED = "passed"
    MISSED = "missed"
    INCONCLUSIVE = "inconclusive"


class ApVerdict(NamedTuple):
    outcome: ApOutcome
    reasons: list[str]  # why it is inconclusive
    images_needed: int | None = None  # about how many would decide it, in all

    @property
    def passed(self) -> bool:
        return self.outcome is ApOutcome.PASSED


class _Recount(NamedTuple):
    """The change in AP without something that could hide a drop."""

    change: float
    text: str


@dataclass(frozen=True)
class ApChange:
    a: float
    b: float
    change: float
    low: float  # of the 95% interval
    high: float
    images: int
    caveats: list[str]
    gaps: list[str]  # why the change cannot pass a gate
    recounts: list[_Recount]

    def lines(self) -> list[str]:
        interval = f"95% interval {self.low:+.4f} to {self.high:+.4f} over {counted(self.images, 'image')}"
        if self.images >= FEWEST_IMAGES and self.low < self.high:
            interval += f": {self._reading()}"
        figures = f"AP {self.a:.4f} in A and {self.b:.4f} in B: {self.change:+.4f} ({interval})"
        return [figures, *(f"warning: {caveat}" for caveat in self.caveats)]

    def _reading(self) -> str:
        if self.high < 0:
            return "B is worse"
        return "B is better" if self.low > 0 else "within chance"

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "recounts"}

    def verdict(self, max_drop: float) -> ApVerdict:
        """Judge the gate. It passes only if the whole interval lies within the allowed drop."""
        limit = -max_drop - _ROUNDING
        if self.change < limit and self.high < limit:
            return ApVerdict(ApOutcome.MISSED, [])
        reasons = list(self.gaps)
        if self.a <= max_drop:
            reasons.append(f"AP is only {self.a:.4f} in A, so it could not drop by more than {max_drop:g}")
        images_needed = None
        is_unchanged = self.low == self.high == 0
        if min(self.low, self.change) < limit:
            images_needed = self._images_to_decide(max_drop)
            enough = "no practical number of images" if images_needed is None else f"about {images_needed:,} images"
            interval = f"the 95% interval ({self.low:+.4f} to {self.high:+.4f})"
            reasons.append(f"{interval} reaches past the allowed drop; {enough} would decide it")
        elif self.images < FEWEST_IMAGES and not is_unchanged:
            images_needed = FEWEST_IMAGES
            images = counted(self.images, "image")
            reasons.append(f"an interval from {images} cannot be trusted; about {images_needed} images would decide it")
        else:
            margin = self.change - self.low
            reasons += [recount.text for recount in self.recounts if recount.change - margin < limit]
        return ApVerdict(ApOutcome.INCONCLUSIVE if reasons else ApOutcome.PASSED, reasons, images_needed)

    def _images_to_decide(self, max_drop: float) -> int | None:
        """Estimate when the interval would clear the limit. Its width shrinks with the root of the images' number."""
        distance = self.change + max_drop
        reach = self.change - self.low if distance > 0 else self.high - self.change
        if self.images * reach**2 >= _MOST_IMAGES * distance**2:
            return None
        needed = max(self.images * (reach / distance) ** 2, self.images + 1, FEWEST_IMAGES)
        step: int = 10 ** (int(math.log10(needed)) - 1)  # to two digits
        return math.ceil(needed / step) * step


class _Side(NamedTuple):
    """A or B against the ground truth, on the images that both have."""

    alignment: Alignment
    numbers: Ints  # of its images, equal on both sides
    ap: float
    uncapped: Uncapped | None
    caveats: list[Caveat]

    @property
    def results(self) -> Dataset:
        return self.alignment.sides[0]


def ap_change(comparison: Comparison, truth: Dataset, subset: bool = False) -> ApChange:
    """Score both sides on the same images, each with all its boxes, as `eval` does.

    `subset` accepts that they cover only some of the ground truth, and leaves out the classes that A did not look for.
    """
    alignments = [align(_with_sizes(comparison, side), truth) for side in (0, 1)]
    gaps, unreliable = [], []
    for alignment in alignments:
        unreliable.append([gap.message for gap in unreliable_records(alignment, subset)])
        gaps.append([gap.message for gap in missing_images(alignment, subset)] + unreliable[-1])
    keys = _image_keys(*alignments)
    shared = set(keys[0]) | set(keys[1])
    for alignment, side_keys in zip(alignments, keys, strict=True):
        # A format that omits empty images has no boxes in one that it lacks. Any other side did not run it.
        if alignment.sides[0].coverage.lists_empty:
            shared &= set(side_keys)
    numbers = {key: number for number, key in enumerate(sorted(shared))}
    unsearched = set(class_names_of(alignments[0], unsearched_objects(alignments[0]))) if subset else set()
    a, b = (
        _score(alignment, side_keys, numbers, unsearched) for alignment, side_keys in zip(alignments, keys, strict=True)
    )

    caveats = _by_side(*([caveat.text for caveat in side.caveats] for side in (a, b))) + _by_side(*unreliable)
    recounts = list(_recounts(a, b))
    same_floor = _from_the_same_floor(a, b)
    if same_floor is not None:
        recounts.append(same_floor)
        caveats.append(same_floor.text)
    if a.results.coverage.has_scores != b.results.coverage.has_scores:
        caveats.append("a side has no scores, so its AP is that of one operating point")
    if len(shared) < FEWEST_IMAGES:
        caveats.append(f"an interval from fewer than {FEWEST_IMAGES} images is too narrow to trust")
    low, high = _interval(a, b, len(shared))
    all_gaps = _by_side(*gaps) + list(_why_incomparable(a, b))
    return ApChange(a.ap, b.ap, b.ap - a.ap, low, high, len(shared), caveats, all_gaps, recounts)


def _with_sizes(comparison: Comparison, side: int) -> Dataset:
    """Give a side the images' sizes that only the other one states."""
    results = (comparison.a, comparison.b)[side]
    partners = {pair[side].key: pair[1 - side] for pair in comparison.aligned.pairs if not pair[side].width}
    records = []
    for record in results:
        sized = partners.get(record.key, record)
        records.append(replace(record, width=sized.width, height=sized.height))
    return replace(results, records=records)


def _image_keys(a: Alignment, b: Alignment) -> tuple[list[_ImageKey], list[_ImageKey]]:
    """Name each side's images alike: as the ground truth does, which may repeat a name, or else as A does."""
    unlabelled = join_images(b.absent_titles(1), a.absent_titles(1))
    a_names = [record.title for record in a.records(1)]
    b_names = [unlabelled.get(record.title, record.title) for record in b.records(1)]
    return _numbered(a_names), _numbered(b_names)


def _numbered(names: list[str]) -> list[_ImageKey]:
    uses: Counter[str] = Counter()
    keys = []
    for name in names:
        uses[name] += 1
        keys.append((name, uses[name]))
    return keys


def _objects_of(alignment: Alignment, class_names: set[str]) -> Bools:
    indices = [index for index, name in enumerate(alignment.class_names) if name in class_names]
    return np.isin(alignment.objects.classes, indices)


def _score(whole: Alignment, keys: list[_ImageKey], numbers: dict[_ImageKey, int], left_out: set[str]) -> _Side:
    alignment = whole.ignoring(_objects_of(whole, left_out)).of_images(np.array([key in numbers for key in keys]))
    if not alignment.objects.regular.any():
        raise UsageError(f"{alignment.sides[1].path} has no object in the images that both sides have")
    uncapped = without_cap(alignment)
    caveats = find_caveats(alignment, match(alignment, detection_rows(alignment)), uncapped, {})
    image_numbers = np.array([numbers[key] for key in keys if key in numbers])
    return _Side(alignment, image_numbers, _ap(alignment), uncapped, caveats)


def _ap(alignment: Alignment, lowest: float = -np.inf) -> float:
    rows = detection_rows(alignment) & (alignment.labels.scores >= lowest)
    return coco_scores(alignment, rows).figures["AP"] or 0.0


def _interval(a: _Side, b: _Side, image_count: int) -> tuple[float, float]:
    def matched(side: _Side) -> bootstrap.MatchedImages:
        counted_rows = within_cap(side.alignment, detection_rows(side.alignment))
        return bootstrap.match_images(side.alignment, counted_rows, side.numbers, image_count)

    a_matched, b_matched = matched(a), matched(b)
    draws = bootstrap.resamples(image_count, int(np.bincount(a.alignment.objects.classes).max()))
    changes = np.concatenate([b_matched.ap(weights) - a_matched.ap(weights) for weights in draws])
    low, high = np.nanquantile(changes, [0.025, 0.975]).tolist()
    return low, high


def _by_side(a_texts: list[str], b_texts: list[str]) -> list[str]:
    """Say which side each text is about."""
    lines = [f"in A and B, {text}" for text in a_texts if text in b_texts]
    lines += [f"in A, {text}" for text in a_texts if text not in b_texts]
    return lines + [f"in B, {text}" for text in b_texts if text not in a_texts]


def _why_incomparable(a: _Side, b: _Side) -> Iterator[str]:
    """Yield what lowers the reference's AP, or leaves either AP to chance, so that a drop may not show."""
    for side in (a, b):
        if not side.results.coverage.has_scores:
            yield f"{side.results.path} has no scores, which AP needs"
    coverage = a.results.coverage
    for caveat in a.caveats:
        if caveat.kind in (*_MISREAD, CaveatKind.NOT_SEARCHED):
            yield f"in A, {caveat.text}"
    for guess in coverage.guesses:
        if guess.code == Guess.CORNER_OR_CENTRE:
            yield guess.message
    if coverage.max_boxes is not None and coverage.max_boxes < CAP:
        is_cut_off = any(record.detections.capped for record in a.alignment.records(0))
        if is_cut_off and coverage.max_boxes < (b.results.coverage.max_boxes or CAP):
            yield f"--max-det {coverage.max_boxes} cut boxes off in A, and B had more room; give both the same"


def _recounts(a: _Side, b: _Side) -> Iterator[_Recount]:
    """Yield the change without the objects that A could not find, and with the boxes that COCO does not count."""
    unknown = _classes_out_of_reach(a, b)
    if unknown:
        a_ap, b_ap = (_ap(side.alignment.ignoring(_objects_of(side.alignment, unknown))) for side in (a, b))
        names = first_few(sorted(unknown))
        yield _Recount(
            b_ap - a_ap, f"A has no boxes of {names}; on the other classes, the change is {b_ap - a_ap:+.4f}"
        )
    uncovered = a.numbers[a.alignment.objects.image[objects_in_absent_images(a.alignment)]]
    if len(uncovered):
        a_ap, b_ap = (_ap(side.alignment.of_images(~np.isin(side.numbers, uncovered))) for side in (a, b))
        images = counted(len(np.unique(uncovered)), "image")
        yield _Recount(b_ap - a_ap, f"A has nothing for {images}; on the others, the change is {b_ap - a_ap:+.4f}")
    if a.uncapped is not None and b.uncapped is not None:
        change = b.uncapped.AP - a.uncapped.AP
        yield _Recount(
            change, f"AP counts only {CAP} boxes of a class in an image; with all, the change is {change:+.4f}"
        )


def _classes_out_of_reach(a: _Side, b: _Side) -> set[str]:
    """Return the classes with objects that A does not know, or of which neither side has a box."""

    def names(side: _Side, indices: list[int]) -> set[str]:
        return {side.alignment.class_names[index] for index in indices if index >= 0}

    with_objects = set(class_names_of(a.alignment, a.alignment.objects.regular))
    known = names(a, list(a.alignment.class_of_id[0].values()))
    in_a, in_b = (names(side, np.unique(side.alignment.labels.classes).tolist()) for side in (a, b))
    return with_objects - (known & (in_a | in_b))


def _from_the_same_floor(a: _Side, b: _Side) -> _Recount | None:
    """Return the change without the weak boxes that only one side was asked to keep, if they matter."""
    if not all(side.results.coverage.has_scores and len(side.alignment.labels) for side in (a, b)):
        return None
    a_floor, b_floor = lowest_score(a.alignment), lowest_score(b.alignment)
    floor = max(a_floor, b_floor)
    # Without a stated floor, the lowest scores differ a little by chance.
    are_stated = a.results.coverage.floor is not None and b.results.coverage.floor is not None
    if a_floor == b_floor or (not are_stated and floor < 1.5 * min(a_floor, b_floor)):
        return None
    change = _ap(b.alignment, floor) - a.ap if b_floor < a_floor else b.ap - _ap(a.alignment, floor)
    if abs(change - (b.ap - a.ap)) < _NOTICEABLE:
        return None
    return _Recount(
        change,
        f"scores go down to {a_floor:.3g} in A and to {b_floor:.3g} in B, and weak boxes add AP; "
        f"from {floor:.3g} up on both sides, the change is {change:+.4f}",
    )
