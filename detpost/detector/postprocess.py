"""Post-processing of raw outputs that the caller already has."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from threading import Lock
from typing import Any

import numpy as np

from detpost.core.candidates import Array, Candidates, Kept, Selection
from detpost.core.detections import Detections
from detpost.core.labels import class_ids_for, names_from_value, sharing_a_name, thresholds_for
from detpost.core.placement import Placement
from detpost.detector.forms import OutputForm, Request, form_by_shapes, form_by_values, misfit
from detpost.detector.selection import selection_for, warn_of_losses
from detpost.errors import DeviceError, UsageError, log
from detpost.model.card import Output
from detpost.model.identify.readings import Reading
from detpost.model.layouts import read_candidates
from detpost.postprocessing.cpu.masks import trace_on_cpu
from detpost.postprocessing.cpu.select import select_on_cpu
from detpost.postprocessing.finish import HIGHEST_SCORE, in_model_units, merge_repeats, with_passing_labels
from detpost.postprocessing.shapes import with_shapes
from detpost.postprocessing.windows import Tracer
from detpost.settings import DEFAULT_CONF, DEFAULT_IOU, Classes, Conf, Settings, Size, parse_conf, parse_size
from detpost.shapes.table import SHAPES

_PROTOTYPE_STRIDE = 4


def postprocess(
    raw: Array | Sequence[Array] | Mapping[str, Array],
    layout: str = "yolov8",
    conf: Conf = DEFAULT_CONF,
    iou: float = DEFAULT_IOU,
    *,
    max_det: int | None = None,
    top_k: int = Settings.top_k,
    classes: Classes = None,
    agnostic_nms: bool = False,
    multi_label: bool = False,
    names: Sequence[str] | Mapping[int, str] | None = None,
    imgsz: Size | None = None,
    kpt_shape: tuple[int, int] | None = None,
    no_shapes: bool = False,
) -> list[Detections]:
    """Turn a model's outputs into one Detections per image, in the report's order, unclipped.

    `raw` is an array, a list of arrays or a dictionary by output name. CuPy arrays are read in place, on their GPU.
    Boxes are in pixels of the model's input. Layouts that give fractions (DETR) or lie on a grid (YOLOX) need
    `imgsz` for that; without it, fractions stay fractions. Masks have that size, or four times their prototypes'.
    Masks are recognised by their prototypes. A layout that ends in -obb has rotated boxes, and `kpt_shape`, such as
    (17, 3), states keypoints; without these, they are recognised by the values, which takes longer.
    """
    arrays = _by_name(raw)
    size_wh = None if imgsz is None else parse_size(imgsz)
    shapes = tuple((name, tuple(array.shape)) for name, array in arrays.items())
    request = Request(layout, shapes, size_wh, None if kpt_shape is None else tuple(kpt_shape))
    given_names = {} if names is None else dict(enumerate(names_from_value(names)))
    plain_conf, class_confs = (conf, []) if isinstance(conf, float) else parse_conf(conf)
    if plain_conf is None:
        plain_conf = DEFAULT_CONF
    plain = _selection(plain_conf, iou, max_det, top_k, agnostic_nms, multi_label)

    def read(form: OutputForm) -> list[Detections]:
        labels = _labels(given_names, form.reading)
        selection = _with_classes(plain, labels, form.reading.classes, classes, class_confs)
        if no_shapes:
            form = form._replace(shape=None)
        return [_detections(kept, form, labels, selection) for kept in _select(form, arrays, size_wh, selection)]

    form = _first_form(request, arrays, given_names)
    results = read(form)
    best = _best_score(results)
    if best > HIGHEST_SCORE and form.shape is None:  # keypoints or angles may have been taken for scores
        form = form_by_values(request, arrays) or form
        results = read(form)
        best = _best_score(results)
    if best > HIGHEST_SCORE:
        log.warning("read as %s, the outputs hold a score of %.3g, outside 0..1; check the layout", layout, best)
    if size_wh and form.reading.output.units == "fraction":
        results = [_scaled(found, size_wh) for found in results]
    for found in results:
        warn_of_losses(found)
    return [found.in_report_order() for found in results]


def _first_form(request: Request, arrays: Mapping[str, Array], names: Mapping[int, str]) -> OutputForm:
    """Choose how to read the outputs by their shapes, or by their values if the shapes or names do not fit."""
    form = form_by_shapes(request)
    if form is None or not _names_fit(names, form.reading):
        form = form_by_values(request, arrays) or form
    if form is None:
        raise misfit(request)
    return form


def _with_classes(
    selection: Selection,
    labels: Mapping[int, str],
    class_count: int | None,
    wanted: Classes,
    class_confs: list[tuple[str | int, float]],
) -> Selection:
    merged = sharing_a_name(labels)
    if merged:
        selection = replace(selection, merged=merged)
    if wanted is not None:
        selection = replace(selection, classes=class_ids_for(wanted, labels, class_count))
    if class_confs:
        selection = selection.with_thresholds(thresholds_for(class_confs, labels, class_count))
    return selection


def _detections(kept: Kept, form: OutputForm, labels: Mapping[int, str], selection: Selection) -> Detections:
    if not form.reading.classes:
        kept = merge_repeats(kept, selection)
    found = in_model_units(kept, labels)
    if not selection.by_class:
        return found
    return with_passing_labels(found[selection.above(found.scores, found.class_ids)], selection)


def _best_score(results: list[Detections]) -> float:
    return max([found.top_scores[0, 0] for found in results if len(found.boxes)], default=0)


def _names_fit(names: Mapping[int, str], reading: Reading) -> bool:
    return not names or reading.classes in (None, len(names), len(names) + (reading.output.background != "none"))


def _labels(names: dict[int, str], reading: Reading) -> dict[int, str]:
    if not _names_fit(names, reading):
        raise UsageError(f"there are {len(names)} names, but the scores have {reading.classes} classes")
    if reading.output.background == "first" and reading.classes == len(names) + 1:
        return {class_id + 1: name for class_id, name in names.items()}
    return names


def _select(
    form: OutputForm, arrays: Mapping[str, Array], size_wh: tuple[int, int] | None, selection: Selection
) -> list[Kept]:
    first = next(iter(arrays.values()))
    output = form.reading.output
    if not isinstance(first, np.ndarray):
        return _on_gpu(first.device.id)(form, arrays, size_wh, selection)
    candidates = read_candidates(output, arrays, size_wh, _batch(output, arrays), shape=form.shape)
    return _shaped(form, candidates, select_on_cpu(candidates, selection), size_wh)


def _shaped(
    form: OutputForm,
    candidates: Candidates,
    kept: list[Kept],
    size_wh: tuple[int, int] | None,
    trace: Tracer = trace_on_cpu,
) -> list[Kept]:
    if form.shape is None:
        return kept
    down, across = (1, 1) if candidates.prototypes is None else candidates.prototypes.shape[2:]
    size_wh = size_wh or (_PROTOTYPE_STRIDE * across, _PROTOTYPE_STRIDE * down)
    placements = [Placement(size_wh, size_wh, size_wh)] * len(kept)
    return with_shapes(candidates, kept, placements, form.reading.output.units, trace)


def _scaled(found: Detections, size_wh: tuple[int, int]) -> Detections:
    kinds = [SHAPES[name] for name in found.shapes]
    scaled = {kind.name: kind.transform(found.shapes[kind.name], size_wh, (0, 0)) for kind in kinds if kind.decoding}
    return found.with_boxes(found.boxes * np.array(size_wh * 2, np.float32)).with_shapes(**scaled)


@lru_cache(maxsize=16)
def _selection(
    conf: float, iou: float, max_det: int | None, top_k: int, agnostic_nms: bool, multi_label: bool
) -> Selection:
    settings = Settings(
        conf=conf, floor=conf, iou=iou, max_det=max_det, top_k=top_k, agnostic_nms=agnostic_nms, multi_label=multi_label
    )
    return selection_for(settings, {}, None)


def _by_name(raw: Any) -> dict[str, Array]:
    if isinstance(raw, np.ndarray) and raw.dtype.kind == "f":
        return {"#0": raw}
    if isinstance(raw, Mapping):
        arrays = dict(raw)
    elif isinstance(raw, list | tuple):
        arrays = {f"#{index}": array for index, array in enumerate(raw)}
    else:
        arrays = {"#0": raw}
    for name, array in arrays.items():
        if not hasattr(array, "strides") or array.dtype.kind not in "fiu":
            raise UsageError(f"expected NumPy or CuPy arrays of numbers, but output {name} is {type(array).__name__}")
    if len({isinstance(array, np.ndarray) for array in arrays.values()}) != 1:
        raise UsageError("expected at least one array, and all of them on one device")
    return arrays


def _batch(output: Output, arrays: Mapping[str, Array]) -> int | None:
    """Return the batch size of a list of rows that carry their image's number."""
    if "owners" not in output.roles:
        return None
    candidates: Candidates = read_candidates(output, arrays, None)
    assert candidates.owners is not None
    return int(candidates.owners.max(initial=0).clip(0, 4095)) + 1


@cache
def _on_gpu(index: int) -> Callable[[OutputForm, Mapping[str, Array], tuple[int, int] | None, Selection], list[Kept]]:
    from detpost.gpu.buffers import Buffers
    from detpost.gpu.device import open_gpu
    from detpost.postprocessing.cuda.masks import CudaTracer
    from detpost.postprocessing.cuda.select import CudaSelector

    gpu = open_gpu(index)
    lock = Lock()
    selector = CudaSelector(gpu)
    tracer = CudaTracer(gpu)
    buffers = Buffers(gpu)

    def select(
        form: OutputForm, arrays: Mapping[str, Array], size_wh: tuple[int, int] | None, selection: Selection
    ) -> list[Kept]:
        output = form.reading.output
        if "owners" in output.roles:
            raise DeviceError("rows with image numbers are few and of unknown batch size; pass them as NumPy arrays")
        with lock:
            gpu.follow_current_stream()
            candidates = read_candidates(output, arrays, size_wh, None, buffers.join, form.shape)
            if candidates.row_masks is not None and candidates.row_masks.size:
                candidates = replace(candidates, row_masks=gpu.fetch(candidates.row_masks))
            return _shaped(form, candidates, selector.select(candidates, selection), size_wh, tracer)

    return select
