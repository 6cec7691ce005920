"""A comparison as people read it: by image and by class."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from detpost.arrays import Bools, Floats, Ints
from detpost.core.boxes import areas, shared_areas
from detpost.core.record import Record
from detpost.data.box_table import BoxTable, overlapping, rows_by_group
from detpost.diff.classify import HARMLESS, SERIOUS, Kind
from detpost.diff.compare import Comparison
from detpost.shapes.table import SHAPES

_WEIGHTS = {
    Kind.LOST: 1,
    Kind.GAINED: 1,
    Kind.RELABELLED: 1,
    Kind.MOVED: 0.5,
    Kind.RESHAPED: 0.5,
    Kind.RESCORED: 0.4,
    Kind.FLICKER: 0.01,
    Kind.SWAPPED: 0.01,
}


@dataclass(frozen=True)
class ChangedBox:
    label: str
    score: float
    box: tuple[float, ...]


@dataclass(frozen=True)
class Change:
    kind: Kind
    a: ChangedBox | None  # for a gained box or flicker, this may be a box below the threshold
    b: ChangedBox | None
    iou: float
    duplicate: bool  # a lost or gained box that holds, or lies in, a matched box of its class
    reshaping: str  # how similar a reshaped pair's shapes are, in words

    @property
    def boxes(self) -> list[ChangedBox]:
        return [box for box in (self.a, self.b) if box is not None]


@dataclass(frozen=True)
class ImageChanges:
    a: Record
    b: Record
    size_wh: tuple[int, int] | None
    changes: list[Change]  # unchanged boxes too, by left edge


def duplicates(comparison: Comparison) -> Bools:
    """Mark the lost or gained boxes that hold, or lie in, a matched box of their class."""
    outcome = comparison.outcome
    is_duplicate = np.zeros(len(outcome.kinds), bool)

    def mark(table: BoxTable, rows: Ints, kind: Kind) -> None:
        entries = np.flatnonzero(outcome.kinds == kind)
        entries = entries[np.argsort(rows[entries])]
        lone, matched = table[rows[entries]], table[np.sort(rows[outcome.matched])]
        i, j, _ = overlapping(lone, matched, 0.1)
        smaller_area = np.minimum(areas(lone.boxes[i]), areas(matched.boxes[j]))
        is_nested = shared_areas(lone.boxes[i], matched.boxes[j]) >= 0.85 * smaller_area
        is_duplicate[entries[i[is_nested & (lone.classes[i] == matched.classes[j])]]] = True

    mark(comparison.aligned.tables[0], outcome.a, Kind.LOST)
    mark(comparison.aligned.tables[1], outcome.b, Kind.GAINED)
    return is_duplicate


def confidences(comparison: Comparison) -> Floats:
    """Return the higher score of each entry of the outcome: a confident box weighs more than a faint one."""
    outcome = comparison.outcome
    a, b = comparison.aligned.tables
    scores: Floats = np.maximum(np.append(a.scores, 0)[outcome.a], np.append(b.scores, 0)[outcome.b])
    return scores.clip(0.01, 1)


def ranked_images(comparison: Comparison) -> Ints:
    """Return the images with a change that counts, the worst first."""
    by_kind = np.array([_WEIGHTS[kind] if kind in comparison.differing_kinds else 0 for kind in Kind])
    weights = by_kind[comparison.outcome.kinds] * confidences(comparison)
    badness = np.bincount(comparison.column("image"), weights, len(comparison.aligned.pairs))
    return np.argsort(-badness.round(9), kind="stable")[: np.count_nonzero(badness)]


def image_changes(comparison: Comparison, images: Ints) -> Iterator[ImageChanges]:
    aligned = comparison.aligned
    is_duplicate = duplicates(comparison)
    entries = rows_by_group(comparison.column("image"), len(aligned.pairs))
    for image in images.tolist():
        changes = [_change(comparison, entry, bool(is_duplicate[entry])) for entry in entries[image].tolist()]
        changes.sort(key=lambda change: [box.box for box in change.boxes])
        width, height = aligned.sizes[image]
        size_wh = None if np.isnan(width) else (int(width), int(height))
        a, b = aligned.pairs[image]
        yield ImageChanges(a, b, size_wh, changes)


def _change(comparison: Comparison, entry: int, is_duplicate: bool) -> Change:
    outcome = comparison.outcome
    kind = Kind(outcome.kinds[entry])
    reshaping = ""
    if kind is Kind.RESHAPED and outcome.similarity is not None:
        reshaping = f"{shape_measure(comparison)} {outcome.similarity[entry]:.2f}"
    a = _box(comparison, 0, outcome.a[entry])
    b = _box(comparison, 1, outcome.b[entry])
    return Change(kind, a, b, outcome.iou[entry], is_duplicate, reshaping)


def _box(comparison: Comparison, side: int, row: int) -> ChangedBox | None:
    if row < 0:
        return None
    table = comparison.aligned.tables[side]
    label = comparison.aligned.class_names[table.classes[row]]
    return ChangedBox(label, float(table.scores[row]), tuple(table.boxes[row].tolist()))


def shape_measure(comparison: Comparison) -> str:
    return SHAPES[comparison.shapes[0]].measure if len(comparison.shapes) == 1 else "shape similarity"


def by_class(comparison: Comparison) -> list[dict[str, str | int]]:
    """Return for each class that occurs its "label", its boxes in "a" and "b", and its changes; the worst first."""
    names = comparison.aligned.class_names
    a, b = comparison.above
    entry_classes = comparison.column("classes")
    columns = {"a": np.bincount(a.classes, minlength=len(names)), "b": np.bincount(b.classes, minlength=len(names))}
    for kind in (*SERIOUS, *HARMLESS):
        columns[kind.word] = np.bincount(entry_classes[comparison.outcome.kinds == kind], minlength=len(names))
    serious = np.sum([columns[kind.word] for kind in SERIOUS], axis=0)
    return [
        {"label": names[index]} | {key: int(column[index]) for key, column in columns.items()}
        for index in np.lexsort((-columns["a"], -serious)).tolist()
        if columns["a"][index] or columns["b"][index]
    ]


def statistics(comparison: Comparison) -> dict[str, dict[str, float] | None]:
    """Describe the matched pairs: B's score minus A's, IoU, an edge's largest shift and the shapes' similarity."""
    outcome = comparison.outcome
    a, b = outcome.matched_rows(*(table.without_shapes() for table in comparison.aligned.tables))
    similarity = outcome.similarity
    return {
        "score_drift": _spread(b.scores - a.scores) if comparison.rules.compares_scores else None,
        "overlap": _spread(outcome.iou[outcome.matched]),
        "shift": _spread(np.abs(b.boxes - a.boxes).max(axis=1, initial=0)),
        "shape_likeness": None if similarity is None else _spread(similarity[~np.isnan(similarity)]),
    }


def _spread(values: Floats) -> dict[str, float] | None:
    if not len(values):
        return None
    p10, p50, p90 = np.percentile(values, [10, 50, 90])
    figures = {"p10": p10, "p50": p50, "p90": p90, "min": values.min(), "mean": values.mean(), "max": values.max()}
    return {key: round(float(value), 4) + 0.0 for key, value in figures.items()}  # adding 0.0 turns -0.0 into 0.0
