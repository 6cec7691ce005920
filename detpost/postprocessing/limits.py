"""Notices when a model that selects its own boxes has run out of room for them."""

from collections.abc import Callable, Set
from dataclasses import replace

import numpy as np

from detpost.core.candidates import Candidates, Kept, Selection


def select_within_limits(
    select: Callable[[Candidates, Selection], list[Kept]],
    candidates: Candidates,
    selection: Selection,
    limits: Set[int],
) -> list[Kept]:
    """Select the boxes with one of the two post-processors, and apply `with_model_limits`."""
    kept = select(candidates, selection)
    if not limits:
        return kept
    of_all_classes = kept if selection.classes is None else select(candidates, selection.unfiltered)
    return with_model_limits(kept, of_all_classes, limits, selection)


def with_model_limits(
    kept: list[Kept], of_all_classes: list[Kept], limits: Set[int], selection: Selection
) -> list[Kept]:
    """Note the score down to which an image's boxes are complete, if the model gave as many as a limit allows.

    `of_all_classes` is the result of `selection.unfiltered`, since a box of any class takes up room.
    """
    return [_with_limits(*pair, limits, selection) for pair in zip(kept, of_all_classes, strict=True)]


def _with_limits(kept: Kept, of_all_classes: Kept, limits: Set[int], selection: Selection) -> Kept:
    count = len(of_all_classes.boxes)
    if count < min(limits) or of_all_classes.capped:  # then --max-det ended the count, and is flagged itself
        return kept
    scores = of_all_classes.scores[:, 0]
    weakest = scores[-1] if count in limits else np.float32(0)
    # ONNX's NMS has its limit for each class.
    class_ids = of_all_classes.class_ids[:, 0]
    for class_id, boxes in zip(*np.unique(class_ids, return_counts=True), strict=True):
        if int(boxes) in limits and (selection.wanted is None or class_id in selection.wanted):
            weakest = max(weakest, scores[class_ids == class_id][-1])
    if not weakest:
        return kept
    return replace(kept, capped=kept.capped or bool(weakest > selection.conf32), cut_off_at=float(weakest))
