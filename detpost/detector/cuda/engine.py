"""The engine whose images are prepared and post-processed on a GPU."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import prod
from threading import Lock
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detpost.core.candidates import Array, Kept, Selection
from detpost.core.detections import Pixels
from detpost.core.signature import ImagePort
from detpost.detector.cuda.staging import SLOTS, Stager, for_upload, slot_bytes
from detpost.detector.engine import Engine, Prepared, extra_feeds, fill_batch
from detpost.gpu.device import Gpu
from detpost.gpu.threads import GpuResource, on_own_gpu
from detpost.model.card import Card
from detpost.model.layouts import read_candidates
from detpost.model.preprocess import place
from detpost.post.cuda import structs
from detpost.post.cuda.masks import CudaTracer
from detpost.post.cuda.select import CudaSelector
from detpost.runtime.batch_sizes import BatchSizes
from detpost.runtime.binding import BoundRunner, Buffers
from detpost.runtime.session import Session


def own_bytes(
    image_port: ImagePort, size_wh: tuple[int, int], batch: int, rows: int, classes: int | None, selection: Selection
) -> int:
    """Return the device bytes of staging, input tensor and kernel workspace. Without `classes`, rows hold class ids."""
    values = prod(image_port.shape(batch, size_wh)) + 256 * image_port.channels
    sizes = structs.sizes(rows, classes or 1, selection)
    workspace = structs.workspace_bytes(batch, sizes, structs.index_bytes(rows, classes))
    return SLOTS * slot_bytes(batch, size_wh) + values * np.dtype(image_port.dtype).itemsize + sum(workspace.values())


class CudaEngine(Engine, GpuResource):
    """Several threads may call `run`: while one has the GPU, the next uploads its images."""

    def __init__(
        self,
        session: Session,
        card: Card,
        gpu: Gpu,
        bound: bool,
        through_host: bool,
        on_shortage: Callable[[int, int], None] | None = None,
    ) -> None:
        """`bound`: the session shares the GPU and its stream. `through_host`: its few rows need a look on the host."""
        super().__init__(session, card)
        self.gpu_index = gpu.gpu_index
        self._buffers = Buffers(gpu)
        self._runner = BoundRunner(session, self._buffers, self.names) if bound else None
        self._stager = Stager(self._buffers, card.input, session.signature.image)
        self._through_host = through_host
        self._selector = CudaSelector(gpu, on_shortage)
        self._tracer = CudaTracer(gpu)
        self._sizes = BatchSizes()
        self._lock = Lock()

    def prepare(self, pixels: Pixels) -> Prepared:
        if self._runner is None:
            return super().prepare(pixels)
        placement = place(self.card.input, (pixels.shape[1], pixels.shape[0]))
        ready = for_upload(pixels, placement, self.card.input)
        # The caller may read its next frame into the same array before the batch is full.
        return Prepared(ready.copy() if ready is pixels else ready, placement)

    def run(self, batch: Sequence[Prepared], selection: Selection) -> list[Kept]:
        filled = fill_batch(batch, self.session.signature.image.batch)
        if self._runner is None:
            return self._select_uploaded(self.run_on_host(filled, selection), filled, len(batch), selection)
        return self._run_bound(self._runner, filled, len(batch), selection)

    @on_own_gpu
    def _select_uploaded(
        self, on_host: Mapping[str, NDArray[Any]], batch: Sequence[Prepared], wanted: int, selection: Selection
    ) -> list[Kept]:
        with self._turn():
            return self._select(self._uploaded(on_host, batch), batch, wanted, selection)

    @on_own_gpu
    def _run_bound(
        self, runner: BoundRunner, batch: Sequence[Prepared], wanted: int, selection: Selection
    ) -> list[Kept]:
        size_wh, signature = batch[0].placement.input_wh, self.session.signature
        filled = fill_batch(batch, self._sizes.choose(size_wh, len(batch)))
        feeds = extra_feeds(signature, self.card.input, filled, selection)
        try:
            with self._stager.staged(filled) as slot, self._turn():
                feeds[signature.image.name] = self._stager.tensor(slot, len(filled), size_wh)
                arrays = self._uploaded(runner.run_to_host(feeds), filled) if self._through_host else runner.run(feeds)
                kept = self._select(arrays, filled, wanted, selection)
        except BaseException:
            self._sizes.forget()
            raise
        self._sizes.remember(size_wh, len(filled))
        return kept

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except BaseException:
                self._buffers.gpu.drain()  # queued copies still read buffers that the next batch writes
                raise

    def _uploaded(self, on_host: Mapping[str, NDArray[Any]], batch: Sequence[Prepared]) -> dict[str, Array]:
        if "class_ids" in self.card.output.roles:
            self.host_candidates(on_host, batch)
        return {name: self._buffers.uploaded(name, array) for name, array in on_host.items()}

    def _select(
        self, arrays: Mapping[str, Array], batch: Sequence[Prepared], wanted: int, selection: Selection
    ) -> list[Kept]:
        """Return the rows of the first `wanted` images; the others only fill the batch."""
        card, size_wh = self.card, batch[0].placement.input_wh
        candidates = read_candidates(card.output, arrays, size_wh, len(batch), self._buffers.join, card.shapes)
        return self._shaped(candidates, self._selector.select(candidates, selection), batch[:wanted], self._tracer)
