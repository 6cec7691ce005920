"""Results or ground truth from a file of any format."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from detpost.core.detections import Detections
from detpost.core.keys import key_problem
from detpost.core.record import Record, Thresholds
from detpost.data.coverage import Coverage, Gap
from detpost.errors import Notice, warn
from detpost.runs.header import RunHeader, parse_header
from detpost.runs.run import Run
from detpost.shapes.keypoints import Skeleton
from detpost.shapes.table import SHAPES


@dataclass(frozen=True, eq=False)
class Dataset:
    """Records, with what their format can and cannot tell. Iterate over it for the records.

    Crowd and difficult flags, stated areas and outlines that are not masks yet are in each record's
    `detections.annotations`, where the format has any.
    """

    path: Path  # as the user gave it
    format: str  # in words, such as "COCO results"
    # A list, or a stream that reads its file again for each pass. Any stream but a run is sorted by key, and has no
    # shapes that wait to become columns.
    records: Iterable[Record]
    names: Mapping[int, str] = field(default_factory=dict)  # empty if the classes have only ids
    coverage: Coverage = field(default_factory=Coverage)
    header: Mapping[str, Any] = field(default_factory=dict)  # run.json
    source_root: Path | None = None  # the folder that the keys are relative to
    stated_root: Path | None = None  # where the file itself puts its images, whatever --images says
    gaps_file: Path | None = None  # where an export may say what its run lacked
    is_ground_truth: bool = False
    notes: tuple[str, ...] = ()  # what was fixed or left out while reading
    used_options: frozenset[str] = frozenset()  # those of --names and --box-format that were given and applied

    has_ids: bool = True  # False where the format has only names, so that the ids are made up
    bare_ids: bool = False  # the file has no place for names, so its numbers are surely ids
    first_id: int = 0  # the id that the file gives to the model's class 0
    has_coco_ids: bool = False  # its image and class ids may be those of another COCO file
    flat_labels: bool = False  # a box's further labels stand as boxes of their own
    further_are_detections: bool = False  # they went through NMS, or the model needs none
    bare_videos: frozenset[str] = frozenset()  # keys of videos whose names and lengths the file does not state

    box_step: float = 0.01  # an edge is off by half of this at most, in the boxes' own units
    score_step: float = 0.0001
    fractions: bool = False  # boxes are fractions of the image, whose size is not known
    clipped: bool = True  # boxes end at the image's edges
    has_boxes: bool = True  # if not, each box is the bounds of a shape
    has_visibility: bool = False  # a keypoint's third value of 1 is COCO's "hidden", and no score
    skeletons: Mapping[str, Skeleton] = field(default_factory=dict)  # by label, where the file describes keypoints
    sigmas: tuple[float, ...] = ()  # how far each keypoint may stray, where the file tells

    def __iter__(self) -> Iterator[Record]:
        return iter(self.records)

    @property
    def run(self) -> Run | None:
        """The run that the records are streamed from, if they are."""
        return self.records if isinstance(self.records, Run) else None

    @property
    def is_sorted_stream(self) -> bool:
        return not isinstance(self.records, Sequence | Run)

    @property
    def conf(self) -> float | None:
        """The threshold that the results were made with, if it is known."""
        return self.coverage.conf

    @property
    def thresholds(self) -> Thresholds:
        """What the stored boxes are known to have passed."""
        return Thresholds(self.conf, self.coverage.floor, by_class=self.info.thresholds.by_class)

    @cached_property
    def info(self) -> RunHeader:
        return parse_header(self.header) if self.run is None else self.run.info

    @property
    def class_count(self) -> int | None:
        """The number of classes that a run's model has, if its header names them."""
        return len(self.info.card.names or ()) or None

    @cached_property
    def used_ids(self) -> set[int]:
        class_ids = [found.top_classes.ravel() for found in self._parts() if len(found)]
        return set(np.unique(np.concatenate([[-1], *class_ids])).tolist()) - {-1}

    @cached_property
    def has_outlines(self) -> bool:
        """Whether some polygons are not masks yet."""
        annotations = (found.annotations for found in self._parts() if found.annotations is not None)
        return any(geometry.outline is not None for columns in annotations for geometry in columns.geometry)

    @cached_property
    def has_tracks(self) -> bool:
        """Whether the boxes have been joined into tracks, even if there turned out to be none."""
        if self.header:
            return self.info.has_tracks
        return any(record.detections.tracks is not None for record in self)

    @property
    def model_shapes(self) -> set[str]:
        """The kind of shape that a run's model gives, even if it found nothing."""
        return {name for name in SHAPES if name == self.info.card.shapes.get("kind")}

    @cached_property
    def shape_kinds(self) -> set[str]:
        """The kinds of shape that some box has, or that the model gives."""
        kinds = self.model_shapes | {name for found in self._parts() for name in found.shapes}
        return kinds | {"masks"} if self.has_outlines else kinds

    def source_path(self, key: str) -> str | None:
        """Return the absolute path of an image's file; the key if the folder is unknown; None if it leads out of it."""
        if self._images_folder is None:
            return key
        if key_problem(self._images_folder, key) is not None:
            return None
        return self._path_prefix + key.replace("/", os.sep)

    @cached_property
    def _path_prefix(self) -> str:
        """The images' folder, ending in a separator. pathlib would take as long as all the rest of `select`."""
        return str(self._images_folder).rstrip(os.sep) + os.sep

    @cached_property
    def _images_folder(self) -> Path | None:
        root = self.source_root
        if root is None and self.run is not None:
            root = self.info.sources.likeliest_root(self.run.path.parent)
        return None if root is None else root.absolute()

    def omits_empty(self) -> bool:
        """Labels such as YOLO's may lack the empty images, but do not if they list one."""
        return not self.coverage.lists_empty and all(len(record.detections) or record.error for record in self)

    def warn_if_empty_omitted(self) -> None:
        if self.omits_empty():
            message = f"{self.path} ({self.format}) leaves out images without any box, so they are missing here"
            warn(Notice(Gap.OMITS_EMPTY, message))

    def with_detections(self, change: Callable[[Detections], Detections]) -> "Dataset":
        """Return a copy in which `change` is applied to every record's boxes, those under the threshold too."""
        records = []
        for record in self:
            below = change(record.below) if len(record.below) else record.below
            records.append(replace(record, detections=change(record.detections), below=below))
        return replace(self, records=records)

    def _parts(self) -> Iterator[Detections]:
        for record in self:
            yield record.detections
            yield record.below
