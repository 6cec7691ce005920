"""Read Label Studio's tasks: their annotations or, in a file without any, their predictions."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import msgspec
import numpy as np

from detpost.core.documents import Finite, parse_json
from detpost.core.suffixes import is_image
from detpost.core.text import read_text
from detpost.data.dataset import Dataset
from detpost.errors import FormatError
from detpost.formats.drawn import DrawnImage, DrawnObject, drawn_dataset, ellipse, polygon, rotated_box
from detpost.formats.label_studio import POINT_NAMES, brush
from detpost.formats.reading import Notes, ReadRequest, has_box_key, has_keys, has_list
from detpost.shapes.geometry import Geometry, bounds
from detpost.shapes.keypoints import VISIBLE
from detpost.shapes.masks import Patch
from detpost.shapes.outlines import check_size, outline_of, united

MAX_BYTES = 512 * 2**20
_UPLOADED = re.compile(r"^/?(?:data/)?upload/(?:[0-9]+/)?[0-9a-f]{8}-")


class _Value(msgspec.Struct):
    x: Finite | None = None
    y: Finite | None = None
    width: Finite | None = None
    height: Finite | None = None
    radius_x: Finite | None = msgspec.field(default=None, name="radiusX")
    radius_y: Finite | None = msgspec.field(default=None, name="radiusY")
    rotation: Finite | None = None
    points: list[tuple[Finite, Finite]] = []
    rle: list[int] | None = None
    score: Any = None
    rectanglelabels: list[str] = []
    polygonlabels: list[str] = []
    ellipselabels: list[str] = []
    brushlabels: list[str] = []
    keypointlabels: list[str] = []
    labels: list[str] = []
    choices: Any = None
    text: Any = None

    @property
    def all_labels(self) -> list[str]:
        shape_labels = self.rectanglelabels + self.polygonlabels + self.ellipselabels + self.brushlabels
        return shape_labels + self.keypointlabels + self.labels


class _Region(msgspec.Struct):
    type: str = ""
    id: int | str | None = None
    parent_id: int | str | None = msgspec.field(default=None, name="parentID")
    from_name: Any = None
    original_width: Finite | None = None
    original_height: Finite | None = None
    score: Any = None
    value: _Value = msgspec.field(default_factory=_Value)


class _Annotation(msgspec.Struct):
    result: list[_Region] = []
    was_cancelled: bool = False
    ground_truth: bool = False


class _Task(msgspec.Struct):
    data: dict[str, Any]
    annotations: list[_Annotation] = []
    completions: list[_Annotation] = []  # their name before version 1.0
    predictions: list[_Annotation | int] = []  # an export may list only their ids


def sniff(request: ReadRequest) -> list[Path]:
    files = request.only_document(request.find_documents(".json", _holds_tasks))
    head = request.head
    if not files and head.startswith("[") and has_keys(head, "annotation_id|rectanglelabels") and not has_box_key(head):
        raise FormatError(f"{request.path} looks like Label Studio's JSON-MIN; export as JSON, COCO or YOLO")
    return files


def _holds_tasks(head: str) -> bool:
    if not head.startswith("["):
        return False
    is_labelled = has_list(head, "annotations|completions") and has_keys(head, "result|data")
    return is_labelled or (has_list(head, "predictions") and has_list(head, "result"))


def read(request: ReadRequest, files: Sequence[Path]) -> Dataset:
    path = files[0]
    tasks: list[_Task] = parse_json(path, read_text(path, MAX_BYTES), list[_Task], "a list of Label Studio's tasks")
    versions = [task.annotations + task.completions for task in tasks]
    if not any(versions):
        versions = [[item for item in task.predictions if isinstance(item, _Annotation)] for task in tasks]
        if request.is_ground_truth:
            request.notes.add("file", "without annotations, whose predictions are taken for the ground truth", path)
    images = []
    for number, (task, annotations) in enumerate(zip(tasks, versions, strict=True), 1):
        place = f"{path}, entry {number}"
        regions = _regions(annotations, place, request.notes)
        if regions is not None:
            sizes = ((int(region.original_width or 0), int(region.original_height or 0)) for region in regions)
            size_wh = next(filter(all, sizes), (0, 0))
            objects = _objects(regions, size_wh, place, request.notes)
            is_marked = any(_is_placed(region.value) for region in regions)
            images.append(DrawnImage(_address(task, place), *size_wh, objects, is_marked, _labels(regions)))
    orders = (task.data.get(POINT_NAMES) for task in tasks)
    point_names = [str(name) for order in orders if isinstance(order, list) for name in order]
    return drawn_dataset(request, path, "Label Studio JSON", _without_upload_prefixes(images), point_names=point_names)


def _regions(annotations: list[_Annotation], place: str, notes: Notes) -> list[_Region] | None:
    done = [annotation for annotation in annotations if not annotation.was_cancelled]
    if not done:
        notes.add("task", "that is skipped or not yet labelled, left out", place)
        return None
    if len(done) > 1:
        notes.add("task", "labelled more than once, of which the starred or else the last counts", place)
    return max(reversed(done), key=lambda annotation: annotation.ground_truth).result


def _without_upload_prefixes(images: list[DrawnImage]) -> list[DrawnImage]:
    """Remove the random prefix that an upload gets and the user's own file lacks, where the rest is unique."""
    keys = [_UPLOADED.sub("", image.key) for image in images]
    uses = Counter(keys)
    return [image._replace(key=key) if uses[key] == 1 else image for image, key in zip(images, keys, strict=True)]


