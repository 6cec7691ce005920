"""Reading a run folder."""

import json
import logging
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import msgspec

from detpost.core.record import Record
from detpost.core.text import read_text
from detpost.errors import FormatError
from detpost.runs.records import read_records
from detpost.runs.rows import Finite, reason_of
from detpost.settings import PathLike

FORMAT = 1
HEADER, RECORDS, REPORT, PICTURES = "run.json", "detections.jsonl", "report.txt", "images"
DEFAULT_PARENT = Path("runs")
_MAX_HEADER_BYTES = 32 * 2**20


class _Settings(msgspec.Struct):
    conf: Finite | None = None
    floor: Finite | None = None
    iou: Finite | None = None
    every: Annotated[int, msgspec.Meta(ge=1, le=sys.maxsize)] = 1


class _Header(msgspec.Struct):
    """The fields that are computed with. The others are only compared and shown, so they may hold anything."""

    settings: _Settings | None = None
    baked: _Settings | None = None


@dataclass(frozen=True)
class Run:
    """Iterate over it to stream the records in the file's order, or take `records` for all of them, sorted."""

    path: Path  # of the records
    header: dict[str, Any]  # run.json; empty for records on their own

    def __iter__(self) -> Iterator[Record]:
        return read_records(self.path, may_be_torn=not self.finished)

    def __len__(self) -> int:
        return len(self.records)

    @cached_property
    def records(self) -> list[Record]:
        return sorted(iter(self), key=lambda record: record.key)

    @property
    def finished(self) -> bool:
        """If not, the pictures without a record were not run."""
        return self.header.get("finished") is not False

    @property
    def names(self) -> dict[int, str]:
        """All of the model's class names, where the header has them."""
        names = self.section("card").get("names")
        return (
            {i: name for i, name in enumerate(names) if name and isinstance(name, str)}
            if isinstance(names, list)
            else {}
        )

    @property
    def labels_are_detections(self) -> bool:
        """Whether a box's further labels count on their own: they went through NMS, or the model needs none."""
        output = self.section("card").get("output")
        needs_no_nms = isinstance(output, dict) and output.get("nms") is False
        return needs_no_nms or self.section("settings").get("multi_label") is True

    def section(self, name: str) -> dict[str, Any]:
        section = self.header.get(name)
        return section if isinstance(section, dict) else {}

    def threshold(self, name: str) -> float | None:
        """Return the setting "conf" or "floor"."""
        value = self.section("settings").get(name)
        return float(value) if isinstance(value, int | float) else None

    @property
    def source_root(self) -> Path | None:
        """The folder that the keys are relative to, also if it has moved together with the run."""
        sources = self.section("sources")
        places = (
            self.path.parent / place for place in map(sources.get, ("root", "from_run")) if isinstance(place, str)
        )
        return next((place for place in places if os.path.isdir(place)), None)  # noqa: PTH112 (never raises)


def read_run(path: PathLike) -> Run:
    """Open a run folder, or a detections.jsonl on its own."""
    path = Path(path)
    records = path / RECORDS if path.is_dir() else path.with_name(RECORDS) if path.name == HEADER else path
    if not records.is_file():
        raise FormatError(
            f"{path} is no run folder: it has no {RECORDS}" if path.is_dir() else f"there is no run {path}"
        )
    beside = records.with_name(HEADER)
    run = Run(records, read_header(beside) if records.name == RECORDS and beside.exists() else {})
    if not run.finished:
        logging.getLogger("detpost").warning(
            "%s is unfinished, so some pictures were not run; repeat its command to finish it", records.parent
        )
    return run


def read_header(path: Path) -> dict[str, Any]:
    try:
        header = json.loads(read_text(path, _MAX_HEADER_BYTES))
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(header, dict) or not isinstance(header.get("format"), int):
        raise FormatError(f'{path} is not the header of a run: it has no "format"')
    if header["format"] != FORMAT:
        raise FormatError(f"{path} has format {header['format']}, and this detpost reads {FORMAT}; upgrade detpost")
    try:
        msgspec.convert({key: header.get(key) for key in _Header.__struct_fields__}, _Header)
    except (msgspec.ValidationError, ValueError) as error:
        raise FormatError(f"{path} is damaged: {reason_of(error)}") from error
    return header


def numbered_runs(parent: Path = DEFAULT_PARENT) -> list[Path]:
    """Return runs/1, runs/2, ... in that order."""
    found = [path for path in parent.glob("[0-9]*") if path.name.isascii() and path.name.isdigit()]
    return sorted(found, key=lambda path: int(path.name))
