"""The view of a diff: each change is an item.

Another threshold pairs the boxes anew, which only `classify` can do. So the slider has stops, each compared here.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from detpost.arrays import Ints
from detpost.core.local_paths import hide_local_paths
from detpost.core.record import Record
from detpost.data.box_table import rows_by_group
from detpost.data.image_pairs import Mismatch
from detpost.diff import changes, summary
from detpost.diff.classify import Kind, Outcome, classify
from detpost.diff.compare import Comparison
from detpost.diff.fixes import Judged
from detpost.diff.gates import GateResult, headline, passes
from detpost.diff.reshaped import with_reshaped
from detpost.diff.thresholds import choose_thresholds
from detpost.viewer.aligned import ImageMarks, images_in_order, priorities, size_fields
from detpost.viewer.model import ImageResults, Item, Mark, Page, Panel, Report, Section, Statement, Tone, shorten
from detpost.viewer.sources import SourceFinder

_STOPS = [step / 20 for step in range(1, 20)]
_NO_BOX = -1  # in a column of classes
_VERDICTS = {"regression": -1, "fix": 1}  # in their column, where other changes have 0


@dataclass(frozen=True, eq=False)
class _Changes:
    """The changes at all stops. The arrays have a row for each entry of the outcome."""

    outcome: Outcome
    above: Ints  # 1 if A's box is above the threshold, plus 2 if B's is
    stops: Ints  # a bit for each stop at which the entry exists
    own_stop: int  # the bit of the comparison's own threshold


def diff_page(
    comparison: Comparison,
    images: Path | None,
    gates: Sequence[GateResult],
    truth_lines: Sequence[str],
    judged: Sequence[Judged],
    local_paths: Sequence[Path],
) -> Page:
    """Images are looked for in `images`, then in the sides' folders. `judged` are the fixes and regressions."""
    paths = [*summary.input_paths(comparison), *local_paths]
    aligned, rules = comparison.aligned, comparison.rules
    stops = _stops(comparison)
    settings = {
        "hasScores": any(side.coverage.has_scores for side in aligned.sides),
        "comparesScores": rules.compares_scores,
        "start": rules.threshold,
        "stops": stops,
        "byClass": list(rules.by_class.items()),
        "counted": [kind.word for kind in comparison.differing_kinds],
        "measure": changes.shape_measure(comparison) if comparison.shapes else None,
        "sides": [shorten(hide_local_paths(str(side.path), paths), 60) for side in aligned.sides],
        "statistics": changes.statistics(comparison),
    }
    panel = Panel(
        view="diff",
        title="Images",
        entries=_entries(comparison, _changes_at(comparison, stops), judged),
        count=len(aligned.pairs) + sum(problem.code is not Mismatch.OTHER_SIZE for problem in aligned.problems),
        finder=SourceFinder(aligned.sides, images),
        kinds=[kind.word for kind in Kind],
        names=dict(enumerate(aligned.class_names)),
        columns=["stops", "above", "classesB", "scoresA", "scoresB", "verdicts"],
        settings=settings,
    )
    return Page(_report(comparison, gates, truth_lines, paths), [panel], paths)


def _report(
    comparison: Comparison, gates: Sequence[GateResult], truth_lines: Sequence[str], paths: Sequence[Path]
) -> Report:
    lines = [Statement(summary.verdict(comparison), _tone(comparison.same, comparison.differs))]
    if gates:
        has_failed = any(gate.missed for gate in gates) or comparison.unequal_images > 0
        gate_lines = [
            Statement(str(gate), _tone(gate.passed, bool(gate.missed))) for gate in summary.worst_first(gates)
        ]
        verdict = Statement(headline(comparison, gates), _tone(passes(comparison, gates), has_failed))
        lines = [verdict, *gate_lines, Statement(summary.verdict(comparison))]
    lines += map(Statement, truth_lines)
    a, b = comparison.aligned.sides
    facts = [f"A: {a.path} ({a.format})", f"B: {b.path} ({b.format})", summary.scope(comparison)]
    sections = [
        Section("Warnings", comparison.warnings, Tone.UNSURE),
        Section("Settings that differ", summary.settings_lines(comparison)),
        Section("Notes", comparison.notes),
    ]
    report = Report("diff", lines[0], facts, lines[1:], sections).without_paths(paths)
    # Causes name no file. Their formulas and tensor names only look like paths.
    causes = Section("Cause", summary.cause_lines(comparison), Tone.BAD if comparison.causes else Tone.PLAIN, True)
    return replace(report, sections=[report.sections[0], causes, *report.sections[1:]])


def _tone(has_passed: bool, has_failed: bool) -> Tone:
    if has_passed:
        return Tone.GOOD
    return Tone.BAD if has_failed else Tone.UNSURE


def _stops(comparison: Comparison) -> list[float | None]:
    """Return the comparison's own threshold, which None may stand for, and the others that --conf could apply."""
    aligned, own = comparison.aligned, comparison.rules.threshold
    if not any(side.coverage.has_scores for side in aligned.sides):
        return [own]

    def is_recorded(conf: float) -> bool:
        chosen = choose_thresholds(aligned, replace(comparison.rules, threshold=conf, by_class={}), ())
        return chosen.rules.threshold == conf and not chosen.gaps

    if own is None:
        return [None, *filter(is_recorded, _STOPS)]
    lower = [conf for conf in _STOPS if conf < own and is_recorded(conf)]
    return [*lower, own, *(conf for conf in _STOPS if conf > own)]


