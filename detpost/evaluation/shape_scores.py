"""COCO's figures for masks, keypoints and rotated boxes, and AP by its own similarity for any other kind of shape.

Where an annotation lacks a shape, hotcoco silently scores its box. So every annotation is given a shape here, and the
notes say how.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from detpost.arrays import Bools, Floats, Ints
from detpost.core.boxes import areas, box_corners, box_iou
from detpost.core.detections import Detections
from detpost.core.record import Record
from detpost.core.text import counted
from detpost.data.align import Alignment
from detpost.data.box_table import BoxTable
from detpost.data.shape_columns import geometry_of, shapes_in_pixels
from detpost.errors import FormatError, UsageError
from detpost.evaluation import coco
from detpost.evaluation.coco import CAP, IGNORED_AREA, CocoScores
from detpost.evaluation.match import detection_rows
from detpost.shapes.geometry import Geometry
from detpost.shapes.kind import MatchedBoxes, ShapeKind
from detpost.shapes.masks import Masks, counts_from_edges
from detpost.shapes.outlines import Outline, check_size
from detpost.shapes.rotated import rectangle_around
from detpost.shapes.table import SHAPES

HIGH_CAP = 1000
_COCO_POINTS = 17
_BODY_IN_BOX = 0.53  # the share of its box that a person covers in COCO, on average
_NOWHERE = -1e9  # the place of a keypoint that a box lacks

_Annotation: TypeAlias = dict[str, Any]


@dataclass(frozen=True, eq=False)
class ShapeScores:
    scores: dict[str, CocoScores] = field(default_factory=dict)  # by hotcoco's name for the shape, as in --json
    high_cap_aps: dict[str, float] = field(default_factory=dict)  # with HIGH_CAP, where an image has many objects
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class _UnscorableError(Exception):
    """Holds the reason."""


class _Input(NamedTuple):
    """What hotcoco is given."""

    objects: list[_Annotation]
    found: list[_Annotation]
    params: dict[str, Any]


class _Scene:
    """Both sides' shapes in pixels, for the labels in `rows`."""

    def __init__(self, alignment: Alignment, rows: Ints, sigmas: Sequence[float], report: ShapeScores) -> None:
        results, truth = alignment.sides
        self.alignment = alignment
        self.labels = alignment.labels[rows]
        self.sigmas = sigmas
        self.report = report
        self.sizes = [_stated_size(record, labelled) for record, labelled in alignment.pairs]
        self.true_shapes: list[Geometry] = []  # by object
        self.all_boxes: list[tuple[Detections, int]] = []
        for (record, labelled), size in zip(alignment.pairs, self.sizes, strict=True):
            true_shapes = geometry_of(labelled.detections)
            self.true_shapes += [shapes.scaled(size) for shapes in true_shapes] if truth.fractions else true_shapes
            listed = shapes_in_pixels(results, record, size) if any(size) else record.detections
            for part in (listed, record.below):
                self.all_boxes += [(part, row) for row in range(len(part))]
        box_of_label = (alignment.labels.rank == 0).cumsum() - 1
        self.boxes = [self.all_boxes[box] for box in box_of_label[rows].tolist()]  # by label
        # The objects whose area has to be worked out from their shape.
        self.needs_area: Bools = np.isnan(alignment.objects.stated_areas) & ~alignment.objects.ignored

    def found_annotations(self) -> list[_Annotation]:
        return coco.annotations_of(
            image_id=self.labels.image + 1,
            category_id=self.labels.classes + 1,
            bbox=coco.coco_boxes(self.labels.boxes),
            score=self.labels.scores,
            area=areas(self.labels.boxes),
        )

    def require_in_truth(self, has_shape: Bools, kind: str) -> None:
        if not (has_shape & self.alignment.objects.regular).any():
            raise _UnscorableError(f"the ground truth has no {SHAPES[kind].plural}; the figures are for upright boxes")

    def report_lacking(self, has_shape: Bools, lacking_boxes: int, title: str, shape: str) -> None:
        lacking_objects = int((~has_shape & self.alignment.objects.regular).sum())
        if lacking_objects:
            objects = counted(lacking_objects, "object")
            self.report.notes.append(f"{title} AP ignores {objects} of the ground truth without {shape}")
        if lacking_boxes:
            boxes = counted(lacking_boxes, "box", "boxes")
            self.report.warnings.append(f"{boxes} without {shape}, and so false for {title} AP")

    def mask_size(self, image: int) -> tuple[int, int]:
        size, title = self.sizes[image], self.alignment.pairs[image][1].title
        if not all(size):
            raise _UnscorableError(f"the size of {title} is unknown (see --images)")
        try:
            check_size(size)
        except FormatError as error:
            raise _UnscorableError(f"for {title}, {error}") from error
        return size


