"""COCO's twelve numbers, AP per class and the precision curves, by hotcoco."""

import warnings
from dataclasses import dataclass

import numpy as np

from detpost.core.detections import Floats, Mask
from detpost.evaluation.join import Joined

KEYS = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")
_LARGEST_AREA = 1e10  # where COCO's ranges end
_BY_SIZE = ("APs", "APm", "APl", "ARs", "ARm", "ARl")


@dataclass(frozen=True, eq=False)
class CocoScores:
    figures: dict[str, float | None]
    precision: Floats  # (10 overlaps, 101 recalls, classes); NaN for a class without objects


def coco_scores(joined: Joined, detections: Mask) -> CocoScores:
    import hotcoco

    labels, objects = joined.labels, joined.objects
    # An area outside every range makes an object ignored without making it a crowd, which small boxes would hide in.
    sizes = np.where(objects.excused, 10 * _LARGEST_AREA, np.minimum(objects.areas, _LARGEST_AREA))
    columns = (objects.image + 1, objects.classes + 1, _xywh(objects.boxes), sizes, objects.crowd.astype(int))
    keys = ("image_id", "category_id", "bbox", "area", "iscrowd")
    rows = zip(*(column.tolist() for column in columns), strict=True)
    # Ids are numbered afresh from 1: real files hold zeros, strings and repeats.
    truth = hotcoco.COCO(
        {
            "images": [{"id": index + 1, "width": 1, "height": 1} for index in range(len(joined.records))],
            "categories": [{"id": index + 1, "name": str(index)} for index in range(len(joined.class_names))],
            "annotations": [dict(zip(keys, row, strict=True), id=number) for number, row in enumerate(rows, 1)],
        }
    )
    used = detections & (labels.class_ids >= 0)
    table = np.column_stack(
        [labels.image[used] + 1, _xywh(labels.boxes[used]), labels.scores[used], labels.class_ids[used] + 1]
    )
    with warnings.catch_warnings(action="ignore"):  # about empty ranges, which are told as null
        evaluation = hotcoco.COCOeval(truth, truth.load_res(table), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summary_lines()
    figures = {key: float(value) if value >= 0 else None for key, value in zip(KEYS, evaluation.stats, strict=True)}
    assert evaluation.eval is not None
    precision = np.asarray(evaluation.eval["precision"])[:, :, :, 0, -1]
    return CocoScores(
        figures | ({} if joined.sized else dict.fromkeys(_BY_SIZE)), np.where(precision < 0, np.nan, precision)
    )


def _xywh(boxes: Floats) -> Floats:
    # Rounding gives back the very width that a COCO file held, so that an overlap at a threshold stays there.
    return np.hstack([boxes[:, :2], np.round(boxes[:, 2:] - boxes[:, :2], 9)])
