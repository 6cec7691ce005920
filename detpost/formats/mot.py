"""MOTChallenge's text files: a line for each box, with frame, track, left, top, width, height, score and more.

Frames count from 1. Coordinates are taken as they stand, as TrackEval, CVAT and the usual trackers take them.
"""

import configparser
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from math import inf
from pathlib import Path, PurePosixPath

import numpy as np

from detpost.arrays import Floats
from detpost.core.boxes import xywh_to_xyxy
from detpost.core.detections import Detections
from detpost.core.documents import MAX_ID
from detpost.core.iterators import in_batches
from detpost.core.record import Record
from detpost.core.suffixes import videos_by_stem
from detpost.core.text import counted, decode_text, opened, read_text, split_lines
from detpost.core.tracks import NO_TRACK
from detpost.data.coverage import Coverage
from detpost.data.dataset import Dataset
from detpost.errors import FormatError, UsageError, log
from detpost.formats.building import annotated
from detpost.formats.reading import MAX_LABEL_BYTES, NUMBER, ReadRequest, head_of
from detpost.formats.writing import UNTRACKED, ImageKey, WriteRequest
from detpost.shapes.geometry import NO_GEOMETRY

MAX_FRAMES = 10_000_000

_FRAME, _TRACK, _BOX, _SIZE, _SCORE, _CLASS = 0, 1, slice(2, 6), slice(4, 6), 6, 7
_FEWEST_COLUMNS, _CLASSED_COLUMNS = 7, 9  # of nine, the eighth is a class; of ten, it is a place in the world
_DETECTIONS, _GROUND_TRUTH, _INFO = "det/det.txt", "gt/gt.txt", "seqinfo.ini"
_PEDESTRIAN = 1
_DISTRACTORS = (2, 7, 8, 12)  # a person on a vehicle, a static person, a distractor and a reflection
_LINES_AT_ONCE = 10_000
_TRIED_LINES = 3
_LONGEST_LINE = 4096
_EXAMPLE = "1,-1,794.2,247.5,71.2,174.8,0.9,-1,-1,-1"


def sniff(request: ReadRequest) -> list[Path]:
    """Recognise a file, a sequence's folder, or a folder of either."""
    path = request.path
    if not request.is_folder:
        is_named = f"{path.absolute().parent.name}/{path.name}" in (_DETECTIONS, _GROUND_TRUTH)
        return [path] if is_named or _looks_like_results(request.head) else []
    wanted = (_GROUND_TRUTH,) if request.is_ground_truth else (_DETECTIONS, _GROUND_TRUTH)
    for name in wanted:
        files = sorted(path.glob(name)) or sorted(path.glob(f"*/{name}"))
        if files:
            return files
    files = sorted(path.glob("*.txt"))
    heads = (head_of(file) for file in files if file.is_file())
    return files if _looks_like_results(next(filter(None, heads), "")) else []  # a video without boxes has no lines


def _looks_like_results(head: str) -> bool:
    """Tell the first lines from those of other tables of numbers: rotated boxes, polygons and scripts' boxes."""
    return any(map(_is_box_line, head.split("\n", _TRIED_LINES)[:_TRIED_LINES]))


def _is_box_line(line: str) -> bool:
    cells = _cells(line).split()
    if not (_FEWEST_COLUMNS <= len(cells) <= 10 and all(map(NUMBER.fullmatch, cells))):
        return False
    numbers = list(map(float, cells))
    if not (numbers[_FRAME].is_integer() and numbers[_TRACK].is_integer()):
        return False
    if numbers[_TRACK] == NO_TRACK or numbers[-2:] == [-1, -1]:
        return True
    return "," in line and len(numbers) >= _CLASSED_COLUMNS and abs(numbers[_SCORE]) <= 1


def _cells(line: str) -> str:
    """Put spaces between a line's numbers. A spreadsheet may have quoted them, or written decimal commas."""
    if ";" in line:
        return line.replace(",", ".").replace(";", " ").replace('"', "")
    return line.replace(",", " ").replace('"', "")


