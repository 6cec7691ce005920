"""The first pass of an export: which images, classes and shapes there are, and which images must be left out."""

from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np

from detpost.core.detections import Detections
from detpost.core.record import Record
from detpost.core.text import counted, first_few
from detpost.core.tracks import NO_TRACK, SAME_CLASS
from detpost.data.coverage import Coverage, Gap
from detpost.data.dataset import Dataset
from detpost.data.filter import Filter
from detpost.data.shape_columns import details_of
from detpost.errors import FormatError, Notice, log, warn
from detpost.formats.table import Format
from detpost.formats.writing import ImageKey
from detpost.runs.gaps_note import GapsNote

_MOST_NAMED = 20


@dataclass
class Survey:
    names: dict[int, str]
    undoes_tracking: bool = False
    has_untracked: bool = False  # the results have tracks, and boxes that are in none
    has_outvoted: bool = False  # some box has its track's class, and not the one that the model gave
    has_newer_source: bool = False  # than another tool's results. The export will be newer still, which would hide that
    positions: dict[ImageKey, int] = field(default_factory=dict)  # of each image's last record
    sizes: dict[str, tuple[int, int]] = field(default_factory=dict)  # by title, of the images to write
    left_out: dict[str, Notice] = field(default_factory=dict)  # by title
    partial: dict[str, Notice] = field(default_factory=dict)  # images that are written, but may lack boxes
    unchecked: list[str] = field(default_factory=list)  # images that are written as empty, though their file is gone
    box_counts: Counter[int] = field(default_factory=Counter)  # by class id, of the classes that were chosen
    shape_kinds: set[str] = field(default_factory=set)
    point_counts: set[int] = field(default_factory=set)  # the numbers of keypoints that boxes have
    properties: Counter[str] = field(default_factory=Counter)  # how many objects have each of `PROPERTIES`
    attribute_names: set[str] = field(default_factory=set)

    def add(self, record: Record, passing: Detections, chosen: Detections) -> None:
        self.sizes[record.title] = record.width, record.height
        self.box_counts.update(chosen.class_ids.tolist())
        if chosen.tracks is not None:
            self.properties["tracks"] += int((chosen.track_ids != NO_TRACK).sum())
        if chosen.annotations is not None:
            self.properties["crowd"] += int(chosen.annotations.crowd.sum())
            self.properties["difficult"] += int(chosen.annotations.difficult.sum())
            for details in details_of(chosen):
                self.properties["attributes"] += bool(details.attributes)
                self.properties["hidden"] += details.hidden is not None and bool(details.hidden.any())
                self.attribute_names.update(details.attributes or ())
        for found in (record.detections, record.below):
            self.shape_kinds.update(found.shapes)
            if found.keypoints is not None:
                self.point_counts.add(found.keypoints.shape[1])
            self.names.update({key: name for key, name in found.names.items() if name and key not in self.names})
        for class_id in passing.class_ids.tolist():
            self.names.setdefault(class_id, str(class_id))

    def gaps_note(self, source: Dataset, target: Format, box_filter: Filter) -> GapsNote:
        """Return what the export lacks. Ground truth that is cut down by the filter is a data set of its own."""
        coverage = source.coverage
        keeps_outvoted = target.keeps_detected_classes and box_filter.classes is None
        return GapsNote(
            unfinished=not coverage.finished,
            cut_off=[title for title, gap in self.partial.items() if gap.code == Gap.CUT_OFF],
            invalid=[title for title, gap in self.partial.items() if gap.code != Gap.CUT_OFF],
            left_out=() if target.lists_failed else self.left_out.keys(),
            classes=self._only_classes(coverage, box_filter) if target.has_classes else (),
            every=coverage.every if any(frame is not None for _, frame in self.positions) else 1,
            region=_region_text(coverage, box_filter),
            from_report=coverage.hides_limits,
            tracks_only=coverage.tracks_only or (target.drops_untracked and self.has_untracked),
            doubted=coverage.doubt is not None or self.has_newer_source or (self.has_outvoted and not keeps_outvoted),
        )

    def _only_classes(self, coverage: Coverage, box_filter: Filter) -> list[str]:
        chosen, searched = box_filter.classes, coverage.searched_labels(self.names)
        if chosen is not None and coverage.has_scores and (searched or self.names.keys() - chosen):
            return [self.names.get(class_id, str(class_id)) for class_id in chosen]
        return searched

    def report(self, lists_failed: bool) -> None:
        fate = "marked as failed" if lists_failed else "left out"
        failed = {title: gap for title, gap in self.left_out.items() if gap.code == Gap.FAILED}
        _warn_of(failed, f"failed in the run, {fate}")
        _warn_of({title: gap for title, gap in self.left_out.items() if title not in failed}, f"not known, {fate}")
        _warn_of(self.partial, "written with fewer boxes than there may be")
        if self.unchecked:
            message = (
                f"{counted(len(self.unchecked), 'image')} without boxes could not be found to check that they are "
                f"unchanged ({first_few(self.unchecked)}); --images names their folder"
            )
            warn(Notice(Gap.SOURCE_MISSING, message))