def _changes_at(comparison: Comparison, stops: Sequence[float | None]) -> _Changes:
    a, b = comparison.aligned.tables
    parts = []
    for place, conf in enumerate(stops):
        rules = replace(comparison.rules, threshold=conf)
        outcome = comparison.box_outcome if conf == comparison.rules.threshold else classify(a, b, rules)
        a_above, b_above = np.append(rules.above(a, 0), False), np.append(rules.above(b, 1), False)
        above = a_above[outcome.a] + 2 * b_above[outcome.b]
        stop = np.full(len(above), 1 << place)
        parts.append((outcome.kinds, outcome.a, outcome.b, outcome.iou, outcome.matched, above, stop))
    kinds, a_rows, b_rows, iou, matched, above, stop = map(np.concatenate, zip(*parts, strict=True))
    keys = np.ravel_multi_index((a_rows + 1, b_rows + 1, kinds, above), (len(a) + 1, len(b) + 1, len(Kind), 4))
    _, firsts, places = np.unique(keys, return_index=True, return_inverse=True)
    joined = Outcome(kinds[firsts], a_rows[firsts], b_rows[firsts], iou[firsts], matched[firsts])
    joined = with_reshaped(a, b, comparison.aligned.sizes, comparison.rules, joined)
    own_stop = 1 << stops.index(comparison.rules.threshold)
    return _Changes(joined, above[firsts], np.bincount(places, stop).astype(int), own_stop)


def _entries(comparison: Comparison, found: _Changes, judged: Sequence[Judged]) -> Iterator[ImageResults]:
    aligned = comparison.aligned
    by_image = rows_by_group(found.outcome.column("image", *aligned.tables), len(aligned.pairs))
    ranks = _priorities(comparison)
    judged_by_rows = {change.rows: change for change in judged}
    other_sizes = {problem.title: problem.what for problem in aligned.problems if problem.code is Mismatch.OTHER_SIZE}
    for image in images_in_order(aligned):
        records = aligned.pairs[image]
        items = list(_items(comparison, found, by_image[image], ImageMarks(aligned, image), judged_by_rows))
        items.sort(key=lambda item: (item.kind == Kind.UNCHANGED, -item.score))
        fields = size_fields(aligned, image) | {"mismatch": other_sizes.get(records[0].title)}
        yield ImageResults(aligned.named_record(image), records, items, priority=ranks[image], fields=fields)
    yield from _uncompared_entries(comparison)


def _uncompared_entries(comparison: Comparison) -> Iterator[ImageResults]:
    problems = [problem for problem in comparison.aligned.problems if problem.code is not Mismatch.OTHER_SIZE]
    if not problems:
        return
    keys = {record.title: (record.image, record.frame) for side in (comparison.a, comparison.b) for record in side}
    for problem in problems:
        image, frame = keys.get(problem.title, (problem.title, None))
        record = Record(image, frame=frame)
        yield ImageResults(record, [record, record], [], error=problem.what)


def _priorities(comparison: Comparison) -> list[int]:
    counts = np.isin(comparison.outcome.kinds, comparison.differing_kinds)
    scores = changes.confidences(comparison)
    images, classes = comparison.column("image"), comparison.column("classes")
    return priorities(images[counts], classes[counts], scores[counts], len(comparison.aligned.pairs))


def _items(
    comparison: Comparison,
    found: _Changes,
    entries: Ints,
    image_marks: ImageMarks,
    judged_by_rows: Mapping[tuple[int, int], Judged],
) -> Iterator[Item]:
    outcome, tables = found.outcome, comparison.aligned.tables
    similarities = outcome.iou if outcome.similarity is None else outcome.similarity
    columns = outcome.kinds, outcome.a, outcome.b, outcome.iou, similarities, found.above, found.stops
    for kind, a_row, b_row, iou, similarity, above, stops in zip(
        *(column[entries].tolist() for column in columns), strict=True
    ):
        marks: list[Mark] = []
        scores = [0.0, 0.0]
        judged = judged_by_rows.get((a_row, b_row)) if stops & found.own_stop else None
        for side, row in enumerate((a_row, b_row)):
            if row < 0:
                continue
            details = _overlap_details(kind, iou, similarity) if side else {}
            if not above & (1 << side):
                details["below"] = True
            if judged is not None and not marks:
                details["judged"] = f"{judged.verdict}: {judged.what}"
            shapes = {name: stack[row] for name, stack in tables[side].shapes.items()}
            marks.append(image_marks.of(side, row, details, shapes))
            scores[side] = round(marks[-1].score or 0, 3)
        class_in_b = _NO_BOX if b_row < 0 else marks[-1].class_id
        verdict = 0 if judged is None else _VERDICTS[judged.verdict]
        yield Item(kind, marks[0].class_id, max(scores), marks, [stops, above, class_in_b, *scores, verdict])


def _overlap_details(kind: int, iou: float, similarity: float) -> dict[str, Any]:
    if kind == Kind.RESHAPED:
        return {"similarity": round(similarity, 2)}
    if iou and kind in (Kind.MOVED, Kind.SWAPPED):
        return {"iou": round(iou, 2)}
    return {}
