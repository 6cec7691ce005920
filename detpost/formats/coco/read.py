"""Read COCO's results and data sets."""

import gc
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec
import numpy as np

from detpost.arrays import MAX_NUMBER, Floats
from detpost.core.detections import Detections
from detpost.core.documents import MAX_ID, Count, json_errors
from detpost.core.record import Record
from detpost.core.text import read_text
from detpost.core.tracks import NO_TRACK
from detpost.data.coverage import Coverage, Guess
from detpost.data.dataset import Dataset
from detpost.errors import FormatError, log
from detpost.formats import building
from detpost.formats.coco.geometry import ShapeKeys, parse_geometry, parse_polygons, quadrilateral_of
from detpost.formats.coco.index import (
    MAX_BYTES,
    OFFSET_KEY,
    Category,
    CocoImage,
    Id,
    plain_id,
    read_index,
    root_category,
)
from detpost.formats.reading import HEAD_BYTES, ReadRequest, has_box_key, has_list, head_of, looks_like_coco
from detpost.shapes.geometry import NO_GEOMETRY, Details, Geometry, bounds
from detpost.shapes.rotated import corners_of

_NO_ATTRIBUTES = ("rotation", "difficult", "track_id", "keyframe")
_NO_OBJECTS = ("empty", "blank")  # the categories by which COCO Camera Traps says that an image holds nothing


class _Entry(ShapeKeys, gc=False):
    image_id: Id
    category_id: Count | str
    bbox: tuple[float, ...] | None = None
    score: Any = None
    file_name: str | None = None
    id: Any = None
    area: Any = None
    iscrowd: bool | int | None = None
    attributes: Any = None
    bbox_mode: Any = None  # detectron2's


class _PanopticImage(msgspec.Struct):
    image_id: Id
    segments_info: list[dict[str, Any]]


class _Document(msgspec.Struct):
    annotations: list[_Entry]
    images: list[CocoImage] | None = None
    categories: list[Category] | None = None
    info: Any = None


class _Object(msgspec.Struct, gc=False):
    number: int  # of its entry, from 1
    entry: _Entry
    xywh: tuple[float, ...]
    geometry: Geometry

    def attribute(self, name: str) -> Any:
        attributes = self.entry.attributes
        return attributes.get(name) if isinstance(attributes, dict) else None


def sniff(request: ReadRequest) -> list[Path]:
    if request.is_folder:
        files = request.find_documents(".json", lambda head: head.startswith("{") and looks_like_coco(head))
        return request.only_document([file for file in files if not _holds_names_only(file)])
    head = request.head
    # Ground truth may start with more "info" and "licenses" than the head holds.
    is_long = request.is_ground_truth and head.startswith("{") and len(head) > HEAD_BYTES // 4 and not has_box_key(head)
    return [request.path] if is_long or looks_like_coco(head) else []


def _holds_names_only(file: Path) -> bool:
    """Tell a list of "categories", such as the notes.json beside Label Studio's YOLO files, from a data set."""
    return not has_list(head_of(file), "images|annotations") and '"annotations"' not in read_text(file, MAX_BYTES)


def read(request: ReadRequest, files: Sequence[Path]) -> Dataset:
    with _collector_paused():
        return _Reader(request, files[0]).dataset()


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Parsed JSON has no cycles, and searching its millions of objects for some takes as long as parsing them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _parse(request: ReadRequest, path: Path) -> list[_Entry] | _Document:
    with json_errors(path, "COCO results or a COCO data set"):
        parsed = json.loads(read_text(path, MAX_BYTES), object_hook=None if request.shapes else _without_unused_shapes)
        entries = parsed.get("annotations") if isinstance(parsed, dict) else None
        if isinstance(entries, list) and entries and isinstance(entries[0], dict) and "segments_info" in entries[0]:
            request.notes.add("panoptic file", "read as boxes, since its masks are images of their own", path)
            images = msgspec.convert(entries, list[_PanopticImage])
            parsed["annotations"] = [
                segment | {"image_id": image.image_id, "id": None}
                for image in images
                for segment in image.segments_info
            ]
        document: list[_Entry] | _Document = msgspec.convert(parsed, list[_Entry] | _Document, strict=False)
    return document


def _without_unused_shapes(entry: dict[str, Any]) -> dict[str, Any]:
    """Drop the shapes of an entry that has a box. They are most of a file, and would fill the memory."""
    box = entry.get("bbox")
    if type(box) is list and len(box) == 4 and any(box):
        entry["segmentation"] = entry["keypoints"] = None
    return entry


