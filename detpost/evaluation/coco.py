"""COCO's twelve numbers, AP per class and the precision curves, computed by hotcoco."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from detpost.arrays import Bools, Floats, Ints
from detpost.data.align import Alignment
from detpost.data.box_table import rank_by_score
from detpost.evaluation.match import Overlap, detection_rows, matches_at

KEYS = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")
KEYPOINT_KEYS = ("AP", "AP50", "AP75", "APm", "APl", "AR", "AR50", "AR75", "ARm", "ARl")
CAP = 100  # COCO counts this many boxes of each class in each image
IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
AT_50, AT_75 = 0, 5  # indices of IOU_THRESHOLDS
RECALLS = np.linspace(0, 1, 101)
_LARGEST_AREA = 1e10  # where COCO's ranges end
# An area outside every range makes an object ignored without making it a crowd, which small boxes would hide in.
IGNORED_AREA = 10 * _LARGEST_AREA
_BY_SIZE = ("APs", "APm", "APl", "ARs", "ARm", "ARl")


@dataclass(frozen=True, eq=False)
class CocoScores:
    figures: dict[str, float | None]
    precision: Floats  # (10 IoU thresholds, 101 recalls, classes); NaN for a class without objects

    def of_class(self, index: int) -> dict[str, float | None]:
        curves = self.precision[:, :, index]
        if np.isnan(curves).any():
            return {"AP": None, "AP50": None}
        return {"AP": float(curves.mean()), "AP50": float(curves[AT_50].mean())}


def within_cap(alignment: Alignment, detections: Bools, cap: int = CAP) -> Bools:
    """Mark the detections that COCO counts."""
    labels = alignment.labels
    used = detections & (labels.classes >= 0)
    groups = labels.image[used] * len(alignment.class_names) + labels.classes[used]
    used[np.flatnonzero(used)] = rank_by_score(groups, labels.scores[used]) < cap
    return used


def coco_scores(alignment: Alignment, detections: Bools) -> CocoScores:
    # hotcoco would hold every box's IoU with every object, even for boxes past the cap.
    labels = alignment.labels[within_cap(alignment, detections)]
    table = np.column_stack([labels.image + 1, coco_boxes(labels.boxes), labels.scores, labels.classes + 1])
    return run_hotcoco(alignment, object_annotations(alignment), table, "bbox", [(1, 1)] * len(alignment.pairs))


def scores_by_overlap(alignment: Alignment, overlap: Overlap) -> CocoScores:
    """Return AP, AP50 and AP75 for an overlap that hotcoco does not have."""
    labels, objects = alignment.tables
    totals = np.bincount(objects.classes[objects.regular], minlength=len(alignment.class_names))
    precision = np.full((len(IOU_THRESHOLDS), len(RECALLS), len(totals)), np.nan)
    ranked = np.argsort(-labels.scores, kind="stable")
    detections = within_cap(alignment, detection_rows(alignment))
    for index, matches in enumerate(matches_at(alignment, detections, IOU_THRESHOLDS.tolist(), overlap)):
        for class_index in np.flatnonzero(totals):
            rows = ranked[matches.counted[ranked] & (labels.classes[ranked] == class_index)]
            hits = (matches.hit[rows] >= 0).cumsum()
            curve = np.append(hits / np.arange(1, len(rows) + 1), 0)  # the last is for a recall that is never reached
            best_from_here = np.maximum.accumulate(curve[::-1])[::-1]
            precision[index, :, class_index] = best_from_here[np.searchsorted(hits / totals[class_index], RECALLS)]
    aps = np.nanmean(precision, axis=(1, 2))
    return CocoScores({"AP": float(aps.mean()), "AP50": float(aps[AT_50]), "AP75": float(aps[AT_75])}, precision)


def object_annotations(alignment: Alignment) -> list[dict[str, Any]]:
    """Return the ground truth's objects as COCO annotations."""
    objects = alignment.objects
    return annotations_of(
        image_id=objects.image + 1,
        category_id=objects.classes + 1,
        bbox=coco_boxes(objects.boxes),
        area=np.where(objects.ignored, IGNORED_AREA, np.minimum(objects.areas, _LARGEST_AREA)),
        iscrowd=objects.crowd.astype(int),
    )


def annotations_of(**columns: Floats | Ints) -> list[dict[str, Any]]:
    """Turn columns into annotations. Ids count afresh from 1, since real files hold zeros, strings and repeats."""
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True), id=number) for number, row in enumerate(rows, 1)]


def run_hotcoco(
    alignment: Alignment,
    objects: list[dict[str, Any]],
    found: list[dict[str, Any]] | Floats,
    iou_type: str,
    sizes: Sequence[tuple[int, int]],
    **params: Any,
) -> CocoScores:
    """Score `found`, which is a table of boxes or annotations with their areas. `params` are hotcoco's `Params`."""
    import hotcoco

    common = {
        "images": [{"id": number, "width": width, "height": height} for number, (width, height) in enumerate(sizes, 1)],
        "categories": [{"id": index + 1, "name": str(index)} for index in range(len(alignment.class_names))],
    }
    with warnings.catch_warnings(action="ignore"):  # about empty ranges, which are reported as None
        truth = hotcoco.COCO(common | {"annotations": objects})
        results = hotcoco.COCO(common | {"annotations": found}) if isinstance(found, list) else truth.load_res(found)
        evaluation = hotcoco.COCOeval(truth, results, iou_type)
        for name, value in params.items():
            setattr(evaluation.params, name, value)
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summary_lines()
    keys = KEYPOINT_KEYS if iou_type == "keypoints" else KEYS
    figures = {key: float(value) if value >= 0 else None for key, value in zip(keys, evaluation.stats, strict=True)}
    if not alignment.sized:
        figures |= dict.fromkeys(_BY_SIZE)
    assert evaluation.eval is not None
    precision = np.asarray(evaluation.eval["precision"])[:, :, :, 0, -1]
    return CocoScores(figures, np.where(precision < 0, np.nan, precision))


def coco_boxes(boxes: Floats) -> Floats:
    # Rounding gives back the very width that a COCO file held, so that an IoU at a threshold stays there.
    return np.hstack([boxes[:, :2], np.round(boxes[:, 2:] - boxes[:, :2], 9)])
