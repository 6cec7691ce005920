"""detections.jsonl: one record a line."""

import codecs
import io
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import msgspec
import numpy as np
from msgspec import Meta, Struct

from detpost.core.detections import BOX_DECIMALS, Detections
from detpost.core.record import Record
from detpost.errors import FormatError

MAX_LINE_BYTES = 64 * 2**20
MAX_LABEL_CELLS = 20_000_000  # boxes times the labels of the box with the most

_Count: TypeAlias = Annotated[int, Meta(ge=0, le=2**31 - 1)]
_Finite: TypeAlias = Annotated[float, Meta(ge=-1e15, le=1e15)]


class _Label(Struct, gc=False, kw_only=True):
    class_id: _Count
    score: _Finite
    label: str | None = None


class _Bands(Struct, gc=False):
    left: tuple[_Finite, _Finite, _Finite]
    top: tuple[_Finite, _Finite, _Finite]
    right: tuple[_Finite, _Finite, _Finite]
    bottom: tuple[_Finite, _Finite, _Finite]


class _Box(_Label, gc=False, kw_only=True):
    box: tuple[_Finite, _Finite, _Finite, _Finite]
    also: tuple[_Label, ...] | None = ()
    bands: _Bands | None = None


class _Line(Struct, gc=False):
    image: str
    width: _Count = 0
    height: _Count = 0
    detections: list[_Box] | None = None
    below: list[_Box] | None = None
    error: str | None = None
    frame: _Count | None = None
    time: float | None = None
    capped: bool = False
    invalid: _Count = 0


_DECODER = msgspec.json.Decoder(_Line, strict=False)  # other writers have 640.0 or "640"
_NOTHING = Detections.empty()


def as_stored(found: Detections) -> Detections:
    """Round as the file does, and sort by the rounded values, so that reading it back changes nothing."""
    scores = found.top_scores.astype(np.float64)
    # Four significant digits: at a threshold of 0.001, four decimals would tie so many scores that AP moved.
    unit = 10.0 ** np.clip(3 - np.floor(np.log10(np.maximum(scores, 1e-18))), 4, 21)
    boxes = np.round(found.boxes.astype(np.float64), BOX_DECIMALS)
    rounded = np.rint(scores * unit) / unit
    bands = None if found.bands is None else np.round(found.bands.astype(np.float64), BOX_DECIMALS)
    stored = Detections(boxes, found.top_classes, rounded, found.names, found.capped, found.invalid, bands)
    return stored.in_report_order()


def record_line(record: Record) -> str:
    """Return the record as JSON, without a line end. It is ASCII, so that any name survives any pipe."""
    fields: dict[str, Any] = {"image": record.image}
    if record.frame is not None:
        fields |= {"frame": record.frame, "time": record.time}
    if record.error is not None:
        return json.dumps(fields | {"error": record.error})
    found = record.detections
    fields |= {"width": record.width, "height": record.height}
    fields |= {"detections": _entries(found), "below": _entries(record.below)}
    if found.capped:
        fields["capped"] = True
    if found.invalid:
        fields["invalid"] = found.invalid
    return json.dumps(fields)


def _entries(found: Detections) -> list[dict[str, Any]]:
    entries = []
    for box, classes, scores in zip(
        found.boxes.tolist(), found.top_classes.tolist(), found.top_scores.tolist(), strict=True
    ):
        best, *also = (
            {"class_id": class_id, "label": found.label(class_id), "score": score}
            for rank, (class_id, score) in enumerate(zip(classes, scores, strict=True))
            if class_id >= 0 or not rank
        )
        entries.append({"box": box, **best, "also": also})
    if found.bands is not None:
        for row in np.flatnonzero(np.isfinite(found.bands).all((1, 2))).tolist():
            entries[row]["bands"] = dict(zip(_Bands.__struct_fields__, found.bands[row].tolist(), strict=True))
    return entries


def parse_record(line: bytes) -> Record:
    """Raises ValueError with the reason."""
    try:
        fields = _DECODER.decode(line)
    except msgspec.ValidationError as error:
        raise ValueError(str(error).replace("`", "").replace("$.", "")) from error
    except (msgspec.DecodeError, RecursionError):
        # Only Python's own parser takes the lone surrogates that stand for a name's bytes which are not UTF-8.
        try:
            fields = msgspec.convert(json.loads(line, parse_constant=_refuse_constant), _Line, strict=False)
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            raise ValueError(f"not a JSON record ({getattr(error, 'msg', error)})") from error
    if fields.error is not None:
        return Record(fields.image, error=fields.error, frame=fields.frame, time=fields.time)
    if fields.detections is None:
        raise ValueError('a record needs "detections" or "error"')
    found = _detections(fields.detections, fields.capped, fields.invalid)
    below = _detections(fields.below) if fields.below else _NOTHING
    return Record(fields.image, fields.width, fields.height, found, below, None, fields.frame, fields.time)


def _refuse_constant(word: str) -> None:
    raise ValueError(f"{word} is no number")


def _detections(entries: list[_Box], capped: bool = False, invalid: int = 0) -> Detections:
    depth = 1 + max([len(entry.also or ()) for entry in entries], default=0)
    if depth * len(entries) > MAX_LABEL_CELLS:
        raise ValueError(f"{len(entries):,} boxes with up to {depth:,} labels each are more than a record may hold")
    classes, scores = np.full((len(entries), depth), -1), np.zeros((len(entries), depth))
    classes[:, 0], scores[:, 0] = [entry.class_id for entry in entries], [entry.score for entry in entries]
    names = {entry.class_id: entry.label for entry in entries if entry.label is not None}
    if clash := next((entry for entry in entries if entry.label not in (None, names.get(entry.class_id))), None):
        raise ValueError(f"class {clash.class_id} is called both {clash.label!r} and {names[clash.class_id]!r}")
    if depth > 1:
        further = [
            (row, rank, one) for row, entry in enumerate(entries) for rank, one in enumerate(entry.also or (), 1)
        ]
        rows, ranks, labels = zip(*further, strict=True)
        classes[rows, ranks], scores[rows, ranks] = [one.class_id for one in labels], [one.score for one in labels]
        names = {one.class_id: one.label for one in labels if one.label is not None} | names
    boxes = np.array([entry.box for entry in entries], np.float64).reshape(-1, 4)
    bands = None
    if banded := {row: msgspec.structs.astuple(entry.bands) for row, entry in enumerate(entries) if entry.bands}:
        bands = np.full((len(entries), 4, 3), np.nan)
        bands[list(banded)] = list(banded.values())
    return Detections(boxes, classes, scores, names, capped, invalid, bands)


def read_records(path: Path, may_be_torn: bool = False) -> Iterator[Record]:
    """Yield records in the file's order. An interrupted run's last line `may_be_torn`."""
    try:
        with path.open("rb") as raw:
            utf16 = raw.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)  # as PowerShell's > writes
            file = io.TextIOWrapper(raw, "utf-16" if utf16 else "utf-8-sig")
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), ""), 1):
                try:
                    if len(line) >= MAX_LINE_BYTES:
                        raise ValueError(f"the line is longer than {MAX_LINE_BYTES // 2**20} MiB")
                    record = None if line.isspace() else parse_record(line.encode())
                except ValueError as error:
                    if may_be_torn and not line.endswith("\n") and len(line) < MAX_LINE_BYTES:
                        logging.getLogger("detpost").warning("%s: the unfinished last line is left out", path)
                        return
                    raise FormatError(f"{path}, line {number}: {error}") from error
                if record is not None:
                    yield record
    except UnicodeError as error:
        raise FormatError(f"{path} is not UTF-8 text") from error
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror}") from error