class _Reader:
    def __init__(self, request: ReadRequest, path: Path) -> None:
        self.request, self.path, self.notes = request, path, request.notes
        parsed = _parse(request, path)
        self.is_list = isinstance(parsed, list)
        self.document = _Document(parsed) if isinstance(parsed, list) else parsed
        self.images, self.categories = self.document.images or [], self.document.categories or []
        if request.annotation_file is not None and (self.is_list or not request.is_ground_truth):
            index = read_index(request.annotation_file)
            self.images, self.categories = self.images or index.images, self.categories or index.categories
        used_ids = {entry.category_id for entry in self.document.annotations}
        self.root = root_category(self.categories, set(map(plain_id, used_ids)))
        self.categories = [category for category in self.categories if category is not self.root]
        # A data set that is ground truth has no use for scores, and only the names of its "images" count.
        self.is_labelled = request.is_ground_truth and not self.is_list

    def dataset(self) -> Dataset:
        if self.request.box_format not in (None, "xywh"):
            log.warning("%s is COCO, whose boxes are xywh; --box-format does not apply to it", self.path)
        objects = self._objects()
        blanks, objects, owners = self._labelled_images(objects) if self.is_labelled else self._result_images(objects)
        if not all(item.xywh for item in objects):
            blanks, objects, owners = self._without_image_labels(blanks, objects, owners)
        boxes = self._checked_boxes(objects)
        box_step = 2 * building.step_of(boxes, (1, 0.1), 0.01)  # a right edge is the sum of two rounded numbers
        boxes[:, 2:] += boxes[:, :2]
        sizes = np.array([(blank.width or np.inf, blank.height or np.inf) for blank in blanks]).reshape(-1, 2)
        scores = self._scores(objects)
        columns = self._stated_columns(objects)
        class_ids, names, has_ids = self._classes(objects)
        found = Detections.of(boxes, np.ones(len(boxes)) if scores is None else scores, class_ids, names)
        found = building.annotated(found, [item.geometry for item in objects], **columns)
        if "details" in columns:
            found = _with_tracks(found, objects)
        if self.is_labelled:
            self._note_repeated_names(blanks)
        return Dataset(
            self.path,
            self._title(),
            building.fill_records(blanks, np.array(owners, int), found),
            names,
            Coverage(has_scores=scores is not None, lists_empty=bool(self.document.images)),
            has_ids=has_ids,
            bare_ids=not self.categories,
            first_id=1 if has_ids and self._is_from_ultralytics(class_ids) else self._stated_offset(),
            used_options=frozenset(["--box-format"] if self.request.box_format == "xywh" else []),
            has_coco_ids=True,
            flat_labels=True,
            box_step=box_step,
            score_step=building.score_step_of(found.scores),
            clipped=bool((boxes >= -box_step).all() and (boxes[:, 2:] <= sizes[owners] + box_step).all()),
            has_boxes={len(item.entry.bbox or ()) for item in objects} <= {4},
            has_visibility=not self.is_list,
            skeletons={category.name: category.to_skeleton() for category in self.categories},
            sigmas=building.sigmas_of([category.sigmas for category in self.categories], self.request, self.path),
        )

    def _title(self) -> str:
        if self.is_list:
            return "COCO results"
        return "COCO JSON" if self.is_labelled else "COCO data set"

    def _place(self, number: int) -> str:
        return f"{self.path}, {'annotation' if self.is_labelled else 'entry'} {number}"

    def _objects(self) -> list[_Object]:
        objects, needs_shapes = [], bool(self.request.shapes)
        for number, entry in enumerate(self.document.annotations, 1):
            box = entry.bbox
            has_shapes = needs_shapes and (
                entry.segmentation or entry.keypoints or entry.rotated or entry.obb or entry.poly
            )
            # Most entries are plain boxes, and a large file has millions.
            if box and len(box) == 4 and any(box) and not has_shapes:
                objects.append(_Object(number, entry, box, NO_GEOMETRY))
            else:
                objects.append(self._object(number, entry))
        self._turn_boxes([item for item in objects if len(item.xywh) > 4 or item.entry.attributes])
        return objects

    def _object(self, number: int, entry: _Entry) -> _Object:
        box = self._labelled_box(number, entry) if self.is_labelled else entry.bbox or None
        is_needed = not self.is_labelled or self.request.shapes or len(box or ()) > 4
        geometry = self._geometry(number, entry, box) if is_needed else NO_GEOMETRY
        corners = geometry.bounds() if box is None else None
        if corners is not None:
            box = _xywh(corners)
            if self.is_labelled:
                self.notes.add("annotation", "without a box, given its shape's bounds", self._place(number))
        if box is None and not self.is_labelled and (self.is_list or entry.score is not None):
            raise FormatError(f'{self._place(number)}: it has no "bbox", nor a mask, keypoints or a rotated box')
        return _Object(number, entry, box or (), geometry)

    def _turn_boxes(self, objects: list[_Object]) -> None:
        """Give a rotated box its corners, and their bounds as its box. COCO has none, so each tool has its own way."""
        angles = [abs(item.xywh[4]) for item in objects if len(item.xywh) == 5]
        # detectron2 has degrees anticlockwise, and most others radians clockwise.
        in_degrees = max(angles, default=0) > 2 * np.pi + 0.01 or any(item.entry.bbox_mode == 4 for item in objects)
        has_guessed = False
        for item in objects:
            box, degrees = np.array(item.xywh), item.attribute("rotation")
            if not (np.abs(box) <= MAX_NUMBER).all():
                continue  # refused with the other faulty boxes
            corners = None
            if len(box) == 8:
                corners = box.reshape(4, 2)
            elif len(box) == 5 and min(box[2:4]) >= 0:
                corners = quadrilateral_of(item.geometry.outline)
                if corners is None:
                    has_guessed = has_guessed or item.entry.bbox_mode != 4
                    corners = corners_of(box[None, :4], -np.radians(box[4:]) if in_degrees else box[4:])[0]
                else:
                    item.geometry = item.geometry._replace(outline=None)
            elif len(box) == 4 and isinstance(degrees, int | float) and 0 < abs(degrees) < 360:  # CVAT's
                corners = corners_of(np.r_[box[:2] + box[2:] / 2, box[2:]][None], np.radians([degrees]))[0]
            if corners is not None:
                item.xywh, item.geometry = _xywh(bounds(*corners.T.tolist())), item.geometry._replace(rotated=corners)
        if has_guessed:
            unit = "degrees anticlockwise" if in_degrees else "radians clockwise"
            message = f'{self.path}: a "bbox" of five numbers is read as a centre, a size and an angle in {unit}'
            self.request.guess(Guess.CORNER_OR_CENTRE, message)

    def _labelled_box(self, number: int, entry: _Entry) -> tuple[float, ...] | None:
        """Return an annotation's box. Tools that draw only polygons leave it out, or write zeros."""
        if any(entry.bbox or ()) or not (isinstance(entry.segmentation, list) and any(entry.segmentation)):
            return entry.bbox or None
        try:
            points = np.concatenate(parse_polygons(entry.segmentation))
        except FormatError as error:
            raise FormatError(f"{self._place(number)}: it has no box, and its polygon is not x, y pairs") from error
        self.notes.add("annotation", "without a box, given the polygon's bounds", self._place(number))
        return _xywh(bounds(*points.T.tolist()))

    def _geometry(self, number: int, entry: _Entry, box: tuple[float, ...] | None) -> Geometry:
        try:
            return parse_geometry(entry)
        except FormatError as error:
            if box is None:
                raise FormatError(f"{self._place(number)}: {error}") from error
            self.notes.add("shape", "unreadable, so that only the box counts", f"{self._place(number)}: {error}")
            return NO_GEOMETRY

    def _images_by_id(self) -> dict[Id, CocoImage]:
        images: dict[Id, CocoImage] = {}
        for image in self.images:
            if images.setdefault(plain_id(image.id), image) != image:
                raise FormatError(
                    f'{self.path}: two "images" have the id {image.id}, so whose boxes are whose is unknown'
                )
        return images

    def _labelled_images(self, objects: list[_Object]) -> tuple[list[Record], list[_Object], list[int]]:
        """Return the images by rising id, as COCO scores them, the usable objects, and each one's image."""
        images = self._images_by_id()
        images = images or {plain_id(item.entry.image_id): CocoImage(item.entry.image_id) for item in objects}
        rising = sorted(images, key=lambda image_id: (isinstance(image_id, str), image_id))
        positions = {image_id: position for position, image_id in enumerate(rising)}
        kept, owners, used_ids = [], [], set()
        for item in objects:
            entry = item.entry
            position = positions.get(plain_id(entry.image_id))
            if position is None:
                self.notes.add("annotation", 'of an image that is not in "images", left out', self._place(item.number))
            else:
                annotation_id = str(entry.id)
                if item.xywh and entry.id is not None and annotation_id in used_ids:
                    what = "with an id used before, kept as a separate object"
                    self.notes.add("annotation", what, self._place(item.number))
                used_ids.add(annotation_id)
                kept.append(item)
                owners.append(position)
        blanks = [replace(_blank(images[image_id]), image_id=str(image_id)) for image_id in rising]
        return blanks, kept, owners

    def _result_images(self, objects: list[_Object]) -> tuple[list[Record], list[_Object], list[int]]:
        """As `_labelled_images`. An id may mean another image elsewhere, so an entry's own file name goes first."""
        images = self._images_by_id()
        stated: dict[tuple[Id, str | None], int] = {}
        rows = [stated.setdefault((item.entry.image_id, item.entry.file_name), len(stated)) for item in objects]
        file_names = {plain_id(image_id): name for image_id, name in stated if name}
        identities = [(plain_id(image_id), name or file_names.get(plain_id(image_id))) for image_id, name in stated]
        listed = [(image_id, file_names.get(image_id)) for image_id in images] if self.document.images else []
        positions = {identity: index for index, identity in enumerate(dict.fromkeys([*listed, *identities]))}
        blanks = [self._result_image(images, image_id, name) for image_id, name in positions]
        owners = [positions[identity] for identity in identities]
        return blanks, objects, [owners[row] for row in rows]

    def _result_image(self, images: dict[Id, CocoImage], image_id: Id, file_name: str | None) -> Record:
        image = images.get(image_id)
        if image is None and images and not file_name:
            entries = enumerate(self.document.annotations, 1)
            number = next(number for number, entry in entries if plain_id(entry.image_id) == image_id)
            source = 'its "images"' if self.document.images else "the file given as --images"
            raise FormatError(f"{self._place(number)}: image_id {image_id} is not in {source}")
        if image is None or (file_name and not self.document.images):
            return building.blank_record(file_name or str(image_id))
        return _blank(image, file_name)

    def _without_image_labels(
        self, blanks: list[Record], objects: list[_Object], owners: list[int]
    ) -> tuple[list[Record], list[_Object], list[int]]:
        """Leave out the annotations of whole images. An image whose objects have no boxes fails, as it is not empty."""
        names = {plain_id(category.id): category.name for category in self.categories}
        kept, kept_owners, unboxed = [], [], {}
        for item, owner in zip(objects, owners, strict=True):
            if item.xywh:
                kept.append(item)
                kept_owners.append(owner)
                continue
            self.notes.add("annotation", "without a box or a polygon, left out", self._place(item.number))
            label = names.get(plain_id(item.entry.category_id), str(item.entry.category_id))
            if label.strip().lower() not in _NO_OBJECTS:
                unboxed[owner] = label
        blanks = list(blanks)
        for owner in sorted(unboxed.keys() - set(kept_owners)):
            blanks[owner] = replace(blanks[owner], error=f"it is labelled {unboxed[owner]!r}, but has no box")
            self.notes.add("image", "with a label but no box, not taken for empty", blanks[owner].title)
        return blanks, kept, kept_owners

    def _note_repeated_names(self, blanks: list[Record]) -> None:
        titles = set()
        for blank in blanks:
            if blank.title in titles:
                what = "with another's file name, which only ids can tell apart"
                self.notes.add("image", what, f"{self.path}, {blank.title}")
            titles.add(blank.title)

    def _checked_boxes(self, objects: list[_Object]) -> Floats:
        stated = [item.xywh for item in objects]
        if set(map(len, stated)) - {4}:
            faulty = next(item for item in objects if len(item.xywh) != 4)
        else:
            boxes = np.fromiter(chain.from_iterable(stated), float, 4 * len(stated)).reshape(-1, 4)
            is_valid = (np.abs(boxes) <= MAX_NUMBER).all(1) & (boxes[:, 2:] >= 0).all(1)
            if is_valid.all():
                return boxes
            faulty = objects[int(is_valid.argmin())]
        rule = '"bbox" is [left, top, width, height] in finite numbers, no size negative'
        raise FormatError(f"{self._place(faulty.number)}: {rule}; found {list(faulty.xywh[:8])}")

    def _scores(self, objects: list[_Object]) -> Floats | None:
        if self.is_labelled or (objects and all(item.entry.score is None for item in objects)):
            return None
        scores = np.array([_number(item.entry.score) for item in objects], float)
        is_valid = np.abs(scores) <= MAX_NUMBER
        if not is_valid.all():
            faulty = objects[int(is_valid.argmin())]
            reason = f'"score" must be a finite number, found {str(faulty.entry.score)[:40]}'
            if faulty.entry.score is None:
                reason = 'it has no "score", as other entries do'
            raise FormatError(f"{self._place(faulty.number)}: {reason}")
        return scores

    def _stated_columns(self, objects: list[_Object]) -> dict[str, Any]:
        """Return a data set's crowd flags and areas."""
        if self.is_list:
            return {}
        areas = np.array([_number(item.entry.area) for item in objects], float)
        unstated = ~(np.isfinite(areas) & (areas > 0))  # tools that draw only boxes write 0
        areas[unstated] = np.nan
        if self.is_labelled:
            for index in np.flatnonzero(unstated).tolist():
                place = f"{self.path}, image {objects[index].entry.image_id}"
                self.notes.add("annotation", "without an area, sized by the box", place)
        columns = {"crowd": [bool(item.entry.iscrowd) for item in objects], "areas": areas}
        if any(item.entry.attributes for item in objects):
            columns["difficult"] = [item.attribute("difficult") in (True, "true", "1") for item in objects]
            columns["details"] = [_details(item.entry.attributes) for item in objects]
        return columns

    def _classes(self, objects: list[_Object]) -> tuple[list[int], dict[int, str], bool]:
        """Return each object's class id, the names, and whether the ids are the file's own."""
        used = [item.entry.category_id for item in objects]
        labels = {given: str(plain_id(given)) for given in {*used, *(category.id for category in self.categories)}}
        ids, made_up_names = building.number_labels(labels.values())
        class_ids = [ids[labels[given]] for given in used]
        names = {ids[labels[category.id]]: category.name for category in self.categories}
        names = made_up_names | names if made_up_names else building.real_names(names, self._stated_offset())
        if self.is_labelled:
            names = self._labelled_names(names, set(class_ids))
        return class_ids, names, not made_up_names

    def _labelled_names(self, names: dict[int, str], used: set[int]) -> dict[int, str]:
        repeats = Counter(names.values())
        # An unused category must not keep the used one of its name from being joined.
        names = {class_id: name for class_id, name in names.items() if class_id in used or repeats[name] == 1}
        if names:
            for class_id in sorted(used - names.keys()):
                self.notes.add("class id", 'not in "categories", and so without a name', f"{self.path}, id {class_id}")
        return names

    def _stated_offset(self) -> int:
        info = self.document.info
        if self.root is not None and self.root.id == 0 and not self.is_labelled:
            return 1
        return int(isinstance(info, dict) and info.get(OFFSET_KEY) == 1)

    def _is_from_ultralytics(self, class_ids: list[int]) -> bool:
        """Recognise predictions.json, in which each image id is the stem of its file_name.

        If all are numbers the set may be COCO itself, for which Ultralytics keeps the categories.
        """
        if self.categories or self.is_labelled or not all(class_ids):
            return False
        images = {(entry.image_id, entry.file_name) for entry in self.document.annotations}
        stems = [(image_id, PurePosixPath(name or "").stem) for image_id, name in images]
        is_stem = [image_id == stem for image_id, stem in stems if not stem.isdigit()]
        if not is_stem or not all(is_stem):
            return False
        log.info("%s is laid out as Ultralytics' predictions.json, whose category ids count from 1", self.path)
        return True


def _details(attributes: Any) -> Details | None:
    """Return CVAT's attributes, without those that have a column and the `occluded` that it writes for all."""
    if not isinstance(attributes, dict):
        return None
    kept = {name: value for name, value in attributes.items() if name not in _NO_ATTRIBUTES}
    if not kept.get("occluded"):
        kept.pop("occluded", None)
    return Details(kept) if kept else None


def _with_tracks(found: Detections, objects: list[_Object]) -> Detections:
    """Add CVAT's track ids, which count from 0."""
    stated = (item.attribute("track_id") for item in objects)
    numbers = [value + 1 if type(value) is int and 0 <= value < MAX_ID else NO_TRACK for value in stated]
    return found.with_tracks(numbers) if max(numbers) != NO_TRACK else found


def _blank(image: CocoImage, file_name: str | None = None) -> Record:
    return building.blank_record((file_name or image.key).replace("\\", "/"), *image.size)


def _xywh(corners: Sequence[float]) -> tuple[float, ...]:
    left, top, right, bottom = corners
    return left, top, right - left, bottom - top


def _number(value: Any) -> float:
    """Return NaN for what is no number. Some tools write numbers as text."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return np.nan
