"""Reading a folder of YOLO text files."""

import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from detpost.core.detections import Floats, Ints
from detpost.core.labels import read_names
from detpost.core.record import Record
from detpost.core.text import read_text
from detpost.errors import FormatError
from detpost.formats.yolo import DATA, LABELS, NAMES
from detpost.runs.results import Results
from detpost.runs.rows import MAX_ID, filled, from_centres, step_of

MAX_FILE_BYTES = 64 * 2**20
_NAMES_FILES = (DATA, "data.yml", "dataset.yaml", NAMES, "*.names", "names.txt", "names", "_darknet.labels")
_NO_LABELS = re.compile(r"(classes|names|readme.*|licen[cs]e)\.txt", re.I)
_LISTS = re.compile(r"(train|val|valid|test)[0-9]*\.txt", re.I)
_REACH = 2  # a fraction further from 0 is a pixel count
_MOST_TO_JUDGE = 1000
_KEEP = 'write "class x y width height [score]", with the centre and size as fractions'
_log = logging.getLogger("detpost")


def read_yolo(path: Path) -> Results:
    files = label_files(path)
    if not files:
        raise FormatError(f"{path} is no run folder and holds no YOLO .txt files; name the results file itself")
    table, owners = read_table(path, files)
    has_scores = table.shape[1] == 6
    if has_scores and len(table) and (table[:, 5] == 1).all():
        _log.warning("%s: the last column is always 1, which may be a track id; read without scores", path)
        has_scores = False
    scores = table[:, 5] if has_scores else np.ones(len(table))
    boxes, names = from_centres(table[:, 1:5]), names_beside(path)
    # An edge is a rounded centre plus half a rounded size.
    box_step = 1.5 * step_of(table[:, 1:5], (1e-3, 1e-4, 1e-5), 1e-6)
    blanks = [Record(_key(file.relative_to(path))) for file in files]
    return Results(
        path,
        "YOLO text files",
        filled(blanks, owners, boxes, scores, table[:, 0].astype(int), names),
        names,
        has_scores=has_scores,
        box_step=box_step,
        score_step=step_of(scores, (0.01, 0.001), 0.0001),
        fractions=True,
        clipped=not _outside(table[:, 1:5], box_step).any(),
        lists_empty=False,
        flat_labels=True,
        further_are_detections=True,
    )


def read_table(path: Path, files: Sequence[Path | None], keypoints: bool = False) -> tuple[Floats, Ints]:
    """Return rows of class, centre, size and perhaps score, and the index of each row's file."""
    rows: list[list[float]] = []
    owners: list[int] = []
    long: list[tuple[str, list[str]]] = []
    for owner, file in enumerate(files):
        for number, line in enumerate(read_text(file, MAX_FILE_BYTES).split("\n") if file else (), 1):
            if not (words := line.partition("#")[0].split()):
                continue
            words = words[:5] if keypoints else words
            try:
                rows.append(_row(words))
                if len(rows[-1]) != len(rows[0]):
                    raise ValueError(f"either all lines have a score or none, and {files[owners[0]]} starts otherwise")
            except ValueError as error:
                raise FormatError(f"{file}, line {number}: {error}") from error
            owners.append(owner)
            if len(words) > 6 and len(long) < _MOST_TO_JUDGE:
                long.append((f"{file}, line {number}", words))
    if long:
        _refuse_further_columns(long[0][0], [[*map(float, words[1:])] for _, words in long])
    table = np.array(rows, float) if rows else np.empty((0, 6))
    if table.shape[1] == 6 and not long and _score_is_second(path, table):
        table = table[:, [0, 2, 3, 4, 5, 1]]
    return table, np.array(owners, int)


def _refuse_further_columns(place: str, lines: list[list[float]]) -> None:
    """Track ids and keypoints may all be fractions, and would then pass as a polygon's points."""
    if all(line[-1] == 1 and len(line) % 2 == 0 for line in lines):
        raise FormatError(f"{place}: the last column looks like a track id; {_KEEP}")
    # Every pose has the same number of points, give or take a track id.
    if max(map(len, lines)) - min(map(len, lines)) <= 1 and 2 * sum(map(_is_pose, lines)) > len(lines):
        raise FormatError(f"{place}: this looks like a box and its keypoints, not a polygon; {_KEEP}")


