"""Pascal VOC's XML, one file a picture."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from detpost.core.detections import printed_boxes
from detpost.core.record import Record
from detpost.core.text import escape

ANNOTATIONS = "Annotations"
_NOT_XML = {0xFFFE: "\\ufffe", 0xFFFF: "\\uffff"}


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
