"""Post-processing in NumPy. `core.candidates` states the contract."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from detpost.arrays import Bools, Floats, Ints
from detpost.core.candidates import Candidates, Kept, Selection
from detpost.ops.cpu_nms import suppress
from detpost.postprocessing.cpu import few, thinning
from detpost.postprocessing.cpu.decode import decode, extras_of, rotated_corners
from detpost.postprocessing.cpu.rotated import suppress_rotated
from detpost.postprocessing.cpu.scores import Scored, score


def select_on_cpu(candidates: Candidates, selection: Selection) -> list[Kept]:
    # NaN and overflow are expected here, and counted.
    with np.errstate(all="ignore"):
        results = []
        for image in range(len(candidates.scores)):
            kept = _select_one(candidates, selection, image)
            if kept.capped and selection.widened is not None:
                kept = _select_one(candidates, selection.widened, image)
            results.append(kept)
        return results


def _select_one(candidates: Candidates, selection: Selection, image: int) -> Kept:
    scored = score(candidates, image, selection)
    upright = candidates.coding != "rotated"
    if upright and thinning.is_crowded(scored, selection.floor32):
        places, class_ids, scores = thinning.best_labels(candidates, selection, image, scored)
    else:
        places, class_ids, scores = _passing_labels(scored, selection.floor32)
    plain = candidates.extras is None and not selection.multi_label
    if plain and len(places) <= few.MOST_LABELS and not len(scored.invalid):
        labels = list(zip((-scores).tolist(), places.tolist(), class_ids.tolist(), strict=True))
        found = few.select_few(decode(candidates, image, scored.rows), labels, selection, candidates.nms)
        if found is not None:
            return found
    order = _best_first(places, class_ids if scored.class_ids is None else 0, scores, scored.table.shape[1])
    return _select_many(candidates, selection, image, scored, places[order], class_ids[order], scores[order])


def _select_many(
    candidates: Candidates,
    selection: Selection,
    image: int,
    scored: Scored,
    places: Ints,
    class_ids: Ints,
    scores: Floats,
) -> Kept:
    entries = np.arange(len(places)) if selection.multi_label else _first_of_each(places, len(scored.rows))
    wanted = None if selection.wanted is None else np.isin(class_ids, selection.wanted)
    if wanted is not None:
        entries = entries[wanted[entries]]
    owners = places[entries]
    boxes = decode(candidates, image, scored.rows[owners])
    invalid = scored.invalid
    if not _all(np.isfinite(boxes)):
        finite = np.isfinite(boxes).all(axis=1)
        invalid = np.concatenate([invalid, scored.rows[owners[~finite]]])
        boxes = boxes[finite]
        entries = entries[finite]
        owners = owners[finite]

    outlines = boxes
    if candidates.coding == "rotated":
        outlines = rotated_corners(candidates, image, scored.rows[owners])
    kept = _survivors(outlines, owners, class_ids[entries], selection) if candidates.nms else np.arange(len(entries))
    firsts = kept[_first_of_each(owners[kept], len(scored.rows))] if selection.multi_label else kept
    capped = False
    if len(firsts) > selection.max_det:
        cut = firsts[selection.max_det]
        capped = bool(scores[entries[cut]] > selection.conf32)
        firsts = firsts[: selection.max_det]
        kept = kept[kept < cut]

    leaders = entries[firsts]
    top_classes = np.empty((len(leaders), selection.top_k), np.int32)
    top_classes.fill(-1)
    top_scores = np.zeros(top_classes.shape, np.float32)
    top_classes[:, 0] = class_ids[leaders]
    top_scores[:, 0] = scores[leaders]
    if selection.top_k > 1 and (selection.multi_label or len(places) > len(entries)):
        slot_of = np.zeros(len(scored.rows), np.intp)  # from 1; 0 for a row that was not kept
        slot_of[owners[firsts]] = np.arange(1, len(firsts) + 1)
        slots = slot_of[places]
        slots[leaders] = 0
        further = entries[kept] if selection.multi_label else slots.nonzero()[0]
        if len(further):
            shown = (slots[further] > 0) & (scores[further] > selection.conf32)
            further = further[shown if wanted is None else shown & wanted[further]]
            _add_labels(top_classes, top_scores, slots[further] - 1, class_ids[further], scores[further])
    result = Kept(boxes[firsts], top_classes, top_scores, capped, len(np.unique(invalid)) if len(invalid) else 0)
    if candidates.extras is None:
        return result
    rows = scored.rows[owners[firsts]]
    extras = extras_of(candidates, image, rows) if outlines is boxes else outlines[firsts].reshape(-1, 8)
    return replace(result, rows=rows, extras=extras)


def _survivors(boxes: Floats, owners: Ints, class_ids: Ints, selection: Selection) -> Ints:
    most = selection.max_det + 1  # one more shows whether the cap cut anything
    nms = suppress if boxes.ndim == 2 else suppress_rotated
    if not selection.agnostic:
        return nms(boxes, selection.iou, class_ids, most)
    if not selection.multi_label:
        return nms(boxes, selection.iou, None, most)
    # Across classes, a row's labels stand or fall with its best one.
    firsts = _first_of_each(owners, int(owners.max(initial=0)) + 1)
    return np.flatnonzero(np.isin(owners, owners[firsts[nms(boxes[firsts], selection.iou, None, most)]]))


def _all(mask: Bools) -> bool:
    return bool(np.count_nonzero(mask) == mask.size)  # a third of the time of `all` on a small array


def _passing_labels(scored: Scored, floor: np.float32) -> tuple[Ints, Ints, Floats]:
    """Return the places in the table, the class ids and the scores that lie above the floor."""
    table = scored.table
    if table.flags.f_contiguous:
        flat = table.ravel("F")
        found = (flat > floor).nonzero()[0]
        columns, places = np.divmod(found, table.shape[0])
    else:
        flat = table.ravel()
        found = (flat > floor).nonzero()[0]
        places, columns = np.divmod(found, table.shape[1])
    class_ids = columns if scored.class_ids is None else scored.class_ids[places]
    return places, class_ids, flat[found]


def _best_first(places: Ints, columns: Ints | int, scores: Floats, classes: int) -> Ints:
    """Order by falling score, then row, then class."""
    # Unique keys allow NumPy's unstable sort, which is several times as fast as its stable one.
    keys: Ints = places * classes + columns - np.left_shift(scores.view(np.int32), 32, dtype=np.int64)
    return keys.argsort()


def _first_of_each(places: Ints, count: int) -> Ints:
    """Return the ascending indices at which each place first appears."""
    indices = np.arange(len(places))
    if len(places) <= 1:
        return indices
    first = np.empty(count, np.intp)
    first.fill(len(places))
    np.minimum.at(first, places, indices)
    return np.flatnonzero(first[places] == indices)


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
    order = order[fits]
    slots = slots[fits]
    ranks = ranks[fits]
    top_classes[slots, ranks] = class_ids[order]
    top_scores[slots, ranks] = scores[order]