def _stated_size(record: Record, labelled: Record) -> tuple[int, int]:
    """Return an image's size as either side or one of its masks states it, or zeros."""
    sizes = [(side.width, side.height) for side in (labelled, record) if side.width]
    sizes += [part.masks.size_wh for part in (record.detections, record.below) if part.masks is not None]
    sizes += [
        run.size_wh for shapes in geometry_of(labelled.detections) if shapes.outline for run in shapes.outline.runs
    ]
    return sizes[0] if sizes else (0, 0)


def _mask_input(scene: _Scene) -> _Input:
    has_mask = np.array([shapes.outline is not None for shapes in scene.true_shapes])
    scene.require_in_truth(has_mask, "masks")
    objects = coco.object_annotations(scene.alignment)
    corners = box_corners(scene.alignment.objects.boxes)
    for index, (annotation, shapes) in enumerate(zip(objects, scene.true_shapes, strict=True)):
        mask = _true_mask(scene, shapes.outline or Outline((corners[index],)), annotation["image_id"] - 1)
        annotation["segmentation"] = mask.rle(0)
        if shapes.outline is None:
            annotation["iscrowd"] = 1  # so that a mask inside the box counts as neither correct nor false
        elif scene.needs_area[index]:
            annotation["area"] = mask.area(0)

    found = scene.found_annotations()
    lacking = 0
    of_other_size = 0
    for annotation, (part, row) in zip(found, scene.boxes, strict=True):
        size, masks = scene.mask_size(annotation["image_id"] - 1), part.masks
        if masks is None or not masks.counts[row]:
            lacking += 1
            masks, row = _empty_mask(size), 0
        elif masks.size_wh != size:
            of_other_size += 1
            masks, row = _empty_mask(size), 0
        annotation["segmentation"] = masks.rle(row)
        if not scene.alignment.sides[0].has_boxes:
            annotation["area"] = masks.area(row)
    scene.report_lacking(has_mask, lacking, "mask", "a mask")
    if of_other_size:
        count = counted(of_other_size, "mask")
        scene.report.warnings.append(f"{count} of another size than the ground truth's image, and so false")
    return _Input(objects, found, {})


def _true_mask(scene: _Scene, outline: Outline, image: int) -> Masks:
    size = scene.mask_size(image)
    try:
        return Masks.of(size, [outline.counts(size)])
    except FormatError as error:
        raise _UnscorableError(f"in the ground truth of {scene.alignment.pairs[image][1].title}, {error}") from error


def _empty_mask(size: tuple[int, int]) -> Masks:
    return Masks.of(size, [counts_from_edges(np.empty(0, np.int64), size)])


