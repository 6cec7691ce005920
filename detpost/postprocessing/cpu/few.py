"""Selection among a few labels, on Python lists.

At an everyday threshold some forty labels pass. Then the number of NumPy calls sets the time, not their work, and
one plain loop is quicker, most of all after an inference has emptied the processor's caches. It is one long function
because a call for each label or pair of boxes would undo that gain.
"""

from math import isfinite

import numpy as np

from detpost.arrays import Floats
from detpost.core.boxes import box_iou
from detpost.core.candidates import Kept, Selection

MOST_LABELS = 200


def select_few(boxes: Floats, labels: list[tuple[float, int, int]], selection: Selection, nms: bool) -> Kept | None:
    """Keep one entry a row. `labels` are (-score, row of `boxes`, class id). Returns None if a box is not finite."""
    corners = boxes.tolist()
    if not isfinite(sum(map(sum, corners))):
        return None
    conf = float(selection.conf32)
    iou = selection.iou
    top_k = selection.top_k
    wanted = selection.wanted
    low = iou - 1e-5
    high = iou + 1e-5
    rivals: dict[int, list[tuple[float, float, float, float, float, int]]] = {}
    ends: dict[int, int] = {}  # for each row seen, where its next label goes; 0 if nowhere
    kept: list[list[float]] = []
    class_ids: list[int] = []
    scores: list[float] = []
    capped = None
    for negated, row, class_id in sorted(labels):
        allowed = wanted is None or class_id in wanted
        if row in ends:
            if ends[row] % top_k and allowed and -negated > conf:
                class_ids[ends[row]] = class_id
                scores[ends[row]] = -negated
                ends[row] += 1
            continue
        ends[row] = 0
        if not allowed or capped is not None:
            continue
        left, top, right, bottom = box = corners[row]
        area = (right - left) * (bottom - top)
        group = rivals.setdefault(0 if selection.agnostic else class_id, [])
        for x1, y1, x2, y2, other_area, other in group:
            if x1 >= right or x2 <= left or y1 >= bottom or y2 <= top:
                continue
            width = (x2 if x2 < right else right) - (x1 if x1 > left else left)
            height = (y2 if y2 < bottom else bottom) - (y1 if y1 > top else top)
            if width <= 0 or height <= 0:
                continue
            union = area + other_area - width * height
            overlap = width * height / union
            # Python computes in float64. Where float32 might decide otherwise, it is asked.
            if low < overlap < high or not 1e-20 < union < 1e20:
                if box_iou(boxes[row : row + 1], boxes[other : other + 1])[0] > np.float32(iou):
                    break
            elif overlap > iou:
                break
        else:
            if len(kept) == selection.max_det:
                capped = -negated > conf
                continue
            if nms:
                group.append((left, top, right, bottom, area, row))
            kept.append(box)
            ends[row] = len(scores) + 1
            class_ids += [class_id] + [-1] * (top_k - 1)
            scores += [-negated] + [0.0] * (top_k - 1)
    return Kept(
        np.array(kept, np.float32).reshape(-1, 4),
        np.array(class_ids, np.int32).reshape(-1, top_k),
        np.array(scores, np.float32).reshape(-1, top_k),
        bool(capped),
        0,
    )
