"""Write "CVAT for images 1.1", or "CVAT for video 1.1" for tracks.

An object is a box. Its mask and its skeleton share a group with it.
"""

import math
from collections.abc import Iterator
from copy import deepcopy
from itertools import pairwise
from typing import Any
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import numpy as np

from detpost.arrays import BOX_DECIMALS, Floats
from detpost.core.boxes import cxcywh_to_xyxy
from detpost.core.record import Record
from detpost.core.text import first_few
from detpost.core.tracks import NO_TRACK
from detpost.errors import UsageError, log
from detpost.formats.cvat import CROWD, DIFFICULT, SCORE, frame_name, frame_number, pose_label
from detpost.formats.writing import PROPERTIES, UNTRACKED, ObjectRow, WriteRequest, objects_of
from detpost.formats.xml import add_children, xml_text
from detpost.shapes.keypoints import HIDDEN, Skeleton
from detpost.shapes.masks import Patch
from detpost.shapes.rotated import least_turned

_BUILT_IN = ("occluded", "z_order")  # every shape has these, and no task declares them
_OF_A_TRACK = ("label", "source", "group_id")


def write(request: WriteRequest) -> Iterator[str]:
    images = [Record(image, frame=frame) for image, frame in request.keys]
    images = [image for image in images if image.title in request.sizes]
    # CVAT places an image whose name it does not know by this number.
    ids = {image.title: index if image.frame is None else image.frame for index, image in enumerate(images)}
    video = _only_video(images)
    # A job's export does not name its video, so its frames are read as images.
    named = {image.title: number for image in images if (number := frame_number(image.image)) is not None}
    is_nameless_video = not video and 0 < len(named) == len(images)
    if is_nameless_video:
        ids = named
    meta = Element("meta")
    task = SubElement(meta, "task")
    if (video or is_nameless_video) and request.has_tracks:
        frames = sorted(ids.values())
        every_frame = range(frames[0], frames[-1] + 1, math.gcd(*(b - a for a, b in pairwise(frames))) or 1)
        add_children(task, name="detpost", size=len(every_frame), mode="interpolation")
        add_children(task, start_frame=frames[0], stop_frame=frames[-1], frame_filter=f"step={every_frame.step}")
        width, height = request.sizes[images[0].title]
        add_children(SubElement(task, "original_size"), width=width, height=height)
        body = _tracks(request, every_frame, ids)
    else:
        request.losses[PROPERTIES["tracks"]] += request.properties["tracks"]
        add_children(task, name="detpost", size=max(ids.values(), default=-1) + 1, mode="annotation")
        body = (_image(record, ids[record.title], request) for record in request.records())
    if video:
        add_children(task, source=video)
    _declare_labels(SubElement(task, "labels"), request)
    if request.gaps_note:
        SubElement(meta, "note").text = request.gaps_note
    yield '<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n  <version>1.1</version>\n'
    yield _indented(meta)
    yield from map(_indented, body)
    yield "</annotations>\n"


def _only_video(images: list[Record]) -> str | None:
    videos = list(dict.fromkeys(image.image for image in images if image.frame is not None))
    if videos and len({image.image for image in images}) > 1:
        raise UsageError(
            f"a CVAT task holds images or one video, and this run has {first_few(videos)} among other sources; "
            "detect on each video by itself"
        )
    return videos[0] if videos else None


def _point_names(request: WriteRequest, label: str) -> tuple[str, ...]:
    """A model's points are numbered, as those of a new skeleton in CVAT are."""
    stated = request.skeletons.get(label, Skeleton())
    if len(stated.names) == request.point_count:
        return stated.names
    return Skeleton.numbered(request.point_count).names


def _declare_labels(listed: Element, request: WriteRequest) -> None:
    """Declare the labels, and say which of them the user's task needs."""
    names = dict(sorted(request.names.items()))
    if request.class_ids is not None:
        names = {class_id: name for class_id, name in names.items() if class_id in request.class_ids}
    needed = [name for class_id, name in names.items() if class_id in request.box_counts]
    for name in list(needed) if request.point_count else []:
        first, last = _point_names(request, name)[0], _point_names(request, name)[-1]
        needed.append(f"{pose_label(name)} (a skeleton of points {first} to {last})")
    if needed:
        log.info("the CVAT task needs these labels: %s", first_few(needed, 100))
    flags = [name for name, kind in {DIFFICULT: "difficult", CROWD: "crowd"}.items() if request.properties[kind]]

    def declare(name: str, kind: str, **more: str) -> None:
        label = SubElement(listed, "label")
        add_children(label, name=name, type=kind, **more)
        attributes = SubElement(label, "attributes")
        if request.has_scores:
            score = SubElement(attributes, "attribute")
            add_children(score, name=SCORE, mutable=request.has_tracks, input_type="number", default_value=1)
            SubElement(score, "values").text = "0\n1\n0.0001"  # least, most and step
        for other in [*flags, *sorted(request.attribute_names - {*_BUILT_IN, SCORE})]:
            input_type, default = ("checkbox", "false") if other in flags else ("text", "")
            declared = SubElement(attributes, "attribute")
            add_children(
                declared, name=other, mutable=True, input_type=input_type, default_value=default, values=default
            )

    for label in dict.fromkeys(names.values()):
        declare(label, "any")
        if request.point_count:
            declare(pose_label(label), "skeleton")
            for point in _point_names(request, label):
                declare(point, "points", parent=pose_label(label))


def _image(record: Record, image_id: int, request: WriteRequest) -> Element:
    name = record.image if record.frame is None else frame_name(record.frame)
    image = Element("image", _texts(id=image_id, name=name, width=record.width, height=record.height))
    for group, row in enumerate(objects_of(record), 1):
        image.extend(_shapes(row, group, request))
    return image


