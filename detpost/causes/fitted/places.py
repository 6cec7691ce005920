"""Causes that put boxes in the wrong place: fit and undo the warps, allowing for what clipping hid."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from detpost.arrays import Floats, Ints
from detpost.causes.fitted.fault import Aspect, Fault, Fit, FittedCause
from detpost.causes.fitted.scene import FitClues, Scene
from detpost.causes.fitted.warps import TURNS, Warp, WarpFinder
from detpost.data.box_table import BoxTable, overlapping

_LEAST_GAIN = 4  # one box agrees in three respects at most, and one box proves nothing


def warp_cause(kind: str, bug: str, find_warps: WarpFinder) -> FittedCause:
    """Make a row of `CAUSES` from a function that yields warps."""
    return FittedCause(kind, Aspect.PLACE, bug, partial(_fit_warps, find_warps), _undo_warp)


def _fit_warps(find_warps: WarpFinder, clues: FitClues) -> list[Fit]:
    with np.errstate(all="ignore"):
        warps = list(find_warps(clues.paired_by_order))
    return [Fit(f"boxes {warp.what}", warp, warp.parameters, _LEAST_GAIN, bug=warp.bug) for warp in warps]


def shortlist(faults: list[Fault], clues: FitClues) -> list[Fault]:
    """Keep only the warps that do best on a preview, since matching is slow. Other faults are all kept."""
    scene = clues.scene
    if _share_outside(scene.reference, scene.sizes) > 0.1 and not _share_outside(scene.candidate, scene.sizes):
        return []  # the other side is the one to suspect
    before = _overlap_score(clues.preview)
    gains = {
        fault: _overlap_score(_undo_warp(fault.fit.value, clues.preview)) - before
        for fault in faults
        if isinstance(fault.fit.value, Warp)
    }
    least = max(0.05 * before, 0.8 * max(gains.values(), default=0))
    return [fault for fault in faults if fault not in gains or gains[fault] > least]


def _share_outside(side: BoxTable, sizes: Floats) -> float:
    """Return the share of boxes that are inside out, or reach well out of an image turned either way."""
    longer_side = sizes[side.image].max(axis=1, keepdims=True)
    outside = np.any(np.abs(side.boxes / longer_side - 0.5) > 0.55, axis=1)
    inside_out = np.any(side.boxes[:, 2:] < side.boxes[:, :2], axis=1)
    return float((outside | inside_out).sum() / max(1, len(side)))


def _overlap_score(scene: Scene) -> float:
    """Sum, over the reference's boxes, how well the best candidate box covers each: 0 at an IoU of 0.5, up to 1."""
    rows, _, iou = overlapping(scene.reference, scene.candidate, 0.5)
    best = np.zeros(len(scene.reference))
    np.maximum.at(best, rows, (2 * iou - 1) ** 2)
    return float(best.sum())


@np.errstate(all="ignore")
def _undo_warp(warp: Warp, scene: Scene) -> Scene:
    reference, candidate = scene.sides
    candidate_sizes = scene.sizes[candidate.image]
    restored = np.nan_to_num(warp.undo(candidate.boxes, candidate_sizes))
    unwarped = replace(scene, candidate=replace(candidate, boxes=restored))
    is_inside = (candidate.boxes <= np.tile(candidate_sizes, 2) + 1).all() and (candidate.boxes >= -1).all()
    if not is_inside:
        return unwarped

    # The candidate may have been clipped after the fault. What it lost that way is cut from the reference too.
    reference_sizes = scene.sizes[reference.image]
    warped = warp.apply(reference.boxes, reference_sizes)
    clipped = np.clip(warped, 0, np.tile(reference_sizes, 2))
    if not (clipped != warped).any():
        return unwarped
    out_of_sight = np.any((clipped[:, 2:] == clipped[:, :2]) & (warped[:, 2:] != warped[:, :2]), axis=1)
    if out_of_sight.mean() > 0.8:  # pushing the boxes out of the image explains nothing
        return unwarped
    visible = np.nan_to_num(warp.undo(clipped, reference_sizes))
    has_no_area = np.any(candidate.boxes[:, 2:] == candidate.boxes[:, :2], axis=1)
    return replace(
        scene,
        reference=_with_ordered_corners(reference, visible)[~out_of_sight],
        candidate=_with_ordered_corners(candidate, restored)[~has_no_area],
    )


def _with_ordered_corners(side: BoxTable, boxes: Floats) -> BoxTable:
    """Order each box's corners, since a clipped box may be restored inside out."""
    return replace(side, boxes=np.sort(boxes.reshape(-1, 2, 2), axis=1).reshape(-1, 4))


def fit_clipping(clues: FitClues) -> Iterator[Fit]:
    """Look for boxes that end at a limit which is not their image's, with none beyond it."""
    candidate, sizes = clues.scene.candidate, clues.scene.sizes
    limits = {"with width and height swapped": sizes[:, ::-1]}
    limits |= {f"to the input's {w}x{h}": np.broadcast_to((w, h), sizes.shape) for w, h in clues.input_sizes}
    for how, limit in limits.items():
        room = limit[candidate.image] - candidate.boxes[:, 2:]
        is_inner = limit[candidate.image] < sizes[candidate.image] - 2
        if (room >= -1).all() and (is_inner & (room <= 1)).sum() >= 2:
            yield Fit(f"boxes are clipped {how}", limit, least_gain=_LEAST_GAIN)


def undo_clipping(limits: Floats, scene: Scene) -> Scene:
    """Clip the reference too, and drop from both sides what has no area left."""

    def clipped(side: BoxTable) -> BoxTable:
        boxes = np.minimum(side.boxes, np.tile(limits[side.image], 2))
        return replace(side, boxes=boxes)[np.all(boxes[:, 2:] > boxes[:, :2] + 1, axis=1)]

    return replace(scene, reference=clipped(scene.reference), candidate=clipped(scene.candidate))


def fit_some_turned(clues: FitClues) -> Iterator[Fit]:
    if _overlap_score(undo_some_turned(None, clues.preview)) > _overlap_score(clues.preview):
        yield Fit("boxes are turned or mirrored in some images", least_gain=_LEAST_GAIN)


def undo_some_turned(_: None, scene: Scene) -> Scene:
    """Turn each image back by itself, where that makes most of its boxes fit."""
    candidate = scene.candidate
    image_count = len(scene.sizes)
    listed = candidate.listed & ~candidate.further

    def fitting_boxes(boxes: Floats) -> Ints:
        rows = overlapping(scene.reference, replace(candidate, boxes=boxes)[listed], 0.85)[1]
        return np.bincount(candidate.image[listed][np.unique(rows)], minlength=image_count)

    boxes = candidate.boxes
    half_of_boxes = np.bincount(candidate.image[listed], minlength=image_count) // 2
    most_fitting = np.maximum(fitting_boxes(boxes), half_of_boxes)
    for turn in TURNS:
        turned = np.nan_to_num(turn.undo(candidate.boxes, scene.sizes[candidate.image]))
        fitting = fitting_boxes(turned)
        boxes = np.where((fitting > most_fitting)[candidate.image, None], turned, boxes)
        most_fitting = np.maximum(most_fitting, fitting)
    return replace(scene, candidate=replace(candidate, boxes=boxes))