def _address(task: _Task, place: str) -> str:
    stated = task.data.get("image")
    # Local storage serves /data/local-files/?d=folder/a.jpg.
    names = [
        unquote(value.rpartition("?d=")[2].partition("?")[0], errors="surrogateescape").replace("\\", "/")
        for value in (stated, *task.data.values())
        if isinstance(value, str)
    ]
    for name in names:
        if is_image(name):
            return name
    if isinstance(stated, str) and not stated.startswith("data:"):  # an address need not end in a suffix
        return names[0]
    raise FormatError(f'{place}: the task\'s "data" names no image file; only tasks with an image can be read')


def _objects(regions: list[_Region], size_wh: tuple[int, int], place: str, notes: Notes) -> list[DrawnObject]:
    """Return the objects. A mask or a keypoint whose parent is a rectangle belongs to that."""
    # A region's label and its other properties may stand in further entries with its id, which repeat the shape.
    by_id: dict[object, list[_Region]] = {}
    for index, region in enumerate(regions):
        if region.type != "relation":
            by_id.setdefault((index,) if region.id is None else region.id, []).append(region)
    objects: dict[object, list[DrawnObject]] = {}
    points: dict[object, dict[str, list[float]]] = {region_id: {} for region_id in by_id}
    for region_id, entries in sorted(by_id.items(), key=lambda item: item[1][0].type.startswith("keypoint")):
        region = entries[0]
        if _is_placed(region.value) and min(size_wh) <= 0:
            raise FormatError(f'{place}: shapes are in percent of "original_width" and "original_height"; add those')
        labels = list(dict.fromkeys(label.strip() for entry in entries for label in entry.value.all_labels))
        x, y = region.value.x, region.value.y
        if labels and region.type.startswith("keypoint") and region.parent_id in objects and None not in (x, y):
            points[region.parent_id][labels[0]] = [*_in_pixels([x, y], size_wh), VISIBLE]
            continue
        drawn = _extent(region.value, size_wh)
        if drawn is None or not any(labels):
            notes.add(f"{region.type[:40]} region", "left out, having no label or no area", place)
            continue
        drawn = _with_properties(drawn, entries)._replace(named_points=points[region_id])
        objects[region_id] = [drawn._replace(label=label) for label in labels if label]
    return _with_outlines_in_parents(objects, {region_id: by_id[region_id][0].parent_id for region_id in objects})


def _with_outlines_in_parents(
    objects: dict[object, list[DrawnObject]], parent_ids: dict[object, int | str | None]
) -> list[DrawnObject]:
    """Make a mask or polygon the shape of its parent, if that is a box with its label."""
    for region_id, parent_id in parent_ids.items():
        parents, part = objects.get(parent_id), objects[region_id][0]
        if parents and part.is_outline and not parents[0].is_outline and parents[0].label == part.label:
            outline = united([parents[0].geometry.outline, part.geometry.outline])
            parents[0] = parents[0]._replace(geometry=parents[0].geometry._replace(outline=outline))
            del objects[region_id]
    return [drawn for labelled in objects.values() for drawn in labelled]


def _labels(regions: list[_Region]) -> set[str]:
    """Return the labels of the regions that are no part of another, and the choices for the whole image."""
    labels = {label.strip() for region in regions if region.parent_id is None for label in region.value.all_labels}
    for region in regions:
        if isinstance(region.value.choices, list) and not _is_placed(region.value):
            labels.update(map(str, region.value.choices))
    return labels


def _is_placed(value: _Value) -> bool:
    return value.x is not None or bool(value.points or value.rle)


def _in_pixels(percents: Any, size_wh: tuple[int, int]) -> Any:
    return np.array(percents, float) * size_wh / 100


def _with_properties(drawn: DrawnObject, entries: list[_Region]) -> DrawnObject:
    scores = (score for entry in entries for score in (entry.score, entry.value.score))
    score = next((score for score in scores if isinstance(score, int | float) and 0 < score <= 1), None)
    attributes = {}
    for entry in entries:
        stated = entry.value.choices or entry.value.text
        if stated and isinstance(stated, list):
            attributes[str(entry.from_name)] = ", ".join(map(str, stated))
    return drawn._replace(score=score, is_hand_drawn=score is None, attributes=attributes)


def _extent(value: _Value, size_wh: tuple[int, int]) -> DrawnObject | None:
    if value.rle:
        return _painted(value.rle, size_wh)
    if value.points:
        return polygon(_in_pixels(value.points, size_wh))
    if value.x is None or value.y is None:
        return None
    x, y = _in_pixels([value.x, value.y], size_wh).tolist()
    degrees = (value.rotation or 0) % 360
    if value.radius_x is not None and value.radius_y is not None:
        radius_x, radius_y = _in_pixels([value.radius_x, value.radius_y], size_wh).tolist()
        return ellipse(x, y, radius_x, radius_y, degrees)
    if value.width is None or value.height is None:
        return None
    width, height = _in_pixels([value.width, value.height], size_wh).tolist()
    if not degrees:
        return DrawnObject("", bounds((x, x + width), (y, y + height)))
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))  # clockwise around the top left corner
    return rotated_box(
        np.array([[0, 0], [width, 0], [width, height], [0, height]]) @ [[cos, sin], [-sin, cos]] + (x, y)
    )


def _painted(rle: list[int], size_wh: tuple[int, int]) -> DrawnObject | None:
    with suppress(ValueError, FormatError):
        check_size(size_wh)
        bits = brush.decode(rle, size_wh)
        geometry = Geometry(outline_of(Patch(0, 0, bits), size_wh))
        box = geometry.bounds()
        if box is not None and bits.any():
            return DrawnObject("", box, is_outline=True, geometry=geometry)
    return None
