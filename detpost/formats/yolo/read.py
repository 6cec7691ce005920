"""Read a folder of YOLO labels, or the data set that a data.yaml, obj.data or list of images describes."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import chain, compress, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from detpost.arrays import Bools, Floats, Ints
from detpost.core.boxes import cxcywh_to_xyxy
from detpost.core.detections import Detections
from detpost.core.documents import MAX_ID
from detpost.core.record import Record
from detpost.core.suffixes import is_image
from detpost.core.text import read_text
from detpost.data.coverage import Coverage, Guess
from detpost.data.dataset import Dataset
from detpost.errors import FormatError
from detpost.formats.building import annotated, fill_records, real_names, score_step_of, sigmas_of, step_of
from detpost.formats.reading import MAX_LABEL_BYTES, SUBSETS, ReadRequest, key_of
from detpost.formats.yolo import layout as layouts
from detpost.formats.yolo.poses import BOX_ADVICE, find_pose, split_pose
from detpost.shapes.geometry import Geometry, bounds
from detpost.shapes.outlines import Outline

_LARGEST_FRACTION = 2  # a number further from 0 is a pixel count
_MOST_TO_JUDGE = 1000
_SETTING = re.compile(rf"(?mi)(^|[{{,])[ \t]*({SUBSETS}|names|path|classes|nc)[ \t]*[:=]")
_FILE_NAME_END = re.compile(r"\.[A-Za-z]{3,4}\s*$")


class _Images(NamedTuple):
    """The images that the labels belong to, and what the files around them say."""

    keys: list[str]
    label_files: Sequence[Path | None]
    names: dict[int, str]
    pose: layouts.PoseSettings
    lists_empty: bool = False
    root: Path | None = None


class _Lines(NamedTuple):
    table: Floats  # rows of class, centre, size and perhaps score
    owners: Ints  # the index of each row's file
    geometry: list[Geometry]


def sniff_dataset(request: ReadRequest) -> list[Path]:
    """Recognise a file that says which images a data set has. In a folder, it is heeded only for ground truth."""
    path, suffix = request.path, request.path.suffix.lower()
    if request.is_folder:
        is_dataset = request.is_ground_truth and layouts.settings_in(path) is not None
    elif suffix in (*layouts.YAML_SUFFIXES, ".data"):
        is_dataset = request.is_ground_truth or bool(_SETTING.search(request.head))
    elif suffix == ".txt" and _FILE_NAME_END.search(request.head.partition("\n")[0]):
        is_dataset = bool(_FILE_NAME_END.search(read_text(path, MAX_LABEL_BYTES)))
    else:
        is_dataset = False
    return [path] if is_dataset else []


def sniff(request: ReadRequest) -> list[Path]:
    if not request.is_folder:
        return []
    if request.text_files:
        return request.text_files
    return [request.path] if layouts.has_labels_elsewhere(request.path) else []


def read(request: ReadRequest, files: Sequence[Path]) -> Dataset:
    # Predictions are a file for each image with boxes. A data set also has images without a file.
    are_predictions = not request.is_ground_truth and list(files) != [request.path]
    images = _predicted_images(request.path, files) if are_predictions else _dataset_images(request)
    lines = _read_lines(request, images.label_files, images.pose)
    has_scores = _has_scores(request, lines.table)
    names = real_names(images.names)
    if request.is_ground_truth:
        lines = _without_repeats(request, lines, images.label_files)
        _note_gaps(request, lines, images, names)
    table, geometry = lines.table, lines.geometry
    if not request.is_ground_truth:
        geometry = _as_predicted(geometry, traced=True if are_predictions else None)
    scores = table[:, 5] if has_scores else np.ones(len(table))
    found = annotated(Detections.of(cxcywh_to_xyxy(table[:, 1:5]), scores, table[:, 0], names), geometry)
    box_step = 1.5 * step_of(table[:, 1:5], (1e-3, 1e-4, 1e-5), 1e-6)  # a rounded centre plus half a rounded size
    return Dataset(
        request.path,
        "YOLO text files",
        fill_records([Record(key) for key in images.keys], lines.owners, found),
        names,
        Coverage(has_scores=has_scores, lists_empty=images.lists_empty, unlabelled=images.label_files.count(None)),
        source_root=images.root,
        bare_ids=not images.names,
        flat_labels=True,
        box_step=box_step,
        score_step=score_step_of(scores),
        fractions=True,
        clipped=not _outside(table[:, 1:5], box_step).any(),
        has_visibility=not has_scores,
        skeletons={found.label(class_id): images.pose.skeleton(class_id) for class_id in set(found.class_ids.tolist())},
        sigmas=sigmas_of([images.pose.sigmas], request, request.path),
    )


def _predicted_images(folder: Path, files: Sequence[Path]) -> _Images:
    keys = [key_of(file.relative_to(folder)) for file in files]
    return _Images(keys, files, layouts.names_beside(folder), layouts.pose_beside(folder))


def _dataset_images(request: ReadRequest) -> _Images:
    layout = layouts.find_layout(request.path, request.notes)
    if not any(layout.labels.values()):
        raise FormatError(f"{request.path} leads to no labels in YOLO's format")
    paths = sorted(layout.labels)
    root = Path(os.path.commonpath([path.parent for path in paths]))
    keys = []
    for path in paths:
        key = path.relative_to(root).as_posix()
        keys.append(key[:-4] if path.suffix.lower() == ".txt" else key)
    # A listed name may be too long for a file, for which Path.is_file raises.
    has_images = any(is_image(path.name) and os.path.isfile(path) for path in paths)  # noqa: PTH113
    files = [layout.labels[path] for path in paths]
    return _Images(keys, files, layout.names, layout.pose, layout.complete, root if has_images else None)


def _has_scores(request: ReadRequest, table: Floats) -> bool:
    if table.shape[1] < 6:
        return False
    if request.is_ground_truth:
        if len(table):
            what = "with scores, which ground truth does not have; every line counts"
            request.notes.add("label folder", what, request.path)
        return False
    if len(table) and (table[:, 5] == 1).all():
        message = f"{request.path}: the last column is always 1, which may be a track id; read without scores"
        request.guess(Guess.NO_SCORE_COLUMN, message)
        return False
    return True


def _without_repeats(request: ReadRequest, lines: _Lines, files: Sequence[Path | None]) -> _Lines:
    """Drop a line that repeats, as trainers do, so that it is no second object to be found."""
    is_first = np.zeros(len(lines.table), bool)
    is_first[np.unique(np.column_stack([lines.owners, lines.table]), axis=0, return_index=True)[1]] = True
    for owner in lines.owners[~is_first].tolist():
        request.notes.add("line", "repeating another of the same file, left out", files[owner])
    return _Lines(lines.table[is_first], lines.owners[is_first], list(compress(lines.geometry, is_first)))


def _note_gaps(request: ReadRequest, lines: _Lines, images: _Images, names: dict[int, str]) -> None:
    if names:
        for class_id in np.setdiff1d(lines.table[:, 0].astype(int), list(names)).tolist():
            request.notes.add("class id", "without a name", f"{request.path}, id {class_id}")
    for key, file in zip(images.keys, images.label_files, strict=True):
        if file is None:
            request.notes.add("image", "without a label file, taken to hold no objects", key)


def _read_lines(request: ReadRequest, files: Sequence[Path | None], pose: layouts.PoseSettings) -> _Lines:
    lines = _words_by_line(files)
    first_lines = list(islice(lines, _MOST_TO_JUDGE))
    pose_shape = pose.shape if pose.certain else find_pose(request, [line[1:] for line in first_lines], pose.shape)
    rows: list[list[float]] = []
    owners: list[int] = []
    geometry = []
    for owner, place, words in chain(first_lines, lines):
        keypoints = None
        if pose.certain or pose_shape:
            keypoints, rest = split_pose(words[5:], pose_shape)
            if keypoints is None and rest:
                request.notes.add("line", "whose keypoints do not fit kpt_shape, read as a box alone", place)
            words = words[:5] if pose.certain or keypoints is None else words[:5] + rest
        rows.append(_parse_row(words, place))
        if len(rows[-1]) != len(rows[0]):
            raise FormatError(
                f"{place}: either all lines have a score or none, and {files[owners[0]]} starts otherwise"
            )
        owners.append(owner)
        geometry.append(Geometry(_outline(words), keypoints))
    table = np.array(rows, float) if rows else np.empty((0, 6))
    has_shapes = pose_shape or any(shapes.outline for shapes in geometry)
    if table.shape[1] == 6 and not has_shapes and _score_is_second(request, table):
        table = table[:, [0, 2, 3, 4, 5, 1]]
    return _Lines(table, np.array(owners, int), geometry)


def _words_by_line(files: Sequence[Path | None]) -> Iterator[tuple[int, str, list[str]]]:
    for owner, file in enumerate(files):
        if file is None:
            continue
        for number, line in enumerate(read_text(file, MAX_LABEL_BYTES).split("\n"), 1):
            words = line.partition("#")[0].split()
            if words:
                yield owner, f"{file}, line {number}", words


def _outline(words: list[str]) -> Outline | None:
    if len(words) <= 6:
        return None
    point_count = (len(words) - 1) // 2
    return Outline((np.array(words[1 : 1 + 2 * point_count], float).reshape(-1, 2),), traced=None)


def _as_predicted(geometry: list[Geometry], traced: bool | None) -> list[Geometry]:
    """Take polygons for rotated boxes if all have four points, which a mask's outline seldom has."""
    outlines = [shapes.outline for shapes in geometry if shapes.outline]
    if len(outlines) == len(geometry) and all(len(outline.polygons[0]) == 4 for outline in outlines):
        return [Geometry(rotated=outline.polygons[0]) for outline in outlines]
    return [shapes._replace(outline=shapes.outline and shapes.outline._replace(traced=traced)) for shapes in geometry]


