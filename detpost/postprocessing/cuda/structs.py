"""The host's side of the structs and constants in job.cuh, gate.cuh and suppress.cuh."""

from itertools import pairwise
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from detpost.core.candidates import GRID_CODINGS, Activation, Candidates, Coding, Selection
from detpost.errors import ModelError
from detpost.gpu.kernels import Program
from detpost.gpu.views import VIEW

SCORE_TYPES: dict[np.dtype[Any], str] = {np.dtype("float32"): "float", np.dtype("float16"): "Half"}
GATE_THREADS = 128
SUPPRESS_THREADS = 512
HEADER = 3

VIEWS = ("boxes", "scores", "objectness", "class_ids", "counts", "owners", "extras")
_POINTERS = ("priors", "wanted", "merges", "tallies", "keys", "rows", "kept", "pending", "results")
_SIZES = (
    "row_count",
    "class_count",
    "entries_per_row",
    "slots",
    "labels",
    "extra_count",
    "bins",
    "lanes",
    "wanted_count",
    "merge_count",
)
_SWITCHES = ("background_column", "background_id", "coding", "y_first", "activation", "nms", "agnostic", "multi_label")
JOB = np.dtype(
    [
        *((name, VIEW) for name in VIEWS),
        *((name, "u8") for name in _POINTERS),
        *((name, "i4") for name in _SIZES + _SWITCHES),
        *((name, "f4") for name in ("floor", "conf", "iou")),
        ("variances", "f4", (2,)),
    ],
    align=True,
)

_MAX_SCORES = 2**31 - 2**16  # an entry's number, and a loop's step past it, fit 32 bits
_MAX_BATCH = 65535  # CUDA's limit on a grid's height
_CLASSES_PER_LANE = 16


def program_for(scores: np.dtype[Any], index_size: int, extras: bool) -> Program:
    index = "unsigned short" if index_size == 2 else "int"
    defines = ("SCORE_TYPE", SCORE_TYPES[scores]), ("INDEX_TYPE", index), ("EXTRAS", str(int(extras)))
    return Program("postprocessing/cuda/select.cu", defines)


def extra_count(candidates: Candidates) -> int:
    """Return how many extras a kept row has."""
    if candidates.extras is None:
        return 0
    return 8 if candidates.coding == "rotated" else int(candidates.extras.shape[2])


def slot_width(labels: int, extras: int) -> int:
    """Return the int32 values of a kept row: its box, its labels and, with extras, its row number and those."""
    width = 4 + 2 * labels
    return width + 1 + extras if extras else width


def lanes_per_row(classes: int, row_stride: int, class_stride: int) -> int:
    """Choose how many threads share a row, so that neighbouring threads read neighbouring memory."""
    if 0 < abs(row_stride) < abs(class_stride):
        return 1
    return min(32, 1 << ((classes - 1) // _CLASSES_PER_LANE).bit_length())


def index_bytes(rows: int, classes: int | None) -> int:
    """Return the narrowest index that fits. Class ids that the model gives (`classes` is None) may be any size."""
    return 2 if classes is not None and max(rows, classes) <= 2**16 else 4


def sizes(rows: int, classes: int, selection: Selection, extras: int = 0) -> dict[str, int]:
    return {
        "extra_count": extras,
        "row_count": rows,
        "class_count": classes,
        "entries_per_row": classes if selection.multi_label else 1,
        "slots": min(selection.max_det, rows),
        "labels": min(selection.top_k, classes),
    }


def sizes_and_switches(candidates: Candidates, selection: Selection) -> dict[str, int]:
    """Return the job's integer fields, apart from the lengths of its tables."""
    _check(candidates)
    _, rows, classes = candidates.scores.shape
    background = -1 if candidates.background is None else candidates.background
    return {
        **sizes(rows, classes, selection, extra_count(candidates)),
        "bins": candidates.boxes.shape[2] // 4 if candidates.coding == "distribution" else 1,
        "lanes": lanes_per_row(classes, *candidates.scores.strides[1:]),
        "background_column": background if candidates.class_ids is None and background < classes else -1,
        "background_id": background,
        "coding": get_args(Coding).index(candidates.coding),
        "y_first": candidates.y_first,
        "activation": get_args(Activation).index(candidates.activation),
        "nms": candidates.nms,
        "agnostic": selection.agnostic,
        "multi_label": selection.multi_label,
    }


def merge_table(candidates: Candidates, selection: Selection) -> NDArray[np.int32]:
    """Return a `Merge` for each class id up to the last that is merged."""
    groups = selection.merged if candidates.class_ids is None or candidates.nms else ()
    count = max((group[-1] for group in groups), default=-1) + 1
    table = np.full((count, 2), -1, np.int32)
    table[:, 0] = np.arange(count)
    for group in groups:
        for class_id, following in pairwise([*group, -1]):
            table[class_id] = group[0], following
    return table


def workspace_bytes(batch: int, sizes: dict[str, int], index_size: int) -> dict[str, int]:
    """Size each scratch array for the worst case, so that no candidate is ever cut."""
    rows = batch * sizes["row_count"]
    slots = batch * sizes["slots"]
    entries = sizes["entries_per_row"]
    return {
        "tallies": 8 * batch,
        "keys": 8 * rows * entries,
        "rows": 48 * rows,
        "kept": 2 * index_size * slots * entries,
        "pending": index_size * slots,
        "results": 4 * (batch * HEADER + slots * slot_width(sizes["labels"], sizes["extra_count"])),
    }


def _check(candidates: Candidates) -> None:
    """Refuse what would make a kernel read outside an array, since a GPU would not."""
    scores = candidates.scores
    batch, rows, classes = scores.shape
    if rows * classes > _MAX_SCORES or batch > _MAX_BATCH:
        raise ModelError(f"scores of shape {scores.shape} are too many for the CUDA kernels; use --post-device cpu")
    objectness = scores if candidates.objectness is None else candidates.objectness
    if scores.dtype not in SCORE_TYPES or objectness.dtype != scores.dtype:
        found = " and ".join(sorted({str(scores.dtype), str(objectness.dtype)}))
        raise ModelError(f"scores must be all float32 or all float16, found {found}")
    width = 4 * max(candidates.boxes.shape[-1] // 4, 1) if candidates.coding == "distribution" else 4
    expected: dict[str, list[tuple[int, ...]]] = {
        "boxes": [(batch, rows, width)],
        "objectness": [(batch, rows)],
        "class_ids": [(batch, rows)],
        "counts": [(batch,)],
        "owners": [(batch, rows), (1, rows)],
        "priors": [(rows, 5)],
        "extras": [(batch, rows, 0 if candidates.extras is None else max(candidates.extras.shape[-1], 1))],
    }
    for name, shapes in expected.items():
        array = getattr(candidates, name)
        if array is not None and array.shape not in shapes:
            raise ModelError(f"expected {name} of shape {shapes[0]}, found {array.shape}")
    if candidates.priors is None and candidates.coding in GRID_CODINGS:
        raise ModelError(f"the box coding {candidates.coding!r} needs priors")
    if candidates.extras is None and candidates.coding == "rotated":
        raise ModelError("rotated boxes need angles")
