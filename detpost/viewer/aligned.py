"""What the views of two aligned datasets share: their marks, their images' names and which images to embed."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from detpost.arrays import Floats, Ints
from detpost.data.align import NOMINAL_SIDE, Alignment
from detpost.data.box_table import rank_by_score
from detpost.data.shape_columns import shapes_in_pixels, with_shape_columns
from detpost.errors import FormatError
from detpost.viewer.model import Mark

_WEAKEST_FURTHER_LABEL = 0.05  # a run that was made for AP gives most boxes several far weaker ones


def images_in_order(alignment: Alignment) -> list[int]:
    """Return the images with each video's frames together and in their order."""
    return sorted(range(len(alignment.pairs)), key=lambda image: alignment.named_record(image).key)


def size_fields(alignment: Alignment, image: int) -> dict[str, Any]:
    """Return the size that an image's boxes are measured in, where that is not the image's own."""
    has_fractions = any(side.fractions for side in alignment.sides)
    if has_fractions and not any(record.width for record in alignment.pairs[image]):
        return {"space": [NOMINAL_SIDE, NOMINAL_SIDE]}
    return {}


class ImageMarks:
    """Makes the marks of one image from the rows of the two tables."""

    def __init__(self, alignment: Alignment, image: int) -> None:
        self._sides = [_rows_of(alignment, side, image) for side in (0, 1)]

    def of(self, side: int, row: int, details: Mapping[str, Any], shapes: Mapping[str, Any] | None = None) -> Mark:
        """Describe a row, with the further labels that follow it. Without `shapes`, it has the record's."""
        rows = self._sides[side]
        place = row - rows.first
        also = []
        for further in range(place + 1, len(rows.ranks)):
            if rows.ranks[further] != rows.ranks[place] + further - place:
                break
            if rows.classes[further] >= 0 and rows.scores[further] >= _WEAKEST_FURTHER_LABEL:
                also.append((rows.classes[further], round(rows.scores[further], 3)))
        if also:
            details = {**details, "also": also}
        if shapes is None:
            shapes = rows.shapes[place] if rows.shapes else {}
        score = rows.scores[place] if rows.has_scores else None
        return Mark(side, rows.classes[place], score, rows.boxes[place], details, shapes)


class _ImageRows(NamedTuple):
    """One image's part of a table, as lists, which are much quicker than arrays to read one by one."""

    first: int
    classes: list[int]
    scores: list[float]
    ranks: list[int]
    boxes: list[list[float]]
    shapes: list[dict[str, Any]]
    has_scores: bool


def _rows_of(alignment: Alignment, side: int, image: int) -> _ImageRows:
    table, dataset = alignment.tables[side], alignment.sides[side]
    first, end = np.searchsorted(table.image, [image, image + 1]).tolist()
    classes, scores, ranks, boxes = (
        column[first:end].tolist() for column in (table.classes, table.scores, table.rank, table.boxes)
    )
    has_scores = dataset.coverage.has_scores and not dataset.is_ground_truth
    return _ImageRows(first, classes, scores, ranks, boxes, _recorded_shapes(alignment, side, image), has_scores)


def _recorded_shapes(alignment: Alignment, side: int, image: int) -> list[dict[str, Any]]:
    """Return each row's shapes where the tables hold none but keep the records' order, as against ground truth."""
    if not alignment.sides[1].is_ground_truth:
        return []
    dataset, record = alignment.sides[side], alignment.pairs[image][side]
    if dataset.is_ground_truth:
        (record,) = with_shape_columns(replace(dataset, records=[record]))
    found = record.detections
    if not record.width:
        width, height = np.nan_to_num(alignment.sizes[image], nan=NOMINAL_SIDE).astype(int).tolist()
        try:
            found = shapes_in_pixels(dataset, record, (width, height))
        except FormatError:  # the evaluation reports masks that do not fit their image
            return []
    if not (found.shapes or record.below.shapes):
        return []
    return [shapes for part in (found, record.below) for shapes in part.flattened().shapes_by_box()]


def priorities(images: Ints, groups: Ints, weights: Floats, count: int) -> list[int]:
    """Rank the images for embedding, given each fault's image, group (such as its class) and weight.

    The groups take turns to name their worst image, so that a rare class is not crowded out by a common one.
    """
    pairs, pair_of_fault = np.unique(groups * count + images, return_inverse=True)
    pair_groups, pair_images = np.divmod(pairs, max(count, 1))
    turns = rank_by_score(pair_groups, np.bincount(pair_of_fault, weights).astype(float))
    first_turn = np.full(count, len(turns))
    np.minimum.at(first_turn, pair_images, turns)
    ranked = np.lexsort((-np.bincount(images, weights, count), first_turn))
    return list(np.argsort(ranked).tolist())
