"""Count the tracks of each video, or their crossings of lines."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby, product
from operator import attrgetter

import numpy as np
from msgspec.structs import replace

from detpost.core.region import Line, Region
from detpost.core.text import counted
from detpost.data.coverage import Gap
from detpost.data.scan import Scan, ScannedRecord
from detpost.errors import Notice, warn
from detpost.jobs.count.crossings import Crossing, LineWatch
from detpost.jobs.count.question import Question
from detpost.jobs.count.subtotals import Subtotal, box_subtotals

_NO_TRACKS = Notice("photo", "only videos have tracks; --by event counts photos too")
_NOT_LINKED = Notice(Gap.SKIPPED_FRAMES, "none of its boxes could be linked across frames; detect with a lower --every")


@dataclass(slots=True)
class _Individual:
    watches: list[LineWatch[ScannedRecord]]  # one for each line
    label: str | None = None  # once one of its boxes has passed the filter's classes and thresholds
    first_seen: dict[str, ScannedRecord] = field(default_factory=dict)  # by region
    boxes: int = 0


class IndividualCounter:
    """An individual counts where one of its boxes is, when it is first seen there; a crossing where and when it is."""

    def __init__(self, scan: Scan, question: Question, region: Region | None) -> None:
        self._scan = scan
        self._question = question
        # Without the grouping, all regions are one and have no name. So are all lines.
        self._regions: dict[str, Region | None] = {"": region}
        if region is not None and "region" in question.by:
            self._regions = dict(region.by_name())
        self._line_names = [""] * len(question.lines)
        if "line" in question.by:
            self._line_names = [line.name or f"line {number}" for number, line in enumerate(question.lines, 1)]
        self._places = list(product(self._regions, dict.fromkeys(self._line_names or [""])))
        self._tracked: Counter[str] = Counter()  # the boxes that pass the filter, by label
        self._untracked: Counter[str] = Counter()

    def subtotals(self, records: Iterable[ScannedRecord]) -> Iterator[Subtotal]:
        """Yield an empty subtotal for each record as it comes, and at the end of a video what was counted in it."""
        is_sampled = self._scan.dataset.coverage.every > 1
        for key, frames in groupby(records, attrgetter("image")):
            has_boxes = False
            individuals: dict[int, _Individual] = {}  # each video numbers its own tracks
            for record in frames:
                if record.frame is None and record.labels and not self._question.lines:
                    yield from self._of_photo(record)
                    continue
                has_boxes |= record.frame is not None and bool(record.labels)
                self._follow(record, individuals)
                for region, line in self._places:
                    yield Subtotal.of(record, (), region, line)
            for individual in individuals.values():
                if individual.label is not None:
                    yield from self._counted(individual, individual.label)
            if is_sampled and has_boxes and all(individual.boxes == 1 for individual in individuals.values()):
                self._scan.report(_NOT_LINKED, f"{key} may be miscounted")
        self._warn_of_untracked_boxes()

    def _warn_of_untracked_boxes(self) -> None:
        for label, untracked in sorted(self._untracked.items()):
            if untracked > self._tracked[label]:
                boxes = counted(untracked + self._tracked[label], "box", "boxes")
                message = f"{label}: {untracked:,} of {boxes} left out, as too brief, weak or fast to form a track"
                warn(Notice("untracked", message))

    def _of_photo(self, record: ScannedRecord) -> Iterator[Subtotal]:
        """The boxes of one photo are individuals, but those of several may be the same ones."""
        if not self._question.needs_events:
            self._scan.report(_NO_TRACKS, f"{record.image} is not counted")
            record = replace(record, labels=[], boxes=(), gap=_NO_TRACKS)
        return box_subtotals([record], [name for name in self._regions if name])

    def _follow(self, record: ScannedRecord, individuals: dict[int, _Individual]) -> None:
        moment = replace(record, labels=[], boxes=(), gap=None)
        for box in record.boxes:
            if box.passes and box.regions and record.frame is not None:
                tally = self._untracked if box.track is None else self._tracked
                tally[box.label] += 1
            if box.track is None:
                continue
            individual = individuals.get(box.track)
            if individual is None:
                individual = individuals[box.track] = _Individual([LineWatch(line) for line in self._question.lines])
            individual.boxes += 1
            if box.passes and individual.label is None:
                individual.label = box.label
            for region in box.regions:
                individual.first_seen.setdefault(region, moment)
            for watch in individual.watches:
                watch.step(box.box, moment)

    def _counted(self, individual: _Individual, label: str) -> Iterator[Subtotal]:
        if not self._question.lines:
            for region, moment in individual.first_seen.items():
                yield replace(Subtotal.of(moment, [label], region), images=0)
        seen = set()
        for line, name, watch in zip(self._question.lines, self._line_names, individual.watches, strict=True):
            for crossing in watch.finish():
                for region in self._regions_of(crossing, line):
                    if self._question.tracks and (region, name, crossing.is_forward) in seen:
                        continue
                    seen.add((region, name, crossing.is_forward))
                    backward = None if crossing.is_forward else {label: 1}
                    yield replace(Subtotal.of(crossing.moment, [label], region, name), images=0, backward=backward)

    def _regions_of(self, crossing: Crossing[ScannedRecord], line: Line) -> Iterator[str]:
        for name, region in self._regions.items():
            # Half a pixel to either side, since the line may be the region's edge.
            if region is None or region.holds(crossing.point + np.outer([-0.5, 0.5], line.forward)).any():
                yield name
