"""The engine whose images are prepared and post-processed on a GPU."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from threading import Lock
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detpost.arrays import Pixels
from detpost.core.candidates import Array, Candidates, Kept, Selection
from detpost.core.signature import ImagePort
from detpost.detector.cuda.graphs import Case, Graphs
from detpost.detector.cuda.staging import SLOTS, Slot, Stager, slot_bytes
from detpost.detector.engine import Engine, Prepared, extra_feeds, fill_batch, prepare_for_upload
from detpost.gpu.buffers import Buffers
from detpost.gpu.device import Gpu
from detpost.gpu.threads import GpuResource, on_own_gpu
from detpost.model.card import Card
from detpost.model.layouts import read_candidates
from detpost.postprocessing.cuda import structs
from detpost.postprocessing.cuda.masks import CudaTracer
from detpost.postprocessing.cuda.select import CudaSelector, DeviceResults
from detpost.postprocessing.limits import with_model_limits
from detpost.runtime.batch_sizes import BatchSizes
from detpost.runtime.binding import BoundRunner
from detpost.runtime.session import Session

_Pending = tuple[Candidates, Callable[[], list[Kept]]]  # the call is due once the slot is done


def buffer_bytes(
    image_port: ImagePort, size_wh: tuple[int, int], batch: int, rows: int, classes: int | None, selection: Selection
) -> int:
    """Return the device bytes of staging, input tensor and kernel workspace. Without `classes`, rows hold class ids."""
    values = prod(image_port.shape(batch, size_wh)) + 256 * image_port.channels
    sizes = structs.sizes(rows, classes or 1, selection)
    workspace = structs.workspace_bytes(batch, sizes, structs.index_bytes(rows, classes))
    return SLOTS * slot_bytes(batch, size_wh) + values * np.dtype(image_port.dtype).itemsize + sum(workspace.values())


class CudaEngine(Engine, GpuResource):
    """Several threads may call `run`. They take turns to queue their work; uploads, waits and unpacking overlap."""

    def __init__(
        self,
        session: Session,
        card: Card,
        gpu: Gpu,
        bound: bool,
        through_host: bool,
        on_shortage: Callable[[int, int], None] | None = None,
        graphs: Graphs | None = None,
        limits: frozenset[int] = frozenset(),
    ) -> None:
        """`bound`: the session shares the GPU and its stream. `through_host`: its few rows need a look on the host."""
        super().__init__(session, card, limits)
        self.gpu_index = gpu.gpu_index
        self._gpu = gpu
        self._buffers = Buffers(gpu)
        self._runner = BoundRunner(session, self._buffers, self.names) if bound else None
        self._stager = Stager(self._buffers, card.input, session.signature.image)
        self._through_host = through_host
        self._graphs = graphs
        self._selector = CudaSelector(gpu, on_shortage)
        self._unfiltered_selector = CudaSelector(gpu, on_shortage)  # each keeps its launch from batch to batch
        self._tracers: dict[int, CudaTracer] = {}
        self._read: tuple[Mapping[str, Array], Candidates] | None = None
        self._sizes = BatchSizes()
        self._lock = Lock()

    def prepare(self, pixels: Pixels) -> Prepared:
        if self._runner is None:
            return super().prepare(pixels)
        ready = prepare_for_upload(pixels, self.card.input)
        # The caller may read its next frame into the same array before the batch is full.
        return Prepared(pixels.copy(), ready.placement) if ready.pixels is pixels else ready

    def run(self, batch: Sequence[Prepared], selection: Selection) -> list[Kept]:
        filled = fill_batch(batch, self.session.signature.image.batch)
        if self._runner is None:
            return self._select_uploaded(self.run_on_host(filled, selection), filled, len(batch), selection)
        return self._run_bound(self._runner, filled, len(batch), selection)

    @on_own_gpu
    def _select_uploaded(
        self, on_host: Mapping[str, NDArray[Any]], batch: Sequence[Prepared], wanted: int, selection: Selection
    ) -> list[Kept]:
        with self._stager.staged(()) as slot:
            with self._lock, self.timed("post-process"):
                candidates = self._candidates(self._uploaded(on_host, batch, slot), batch)
                pending = self._send_back(slot, candidates, self._selector.queue(candidates, selection), selection)
            return self._collect(slot, pending, batch[:wanted], "post-process")

    @on_own_gpu
    def _run_bound(
        self, runner: BoundRunner, batch: Sequence[Prepared], wanted: int, selection: Selection
    ) -> list[Kept]:
        size_wh = batch[0].placement.input_wh
        filled = fill_batch(batch, self._sizes.choose(size_wh, len(batch)))
        try:
            with self._stager.staged(filled) as slot:
                with self._lock, self.timed("infer"):
                    pending = self._send_back(slot, *self._queue(runner, slot, filled, selection), selection)
                kept = self._collect(slot, pending, batch[:wanted], "infer")
        except BaseException:
            self._sizes.forget()
            raise
        self._sizes.remember(size_wh, len(filled))
        return kept

    def _queue(
        self, runner: BoundRunner, slot: Slot, batch: Sequence[Prepared], selection: Selection
    ) -> tuple[Candidates, DeviceResults | None]:
        """Queue the model and the kernels. The stream keeps them behind the last batch's use of the same buffers."""
        size_wh = batch[0].placement.input_wh
        signature = self.session.signature
        case = Case(len(batch), size_wh, selection)
        graph = self._graphs.captured.get(case) if self._graphs else None
        if graph:
            self._stager.tensor(slot, len(batch), size_wh, graph.buffers)
            self._gpu.replay(graph.graph)
            return graph.candidates, graph.results
        feeds = extra_feeds(signature, self.card.input, batch, selection)
        tensor = feeds[signature.image.name] = self._stager.tensor(slot, len(batch), size_wh)
        if self._through_host:
            on_host = runner.run_to_host(feeds)
            arrays = self._uploaded(on_host, batch, slot)
        else:
            arrays = runner.run(feeds)
        if self._graphs:
            self._graphs.offer(case, tensor, arrays)
        candidates = self._candidates(arrays, batch)
        return candidates, self._selector.queue(candidates, selection)

    def _uploaded(self, on_host: Mapping[str, NDArray[Any]], batch: Sequence[Prepared], slot: Slot) -> dict[str, Array]:
        if "class_ids" in self.card.output.roles:
            self.host_candidates(on_host, batch)
        return {name: self._buffers.uploaded(name, array, slot.buffers) for name, array in on_host.items()}

    def _candidates(self, arrays: Mapping[str, Array], batch: Sequence[Prepared]) -> Candidates:
        if self._read is not None and self._read[0] is arrays:
            return self._read[1]
        card = self.card
        size_wh = batch[0].placement.input_wh
        joins = self._buffers.joins
        candidates = read_candidates(card.output, arrays, size_wh, len(batch), self._buffers.join, card.shapes)
        # Views stay right while the model writes to the same arrays. Copies do not.
        self._read = (arrays, candidates) if joins == self._buffers.joins else None
        return candidates

    def _send_back(
        self, slot: Slot, candidates: Candidates, results: DeviceResults | None, selection: Selection
    ) -> _Pending:
        """Queue copies, into the slot, of all that the next batch would overwrite."""
        unpack_kept = self._download(slot, "kept rows", candidates, results, selection)
        unpack_all = None
        if self._limits and selection.classes is not None:
            of_all_classes = self._unfiltered_selector.queue(candidates, selection.unfiltered)
            unpack_all = self._download(slot, "rows of all classes", candidates, of_all_classes, selection.unfiltered)

        def unpack() -> list[Kept]:
            kept = unpack_kept()
            if not self._limits:
                return kept
            return with_model_limits(kept, unpack_all() if unpack_all else kept, self._limits, selection)

        if candidates.prototypes is not None:
            copies = {}
            for name in ("extras", "prototypes"):
                shared = getattr(candidates, name)
                copies[name] = slot.buffers.device(name, shared.shape, shared.dtype)
                self._gpu.copy(copies[name], shared)
            candidates = replace(candidates, **copies)
        if candidates.row_masks is not None and candidates.row_masks.size:
            candidates = replace(candidates, row_masks=self._gpu.fetch(candidates.row_masks))
        self._gpu.mark(slot.done)
        return candidates, unpack

    def _download(
        self, slot: Slot, name: str, candidates: Candidates, results: DeviceResults | None, selection: Selection
    ) -> Callable[[], list[Kept]]:
        if results is None:
            return self._selector.select_on_host(candidates, selection).copy
        return partial(results.unpack, results.download(self._gpu, slot.buffers, name))

    def _collect(self, slot: Slot, pending: _Pending, batch: Sequence[Prepared], stage: str) -> list[Kept]:
        """Return the rows of these images. Any others only filled the batch."""
        with self.timed(stage):
            self._gpu.wait(slot.done)
        with self.timed("post-process"):
            candidates, unpack = pending
            if candidates.prototypes is None:
                return self._shaped(candidates, unpack(), batch)
            if slot.number not in self._tracers:  # on the model's stream, tracing would wait for the next batch
                self._tracers[slot.number] = CudaTracer(self._gpu.beside(f"slot {slot.number}"))
            return self._shaped(candidates, unpack(), batch, self._tracers[slot.number])
