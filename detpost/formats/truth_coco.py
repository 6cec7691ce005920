"""Reading ground truth from COCO's JSON."""

from collections import Counter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from detpost.core.text import read_text
from detpost.errors import FormatError
from detpost.formats.coco import MAX_BYTES, Category, Id, Image
from detpost.formats.read_coco import classes_of, plain_id
from detpost.formats.truth import Annotated, Truth
from detpost.formats.truth_shapes import Notes, bounds, decoded
from detpost.runs.rows import ClassId, Finite

_WHAT = "a COCO annotation file"


class _Object(msgspec.Struct, gc=False):
    image_id: Id
    category_id: ClassId | str
    id: Any = None
    bbox: tuple[Finite, ...] | None = None
    area: float | None = None
    iscrowd: bool | int | None = None


class _DataSet(msgspec.Struct):
    annotations: list[_Object]
    images: list[Image] | None = None
    categories: list[Category] | None = None


class _Outline(msgspec.Struct):
    segmentation: Any = None


class _Outlines(msgspec.Struct):
    annotations: list[_Outline]


def read_coco_truth(path: Path) -> Truth:
    text, notes = read_text(path, MAX_BYTES), Notes()
    document = decoded(path, text, _DataSet, _WHAT)
    if any(not any(one.bbox or ()) for one in document.annotations):
        _box_outlines(path, document.annotations, decoded(path, text, _Outlines, _WHAT).annotations, notes)
    listed = document.images or [Image(one) for one in {plain_id(one.image_id) for one in document.annotations}]
    images: dict[Id, Image] = {}
    for image in listed:
        if images.setdefault(plain_id(image.id), image) != image:
            raise FormatError(f'{path}: two "images" have the id {image.id}, so whose boxes are whose is unknown')
    rising = sorted(images, key=lambda one: (isinstance(one, str), one))
    places = {image_id: place for place, image_id in enumerate(rising)}

    objects, owners, seen = [], [], set()
    for index, one in enumerate(document.annotations):
        if one.bbox is None:
            notes.add("annotation", "without a box or a polygon, left out", _at(path, index))
        elif len(one.bbox) != 4 or one.bbox[2] < 0 or one.bbox[3] < 0:
            found = list(one.bbox[:8])
            raise FormatError(f'{_at(path, index)}: "bbox" is [left, top, width, height], no size negative: {found}')
        elif (owner := places.get(plain_id(one.image_id))) is None:
            notes.add("annotation", 'of a picture that is not in "images", left out', _at(path, index))
        else:
            if one.id is not None and str(one.id) in seen:
                notes.add("annotation", "with an id used before, kept as a separate object", _at(path, index))
            seen.add(str(one.id))
            objects.append(one)
            owners.append(owner)

    boxes = np.array([one.bbox for one in objects], float).reshape(-1, 4)
    areas = np.array([one.area for one in objects], float)
    # Tools that draw only boxes write an area of 0.
    unstated = ~(np.isfinite(areas) & (areas > 0))
    areas[unstated] = np.nan
    for index in np.flatnonzero(unstated).tolist():
        notes.add("annotation", "without an area, sized by the box", f"{path}, image {objects[index].image_id}")
    boxes[:, 2:] += boxes[:, :2]
    crowd = np.array([bool(one.iscrowd) for one in objects], bool)
    class_ids, names, has_ids = classes_of([one.category_id for one in objects], document.categories or [])
    used, repeats = set(class_ids.tolist()), Counter(names.values())
    # Roboflow adds an unused parent category, often named as its only child.
    names = {class_id: name for class_id, name in names.items() if class_id in used or repeats[name] == 1}
    for class_id in sorted(used - names.keys()) if names else ():
        notes.add("class id", 'not in "categories", and so without a name', f"{path}, id {class_id}")

    order = np.argsort(owners, kind="stable")
    ends = np.searchsorted(np.array(owners, int)[order], np.arange(len(rising) + 1)).tolist()
    annotated, keys = [], set()
    for image_id, start, end in zip(rising, ends, ends[1:], strict=False):
        image, rows = images[image_id], order[start:end]
        key = (image.file_name or image.coco_url or str(image_id)).replace("\\", "/")
        if key in keys:
            notes.add("image", "with another's file name, which only ids can tell apart", f"{path}, {key}")
        keys.add(key)
        columns = boxes[rows], class_ids[rows], crowd[rows], np.zeros(len(rows), bool), areas[rows]
        annotated.append(Annotated(key, *image.size, *columns, str(image_id)))
    return Truth(path, "COCO JSON", annotated, names, has_ids, lists_empty=bool(document.images), notes=notes.told())


def _at(path: Path, index: int) -> str:
    return f"{path}, annotation {index + 1}"


def _box_outlines(path: Path, objects: list[_Object], outlines: list[_Outline], notes: Notes) -> None:
    for index, (one, outline) in enumerate(zip(objects, outlines, strict=True)):
        if any(one.bbox or ()):
            continue
        one.bbox = one.bbox or None
        if isinstance(parts := outline.segmentation, list) and any(parts):
            try:
                polygons = msgspec.convert(parts if isinstance(parts[0], list) else [parts], list[list[Finite]])
                points = np.concatenate([np.reshape(polygon, (-1, 2)) for polygon in polygons])
            except (ValueError, msgspec.ValidationError) as error:
                raise FormatError(f"{_at(path, index)}: it has no box, and its polygon is not x, y pairs") from error
            left, top, right, bottom = bounds(*points.T.tolist())
            one.bbox = left, top, right - left, bottom - top
            notes.add("annotation", "without a box, given the polygon's bounds", _at(path, index))