def read(request: ReadRequest, files: Sequence[Path]) -> Dataset:
    """Check all lines, and return a dataset whose records are streamed."""
    sequences = sorted((_surveyed(request, file) for file in files), key=lambda sequence: sequence.name)
    if len({sequence.name for sequence in sequences}) < len(files):
        raise FormatError(f"{request.path} holds two sequences of the same name; name the one to use")
    names, score_range = _class_names(files[0]), _score_range(request.path, sequences)
    frames = _Frames(sequences, names, score_range, request.is_ground_truth)
    coverage = Coverage(
        has_scores=score_range is not None,
        has_classes=any(sequence.has_classes for sequence in sequences),
        tracks_only=any(sequence.is_from_tracker for sequence in sequences),
    )
    bare = frozenset(sequence.name for sequence in sequences if not sequence.is_described)
    return Dataset(
        request.path, "MOTChallenge", frames, names, coverage, bare_videos=bare, bare_ids=True, clipped=False
    )


@dataclass
class _Sequence:
    """What seqinfo.ini and a first pass tell of a file."""

    file: Path
    name: str
    size_wh: tuple[int, int] = 0, 0
    rate: float | None = None
    length: int = 0
    is_described: bool = False  # by a seqinfo.ini
    first_frame: int = 1
    is_sorted: bool = True
    has_flags: bool = False  # the seventh column says whether an object counts
    is_from_tracker: bool = False
    lowest_score: float = inf
    highest_score: float = -inf
    counted_classes: set[float] = field(default_factory=set)

    @property
    def has_classes(self) -> bool:
        return self.has_flags or any(number > 0 for number in self.counted_classes)


def _score_range(path: Path, sequences: Sequence[_Sequence]) -> tuple[float, float] | None:
    """Return the scores that stand for 0 and 1, or None if there are no scores."""
    scored = [sequence for sequence in sequences if not sequence.has_flags]
    lowest = min((sequence.lowest_score for sequence in scored), default=1.0)
    highest = max((sequence.highest_score for sequence in scored), default=1.0)
    if lowest == highest and abs(lowest) == 1:
        return None
    if lowest < 0 or highest > 1:
        log.warning("%s has scores from %g to %g, which are scaled to 0..1", path, lowest, highest)
    return min(lowest, 0.0), max(highest, 1.0)


@dataclass(frozen=True)
class _Frames:
    """Iterate over it for a record of each frame. Only a file that is not sorted by frame is held in memory."""

    sequences: Sequence[_Sequence]
    names: Mapping[int, str]
    score_range: tuple[float, float] | None
    is_ground_truth: bool

    def __iter__(self) -> Iterator[Record]:
        for sequence in self.sequences:
            with_boxes = self._frames_with_boxes(sequence)
            due = next(with_boxes, None)
            for frame in range(sequence.length):
                time = None if sequence.rate is None else round(frame / sequence.rate, 6)
                if due is not None and due[0] == frame:
                    yield Record(sequence.name, *sequence.size_wh, due[1], frame=frame, time=time)
                    due = next(with_boxes, None)
                else:
                    yield Record(sequence.name, *sequence.size_wh, frame=frame, time=time)

    def _frames_with_boxes(self, sequence: _Sequence) -> Iterator[tuple[int, Detections]]:
        tables = _tables(sequence.file)
        if not sequence.is_sorted:
            whole = np.concatenate(list(tables))
            tables = iter([whole[whole[:, _FRAME].argsort(kind="stable")]])
        parts = (part for table in tables for part in np.split(table, np.flatnonzero(np.diff(table[:, _FRAME])) + 1))
        for number, of_frame in groupby(parts, lambda part: int(part[0, _FRAME])):
            yield number - sequence.first_frame, self._detections(np.concatenate(list(of_frame)), sequence)

    def _detections(self, rows: Floats, sequence: _Sequence) -> Detections:
        scores = np.ones(len(rows))
        if self.score_range is not None and not sequence.has_flags:
            low, high = self.score_range
            scores = (rows[:, _SCORE] - low) / (high - low)
        class_ids = np.zeros(len(rows))
        if rows.shape[1] == _CLASSED_COLUMNS:
            class_ids = np.maximum(rows[:, _CLASS] - 1, 0)
        found = Detections.of(xywh_to_xyxy(rows[:, _BOX]), scores, class_ids, self.names)
        if rows[:, _TRACK].max() > NO_TRACK:
            found = found.with_tracks(np.maximum(rows[:, _TRACK], NO_TRACK))
        return self._flagged(found, rows, sequence) if sequence.has_flags else found

    def _flagged(self, found: Detections, rows: Floats, sequence: _Sequence) -> Detections:
        """Leave out the objects that do not count. Ground truth keeps those that it is no mistake to find."""
        counts = rows[:, _SCORE] != 0
        if not self.is_ground_truth:
            return found[counts]
        found = annotated(found, [NO_GEOMETRY] * len(found), difficult=~counts)
        if self.names or sequence.counted_classes != {_PEDESTRIAN}:
            return found
        people = found[np.isin(rows[:, _CLASS], (_PEDESTRIAN, *_DISTRACTORS))]
        return replace(people, top_classes=np.zeros_like(people.top_classes))