def _parse_row(words: list[str], place: str) -> list[float]:
    """Return the class, the box's centre and size, and the score if there is one."""
    try:
        class_id, *values = map(float, words)
    except ValueError:
        values = []
    if len(values) < 4:
        found = " ".join(words)[:80]
        raise FormatError(f'{place}: expected "class x y width height [score]" in numbers, found {found!r}')
    if not (0 <= class_id <= MAX_ID and class_id.is_integer()):
        raise FormatError(f"{place}: {words[0][:40]} is no class id")
    for value in values:
        if not -_LARGEST_FRACTION < value < _LARGEST_FRACTION:
            raise FormatError(
                f"{place}: {value:g} is neither a fraction of the image nor a score from 0 to 1, "
                f'and track ids are not read; {BOX_ADVICE}, or "class score left top right bottom" in pixels'
            )
    if len(values) > 5:  # a polygon
        end = len(values) // 2 * 2
        left, top, right, bottom = bounds(values[0:end:2], values[1:end:2])
        values = [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top, *values[end:]]
    # With a score in second place, the third value is a centre.
    if min(values[3:] if len(values) == 5 else values[2:]) < 0:
        raise FormatError(f"{place}: a size or score is negative")
    return [class_id, *values]


def _outside(cxcywh: Floats, slack: float) -> Bools:
    return np.asarray((np.abs(cxcywh_to_xyxy(cxcywh) - 0.5) > 0.5 + slack).any(1))


def _score_is_second(request: ReadRequest, table: Floats) -> bool:
    """Tell the columns' order by how many boxes leave the image in each."""
    outside_if_last = int(_outside(table[:, 1:5], 0.02).sum())
    outside_if_second = int(_outside(table[:, 2:6], 0.02).sum())
    are_many = 4 * outside_if_last >= len(table)
    other_order_fits = 20 * outside_if_second <= outside_if_last
    if outside_if_last >= 3 and are_many and other_order_fits:
        message = f'{request.path}: read as "class score x y width height", since only then do the boxes fit'
        request.guess(Guess.COLUMN_ORDER, message)
        return True
    if outside_if_last and (are_many or other_order_fits):
        message = f'{request.path}: boxes leave the image; are the columns "class x y width height score"?'
        request.guess(Guess.COLUMN_ORDER, message)
    return False
