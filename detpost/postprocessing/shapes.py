"""From the kept rows' extras to their shapes, while the model's outputs are still there."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from detpost.core.candidates import Candidates, Kept, points_of
from detpost.core.placement import Placement, Units
from detpost.postprocessing.cpu.masks import trace_on_cpu
from detpost.postprocessing.windows import Tracer, windows_of
from detpost.shapes.masks import Masks, counts_from_edges, without_pairs


def with_shapes(
    candidates: Candidates,
    kept: list[Kept],
    placements: Sequence[Placement],
    units: Units,
    trace: Tracer = trace_on_cpu,
) -> list[Kept]:
    """Add the shapes of as many images as there are placements."""
    kept = kept[: len(placements)]
    if candidates.shape == "none" or not kept:
        return kept
    shapes: list[Any]
    if candidates.row_masks is not None:
        shapes = [_row_masks(candidates, image, kept[image], placements[image], units) for image in range(len(kept))]
    elif candidates.prototypes is not None:
        shapes = _masks(candidates, kept, placements, units, trace)
    else:
        shapes = [points_of(candidates, rows) for rows in kept]
    return [replace(rows, shapes={candidates.shape: found}) for rows, found in zip(kept, shapes, strict=True)]


def _row_masks(candidates: Candidates, image: int, kept: Kept, placement: Placement, units: Units) -> Masks:
    """Trace masks that the model gives whole. They must be on the host, and each is taken for a single prototype."""
    assert candidates.row_masks is not None and kept.rows is not None
    down, across = candidates.row_masks.shape[2:]
    windows = windows_of(kept, 0, placement, units, (across, down))
    windows["row"] = 0
    counts = []
    for index, row in enumerate(kept.rows.tolist()):
        logits = candidates.row_masks[image, row][None, None] - np.float32(0.5)
        single = replace(candidates, prototypes=logits, extras=np.ones((1, 1, 1)))
        (edges,) = trace_on_cpu(single, windows[index : index + 1])
        counts.append(counts_from_edges(without_pairs(edges), placement.image_wh))
    return Masks.of(placement.image_wh, counts)


def _masks(
    candidates: Candidates, kept: list[Kept], placements: Sequence[Placement], units: Units, trace: Tracer
) -> list[Masks]:
    assert candidates.prototypes is not None
    down, across = candidates.prototypes.shape[2:]
    windows = [
        windows_of(rows, image, placement, units, (across, down))
        for image, (rows, placement) in enumerate(zip(kept, placements, strict=True))
    ]
    traced = iter(trace(candidates, np.concatenate(windows)))
    masks = []
    for rows, placement in zip(kept, placements, strict=True):
        size_wh = placement.image_wh
        counts = [counts_from_edges(without_pairs(edges), size_wh) for edges in islice(traced, len(rows.boxes))]
        masks.append(Masks.of(size_wh, counts))
    return masks
