"""Every false box and missed object, with its kind."""

from dataclasses import dataclass

import numpy as np

from detpost.arrays import Bools, Floats, Ints
from detpost.core.boxes import EDGES
from detpost.data.align import Alignment
from detpost.data.box_table import BoxTable, overlapping
from detpost.evaluation.match import Matches

FALSE_KINDS = ("background", "duplicate", "wrong-class", "poor-location")
BACKGROUND, DUPLICATE, WRONG_CLASS, POOR_LOCATION = range(len(FALSE_KINDS))
MISSED = "missed"
COLUMNS = ("image", "kind", "label", "score", *EDGES, "frame", "object_label", "iou")

_NEAR_IOU = 0.1  # a box that overlaps an object less than this has nothing to do with it


@dataclass(frozen=True, eq=False)
class FalseBoxes:
    """The labels that hit no object, at any threshold. A higher threshold only removes some; no kind changes."""

    rows: Ints  # of the alignment's labels
    kinds: Ints  # indices of FALSE_KINDS
    objects: Ints  # the object that the kind refers to, or -1
    iou: Floats  # with that object


def false_boxes(alignment: Alignment, matches: Matches, among: Bools) -> FalseBoxes:
    """Say why each of these labels is false, if it is."""
    rows = np.flatnonzero(among & matches.counted & (matches.hit < 0))
    boxes, objects = alignment.labels[rows], alignment.objects
    box_rows, object_rows, iou = overlapping(boxes, objects, _NEAR_IOU)
    is_on_object = matches.nearest[rows][box_rows] == object_rows
    is_same_class = boxes.classes[box_rows] == objects.classes[object_rows]
    related = np.flatnonzero(is_on_object | (is_same_class & objects.regular[object_rows]))
    best_first = related[np.lexsort((-iou[related], ~is_on_object[related]))]
    near_rows, firsts = np.unique(box_rows[best_first], return_index=True)
    pairs = best_first[firsts]

    kinds = np.full(len(rows), BACKGROUND)
    kinds[near_rows] = np.select([~is_on_object[pairs], is_same_class[pairs]], [POOR_LOCATION, DUPLICATE], WRONG_CLASS)
    nearest = np.full(len(rows), -1)
    nearest[near_rows] = object_rows[pairs]
    overlaps = np.zeros(len(rows))
    overlaps[near_rows] = iou[pairs]
    return FalseBoxes(rows, kinds, nearest, overlaps)


def missed_objects(alignment: Alignment, matches: Matches, among: Bools) -> Ints:
    """Return the objects that none of these labels hit."""
    is_missed = alignment.objects.regular
    is_missed[matches.hit[among & matches.counted & (matches.hit >= 0)]] = False
    return np.flatnonzero(is_missed)


def table_rows(alignment: Alignment, matches: Matches, among: Bools) -> list[list[object]]:
    """Return rows with `COLUMNS`, by image: its false boxes by falling score, then its missed objects."""
    labels, objects, names = alignment.labels, alignment.objects, alignment.class_names
    by_image: list[list[list[object]]] = [[] for _ in alignment.pairs]

    def add(table: BoxTable, row: int, kind: str, score: float | None, nearest: int = -1, iou: float = 0) -> None:
        image = table.image[row]
        box = alignment.stated_box(image, table.boxes[row])
        overlap = [names[objects.classes[nearest]], round(iou, 3)] if nearest >= 0 else [None, None]
        record = alignment.named_record(image)
        by_image[image].append([record.image, kind, names[table.classes[row]], score, *box, record.frame, *overlap])

    has_scores = alignment.sides[0].coverage.has_scores
    false = false_boxes(alignment, matches, among)
    for index in np.argsort(-labels.scores[false.rows], kind="stable").tolist():
        row = false.rows[index]
        score = float(labels.scores[row]) if has_scores else None
        add(labels, row, FALSE_KINDS[false.kinds[index]], score, false.objects[index], float(false.iou[index]))
    for row in missed_objects(alignment, matches, among).tolist():
        add(objects, row, MISSED, None)
    return [row for rows in by_image for row in rows]