def _surveyed(request: ReadRequest, file: Path) -> _Sequence:
    sequence = _described(file)
    is_ground_truth = request.is_ground_truth or file.stem == "gt" or file.absolute().parent.name == "gt"
    sequence.has_flags = is_ground_truth
    last_frame = previous_frame = 0
    for table in _tables(file):
        frames, scores = table[:, _FRAME], table[:, _SCORE]
        sequence.is_sorted &= bool((np.diff(frames, prepend=previous_frame) >= 0).all())
        sequence.first_frame = min(sequence.first_frame, int(frames.min()))
        sequence.lowest_score = min(sequence.lowest_score, scores.min())
        sequence.highest_score = max(sequence.highest_score, scores.max())
        is_labelled = is_ground_truth and not (scores % 1).any()  # results may have been saved as gt.txt, for CVAT
        sequence.is_from_tracker |= not is_labelled and bool(table[:, _TRACK].max() > NO_TRACK)
        if table.shape[1] == _CLASSED_COLUMNS:
            sequence.counted_classes.update(table[scores != 0, _CLASS].tolist())
        last_frame, previous_frame = max(last_frame, int(frames.max())), frames[-1]
    if sequence.first_frame == 0:
        log.warning("%s has a frame 0, so its frames are taken to count from 0 and not from 1", file)
    length = last_frame + 1 - sequence.first_frame
    if 0 < sequence.length < length:
        log.warning("%s has %s, but its %s states %d", file, counted(length, "frame"), _INFO, sequence.length)
    sequence.length = max(sequence.length, length)
    return sequence


def _described(file: Path) -> _Sequence:
    """Read the seqinfo.ini of a file that lies in a sequence's det/ or gt/."""
    folder = file.resolve().parent
    if folder.name not in ("det", "gt"):
        return _Sequence(file, file.stem)
    path = folder.with_name(_INFO)
    if not path.is_file():
        return _Sequence(file, folder.parent.name if file.stem == folder.name else file.stem)
    parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=("#", ";"))
    try:
        parser.read_string(read_text(path, MAX_LABEL_BYTES))
        info = parser["Sequence"]
        width, height, length = (info.getint(key, 0) for key in ("imWidth", "imHeight", "seqLength"))
        rate = info.getfloat("frameRate")
    except (configparser.Error, KeyError, ValueError) as error:
        raise FormatError(f"{path}: expected [Sequence] and lines such as frameRate=30 ({error})") from error
    if not (0 <= length <= MAX_FRAMES and 0 <= min(width, height) <= max(width, height) <= MAX_ID):
        raise FormatError(f"{path}: seqLength must be from 0 to {MAX_FRAMES:,}, and the image's size in pixels")
    if rate is not None and not 1e-6 < rate < 1e6:
        raise FormatError(f"{path}: frameRate must be a number of frames a second, not {rate:g}")
    return _Sequence(file, folder.parent.name, (width, height), rate, length, is_described=True)


def _class_names(file: Path) -> dict[int, str]:
    """Read the labels.txt that CVAT puts beside gt.txt."""
    path = file.with_name("labels.txt")
    if file.stem != "gt" or not path.is_file():
        return {}
    return dict(enumerate(filter(None, map(str.strip, read_text(path, MAX_LABEL_BYTES).split("\n")))))


