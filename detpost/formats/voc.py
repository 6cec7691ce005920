"""Pascal VOC's XML, written and read: one file an image."""

from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from detpost.core.detections import printed_boxes
from detpost.core.record import Record
from detpost.core.text import escape
from detpost.errors import FormatError
from detpost.formats.truth import ImageShapes, Notes, Shape, Truth, bounds, key_for, named_truth, parse_number
from detpost.formats.xml import FLAGS, checked_label, parse_side, parse_xml, place_of

ANNOTATIONS = "Annotations"
_NOT_XML = {0xFFFE: "\\ufffe", 0xFFFF: "\\uffff"}
MAX_VOC_BYTES = 16 * 2**20


def annotation_text(record: Record, scores: bool = False) -> str:
    root, found = Element("annotation"), record.detections
    folder, _, name = record.title.rpartition("/")
    _add(root, folder=folder, filename=name)
    _add(SubElement(root, "size"), width=record.width, height=record.height, depth=3)
    _add(root, segmented=0)
    for label, score, box in zip(found.labels, found.scores.tolist(), printed_boxes(found.boxes).tolist(), strict=True):
        entry = SubElement(root, "object")
        _add(entry, name=label, pose="Unspecified", truncated=0, difficult=0)
        if scores:
            _add(entry, score=score)
        left, top, right, bottom = map(int, box)
        # Rounding must not leave a thin box without an area: trainers refuse those.
        (left, right), (top, bottom) = _apart(left, right, record.width), _apart(top, bottom, record.height)
        _add(SubElement(entry, "bndbox"), xmin=left, ymin=top, xmax=right, ymax=bottom)
    indent(root)
    return tostring(root, "unicode") + "\n"


def _apart(low: int, high: int, side: int) -> tuple[int, int]:
    if low != high:
        return low, high
    return (low - 1, high) if 0 < side <= high else (low, high + 1)


def _add(parent: Element, **children: object) -> None:
    for tag, value in children.items():
        SubElement(parent, tag).text = escape(str(value)).translate(_NOT_XML)


def read_voc(path: Path, files: Sequence[Path]) -> Truth:
    notes, images = Notes(), []
    for file in files:
        root = parse_xml(file, MAX_VOC_BYTES, "annotation")
        relative = Path(file.name) if file == path else file.relative_to(path)
        key = key_for(relative, root.findtext("filename", "").strip(), notes)
        width, height = (
            parse_side(root.findtext(f"size/{side}"), f"<{side}>", str(file)) for side in ("width", "height")
        )
        objects = [*root.findall("object"), *root.findall("objects/object")]
        images.append(
            ImageShapes(
                key, width, height, [_voc_shape(element, place_of(file, element), notes) for element in objects]
            )
        )
    return named_truth(path, "Pascal VOC", images, notes)


def _voc_shape(element: Element, place: str, notes: Notes) -> Shape:
    if (box := element.find("bndbox")) is None:
        found = "is rotated (<robndbox>)" if element.find("robndbox") is not None else "has no <bndbox>"
        raise FormatError(f"{place}: this object {found}; only upright boxes can be scored")
    x1, y1, x2, y2 = (parse_number(box.findtext(tag), f"<{tag}>", place) for tag in ("xmin", "ymin", "xmax", "ymax"))
    if x1 > x2 or y1 > y2:
        notes.add("object", "with swapped corners, put in order", place)
    if (flag := element.findtext("difficult", "").strip().lower()) not in FLAGS:
        raise FormatError(f"{place}: <difficult> must be 0 or 1, found {flag[:40]!r}")
    return Shape(checked_label(element.findtext("name"), place), bounds((x1, x2), (y1, y2)), FLAGS[flag])
