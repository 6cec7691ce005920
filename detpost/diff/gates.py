"""Limits on how much may change, for CI. A gate passes only on evidence."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from detpost.core.joining import canonical_label
from detpost.core.text import counted, first_few
from detpost.data.coverage import Gap
from detpost.diff.ap_change import ApChange
from detpost.diff.changes import by_class
from detpost.diff.compare import Comparison
from detpost.errors import UsageError, suggestion
from detpost.shapes.table import SHAPES

MIN_COUNT = 3
_EACH_CLASS = "*"
_GATE = re.compile(r"(?:(?P<label>.+)=)? *(?P<limit>[0-9]{1,12}(?:\.[0-9]+)?|\.[0-9]+) *(?P<percent>%?)")


@dataclass(frozen=True)
class Gate:
    kind: str  # a kind of change, or "changed" for all that count
    text: str  # as it was given
    limit: float
    percent: bool  # of A's boxes
    label: str | None  # None for the whole run

    @property
    def uses_min_count(self) -> bool:
        return self.label == _EACH_CLASS and self.percent and self.limit > 0


@dataclass(frozen=True)
class GateResult:
    gate: str
    label: str | None
    count: int | None  # None for a gate on AP
    of: int | None
    passed: bool
    change: float | None = None  # in AP
    spared: tuple[str, ...] = ()  # classes over the share, but under the minimum count
    inconclusive: tuple[str, ...] = ()  # why it neither passed nor was missed
    images_needed: int | None = None  # about how many would decide it

    @property
    def missed(self) -> bool:
        return not self.passed and not self.inconclusive

    def to_dict(self) -> dict[str, Any]:
        fields = asdict(self)
        if not self.inconclusive:
            del fields["inconclusive"], fields["images_needed"]
        return fields

    def __str__(self) -> str:
        if self.count is None:
            found = f"AP changed by {self.change:+.4f}"
        elif self.of:
            found = f"{self.count:,} of {self.of:,} ({self.count / self.of:.1%})"
        else:
            found = f"{self.count:,} of 0"
        if self.label is not None:
            found += f" in {self.label}"
        if self.spared:
            found += f"; under --min-count, and so not judged: {first_few(self.spared)}"
        if self.inconclusive:
            return f"UNDECIDED: {self.gate}: {found}; {'; '.join(self.inconclusive)}"
        return f"{'passed' if self.passed else 'MISSED'}: {self.gate}: {found}"


def parse_gates(given: Mapping[str, Sequence[str]]) -> list[Gate]:
    """Parse the limits of each kind of change."""
    gates = []
    for kind, texts in given.items():
        for text in texts:
            match = _GATE.fullmatch(text)
            if not match or not (match["percent"] or float(match["limit"]).is_integer()):
                raise UsageError(f"--max-{kind} takes a count or a percentage, as in 3, 1% or person=0, not {text!r}")
            limit = float(match["limit"])
            gates.append(Gate(kind, f"--max-{kind} {text}", limit, bool(match["percent"]), match["label"]))
    return gates


def check_ap_drop(change: ApChange, limit: float) -> GateResult:
    verdict = change.verdict(limit)
    result = GateResult(f"--max-ap-drop {limit:g}", None, None, None, verdict.passed, change.change)
    return replace(result, inconclusive=tuple(verdict.reasons), images_needed=verdict.images_needed)


def check_gates(comparison: Comparison, gates: Sequence[Gate], min_count: int = MIN_COUNT) -> list[GateResult]:
    if not gates:
        return []
    totals = Counter(comparison.counts | {"a": len(comparison.above[0])})
    of_classes: dict[str, Counter[str]] = defaultdict(Counter)
    for row in by_class(comparison):  # two classes may have one name
        of_classes[str(row["label"])].update({key: int(count) for key, count in row.items() if key != "label"})

    results = []
    for gate in gates:
        _refuse_if_unmeasurable(gate, comparison)
        if gate.label is None or (gate.label == _EACH_CLASS and not of_classes):
            results.append(_with_evidence(_judge(gate, comparison, None, totals), gate, totals))
        elif gate.label == _EACH_CLASS:
            judged = [_judge(gate, comparison, label, counts) for label, counts in of_classes.items()]
            for result in _worst_classes(judged, gate, min_count):
                if result.passed and result.spared and not _judge(gate, comparison, None, totals).passed:
                    reason = "all classes together are over the limit, but each has too few changes to judge"
                    results.append(replace(result, passed=False, inconclusive=(reason,)))
                else:
                    results.append(_with_evidence(result, gate, totals))
        else:
            label = _find_class(gate, gate.label, comparison)
            counts = of_classes.get(label, Counter())
            results.append(_with_evidence(_judge(gate, comparison, label, counts), gate, counts))
    return results


def undecided_by_gaps(comparison: Comparison, results: Sequence[GateResult]) -> list[GateResult]:
    """Withhold every pass if something could not be compared, since the change that misses a gate may lie there."""
    if not comparison.gaps:
        return list(results)
    reasons = tuple(comparison.warnings)
    return [replace(result, passed=False, inconclusive=reasons) if result.passed else result for result in results]


def _refuse_if_unmeasurable(gate: Gate, comparison: Comparison) -> None:
    """Refuse a gate on scores or shapes that a side lacks."""
    if not comparison.counts["matched"]:
        return
    if gate.kind == "reshaped" and not comparison.shapes:
        *others, last = (kind.plural for kind in SHAPES.values())
        raise UsageError(
            f"{gate.text} could never be missed, since A and B have no {', '.join(others)} or {last} in common"
        )
    if gate.kind == "rescored" and not comparison.rules.compares_scores:
        raise UsageError(f"{gate.text} could never be missed, since a side has no scores", code=Gap.NO_SCORES)
    if gate.kind == "changed":
        dropped = [
            kind.plural
            for name, kind in SHAPES.items()
            if name in comparison.a.shape_kinds and name not in comparison.shapes
        ]
        if comparison.a.coverage.has_scores and not comparison.b.coverage.has_scores:
            dropped.insert(0, "scores")
        if dropped:
            advice = "use --max-lost, --max-gained, --max-relabelled and --max-moved"
            raise UsageError(
                f"{gate.text} cannot count every change, since B lacks A's {' and '.join(dropped)}; {advice}"
            )


def _find_class(gate: Gate, word: str, comparison: Comparison) -> str:
    """Return the name of the class that a gate means. Both sides must have looked for it."""
    aligned = comparison.aligned
    names = aligned.class_names
    similar = [name for name in names if canonical_label(name) == canonical_label(word)]
    if not similar:
        raise UsageError(f"{gate.text}: neither side has a class {word!r}{suggestion(word, names)}")
    label = word if word in similar else similar[0]
    for name, side, indices in zip("AB", aligned.sides, aligned.class_of_id, strict=True):
        class_ids = [class_id for class_id, index in indices.items() if names[index] == label]
        if class_ids and len(side.coverage.unsearched(class_ids)) == len(class_ids):
            message = f"{gate.text}: {name} was made with other --classes, and did not look for {label}"
            raise UsageError(message, code=Gap.NOT_SEARCHED)
    return label


def _judge(gate: Gate, comparison: Comparison, label: str | None, counts: Counter[str]) -> GateResult:
    """`counts` has the number of each kind of change, and that of A's boxes as "a"."""
    if gate.kind == "changed":
        count = sum(counts[kind.word] for kind in comparison.differing_kinds)
    else:
        count = counts[gate.kind]
    if gate.percent:
        passed = count * 100 <= gate.limit * counts["a"] + 1e-9
    else:
        passed = count <= gate.limit
    return GateResult(gate.text, label, count, counts["a"], passed)


