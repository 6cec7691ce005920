"""Limits on how much may change, for CI."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from detpost.core.joining import canonical_label
from detpost.core.text import counted, first_few
from detpost.diff.changes import by_class
from detpost.diff.classify import HARMLESS, SERIOUS
from detpost.diff.compare import Comparison
from detpost.errors import UsageError, suggestion

EACH_CLASS = "*"
MIN_COUNT = 3


@dataclass(frozen=True)
class Gate:
    kind: str  # a kind of change, or "changed" for all that count
    text: str  # as it was given
    limit: float
    percent: bool  # of A's boxes
    label: str | None  # None for the whole run


@dataclass(frozen=True)
class Check:
    gate: str
    label: str | None
    count: int | None  # None for a gate on AP
    of: int | None
    passed: bool
    change: float | None = None  # in AP
    spared: tuple[str, ...] = ()  # classes over the share, but under the minimum count

    def __str__(self) -> str:
        if self.count is None:
            found = f"AP changed by {self.change:+.4f}"
        else:
            found = f"{self.count:,} of {self.of:,}" + (f" ({self.count / self.of:.1%})" if self.of else "")
        where = "" if self.label is None else f" in {self.label}"
        spared = f"; under --min-count, and so not judged: {first_few(list(self.spared), 5)}" * bool(self.spared)
        return f"{'passed' if self.passed else 'MISSED'}: {self.gate}: {found}{where}{spared}"


def parse_gates(given: Mapping[str, Sequence[str]]) -> list[Gate]:
    gates = []
    for kind, texts in given.items():
        for text in texts:
            match = re.fullmatch(r"(?:(.+)=)? *([0-9]{1,12}(?:\.[0-9]+)?|\.[0-9]+) *(%?)", text)
            if not match or not (match[3] or float(match[2]).is_integer()):
                raise UsageError(f"--max-{kind} takes a count or a percentage, as in 3, 1% or person=0, not {text!r}")
            gates.append(Gate(kind, f"--max-{kind} {text}", float(match[2]), bool(match[3]), match[1]))
    return gates


def check_gates(comparison: Comparison, gates: Sequence[Gate], min_count: int = MIN_COUNT) -> list[Check]:
    return [check for gate in gates for check in _checks(comparison, gate, min_count)]


def check_ap_drop(change: float, limit: float) -> Check:
    return Check(f"--max-ap-drop {limit:g}", None, None, None, change >= -limit - 1e-12, change)


def _checks(comparison: Comparison, gate: Gate, min_count: int) -> Iterator[Check]:
    if gate.kind == "reshaped" and not comparison.shapes and comparison.counts["matched"]:
        raise UsageError(
            f"{gate.text} could never be missed, since A and B have no masks, keypoints or rotated boxes in common"
        )
    differences = (*SERIOUS, *HARMLESS) if comparison.strict else SERIOUS
    kinds = [kind.word for kind in differences] if gate.kind == "changed" else [gate.kind]

    def check(label: str | None, row: Mapping[str, str | int]) -> Check:
        count, of = sum(int(row.get(kind, 0)) for kind in kinds), int(row.get("a", 0))
        return Check(
            gate.text, label, count, of, count * 100 <= gate.limit * of + 1e-9 if gate.percent else count <= gate.limit
        )

    if gate.label is None:
        yield check(None, comparison.counts | {"a": len(comparison.above[0])})
        return
    rows = {str(row["label"]): row for row in by_class(comparison)}
    if gate.label == EACH_CLASS:
        checks = [check(label, row) for label, row in rows.items()] or [check(None, {"a": len(comparison.above[0])})]
        yield from _worst_classes(checks, gate, min_count)
        return
    names = comparison.aligned.class_names
    label = next((name for name in names if canonical_label(name) == canonical_label(gate.label)), None)
    if label is None:
        raise UsageError(f"{gate.text}: neither side has a class {gate.label!r}{suggestion(gate.label, names)}")
    yield check(label, rows.get(label, {}))


def _worst_classes(checks: list[Check], gate: Gate, min_count: int) -> list[Check]:
    """Return the classes that miss the gate, or else the nearest one. A share says little of a box or two."""
    worst = sorted(checks, key=lambda check: -(check.count or 0) / ((check.of or 1) if gate.percent else 1))
    fewest = min_count if gate.percent and gate.limit else 0
    spared = {str(check.label): check for check in worst if not check.passed and (check.count or 0) < fewest}
    judged = [check for check in worst if check.label not in spared]
    nearest = [*judged, *spared.values()][0]
    *shown, last = [check for check in judged if not check.passed] or [replace(nearest, passed=True)]
    return [*shown, replace(last, spared=tuple(spared))]


def verdict_lines(comparison: Comparison, checks: Sequence[Check]) -> list[str]:
    """Return PASS or FAIL with the reason, then the checks, the missed ones first. Without gates there is nothing."""
    if not checks:
        return []
    gates, missed = {check.gate for check in checks}, {check.gate for check in checks if not check.passed}
    reasons = [f"{len(missed)} of {counted(len(gates), 'gate')} missed"] * bool(missed)
    if troubled := sum(problem.differs for problem in comparison.problems):
        reasons.append(f"{counted(troubled, 'image')} missing, failed or of another size")
    headline = f"FAIL: {'; '.join(reasons)}" if reasons else "PASS: every gate holds"
    return [headline, *map(str, sorted(checks, key=lambda check: check.passed))]


def passes(comparison: Comparison, checks: Sequence[Check]) -> bool:
    """Tell whether a diff passes. Gates replace the verdict on boxes, but excuse no missing image."""
    if not checks:
        return comparison.same
    return all(check.passed for check in checks) and not any(problem.differs for problem in comparison.problems)