def _tables(file: Path) -> Iterator[Floats]:
    """Yield a file's rows, checked, some thousands at a time."""
    columns = None
    with opened(file) as stream:
        lines = enumerate(map(_cells, split_lines(decode_text(stream, "replace"), _LONGEST_LINE)), 1)
        for batch in in_batches(((number, line) for number, line in lines if not line.isspace()), _LINES_AT_ONCE):
            columns = columns or max(len(batch[0][1].split()), _FEWEST_COLUMNS)
            table = _table([line for _, line in batch], columns)
            if table is None:
                number, line = next((number, line) for number, line in batch if _table([line], columns) is None)
                raise FormatError(
                    f"{file}, line {number}: expected {columns} numbers, with a whole frame up to {MAX_FRAMES:,}, a "
                    f"whole track and a size that is not negative, as in {_EXAMPLE}; found {line.strip()[:80]!r}"
                )
            yield table


def _table(lines: list[str], columns: int) -> Floats | None:
    """Return None unless all lines are valid."""
    try:
        table: Floats = np.loadtxt(lines, ndmin=2, comments=None)
    except ValueError:
        return None
    if table.shape[1] != columns or not (np.abs(table) <= MAX_ID).all():
        return None
    frames = table[:, _FRAME]
    is_whole = (table[:, [_FRAME, _TRACK]] % 1 == 0).all()
    is_in_range = frames.min() >= 0 and frames.max() <= MAX_FRAMES and table[:, _SIZE].min() >= 0
    return table if is_whole and is_in_range else None


def write(request: WriteRequest) -> Iterator[tuple[str, Iterable[str]]]:
    """Yield a file's name and its lines for each video. Without videos, the images are the frames of one."""
    if sum(count > 0 for count in request.box_counts.values()) > 1:
        log.warning("MOTChallenge's results have no classes; to keep them apart, export each with --classes")
    videos = request.videos
    if not videos:
        numbers = _frame_numbers(request.keys)
        records = sorted(request.records(), key=lambda record: numbers[record.image])
        yield "det.txt", (_lines(record, numbers[record.image], request) for record in records)
        return
    photos = {image for image, _ in request.keys}.difference(videos)
    if photos:
        log.warning("MOTChallenge's format is for videos, and leaves out %s", counted(len(photos), "image"))
    # TrackEval expects each file to be named for its sequence.
    names = {video: f"{stem}.txt" for stem, video in videos_by_stem(videos).items()}
    frames = (record for record in request.records() if record.frame is not None)
    for video, of_video in groupby(frames, lambda record: record.image):
        if video not in names:
            raise FormatError(f"the frames of {video} do not come together; finish the run, and export it then")
        yield names.pop(video), (_lines(record, (record.frame or 0) + 1, request) for record in of_video)


def _frame_numbers(keys: Sequence[ImageKey]) -> dict[str, int]:
    """Return the number that each image's name ends in, as in img1/000001.jpg."""
    matches = {image: re.search(r"[0-9]{1,9}$", PurePosixPath(image).stem) for image, _ in keys}
    numbers = {image: int(match[0]) for image, match in matches.items() if match}
    if len(set(numbers.values())) < len(matches):
        raise UsageError("--to mot needs a video, or the frames of one as images whose names end in their numbers")
    shift = 1 if 0 in numbers.values() else 0
    return {image: number + shift for image, number in numbers.items()}


def _lines(record: Record, frame: int, request: WriteRequest) -> str:
    found = record.detections
    if request.has_tracks:
        found = found[found.track_ids != NO_TRACK]
        request.losses[UNTRACKED] += len(record.detections) - len(found)
    rows = sorted(zip(found.track_ids.tolist(), found.boxes.tolist(), found.scores.tolist(), strict=True))
    return "".join(
        f"{frame},{track},{left:.2f},{top:.2f},{right - left:.2f},{bottom - top:.2f},{score:.6g},-1,-1,-1\n"
        for track, (left, top, right, bottom), score in rows
    )