def _keypoint_input(scene: _Scene) -> _Input:
    true_counts = np.array([0 if shapes.keypoints is None else len(shapes.keypoints) for shapes in scene.true_shapes])
    scene.require_in_truth(true_counts > 0, "keypoints")
    point_count = _common_point_count(scene, set(true_counts.tolist()) - {0})
    has_points = true_counts == point_count
    objects = coco.object_annotations(scene.alignment)
    for index, (annotation, shapes) in enumerate(zip(objects, scene.true_shapes, strict=True)):
        points: Floats = np.zeros((point_count, 3))
        if has_points[index] and shapes.keypoints is not None:
            points = shapes.keypoints
        is_labelled = (points[:, 2] > 0) & (annotation["area"] != IGNORED_AREA)
        annotation["keypoints"] = np.column_stack([points[:, :2], np.where(is_labelled, 2, 0)]).ravel().tolist()
        annotation["num_keypoints"] = int(is_labelled.sum())
        if scene.needs_area[index]:
            annotation["area"] *= _BODY_IN_BOX
    if not any(annotation["num_keypoints"] for annotation in objects):
        raise _UnscorableError("no keypoint of the ground truth is labelled")
    without_area = int((has_points & scene.needs_area).sum())
    if without_area:
        scene.report.notes.append(
            f"the ground truth gives no area for {counted(without_area, 'object')}, "
            f"so keypoints are measured against {_BODY_IN_BOX} of the box, as by Ultralytics"
        )

    found = scene.found_annotations()
    lacking = 0
    for annotation, (part, row) in zip(found, scene.boxes, strict=True):
        if part.keypoints is not None and np.isfinite(part.keypoints[row]).all():
            annotation["keypoints"] = part.keypoints[row].ravel().tolist()
        else:
            annotation["keypoints"] = [_NOWHERE] * (3 * point_count)
            lacking += 1
    scene.report_lacking(has_points, lacking, "keypoint", f"{point_count} keypoints")
    return _Input(objects, found, {"kpt_oks_sigmas": _sigmas(scene, point_count)})


def _common_point_count(scene: _Scene, true_counts: set[int]) -> int:
    found_counts = {part.keypoints.shape[1] for part, _ in scene.all_boxes if part.keypoints is not None}
    if len(found_counts) > 1 or not found_counts <= true_counts:
        found, true = (" or ".join(map(str, sorted(counts))) for counts in (found_counts, true_counts))
        raise _UnscorableError(f"the run has {found} points an object, and the ground truth {true}")
    return max(found_counts or true_counts)