def _region_text(coverage: Coverage, box_filter: Filter) -> str:
    if box_filter.region is None or not coverage.has_scores:
        return coverage.region
    return "~".join(filter(None, dict.fromkeys([coverage.region, box_filter.region.outline])))


def _warn_of(gaps: dict[str, Notice], what: str) -> None:
    titles_by_gap: dict[Notice, list[str]] = {}
    for title, gap in gaps.items():
        titles_by_gap.setdefault(gap, []).append(title)
    reasons = [f"{first_few(titles, _MOST_NAMED)} ({gap})" for gap, titles in titles_by_gap.items()]
    if reasons:
        message = f"{counted(len(gaps), 'image')} {what}: {first_few(reasons, _MOST_NAMED)}"
        warn(Notice(next(iter(titles_by_gap)).code, message))


def passing_boxes(dataset: Dataset, record: Record, box_filter: Filter, undoes_tracking: bool) -> Detections:
    if undoes_tracking:
        record = record.as_detected()
    if dataset.further_are_detections:
        record = replace(record, detections=record.detections.flattened(), below=record.below.flattened())
    return box_filter(record)


def take_survey(dataset: Dataset, box_filter: Filter, states_absence: bool, undoes_tracking: bool) -> Survey:
    """Read all records once. With `states_absence`, leave out the images whose labels would be a false claim."""
    survey, repeated = Survey(dict(dataset.names), undoes_tracking), []
    any_class = replace(box_filter, classes=None)  # the other classes keep their names and places too
    conf = box_filter.lowest_applied
    source_key, source_gap = None, None
    for position, record in enumerate(dataset):
        if (record.image, record.frame) in survey.positions:
            repeated.append(record.title)
            for table in (survey.sizes, survey.left_out, survey.partial):
                table.pop(record.title, None)
        survey.positions[record.image, record.frame] = position
        if record.image != source_key:
            source_key = record.image
            source_gap = _source_gap(dataset, source_key, states_absence)
            survey.has_newer_source = survey.has_newer_source or _is_newer_source(dataset, source_key)
        passing = passing_boxes(dataset, record, any_class, undoes_tracking)
        chosen = passing if box_filter.classes is None else passing[np.isin(passing.class_ids, box_filter.classes)]
        record_gap = dataset.coverage.record_gap(record, conf)
        is_negative = states_absence and not len(chosen)
        reason = _reason_to_leave_out(record_gap, source_gap, is_negative)
        if reason is None and is_negative and record.frame is None:
            reason = dataset.coverage.photo_gap(
                dataset.source_path(record.image), (record.width, record.height), record.taken
            )
        if reason is not None:
            survey.left_out[record.title] = reason
            continue
        survey.add(record, passing, chosen)
        survey.has_outvoted |= passing.tracks is not None and bool((passing.tracks.detected_as != SAME_CLASS).any())
        survey.has_untracked |= dataset.has_tracks and NO_TRACK in chosen.track_ids
        if is_negative and source_gap is not None:
            survey.unchecked.append(record.title)
        if record_gap is not None:
            survey.partial[record.title] = record_gap
    if not survey.positions:
        raise FormatError(f"{dataset.path} holds no records, so there is nothing to export")
    if repeated:
        log.warning("recorded more than once, and the last record counts: %s", first_few(repeated))
    return survey


def _is_newer_source(dataset: Dataset, key: str) -> bool:
    """Labels without scores are not asked: those of a data set are often unpacked before its images."""
    files, path = dataset.coverage.files, dataset.source_path(key)
    return dataset.coverage.has_scores and files is not None and path is not None and files.are_older_than(path)


def _source_gap(dataset: Dataset, key: str, states_absence: bool) -> Notice | None:
    coverage, path = dataset.coverage, dataset.source_path(key)
    known = coverage.known_source_gap(key, path)
    if known is not None or path is None or not states_absence:
        return known
    return coverage.source_gap(key, path)


def _reason_to_leave_out(record_gap: Notice | None, source_gap: Notice | None, is_negative: bool) -> Notice | None:
    """An empty label beside a file that may be another is a false claim. A file that is gone is not mislabelled."""
    for gap in (record_gap, source_gap):
        if gap is None or gap.code == Gap.SOURCE_MISSING:
            continue
        if is_negative or gap.code in (Gap.FAILED, Gap.SOURCE_CHANGED):
            return gap
    return None
