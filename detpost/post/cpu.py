"""Post-processing in NumPy. `core.candidates` states the contract."""

import numpy as np
from numpy.typing import NDArray

from detpost.core.candidates import Candidates, Kept, Selection
from detpost.core.detections import Floats, Ints
from detpost.ops.greedy import suppress
from detpost.post.decode import decode, take_rows
from detpost.post.scores import Scored, score


def select(candidates: Candidates, selection: Selection) -> list[Kept]:
    # NaN and overflow are expected here, and counted.
    with np.errstate(all="ignore"):
        return [_select_one(candidates, selection, image) for image in range(len(candidates.scores))]


def _select_one(candidates: Candidates, selection: Selection, image: int) -> Kept:
    scored = score(candidates, image, selection.floor32)
    places, class_ids, scores = _entries(scored, selection)
    boxes = decode(candidates, image, scored.rows[places])
    invalid = scored.invalid
    if not np.isfinite(boxes).all():
        sound = np.isfinite(boxes).all(axis=1)
        invalid = np.concatenate([invalid, scored.rows[places[~sound]]])
        boxes, places, class_ids, scores = boxes[sound], places[sound], class_ids[sound], scores[sound]

    kept: Ints = np.arange(len(places))
    if candidates.nms:
        groups = None if selection.agnostic else class_ids
        kept = suppress(boxes, selection.iou, groups, places if selection.multi_label else None, selection.max_det + 1)
    leaders = kept[np.sort(np.unique(places[kept], return_index=True)[1])] if selection.multi_label else kept
    capped = False
    if len(leaders) > selection.max_det:
        cut = leaders[selection.max_det]
        capped = bool(scores[cut] > selection.conf32)
        leaders, kept = leaders[: selection.max_det], kept[kept < cut]

    top_classes = np.full((len(leaders), selection.top_k), -1, np.int32)
    top_scores = np.zeros((len(leaders), selection.top_k), np.float32)
    top_classes[:, 0], top_scores[:, 0] = class_ids[leaders], scores[leaders]
    if selection.top_k > 1 and scored.class_ids is None:
        if selection.multi_label:
            further = np.setdiff1d(kept[scores[kept] > selection.conf32], leaders)
            slot_of = np.empty(len(scored.rows), np.intp)
            slot_of[places[leaders]] = np.arange(len(leaders))
            labels = slot_of[places[further]], class_ids[further], scores[further]
        else:
            labels = _other_labels(take_rows(scored.table, places[leaders]), class_ids[leaders], selection)
        _add_labels(top_classes, top_scores, *labels)
    return Kept(boxes[leaders], top_classes, top_scores, capped, len(np.unique(invalid)) if len(invalid) else 0)


def _entries(scored: Scored, selection: Selection) -> tuple[Ints, Ints, Floats]:
    """Return the passing entries in the order of their visit, as places in the table, class ids and scores."""
    table = scored.table
    if selection.multi_label:
        places, columns = (table > selection.floor32).nonzero()
    else:
        places, columns = np.arange(len(table)), table.argmax(axis=1)
    scores = table[places, columns]
    class_ids = columns if scored.class_ids is None else scored.class_ids[places]
    passing = scores > selection.floor32
    if selection.classes is not None:
        passing &= np.isin(class_ids, selection.classes)
    order = _best_first(scores, passing.nonzero()[0])
    return places[order], class_ids[order], scores[order]


def _best_first(scores: Floats, indices: Ints) -> Ints:
    # Unique keys allow NumPy's unstable sort, which is several times as fast as its stable one.
    keys = indices - (scores[indices].view(np.int32).astype(np.int64) << 32)
    keys.sort()
    order: Ints = keys & 0xFFFFFFFF
    return order


def _other_labels(table: Floats, best: Ints, selection: Selection) -> tuple[Ints, Ints, Floats]:
    """Return slots, class ids and scores of the labels beside the best, by falling score and then class."""
    table[np.arange(len(table)), best] = 0
    class_ids, slots = np.divmod(np.flatnonzero(table.T > selection.conf32), max(len(table), 1))
    scores = table[slots, class_ids]
    wanted = np.arange(len(slots)) if selection.classes is None else np.isin(class_ids, selection.classes).nonzero()[0]
    order = _best_first(scores, wanted) if len(wanted) else wanted
    return slots[order], class_ids[order], scores[order]


def _add_labels(
    top_classes: NDArray[np.int32], top_scores: NDArray[np.float32], slots: Ints, class_ids: Ints, scores: Floats
) -> None:
    """Write labels behind each slot's first one, in the order given, as far as there is room."""
    if not len(slots):
        return
    order = slots.argsort(kind="stable")
    slots = slots[order]
    ranks = np.arange(1, len(slots) + 1) - slots.searchsorted(slots)
    fits = ranks < top_classes.shape[1]
    order, slots, ranks = order[fits], slots[fits], ranks[fits]
    top_classes[slots, ranks], top_scores[slots, ranks] = class_ids[order], scores[order]
