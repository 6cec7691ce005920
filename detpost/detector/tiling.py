"""Cut a large image into overlapping tiles, and merge what is found across their seams."""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil
from typing import TypeAlias

import numpy as np

from detpost.core.boxes import overlaps, touching_pairs
from detpost.core.candidates import Selection
from detpost.core.detections import Detections, Floats, Ints, Mask
from detpost.core.record import concatenate

Window: TypeAlias = tuple[int, int, int, int]  # left, top, right, bottom

_SAME_OBJECT = 0.5  # IoU within the part of the image that both tiles show
_CUT_MARGIN = 0.01  # of the tile's side: a box that ends this close to a seam was cut by it


def windows(size_wh: tuple[int, int], tile_wh: tuple[int, int], overlap: float) -> list[Window]:
    """Return the whole image, then its tiles, evenly spread. An image that fits one tile has none."""
    spans = []
    for length, side in zip(size_wh, tile_wh, strict=True):
        steps = max(0, ceil((length - side) / max(1, int(side * (1 - overlap)))))
        starts = [round(step * (length - side) / steps) for step in range(steps + 1)] if steps else [0]
        spans.append([(start, min(start + side, length)) for start in starts])
    tiles = [(left, top, right, bottom) for top, bottom in spans[1] for left, right in spans[0]]
    return [(0, 0, *size_wh), *(tiles if len(tiles) > 1 else ())]


def merge(parts: Sequence[Detections], places: Sequence[Window], selection: Selection, blur: float = 0) -> Detections:
    """Merge the boxes of all windows, each given in its own pixels. `blur` is the whole pass's pixel size."""
    if len(parts) == 1:
        return parts[0]
    found = concatenate(parts)
    source = np.arange(len(parts)).repeat([len(part) for part in parts])
    seen = np.array(places, np.float32)[source]
    boxes = found.boxes + np.tile(seen[:, :2], 2)
    margins = _CUT_MARGIN * np.tile(seen[:, 2:] - seen[:, :2], 2)
    cut = (np.abs(boxes - seen) <= margins) & (seen != np.array(places[0]))
    whole, above = ~cut.any(axis=1), selection.above(found.scores)

    groups = _groups(*_links(found, boxes, seen, cut, source, selection, blur), source, whole, above)
    # Within a group: boxes above the threshold decide, and an uncut one gives the place; a tile's is the sharper.
    labelled = _firsts(groups, np.argsort(-found.scores, kind="stable"))
    placed = _firsts(groups, np.lexsort((-found.scores, source == 0, ~whole, ~above)))
    merged = boxes[placed]
    slots = np.searchsorted(groups[placed], groups)
    pieces = ~whole[placed][slots] & (above == above[placed][slots])
    np.minimum.at(merged[:, :2], slots[pieces], boxes[pieces, :2])
    np.maximum.at(merged[:, 2:], slots[pieces], boxes[pieces, 2:])

    result = found[labelled].with_boxes(merged)
    order = np.argsort(-result.scores, kind="stable")
    capped = found.capped or bool(selection.above(result.scores[order[selection.max_det :]]).any())
    return replace(result[order[: selection.max_det]], capped=capped).in_report_order()


def _links(
    found: Detections,
    boxes: Floats,
    seen: Floats,
    cut: Mask,
    source: Ints,
    selection: Selection,
    blur: float,
) -> tuple[Ints, Ints, Floats]:
    """Return the pairs from different windows that show one object, and how well they agree."""
    # A cut edge is carried a little past its seam, so that pieces meet even where tiles do not overlap.
    reach = seen + np.array([-1, -1, 1, 1], np.float32)
    stretched = np.where(cut, reach, boxes)
    kinds = np.zeros(len(boxes), int) if selection.agnostic else found.class_ids
    # Bands of rows stand in for images, so that a box is compared only with those near it.
    height = float(np.median(seen[:, 3] - seen[:, 1])) if len(seen) else 1
    first, last = ((stretched[:, edge].clip(0) // height).astype(int) for edge in (1, 3))
    rows = np.arange(len(boxes)).repeat(last - first + 1)
    bands = first[rows] + np.arange(len(rows)) - np.searchsorted(rows, rows)
    keys = kinds[rows].astype(np.int64) * (int(last.max(initial=0)) + 1) + bands
    rows, keys = rows[keys.argsort(kind="stable")], np.sort(keys)
    pairs = [np.empty((0, 2), int)]
    for i, j in touching_pairs(keys, stretched[rows], keys, stretched[rows]):
        pairs.append(np.stack([rows[i], rows[j]], axis=1)[source[rows[i]] < source[rows[j]]])
    i, j = np.unique(np.concatenate(pairs), axis=0).T

    low, high = np.tile(np.maximum(reach[i, :2], reach[j, :2]), 2), np.tile(np.minimum(reach[i, 2:], reach[j, 2:]), 2)
    both_whole = ~cut[i].any(axis=1) & ~cut[j].any(axis=1)
    in_common = overlaps(np.clip(stretched[i], low, high), np.clip(stretched[j], low, high))
    agreement = np.where(both_whole, overlaps(boxes[i], boxes[j]), in_common)
    linked = agreement > np.where(both_whole, min(selection.iou, _SAME_OBJECT), _SAME_OBJECT)
    # A small object is a blur to the whole pass, too coarse for IoU.
    linked |= (source[i] == 0) & (np.abs(boxes[i] - boxes[j]).max(axis=1, initial=0) <= 1.5 * blur)
    return i[linked], j[linked], agreement[linked]


def _groups(i: Ints, j: Ints, agreement: Floats, source: Ints, whole: Mask, above: Mask) -> Ints:
    """Join linked boxes, the surest links first. What one window tells apart stays apart."""
    group = list(range(len(source)))
    members = {row: [row] for row in group}
    sources, is_whole, is_above = source.tolist(), whole.tolist(), above.tolist()
    order = np.lexsort((-agreement, ~(whole[i] & whole[j]), ~(above[i] & above[j])))
    for first, other in zip(i[order].tolist(), j[order].tolist(), strict=True):
        ours, theirs = members[group[first]], members[group[other]]
        if ours is theirs or {sources[row] for row in ours} & {sources[row] for row in theirs}:
            continue
        # Neither a mere piece nor a box under the threshold may tie two objects together.
        if any(
            not (flag[first] and flag[other]) and any(flag[row] for row in ours) and any(flag[row] for row in theirs)
            for flag in (is_whole, is_above)
        ):
            continue
        ours += members.pop(group[other])
        for row in theirs:
            group[row] = group[first]
    return np.array(group, int)


def _firsts(groups: Ints, order: Ints) -> Ints:
    """Return each group's first row in the given order, by rising group."""
    return order[np.unique(groups[order], return_index=True)[1]]
