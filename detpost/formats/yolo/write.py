"""Write a folder of YOLO labels, with its class names."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import yaml

from detpost.arrays import Floats
from detpost.core.boxes import box_corners, centres_of
from detpost.core.labels import MAX_CLASSES
from detpost.core.record import Record
from detpost.core.text import escape
from detpost.errors import FormatError
from detpost.formats.reading import LABELS
from detpost.formats.writing import ObjectRow, WriteRequest, objects_of
from detpost.shapes.keypoints import Skeleton
from detpost.shapes.outlines import trace


def write(request: WriteRequest) -> Iterator[tuple[str, str]]:
    names = _names_by_position(request.names)
    settings = {"train": "images", "val": "images", "nc": len(names), "names": dict(enumerate(names))}
    if request.point_count:
        settings |= _pose_settings(request)
    yield "classes.txt", "".join(f"{name}\n" for name in names)
    yield "data.yaml", yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
    yield from request.label_files(LABELS, ".txt", lambda record: _label_text(record, request))


def _pose_settings(request: WriteRequest) -> dict[str, Any]:
    """Without `flip_idx`, Ultralytics does not mirror images in training."""
    settings: dict[str, Any] = {"kpt_shape": [request.point_count, 3]}
    skeletons = {class_id: request.skeleton(request.names[class_id]) for class_id in sorted(request.box_counts)}
    mirrors = {skeleton.mirror for skeleton in skeletons.values()}
    if len(mirrors) == 1 and all(mirrors):
        settings["flip_idx"] = list(mirrors.pop())
    numbers = Skeleton.numbered(request.point_count).names
    point_names = {class_id: list(item.names) for class_id, item in skeletons.items() if item.names != numbers}
    if point_names:
        settings["kpt_names"] = point_names
    return settings


def _names_by_position(names: Mapping[int, str]) -> list[str]:
    """List names by id. A gap is named by its id, since readers skip blank lines."""
    count = max(names, default=-1) + 1
    if count > MAX_CLASSES:
        raise FormatError(f"class id {count - 1:,} is too high for a names file, which holds {MAX_CLASSES:,} at most")
    return [escape(names.get(class_id, "")).strip() or str(class_id) for class_id in range(count)]


def _label_text(record: Record, request: WriteRequest) -> str:
    found = record.detections
    if not len(found):
        return ""
    if not (record.width and record.height):
        raise FormatError(
            f'{record.title} has no "width" and "height", which YOLO labels are fractions of; see --images'
        )
    lines = []
    for class_id, values, score in zip(found.class_ids.tolist(), _values(record, request), found.scores, strict=True):
        words = [str(class_id), *(f"{value:.6f}" for value in values)]
        if request.scores:
            words.append(f"{score:g}")
        lines.append(" ".join(words) + "\n")
    return "".join(lines)


def _values(record: Record, request: WriteRequest) -> Iterator[list[float]]:
    """Yield each line's fractions. A file may not mix shapes with boxes, so a box without one stands as its corners."""
    found, size_wh = record.detections, (record.width, record.height)
    # Trainers discard a whole image for one value outside 0..1.
    edges = np.clip(found.boxes / (size_wh * 2), 0, 1)
    cxcywh = np.hstack([centres_of(edges), edges[:, 2:] - edges[:, :2]])
    for box, corners, row in zip(cxcywh.tolist(), box_corners(found.boxes), objects_of(record), strict=True):
        if "keypoints" in request.shapes:
            yield box + _pose_values(row, size_wh, request).tolist()
        elif "rotated" in request.shapes:
            yield _corner_values(row.shapes.get("rotated", corners) / size_wh, request.losses).tolist()
        elif "masks" in request.shapes:
            yield _polygon_values(row, corners / size_wh, request.losses).tolist()
        else:
            yield box


def _corner_values(corners: Floats, losses: Counter[str]) -> Floats:
    """Trainers take corners outside the image, but discard it for a box whose centre or size does not fit."""
    low, high = corners.min(0), corners.max(0)
    if (high - low > 1).any() or (np.abs(low + high - 1) > 1).any():
        losses["cut to the image, as trainers refuse a box so far out"] += 1
        corners = corners.clip(0, 1)
    return corners.ravel()


def _polygon_values(row: ObjectRow, corners: Floats, losses: Counter[str]) -> Floats:
    mask = row.mask
    if mask is None:
        losses["written as the box, for want of a mask"] += 1
        points = corners
    elif len(row.details.polygons) == 1:
        points = row.details.polygons[0] / mask.size_wh
    else:
        line = trace(mask.patch(0))
        losses["with holes or several parts in the mask, which thin lines join"] += line.borders > 1
        points = line.points / mask.size_wh
    # With fewer than five points, a line would pass for a box or a rotated one.
    return np.pad(points.clip(0, 1), ((0, max(5 - len(points), 0)), (0, 0)), "edge").ravel()


def _pose_values(row: ObjectRow, size_wh: tuple[int, int], request: WriteRequest) -> Floats:
    """Return x, y and a score for each point; or without --scores a visibility, and zeros for what is not seen."""
    if "keypoints" not in row.shapes:
        return np.zeros(3 * request.point_count)
    points: Floats = (row.shapes["keypoints"] if request.scores else row.labelled_points()) / (*size_wh, 1)
    if not request.scores:
        outside = (np.abs(points[:, :2] - 0.5) > 0.5).any(1)
        request.losses["with keypoints outside the image, which trainers refuse; written as not labelled"] += int(
            outside.any()
        )
        points[outside] = 0
    return points.ravel()