def _is_pose(values: list[float]) -> bool:
    """Tell whether the first four values are a box in the picture that holds most of the further points."""
    x, y, width, height, *rest = values
    if len(rest) in (4, 5, 6, 7) and abs(x + rest[0] - width - rest[2]) + abs(y + rest[1] - height - rest[3]) < 1e-3:
        return False  # the corners of a rectangle, upright or not
    if max(abs(x - 0.5) + width / 2, abs(y - 0.5) + height / 2) > 0.52:
        return False
    for stride in (2, 3):
        points = [(rest[at], rest[at + 1]) for at in range(0, len(rest) - stride + 1, stride)]
        inside = [abs(u - x) <= 0.6 * width and abs(v - y) <= 0.6 * height for u, v in points if u or v]
        if points and sum(inside) >= 0.7 * len(inside):
            return True
    return False


def _row(words: list[str]) -> list[float]:
    """Return the class, the box's centre and size, and the score if there is one."""
    try:
        class_id, *values = map(float, words)
    except ValueError:
        values = []
    if len(values) < 4:
        raise ValueError(f'expected "class x y width height [score]" in numbers, found {" ".join(words)[:80]!r}')
    if not (0 <= class_id <= MAX_ID and class_id.is_integer()):
        raise ValueError(f"{words[0][:40]} is no class id")
    for value in values:
        if not -_REACH < value < _REACH:
            raise ValueError(
                f"{value:g} is neither a fraction of the picture nor a score from 0 to 1, "
                f"and pixels, keypoints and track ids are not read; {_KEEP}"
            )
    if len(values) > 5:
        end = len(values) // 2 * 2
        xs, ys = values[0:end:2], values[1:end:2]
        left, top, right, bottom = min(xs), min(ys), max(xs), max(ys)
        values = [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top, *values[end:]]
    if min(values[3:] if len(values) == 5 else values[2:]) < 0:
        raise ValueError("a size or score is negative")
    return [class_id, *values]


def _outside(cxcywh: Floats, slack: float) -> np.ndarray:
    return np.asarray((np.abs(from_centres(cxcywh) - 0.5) > 0.5 + slack).any(1))


def _score_is_second(path: Path, table: Floats) -> bool:
    """Read in the wrong order, many boxes leave the picture."""
    usual, other = (int(_outside(table[:, first : first + 4], 0.02).sum()) for first in (1, 2))
    if usual and (4 * usual >= len(table) or 20 * other <= usual):
        if usual >= 3 and 20 * other <= usual and 4 * usual >= len(table):
            _log.warning('%s: read as "class score x y width height", since only then do the boxes fit', path)
            return True
        _log.warning('%s: boxes leave the picture; are the columns "class x y width height score"?', path)
    return False


def label_files(path: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise FormatError(f"cannot read {error.filename}: {error.strerror}") from error

    files = []
    start = path / LABELS if (path / LABELS).is_dir() else path
    for folder, folders, names in os.walk(start, onerror=refuse):
        folders[:] = [name for name in folders if not name.startswith(".")]
        texts = (name for name in names if name.lower().endswith(".txt") and not name.startswith("._"))
        files += [Path(folder, name) for name in texts if not _is_about_the_set(folder, name)]
    return sorted([file for file in files if LABELS in file.relative_to(path).parts] or files)


def _is_about_the_set(folder: str, name: str) -> bool:
    if _LISTS.fullmatch(name):  # a list of pictures, unless a picture is called test.jpg
        return re.search("[A-Za-z]{3}", read_text(Path(folder, name), MAX_FILE_BYTES)[:4096]) is not None
    return _NO_LABELS.fullmatch(name) is not None


def _key(file: Path) -> str:
    return "/".join(part for part in (*file.parts[:-1], file.stem) if part != LABELS) or file.stem


def names_beside(path: Path) -> dict[int, str]:
    whole = path.resolve()
    folders = [whole, whole / LABELS]
    if {LABELS, "images"} & {*whole.parts[-2:]}:  # labels, train/labels or labels/train
        folders += whole.parents[:2]
    for folder in folders:
        for pattern in _NAMES_FILES:
            if file := next((file for file in sorted(folder.glob(pattern)) if file.is_file()), None):
                # An export without any class has an empty list, and one without names has ids for names.
                if re.search(r"\A\s*\Z|^names: \{\}$", read_text(file, MAX_FILE_BYTES), re.M):
                    continue
                names = dict(enumerate(read_names(file)))
                return {class_id: name for class_id, name in names.items() if name not in ("", str(class_id))}
    return {}
