"""The CUDA post-processor: two launches, one pinned copy and one wait for each batch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import inf
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detpost.core.candidates import Array, Candidates, Kept, Selection
from detpost.errors import log
from detpost.gpu.buffers import Buffers
from detpost.gpu.device import Gpu
from detpost.gpu.kernels import Program
from detpost.gpu.views import view_of
from detpost.postprocessing.cpu.select import select_on_cpu
from detpost.postprocessing.cuda import structs
from detpost.postprocessing.cuda.structs import GATE_THREADS, HEADER, JOB, SUPPRESS_THREADS, VIEWS


@dataclass(frozen=True)
class DeviceResults:
    """Where the kernels leave the kept rows."""

    on_gpu: Array
    shape: tuple[int, int]  # as int32, with a row for each image
    labels: int
    extras: int
    top_k: int

    def download(self, gpu: Gpu, buffers: Buffers, name: str = "kept rows") -> NDArray[np.int32]:
        rows = buffers.pinned(name, self.shape, np.int32)
        gpu.download(rows, self.on_gpu)
        return rows

    def unpack(self, rows: NDArray[np.int32]) -> list[Kept]:
        return [_unpack(row, self.labels, self.extras, self.top_k) for row in rows]


@dataclass(frozen=True)
class _Launch:
    """All that stays the same while the model writes to the same buffers."""

    key: tuple[Any, ...]
    priors: NDArray[np.float32] | None  # held, so that its id stays its own
    program: Program
    job: NDArray[np.void]
    gate_blocks: int
    results: DeviceResults


class CudaSelector:
    """Keeps the contract of `core.candidates` on a GPU. It owns its buffers, so it serves one call at a time."""

    def __init__(self, gpu: Gpu, on_shortage: Callable[[int, int], None] | None = None) -> None:
        """`on_shortage` gets the bytes needed and available, the first time that the CPU has to stand in."""
        self._gpu = gpu
        self._on_shortage = on_shortage
        self._buffers: dict[str, Array] = {}
        self._host = Buffers(gpu)
        self._launch: _Launch | None = None
        self._refused_bytes = inf

    def select(self, candidates: Candidates, selection: Selection) -> list[Kept]:
        results = self.queue(candidates, selection)
        if results is None:
            return self.select_on_host(candidates, selection)
        rows = results.download(self._gpu, self._host)
        self._gpu.wait()
        kept = results.unpack(rows)
        if selection.widened is None or not any(image.capped for image in kept):
            return kept
        wider = self.select(candidates, selection.widened)
        return [wide if narrow.capped else narrow for narrow, wide in zip(kept, wider, strict=True)]

    def queue(self, candidates: Candidates, selection: Selection) -> DeviceResults | None:
        """Launch the kernels for one pass; the caller sees to `selection.widened`.

        Without rows or workspace, return None: that is work for `select_on_host`.
        """
        if 0 in candidates.scores.shape:
            return None
        # A batch that is interrupted leaves no launch, so the next one starts from cleared tallies.
        launch = self._launch
        self._launch = None
        key = _key(candidates, selection)
        if launch is None or launch.key != key:
            launch = self._prepare(key, candidates, selection)
        if launch is None:
            return None
        batch = launch.results.shape[0]
        self._gpu.launch(launch.program, "gate", (launch.gate_blocks, batch), GATE_THREADS, launch.job)
        self._gpu.launch(launch.program, "suppress", (batch,), SUPPRESS_THREADS, launch.job)
        self._launch = launch
        return launch.results

    def select_on_host(self, candidates: Candidates, selection: Selection) -> list[Kept]:
        """Select on the CPU, which needs no workspace and gives the same result."""
        if 0 in candidates.scores.shape:
            self._gpu.wait()  # callers count on their queued work being done
            nothing = np.zeros(HEADER, np.int32)
            extras = structs.extra_count(candidates)
            return [_unpack(nothing, 1, extras, selection.top_k) for _ in range(candidates.scores.shape[0])]
        views = {name: getattr(candidates, name) for name in VIEWS}
        arrays = {name: self._gpu.fetch(view) for name, view in views.items() if view is not None}
        if "owners" in arrays:
            arrays["owners"] = np.broadcast_to(arrays["owners"], arrays["scores"].shape[:2])
        return select_on_cpu(replace(candidates, **arrays), selection)  # type: ignore[arg-type]

    def _workspace(self, needs: dict[str, int]) -> dict[str, Array] | None:
        total = sum(needs.values())
        if total >= self._refused_bytes:
            return None
        try:
            return {name: self._buffer(name, size) for name, size in needs.items()}
        except MemoryError:
            self._buffers.clear()
        self._gpu.release()
        if self._refused_bytes == inf:
            available = self._gpu.memory()[0]
            if self._on_shortage is not None:
                self._on_shortage(total, available)
            log.warning(
                "low GPU memory: need %.1f MiB of kernel workspace, available %.1f MiB; "
                "selecting boxes on the CPU, which is slower and gives the same result",
                max(total / 2**20, 0.1),
                available / 2**20,
            )
        self._refused_bytes = total
        return None

    def _prepare(self, key: tuple[Any, ...], candidates: Candidates, selection: Selection) -> _Launch | None:
        batch, rows, classes = candidates.scores.shape
        sizes = structs.sizes_and_switches(candidates, selection)
        index_size = structs.index_bytes(rows, classes if candidates.class_ids is None else None)
        needs = structs.workspace_bytes(batch, sizes, index_size)
        wanted = [class_id for class_id in selection.wanted or () if 0 <= class_id < 2**31]
        tables: dict[str, NDArray[Any]] = {"tallies": np.zeros(needs["tallies"], np.uint8)}
        tables["wanted"] = np.array(wanted, np.int32)
        tables["merges"] = structs.merge_table(candidates, selection)
        if candidates.priors is not None:
            tables["priors"] = np.ascontiguousarray(candidates.priors, np.float32)
        buffers = self._workspace(needs | {name: table.nbytes for name, table in tables.items()})
        if buffers is None:
            return None
        for name, table in tables.items():
            self._gpu.upload(buffers[name], table)

        fields = {
            **sizes,
            **{name: view_of(getattr(candidates, name)) for name in VIEWS},
            **{name: self._gpu.pointer(buffer) for name, buffer in buffers.items()},
            "wanted_count": -1 if selection.classes is None else len(wanted),
            "merge_count": len(tables["merges"]),
            "floor": selection.floor32,
            "conf": selection.conf32,
            "iou": selection.iou,
            "variances": candidates.variances,
        }
        job = np.zeros(1, JOB)
        for name, value in fields.items():
            job[name][0] = value

        gate_blocks = -(-rows * sizes["lanes"] // GATE_THREADS)
        program = structs.program_for(candidates.scores.dtype, index_size, candidates.extras is not None)
        shape = batch, needs["results"] // 4 // batch
        results = DeviceResults(buffers["results"], shape, sizes["labels"], sizes["extra_count"], selection.top_k)
        return _Launch(key, candidates.priors, program, job, gate_blocks, results)

    def _buffer(self, name: str, size: int) -> Array:
        held = self._buffers[name].size if name in self._buffers else -1
        if held < size:
            self._buffers.pop(name, None)
            # Room to spare, so that a row count that creeps up does not allocate each time.
            self._buffers[name] = self._gpu.empty(max(size, held * 3 // 2, 1), np.uint8)
        return self._buffers[name][:size]


def _key(candidates: Candidates, selection: Selection) -> tuple[Any, ...]:
    arrays = [getattr(candidates, name) for name in VIEWS]
    places = [None if array is None else (array.data.ptr, array.shape, array.strides, array.dtype) for array in arrays]
    boxes = id(candidates.priors), candidates.variances, candidates.coding, candidates.y_first
    return places, boxes, candidates.activation, candidates.background, candidates.nms, selection


def _unpack(result: NDArray[np.int32], labels: int, extras: int, top_k: int) -> Kept:
    count, capped, invalid = result[:HEADER].tolist()
    width = structs.slot_width(labels, extras)
    end = 4 + 2 * labels
    slots = result[HEADER : HEADER + count * width].reshape(count, width)
    floats = slots.view(np.float32)
    class_ids = slots[:, 4 : 4 + labels].copy()
    scores = floats[:, 4 + labels : end].copy()
    if labels < top_k:  # the model has fewer classes than that
        class_ids = np.hstack([class_ids, np.full((count, top_k - labels), -1, np.int32)])
        scores = np.hstack([scores, np.zeros((count, top_k - labels), np.float32)])
    gathered = (slots[:, end].astype(np.intp), floats[:, end + 1 :].copy()) if extras else (None, None)
    return Kept(floats[:, :4].copy(), class_ids, scores, bool(capped), invalid, *gathered)
