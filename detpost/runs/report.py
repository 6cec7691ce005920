"""Write report.txt: a format for people and for line-based diffs."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from detpost.core.box_json import rows_with_further_labels
from detpost.core.detections import Detections, printed_boxes
from detpost.core.record import Record
from detpost.core.text import escape
from detpost.core.tracks import NO_TRACK
from detpost.shapes.table import SHAPES

_BOX_LINE = "%s: %.0f%%  (left: %d  right: %d  top: %d  bottom: %d)"
_EDGE_ORDER = (0, 2, 1, 3)


def report_block(record: Record, shapes: bool = False) -> str:
    """Return a record's lines, each with its line end. Rotated boxes are listed even without `shapes`."""
    if record.error is not None:
        return f"== {escape(record.title)}\n(failed: {escape(record.error)})\n"
    found = record.detections
    boxes = box_lines(found)
    if found.shapes and (shapes or any(SHAPES[name].layer == "outline" for name in found.shapes)):
        for box, box_shapes in zip(boxes, found.shapes_by_box(), strict=True):
            box += _shape_lines(box_shapes)
    lines = [line for box in boxes for line in box] or ["(no detections)"]
    return "\n".join([f"== {escape(record.title)} {record.width}x{record.height}", *lines, ""])


def box_lines(found: Detections) -> list[list[str]]:
    """Return for each box its own line, and one for each further label."""
    edges = printed_boxes(found.boxes).take(_EDGE_ORDER, 1).T.tolist()
    rows = zip(map(_escaped, found.labels), (100.0 * found.scores.astype(float)).tolist(), *edges, strict=True)
    lines = [[_BOX_LINE % row] for row in rows]
    for row in rows_with_further_labels(found):
        lines[row] += (f"  {_escaped(found.label(class_id))}: {score:.0%}" for class_id, score in found.also(row))
    if found.tracks is not None:
        for box, track, interpolated in zip(lines, found.track_ids.tolist(), found.interpolated.tolist(), strict=True):
            if track != NO_TRACK:
                box[0] += f"  track {track}, interpolated" if interpolated else f"  track {track}"
    return lines


def _shape_lines(shapes: Mapping[str, Any]) -> list[str]:
    lines = (SHAPES[name].report_line(shape) for name, shape in shapes.items())
    return [f"  {line}" for line in lines if line]


def box_line(label: str, score: float, box: Sequence[float]) -> str:
    return _BOX_LINE % (_escaped(label), 100 * score, *(round(box[edge]) for edge in _EDGE_ORDER))


@lru_cache(maxsize=2048)
def _escaped(label: str) -> str:
    text = escape(label)
    # A label starts its line, so it must not look like a heading or like the indent of a further label.
    if text.startswith(("== ", " ")):
        text = f"\\x{ord(text[0]):02x}{text[1:]}"
    return text
