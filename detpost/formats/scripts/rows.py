"""Gather a script's rows: the images that they name, and each box's numbers, class and shapes as written."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from detpost.core.documents import MAX_ID
from detpost.core.record import Record
from detpost.core.suffixes import is_image
from detpost.core.text import first_few, tidy_label
from detpost.data.coverage import Guess
from detpost.errors import FormatError
from detpost.formats.building import blank_record
from detpost.formats.reading import ReadRequest, parse_number
from detpost.formats.scripts.columns import readings_of
from detpost.formats.scripts.fields import Fields, fields_of, role_of
from detpost.formats.scripts.ultralytics import geometry_in
from detpost.shapes.geometry import NO_GEOMETRY, Geometry, bounds

_NULLS = {"", "nan", "none", "null", "na", "n/a", "<na>", "-", "[]"}
# What str() makes of NumPy's and PyTorch's values.
_WRAPPERS = re.compile(r"(?:np\.\w+|array|tensor)\(|, *(?:device|dtype)=[^,)]*|[][()]")
_KEYED = re.compile(r"""["'](\w+)["']\s*:\s*([^,}]+)""")
WHOLE_NUMBER = re.compile(r"(0|[1-9][0-9]{0,8})(?:[.,]0*)?")


def is_null(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip().lower() in _NULLS
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))


def flattened(value: Any) -> list[Any]:
    """Return a value's cells, from lists up to two deep."""
    parts = value if isinstance(value, list) else [value]
    return [cell for part in parts for cell in (part if isinstance(part, list) else [part])]


def _bare(text: str) -> str:
    return _WRAPPERS.sub(" ", text).strip() if text.endswith((")", "]")) else text


