"""A count's groups as JSON, as CSV and as a table. Each is streamed."""

import json
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from detpost.core import csv_text as csv
from detpost.core.iterators import in_batches
from detpost.core.text import escape
from detpost.jobs.count.question import Question
from detpost.jobs.count.subtotals import Group, Subtotal

_ROWS_AT_ONCE = 1000


class Layout:
    """The columns and values that answer a question."""

    def __init__(self, question: Question) -> None:
        by = question.by
        self._is_by_class = not by
        self._has_directions = bool(question.lines)
        self._name_columns = list(by or ["class"])
        self._count_columns = ["forward", "backward"] if question.lines else [question.unit]
        self._is_by_source = question.is_by_file or "event" in by
        self._is_by_file = question.is_by_file
        self._has_images = not question.is_by_file if by else question.unit == "boxes"
        # Further columns of the CSV, which are fields of a subtotal.
        wanted = {"time": "frame" in by, "taken": "event" in by, "images": self._has_images, "failed": bool(by)}
        self._details = [name for name, is_wanted in wanted.items() if is_wanted]

    def _is_unknown(self, subtotal: Subtotal) -> bool:
        """Tell whether a count of 0 would be a guess, as for a video that failed in part."""
        if subtotal.counts:
            return False
        return not subtotal.images or subtotal.is_partial or (self._is_by_source and subtotal.failed > 0)

    def _ranked(self, subtotal: Subtotal) -> list[tuple[Any, ...]]:
        """Return each label with its count, or with its crossings forward and backward."""
        if not self._has_directions:
            return subtotal.ranked()
        backward = subtotal.backward or {}
        return [(label, count - backward.get(label, 0), backward.get(label, 0)) for label, count in subtotal.ranked()]

    def _value(self, subtotal: Subtotal) -> dict[str, Any] | None:
        if self._has_directions:
            ranked = self._ranked(subtotal)
            value: dict[str, Any] = {label: {"forward": ahead, "backward": back} for label, ahead, back in ranked}
        else:
            value = dict(subtotal.ranked())
        return None if self._is_unknown(subtotal) else value

    def items(self, groups: Iterable[Group]) -> Iterator[tuple[str, Any]]:
        """Yield the keys and values of the JSON object."""
        if self._is_by_class:
            for _, subtotal in groups:
                yield from (self._value(subtotal) or {}).items()
        elif len(self._name_columns) == 1:
            yield from ((name, self._value(subtotal)) for (name,), subtotal in groups)
        else:
            for outermost, members in groupby(groups, lambda group: group[0][0]):
                yield outermost, self._nested(members)

    def _nested(self, groups: Iterable[Group]) -> dict[str, Any]:
        tree: dict[str, Any] = {}
        for (_, *between, innermost), subtotal in groups:
            branch = tree
            for name in between:
                branch = branch.setdefault(name, {})
            branch[innermost] = self._value(subtotal)
        return tree

    def json_text(self, groups: Iterable[Group]) -> Iterator[str]:
        before = "{\n"
        for items in in_batches(self.items(groups), _ROWS_AT_ONCE):
            yield before + ",\n".join([f" {json.dumps(name)}: {json.dumps(value)}" for name, value in items])
            before = ",\n"
        yield "{}\n" if before == "{\n" else "\n}\n"

    def csv_text(self, groups: Iterable[Group]) -> Iterator[str]:
        """Yield a row for each class of each group, and one without a class for a group that has nothing."""
        names = [] if self._is_by_class else self._name_columns
        yield from csv.csv_text([*names, "class", *self._count_columns, *self._details], [])
        for batch in in_batches(groups, _ROWS_AT_ONCE):
            yield "".join(map(self._csv_rows, batch))

    def _csv_rows(self, group: Group) -> str:
        names, subtotal = group
        before = "" if self._is_by_class else csv.cells(names) + ","
        details = [getattr(subtotal, name) for name in self._details]
        after = f",{csv.cells(details)}\r\n" if details else "\r\n"
        nothing = None if self._is_unknown(subtotal) else 0
        rows = self._ranked(subtotal) or [(None, *(nothing for _ in self._count_columns))]
        return "".join([before + csv.repeated_cells(row) + after for row in rows])

    def table_rows(self, groups: Iterable[Group]) -> Iterator[list[str]]:
        heading = [*self._name_columns, *self._count_columns]
        if self._has_images:
            heading.append("images")
        yield heading if self._is_by_class else [*heading, "classes"]
        for names, subtotal in groups:
            row = [*map(escape, names), *self._totals(subtotal)]
            if self._has_images:
                row.append(f"{subtotal.images:,}")
            if not self._is_by_class:
                row.append(self._classes_cell(subtotal))
            yield row

    def _totals(self, subtotal: Subtotal) -> list[str]:
        if self._is_unknown(subtotal):
            return ["-" for _ in self._count_columns]
        total = subtotal.events or sum(subtotal.counts.values())
        if not self._has_directions:
            return [f"{total:,}"]
        backward = sum(row[2] for row in self._ranked(subtotal))
        return [f"{total - backward:,}", f"{backward:,}"]

    def _classes_cell(self, subtotal: Subtotal) -> str:
        if self._has_directions:
            words = [f"{label} {forward:,}/{backward:,}" for label, forward, backward in self._ranked(subtotal)]
        else:
            words = [f"{label} {count:,}" for label, count in subtotal.ranked()]
        if subtotal.failed:
            words.append("(failed)" if self._is_by_file else f"({subtotal.failed:,} failed)")
        if subtotal.is_partial:
            words.append("(incomplete)")
        return escape(", ".join(words))

    def table_text(self, groups: Iterable[Group]) -> Iterator[str]:
        """Align the table a page at a time, so that it need not be held: names to the left, numbers to the right."""
        for rows in in_batches(self.table_rows(groups), _ROWS_AT_ONCE):
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            cells = [f"{{:>{width}}}" for width in widths]
            cells[: len(self._name_columns)] = [f"{{:<{width}}}" for width in widths[: len(self._name_columns)]]
            if not self._is_by_class:
                cells[-1] = "{}"
            template = "  ".join(cells)
            yield "".join([template.format(*row).rstrip() + "\n" for row in rows])