def _tracks(request: WriteRequest, every_frame: range, frames: dict[str, int]) -> Iterator[Element]:
    """Yield a track for each object's boxes, and one for its skeletons.

    CVAT has no tracks of masks, or of polygons in several parts, so each of those is a track of one frame.
    """
    tracks: dict[tuple[int, str, int], list[Element]] = {}  # by the object's number, the tag, and a serial number
    for record in request.records():
        for row in objects_of(record):
            if row.track == NO_TRACK:
                request.losses[UNTRACKED] += 1
                continue
            for shape in _shapes(row, row.track + 1, request):
                for element in (shape, *shape.findall("points")):
                    element.set("keyframe", str(int(not row.interpolated)))
                    element.attrib.setdefault("outside", "0")
                shape.set("frame", str(frames[record.title]))
                serial = 0 if shape.tag in ("box", "skeleton") else len(tracks)
                tracks.setdefault((row.track, shape.tag, serial), []).append(shape)
    first_number = min([1, *(number for number, _, _ in tracks)])
    spare_id = max((number for number, _, _ in tracks), default=0)
    for (number, tag, _), shapes in sorted(tracks.items()):
        if tag != "box":
            spare_id += 1
        stated = {name: shape.attrib.pop(name) for shape in shapes for name in _OF_A_TRACK if name in shape.attrib}
        track = Element("track", {"id": str(number - first_number if tag == "box" else spare_id)} | stated)
        track.extend(_with_exits(shapes, every_frame))
        yield track


def _with_exits(shapes: list[Element], every_frame: range) -> Iterator[Element]:
    """Yield a track's shapes, and one that is `outside` wherever it stops: CVAT would otherwise carry it on."""
    by_frame = {int(shape.attrib["frame"]): shape for shape in shapes}
    for frame, shape in sorted(by_frame.items()):
        after = frame + every_frame.step
        if frame - every_frame.step not in by_frame or after not in by_frame:  # CVAT imports only key frames
            for element in (shape, *shape.findall("points")):
                element.set("keyframe", "1")
        yield shape
        if after not in by_frame and after in every_frame:
            gone = deepcopy(shape)
            gone.set("frame", str(after))
            for element in (gone, *gone.findall("points")):
                element.set("outside", "1")
            yield gone


def _shapes(row: ObjectRow, group: int, request: WriteRequest) -> list[Element]:
    common = {"source": "auto" if request.has_scores else "manual", "occluded": "0", "z_order": "0"}
    shared = common | {"occluded": str(int(row.is_occluded)), "z_order": row.attributes.get("z_order", "0")}
    if row.mask is not None or "keypoints" in row.shapes:
        shared["group_id"] = str(group)
    attributes = {name: value for name, value in row.attributes.items() if name not in _BUILT_IN}
    attributes |= {name: "true" for name, is_set in {DIFFICULT: row.difficult, CROWD: row.crowd}.items() if is_set}

    def shape(tag: str, score: float, stated: dict[str, Any], **xml_attributes: object) -> Element:
        element = Element(tag, _texts(**xml_attributes))
        for name, value in (stated | {SCORE: f"{score:g}"} if request.has_scores else stated).items():
            SubElement(element, "attribute", name=xml_text(name)).text = xml_text(value)
        return element

    shapes = [shape("box", row.score, attributes, label=row.label, **shared, **_box(row))]
    if row.mask is not None and (request.polygons or row.details.polygons):
        for points in row.polygons(is_for_editing=True):
            shapes.append(shape("polygon", row.score, {}, label=row.label, **shared, points=_points(points)))
    elif row.mask is not None:
        shapes.append(shape("mask", row.score, {}, label=row.label, **shared, **_mask(row.mask.patch(0))))
    if "keypoints" in row.shapes:
        shapes.append(shape("skeleton", row.score, {}, label=pose_label(row.label), **shared))
        points, visibility = row.shapes["keypoints"], row.labelled_points()[:, 2]
        for name, point, flag in zip(_point_names(request, row.label), points, visibility, strict=False):
            place = common | {"occluded": int(flag == HIDDEN), "outside": int(not flag), "points": _points(point[None])}
            shapes[-1].append(shape("points", point[2], {}, label=name, **place))
    return shapes


def _points(points: Floats) -> str:
    return ";".join(f"{x:.{BOX_DECIMALS}f},{y:.{BOX_DECIMALS}f}" for x, y in points[:, :2].tolist())


def _box(row: ObjectRow) -> dict[str, str]:
    """A rotated box is an upright one, and the degrees by which it is turned clockwise around its centre."""
    box, turn = row.box, {}
    if "rotated" in row.shapes:
        cxcywh, degrees = least_turned(row.shapes["rotated"])
        box = cxcywh_to_xyxy(cxcywh)
        turn = {"rotation": f"{degrees:.3f}"}
    edges = (f"{edge:.{BOX_DECIMALS}f}" for edge in box.tolist())
    return dict(zip(("xtl", "ytl", "xbr", "ybr"), edges, strict=True)) | turn


def _mask(patch: Patch) -> dict[str, Any]:
    """Run lengths go row by row through the mask's bounds, and start with the background."""
    changes = np.flatnonzero(np.diff(patch.bits.ravel(), prepend=False))
    runs = np.diff(changes, prepend=0, append=patch.bits.size).tolist()
    height, width = patch.bits.shape
    return {"rle": ", ".join(map(str, runs)), "left": patch.left, "top": patch.top, "width": width, "height": height}


def _texts(**values: object) -> dict[str, str]:
    return {name: xml_text(value) for name, value in values.items()}


def _indented(element: Element) -> str:
    indent(element, level=1)
    return f"  {tostring(element, 'unicode')}\n"
