"""Post-processing of raw outputs that the caller already has."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from threading import Lock
from typing import Any

import numpy as np

from detpost.core.candidates import Array, Candidates, Kept, Selection
from detpost.core.detections import Detections
from detpost.core.labels import class_ids_for, names_from_value, sharing_a_name
from detpost.core.text import counted, first_few
from detpost.errors import DeviceError, UsageError, log
from detpost.model import catalog
from detpost.model.card import Output
from detpost.model.identify.readings import Reading, readings
from detpost.model.layouts import read_candidates
from detpost.post.cpu.select import select_on_cpu
from detpost.post.finish import HIGHEST_SCORE, in_model_units, merge_repeats
from detpost.settings import DEFAULT_IOU, Settings, Size, parse_size


def postprocess(
    raw: Array | Sequence[Array] | Mapping[str, Array],
    layout: str = "yolov8",
    conf: float = 0.25,
    iou: float = 0.45,
    *,
    max_det: int = 300,
    top_k: int = 5,
    classes: str | int | Sequence[str | int] | None = None,
    agnostic_nms: bool = False,
    multi_label: bool = False,
    names: Sequence[str] | Mapping[int, str] | None = None,
    imgsz: Size | None = None,
) -> list[Detections]:
    """Turn a model's outputs into one Detections per image, in the report's order, unclipped.

    `raw` is an array, a list of arrays or a dictionary by output name. CuPy arrays are read in place, on their GPU.
    Boxes are in pixels of the model's input. Layouts that give fractions (DETR) or lie on a grid (YOLOX) need
    `imgsz` for that; without it, fractions stay fractions.
    """
    arrays = _by_name(raw)
    size_wh = None if imgsz is None else parse_size(imgsz)
    reading = _reading(layout, tuple((name, tuple(array.shape)) for name, array in arrays.items()), size_wh)
    labels = {} if names is None else dict(enumerate(names_from_value(names)))
    if labels and reading.classes not in (None, len(labels), len(labels) + (reading.output.background != "none")):
        raise UsageError(f"there are {len(labels)} names, but the scores have {reading.classes} classes")
    if reading.output.background == "first" and reading.classes == len(labels) + 1:
        labels = {class_id + 1: name for class_id, name in labels.items()}
    selection = _selection(conf, iou, max_det, top_k, agnostic_nms, multi_label)
    if merged := sharing_a_name(labels):
        selection = replace(selection, merged=merged)
    if classes is not None:
        selection = replace(selection, classes=class_ids_for(classes, labels, reading.classes))

    first = next(iter(arrays.values()))
    if isinstance(first, np.ndarray):
        rows = select_on_cpu(
            read_candidates(reading.output, arrays, size_wh, _batch(reading.output, arrays)), selection
        )
    else:
        rows = _on_gpu(first.device.id)(reading.output, arrays, size_wh, selection)
    results = []
    for kept in rows:
        if len(kept.scores) and (best := kept.scores[0, 0]) > HIGHEST_SCORE:
            log.warning("read as %s, the outputs hold a score of %.3g, outside 0..1; check the layout", layout, best)
        found = in_model_units(kept if reading.classes else merge_repeats(kept, selection), labels)
        if size_wh and reading.output.units == "fraction":
            found = found.with_boxes(found.boxes * np.array(size_wh * 2, np.float32))
        warn_of_losses(found, selection)
        results.append(found.in_report_order())
    return results


def selection_for(
    settings: Settings, names: Mapping[int, str], classes: int | None, card_conf: float | None = None
) -> Selection:
    wanted = None if settings.classes is None else class_ids_for(settings.classes, names, classes)
    return Selection(
        *settings.thresholds(card_conf),
        DEFAULT_IOU if settings.iou is None else float(settings.iou),
        int(settings.max_det),
        int(settings.top_k),
        wanted,
        bool(settings.agnostic_nms),
        bool(settings.multi_label),
        sharing_a_name(names),
    )


def merge_notice(selection: Selection, names: Mapping[int, str]) -> str | None:
    if not selection.merged:
        return None
    groups = [f"{names[group[0]]} ({first_few(list(map(str, group)))})" for group in selection.merged]
    return f"classes that share a name count as one, under the first id: {first_few(groups)}"


def warn_of_losses(found: Detections, selection: Selection) -> None:
    if found.capped:
        log.warning("--max-det %d cut boxes off; raise it to keep them", selection.max_det)
    if found.invalid:
        log.warning("%s of the model's output held NaN or infinity", counted(found.invalid, "row"))


@lru_cache(maxsize=16)
def _selection(conf: float, iou: float, max_det: int, top_k: int, agnostic_nms: bool, multi_label: bool) -> Selection:
    settings = Settings(conf, conf, iou, max_det, top_k, agnostic_nms=agnostic_nms, multi_label=multi_label)
    return selection_for(settings, {}, None)


def _by_name(raw: Any) -> dict[str, Array]:
    if isinstance(raw, np.ndarray) and raw.dtype.kind == "f":
        return {"#0": raw}
    many = isinstance(raw, list | tuple)
    arrays = (
        dict(raw) if isinstance(raw, Mapping) else {f"#{i}": array for i, array in enumerate(raw if many else [raw])}
    )
    for name, array in arrays.items():
        if not hasattr(array, "strides") or array.dtype.kind not in "fiu":
            raise UsageError(f"expected NumPy or CuPy arrays of numbers, but output {name} is {type(array).__name__}")
    if len({isinstance(array, np.ndarray) for array in arrays.values()}) != 1:
        raise UsageError("expected at least one array, and all of them on one device")
    return arrays


@lru_cache(maxsize=64)
def _reading(layout: str, shapes: tuple[tuple[str, tuple[int, ...]], ...], size_wh: tuple[int, int] | None) -> Reading:
    """Choose a reading by shapes and names alone, so that a model is never read in two ways."""
    family = catalog.family(layout)
    found = list(readings(family, {}, dict(shapes), size_wh))
    if not found:
        wanted = "; ".join(f"{t['axes']} with {', '.join(t['columns'])}" for t in family.table["output"]["tensors"])
        raise UsageError(f"the {family.name} layout expects {wanted}, but the shapes are {[s for _, s in shapes]}")
    return max(
        found,
        key=lambda reading: (len(reading.claimed), reading.named_as_usual, not reading.sideways, -reading.detours),
    )


def _batch(output: Output, arrays: Mapping[str, Array]) -> int | None:
    """Return the batch size of a list of rows that carry their image's number."""
    if "owners" not in output.roles:
        return None
    candidates: Candidates = read_candidates(output, arrays, None)
    assert candidates.owners is not None
    return int(candidates.owners.max(initial=0).clip(0, 4095)) + 1


@cache
def _on_gpu(index: int) -> Callable[[Output, Mapping[str, Array], tuple[int, int] | None, Selection], list[Kept]]:
    from detpost.gpu.device import open_gpu
    from detpost.post.cuda.select import CudaSelector
    from detpost.runtime.binding import Buffers

    gpu, lock = open_gpu(index), Lock()
    selector, buffers = CudaSelector(gpu), Buffers(gpu)

    def select(
        output: Output, arrays: Mapping[str, Array], size_wh: tuple[int, int] | None, selection: Selection
    ) -> list[Kept]:
        if "owners" in output.roles:
            raise DeviceError("rows with image numbers are few and of unknown batch size; pass them as NumPy arrays")
        with lock:
            gpu.follow_current_stream()
            return selector.select(read_candidates(output, arrays, size_wh, join=buffers.join), selection)

    return select
