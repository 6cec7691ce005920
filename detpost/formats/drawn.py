"""The objects of a labelling tool's file, which names its classes, and the dataset that they make."""

import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from detpost.arrays import Floats
from detpost.core.boxes import box_corners
from detpost.core.detections import Detections
from detpost.core.joining import split_title
from detpost.core.record import Record
from detpost.core.text import first_few
from detpost.core.tracks import NO_TRACK
from detpost.data.coverage import Coverage, Guess
from detpost.data.dataset import Dataset
from detpost.errors import FormatError
from detpost.formats.building import annotated, blank_record, fill_records, number_labels, score_step_of
from detpost.formats.reading import Notes, ReadRequest
from detpost.shapes.geometry import NO_GEOMETRY, Corners, Details, Geometry, bounds
from detpost.shapes.keypoints import MAX_KEYPOINTS, PERSON, Skeleton
from detpost.shapes.outlines import Outline, united
from detpost.shapes.rotated import corners_of

_ELLIPSE_ANGLES = np.linspace(0, 2 * np.pi, 64, endpoint=False)


class DrawnObject(NamedTuple):
    label: str
    box: Corners
    difficult: bool = False
    group: str | None = None  # objects of one label and group are the visible parts of one
    is_outline: bool = False
    geometry: Geometry = NO_GEOMETRY
    score: float | None = None
    is_hand_drawn: bool = False  # beside a model's objects, it has the score 1
    crowd: bool = False
    track: int = NO_TRACK
    interpolated: bool = False
    attributes: Mapping[str, Any] | None = None
    named_points: Mapping[str, Sequence[float]] | None = None  # x, y and visibility, where a file gives no order


class DrawnImage(NamedTuple):
    key: str
    width: int
    height: int
    objects: list[DrawnObject]
    is_marked: bool = False  # an object is annotated on it, if only by a point or a line
    labels: Collection[str] = ()  # of all its annotations, those without a box too


def polygon(points: Floats) -> DrawnObject:
    """Return an object without a label yet, as the next three functions do."""
    outline = Outline((points,)) if len(points) > 2 else None
    return DrawnObject("", bounds(*points.T.tolist()), is_outline=True, geometry=Geometry(outline))


def rotated_box(corners: Floats) -> DrawnObject:
    return DrawnObject("", bounds(*corners.T.tolist()), geometry=Geometry(rotated=corners))


