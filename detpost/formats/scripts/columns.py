"""Name the columns of rows that have no header and no keys, such as [left, top, right, bottom, "dog", 0.9]."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from detpost.arrays import Floats
from detpost.formats.reading import NUMBER

_NUMBER = re.compile(f"{NUMBER.pattern}%?", re.I)


class Columns(NamedTuple):
    """Where each value stands in a row."""

    box: int  # the first of four
    score: int | None
    class_id: int | None
    name: int | None

    def row_of(self, cells: Sequence[Any]) -> dict[str, Any]:
        places = {"score": self.score, "class": self.class_id, "name": self.name}
        if self.class_id is None:
            places = {"score": self.score, "class": self.name}
        row = {key: cells[place] for key, place in places.items() if place is not None}
        return row | {"box": list(cells[self.box : self.box + 4])}

    def __str__(self) -> str:
        words = {self.box: "box", self.score: "score", self.class_id: "class", self.name: "name"}
        return " ".join(words[place] for place in sorted(place for place in words if place is not None))


def is_number(cell: Any) -> bool:
    return isinstance(cell, int | float) or (
        isinstance(cell, str) and bool(_NUMBER.fullmatch(cell.strip().replace(",", ".", 1)))
    )


def readings_of(rows: Sequence[Sequence[Any]], box_at: int | None = None) -> list[Columns]:
    """Return the ways to read rows of one length, the likeliest first. `box_at` is where brackets mark a box."""
    columns = list(zip(*rows, strict=True))
    # One faulty cell does not make a column one of names; it is refused when its row is read.
    numbers = {
        place: _values(cells) for place, cells in enumerate(columns) if 2 * sum(map(is_number, cells)) > len(cells)
    }
    texts = [place for place in range(len(columns)) if place not in numbers]
    if len(numbers) == 7 and 0 in numbers and not numbers[0].any():  # the index in a batch of one
        del numbers[0]
    if len(texts) > 1:
        return []
    name = texts[0] if texts else None
    readings = _placings(numbers, box_at, name, highest_score=1.01)
    # Whole numbers that are all 0 or 1 are more likely class ids than scores.
    scored = [reading for reading in readings if reading.score is not None and (numbers[reading.score] % 1).any()]
    if not readings:
        percentages = _placings(numbers, box_at, name, highest_score=100)
        return percentages if len(percentages) == 1 else []

    def oddness(reading: Columns) -> tuple[float, int, int]:
        """Class ids are smaller than coordinates, boxes end after they start, and the box usually comes first."""
        left, top, right, bottom = (numbers[reading.box + edge] for edge in range(4))
        highest_id = 0 if reading.class_id is None else numbers[reading.class_id].max()
        return float(highest_id), int(((right < left) | (bottom < top)).sum()), reading.box

    return sorted(scored or readings, key=oddness)


def _placings(numbers: dict[int, Floats], box_at: int | None, name: int | None, highest_score: float) -> list[Columns]:
    starts = [start for start in numbers if box_at in (None, start) and all(start + n in numbers for n in range(4))]
    starts = [start for start in starts if not _mixes_in_a_score([numbers[start + edge] for edge in range(4)])]
    return [Columns(start, *rest, name) for start in starts for rest in _score_and_class(numbers, start, highest_score)]


def _mixes_in_a_score(edges: list[Floats]) -> bool:
    """Tell whether one of these columns holds only fractions, over several rows, while another holds pixels."""
    has_fractions = any(len(edge) > 2 and ((edge > 0) & (edge < 1)).all() for edge in edges)
    return has_fractions and any(edge.max() > 2 for edge in edges)


def _values(cells: Sequence[Any]) -> Floats:
    return np.nan_to_num([_value(cell) for cell in cells])


def _value(cell: Any) -> float:
    """Return a cell's number, or 0 if it has none. Text may have a decimal comma, or be a percentage."""
    if not is_number(cell):
        return 0.0
    text = cell if isinstance(cell, str) else str(+cell)  # the plus turns a Boolean into a number
    text = text.strip().replace(",", ".")
    if text.endswith("%"):
        return float(text[:-1]) / 100
    return float(text)


def _score_and_class(numbers: dict[int, Floats], start: int, highest: float) -> Iterator[tuple[int | None, int | None]]:
    """Yield the places of the score and the class id among the numbers beside a box."""
    rest = [place for place in numbers if not start <= place < start + 4]
    scores = [place for place in rest if ((numbers[place] >= 0) & (numbers[place] <= highest)).all()]
    ids = [place for place in rest if not (numbers[place] % 1).any()]
    if not rest:
        yield None, None
    elif len(rest) == 1 and ids:
        yield None, rest[0]
    elif len(rest) == 1 and scores:
        yield rest[0], None
    elif len(rest) == 2:
        yield from ((score, class_id) for score in scores for class_id in ids if score != class_id)
