"""Pascal VOC's XML, written and read: one file an image. Other tools add rotated boxes and polygons to it."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import numpy as np

from detpost.arrays import Floats
from detpost.core.detections import printed_boxes
from detpost.core.record import Record
from detpost.core.text import escape
from detpost.data.dataset import Dataset
from detpost.errors import FormatError
from detpost.formats.drawn import DrawnImage, DrawnObject, drawn_dataset, key_for, polygon, rotated_box, turned_box
from detpost.formats.reading import ReadRequest, parse_number
from detpost.formats.writing import WriteRequest, objects_of
from detpost.formats.xml import FLAGS, add_children, checked_label, parse_side, parse_xml, place_of, root_tag
from detpost.shapes.geometry import bounds
from detpost.shapes.rotated import corners_of

MAX_BYTES = 16 * 2**20
_FOLDER = "Annotations"
_OWN_ATTRIBUTES = ("pose", "truncated", "occluded")


def sniff(request: ReadRequest) -> list[Path]:
    return request.find_documents(".xml", lambda head: root_tag(head) == "annotation")


def read(request: ReadRequest, files: Sequence[Path]) -> Dataset:
    images = [_read_image(request, file) for file in files]
    boxes = np.array([drawn.box for image in images for drawn in image.objects], float).reshape(-1, 4)
    box_step = 0.01
    if (boxes[:, 2:] - boxes[:, :2] == 1).any():
        box_step = 2  # a box thinner than a pixel is widened to one
    elif (boxes % 1 == 0).all():
        box_step = 1
    return replace(drawn_dataset(request, request.path, "Pascal VOC", images), box_step=box_step)


def _read_image(request: ReadRequest, file: Path) -> DrawnImage:
    root = parse_xml(file, MAX_BYTES, "annotation")
    key = key_for(request, file, root.findtext("filename", "").strip())
    # The second names are those of the LabelMe web tool, whose XML has the same root.
    width = parse_side(root.findtext("size/width", root.findtext("imagesize/ncols")), "<width>", str(file))
    height = parse_side(root.findtext("size/height", root.findtext("imagesize/nrows")), "<height>", str(file))
    elements = [*root.findall("object"), *root.findall("objects/object")]
    kept = [element for element in elements if element.findtext("deleted", "").strip() != "1"]
    objects = (_read_object(request, element, place_of(file, element)) for element in kept)
    labels = {element.findtext("name", "").strip() for element in kept}
    return DrawnImage(key, width, height, list(filter(None, objects)), bool(kept), labels)


def _read_object(request: ReadRequest, element: Element, place: str) -> DrawnObject | None:
    attributes: dict[str, Any] = {tag: element.findtext(tag, "").strip() for tag in _OWN_ATTRIBUTES}
    attributes = {tag: text for tag, text in attributes.items() if FLAGS.get(text.lower(), True)}
    for item in element.findall("attributes/attribute"):  # CVAT's
        attributes[item.findtext("name", "")] = item.findtext("value", "")
    degrees = parse_number(attributes.pop("rotation", "") or "0", "rotation", place)
    drawn = _extent(request, element, degrees, place)
    if drawn is None:
        request.notes.add("object", "without a box or a polygon, left out", place)
        return None
    difficult = element.findtext("difficult", "").strip().lower()
    if difficult not in FLAGS:
        raise FormatError(f"{place}: <difficult> must be 0 or 1, found {difficult[:40]!r}")
    score_text = element.findtext("score", element.findtext("confidence"))
    score = None
    if score_text is not None and not request.is_ground_truth:
        score = parse_number(score_text, "<score>", place)
    label = checked_label(element.findtext("name"), place)
    return drawn._replace(label=label, difficult=FLAGS[difficult], score=score, attributes=attributes)


def _extent(request: ReadRequest, element: Element, degrees: float, place: str) -> DrawnObject | None:
    turned = element.find("robndbox")
    if turned is not None and turned.find("cx") is not None:  # roLabelImg's, in radians clockwise
        *cxcywh, radians = _numbers(turned, ("cx", "cy", "w", "h", "angle"), place)
        return rotated_box(corners_of(np.array([cxcywh]), np.array([radians]))[0])
    box = element.find("bndbox") if turned is None else turned
    box = element.find("segm/box") if box is None else box
    points = _points(element.find("polygon"), place)
    if box is None:
        return polygon(points) if len(points) > 2 else None
    corners = _points(box, place)
    if len(corners) == 4:
        return rotated_box(corners)
    x1, y1, x2, y2 = _numbers(box, ("xmin", "ymin", "xmax", "ymax"), place)
    if x1 > x2 or y1 > y2:
        request.notes.add("object", "with swapped corners, put in order", place)
    drawn = turned_box(bounds((x1, x2), (y1, y2)), degrees)
    return polygon(points)._replace(box=drawn.box) if len(points) > 2 else drawn


def _numbers(element: Element, tags: Iterable[str], place: str) -> list[float]:
    return [parse_number(element.findtext(tag), f"<{tag}>", place) for tag in tags]


def _points(element: Element | None, place: str) -> Floats:
    """Read a <pt> for each point, or pairs such as <x1> and <y1>, or <x_left_top> and <y_left_top>."""
    if element is None:
        return np.empty((0, 2))
    points = []
    for child in element:
        if child.tag in ("pt", "point"):
            points.append(_numbers(child, "xy", place))
        elif re.fullmatch("x([0-9]+|_[a-z_]+)", child.tag):
            points.append(_numbers(element, (child.tag, f"y{child.tag[1:]}"), place))
    return np.array(points).reshape(-1, 2)


def write(request: WriteRequest) -> Iterator[tuple[str, str]]:
    stems = []
    for path, text in request.label_files(_FOLDER, ".xml", lambda record: _annotation_text(record, request.scores)):
        stems.append(escape(path.removeprefix(f"{_FOLDER}/").removesuffix(".xml")))
        yield path, text
    # Loaders find the images by this list, and CVAT and Datumaro the classes by the other.
    yield "ImageSets/Main/default.txt", "".join(f"{stem}\n" for stem in stems)
    labels = dict.fromkeys(["background", *(name for _, name in sorted(request.names.items()))])
    yield "labelmap.txt", "".join(f"{escape(label)}:::\n" for label in labels)


def _annotation_text(record: Record, with_scores: bool) -> str:
    root = Element("annotation")
    folder, _, name = record.title.rpartition("/")
    add_children(root, folder=folder, filename=name)
    add_children(SubElement(root, "size"), width=record.width, height=record.height, depth=3)
    add_children(root, segmented=0)
    for row in objects_of(record):
        entry, attributes = SubElement(root, "object"), dict(row.attributes)
        add_children(entry, name=row.label, pose=attributes.pop("pose", "Unspecified"))
        add_children(entry, truncated=attributes.pop("truncated", 0), difficult=int(row.difficult))
        if attributes.pop("occluded", None) is not None:
            add_children(entry, occluded=int(row.is_occluded))
        if with_scores:
            add_children(entry, score=row.score)
        left, top, right, bottom = map(int, printed_boxes(row.box))
        left, right = _apart(left, right, record.width)
        top, bottom = _apart(top, bottom, record.height)
        add_children(SubElement(entry, "bndbox"), xmin=left, ymin=top, xmax=right, ymax=bottom)
        if attributes:
            listed = SubElement(entry, "attributes")
            for attribute, value in attributes.items():
                add_children(SubElement(listed, "attribute"), name=attribute, value=value)
    indent(root)
    return tostring(root, "unicode") + "\n"


def _apart(low: int, high: int, side: int) -> tuple[int, int]:
    """Keep two edges a pixel apart. Rounding must not leave a thin box without an area: trainers refuse those."""
    if low != high:
        return low, high
    return (low - 1, high) if 0 < side <= high else (low, high + 1)
