"""What the views of two aligned datasets share: their marks, their images' names and which images to embed."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from detpost.arrays import Floats, Ints
from detpost.core.record import Record
from detpost.data.align import NOMINAL_SIDE, Alignment
from detpost.data.box_table import BoxTable
from detpost.viewer.model import Mark


def named_record(alignment: Alignment, image: int) -> Record:
    """Return the record whose key names an image best. COCO results have only its id."""
    return alignment.pairs[image][1 if alignment.sides[0].has_coco_ids else 0]


def images_in_order(alignment: Alignment) -> list[int]:
    """Return the images with each video's frames together and in their order."""
    return sorted(range(len(alignment.pairs)), key=lambda image: named_record(alignment, image).key)


def size_fields(alignment: Alignment, image: int) -> dict[str, Any]:
    """Return the size that an image's boxes are measured in, where that is not the image's own."""
    has_fractions = any(side.fractions for side in alignment.sides)
    if has_fractions and not any(record.width for record in alignment.pairs[image]):
        return {"space": [NOMINAL_SIDE, NOMINAL_SIDE]}
    return {}


def group_by_image(images: Ints, count: int) -> list[Ints]:
    """Return the places in `images` that hold each image, in their order."""
    order = np.argsort(images, kind="stable")
    return np.split(order, np.searchsorted(images[order], np.arange(1, count)))


def mark_of(alignment: Alignment, side: int, row: int, details: Mapping[str, Any], shapes: Mapping[str, Any]) -> Mark:
    """Describe a row of a side's table, with the further labels that follow it."""
    table, dataset = alignment.tables[side], alignment.sides[side]
    also = _further_labels(table, row)
    if also:
        details = {**details, "also": also}
    has_scores = dataset.coverage.has_scores and not dataset.is_ground_truth
    score = float(table.scores[row]) if has_scores else None
    return Mark(side, int(table.classes[row]), score, table.boxes[row].tolist(), details, shapes)


def _further_labels(table: BoxTable, row: int) -> list[tuple[int, float]]:
    labels = []
    following = row + 1
    while following < len(table) and table.rank[following] == table.rank[row] + following - row:
        if table.classes[following] >= 0:
            labels.append((int(table.classes[following]), round(float(table.scores[following]), 4)))
        following += 1
    return labels


def priorities(images: Ints, groups: Ints, weights: Floats, count: int) -> list[int]:
    """Rank the images for embedding, given each fault's image, group (such as its class) and weight.

    The groups take turns to name their worst image, so that a rare class is not crowded out by a common one.
    """
    pairs, pair_of_fault = np.unique(groups * count + images, return_inverse=True)
    pair_groups, pair_images = np.divmod(pairs, max(count, 1))
    order = np.lexsort((-np.bincount(pair_of_fault, weights), pair_groups))
    turns = np.arange(len(order)) - np.searchsorted(pair_groups[order], pair_groups[order])
    first_turn = np.full(count, len(order))
    np.minimum.at(first_turn, pair_images[order], turns)
    ranked = np.lexsort((-np.bincount(images, weights, count), first_turn))
    return list(np.argsort(ranked).tolist())
