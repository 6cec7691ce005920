"""DOTA's text, written and read: a file of labels an image, and Task 1's file of results a class."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from detpost.arrays import BOX_DECIMALS
from detpost.core.boxes import box_corners
from detpost.core.detections import Detections
from detpost.core.record import Record
from detpost.core.text import escape, read_text
from detpost.data.coverage import Coverage
from detpost.data.dataset import Dataset
from detpost.errors import FormatError
from detpost.formats.building import step_of
from detpost.formats.drawn import DrawnImage, DrawnObject, drawn_dataset, rotated_box
from detpost.formats.label_paths import label_paths
from detpost.formats.reading import MAX_TEXT_BYTES, NUMBER, ReadRequest, key_of, parse_number
from detpost.formats.writing import WriteRequest, objects_of

_LABEL_FOLDER, _RESULT_PREFIX = "labelTxt", "Task1_"
_HEADER = re.compile("(imagesource|gsd|acquisition dates?):", re.I)
_MOST_TO_JUDGE = 50
_LABEL_LINE, _RESULT_LINE = '"x1 y1 x2 y2 x3 y3 x4 y4 class [difficult]"', '"image score x1 y1 x2 y2 x3 y3 x4 y4"'


def sniff(request: ReadRequest) -> list[Path]:
    files = request.text_files
    return _result_files(files) or (files if _holds_labels(files) else [])


def _lines(file: Path, errors: str = "strict") -> Iterator[tuple[str, list[str]]]:
    for number, line in enumerate(read_text(file, MAX_TEXT_BYTES, errors).split("\n"), 1):
        words = line.split()
        if words and not words[0].startswith("#") and not _HEADER.match(line.lstrip()):
            yield f"{file}, line {number}", words


def _result_files(files: Sequence[Path]) -> list[Path]:
    """Return all of Task 1's files or none, so that a damaged one is refused instead of passed over."""
    named = [file for file in files if file.name.lower().startswith(_RESULT_PREFIX.lower())]
    first_lines = [words for file in named for _, words in islice(_lines(file, "replace"), 1)]
    all_are_empty = not first_lines and len(named) == len(files)
    return named if all_are_empty or any(map(_is_result, first_lines)) else []


def _is_result(words: Sequence[str]) -> bool:
    """Tell a result from a label, in DOTA's form or YOLO's, of an image that is called task1_0001.jpg."""
    if len(words) < 10 or not NUMBER.fullmatch(words[-2]):
        return False
    return not all(re.match(r"-?[01](\.|$)", word) for word in words[1:])


def _holds_labels(files: Sequence[Path]) -> bool:
    """Tell these files from YOLO's, which start with the class and hold fractions."""
    votes = []
    for _, words in islice((line for file in files for line in _lines(file, "replace")), _MOST_TO_JUDGE):
        numbers = [float(word) for word in words[:8] if NUMBER.fullmatch(word)]
        is_named = len(words) > 8 and (len(words) <= 10 or not NUMBER.fullmatch(words[8]))
        votes.append(is_named and len(numbers) == 8 and sum(abs(number) > 2 for number in numbers[1:]) > 1)
    return 2 * sum(votes) > len(votes)


def read(request: ReadRequest, files: Sequence[Path]) -> Dataset:
    if _result_files(files):
        for file in sorted(set(request.text_files) - set(files)):
            request.notes.add("file", f"not called {_RESULT_PREFIX}CLASS.txt, left out", file)
        title, images, coverage = "DOTA results", _result_images(files), Coverage(lists_empty=False)
    else:
        title, images = "DOTA labels", [_labelled_image(request, file) for file in files]
        coverage = Coverage(has_scores=False)
    corners = np.array([drawn.geometry.rotated for image in images for drawn in image.objects], float)
    dataset = drawn_dataset(request, request.path, title, images)
    return replace(dataset, coverage=coverage, box_step=step_of(corners, (1, 0.1), 0.01), clipped=False)


def _object(label: str, words: Sequence[str], place: str) -> DrawnObject:
    corners = np.reshape([parse_number(word, "a corner", place) for word in words], (4, 2))
    return rotated_box(corners)._replace(label=label)


def _labelled_image(request: ReadRequest, file: Path) -> DrawnImage:
    objects = []
    for place, words in _lines(file):
        if len(words) < 9:
            raise FormatError(f"{place}: expected {_LABEL_LINE}, found {' '.join(words)[:80]!r}")
        flag = words.pop() if len(words) > 9 and NUMBER.fullmatch(words[-1]) else "0"
        if float(flag) not in (0, 1, 2):
            advice = f"scores go in {_RESULT_PREFIX}CLASS.txt"
            raise FormatError(f"{place}: difficult is 0, 1 or 2, found {flag[:40]}; {advice}")
        objects.append(_object(" ".join(words[8:]), words[:8], place)._replace(difficult=float(flag) > 0))
    *folders, name = request.relative(file).parts
    key = key_of(Path(*(folder for folder in folders if not folder.startswith(_LABEL_FOLDER)), name))
    return DrawnImage(key, 0, 0, objects)


def _result_images(files: Sequence[Path]) -> list[DrawnImage]:
    objects = defaultdict(list)
    for file in files:
        label = file.stem[len(_RESULT_PREFIX) :]
        for place, words in _lines(file):
            if len(words) < 10:
                raise FormatError(f"{place}: expected {_RESULT_LINE}, found {' '.join(words)[:80]!r}")
            score = parse_number(words[-9], "the score", place)
            objects[" ".join(words[:-9])].append(_object(label, words[-8:], place)._replace(score=score))
    return [DrawnImage(key, 0, 0, found) for key, found in objects.items()]


def write(request: WriteRequest) -> Iterator[tuple[str, str]]:
    if request.scores:
        return _write_results(request)
    return request.label_files(_LABEL_FOLDER, ".txt", _label_text)


def _class_word(name: str) -> str:
    return "-".join(escape(name).split()) or "-"


def _corner_texts(found: Detections) -> list[str]:
    corners = box_corners(found.boxes)
    if found.rotated is not None:
        corners = np.where(np.isnan(found.rotated), corners, found.rotated)
    return [" ".join(map(str, row)) for row in corners.round(BOX_DECIMALS).reshape(-1, 8).tolist()]


def _label_text(record: Record) -> str:
    rows = zip(_corner_texts(record.detections), objects_of(record), strict=True)
    return "".join(f"{corners} {_class_word(row.label)} {row.difficult:d}\n" for corners, row in rows)


def _write_results(request: WriteRequest) -> Iterator[tuple[str, str]]:
    """Yield a file for every class, as DOTA's tools expect."""
    images = request.label_stems(".txt")
    lines: dict[str, list[str]] = {_class_word(name): [] for name in request.names.values()}
    for record in request.records():
        found = record.detections
        image = escape(images[record.image, record.frame])
        for class_id, score, corners in zip(found.class_ids.tolist(), found.scores, _corner_texts(found), strict=True):
            lines[_class_word(request.names[class_id])].append(f"{image} {score:g} {corners}\n")
    files = label_paths([(f"{_RESULT_PREFIX}{word.replace('/', '-')}.txt", None) for word in lines], ".txt")
    yield from zip(files, map("".join, lines.values()), strict=True)
