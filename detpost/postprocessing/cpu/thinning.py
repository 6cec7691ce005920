"""Thins out a table in which nearly every score passes, as at --conf 0, before its labels are listed and sorted.

A listed label costs twenty times its cell in the table. Only labels that cannot reach the result are left out.
"""

import numpy as np

from detpost.arrays import Floats, Ints
from detpost.core.candidates import Candidates, Selection
from detpost.ops.cpu_nms import suppress
from detpost.postprocessing.cpu.decode import decode
from detpost.postprocessing.cpu.scores import Scored, row_blocks

MOST_LABELS = 100_000


def is_crowded(scored: Scored, floor: np.float32) -> bool:
    table = scored.table
    if table.size <= MOST_LABELS or scored.class_ids is not None:
        return False
    return sum(int(np.count_nonzero(table[block] > floor)) for block in row_blocks(table)) > MOST_LABELS


def best_labels(candidates: Candidates, selection: Selection, image: int, scored: Scored) -> tuple[Ints, Ints, Floats]:
    """Return the places in the table, class ids and scores of each row's best labels. It overwrites the table."""
    table = scored.table
    unwanted = np.zeros(table.shape[1], bool)
    if selection.wanted is not None:
        unwanted = ~np.isin(np.arange(table.shape[1]), selection.wanted)
    if selection.multi_label and candidates.nms and not selection.agnostic:
        boxes = decode(candidates, image, scored.rows)
        _clear_suppressed(table, boxes, np.flatnonzero(~unwanted), selection)

    found = []
    for block in row_blocks(table):
        left = np.ascontiguousarray(table[block])
        places = np.arange(len(left))
        for rank in range(selection.top_k):
            # Without multi_label a row stands for its best class, wanted or not.
            if rank == (0 if selection.multi_label else 1):
                left[:, unwanted] = 0
            class_ids = left.argmax(axis=1)
            scores = left[places, class_ids]
            passing = scores > (selection.conf32 if rank else selection.floor32)
            found.append((places[passing] + block.start, class_ids[passing], scores[passing]))
            if not passing.any():
                break
            left[places, class_ids] = 0
    places, class_ids, scores = map(np.concatenate, zip(*found, strict=True))
    return places, class_ids, scores


def _clear_suppressed(table: Floats, boxes: Floats, class_ids: Ints, selection: Selection) -> None:
    """Run NMS class by class, and set to 0 what it suppresses or what comes after the visit's end."""
    finite = np.isfinite(boxes).all(axis=1)  # the other rows keep their labels, to be counted as invalid
    most = selection.max_det + 1
    best = np.zeros(len(table), np.float32)  # each row's best surviving score
    least = np.nextafter(selection.floor32, np.float32(np.inf))
    for class_id in class_ids:
        column = table[:, class_id].copy()
        rows = np.flatnonzero(finite & (column >= least))
        rows = rows[np.argsort(-column[rows], kind="stable")]
        rows = rows[suppress(boxes[rows], selection.iou, None, most)]
        table[finite, class_id] = 0
        table[rows, class_id] = column[rows]
        best[rows] = np.maximum(best[rows], column[rows])
        # Once enough rows have survived, the visit is known to end before any lower score.
        leading = best[best >= least]
        if len(leading) >= most:
            least = np.partition(leading, -most)[-most]
