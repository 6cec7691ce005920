"""A table with a row for each box, and one for each image that has none: written, and read as scripts write it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice, repeat
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from detpost.core.csv_text import csv_text, plain_cell
from detpost.core.detections import Detections
from detpost.core.documents import MAX_ID
from detpost.core.record import Record
from detpost.core.suffixes import is_image
from detpost.core.text import read_text
from detpost.core.tracks import NO_TRACK, SAME_CLASS, TrackColumns
from detpost.data.dataset import Dataset
from detpost.errors import FormatError
from detpost.formats.building import real_names
from detpost.formats.reading import MAX_TEXT_BYTES, NEEDS_HEADER, ReadRequest
from detpost.formats.scripts.fields import fields_of, role_of
from detpost.formats.scripts.files import files_in, read_files
from detpost.formats.scripts.rows import Rows
from detpost.formats.writing import WriteRequest

COLUMNS = "image frame width height status class_id label score left top right bottom error"
_FURTHER_COLUMNS = "time taken folder track interpolated"  # an export is recognised without them
_UNDO_COLUMNS = "detected_id detected_as"  # of tracked results: the model's class, where the track has another
_MOST_TITLE_LINES, _LONGEST_HEADER = 20, 4096
_DECIMAL_COMMA = re.compile(r'[;\t|]"?(0,[0-9]+|[0-9]+,([0-9]{1,2}|[0-9]{4,}))"?([;\t|]|$)', re.M)
_ISO_TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d")


class _TrackCells(NamedTuple):
    track: int
    interpolated: bool
    detected_id: int
    detected_as: str


_Tracks: TypeAlias = dict[int, list[_TrackCells]]  # by image, for each box


def write(request: WriteRequest) -> Iterator[str]:
    columns = f"{COLUMNS} {_FURTHER_COLUMNS}".split()
    if request.has_tracks:
        columns += _UNDO_COLUMNS.split()
    rows = ((row[: len(columns)] for row in _rows(record)) for record in request.records())
    return _with_note(csv_text(columns, rows), request.gaps_note)


def _with_note(pieces: Iterator[str], note: str) -> Iterator[str]:
    """Add a last column, if there is a note, and put the note in its first cell."""
    if note:
        cells = chain([",note", f',"{note}"'], repeat(","))
        for piece in pieces:
            yield "".join(f"{line}{next(cells)}\r\n" for line in piece.split("\r\n")[:-1])
    yield from pieces


def _rows(record: Record) -> Iterator[Sequence[object]]:
    found = record.detections
    image = record.image, record.frame
    no_box, no_track = [None] * 7, [None] * 4
    size = record.width or None, record.height or None
    when_and_where = record.time, record.taken, record.image.rpartition("/")[0] or "."
    if record.error is not None:
        yield *image, None, None, "failed", *no_box, record.error, *when_and_where, *no_track
    elif not len(found):
        yield *image, *size, "nothing found", *no_box, None, *when_and_where, *no_track
    boxes = found.boxes.round(6).tolist()  # corners computed from another format's sizes carry binary noise
    rows = zip(found.class_ids.tolist(), found.labels, found.scores.tolist(), boxes, _track_cells(found), strict=True)
    for class_id, label, score, box, track in rows:
        yield *image, *size, "found", class_id, label, score, *box, None, *when_and_where, *track


def _track_cells(found: Detections) -> Iterator[Sequence[object]]:
    tracks = found.tracks or TrackColumns.untracked(len(found))
    columns = tracks.ids, tracks.interpolated, tracks.detected_as, found.class_ids
    track_classes: dict[int, int] = {}
    for track, interpolated, detected_id, class_id in zip(*(column.tolist() for column in columns), strict=True):
        if track == NO_TRACK:
            yield None, None, None, None
            continue
        if track in track_classes:  # a further label, which at most changed places with the best one
            detected_id = track_classes[track] if class_id == detected_id else SAME_CLASS
        track_classes.setdefault(track, class_id)
        detected = (None, None) if detected_id == SAME_CLASS else (detected_id, found.label(detected_id))
        yield track, int(interpolated), *detected


def sniff(request: ReadRequest) -> list[Path]:
    if request.is_folder:
        return files_in(request, ".csv")
    is_darknet = ": Predicted in " in request.head
    return [request.path] if _find_header(request.head) and not is_darknet else []


def read(request: ReadRequest, files: Sequence[Path]) -> Dataset:
    tracks: _Tracks = {}
    dataset = read_files(request, files, "CSV", partial(_add_table, tracks))
    boxes = list(chain.from_iterable(tracks.values()))
    if all(box.track == NO_TRACK for box in boxes):
        return dataset
    outvoted = {box.detected_id: box.detected_as for box in boxes if box.detected_id != SAME_CLASS}
    names = real_names(outvoted) | dict(dataset.names)
    records = []
    for index, record in enumerate(dataset):
        cells = tracks.get(index, [])
        if cells and len(cells) == len(record.detections):
            ids, interpolated, detected_ids, _ = zip(*cells, strict=True)
            columns = replace(TrackColumns.of(ids, interpolated), detected_as=np.array(detected_ids))
            record = replace(record, detections=replace(record.detections, names=names, tracks=columns))
        records.append(record)
    return replace(dataset, records=records, names=names)


def _find_header(text: str) -> tuple[int, str] | None:
    """Return the header's line, from 0, and its separator. A title may stand above it."""
    for number, line in enumerate(text.split("\n", _MOST_TITLE_LINES)[:_MOST_TITLE_LINES]):
        if "{" in line:  # a line of JSON has such words too
            continue
        for separator in ",;\t| ":
            names = [name for name in line[:_LONGEST_HEADER].split(separator) if name.strip()]
            fields = fields_of(names)
            # In a sentence, "box" is only a word.
            if len(fields.box) > 1 or (fields.box and len(fields.roles) > max(1, len(fields.unknown))):
                return number, separator
    return None


