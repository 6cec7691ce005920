"""Judge a variant on the held-out images: by its agreement with the original, and by AP if there is ground truth."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from detpost.core.detections import Detections
from detpost.core.text import counted
from detpost.data.dataset import Dataset
from detpost.diff.ap_change import FEWEST_IMAGES, ApChange, ApOutcome, ap_change
from detpost.diff.compare import compare
from detpost.errors import DetpostError, UsageError, log
from detpost.formats import memory
from detpost.optimizing.bench import Bench, Variant
from detpost.optimizing.images import TOO_FEW
from detpost.settings import MIN_AGREEMENT

# Another padding moves boxes as much as rounding does, but at little cost in AP. So rounding has a stricter limit.
_ROUNDING_AGREEMENT = 0.91
# Padding does cost AP if it lowers the scores overall, as on a small input. Harmless variants keep over 0.94.
_LEAST_WEIGHT = 0.9
_CLEAR_AP_DROP = 0.01  # without --max-ap-drop, a variant fails only if its whole interval lies beyond this
_AP_FLOOR = 0.01
_FEWEST_BOXES = 20
_FEWEST_WITH_BOXES = 5  # images


@dataclass(frozen=True)
class Limits:
    """None stands for an option that was left out."""

    min_agreement: float | None
    max_ap_drop: float | None


@dataclass(frozen=True, eq=False)
class Checked:
    variant: Variant
    failure: str | None = None
    agreement: float | None = None  # None if it cannot run
    ap_change: ApChange | None = None
    undecided: bool = False  # it fails only for want of images
    found: list[Detections] = field(default_factory=list)


class Checker:
    def __init__(
        self, bench: Bench, original: Variant, images: Sequence[Path], truth: Dataset | None, limits: Limits
    ) -> None:
        """Run the original. Raises UsageError if the images or the ground truth could decide nothing."""
        self._bench = bench
        self._images = images
        self._truth = truth
        self._limits = limits
        self._floor = bench.floor if truth is None else min(bench.floor, _AP_FLOOR)
        found = bench.detect(original, images, self._floor)
        self.original = Checked(original, agreement=1.0, found=found)
        self._require_boxes()
        unchanged = self._ap_change(found)
        if unchanged is None:
            return
        if limits.max_ap_drop is not None:
            # On a few images, a variant may leave AP unchanged by chance, and the gate would pass it.
            if unchanged.images < FEWEST_IMAGES:
                raise UsageError(
                    f"too few images to decide --max-ap-drop: the ground truth covers {unchanged.images} of the "
                    f"{len(images):,} held-out images, and it takes {FEWEST_IMAGES}; pass more labelled images",
                    code=TOO_FEW,
                )
            reasons = unchanged.verdict(limits.max_ap_drop).reasons
            if reasons:
                raise UsageError(f"--max-ap-drop cannot be decided (A is the original): {'; '.join(reasons)}")
        for caveat in unchanged.caveats:
            log.warning("warning: %s", caveat.removeprefix("in A and B, "))

    def _require_boxes(self) -> None:
        conf = self._bench.conf
        counts = [int((found.scores > conf).sum()) for found in self.original.found]
        with_boxes = sum(count > 0 for count in counts)
        if sum(counts) < _FEWEST_BOXES or with_boxes < _FEWEST_WITH_BOXES:
            raise UsageError(
                f"too few images to decide: the model finds {counted(sum(counts), 'box', 'boxes')} above {conf:g} in "
                f"{with_boxes} of the {len(counts):,} held-out images, and a check takes {_FEWEST_BOXES} in "
                f"{_FEWEST_WITH_BOXES}; pass more images that show its objects",
                code=TOO_FEW,
            )

    def check(self, variant: Variant, unrounded: Checked | None = None) -> Checked:
        """`unrounded` is the float32 variant that this one is a copy of, in fewer bits."""
        log.info("checking %s on %s", variant.name, counted(len(self._images), "held-out image"))
        try:
            found = self._bench.detect(variant, self._images, self._floor)
        except DetpostError as error:
            return Checked(variant, f"it cannot run: {error}")
        agreement = self._bench.agreement(self.original.found, found)
        change = self._ap_change(found)
        failure = self._disagreement(agreement, found, unrounded)
        if failure is not None or change is None:
            return Checked(variant, failure, agreement, change, found=found)

        max_drop = self._limits.max_ap_drop
        allowed = _CLEAR_AP_DROP if max_drop is None else max_drop
        verdict = change.verdict(allowed)
        undecided = verdict.outcome is ApOutcome.INCONCLUSIVE and max_drop is not None
        if verdict.outcome is ApOutcome.MISSED:
            failure = f"AP falls by more than {allowed:g}"
        elif undecided:
            failure = "; ".join(verdict.reasons)
        return Checked(variant, failure, agreement, change, undecided, found)

    def _disagreement(self, agreement: float, found: list[Detections], unrounded: Checked | None) -> str | None:
        limits = self._limits
        least = MIN_AGREEMENT if limits.min_agreement is None else limits.min_agreement
        if agreement < least:
            return f"its agreement is below {least:g}"
        if limits != Limits(None, None):
            return None
        kept = sum(map(self._bench.weight, found)) / sum(map(self._bench.weight, self.original.found))
        if kept < _LEAST_WEIGHT:
            return f"its scores fall by {1 - kept:.0%} overall, and may fall by {1 - _LEAST_WEIGHT:.0%}"
        if unrounded is None:
            return None
        rounding = self._bench.agreement(unrounded.found, found)
        if round(rounding, 3) < _ROUNDING_AGREEMENT:  # as printed, so that "0.910" never fails
            return f"rounding alone leaves an agreement of {rounding:.3f}, and must leave {_ROUNDING_AGREEMENT:g}"
        return None

    def _ap_change(self, found: list[Detections]) -> ApChange | None:
        if self._truth is None:
            return None
        return ap_change(compare(self._dataset(self.original.found), self._dataset(found)), self._truth, subset=True)

    def _dataset(self, results: list[Detections]) -> Dataset:
        dataset = memory.read(dict(zip(self._images, results, strict=True)))
        return replace(dataset, path=Path("the model's run"))  # as messages name it
