"""Cut a large image into overlapping tiles, and merge what is found across their seams."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import ceil
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from detpost.arrays import Bools, Floats, Ints
from detpost.core.boxes import areas, box_iou, shared_areas, touching_pairs
from detpost.core.candidates import Selection
from detpost.core.detections import Detections
from detpost.core.record import concatenate
from detpost.shapes.table import SHAPES, box_like, stacks_of

Window: TypeAlias = tuple[int, int, int, int]  # left, top, right, bottom

_SAME_OBJECT = 0.5  # IoU within the part of the image that both tiles show
_CUT_MARGIN = 0.01  # of the tile's side: a box that ends this close to a seam was cut by it
_INSIDE = 0.8  # the share of a fragment that lies in its object's box
_PLAIN_TO_SEE = 48  # the side, in the model's pixels, from which the whole pass needs no help


def windows(size_wh: tuple[int, int], tile_wh: tuple[int, int], overlap: float) -> list[Window]:
    """Return the whole image, then its tiles, evenly spread. An image that fits one tile has none."""
    spans = []
    for length, side in zip(size_wh, tile_wh, strict=True):
        steps = max(0, ceil((length - side) / max(1, int(side * (1 - overlap)))))
        starts = [round(step * (length - side) / steps) for step in range(steps + 1)] if steps else [0]
        spans.append([(start, min(start + side, length)) for start in starts])
    tiles = [(left, top, right, bottom) for top, bottom in spans[1] for left, right in spans[0]]
    whole = (0, 0, *size_wh)
    return [whole, *tiles] if len(tiles) > 1 else [whole]


def merge(parts: Sequence[Detections], places: Sequence[Window], selection: Selection, blur: float = 0) -> Detections:
    """Merge the boxes of all windows, each given in its own pixels. `blur` is the whole pass's pixel size."""
    if len(parts) == 1:
        return parts[0]
    parts = [
        part.with_shapes_moved((1, 1), place[:2]) if any(place[:2]) else part
        for part, place in zip(parts, places, strict=True)
    ]
    box_counts = [len(part) for part in parts]
    found = concatenate([part.without_shapes() for part in parts])
    # Stacks, since a column holds the shapes of only one size of image.
    stacks = stacks_of({name for part in parts for name in part.shapes}, [part.shapes for part in parts], box_counts)
    source = np.arange(len(parts)).repeat(box_counts)
    seen = np.array(places, np.float32)[source]
    boxes = found.boxes + np.tile(seen[:, :2], 2)
    margins = _CUT_MARGIN * np.tile(seen[:, 2:] - seen[:, :2], 2)
    cut = (np.abs(boxes - seen) <= margins) & (seen != np.array(places[0]))
    whole = ~cut.any(axis=1)
    above = selection.above(found.scores, found.class_ids)

    tile_height = places[1][3] - places[1][1]
    links = _links(found, stacks, boxes, seen, cut, source, selection, blur, tile_height)
    groups = _groups(*links, source, whole, above)
    # Within a group: boxes above the threshold decide, and an uncut one gives the place; a tile's is the sharper.
    labelled = _firsts(groups, np.argsort(-found.scores, kind="stable"))
    placed = _firsts(groups, np.lexsort((-found.scores, source == 0, ~whole, ~above)))
    merged = boxes[placed]
    slots = np.searchsorted(groups[placed], groups)
    deciding = above == above[placed][slots]
    pieces = ~whole[placed][slots] & deciding
    np.minimum.at(merged[:, :2], slots[pieces], boxes[pieces, :2])
    np.maximum.at(merged[:, 2:], slots[pieces], boxes[pieces, 2:])

    result = found[labelled].with_boxes(merged)
    if stacks:
        members = [[row] for row in placed.tolist()]
        for row in np.flatnonzero(pieces).tolist():
            if row != placed[slots[row]]:
                members[slots[row]].append(row)
        shapes = {name: SHAPES[name].merge(stack, members, places[0][2:]) for name, stack in stacks.items()}
        result = result.with_shapes(**shapes)
    overview = np.zeros(len(placed), np.float32)
    of_whole_pass = deciding & (source == 0)
    overview[slots[of_whole_pass]] = found.scores[of_whole_pass]
    result = result[~_fragments(result, ~whole[placed], overview, selection, blur, tile_height)]
    for name, as_box in box_like(result.shapes):
        result = result.with_boxes(as_box.bounds(result.shapes[name]).clip(0, places[0][2:] * 2).astype(np.float32))
    order = np.argsort(-result.scores, kind="stable")
    confident = selection.above(result.scores, result.class_ids)[order]
    fits = np.arange(len(order)) < selection.max_det
    if selection.widened is not None:
        fits |= confident
    capped = found.capped or bool(confident[~fits].any())
    return replace(result[order[fits]], capped=capped).in_report_order()