def _add_table(tracks: _Tracks, rows: Rows, path: Path, default_image: str) -> bool:
    """Add a table's boxes. Without a column of images they belong to `default_image`; return whether that is so."""
    text = read_text(path, MAX_TEXT_BYTES)
    is_image_file = path != rows.path
    if is_image_file and not text.strip():  # what Ultralytics' to_csv() gives for an image without boxes
        rows.image(default_image)
        return False
    header = _find_header(text)
    if header is None:
        raise FormatError(f"{path} has no header; {NEEDS_HEADER}")
    start, separator = header
    rows.decimal_commas = separator != "," and bool(_DECIMAL_COMMA.search(text))
    names_no_images = False
    first_places: dict[int, str] = {}  # by image
    for place, row in _read_rows(rows, path, text, start, separator):
        image = rows.image_of(row, place)
        if not first_places:
            names_no_images = image is None and "image" not in fields_of(row).roles
        if image is None:
            if not names_no_images:
                raise FormatError(f"{place}: this row names no image")
            image = rows.image(default_image)
        first_places.setdefault(image, place)
        rows.box(row, image, place)
        if rows.exported:
            _add_further_cells(rows, tracks, row, image, place)
    _refuse_stray_row(rows, first_places)
    if is_image_file and not first_places:  # it has only the header
        rows.image(default_image)
    return names_no_images


def _add_further_cells(rows: Rows, tracks: _Tracks, row: dict[str, str], image: int, place: str) -> None:
    """Keep the times and tracks of detpost's own export."""
    time, taken, track, interpolated, detected_id, detected_as = (
        row.get(name, "").strip() for name in ("time", "taken", "track", "interpolated", *_UNDO_COLUMNS.split())
    )
    blank = rows.blanks[image]
    if time and blank.time is None:
        blank = rows.blanks[image] = replace(blank, time=rows.number(time, "time", place))
    if blank.taken is None and _ISO_TIME.match(taken):  # a spreadsheet may have respelled it
        rows.blanks[image] = replace(blank, taken=taken)
    if rows.numbers and rows.numbers[-1][0] == image:
        number = int(rows.number(track, "track", place)) if track else NO_TRACK
        is_interpolated = bool(interpolated and rows.number(interpolated, "interpolated", place))
        class_id = rows.number(detected_id, "detected_id", place) if detected_id else SAME_CLASS
        if detected_id and not 0 <= class_id <= MAX_ID:
            raise FormatError(f"{place}: detected_id must be a class id, not {detected_id[:40]!r}")
        tracks.setdefault(image, []).append(_TrackCells(number, is_interpolated, int(class_id), detected_as))


def _refuse_stray_row(rows: Rows, places: dict[int, str]) -> None:
    """One bare word among file names is a spreadsheet's total or its units, not an image."""
    bare = [image for image in places if "." not in rows.name_of(image)]
    if len(bare) == 1 and len(places) > 2 and not rows.exported:
        name = rows.name_of(bare[0])[:40]
        raise FormatError(f"{places[bare[0]]}: {name!r} is no file name, as the other rows have; remove this row")


def _read_rows(rows: Rows, path: Path, text: str, start: int, separator: str) -> Iterator[tuple[str, dict[str, str]]]:
    reader = csv.reader(islice(io.StringIO(text), start, None), delimiter=separator, skipinitialspace=True)
    try:
        first = next(reader)
        header = [name.strip() for name in (first[1:] if first[:1] == ["#"] and separator == " " else first)]
        _check_header(header, f"{path}, line {start + 1}")
        rows.exported = {*map(role_of, COLUMNS.split())} <= {*map(role_of, header)}
        needed = max(index for index, name in enumerate(header) if role_of(name) not in (None, "status", "error")) + 1
        keys = [name or f"column {number}" for number, name in enumerate(header, 1)]  # pandas' index has no name
        for cells in reader:
            place = f"{path}, line {start + reader.line_num}"
            # The header repeats in files joined end to end.
            if not "".join(cells).strip() or [cell.strip('\ufeff" ') for cell in cells] == header:
                continue
            only_image = len(cells) == 1 and is_image(cells[0].strip())
            if "".join(cells[len(header) :]).strip() or (len(cells) < needed and not only_image):
                raise FormatError(f"{place}: expected the header's {len(header)} columns, found {len(cells)}")
            yield place, dict(zip(keys, chain(map(plain_cell, cells), repeat("")), strict=False))
    except csv.Error as error:
        raise FormatError(f"{path}, line {start + reader.line_num}: this is not valid CSV ({error})") from error


def _check_header(header: list[str], place: str) -> None:
    if not fields_of(header).box:
        raise FormatError(f"{place}: this header names no box; {NEEDS_HEADER}")
    for name, count in Counter(header).items():
        if count > 1 and role_of(name):
            raise FormatError(f"{place}: two columns are called {name!r}; keep one")
