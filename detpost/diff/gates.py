"""Limits on how much may change, for CI."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from detpost.core.joining import canonical_label
from detpost.diff.changes import by_class
from detpost.diff.classify import HARMLESS, SERIOUS
from detpost.diff.compare import Comparison
from detpost.errors import UsageError, suggestion

EACH_CLASS = "*"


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
    count: int
    of: int
    passed: bool

    def __str__(self) -> str:
        share = f" ({self.count / self.of:.1%})" if self.of else ""
        where = "" if self.label is None else f" in {self.label}"
        return f"{'passed' if self.passed else 'MISSED'}: {self.gate}: {self.count:,} of {self.of:,}{share}{where}"


def parse_gates(given: Mapping[str, Sequence[str]]) -> list[Gate]:
    gates = []
    for kind, texts in given.items():
        for text in texts:
            match = re.fullmatch(r"(?:(.+)=)? *([0-9]{1,12}(?:\.[0-9]+)?|\.[0-9]+) *(%?)", text)
            if not match or not (match[3] or float(match[2]).is_integer()):
                raise UsageError(f"--max-{kind} takes a count or a percentage, as in 3, 1% or person=0, not {text!r}")
            gates.append(Gate(kind, f"--max-{kind} {text}", float(match[2]), bool(match[3]), match[1]))
    return gates


def check_gates(comparison: Comparison, gates: Sequence[Gate]) -> list[Check]:
    return [check for gate in gates for check in _checks(comparison, gate)]


def _checks(comparison: Comparison, gate: Gate) -> Iterator[Check]:
    counted = (*SERIOUS, *HARMLESS) if comparison.strict else SERIOUS
    kinds = [kind.word for kind in counted] if gate.kind == "changed" else [gate.kind]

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
        checks = [check(label, row) for label, row in rows.items()]
        worst = sorted(checks, key=lambda result: -result.count / (max(result.of, 1) if gate.percent else 1))
        yield from [result for result in worst if not result.passed] or worst[:1]
        return
    names = comparison.aligned.class_names
    label = next((name for name in names if canonical_label(name) == canonical_label(gate.label)), None)
    if label is None:
        raise UsageError(f"{gate.text}: neither side has a class {gate.label!r}{suggestion(gate.label, names)}")
    yield check(label, rows.get(label, {}))


def passes(comparison: Comparison, checks: Sequence[Check]) -> bool:
    """Tell whether a diff passes. Gates replace the verdict on boxes, but excuse no missing image."""
    if not checks:
        return comparison.same
    return all(check.passed for check in checks) and not any(problem.differs for problem in comparison.problems)