def _sigmas(scene: _Scene, count: int) -> list[float]:
    import hotcoco

    given, stated = scene.sigmas, scene.alignment.sides[1].sigmas
    if given and len(given) not in (1, count):
        raise UsageError(f"--sigmas has {len(given)} numbers; give one, or one for each of the {count} keypoints")
    if given:
        return list(given) * (count // len(given))
    if len(stated) == count:
        return list(stated)
    if stated:
        message = f"the ground truth has {len(stated)} sigmas for {count} keypoints, so they are not used"
        scene.report.warnings.append(message)
    if count == _COCO_POINTS:
        return list(hotcoco.Params("keypoints").kpt_oks_sigmas)
    scene.report.notes.append(f"each keypoint's sigma is assumed to be 1/{count}, as by Ultralytics; see --sigmas")
    return [1 / count] * count


def _rotated_input(scene: _Scene) -> _Input:
    polygons = [shapes.outline.polygons if shapes.outline else () for shapes in scene.true_shapes]
    are_quadrilaterals = any(polygons) and all([*map(len, parts)] in ([], [4]) for parts in polygons)
    is_rotated = np.array([shapes.rotated is not None for shapes in scene.true_shapes])
    scene.require_in_truth(is_rotated | are_quadrilaterals, "rotated")
    objects = coco.object_annotations(scene.alignment)
    upright_objects = 0
    for index, (annotation, shapes) in enumerate(zip(objects, scene.true_shapes, strict=True)):
        if shapes.rotated is not None:
            corners = shapes.rotated
        elif polygons[index]:
            corners = np.concatenate(polygons[index])
        else:
            corners = box_corners(scene.alignment.objects.boxes[index])
            upright_objects += 1
        annotation["obb"] = rectangle_around(corners)
        if scene.needs_area[index]:
            annotation["area"] = annotation["obb"][2] * annotation["obb"][3]

    found = scene.found_annotations()
    upright_boxes = 0
    for annotation, box, (part, row) in zip(found, scene.labels.boxes, scene.boxes, strict=True):
        if part.rotated is not None and np.isfinite(part.rotated[row]).all():
            corners = part.rotated[row]
        else:
            corners = box_corners(box)
            upright_boxes += 1
        annotation["obb"] = rectangle_around(corners)
        annotation["area"] = annotation["obb"][2] * annotation["obb"][3]
    for side, count in {"the ground truth": upright_objects, "the run": upright_boxes}.items():
        if count:
            scene.report.notes.append(f"for rotated AP, {side} has {counted(count, 'box', 'boxes')} with an angle of 0")
    return _Input(objects, found, {})


class _Metric(NamedTuple):
    name: str  # in hotcoco and in --json
    title: str
    build_input: Callable[[_Scene], _Input]
    can_raise_cap: bool


# By the names in SHAPES.
_METRICS = {
    "masks": _Metric("segm", "mask", _mask_input, can_raise_cap=True),
    "keypoints": _Metric("keypoints", "keypoint", _keypoint_input, can_raise_cap=False),
    "rotated": _Metric("obb", "rotated", _rotated_input, can_raise_cap=True),
}
SHAPE_TITLES = {metric.name: metric.title for metric in _METRICS.values()}
SHAPE_TITLES |= {name: kind.json_key for name, kind in SHAPES.items() if name not in _METRICS}


def shape_scores(alignment: Alignment, sigmas: Sequence[float], is_crowded: bool) -> ShapeScores:
    """Score each kind of shape that the results have. `is_crowded` adds AP with HIGH_CAP."""
    report = ShapeScores()
    for kind in SHAPES.values():
        if kind.name not in alignment.sides[0].shape_kinds:
            continue
        metric = _METRICS.get(kind.name)
        name = kind.name if metric is None else metric.name
        try:
            if not alignment.sized:
                raise _UnscorableError("the images' sizes are unknown (see --images)")
            if metric is None:
                report.scores[name] = _by_similarity(alignment, kind)
            else:
                _score_kind(alignment, metric, sigmas, is_crowded, report)
        except _UnscorableError as reason:
            report.notes.append(f"there is no {SHAPE_TITLES[name]} AP, since {reason}")
    return report


def _score_kind(
    alignment: Alignment, metric: _Metric, sigmas: Sequence[float], is_crowded: bool, report: ShapeScores
) -> None:
    used = coco.within_cap(alignment, detection_rows(alignment), HIGH_CAP if is_crowded else CAP)
    scene = _Scene(alignment, np.flatnonzero(used), sigmas, report)
    objects, found, params = metric.build_input(scene)
    report.scores[metric.name] = coco.run_hotcoco(alignment, objects, found, metric.name, scene.sizes, **params)
    if is_crowded and metric.can_raise_cap:
        scores = coco.run_hotcoco(alignment, objects, found, metric.name, scene.sizes, max_dets=[1, 10, HIGH_CAP])
        report.high_cap_aps[metric.name] = float(np.nanmean(scores.precision))


def _by_similarity(alignment: Alignment, kind: ShapeKind) -> CocoScores:
    """Score by COCO's rules, with the kind's similarity in place of IoU. Objects without the shape are ignored."""
    true_parts = [record.detections for record in alignment.records(1)]
    has_shape = np.array([kind.name in shapes for part in true_parts for shapes in part.shapes_by_box()])
    alignment = alignment.ignoring(~has_shape)
    labels, objects = alignment.tables
    if not objects.regular.any():
        raise _UnscorableError(f"the ground truth has no {kind.plural}; the figures are for upright boxes")
    if not any(kind.name in (*record.detections.shapes, *record.below.shapes) for record in alignment.records(0)):
        raise _UnscorableError(f"the run has no {kind.plural} in these images")
    found, true = (BoxTable.of(alignment.records(side), [kind.name]).shapes[kind.name] for side in (0, 1))

    def overlap(rows: Ints, partners: Ints) -> Floats:
        boxes = MatchedBoxes(labels.boxes[rows], objects.boxes[partners], alignment.sizes[labels.image[rows]])
        similarity = np.nan_to_num(kind.similarity(found[rows], true[partners], boxes)[0])
        return np.where(has_shape[partners], similarity, box_iou(boxes.a, boxes.b))

    return coco.scores_by_overlap(alignment, overlap)
