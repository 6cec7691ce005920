"""Proves on a GPU that the kernels give what the CPU gives, before any result depends on them."""

import hashlib
import sys
from collections.abc import Iterator
from dataclasses import fields, replace

import numpy as np

from detpost.core import cache
from detpost.core.candidates import Array, Candidates, Kept, Selection
from detpost.core.placement import Placement
from detpost.core.signature import ImagePort
from detpost.detector.cuda import staging
from detpost.detector.engine import Prepared
from detpost.errors import DeviceError, KernelError
from detpost.gpu.buffers import Buffers
from detpost.gpu.device import Gpu, open_gpu
from detpost.gpu.kernels import OPTIONS
from detpost.model.card import Input
from detpost.model.preprocess import place, write_input
from detpost.ops import cpu, cuda
from detpost.postprocessing.cpu.select import select_on_cpu
from detpost.postprocessing.cuda import masks
from detpost.postprocessing.cuda.select import CudaSelector
from detpost.postprocessing.cuda.structs import SCORE_TYPES, VIEWS, program_for
from detpost.postprocessing.shapes import with_shapes

_CACHE_KIND = "selftest"


def open_checked(index: int) -> Gpu:
    try:
        gpu = open_gpu(index)
    except DeviceError as error:
        raise KernelError(str(error)) from error
    ensure_checked(gpu)
    return gpu


def ensure_checked(gpu: Gpu, shapes: bool = False) -> None:
    """Check once for each kind of GPU, state of the kernels and CuPy. Only a pass is remembered."""
    programs = program_for(np.dtype(np.float32), 4, shapes), masks.PROGRAM if shapes else staging.PROGRAM
    sources = "".join(program.source() for program in programs)
    key = [gpu.name, hashlib.sha256(sources.encode()).hexdigest(), OPTIONS, _cupy_version()]
    if cache.recall(_CACHE_KIND, key) is not True:
        if shapes:
            check_shapes(gpu)
        else:
            check_kernels(gpu)
        cache.remember(_CACHE_KIND, key, True)


def check_kernels(gpu: Gpu) -> None:
    """Raise KernelError unless the kernels run and match the CPU exactly. Running out of memory is not that."""
    _check(gpu, _cases())
    _check_preprocessing(gpu)


def check_shapes(gpu: Gpu) -> None:
    """Likewise for the kernels that only models with shapes need."""
    _check(gpu, _cases_with_shapes())


def _check(gpu: Gpu, cases: Iterator[tuple[str, Candidates, Selection]]) -> None:
    selector = CudaSelector(gpu)
    tracer = masks.CudaTracer(gpu)
    for name, candidates, selection in cases:
        placements = [Placement((150, 90), (64, 64), (64, 38), (0, 13))] * len(candidates.scores)
        try:
            on_gpu = _on_gpu(gpu, candidates)
            found = with_shapes(on_gpu, selector.select(on_gpu, selection), placements, "input", tracer)
        except KernelError:
            raise
        except DeviceError as error:
            raise KernelError(str(error)) from error
        except RuntimeError as error:  # CuPy's driver and runtime errors
            if "out of memory" in str(error):
                raise
            raise _failure(gpu, name, str(error)) from error
        wanted = with_shapes(candidates, select_on_cpu(candidates, selection), placements, "input")
        differs = difference(found, wanted)
        if differs:
            raise _failure(gpu, name, differs)


def _check_preprocessing(gpu: Gpu) -> None:
    spec = Input(size=32, divide=1)
    port = ImagePort("images", "float32", True, False, None, 3, 32, 32)
    pixels = np.random.default_rng(0).integers(0, 256, (30, 45, 3), np.uint8)
    image = Prepared(pixels, place(spec, (45, 30)))
    wanted = np.empty((3, 32, 32), np.float32)
    write_input(wanted, pixels, image.placement, spec, port)
    stager = staging.Stager(Buffers(gpu), spec, port)
    found = gpu.pinned(wanted.shape, np.float32)
    with stager.staged([image]) as slot:
        gpu.download(found, stager.tensor(slot, 1, (32, 32)))
        gpu.wait()
    error = np.abs(found - wanted).max()
    if error > 1 or np.isnan(error):
        raise _failure(gpu, "preprocessing", f"a pixel is off by {error:.0f} grey levels")


def check_operations(gpu: Gpu) -> None:
    """Raise KernelError unless the kernels of `detpost.ops` match NumPy, on floats and on every width of integer."""
    rng = np.random.default_rng(0)
    for dtype in map(np.dtype, ("f4", "f2", "i8", "i4", "i2", "i1", "u1")):
        lowest = 0 if dtype.kind == "u" else -60
        values = rng.integers(lowest, 60, (9, 70)).astype(dtype)
        labels = rng.integers(0, 70, 9)
        on_gpu = _uploaded(gpu, values)
        counts = gpu.zeros(4, np.uint64)
        cuda.count(gpu, on_gpu[:4], on_gpu[4:8], None, counts)
        results = {
            "argmax": (cuda.argmax(gpu, on_gpu, 1), cpu.argmax(values, 1)),
            "top_k": (cuda.top_k(gpu, on_gpu, 3)[1], cpu.top_k(values, 3)[1]),
            "top_k by sorting": (cuda.top_k(gpu, on_gpu, 20)[1], cpu.top_k(values, 20)[1]),
            "accuracy": (cuda.accuracy(gpu, on_gpu, _uploaded(gpu, labels), 30), cpu.accuracy(values, labels, 30)),
            "counts": (counts, cpu.count(values[:4], values[4:8], None)),
        }
        for name, (found, wanted) in results.items():
            if not np.array_equal(gpu.fetch(found), wanted):
                raise _failure(gpu, f"{name} of {dtype}", "the result is not NumPy's")


