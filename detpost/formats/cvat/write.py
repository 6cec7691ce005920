"""Records as "CVAT for images 1.1". An object is a box; its mask and its skeleton share a group with it."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import numpy as np

from detpost.arrays import Floats
from detpost.core.detections import BOX_DECIMALS
from detpost.core.record import Record
from detpost.core.text import first_few
from detpost.errors import UsageError, log
from detpost.formats.cvat import SCORE, frame_name, pose_label
from detpost.formats.writing import WriteRequest
from detpost.formats.xml import add_children, xml_text
from detpost.shapes.keypoints import is_seen
from detpost.shapes.masks import Patch
from detpost.shapes.rotated import rectangle_around

_MADE_BY_A_MODEL = {"source": "auto", "occluded": "0", "z_order": "0"}


def write(request: WriteRequest) -> Iterator[str]:
    images = [Record(image, frame=frame) for image, frame in request.keys]
    images = [image for image in images if image.title in request.sizes]
    ids = {image.title: index if image.frame is None else image.frame for index, image in enumerate(images)}
    video = _only_video(images)
    return _text(request.records(), ids, _labels(request), request.point_count, video, request.gaps_note)


def _only_video(images: list[Record]) -> str | None:
    videos = list(dict.fromkeys(image.image for image in images if image.frame is not None))
    if videos and len({image.image for image in images}) > 1:
        raise UsageError(
            f"a CVAT task holds images or one video, and this run has {first_few(videos)} among other sources; "
            "detect on each video by itself"
        )
    return videos[0] if videos else None


def _labels(request: WriteRequest) -> list[str]:
    """Return the labels to declare, and say which of them the user's task needs."""
    names = dict(sorted(request.names.items()))
    if request.class_ids is not None:
        names = {class_id: name for class_id, name in names.items() if class_id in request.class_ids}
    needed = [name for class_id, name in names.items() if class_id in request.box_counts]
    if request.point_count:
        needed += [f"{pose_label(name)} (a skeleton of points 1 to {request.point_count})" for name in needed]
    if needed:
        log.info("the CVAT task needs these labels: %s", first_few(needed, 100))
    return list(dict.fromkeys(names.values()))


def _text(
    records: Iterable[Record],
    ids: Mapping[str, int],
    labels: Collection[str],
    points: int,
    video: str | None,
    note: str,
) -> Iterator[str]:
    """`ids` has each title's frame number, by which CVAT places an image whose name it does not know."""
    yield '<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n  <version>1.1</version>\n'
    yield _indented(_meta(max(ids.values(), default=-1) + 1, labels, points, video))
    if note:
        yield f"  <note>{note}</note>\n"
    for record in records:
        name = record.image if record.frame is None else frame_name(record.frame)
        image = Element("image", _texts(id=ids[record.title], name=name, width=record.width, height=record.height))
        found = record.detections
        rows = zip(found.labels, found.scores.tolist(), found.boxes, found.shapes_by_box(), strict=True)
        for group, (label, score, box, shapes) in enumerate(rows, 1):
            _add_object(image, group, label, score, box, shapes)
        yield _indented(image)
    yield "</annotations>\n"


def _meta(size: int, labels: Collection[str], points: int, video: str | None) -> Element:
    meta = Element("meta")
    task = SubElement(meta, "task")
    add_children(task, name="detpost", size=size, mode="annotation")
    if video:
        add_children(task, source=video)
    listed = SubElement(task, "labels")

    def declare(name: object, kind: str, **more: str) -> None:
        label = SubElement(listed, "label")
        add_children(label, name=name, type=kind, **more)
        score = SubElement(SubElement(label, "attributes"), "attribute")
        add_children(score, name=SCORE, mutable=False, input_type="number", default_value=1)
        SubElement(score, "values").text = "0\n1\n0.0001"  # least, most and step

    for label in labels:
        declare(label, "any")
        if points:
            declare(pose_label(label), "skeleton")
            for number in range(1, points + 1):
                declare(number, "points", parent=pose_label(label))
    return meta


def _add_object(image: Element, group: int, label: str, score: float, box: Floats, shapes: Mapping[str, Any]) -> None:
    mask, points = shapes.get("masks"), shapes.get("keypoints")
    if mask is not None and not mask.area(0):
        mask = None
    shared = dict(_MADE_BY_A_MODEL)
    if mask is not None or points is not None:
        shared["group_id"] = str(group)
    _add_shape(image, "box", score, label=label, **shared, **_box(box, shapes.get("rotated")))
    if mask is not None:
        _add_shape(image, "mask", score, label=label, **shared, **_mask(mask.patch(0)))
    if points is not None:
        skeleton = _add_shape(image, "skeleton", score, label=pose_label(label), **shared)
        for number, ((x, y, point_score), seen) in enumerate(zip(points.tolist(), is_seen(points), strict=True), 1):
            place = {"outside": int(not seen), "points": f"{x:.{BOX_DECIMALS}f},{y:.{BOX_DECIMALS}f}"}
            _add_shape(skeleton, "points", point_score, label=number, **_MADE_BY_A_MODEL, **place)


def _add_shape(parent: Element, tag: str, score: float, /, **attributes: object) -> Element:
    element = SubElement(parent, tag, _texts(**attributes))
    SubElement(element, "attribute", name=SCORE).text = f"{score:g}"
    return element


def _box(box: Floats, corners: Floats | None) -> dict[str, str]:
    """A rotated box is an upright one, and the degrees by which it is turned clockwise around its centre."""
    turn = {}
    if corners is not None:
        x, y, width, height, radians = rectangle_around(corners)
        quarters = round(radians / (np.pi / 2))  # the least turn leaves the handles where one expects them
        if quarters % 2:
            width, height = height, width
        box = np.array([x - width / 2, y - height / 2, x + width / 2, y + height / 2])
        turn = {"rotation": f"{round(np.degrees(radians) - 90 * quarters, 3) % 360:.3f}"}
    edges = (f"{edge:.{BOX_DECIMALS}f}" for edge in box.tolist())
    return dict(zip(("xtl", "ytl", "xbr", "ybr"), edges, strict=True)) | turn


def _mask(patch: Patch) -> dict[str, object]:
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