def _links(
    found: Detections,
    stacks: Mapping[str, NDArray[Any]],
    boxes: Floats,
    seen: Floats,
    cut: Bools,
    source: Ints,
    selection: Selection,
    blur: float,
    tile_height: int,
) -> tuple[Ints, Ints, Floats]:
    """Return the pairs from different windows that show one object, and how well they agree."""
    # A cut edge is carried a little past its seam, so that pieces meet even where tiles do not overlap.
    reach = seen + np.array([-1, -1, 1, 1], np.float32)
    stretched = np.where(cut, reach, boxes)
    kinds = np.zeros(len(boxes), int) if selection.agnostic else found.class_ids
    i, j = _neighbours(stretched, kinds, source, tile_height)

    low = np.tile(np.maximum(reach[i, :2], reach[j, :2]), 2)
    high = np.tile(np.minimum(reach[i, 2:], reach[j, 2:]), 2)
    both_whole = ~cut[i].any(axis=1) & ~cut[j].any(axis=1)
    in_common = box_iou(np.clip(stretched[i], low, high), np.clip(stretched[j], low, high))
    agreement = np.where(both_whole, box_iou(boxes[i], boxes[j]), in_common)
    for name, as_box in box_like(stacks):  # side by side at a slant, two boxes have nearly the same upright one
        agreement[both_whole] = as_box.iou(stacks[name][i[both_whole]], stacks[name][j[both_whole]])
    linked = agreement > np.where(both_whole, min(selection.iou, _SAME_OBJECT), _SAME_OBJECT)
    # A small object is a blur to the whole pass, too coarse for IoU.
    linked |= (source[i] == 0) & (np.abs(boxes[i] - boxes[j]).max(axis=1, initial=0) <= 1.5 * blur)
    return i[linked], j[linked], agreement[linked]


def _neighbours(boxes: Floats, kinds: Ints, ranks: Ints | Floats, band_height: int) -> tuple[Ints, Ints]:
    """Return the pairs of one kind that may touch, each from the lower rank to the higher."""
    # Bands of rows stand in for images, so that a box is compared only with those near it.
    first, last = ((boxes[:, edge].clip(0) // band_height).astype(int) for edge in (1, 3))
    rows = np.arange(len(boxes)).repeat(last - first + 1)
    bands = first[rows] + np.arange(len(rows)) - np.searchsorted(rows, rows)
    keys = kinds[rows].astype(np.int64) * (int(last.max(initial=0)) + 1) + bands
    rows = rows[keys.argsort(kind="stable")]
    keys = np.sort(keys)
    pairs = [np.empty((0, 2), int)]
    for i, j in touching_pairs(keys, boxes[rows], keys, boxes[rows]):
        pairs.append(np.stack([rows[i], rows[j]], axis=1)[ranks[rows[i]] < ranks[rows[j]]])
    i, j = np.unique(np.concatenate(pairs), axis=0).T
    return i, j


def _fragments(
    merged: Detections, cut: Bools, overview: Floats, selection: Selection, blur: float, tile_height: int
) -> Bools:
    """Mark the boxes that show only a part of a larger one. `overview` is each one's score in the whole pass, or 0."""
    boxes = merged.boxes
    scores = merged.scores
    sizes = areas(merged.boxes)
    part, host = _neighbours(boxes, np.zeros(len(boxes), int), sizes, tile_height)
    inside = shared_areas(boxes[part], boxes[host]) >= _INSIDE * sizes[part]
    alike = (merged.class_ids[part] == merged.class_ids[host]) | selection.agnostic
    above = selection.above(scores, merged.class_ids)
    left_over = cut[part] & alike & (scores[host] >= scores[part] / 2) & (above[host] | ~above[part])
    # Out of context, a piece of a bus is a train and a leg is a person. The whole pass saw the context.
    overruled = (overview[part] == 0) & (sizes[part] >= (_PLAIN_TO_SEE * blur) ** 2) & (overview[host] >= scores[part])
    fragments = np.zeros(len(boxes), bool)
    fragments[part[inside & (left_over | overruled & (cut[part] | alike))]] = True
    return fragments


def _groups(i: Ints, j: Ints, agreement: Floats, source: Ints, whole: Bools, above: Bools) -> Ints:
    """Join linked boxes, the surest links first. Two boxes of one window are never joined."""
    group = list(range(len(source)))
    members = {row: [row] for row in group}
    sources = source.tolist()
    is_whole = whole.tolist()
    is_above = above.tolist()
    order = np.lexsort((-agreement, ~(whole[i] & whole[j]), ~(above[i] & above[j])))
    for first, other in zip(i[order].tolist(), j[order].tolist(), strict=True):
        left = members[group[first]]
        right = members[group[other]]
        if left is right or {sources[row] for row in left} & {sources[row] for row in right}:
            continue
        # Neither a mere piece nor a box under the threshold may tie two objects together.
        if any(
            not (flag[first] and flag[other]) and any(flag[row] for row in left) and any(flag[row] for row in right)
            for flag in (is_whole, is_above)
        ):
            continue
        left += members.pop(group[other])
        for row in right:
            group[row] = group[first]
    return np.array(group, int)


def _firsts(groups: Ints, order: Ints) -> Ints:
    """Return each group's first row in the given order, by rising group."""
    return order[np.unique(groups[order], return_index=True)[1]]