def difference(on_gpu: list[Kept], on_cpu: list[Kept]) -> str | None:
    """Describe the first thing in which two results differ."""
    for image, (found, wanted) in enumerate(zip(on_gpu, on_cpu, strict=True)):
        if len(found.boxes) != len(wanted.boxes):
            return f"image {image} has {len(found.boxes)} boxes, on the CPU {len(wanted.boxes)}"
        expected = _flat(wanted)
        for name, values in _flat(found).items():
            wrong = np.flatnonzero(values != expected[name])
            if len(wrong):
                first = wrong[0]
                return f"image {image} has {values[first]!s:.40} in {name}, on the CPU {expected[name][first]!s:.40}"
    return None


def _flat(kept: Kept) -> dict[str, Array]:
    values = {field.name: getattr(kept, field.name) for field in fields(Kept) if field.name != "shapes"}
    values |= {name: getattr(shapes, "counts", shapes) for name, shapes in kept.shapes.items()}
    return {name: np.ravel(value) for name, value in values.items()}


def _failure(gpu: Gpu, case: str, what: str) -> KernelError:
    message = f"the kernels failed their self-test on {gpu.name} ({case}: {what}); use --post-device cpu"
    return KernelError(message, code="self-test")


def _cupy_version() -> str | None:
    return getattr(sys.modules.get("cupy"), "__version__", None)  # a Gpu has imported it


def _cases() -> Iterator[tuple[str, Candidates, Selection]]:
    rng = np.random.default_rng(0)
    for dtype in SCORE_TYPES:
        # Coarse values give tied scores, and overlaps exactly at the threshold.
        grid = (rng.integers(1, 12, (2, 600, 4)) * 4).astype(dtype)
        by_class = (np.round(rng.random((2, 5, 600)) ** 4 * 64) / 64).astype(dtype)
        by_class[0, 1, 7] = np.nan
        dense = Candidates(grid, by_class.transpose(0, 2, 1))
        yield f"{dtype} scores", dense, Selection(conf=0.25, floor=0.125, iou=0.5, max_det=40)

        boxes = rng.uniform(8, 48, (1, 70, 4)).astype(dtype)
        logits = rng.normal(-3, 2, (1, 70, 40)).astype(dtype)
        weighed = Candidates(boxes, logits, objectness=rng.normal(1, 2, (1, 70)).astype(dtype), activation="sigmoid")
        yield f"{dtype} sigmoid", weighed, Selection(conf=0.5, floor=0.5, multi_label=True, merged=((2, 7, 30),))

        queries = Candidates(boxes, logits, activation="softmax", background=39, nms=False)
        yield f"{dtype} softmax", queries, Selection()

        # Class ids from the model need the kernels with 32-bit indices.
        class_ids = rng.integers(0, 3, (2, 600)) * 40_000
        counts = np.array([600, 200], np.int32)
        labelled = Candidates(grid.astype(np.int32), by_class[:, 1, :, None], class_ids=class_ids, counts=counts)
        yield f"{dtype} scores with integer boxes and class ids", labelled, Selection(max_det=40)


def _cases_with_shapes() -> Iterator[tuple[str, Candidates, Selection]]:
    rng = np.random.default_rng(0)
    for dtype in SCORE_TYPES:
        boxes = rng.uniform(8, 48, (2, 200, 4)).astype(dtype)
        scores = rng.random((2, 200, 3)).astype(dtype)
        extras = rng.normal(size=(2, 200, 5)).astype(dtype)
        prototypes = rng.normal(size=(2, 5, 16, 16)).astype(dtype)
        turned = Candidates(boxes, scores, coding="rotated", shape="rotated", extras=extras[..., :1])
        yield f"{dtype} rotated boxes", turned, Selection(max_det=40)
        masked = Candidates(boxes, scores, shape="masks", extras=extras, prototypes=prototypes)
        yield f"{dtype} masks", masked, Selection(max_det=8)


def _uploaded(gpu: Gpu, array: Array) -> Array:
    if array.ndim == 3 and array.transpose(0, 2, 1).flags.c_contiguous and not array.flags.c_contiguous:
        return _uploaded(gpu, array.transpose(0, 2, 1)).transpose(0, 2, 1)
    memory = gpu.empty(array.shape, array.dtype)
    gpu.upload(memory, np.ascontiguousarray(array))
    return memory


def _on_gpu(gpu: Gpu, candidates: Candidates) -> Candidates:
    arrays = {name: getattr(candidates, name) for name in (*VIEWS, "prototypes")}
    return replace(candidates, **{name: _uploaded(gpu, array) for name, array in arrays.items() if array is not None})