def _class_keys(row: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the keys that tell a box's class. A "name" may be that of the image."""
    roles = fields_of(row).roles
    names = [key for key in roles.get("name", ()) if not is_image(str(row[key]).strip())]
    return *roles.get("id", ()), *roles.get("class", ()), *names


class _Layout(NamedTuple):
    """What every box must share with the first."""

    form: str | None
    has_score: bool
    class_keys: tuple[str, ...]


class _BareRow(NamedTuple):
    cells: list[Any]
    box_at: int | None  # where brackets mark the box
    image: int
    place: str


class Rows:
    """Gathers images and boxes. `place` names a line or an entry for errors."""

    def __init__(self, request: ReadRequest) -> None:
        self.request, self.path, self.notes = request, request.path, request.notes
        self.decimal_commas = False  # so that 1,234 is no thousand
        self.exported = False  # by detpost, so that nothing needs judging
        self.blanks: list[Record] = []
        self.numbers: list[list[float]] = []  # image, box, score, and a size that may be the image's or the box's
        self.classes: list[tuple[str, ...]] = []
        self.geometry: list[Geometry] = []
        # Of the first box:
        self.layout = _Layout(None, True, ())
        self.fields = fields_of(())
        self.first_place = ""
        self._bare_rows: list[_BareRow] = []
        self._file = request.path
        self._earlier = 0  # the number of images in the files before it
        self._places: dict[tuple[str, float], int] = {}

    @property
    def image_count(self) -> int:
        return len(self.blanks)

    def name_of(self, image: int) -> str:
        return self.blanks[image].image

    def next_file(self, file: Path) -> None:
        self._file, self._earlier = file, len(self.blanks)

    def image(self, name: str, frame: int | None = None) -> int:
        """Return an image's index, listing it if it is new."""
        name = name.replace("\\", "/").removeprefix("./")
        blank = blank_record(name) if frame is None else Record(name, frame=frame)
        index = self._places.setdefault(blank.key, len(self.blanks))
        if index == len(self.blanks):
            self.blanks.append(blank)
        elif index < self._earlier:
            raise FormatError(f"{self._file} and another file both have {blank.title}; name the results file itself")
        return index

    def image_of(self, row: Mapping[str, Any], place: str, outer: int | None = None) -> int | None:
        """Return the image that holds a row (`outer`) or that it names, and note what the row tells of it."""
        fields = fields_of(row)
        name = self._image_name(row, fields, any_column=outer is None and self._file == self.path)
        frame = self._whole(row, fields.name("frame"), place) if self.exported or not is_image(name) else None
        if outer is not None:
            holder = self.name_of(outer)
            index = outer if frame is None or is_image(holder) else self.image(holder, frame)
        elif name:
            index = self.image(name, frame)
        elif frame is not None:
            index = self.image(f"frame_{frame:06d}")
        else:
            return None
        self._note_size(index, row, fields, place)
        self._note_failure(index, row, fields)
        return index

    def _image_name(self, row: Mapping[str, Any], fields: Fields, any_column: bool) -> str:
        """Return the first value that is an image's file name, or else that of the column for images."""
        stated = [row[key] for key in fields.roles.get("image", ()) if isinstance(row[key], str | int | float)]
        other_keys = [*fields.roles.get("name", ()), *fields.roles.get("frame", ())]
        if any_column and "image" not in fields.roles:
            other_keys += fields.unknown
        values = [*stated, *(row[key] for key in other_keys)]
        names = [value for value in values if isinstance(value, str) and is_image(value.strip())]
        names += [str(value) for value in stated if not is_null(value)]
        if not names:
            return ""
        return names[0] if self.exported else names[0].strip()

    def _note_size(self, index: int, row: Mapping[str, Any], fields: Fields, place: str) -> None:
        width_key, height_key = fields.name("image width"), fields.name("image height")
        if fields.form is None or self.exported:  # beside a box, "width" may be the box's
            width_key, height_key = width_key or fields.name("width"), height_key or fields.name("height")
        width, height = self._whole(row, width_key, place), self._whole(row, height_key, place)
        if width and height and not self.blanks[index].width:
            self.blanks[index] = replace(self.blanks[index], width=width, height=height)

    def _note_failure(self, index: int, row: Mapping[str, Any], fields: Fields) -> None:
        status, error = fields.value(row, "status"), fields.value(row, "error")
        failed = str(status).strip().lower() in ("failed", "error") or (isinstance(error, str) and not is_null(error))
        failed = failed or str(fields.value(row, "success")).strip().lower() in ("false", "0")
        if failed and all(is_null(row[key]) for key in fields.box):
            self.fail(index, str(error or ("" if self.exported else "the script gives no reason")))

    def fail(self, image: int, reason: str) -> None:
        self.blanks[image] = replace(self.blanks[image], error=self.blanks[image].error or reason)

    def box(self, row: Mapping[str, Any], image: int, place: str) -> None:
        """Add a row's box. A row without one only lists its image."""
        fields, values = self._box_values(row, place)
        score, has_score = fields.value(row, "score"), "score" in fields.roles
        if all(map(is_null, values)) and is_null(score):
            # A join of tables leaves the class missing too. With a class, the NaN is the model's.
            has_class = not all(is_null(row[key]) for key in _class_keys(row))
            if has_class and {str(value).strip().lower() for value in values} == {"nan"}:
                self.fail(image, "one of its boxes is NaN")
            return
        if len(values) != (8 if fields.form == "quad" else 4):
            raise FormatError(f"{place}: expected a box of four numbers, found {len(values)} in {fields.box[0]!r}")
        box = [self.number(value, fields.box[index % len(fields.box)], place) for index, value in enumerate(values)]
        if not self.exported and not any(box) and (is_null(score) or not self._score(score, place)):
            return  # zeros stand for "nothing found"
        class_keys = _class_keys(row)
        self._check_layout(_Layout(fields.form, has_score, class_keys), fields, place)
        classes = tuple(self._class(row[key], key, place) for key in class_keys)
        if classes and not classes[0]:
            raise FormatError(f"{place}: this box has no {class_keys[0]}")
        size = self._spare_size(row, fields, place)
        edges = bounds(box[::2], box[1::2]) if fields.form == "quad" else box
        self.numbers.append([image, *edges, self._score(score, place) if has_score else 1, *size])
        self.classes.append(classes)
        try:
            self.geometry.append(geometry_in(row, box))
        except FormatError as error:
            self.geometry.append(NO_GEOMETRY)
            self.notes.add("shape", "unreadable, so that only the box counts", f"{place}: {error}")

    def bare_row(self, values: Sequence[Any], image: int, place: str) -> None:
        """Keep a row without keys for `name_bare_rows`. Its box may be a list of its own, or a list of two points."""
        cells: list[Any] = []
        box_at = None
        for value in values:
            part = flattened(value)
            if len(part) == 4:
                box_at = len(cells)
            cells += part
        self._bare_rows.append(_BareRow(cells, box_at, image, place))

    def name_bare_rows(self) -> None:
        """Add the boxes of the rows without keys. What each column holds is judged on all of them together."""
        if not self._bare_rows:
            return
        first = self._bare_rows[0]
        for row in self._bare_rows:
            if len(row.cells) != len(first.cells):
                raise FormatError(f"{row.place}: expected {len(first.cells)} values, as in {first.place}")
        readings = readings_of([row.cells for row in self._bare_rows], first.box_at)
        if not readings:
            found = " ".join(map(str, first.cells))[:80]
            raise FormatError(f"{first.place}: cannot tell the box, the score and the class in rows such as {found!r}")
        if len(readings) > 1 and str(readings[0]) != "box score class":
            message = f'{self.path} is read as "{readings[0]}", though "{readings[1]}" is possible too'
            self.request.guess(Guess.COLUMN_ORDER, message)
        for row in self._bare_rows:
            self.box(readings[0].row_of(row.cells), row.image, row.place)

    def _check_layout(self, layout: _Layout, fields: Fields, place: str) -> None:
        if not self.numbers:
            self.layout, self.fields, self.first_place = layout, fields, place
            score_keys = fields.roles.get("score", [])
            if len(score_keys) > 1:
                raise FormatError(f"{place}: both {score_keys[0]!r} and {score_keys[1]!r} could be the score; keep one")
        elif layout != self.layout:
            raise FormatError(f"{place}: this box has other fields than the first one ({self.first_place})")

    def _spare_size(self, row: Mapping[str, Any], fields: Fields, place: str) -> list[float]:
        """Return a width and height that are not part of the box, or zeros."""
        size = []
        for key in (fields.name("width"), fields.name("height")):
            if key is None or key in fields.box or is_null(row[key]):
                size.append(0.0)
            else:
                size.append(self.number(row[key], key, place))
        return size

    def _box_values(self, row: Mapping[str, Any], place: str) -> tuple[Fields, Sequence[Any]]:
        fields = fields_of(row)
        if len(fields.box) > 1:
            return fields, [row[key] for key in fields.box]
        value = row[fields.box[0]]
        if isinstance(value, str) and value.lstrip().startswith("{"):
            value = dict(_KEYED.findall(value))
        if isinstance(value, dict):
            inner = fields_of(value)
            if len(inner.box) < 4:
                raise FormatError(f"{place}: expected keys such as x1, y1, x2, y2, found {first_few(value)}")
            return replace(fields, form=inner.form, box=inner.box), [value[key] for key in inner.box]
        if isinstance(value, str):
            return fields, re.findall(r"[^\s,;]+", _bare(value.strip()))
        return fields, flattened(value)

    def number(self, value: Any, name: str, place: str) -> float:
        text = _bare(str(value).strip())
        if re.fullmatch(r"[1-9][0-9]?\.[0-9]{3}" if self.decimal_commas else "[1-9][0-9]?,[0-9]{3}", text):
            raise FormatError(f"{place}: {name} is {text}, which may separate thousands; save numbers as 1234.5")
        if "." not in text and text.count(",") == 1:
            text = text.replace(",", ".")
        return parse_number(text, name, place)

    def _score(self, value: Any, place: str) -> float:
        if isinstance(value, str) and value.rstrip().endswith("%"):
            return self.number(value.rstrip()[:-1], "the score", place) / 100
        return self.number(value, "the score", place)

    def _whole(self, row: Mapping[str, Any], key: str | None, place: str) -> int | None:
        if key is None or is_null(row[key]):
            return None
        value = self.number(row[key], key, place)
        if not 0 <= value <= MAX_ID or not value.is_integer():
            raise FormatError(f"{place}: {key} must be a whole number from 0, found {value:g}")
        return int(value)

    def _class(self, value: Any, key: str, place: str) -> str:
        if isinstance(value, list | dict) or (isinstance(value, float) and not value.is_integer()):
            raise FormatError(f"{place}: {key} must be a class id or a name, found {str(value)[:40]}")
        text = "" if value is None else tidy_label(str(value)).strip()
        whole = WHOLE_NUMBER.fullmatch(_bare(text)) if role_of(key) != "name" else None
        return whole[1] if whole else text
