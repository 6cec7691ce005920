"""Lines of text without a header, one for each box: in a file for each image, or in one file that names the images."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from pathlib import Path

from detpost.core.suffixes import is_image
from detpost.core.text import read_text
from detpost.data.dataset import Dataset
from detpost.errors import FormatError
from detpost.formats.reading import MAX_LABEL_BYTES, MAX_TEXT_BYTES, ReadRequest, key_of
from detpost.formats.scripts.columns import is_number, readings_of
from detpost.formats.scripts.interpret import dataset_of
from detpost.formats.scripts.rows import Rows

_MOST_TO_JUDGE = 200
_USUAL = "class score left top right bottom"
_WORD = re.compile(r"[^\s,;()\[\]]+")


def sniff(request: ReadRequest) -> list[Path]:
    if not request.is_folder:
        first_line = request.head.partition("\n")[0]
        return [request.path] if _is_row_with_image(first_line) else []
    # YOLO's files hold fractions, and at most one larger number, a track id.
    votes = []
    for _, _, words in islice(_lines(request.text_files), _MOST_TO_JUDGE):
        numbers = [float(word.rstrip("%").replace(",", ".")) for word in words[1:] if is_number(word)]
        votes.append(len(words) >= 6 and len(numbers) <= 6 and sum(number >= 2 for number in numbers) >= 2)
    return request.text_files if 2 * sum(votes) > len(votes) else []


def read(request: ReadRequest, files: Sequence[Path]) -> Dataset:
    return _read_folder(request, files) if request.is_folder else _read_table(request)


def _read_folder(request: ReadRequest, files: Sequence[Path]) -> Dataset:
    rows = Rows(request)
    lines = list(_lines(files))
    images = [rows.image(key_of(request.relative(file))) for file in files]
    for _, place, words in lines:
        if len(words) < 6 or (len(words) > 6 and all(map(is_number, words))):
            raise FormatError(f'{place}: expected "{_USUAL}", found {" ".join(words)[:80]!r}')
    cells = [_with_names_joined(words) for _, _, words in lines]
    readings = readings_of(cells) if len(set(map(len, cells))) == 1 else []
    for (index, place, words), line_cells in zip(lines, cells, strict=True):
        if readings and readings[0].score is not None:
            rows.bare_row(line_cells, images[index], place)
        else:  # a name may hold numbers, and scores may be of any size
            rows.box({"class": " ".join(words[:-5]), "score": words[-5], "box": words[-4:]}, images[index], place)
    return dataset_of(rows, "text files in pixels")


def _lines(files: Sequence[Path]) -> Iterator[tuple[int, str, list[str]]]:
    for index, file in enumerate(files):
        for number, line in enumerate(read_text(file, MAX_LABEL_BYTES).split("\n"), 1):
            words = line.split() if " " in line.strip() else re.findall(r"[^\s,]+", line)
            if words and not words[0].startswith("#"):
                yield index, f"{file}, line {number}", [word.rstrip(",") for word in words]


def _with_names_joined(words: Sequence[str]) -> list[str]:
    cells: list[str] = []
    for are_numbers, run in groupby(words, is_number):
        group = list(run)
        cells += group if are_numbers else [" ".join(group)]
    return cells


def _read_table(request: ReadRequest) -> Dataset:
    rows = Rows(request)
    for number, line in enumerate(read_text(request.path, MAX_TEXT_BYTES).split("\n"), 1):
        place = f"{request.path}, line {number}"
        image, cells = _image_and_cells(line)
        if image is not None:
            index = rows.image(image)
            if cells:
                rows.bare_row(cells, index, place)
        elif cells:
            raise FormatError(f"{place}: this row names no image")
    return dataset_of(rows, "a table without a header")


def _is_row_with_image(line: str) -> bool:
    if line.startswith(("{", "[")):
        return False
    image, cells = _image_and_cells(line)
    numbers = sum(map(is_number, cells))
    return image is not None and 4 <= numbers <= 6 and 5 <= len(cells) <= numbers + 1


def _image_and_cells(line: str) -> tuple[str | None, list[str]]:
    """Split a line of CSV, or one that `print` wrote, such as "a.jpg: dog 0.91 [10, 20, 110, 220]"."""
    for separator in "\t;,":
        try:
            cells = [cell.strip() for cell in next(csv.reader([line.strip()], delimiter=separator), [])]
        except csv.Error:
            continue
        image = next(filter(is_image, cells), None)
        if image is not None and sum(map(is_number, cells)) >= 4:
            while not cells[-1]:
                cells.pop()
            return image, [cell for cell in cells if cell != image]
    words = [word.strip("\"':") for word in _WORD.findall(line)]
    image = next(filter(is_image, words), None)
    return image, _with_names_joined([word for word in words if word and word != image])