def turned_box(box: Corners, degrees: float) -> DrawnObject:
    """Turn an upright box clockwise around its centre."""
    if not degrees % 180:
        return DrawnObject("", box)
    left, top, right, bottom = box
    cxcywh = np.array([[(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]])
    return rotated_box(corners_of(cxcywh, np.radians([degrees]))[0])


def ellipse(x: float, y: float, radius_x: float, radius_y: float, degrees: float = 0) -> DrawnObject:
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    axes = np.array([[radius_x * cos, radius_x * sin], [-radius_y * sin, radius_y * cos]])
    points = np.column_stack([np.cos(_ELLIPSE_ANGLES), np.sin(_ELLIPSE_ANGLES)]) @ axes + (x, y)
    reach_x, reach_y = np.hypot(*axes).tolist()
    return polygon(points)._replace(box=(x - reach_x, y - reach_y, x + reach_x, y + reach_y))


def key_for(request: ReadRequest, file: Path, stated: str) -> str:
    """Key an image by its annotation file's name, as trainers do: the name inside goes stale."""
    relative = request.relative(file)
    name = stated.replace("\\", "/").rpartition("/")[2]
    frame = split_title(name)[1]  # the file of clip.mp4#12 is clip_000012
    is_frame = frame is not None and relative.stem.endswith(f"_{frame:06d}")
    if not is_frame and relative.stem not in (name, name.rpartition(".")[0]):
        request.notes.add("file", "naming another image or none, joined by the file's own name", relative)
        name = relative.stem
    return "/".join([*(part for part in relative.parts[:-1] if part.lower() != "annotations"), name])


def drawn_dataset(
    request: ReadRequest,
    path: Path,
    title: str,
    images: Sequence[DrawnImage],
    declared: Iterable[str] = (),
    point_names: Sequence[str] = (),
) -> Dataset:
    """Build the dataset. `declared` are labels that may have no object, and `point_names` orders the keypoints."""
    blanks: dict[str, Record] = {}
    owners: list[int] = []
    objects: list[DrawnObject] = []
    boxed_labels = {drawn.label for image in images for drawn in image.objects}
    for key, width, height, parts, is_marked, labels in sorted(images, key=lambda image: image.key):
        if key in blanks:
            raise FormatError(f"{path} describes {key} twice; keep one of the two")
        for merged in _merged_parts(parts, f"{path}, {key}", request.notes):
            objects.append(merged)
            owners.append(len(blanks))
        blanks[key] = blank_record(key, width, height) if min(width, height) > 0 else blank_record(key)
        # Only a label that has boxes elsewhere is a class of objects, unlike a tag such as "night".
        unboxed = sorted(boxed_labels.intersection(labels) - {part.label for part in parts})
        if (unboxed or (is_marked and not parts)) and not request.is_ground_truth:
            label = f" as {first_few(unboxed)}" if unboxed else ""
            blanks[key] = replace(blanks[key], error=f"it is labelled{label}, but that label has no box")
            request.notes.add("image", "with a label but no box, not taken for empty", key)

    scores = _scores(request, path, objects)
    ids, names = number_labels([*declared, *(drawn.label for drawn in objects)])
    skeleton = _skeleton(request, path, objects, point_names)
    has_rotated = any(drawn.geometry.rotated is not None for drawn in objects)
    geometry = [_geometry(drawn, skeleton, has_rotated and not request.is_ground_truth) for drawn in objects]
    boxes, class_ids = [drawn.box for drawn in objects], [ids[drawn.label] for drawn in objects]
    found = Detections.of(boxes, np.ones(len(objects)) if scores is None else scores, class_ids, names)
    found = _with_columns(found, objects, geometry)
    sizes = np.array([(blank.width or np.inf, blank.height or np.inf) for blank in blanks.values()]).reshape(-1, 2)
    is_inside = (found.boxes >= -1).all() and (found.boxes[:, 2:] <= sizes[owners] + 1).all()
    dataset = Dataset(
        path,
        title,
        fill_records(list(blanks.values()), np.array(owners, int), found),
        names,
        Coverage(has_scores=scores is not None),
        has_ids=not names,
        score_step=score_step_of(found.scores),
        flat_labels=True,
        clipped=bool(is_inside) and not has_rotated,
        has_visibility=True,
    )
    if skeleton is None:
        return dataset
    return replace(dataset, skeletons={unicodedata.normalize("NFC", label): skeleton for label in ids})


def _with_columns(found: Detections, objects: list[DrawnObject], geometry: list[Geometry]) -> Detections:
    found = annotated(
        found,
        geometry,
        difficult=[drawn.difficult for drawn in objects],
        crowd=[drawn.crowd for drawn in objects],
        details=[Details(drawn.attributes) if drawn.attributes else None for drawn in objects],
    )
    if all(drawn.track == NO_TRACK for drawn in objects):
        return found
    return found.with_tracks([drawn.track for drawn in objects], [drawn.interpolated for drawn in objects])


def _scores(request: ReadRequest, path: Path, objects: list[DrawnObject]) -> Floats | None:
    scores = np.array([drawn.score for drawn in objects], float)  # None becomes NaN
    unscored = np.isnan(scores)
    if request.is_ground_truth or (objects and unscored.all()):
        return None
    for drawn, lacks_score in zip(objects, unscored, strict=True):
        if lacks_score and not drawn.is_hand_drawn:
            message = f"{path}: only some objects have a score (a {drawn.label} has none), so it is read without scores"
            request.guess(Guess.NO_SCORE_COLUMN, message)
            return None
    return np.where(unscored, 1, scores)


def _skeleton(request: ReadRequest, path: Path, objects: list[DrawnObject], stated: Sequence[str]) -> Skeleton | None:
    """Put named points in order: as stated, as in COCO's person, by their numbers, or else as they first occur."""
    names = tuple(dict.fromkeys(name for drawn in objects for name in drawn.named_points or ()))
    if not names or "keypoints" not in request.shapes:
        return None
    names = tuple(dict.fromkeys([*stated, *names]))
    if len(names) > MAX_KEYPOINTS:
        raise FormatError(f"{path} has {len(names):,} names of keypoints, and the limit is {MAX_KEYPOINTS:,}")
    if stated and names != PERSON.names:
        return Skeleton(names)
    if set(names) <= set(PERSON.names) and len(names) > 5:  # five or fewer may be a face's
        return PERSON
    numbers = [str(number) for number in range(MAX_KEYPOINTS)]
    if set(names) <= set(numbers):
        return Skeleton(tuple(numbers[int("0" not in names) : max(map(int, names)) + 1]))
    request.notes.add("file", f"without an order of its keypoints, which is taken for {', '.join(names)[:200]}", path)
    return Skeleton(names)


def _geometry(drawn: DrawnObject, skeleton: Skeleton | None, boxes_are_rotated: bool) -> Geometry:
    """Return an object's shapes. Beside rotated boxes, an upright one is one at 0 degrees."""
    geometry = drawn.geometry
    if skeleton is not None and drawn.named_points:
        points = [drawn.named_points.get(name, (0, 0, 0)) for name in skeleton.names]
        geometry = geometry._replace(keypoints=np.array(points, float))
    if boxes_are_rotated and geometry.rotated is None and not drawn.is_outline:
        geometry = geometry._replace(rotated=box_corners(np.array(drawn.box, float)))
    return geometry


def _merged_parts(parts: list[DrawnObject], place: str, notes: Notes) -> list[DrawnObject]:
    objects: dict[object, DrawnObject] = {}
    for index, part in enumerate(parts):
        key = index if part.group is None else (part.label, part.group)
        first = objects.setdefault(key, part)
        if first is not part:
            edges = (*first.box, *part.box)
            box = bounds(edges[::2], edges[1::2])
            objects[key] = first._replace(box=box, geometry=_united(first.geometry, part.geometry))
            notes.add("shape", "merged with another of the same label and group", place)
    return list(objects.values())


def _united(a: Geometry, b: Geometry) -> Geometry:
    keypoints = b.keypoints if a.keypoints is None else a.keypoints
    rotated = b.rotated if a.rotated is None else a.rotated
    return Geometry(united([a.outline, b.outline]), keypoints, rotated)
