"""Write COCO's results or a data set."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from detpost.arrays import Floats
from detpost.core.detections import BOX_DECIMALS
from detpost.core.record import Record
from detpost.errors import log
from detpost.formats.coco.ids import CocoIds, ids_from_annotations, new_ids
from detpost.formats.coco.index import OFFSET_KEY
from detpost.formats.writing import WriteRequest
from detpost.shapes.keypoints import MIN_POINT_SCORE
from detpost.shapes.rotated import rectangle_around


def write(request: WriteRequest) -> Iterator[str]:
    titles = [Record(image, frame=frame).title for image, frame in request.keys]
    if request.truth is None:
        ids = new_ids(request.keys, titles, request.names, request.dataset)
    else:
        ids = ids_from_annotations(request.truth, titles, request.names, request.box_counts)
    if request.dataset and any(ids.classes.get(class_id) == 0 for class_id in request.box_counts):
        log.warning("%s has a category 0, which CVAT rejects; without --truth, ids count from 1", request.truth)
    records = request.records(ids.images, ids.classes)
    entries = (entry for record in records for entry in _entries(record, ids, request.dataset))
    if request.dataset:
        return _dataset_text(entries, request, ids)
    if request.gaps_note:
        entries = (entry if row else entry | {"note": request.gaps_note} for row, entry in enumerate(entries))
    return _array(entries, "\n")


def _dataset_text(entries: Iterable[dict[str, Any]], request: WriteRequest, ids: CocoIds) -> Iterator[str]:
    info: dict[str, Any] = {"description": "model-labelled, exported by detpost"}
    if ids.first_id:
        info[OFFSET_KEY] = ids.first_id
    if request.gaps_note:
        info["note"] = request.gaps_note
    pose: dict[str, Any] = {}
    if request.point_count:
        pose = {"keypoints": [str(number) for number in range(1, request.point_count + 1)], "skeleton": []}
    categories = ({"id": id_, "name": name, "supercategory": ""} | pose for id_, name in ids.categories.items())
    images = (
        {"id": ids.images[title], "file_name": title, "width": width, "height": height}
        for title, (width, height) in request.sizes.items()
        if title in ids.images
    )
    # From 1, since pycocotools takes a match with annotation 0 for no match.
    annotations = (
        {"id": number, **entry, "area": entry.get("area", round(entry["bbox"][2] * entry["bbox"][3], 4)), "iscrowd": 0}
        for number, entry in enumerate(entries, 1)
    )
    yield f'{{"info": {json.dumps(info)},\n"licenses": [],\n"categories": '
    yield from _array(categories, ',\n"images": ')
    yield from _array(images, ',\n"annotations": ')
    yield from _array(annotations, "}\n")


def _array(entries: Iterable[dict[str, Any]], following: str) -> Iterator[str]:
    yield "["
    for number, entry in enumerate(entries):
        yield (",\n" if number else "\n") + json.dumps(entry)
    yield f"\n]{following}"


def _entries(record: Record, ids: CocoIds, dataset: bool) -> Iterator[dict[str, Any]]:
    found = record.detections
    image = {"image_id": ids.images[record.title]}
    if ids.with_file_names and not dataset:
        image["file_name"] = record.title
    rows = zip(
        found.boxes.tolist(), found.class_ids.tolist(), found.scores.tolist(), found.shapes_by_box(), strict=True
    )
    for (left, top, right, bottom), class_id, score, shapes in rows:
        box = [round(value, BOX_DECIMALS) for value in (left, top, right - left, bottom - top)]
        entry = image | {"category_id": ids.classes[class_id], "bbox": box, "score": score}
        yield entry | _shape_keys(shapes, dataset)


def _shape_keys(shapes: Mapping[str, Any], dataset: bool) -> dict[str, Any]:
    """Return what a box's shapes add to its entry. A data set also has the shape's area."""
    keys: dict[str, Any] = {}
    area = None
    if "keypoints" in shapes:
        keys |= _keypoint_keys(shapes["keypoints"], dataset)
    if "rotated" in shapes:
        *rectangle, angle = rectangle_around(shapes["rotated"])
        keys["rotated"] = shapes["rotated"].round(BOX_DECIMALS).tolist()
        keys["obb"] = [*(round(value, 3) for value in rectangle), round(angle, 6)]
        area = round(rectangle[2] * rectangle[3], 4)
    if "masks" in shapes:
        keys["segmentation"] = shapes["masks"].rle(0)
        area = shapes["masks"].area(0) if dataset else None
    if dataset and area is not None:
        keys["area"] = area
    return keys


def _keypoint_keys(points: Floats, dataset: bool) -> dict[str, Any]:
    """Results have each point's score, and a data set has its visibility."""
    points = np.column_stack([points[:, :2].round(BOX_DECIMALS), points[:, 2]])
    if not dataset:
        return {"keypoints": points.ravel().tolist()}
    values: list[float] = []
    for x, y, score in points.tolist():
        values += [x, y, 2] if score >= MIN_POINT_SCORE else [0, 0, 0]
    return {"keypoints": values, "num_keypoints": int((points[:, 2] >= MIN_POINT_SCORE).sum())}
