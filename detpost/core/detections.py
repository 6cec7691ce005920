"""What was found in one image."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from detpost.arrays import BOX_DECIMALS, Bools, Floats, Ints
from detpost.core import supervision
from detpost.core.box_json import as_stored, box_entries, output_flags
from detpost.core.boxes import EDGES, centres_of
from detpost.core.files import FileState
from detpost.core.labels import class_ids_for
from detpost.core.region import RegionLike, parse_region
from detpost.core.text import aligned_table, counted, escape, html_table
from detpost.core.tracks import NO_TRACK, TrackColumns
from detpost.errors import UsageError, log
from detpost.settings import Classes, Conf, parse_conf
from detpost.shapes.geometry import Annotations
from detpost.shapes.masks import Masks
from detpost.shapes.table import SHAPES, in_table_order


class Search(NamedTuple):
    """What a `Detector` looked for."""

    conf: float  # the threshold of the classes without their own
    floor: float  # the lowest threshold of any class
    classes: tuple[int, ...] | None  # None for all
    file: FileState | None = None  # of an image that was given by its path, or opened with PIL

    def narrowed(self, classes: tuple[int, ...] | None, conf: float | None, class_confs: Sequence[float]) -> "Search":
        """Return what is left after a filter, so that the boxes that it dropped are not taken to be absent."""
        classes = classes or self.classes
        if conf is None:
            return self._replace(classes=classes)
        return Search(max(self.conf, conf), max(self.floor, min([conf, *class_confs])), classes, self.file)


@dataclass(frozen=True, eq=False)
class Detections:
    """What was found in one image, as parallel arrays with a row for each box.

    Index it with a slice, a mask or indices to get a subset. `print` shows it as a table. The arrays are float32 from
    a detector, and float64 from a file.

    Attributes:
        boxes: (n, 4) left, top, right and bottom, in pixels of the upright image.
        top_classes: (n, k) each box's class ids, the best first, padded with -1.
        top_scores: (n, k) their scores, padded with 0.
        names: The class names by id.
        capped: Whether a limit on the number of boxes cut off some above the threshold.
    """

    boxes: Floats
    top_classes: Ints
    top_scores: Floats
    names: Mapping[int, str] = field(default_factory=dict, repr=False)
    capped: bool = False
    invalid: int = 0  # rows of the model's output that held NaN or infinity
    bands: Floats | None = None  # (n, 4, 3) each edge's 10th, 50th and 90th percentile; NaN for a box without
    # A column for each kind in `SHAPES` that is there, by its name. `with_shapes` changes them.
    shapes: Mapping[str, Any] = field(default_factory=dict)
    annotations: Annotations | None = field(default=None, repr=False)  # what a label file states besides
    cut_off_at: float = 0.0  # the model's own limit may have dropped boxes that score up to this
    image_wh: tuple[int, int] | None = field(default=None, repr=False)  # of the image that a `Detector` was given
    tracks: TrackColumns | None = field(default=None, repr=False)  # see `track_ids` and `interpolated`
    search: Search | None = field(default=None, repr=False)  # with it, `names` has all of the model's classes

    @classmethod
    def of(cls, boxes: Any, scores: Any, class_ids: Any, names: Mapping[int, str] | None = None) -> "Detections":
        """Build from copies of array-likes, one label a box."""
        return cls(
            np.array(boxes, np.float64).reshape(-1, 4),
            np.array(class_ids, np.int64).reshape(-1, 1),
            np.array(scores, np.float64).reshape(-1, 1),
            {} if names is None else dict(names),
        )

    @classmethod
    def empty(cls) -> "Detections":
        return cls.of([], [], [])

    def __post_init__(self) -> None:
        count = len(self.boxes)
        labels = self.top_classes.shape
        if self.boxes.shape != (count, 4) or labels != self.top_scores.shape or labels[:-1] != (count,):
            shapes = self.boxes.shape, labels, self.top_scores.shape
            raise ValueError(f"expected boxes (n, 4), classes (n, k) and scores (n, k), found {shapes}")
        if self.bands is not None and self.bands.shape != (count, 4, 3):
            raise ValueError(f"expected bands {(count, 4, 3)}, found {self.bands.shape}")
        if self.tracks is not None and len(self.tracks) != count:
            raise ValueError(f"expected track numbers for {count} boxes, found {len(self.tracks)}")
        for name, shapes in self.shapes.items():
            if len(shapes) != count:
                raise ValueError(f"expected {name} for {count} boxes, found {len(shapes)}")

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, index: Any) -> "Detections":
        if isinstance(index, int | np.integer):
            index = [index]
        return self._with_labels(index, self.top_classes[index], self.top_scores[index])

    def _with_labels(self, rows: Any, classes: Ints, scores: Floats) -> "Detections":
        return Detections(
            self.boxes[rows],
            classes,
            scores,
            self.names,
            self.capped,
            self.invalid,
            None if self.bands is None else self.bands[rows],
            {name: column[rows] for name, column in self.shapes.items()},
            None if self.annotations is None else self.annotations[rows],
            self.cut_off_at,
            self.image_wh,
            None if self.tracks is None else self.tracks[rows],
            self.search,
        )

    @property
    def track_ids(self) -> Ints:
        """Each box's track number, which is unique within its video; -1 for a box that is in no track."""
        return np.full(len(self), NO_TRACK) if self.tracks is None else self.tracks.ids

    @property
    def interpolated(self) -> Bools:
        """Mark the boxes that fill a gap in a track. The model did not give them."""
        return np.zeros(len(self), bool) if self.tracks is None else self.tracks.interpolated

    def with_tracks(self, track_ids: Any, interpolated: Any = None) -> "Detections":
        """Return a copy with these track numbers and flags, from array-likes."""
        return replace(self, tracks=TrackColumns.of(track_ids, interpolated))

    @property
    def masks(self) -> Masks | None:
        """A mask for each box, or None if the model gives none."""
        return self.shapes.get("masks")

    @property
    def keypoints(self) -> Floats | None:
        """(n, points, 3) x, y and score; NaN for a box without."""
        return self.shapes.get("keypoints")

    @property
    def rotated(self) -> Floats | None:
        """(n, 4, 2) corners, in order around the box; NaN for a box without."""
        return self.shapes.get("rotated")

    @property
    def shapes_wh(self) -> tuple[int, int] | None:
        """The size of the image that the shapes fit, if they fit only one, as masks do."""
        layouts = (SHAPES[name].layout(column) for name, column in self.shapes.items())
        return next((layout for layout in layouts if isinstance(layout, tuple)), None)

    def shapes_by_box(self) -> list[dict[str, Any]]:
        """Return each box's shapes, by the name of their kind."""
        by_box: list[dict[str, Any]] = [{} for _ in range(len(self))]
        for name, column in self.shapes.items():
            for shapes, shape in zip(by_box, SHAPES[name].split(column), strict=True):
                if shape is not None:
                    shapes[name] = shape
        return by_box

    def with_shapes(self, **columns: Any) -> "Detections":
        """Return a copy with these columns, each under the name of its kind. None removes one."""
        return replace(self, shapes=in_table_order({**self.shapes, **columns}))

    def without_shapes(self, keep: Collection[str] = ()) -> "Detections":
        if not self.shapes:
            return self
        return replace(self, shapes={name: column for name, column in self.shapes.items() if name in keep})

    def with_shapes_moved(self, scale_xy: Sequence[float], shift_xy: Sequence[float] = (0, 0)) -> "Detections":
        """Scale and then shift the shapes. The boxes stay as they are."""
        moved = {name: SHAPES[name].transform(column, scale_xy, shift_xy) for name, column in self.shapes.items()}
        return replace(self, shapes=moved) if moved else self

    @property
    def scores(self) -> Floats:
        """(n,) the score of each box's best label."""
        return self.top_scores[:, 0]

    @property
    def class_ids(self) -> Ints:
        """(n,) the class id of each box's best label."""
        return self.top_classes[:, 0]

    @property
    def labels(self) -> list[str]:
        """The name of each box's best label."""
        return [self.label(class_id) for class_id in self.class_ids.tolist()]

    def label(self, class_id: int) -> str:
        """Return the class's name, or its id as text if it has none."""
        return self.names.get(class_id) or str(class_id)

    def also(self, index: int) -> list[tuple[int, float]]:
        """Return a box's further labels as (class id, score), by falling score."""
        pairs = zip(self.top_classes[index, 1:].tolist(), self.top_scores[index, 1:].tolist(), strict=True)
        return [pair for pair in pairs if pair[0] >= 0]

    def flattened(self) -> "Detections":
        """Return a row for each label of each box."""
        rows, ranks = np.nonzero(self.top_classes >= 0)
        return self._with_labels(rows, self.top_classes[rows, ranks, None], self.top_scores[rows, ranks, None])

    def filter(self, *, classes: Classes = None, conf: Conf = None, region: RegionLike | None = None) -> "Detections":
        """Return the boxes whose best label is of these classes and above `conf`, and whose centre is in `region`."""
        keep = np.ones(len(self), bool)
        class_ids = None if classes is None else self._class_ids_for(classes)
        if class_ids is not None:
            keep &= np.isin(self.class_ids, class_ids)
            if self.search and self.search.classes is not None and not set(class_ids) <= set(self.search.classes):
                raise UsageError(f"the detector or a filter had other classes, and did not look for all of {classes}")
        plain_conf, class_confs = parse_conf(conf)
        thresholds = np.full(len(self), -np.inf if plain_conf is None else plain_conf, self.scores.dtype)
        for name, threshold in class_confs:
            thresholds[np.isin(self.class_ids, self._class_ids_for([name]))] = threshold
        keep &= self.scores > thresholds
        if self.search and plain_conf is not None and plain_conf < self.search.floor:
            log.warning("no box under %g was kept; pass conf=%g to the detector", self.search.floor, plain_conf)
        if region is not None:
            keep &= parse_region(region).holds(centres_of(self.boxes))
        search = self.search and self.search.narrowed(class_ids, plain_conf, [conf for _, conf in class_confs])
        return replace(self[keep], search=search)

    def _class_ids_for(self, classes: str | int | Sequence[str | int]) -> tuple[int, ...]:
        # A stored record knows only the names of its own boxes, so another name is no mistake there.
        return class_ids_for(classes, self.names, flag="classes", may_lack=self.search is None)

    def to_table(self) -> dict[str, list[Any]]:
        """Return columns with a row a box, for `pandas.DataFrame` or `polars.DataFrame`."""
        columns = {"label": self.labels, "class_id": self.class_ids.tolist(), "score": self.scores.tolist()}
        columns |= zip(EDGES, self.boxes.T.tolist(), strict=True)
        if self.tracks is not None:
            columns["track"] = [None if track == NO_TRACK else track for track in self.track_ids.tolist()]
            columns["interpolated"] = self.interpolated.tolist()
        return columns

    def to_dict(self) -> dict[str, Any]:
        """Return what a line of detections.jsonl holds for these boxes, ready for `json.dumps`."""
        size = {} if self.image_wh is None else {"width": self.image_wh[0], "height": self.image_wh[1]}
        found = as_stored(self)
        return size | {"detections": box_entries(found)} | output_flags(found)

    def to_supervision(self) -> dict[str, Any]:
        """Return the arguments for `supervision.Detections(**found.to_supervision())`. Keypoints are left out."""
        return supervision.to_arguments(self)

    @classmethod
    def from_supervision(cls, detections: Any) -> "Detections":
        """Convert a `supervision.Detections`, with its masks, rotated boxes and track numbers."""
        return supervision.with_further_columns(cls.of(*supervision.plain_columns(detections)), detections)

    def with_boxes(self, boxes: Floats) -> "Detections":
        """Return a copy with other boxes, perhaps for another image, and without the old edges' bands."""
        return replace(self, boxes=np.array(boxes), bands=None, image_wh=None)

    def __str__(self) -> str:
        return "\n".join(aligned_table(self._table_rows())) if len(self) else "(no detections)"

    def _repr_html_(self) -> str:
        return html_table([counted(len(self), "box", "boxes")], self._table_rows())

    def _table_rows(self) -> list[tuple[str, ...]]:
        rows = zip(self.labels, self.scores.tolist(), self.boxes.tolist(), strict=True)
        cells = [(escape(label), f"{score:.3f}", *(f"{edge:.1f}" for edge in box)) for label, score, box in rows]
        return [("label", "score", *EDGES), *cells]

    def in_report_order(self) -> "Detections":
        if len(self.boxes) < 2:
            return self
        if len(self.boxes) <= 32:
            # A few left edges that lie well apart cannot round to the same pixel, and that is the everyday case.
            lefts = self.boxes[:, 0].tolist()
            order = sorted(range(len(lefts)), key=lefts.__getitem__)
            if not any(lefts[after] - lefts[before] < 1.02 for before, after in pairwise(order)):
                return self[np.asarray(order)]
        return self[report_order(self.boxes, self.scores, self.class_ids)]


def printed_boxes(boxes: Floats) -> Floats:
    """Round to whole pixels by way of the stored decimals, so that a report can be rebuilt from its records."""
    unit = 10.0**BOX_DECIMALS
    whole: Floats = np.rint(np.rint(np.multiply(boxes, unit, dtype=np.float64)) / unit)
    return whole


def report_order(boxes: Floats, scores: Floats, class_ids: Ints) -> Ints:
    """Sort by left edge as printed, then top, right, bottom, falling score and class id."""
    edges = printed_boxes(boxes)
    return np.lexsort((class_ids, -scores, edges[:, 3], edges[:, 2], edges[:, 1], edges[:, 0]))
