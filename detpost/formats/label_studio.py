"""Reading ground truth from Label Studio's own JSON: a list of tasks, with shapes in percent of the image."""

import re
from collections import Counter
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import msgspec

from detpost.core.documents import Finite, parse_json
from detpost.core.suffixes import is_image
from detpost.core.text import read_text
from detpost.errors import FormatError
from detpost.formats.truth import ImageShapes, Notes, Shape, Truth, bounds, named_truth

MAX_BYTES = 512 * 2**20
_UPLOADED = re.compile(r"^/?data/upload/(?:[0-9]+/)?[0-9a-f]{8}-")


class _Value(msgspec.Struct):
    x: Finite | None = None
    y: Finite | None = None
    width: Finite | None = None
    height: Finite | None = None
    radius_x: Finite | None = msgspec.field(default=None, name="radiusX")
    radius_y: Finite | None = msgspec.field(default=None, name="radiusY")
    rotation: Finite | None = None
    points: list[tuple[Finite, Finite]] = []
    rectanglelabels: list[str] = []
    polygonlabels: list[str] = []
    ellipselabels: list[str] = []
    labels: list[str] = []


class _Region(msgspec.Struct):
    type: str = ""
    id: int | str | None = None
    original_width: Finite | None = None
    original_height: Finite | None = None
    value: _Value = msgspec.field(default_factory=_Value)


class _Annotation(msgspec.Struct):
    result: list[_Region] = []
    was_cancelled: bool = False
    ground_truth: bool = False


class _Task(msgspec.Struct):
    data: dict[str, Any]
    annotations: list[_Annotation] = []


def read_label_studio(path: Path) -> Truth:
    tasks: list[_Task] = parse_json(path, read_text(path, MAX_BYTES), list[_Task], "a Label Studio task")
    notes, images = Notes(), []
    for number, task in enumerate(tasks, 1):
        place = f"{path}, entry {number}"
        if not (done := [annotation for annotation in task.annotations if not annotation.was_cancelled]):
            notes.add("task", "that is skipped or not yet labelled, left out", place)
            continue
        if len(done) > 1:
            notes.add("task", "labelled more than once, of which the starred or else the last counts", place)
        regions = max(reversed(done), key=lambda annotation: annotation.ground_truth).result
        sizes = ((int(region.original_width or 0), int(region.original_height or 0)) for region in regions)
        width, height = next(filter(all, sizes), (0, 0))
        shapes = _shapes(regions, width, height, place, notes)
        images.append(ImageShapes(_address(task, place), width, height, shapes))
    # An upload gets a random prefix, which the user's own file lacks.
    short = Counter(_UPLOADED.sub("", image.key) for image in images)
    images = [one._replace(key=key) if short[key := _UPLOADED.sub("", one.key)] == 1 else one for one in images]
    return named_truth(path, "Label Studio JSON", images, notes)


def _address(task: _Task, place: str) -> str:
    for value in (task.data.get("image"), *task.data.values()):
        # Local storage serves /data/local-files/?d=folder/a.jpg.
        if isinstance(value, str) and is_image(name := unquote(value.rpartition("?d=")[2].partition("?")[0])):
            return name.replace("\\", "/")
    raise FormatError(f'{place}: the task\'s "data" names no image file')


def _shapes(regions: list[_Region], width: int, height: int, place: str, notes: Notes) -> list[Shape]:
    shapes = []
    # A plain rectangle has its label in a second region of the same id, which repeats the shape.
    labelled = {region.id for region in regions if region.value.labels}
    for region in regions:
        value = region.value
        labels = value.rectanglelabels or value.polygonlabels or value.ellipselabels or value.labels
        if not labels or not (points := _points(value)):
            if labels or region.id not in labelled:
                notes.add(f"{region.type[:40]} region", "left out, having no label or no area", place)
            continue
        if (value.rotation or 0) % 360:
            raise FormatError(f"{place}: a box is rotated; only upright boxes can be scored")
        if min(width, height) <= 0:
            raise FormatError(f'{place}: shapes are in percent of "original_width" and "original_height"; add those')
        box = bounds([x * width / 100 for x, _ in points], [y * height / 100 for _, y in points])
        shapes += [Shape(label.strip(), box) for label in labels]
    return shapes


def _points(value: _Value) -> list[tuple[float, float]]:
    if value.x is not None and value.y is not None:
        if value.width is not None and value.height is not None:
            return [(value.x, value.y), (value.x + value.width, value.y + value.height)]
        if value.radius_x is not None and value.radius_y is not None:
            return [(value.x + side * value.radius_x, value.y + side * value.radius_y) for side in (-1, 1)]
    return value.points
