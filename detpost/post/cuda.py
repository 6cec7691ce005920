"""The CUDA post-processor: two launches, one pinned copy and one wait for each batch."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detpost.core.candidates import Array, Candidates, Kept, Selection
from detpost.gpu.device import Gpu
from detpost.gpu.views import view_of
from detpost.post import cuda_job
from detpost.post.cuda_job import GATE_THREADS, HEADER, JOB, PROGRAMS, SUPPRESS_THREADS, VIEWS


@dataclass(frozen=True)
class _Plan:
    """All that stays the same while the model writes to the same buffers."""

    key: tuple[Any, ...]
    priors: NDArray[np.float32] | None  # held, so that its id stays its own
    job: NDArray[np.void]
    gate_blocks: int
    device_results: Array
    host_results: NDArray[np.int32]  # a row for each image
    labels: int


class CudaSelector:
    """Keeps the contract of `core.candidates` on a card. It owns its buffers, so it serves one call at a time."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._buffers: dict[str, Array] = {}
        self._pinned: NDArray[np.uint8] = np.empty(0, np.uint8)
        self._plan: _Plan | None = None

    def select(self, candidates: Candidates, selection: Selection) -> list[Kept]:
        batch = candidates.scores.shape[0]
        if 0 in candidates.scores.shape:
            return [_unpack(np.zeros(HEADER, np.int32), 1, selection.top_k) for _ in range(batch)]
        # A batch that is interrupted leaves no plan, so the next one starts from cleared tallies.
        plan, self._plan = self._plan, None
        key = _key(candidates, selection)
        if plan is None or plan.key != key:
            plan = self._prepare(key, candidates, selection)
        gpu, program = self._gpu, PROGRAMS[candidates.scores.dtype]
        gpu.launch(program, "gate", (plan.gate_blocks, batch), GATE_THREADS, plan.job)
        gpu.launch(program, "suppress", (batch,), SUPPRESS_THREADS, plan.job)
        gpu.download(plan.host_results, plan.device_results)
        gpu.wait()
        self._plan = plan
        return [_unpack(result, plan.labels, selection.top_k) for result in plan.host_results]

    def _prepare(self, key: tuple[Any, ...], candidates: Candidates, selection: Selection) -> _Plan:
        batch, rows, _ = candidates.scores.shape
        sizes = cuda_job.sizes_and_switches(candidates, selection)
        needs = cuda_job.workspace_bytes(batch, sizes)
        buffers = {name: self._buffer(name, size) for name, size in needs.items()}
        self._gpu.upload(buffers["tallies"], np.zeros(needs["tallies"], np.uint8))
        wanted = sorted({class_id for class_id in selection.classes or () if 0 <= class_id < 2**31})
        for name, values, dtype in (("wanted", wanted, np.int32), ("priors", candidates.priors, np.float32)):
            if values is not None:
                table = np.ascontiguousarray(values, dtype)
                buffers[name] = self._buffer(name, table.nbytes)
                self._gpu.upload(buffers[name], table)

        fields = {
            **sizes,
            **{name: view_of(getattr(candidates, name)) for name in VIEWS},
            **{name: self._gpu.pointer(buffer) for name, buffer in buffers.items()},
            "wanted_count": -1 if selection.classes is None else len(wanted),
            "floor": selection.floor32,
            "conf": selection.conf32,
            "iou": selection.iou,
            "variances": candidates.variances,
        }
        job = np.zeros(1, JOB)
        for name, value in fields.items():
            job[name][0] = value

        if self._pinned.size < needs["results"]:
            self._pinned = self._gpu.pinned(self._buffers["results"].size, np.uint8)
        host_results = self._pinned[: needs["results"]].view(np.int32).reshape(batch, -1)
        gate_blocks = -(-rows * sizes["lanes"] // GATE_THREADS)
        return _Plan(key, candidates.priors, job, gate_blocks, buffers["results"], host_results, sizes["labels"])

    def _buffer(self, name: str, size: int) -> Array:
        held = self._buffers[name].size if name in self._buffers else -1
        if held < size:
            self._buffers.pop(name, None)
            # Room to spare, so that a row count that creeps up does not allocate each time.
            self._buffers[name] = self._gpu.empty(max(size, held * 3 // 2, 1), np.uint8)
        return self._buffers[name][:size]


def _key(c: Candidates, selection: Selection) -> tuple[Any, ...]:
    arrays = (c.boxes, c.scores, c.objectness, c.class_ids, c.counts, c.owners)
    places = [None if a is None else (a.data.ptr, a.shape, a.strides, a.dtype) for a in arrays]
    return places, id(c.priors), c.variances, c.coding, c.activation, c.background, c.nms, selection


def _unpack(result: NDArray[np.int32], labels: int, top_k: int) -> Kept:
    count, capped, invalid = result[:HEADER].tolist()
    width = 4 + 2 * labels
    slots = result[HEADER : HEADER + count * width].reshape(count, width)
    floats = slots.view(np.float32)
    class_ids, scores = slots[:, 4 : 4 + labels].copy(), floats[:, 4 + labels :].copy()
    if labels < top_k:  # the model has fewer classes than that
        class_ids = np.hstack([class_ids, np.full((count, top_k - labels), -1, np.int32)])
        scores = np.hstack([scores, np.zeros((count, top_k - labels), np.float32)])
    return Kept(floats[:, :4].copy(), class_ids, scores, bool(capped), invalid)
