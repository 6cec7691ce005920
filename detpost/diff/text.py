"""A diff for a terminal, and for a pull request."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

from detpost.core.boxes import EDGES
from detpost.core.local_paths import hide_local_paths
from detpost.core.text import aligned_table, counted, escape
from detpost.diff import summary
from detpost.diff.changes import Change, ChangedBox, by_class, image_changes, ranked_images
from detpost.diff.classify import HARMLESS, SERIOUS, Kind
from detpost.diff.compare import Comparison
from detpost.diff.gates import GateResult, headline
from detpost.runs.report import box_line

_MOST_CLASSES = 15
_MOST_LINES_AN_IMAGE = 40

Emphasis: TypeAlias = Literal["heading", "bad", "added", "changed", "cause"]


class DiffLine(NamedTuple):
    text: str
    emphasis: Emphasis | None = None


def text_lines(
    comparison: Comparison, gates: Sequence[GateResult], most_images: int | None, truth: Sequence[str] = ()
) -> list[DiffLine]:
    """Return the report's lines. `most_images` of None lists everything, and `truth` has the ground truth's lines."""
    gate_block = [DiffLine(str(gate), None if gate.passed else "bad") for gate in summary.worst_first(gates)]
    if gates:
        gate_block.insert(0, DiffLine(headline(comparison, gates), "heading"))
    sides = [f"{name}: {side.path} ({side.format})" for name, side in zip("AB", comparison.aligned.sides, strict=True)]
    verdict_block = [DiffLine(summary.verdict(comparison), "heading"), DiffLine(summary.scope(comparison))]
    cause_block = [DiffLine(line, "cause" if comparison.causes else None) for line in summary.cause_lines(comparison)]
    if comparison.replay is None:  # or else it answers what was asked, and comes first
        verdict_block += cause_block
        cause_block = []
    rows, more_classes = class_rows(comparison, None if most_images is None else _MOST_CLASSES)
    blocks = [
        gate_block,
        cause_block,
        _plain([*sides, *summary.settings_lines(comparison), *(f"note: {note}" for note in comparison.notes)]),
        verdict_block,
        _plain(truth),
        _plain([*aligned_table(rows), *more_classes]),
        _plain(summary.statistics_lines(comparison)),
        list(_change_lines(comparison, most_images)),
    ]
    lines: list[DiffLine] = []
    for block in filter(None, blocks):
        if lines:
            lines.append(DiffLine(""))
        lines += [DiffLine(escape(line.text), line.emphasis) for line in block]
    return lines


def _plain(texts: Iterable[str]) -> list[DiffLine]:
    return [DiffLine(text) for text in texts]


def markdown(
    comparison: Comparison,
    gates: Sequence[GateResult],
    most_images: int | None,
    truth: Sequence[str] = (),
    local_paths: Sequence[Path] = (),
) -> str:
    """Return the summary for a pull request. It shows no folder of `local_paths` or of the sides."""
    paths = [*summary.input_paths(comparison), *local_paths]

    def hidden(lines: Iterable[str]) -> list[str]:
        return [hide_local_paths(line, paths) for line in lines]

    facts = [
        "A: {}; B: {}".format(*hidden(str(side.path) for side in comparison.aligned.sides)),
        summary.scope(comparison),
        *hidden(summary.settings_lines(comparison)),
        *summary.cause_lines(comparison),
        *hidden([*comparison.warnings, *comparison.notes]),
    ]
    gate_lines = hidden(summary.gate_lines(comparison, gates))
    rows, more_classes = class_rows(comparison, _MOST_CLASSES)
    blocks = [
        [f"## {_literal(line)}" for line in gate_lines[:1]],
        _bullets(gate_lines[1:]),
        [f"### detpost diff: {_literal(hide_local_paths(summary.verdict(comparison), paths))}"],
        _bullets(facts),
        _bullets(hidden(line for line in truth if not _is_indented(line))),
        _fenced(hidden(line.strip() for line in truth if _is_indented(line)), "text"),
        _markdown_table(rows),
        more_classes,
        _fenced(summary.statistics_lines(comparison), "text"),
    ]
    changes = hidden(text for text, _ in _change_lines(comparison, most_images))
    if changes:
        blocks += [["<details><summary>Changed boxes</summary>"], _fenced(changes, "diff"), ["</details>"]]
    return "\n\n".join("\n".join(block) for block in blocks if block) + "\n"


def _is_indented(line: str) -> bool:
    return line != line.lstrip(" ")


def _bullets(lines: Iterable[str]) -> list[str]:
    return [f"{'  -' if _is_indented(line) else '-'} {_literal(line.strip())}" for line in lines]


def _markdown_table(rows: list[list[str]]) -> list[str]:
    if not rows:
        return []
    heading, *body = ("| " + " | ".join(map(_literal, row)) + " |" for row in rows)
    return [heading, "|---" + "|--:" * (len(rows[0]) - 1) + "|", *body]


def _literal(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|~&#@$!]", lambda found: f"&#{ord(found[0])};", escape(text))


def _fenced(lines: Sequence[str], language: str) -> list[str]:
    if not lines:
        return []
    lines = [escape(line) for line in lines]
    fence = "`" * max([3, *(len(run) + 1 for line in lines for run in re.findall("`+", line))])
    return [fence + language, *lines, fence]


def class_rows(comparison: Comparison, most: int | None) -> tuple[list[list[str]], list[str]]:
    """Return the table of classes with its heading, and a line on those that were left out, if any."""
    classes = by_class(comparison)
    if not classes:
        return [], []
    kinds = [kind.word for kind in (*SERIOUS, *HARMLESS) if comparison.counts[kind.word]]
    rows = [["class", "A", "B", *kinds]]
    for row in classes[:most]:
        rows.append([escape(str(row["label"])), *(f"{row[key]:,}" if row[key] else "." for key in ("a", "b", *kinds))])
    if most is not None and len(classes) > most:
        return rows, [f"... and {counted(len(classes) - most, 'more class', 'more classes')}"]
    return rows, []


def _change_lines(comparison: Comparison, most_images: int | None) -> Iterator[DiffLine]:
    problems = comparison.problems
    for problem in problems[:most_images]:
        yield DiffLine(f"== {problem.title}", "heading")
        yield DiffLine(f"! {problem.what}", "bad")
    if most_images is not None and len(problems) > most_images:
        yield DiffLine(f"... and {counted(len(problems) - most_images, 'more such image')} (--all lists them)")

    images = ranked_images(comparison)
    for image in image_changes(comparison, images[:most_images]):
        size = " {}x{}".format(*image.size_wh) if image.size_wh else ""
        yield DiffLine(f"== {image.a.title}{size}", "heading")
        changes = [change for change in image.changes if change.kind in comparison.differing_kinds]
        shown = changes if most_images is None else changes[:_MOST_LINES_AN_IMAGE]
        for change in shown:
            yield _change_line(change, comparison.rules.compares_scores)
        if len(changes) > len(shown):
            yield DiffLine(f"... and {counted(len(changes) - len(shown), 'more box', 'more boxes')}")
    if most_images is not None and len(images) > most_images:
        yield DiffLine(f"... and {counted(len(images) - most_images, 'more changed image')} (--all lists them)")


def _change_line(change: Change, has_scores: bool) -> DiffLine:
    a, b = change.a, change.b
    if a is not None and (b is None or change.kind is Kind.LOST):
        return DiffLine(f"- {_box_line(a)}{_lone_remarks(change, b, 'B')}", "bad")
    assert b is not None
    if a is None or change.kind is Kind.GAINED:
        return DiffLine(f"+ {_box_line(b)}{_lone_remarks(change, a, 'A')}", "added")

    before = []
    if a.label != b.label:
        before.append(f"{a.label}: {a.score:.0%}")
    elif has_scores and f"{a.score:.0%}" != f"{b.score:.0%}":
        before.append(f"{a.score:.0%}")
    if change.kind not in (Kind.RESCORED, Kind.RESHAPED):
        edges = zip(EDGES, a.box, b.box, strict=True)
        before += [f"{name} {round(old)}" for name, old, new in edges if abs(new - old) > 2]
    remarks = [change.kind.word]
    if change.reshaping:
        remarks.append(change.reshaping)
    if before:
        remarks.append(f"was {', '.join(before)}")
    return DiffLine(f"~ {_box_line(b)}  [{', '.join(remarks)}]", "changed")


def _lone_remarks(change: Change, partner: ChangedBox | None, partner_side: str) -> str:
    """Remark on a box that only one side has above the threshold."""
    remarks = []
    if change.kind in HARMLESS:
        remarks.append(change.kind.word)
    if change.duplicate:
        remarks.append("duplicate")
    if partner is not None:
        remarks.append(f"{partner.score:.0%} in {partner_side}")
    return f"  [{', '.join(remarks)}]" if remarks else ""


def _box_line(box: ChangedBox) -> str:
    return box_line(box.label, box.score, box.box)
