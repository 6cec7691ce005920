"""Replays a model and the selection of its boxes as one CUDA graph for each input shape.

A graph keeps the addresses that its capture saw, in ONNX Runtime's arena and in its pinned buffers. A later run of the
session could hand those to other tensors, so each graph has a session of its own, which never runs again.
"""

import gc
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np

from detpost.core.candidates import Array, Candidates, Selection
from detpost.errors import DeviceError
from detpost.gpu.buffers import Buffers
from detpost.gpu.device import Gpu
from detpost.gpu.threads import run_apart
from detpost.graph.scan import RAGGED
from detpost.model.card import Card
from detpost.model.layouts import read_candidates
from detpost.postprocessing.cuda.select import CudaSelector, DeviceResults
from detpost.runtime.binding import BoundRunner
from detpost.runtime.memory import Step, shortage_in
from detpost.runtime.plan import Plan
from detpost.runtime.session import OPENING_OR_CAPTURING, Session, brief
from detpost.settings import CPU

WITHOUT = "running without a CUDA graph"
MOST_GRAPHS = 4
BATCHES_BEFORE_CAPTURE = 3  # a capture costs as much as loading the model, which a rare shape never earns back
_WARM_UP_RUNS = 2  # one plans the convolutions, and one allocates the arena's pattern
_COUNTED_CASES = 256


class Case(NamedTuple):
    """All that a graph is fixed to."""

    batch: int
    size_wh: tuple[int, int]
    selection: Selection

    def __str__(self) -> str:
        return f"{self.batch}x{self.size_wh[0]}x{self.size_wh[1]}"


@dataclass(frozen=True)
class Captured:
    graph: Any
    buffers: Buffers  # of its input and outputs
    candidates: Candidates
    results: DeviceResults
    held: tuple[Session, CudaSelector]  # the graph works in their memory


def obstacle(session: Session, plan: Plan, blind: bool) -> str | None:
    """Say why no graph is worth trying."""
    if plan.device == CPU or plan.device != plan.post_device:
        return "it needs the model and its post-processing on one GPU"
    if plan.compiles:
        return f"only the CUDA provider can be captured, not {plan.effective_provider.title}"
    if plan.limit is not None:
        return "each graph needs an arena of its own, which --memory-limit would not cap"
    if plan.tight:
        return "each graph needs an arena of its own, and memory is low"
    ragged = session.file.operators & RAGGED
    if ragged:
        return f"the model's work depends on the image ({', '.join(sorted(ragged))})"
    others = session.signature.other_inputs
    if others:
        return f"inputs are fed from the host ({', '.join(port.name for port in others)})"
    if blind:
        return "the model's outputs are checked on the host"
    return session.assignment.shortfall() if session.assignment else None


class Graphs:
    """The graphs of one engine. It serves one call at a time."""

    def __init__(self, session: Session, card: Card, gpu: Gpu, report: Callable[[Step], None], made: list[str]) -> None:
        """`made` gets the name of each case that is captured."""
        self._session = session
        self._card = card
        self._gpu = gpu
        self._report = report
        self._made = made
        self.captured: dict[Case, Captured] = {}
        self._seen: Counter[Case] = Counter()
        self._stopped = False

    def offer(self, case: Case, tensor: Array, outputs: Mapping[str, Array]) -> None:
        """Count a batch that ran without a graph, and capture its case once that has recurred."""
        if self._stopped:
            return
        if len(self._seen) > _COUNTED_CASES:
            self._seen.clear()
        self._seen[case] += 1
        if self._seen[case] < BATCHES_BEFORE_CAPTURE:
            return
        reason: str | None = f"{MOST_GRAPHS} shapes have one already; fix the input size with --imgsz and --resize"
        if len(self.captured) < MOST_GRAPHS:
            self._gpu.wait()  # the capture copies the input on another stream
            reason = run_apart(self._gpu.gpu_index, partial(self._attempt, case, tensor, outputs))
        if reason is not None:
            self._stopped = True
            gc.collect()
            self._gpu.release()
            self._report(Step("running other shapes without a CUDA graph" if self.captured else WITHOUT, reason))

    def _attempt(self, case: Case, tensor: Array, outputs: Mapping[str, Array]) -> str | None:
        gpu = self._gpu.beside("capture")  # other threads go on using the model's stream
        try:
            self.captured[case] = self._capture(gpu, case, tensor, outputs)
        except Exception as error:  # the batch has run already, so no fault here is the job's
            gpu.drain()
            return f"capturing {case} failed: {'out of memory' if shortage_in(error) else brief(str(error))}"
        self._made.append(str(case))
        return None

    def _capture(self, gpu: Gpu, case: Case, tensor: Array, like: Mapping[str, Array]) -> Captured:
        _ensure_room(gpu)
        card = self._card
        session = self._session.for_capture(tensor.shape, gpu.stream_ptr)
        buffers = Buffers(gpu)
        selector = CudaSelector(gpu, _no_workspace)
        image = buffers.device("input tensor", tensor.shape, tensor.dtype)
        outputs = {name: buffers.device(name, array.shape, array.dtype) for name, array in like.items()}
        gpu.copy(image, tensor)
        BoundRunner(session, buffers, list(outputs)).bind({session.signature.image.name: image}, outputs)

        def queue(wait: bool) -> tuple[Candidates, DeviceResults]:
            session.run_bound(wait)
            candidates = read_candidates(card.output, outputs, case.size_wh, case.batch, buffers.join, card.shapes)
            results = selector.queue(candidates, case.selection)
            if results is None:
                raise DeviceError("the model's outputs are empty")
            return candidates, results

        for _ in range(_WARM_UP_RUNS):
            candidates, results = queue(wait=True)
        # The replay is held against this session's own run. With fixed axes, ONNX Runtime fuses other operators than in
        # the first session, and those round differently.
        expected = {name: gpu.fetch(array) for name, array in outputs.items()}
        _ensure_room(gpu)
        with OPENING_OR_CAPTURING:
            graph = gpu.capture(partial(queue, wait=False))
        # Spoil the outputs first, so that a graph which misses some work cannot pass.
        for name, array in expected.items():
            gpu.upload(outputs[name], ~np.frombuffer(array.tobytes(), np.uint8))
        gpu.replay(graph)
        for name, array in expected.items():
            if gpu.fetch(outputs[name]).tobytes() != array.tobytes():
                raise DeviceError(f"its output {name} differs from that of a plain run")
        return Captured(graph, buffers, candidates, results, (session, selector))


def _ensure_room(gpu: Gpu) -> None:
    free, total = gpu.memory()
    if free < total // 2:
        raise DeviceError("it would leave less than half of the GPU's memory free")


def _no_workspace(_need: int, _available: int) -> NoReturn:
    raise MemoryError
