"""Reading a run folder."""

import os
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from detpost.core.detections import Detections
from detpost.core.record import Record
from detpost.core.text import counted
from detpost.errors import FormatError, UsageError, log
from detpost.runs.header import RunHeader, parse_header, read_header
from detpost.runs.records import count_records, read_records
from detpost.runs.table import box_columns, summary_html
from detpost.settings import PathLike

HEADER, RECORDS, REPORT, IMAGES = "run.json", "detections.jsonl", "report.txt", "images"
DEFAULT_PARENT = Path("runs")


@dataclass(frozen=True)
class Run:
    """A run folder. Iterate over it to stream its records in the file's order.

    Attributes:
        path: The file of the records. It is absolute, so that a change of directory does no harm.
        header: run.json as a dict; empty for records on their own.
    """

    path: Path
    header: dict[str, Any] = field(repr=False)
    _given_path: Path = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_given_path", self.path)
        object.__setattr__(self, "path", self.path.absolute())

    def __iter__(self) -> Iterator[Record]:
        _check_unreplaced(self)
        records = read_records(self.path, may_be_torn=not self.finished)
        if not self.info.needs_migration:
            return records
        from detpost.runs.migration import migrated  # loads post-processing, which no other run needs

        return (migrated(record, self.info) for record in records)

    def __len__(self) -> int:
        return len(self.records)

    @cached_property
    def records(self) -> list[Record]:
        """All records, sorted."""
        return sorted(iter(self), key=lambda record: record.key)

    @cached_property
    def info(self) -> RunHeader:
        """run.json as a typed object, as in `run.info.settings.conf`."""
        return parse_header(self.header)

    @property
    def finished(self) -> bool:
        """Whether every source was run. If not, the images without a record were not run."""
        return self.info.finished and not self.lacking

    @cached_property
    def lacking(self) -> int:
        """How many records are missing from a finished run, for example because its file was cut short."""
        info = self.info
        stated = info.records
        if stated is None and info.devices.device:  # older runs state no number, but each source has a record
            stated = info.sources.count
        return max(0, stated - count_records(self.path)) if stated and info.finished else 0

    @property
    def names(self) -> dict[int, str]:
        """All of the model's class names, where the header has them."""
        return {class_id: name for class_id, name in enumerate(self.info.card.names or ()) if name}

    @property
    def labels_are_detections(self) -> bool:
        """Whether a box's further labels count on their own: they went through NMS, or the model needs none."""
        return not self.info.needs_nms or bool(self.info.settings.multi_label)

    def to_table(self) -> dict[str, list[Any]]:
        """Return {column: values} with a row for each box above the threshold, for pandas or polars.

        The columns include `image`, `label`, `class_id`, `score`, `left`, `top`, `right`, `bottom`, the image's `width`
        and `height`, a video's `frame` and `time`, the time of capture `taken`, and `track` and `interpolated`.
        """
        return box_columns(self)

    def _repr_html_(self) -> str:
        facts = path_of(self), self.info.model.name, None if self.finished else "unfinished"
        return summary_html(", ".join(map(str, filter(None, facts))), self)

    @cached_property
    def source_root(self) -> Path | None:
        """The folder that the keys are relative to, also if it has moved together with the run."""
        roots = self.info.sources.roots(self.path.parent)
        if len(roots) > 1:
            with suppress(FormatError), closing(read_records(self.path)) as records:
                first = next((record.image for record in records), "")
                roots = self.info.sources.roots(self.path.parent, first)
            log.warning("taking the run's images from %s, not from %s; --images chooses", *roots)
        return next(iter(roots), None)


def _check_unreplaced(run: Run) -> None:
    """Refuse to read records under the header of a run that was overwritten since it was opened."""
    path = run.path.with_name(HEADER)
    if run.header and path.exists():
        now = read_header(path)
        if any(now.get(key) != run.header.get(key) for key in ("model", "card", "settings")):
            raise UsageError(f"{path.parent} now holds another run than when it was opened; give each its own folder")


def path_of(run: Run | PathLike) -> Path:
    """Return the path that a command would be given: as the user wrote it, while that leads to the run."""
    if isinstance(run, Run):
        _check_unreplaced(run)
        records = run._given_path if run._given_path.absolute() == run.path else run.path
        return records.parent if run.header else records
    if not isinstance(run, str | os.PathLike):
        advice = "; pass results in memory as {image name: Detections}" if isinstance(run, Detections | list) else ""
        raise UsageError(f"expected a Run or a path, found {type(run).__name__}{advice}")
    return Path(run)


def read_run(path: Run | PathLike) -> Run:
    """Open a run folder, or a detections.jsonl on its own."""
    path = path_of(path)
    records = path
    if path.is_dir():
        records = path / RECORDS
    elif path.name == HEADER:
        records = path.with_name(RECORDS)
    if not records.is_file():
        raise FormatError(
            f"{path} is no run folder: it has no {RECORDS}" if path.is_dir() else f"there is no run {path}"
        )
    beside = records.with_name(HEADER)
    run = Run(records, read_header(beside) if records.name == RECORDS and beside.exists() else {})
    if run.lacking:
        lost = counted(run.lacking, "record")
        log.warning("%s is not whole: it lacks %s that it once had; repeat its command to fix it", records.parent, lost)
    elif not run.finished:
        log.warning("%s is unfinished, so some images were not run; repeat its command to finish it", records.parent)
    return run


def numbered_runs() -> list[Path]:
    """Return runs/1, runs/2, ... in that order."""
    found = [path for path in DEFAULT_PARENT.glob("[0-9]*") if path.name.isascii() and path.name.isdigit()]
    return sorted(found, key=lambda path: int(path.name))
