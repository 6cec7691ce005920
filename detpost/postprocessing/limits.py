"""Notices when a model that selects its own boxes has run out of room for them."""

from collections.abc import Callable, Container, Set
from dataclasses import replace

import numpy as np

from detpost.arrays import Floats, Ints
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
    if len(of_all_classes.boxes) < min(limits) or of_all_classes.capped:  # --max-det is flagged itself
        return kept
    weakest = cut_off_score(of_all_classes.scores[:, 0], of_all_classes.class_ids[:, 0], limits, selection.wanted)
    if not weakest:
        return kept
    return replace(kept, capped=kept.capped or weakest > float(selection.conf32), cut_off_at=weakest)


def cut_off_score(scores: Floats, class_ids: Ints, limits: Set[int], classes: Container[int] | None) -> float:
    """Return the score under which boxes may be missing since their number is one of the limits, or else 0.

    ONNX's NMS has its limit for each class, so each of `classes` is also counted by itself. None stands for all.
    """
    weakest = float(scores.min()) if len(scores) and len(scores) in limits else 0.0
    for class_id, count in zip(*np.unique(class_ids, return_counts=True), strict=True):
        if int(count) in limits and (classes is None or class_id in classes):
            weakest = max(weakest, float(scores[class_ids == class_id].min()))
    return weakest
