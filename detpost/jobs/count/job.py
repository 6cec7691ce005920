"""Run a count: check the records against their files, count what was asked for, and group it."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any, Unpack

import numpy as np

from detpost.core.keywords import public
from detpost.core.region import Region
from detpost.core.text import counted, first_few, html_table
from detpost.data.coverage import Gap
from detpost.data.dataset import Dataset
from detpost.data.filter import Filter, filter_for, outside_every_image
from detpost.data.scan import Scan, ScannedRecord
from detpost.data.source_times import SourceTimes
from detpost.errors import Notice, UsageError, warn
from detpost.formats.load import load_with
from detpost.jobs.count.events import event_subtotals
from detpost.jobs.count.individuals import IndividualCounter
from detpost.jobs.count.question import CountOptions, Question, parse_question
from detpost.jobs.count.subtotals import Group, Subtotal, box_subtotals, by_class, grouped
from detpost.jobs.count.text import Layout
from detpost.runs.run import Run
from detpost.settings import PathLike

_GROUPS_OF_FILES = {"image", "event", "folder", "hour", "day"}  # for these, 0 says that the files hold nothing


class BoxCounts(dict[str, Any]):
    """What `detpost count --json` prints, as a dict. `str()` gives the table.

    Attributes:
        failed: The number of images that failed in the run, or whose count may be wrong.
        complete: Whether there are none such, and the run is finished.
    """

    def __init__(self, layout: Layout, groups: Iterable[Group]) -> None:
        self._layout = layout
        self._groups = list(groups)
        self.failed = 0
        self.complete = True
        super().__init__(layout.items(self._groups))

    def __reduce__(self) -> tuple[Any, ...]:
        return BoxCounts, (self._layout, self._groups), vars(self)

    def to_dict(self) -> dict[str, Any]:
        return dict(self)

    def to_csv(self) -> str:
        """Return what `--csv` prints."""
        return "".join(self._layout.csv_text(self._groups))

    def __str__(self) -> str:
        return "".join(self._layout.table_text(self._groups)).rstrip("\n")

    def _repr_html_(self) -> str:
        return html_table([], list(self._layout.table_rows(self._groups)))


@public
def count(run: Run | PathLike, by: str | Sequence[str] = "class", **options: Unpack[CountOptions]) -> BoxCounts:
    """Return {class: count}, inside a dict for each grouping in `by`. A group whose count is unknown has None.

    Boxes are counted; or individuals with `tracks`, crossings with `line`, and visits with `events`.
    """
    job = CountJob(run, by, options)
    counts = BoxCounts(job.layout, job.groups())
    counts.failed, counts.complete = job.scan.failed, job.scan.complete
    return counts


class CountJob:
    """Iterate over `groups()` once. `scan` then tells whether the answer is complete."""

    def __init__(self, run: Run | PathLike, by: str | Sequence[str], options: CountOptions) -> None:
        question = self._question = parse_question(by, options)
        needs_pixels = options.get("region") is not None or bool(question.lines)
        dataset = self._dataset = load_with(run, options, needs_pixels)
        if question.by:
            dataset.warn_if_empty_omitted()
        box_filter = filter_for(dataset, options, strict=True)
        dataset.coverage.require_region(box_filter.region)
        if question.needs_tracks:
            _check_tracks(dataset, box_filter, question)
        self._region, self._classes = box_filter.region, box_filter.classes
        is_by_region = "region" in question.by
        self.scan = Scan(dataset, box_filter, with_boxes=question.needs_tracks, by_region=is_by_region)
        self.layout = Layout(question)

    def groups(self) -> Iterator[Group]:
        question = self._question
        records = self._checked_records()
        if question.needs_times:
            records = self._with_times(records)
        if question.needs_tracks:
            subtotals = IndividualCounter(self.scan, question, self._region).subtotals(records)
        else:
            subtotals = box_subtotals(records, self.scan.region_names)
        if question.needs_events:
            subtotals = event_subtotals(subtotals, question, self.scan.is_in_order)
        video_gap = self._video_gap()
        if video_gap is not None and question.events and not {"image", "event"} & {*question.by}:
            subtotals = (self._with_video_gap(subtotal, video_gap) for subtotal in subtotals)  # it may be one more
        if not question.by:
            return by_class(subtotals if video_gap is None else self._with_absent_classes(subtotals, video_gap))
        groups = grouped(subtotals, question)
        if video_gap is None or "frame" in question.by:
            return groups
        return ((names, self._with_video_gap(subtotal, video_gap)) for names, subtotal in groups)

    def _video_gap(self) -> Notice | None:
        """Return why a 0 for a video may be wrong. Tracks bridge skipped frames, so no crossing hides there."""
        coverage = self._dataset.coverage
        if not self._question.needs_tracks:
            return coverage.unseen_boxes_gap()
        if self._question.lines and not _GROUPS_OF_FILES & {*self._question.by}:
            return None
        return coverage.video_gap()

    def _with_absent_classes(self, subtotals: Iterable[Subtotal], gap: Notice) -> Iterator[Subtotal]:
        """Pass the subtotals on, and then report the classes that were asked for and not seen in any frame."""
        seen: set[str] = set()
        has_frames = False
        for subtotal in subtotals:
            seen.update(subtotal.counts)
            has_frames |= subtotal.has_frames
            yield subtotal
        labels = [self._dataset.names.get(class_id, str(class_id)) for class_id in self._classes or ()]
        absent = [label for label in labels if label not in seen]
        if has_frames and (absent or not seen):
            self.scan.report(gap, f"no {first_few(absent) if absent else 'object'} was counted, but there may be one")

    def _with_video_gap(self, subtotal: Subtotal, gap: Notice) -> Subtotal:
        if subtotal.has_frames and not subtotal.counts and not subtotal.is_partial:
            subtotal.is_partial = True
            self.scan.report(gap, f"{subtotal.image} is not counted as empty")
        return subtotal

    def _checked_records(self) -> Iterator[ScannedRecord]:
        """Report the records whose count may be wrong. That of a file which has changed counts as failed."""
        missing = 0
        has_video = False
        for key, records in groupby(self.scan, attrgetter("image")):
            source_gap, is_missing = self._source_gap(key)
            missing += is_missing
            for record in records:
                has_video |= record.frame is not None
                if record.gap is not None and not record.failed:
                    self.scan.report(record.gap, f"{record.title} may have more boxes")
                if source_gap is not None and source_gap.code == Gap.SOURCE_CHANGED:
                    record.labels, record.boxes, record.gap = [], (), Notice(Gap.FAILED, str(source_gap))
                elif record.gap is None:
                    record.gap = source_gap
                yield record
        if missing:
            files = counted(missing, "file is", "files are")
            warn(Notice(Gap.SOURCE_MISSING, f"{files} not there, and counted as recorded; --images names their folder"))
        if has_video:
            self._say_that_boxes_are_counted()

    def _source_gap(self, key: str) -> tuple[Notice | None, bool]:
        """Report why the records of a file may not describe it, and tell whether it is missing.

        A file that is gone was looked at as it last was. One that is there must be shown to be the same.
        """
        coverage = self._dataset.coverage
        path = None if self._question.as_recorded else self._dataset.source_path(key)
        gap = coverage.pages_gap(key, None) if path is None else coverage.source_gap(key, path)
        is_missing = gap is not None and gap.code == Gap.SOURCE_MISSING
        if is_missing:
            gap = coverage.pages_gap(key, None)
        if gap is not None and gap.code == Gap.MORE_PAGES:
            self.scan.report(gap, f"{key} may have more boxes")
        elif gap is not None:
            fate = "is not counted" if gap.code == Gap.SOURCE_CHANGED else "may be miscounted"
            self.scan.report(Notice(gap.code, f"{gap}; --as-recorded counts what the run saw"), f"{key} {fate}")
        return gap, is_missing

    def _say_that_boxes_are_counted(self) -> None:
        question = self._question
        if question.unit != "boxes" or "frame" in question.by or "event" in question.by:
            return
        advice = "add --tracks or --line" if self._dataset.has_tracks else _how_to_track(self._dataset)
        message = (
            f"this counts boxes, so an object in ten frames of a video counts ten times; for individuals, {advice}"
        )
        warn(Notice("counts-boxes", message))

    def _with_times(self, records: Iterable[ScannedRecord]) -> Iterator[ScannedRecord]:
        times = SourceTimes(self._dataset)
        untimed, last_untimed = 0, None
        for record in records:
            if record.taken is None:
                record.taken = times.taken(record.image, record.time)
            if record.taken is None and record.image != last_untimed and not record.failed:
                untimed, last_untimed = untimed + 1, record.image
            yield record
        if untimed:
            fate = "each is an event of its own" if self._question.needs_events else 'they are under "unknown"'
            message = f"the time of {counted(untimed, 'file')} is not known, such as {last_untimed}; {fate}"
            warn(Notice("unknown-time", message))


def _how_to_track(dataset: Dataset) -> str:
    return f"run `detpost track {dataset.path} -o tracked` and then `detpost count tracked --tracks`"


def _check_tracks(dataset: Dataset, box_filter: Filter, question: Question) -> None:
    if not dataset.has_tracks:
        option = "--line" if question.lines else "--tracks"
        raise UsageError(
            f"{option} needs tracks, and {dataset.path} has none; for a video, {_how_to_track(dataset)}, "
            "or detect with --track; for photos, count --by event",
            code="no-tracks",
        )
    for line in question.lines:
        problem = outside_every_image(dataset, Region((np.array([line.start, line.end]),), (None,)))
        if problem is not None:
            raise UsageError(f"a --line {problem}", code=Gap.NOTHING_PASSES)
    lowest, recorded = box_filter.lowest, box_filter.recorded.conf
    if lowest is not None and recorded is not None and lowest < recorded:
        message = f"the tracks were made from the boxes above {recorded:g}, so a lower --conf adds no individuals"
        warn(Notice("no-effect", message))