def _with_evidence(result: GateResult, gate: Gate, counts: Counter[str]) -> GateResult:
    """Withhold a pass where no box could have changed in the gate's way, or most are gone."""
    if not result.passed or gate.kind in ("gained", "changed"):
        return result
    if not counts["a"]:
        return replace(result, passed=False, inconclusive=(f"A has no box that could be {gate.kind}",))
    if gate.kind != "lost" and counts["lost"] > counts["a"] / 2:
        reason = f"B has lost {counts['lost']:,} of A's {counts['a']:,} boxes, so too few could be {gate.kind}"
        return replace(result, passed=False, inconclusive=(reason,))
    return result


def _worst_classes(results: list[GateResult], gate: Gate, min_count: int) -> list[GateResult]:
    """Return the classes that miss the gate, or else the nearest one. A share says little of a box or two."""

    def severity(result: GateResult) -> float:
        count = result.count or 0
        return count / (result.of or 1) if gate.percent else count

    fewest = min_count if gate.uses_min_count else 0
    passed, missed, spared = [], [], []
    for result in sorted(results, key=severity, reverse=True):
        if result.passed:
            passed.append(result)
        elif (result.count or 0) < fewest:
            spared.append(result)
        else:
            missed.append(result)
    shown = missed or [replace([*passed, *spared][0], passed=True)]
    shown[-1] = replace(shown[-1], spared=tuple(str(result.label) for result in spared))
    return shown


def passes(comparison: Comparison, results: Sequence[GateResult]) -> bool:
    """Tell whether a diff passes. Gates replace the verdict on boxes, but excuse no missing image and no gap."""
    if not results:
        return comparison.same
    return all(result.passed for result in results) and not comparison.unequal_images and not comparison.gaps


def headline(comparison: Comparison, results: Sequence[GateResult]) -> str:
    """Return PASS, FAIL or INCONCLUSIVE, with the reason."""
    gates = {result.gate for result in results}
    missed = {result.gate for result in results if result.missed}
    failures = []
    if missed:
        failures.append(f"{len(missed)} of {counted(len(gates), 'gate')} missed")
    if comparison.unequal_images:
        failures.append(describe_unequal_images(comparison))
    if failures:
        return f"FAIL: {'; '.join(failures)}"
    reasons = [reason for result in results for reason in result.inconclusive] + comparison.warnings
    if reasons:
        return f"INCONCLUSIVE: {'; '.join(dict.fromkeys(reasons))}"
    return "PASS: every gate holds"


def describe_unequal_images(comparison: Comparison) -> str:
    return f"{counted(comparison.unequal_images, 'image')} missing, failed or of another size"
