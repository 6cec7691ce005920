"""The one filter over stored boxes: classes, thresholds and a region."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TypedDict

import numpy as np

from detpost.arrays import Bools, Floats, Ints
from detpost.core.boxes import centres_of
from detpost.core.detections import Detections
from detpost.core.labels import class_ids_for, thresholds_for, unused_thresholds
from detpost.core.record import Record, Thresholds
from detpost.core.region import Region, RegionLike, parse_region
from detpost.data.coverage import Gap
from detpost.data.dataset import Dataset
from detpost.errors import Notice, UsageError, warn
from detpost.settings import Classes, Conf, parse_conf

_ANY_OTHER_CLASS = -1


class FilterOptions(TypedDict, total=False):
    conf: Conf
    classes: Classes
    region: RegionLike | None


@dataclass(frozen=True)
class Filter:
    """Call it with a record. A box stands or falls with its best label."""

    recorded: Thresholds = field(default_factory=Thresholds)
    conf: float | None = None  # None for the run's own
    by_class: Mapping[int, float] = field(default_factory=dict)
    classes: tuple[int, ...] | None = None
    region: Region | None = None  # a box passes if its centre is inside

    @property
    def lowest(self) -> float | None:
        """The lowest threshold that was asked for."""
        return min((conf for conf in (self.conf, *self.by_class.values()) if conf is not None), default=None)

    @property
    def lowest_applied(self) -> float | None:
        """The lowest threshold of any class that may pass, the run's own included. None if one is not known."""
        class_ids = self.classes or (_ANY_OTHER_CLASS, *self.by_class, *self.recorded.by_class)
        thresholds = [self._threshold_of(class_id) for class_id in class_ids]
        known = [conf for conf in thresholds if conf is not None]
        return min(known) if len(known) == len(thresholds) else None

    @property
    def reaches_below(self) -> bool:
        """Whether scores must be looked at, and not only whether a box is listed."""
        return self.lowest is not None or bool(self.recorded.by_class)

    def _threshold_of(self, class_id: int) -> float | None:
        if class_id in self.by_class:
            return self.by_class[class_id]
        if self.conf is not None:
            return self.conf
        if class_id in self.recorded.by_class:
            return self.recorded.by_class[class_id]
        return self.recorded.conf

    def __call__(self, record: Record) -> Detections:
        """Return the boxes that pass in the report's order, with their shapes and the further labels that pass."""
        return record.where(
            lambda found, listed: self.passes(found.boxes[:, None], found.top_scores, found.top_classes, listed),
            with_below=self.reaches_below,
        )

    def passes(self, boxes: Floats, scores: Floats, class_ids: Ints, listed: Bools) -> Bools:
        """Mark the labels that pass. `listed` marks those that are not in `below`."""
        passing = self.passes_labels(scores, class_ids, listed)
        if self.region is not None:
            passing = passing & self.region.holds(centres_of(boxes))
        return passing

    def passes_labels(self, scores: Floats, class_ids: Ints, listed: Bools) -> Bools:
        """As `passes`, wherever the boxes are."""
        passing = self.recorded.above_by_class(scores, class_ids, listed, self.conf, self.by_class)
        if self.classes is not None:
            passing = passing & np.isin(class_ids, self.classes)
        return passing


def filter_for(
    dataset: Dataset, options: FilterOptions, *, strict: bool = False, needs_classes: bool = False
) -> Filter:
    """Build the filter that the options describe.

    Classes or scores that were not recorded get a warning, as does a region that no box can be in.
    `strict` refuses all of these, and `needs_classes` the first.
    """
    box_filter = _with_class_ids(dataset, options)
    coverage, class_ids = dataset.coverage, box_filter.classes or ()
    if any(class_ids) and not coverage.has_classes:
        raise UsageError(f"{dataset.path} has no classes; pass --classes 0 for all its boxes", code=Gap.NOT_SEARCHED)
    if strict:
        coverage.require_threshold(box_filter.lowest)
    if strict or needs_classes:
        coverage.require_searched(class_ids, dataset.names)
    if box_filter.lowest is not None and not coverage.has_scores:
        warn(Notice(Gap.NO_SCORES, f"--conf has no effect, since {dataset.path} has no scores"))
    floor_gap, is_evident = coverage.unstated_floor_gap(box_filter.lowest, dataset)
    if floor_gap is not None and is_evident and strict:
        raise UsageError(floor_gap.message, code=floor_gap.code)
    for gap in (
        coverage.threshold_gap(box_filter.lowest),
        floor_gap if is_evident else None,
        coverage.class_gap(class_ids, dataset.names),
    ):
        if gap is not None:
            warn(gap)
    problem = outside_every_image(dataset, box_filter.region)
    if problem is not None:
        problem = f"a --region {problem}"
        if strict:
            raise UsageError(problem, code=Gap.NOTHING_PASSES)
        warn(Notice(Gap.NOTHING_PASSES, problem))
    unused = unused_thresholds(box_filter.by_class, box_filter.classes, dataset.names)
    if unused is not None:
        warn(unused)
    return box_filter


def require_proof(dataset: Dataset, box_filter: Filter) -> None:
    """Refuse whatever leaves a doubt, where an image without boxes will be deleted, or shared sharp."""
    dataset.coverage.require_stated_limits()
    gap, _ = dataset.coverage.unstated_floor_gap(box_filter.lowest, dataset)
    if gap is not None:
        raise UsageError(gap.message, code=gap.code)
    # Without --classes, a threshold for each class of the results has the same effect as one for all.
    of_each = [box_filter.by_class.get(class_id) for class_id, name in dataset.names.items() if name != "background"]
    if dataset.coverage.has_scores and (box_filter.lowest_applied == 1 or {*of_each} == {1}):
        raise UsageError(
            "no score lies above --conf 1, so no box can pass (for 1%, write 0.01)", code=Gap.NOTHING_PASSES
        )


def outside_every_image(dataset: Dataset, region: Region | None) -> str | None:
    """Describe a polygon that lies outside every image. Mostly, the first record shows that there is none."""
    if region is None:
        return None
    reached = np.zeros(len(region.polygons), bool)
    sizes = set()
    for record in dataset:
        size_wh = record.width, record.height
        if record.error is not None or size_wh in sizes:
            continue
        sizes.add(size_wh)
        reached |= region.reaching(*size_wh)
        if reached.all() or not all(size_wh):  # an image of unknown size may hold any polygon
            return None
    if not sizes:
        return None
    width, height = max(sizes)
    return f"lies outside every image, so no box can reach it; the widest image is {width}x{height} pixels"


def _with_class_ids(dataset: Dataset, options: FilterOptions) -> Filter:
    conf, named_thresholds = parse_conf(options.get("conf"))
    classes, region = options.get("classes"), options.get("region")
    plain = Filter(dataset.thresholds, conf, region=None if region is None else parse_region(region))
    if classes is None and not named_thresholds:
        return plain
    class_count = dataset.class_count

    def resolved(names: Mapping[int, str]) -> Filter:
        class_ids = None if classes is None else class_ids_for(classes, names, class_count)
        return replace(plain, by_class=thresholds_for(named_thresholds, names, class_count), classes=class_ids)

    if dataset.names:
        with suppress(UsageError):  # the records may know more names than the header
            return resolved(dataset.names)
    return resolved(_names_in_records(dataset) | dict(dataset.names))


def _names_in_records(dataset: Dataset) -> dict[int, str]:
    """Collect the class names that the records state. This reads the whole run."""
    names: dict[int, str] = {}
    for record in dataset:
        names = {**record.below.names, **record.detections.names} | names
    return names
