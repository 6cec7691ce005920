"""What `count` is asked for, and which combinations of its options mean something."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real

from detpost.core.region import Line, LineLike, parse_lines
from detpost.data.filter import FilterOptions
from detpost.errors import UsageError, suggestion
from detpost.formats.load import LoadOptions
from detpost.settings import EVENT_GAP, GROUPINGS, check_count


class CountOptions(FilterOptions, LoadOptions, total=False):
    tracks: bool
    line: LineLike | None
    events: bool
    gap: float | None
    depth: int | None
    as_recorded: bool


@dataclass(frozen=True)
class Question:
    by: tuple[str, ...]  # the outermost grouping first; classes are always the innermost, and are not among them
    tracks: bool = False
    lines: tuple[Line, ...] = ()
    events: bool = False
    gap: float = EVENT_GAP
    depth: int | None = None
    as_recorded: bool = False

    @property
    def unit(self) -> str:
        """What is counted, as a column is headed."""
        if self.events:
            return "events"
        if self.lines:
            return "crossings"
        return "tracks" if self.tracks else "boxes"

    @property
    def needs_tracks(self) -> bool:
        return self.tracks or bool(self.lines)

    @property
    def needs_events(self) -> bool:
        return self.events or "event" in self.by

    @property
    def needs_times(self) -> bool:
        return self.needs_events or "hour" in self.by or "day" in self.by

    @property
    def is_by_file(self) -> bool:
        """Whether each group lies within one image or video."""
        return "image" in self.by or "frame" in self.by

    def folder_of(self, key: str) -> str:
        folder = key.rpartition("/")[0]
        if self.depth is not None:
            levels = self.depth + 1 if folder.startswith("/") else self.depth
            folder = "/".join(folder.split("/")[:levels])
        return folder or "."


def parse_question(by: str | Sequence[str], options: CountOptions) -> Question:
    gap, depth = options.get("gap"), options.get("depth")
    check_count("depth", depth)
    if gap is not None and not (isinstance(gap, Real) and 0 <= gap < math.inf):
        raise UsageError(f"--gap must be a number of seconds, not {gap!r}")
    question = Question(
        _parse_groupings(by),
        bool(options.get("tracks")),
        parse_lines(options.get("line")),
        bool(options.get("events")),
        EVENT_GAP if gap is None else gap,
        depth,
        bool(options.get("as_recorded")),
    )
    _refuse_missing_options(question, options)
    _refuse_meaningless(question)
    return question


def _parse_groupings(by: str | Sequence[str]) -> tuple[str, ...]:
    text = ",".join(map(str, by)) if isinstance(by, list | tuple) else str(by)
    names = [name.strip().lower() for name in text.split(",")]
    for name in names:
        if name not in GROUPINGS:
            raise UsageError(f"--by must be one of {', '.join(GROUPINGS)}, not {name!r}{suggestion(name, GROUPINGS)}")
    return tuple(name for name in dict.fromkeys(names) if name != "class")


def _refuse_missing_options(question: Question, options: CountOptions) -> None:
    if "region" in question.by and options.get("region") is None:
        raise UsageError("--by region needs regions, such as --region north=0,0,640,240 --region south=0,240,640,480")
    if "line" in question.by and not question.lines:
        raise UsageError("--by line needs lines, such as --line door=320,0,320,480")
    if options.get("gap") is not None and not question.needs_events:
        raise UsageError("--gap is the time between two events; add --by event or --events")
    if question.depth is not None and not ("folder" in question.by or question.needs_events):
        raise UsageError("--depth cuts the names of folders; add --by folder, --by event or --events")


def _refuse_meaningless(question: Question) -> None:
    if question.needs_events and question.is_by_file:
        raise UsageError("an event spans several images, so it cannot be counted --by image or --by frame")
    if question.events and "event" in question.by:
        raise UsageError("--events counts the events, and --by event lists them; choose one")
    if question.events and question.needs_tracks:
        raise UsageError("--events counts events, not individuals or crossings; for those of each, use --by event")
    if question.unit == "tracks" and "frame" in question.by:
        raise UsageError("a track spans several frames; for the objects in each, use --by frame without --tracks")
