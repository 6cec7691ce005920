"""A model loaded in the best way that works. Every step down is told, and the work goes on."""

import gc
import logging
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from detpost.core.candidates import Kept, Selection
from detpost.core.signature import Signature
from detpost.detector import budget
from detpost.detector.choices import batch_for, first_plan, may_leave_card, may_leave_kernels
from detpost.detector.engine import Engine, Prepared, prepare
from detpost.detector.loading import identity_of
from detpost.detector.tensors import selection_for
from detpost.errors import DeviceError, KernelError, OutOfMemory
from detpost.gpu import device as cuda
from detpost.gpu.device import Gpu
from detpost.model.graph import RAGGED, describe_file
from detpost.model.identify import Identity
from detpost.model.sources import Layer, ModelSource
from detpost.runtime.memory import Shortage, Step, free_host_memory, in_words, note_no_workspace, shortage_in
from detpost.runtime.plan import leaner
from detpost.runtime.session import Session
from detpost.settings import Settings

log = logging.getLogger("detpost")


class Deployment:
    """Threads may share one; `plan.lanes` of them run at once."""

    identity: Identity
    selection: Selection

    def __init__(self, source: ModelSource, layers: Sequence[Layer], settings: Settings) -> None:
        self._source, self._layers, self._settings = source, layers, settings
        self.plan = plan = first_plan(settings)
        self.original = self.file = describe_file(source.path)
        self.path = source.path
        if settings.half:
            from detpost.model.half import half_path

            self.path = half_path(source.path, self.original.sha256)
            self.file = describe_file(self.path)
        self.steps: list[Step] = []
        self.gpu: Gpu | None = None
        self._engine: Engine | None = None
        self._signature: Signature | None = None
        self._known: Identity | None = None
        self._turns = threading.Condition()
        self._running, self._reloading = 0, False
        self._failure: Exception | None = None
        # Read before the weights take their share.
        self._on_card = None if plan.card is None else budget.available_on_card(plan.card, plan.limit)
        self._load()
        if settings.half and self.plan.card is None:
            log.warning("--half is no faster on the CPU; it only shows what float16 weights change")

    @property
    def engine(self) -> Engine:
        with self._turns:
            self._turns.wait_for(lambda: not self._reloading)
            if self._engine is None:
                raise self._failure or OutOfMemory("the model is not loaded")
            return self._engine

    def prepare(self, pixels: NDArray[np.uint8]) -> Prepared:
        engine = self._engine
        return prepare(pixels, self.identity.card.input) if engine is None else engine.prepare(pixels)

    def run(self, pictures: Sequence[Prepared], selection: Selection) -> list[Kept]:
        """Run as many of the first pictures as a batch holds. They share one input size."""
        while True:
            with self._turns:
                self._turns.wait_for(lambda: not self._reloading and self._running < self.plan.lanes)
                engine, plan = self.engine, self.plan
                self._running += 1
            try:
                batch = list(pictures[: plan.batch])
                return engine.run(_filled(engine, batch), selection)[: len(batch)]
            except Exception as error:
                if (shortage := shortage_in(error)) is None:
                    raise
            finally:
                del engine
                with self._turns:
                    self._running -= 1
                    self._turns.notify_all()
            with self._turns:
                # Another thread may have met the same shortage, and mended it.
                if plan is self.plan and not self._reloading:
                    self._reload(shortage, len(batch))

    def close(self) -> None:
        self._engine = None
        if self.gpu is not None:
            gc.collect()
            self.gpu.release()

    def estimate(self) -> budget.Estimate | None:
        if self._signature is None:
            return None
        selection = self.selection if self._known else Selection()
        return budget.estimate(self.path, self.file.sha256, self._signature, self._known, self.plan, selection)

    def _reload(self, shortage: Shortage, batch: int) -> None:
        self._reloading = True
        try:
            self._turns.wait_for(lambda: not self._running)
            # A short batch is filled up to a fixed size, so there fewer pictures would save nothing.
            self.plan = replace(self.plan, batch=max(batch, self._smallest_batch()))
            self.close()
            self._step_down(shortage)
            self._load()
        except Exception as error:
            self._failure = error
            raise
        finally:
            self._reloading = False
            self._turns.notify_all()

    def _load(self) -> None:
        while self._engine is None:
            shortage = None
            try:
                self._engine = self._attempt()
            except Exception as error:
                if (shortage := shortage_in(error)) is None:
                    self._leave_device(error)
            # Only here, outside the handler, does no traceback hold the failed attempt's memory.
            if self._engine is None:
                self.close()
            if shortage is not None:
                self._step_down(shortage)

    def _attempt(self) -> Engine | None:
        """Return None if the plan changed in a way that needs another session."""
        plan = self.plan
        self.gpu = self._checked_gpu()
        bound = self.gpu is not None and plan.card == plan.post_card
        session = Session(self.path, plan, self.gpu.stream_ptr if self.gpu and bound else None)
        self._signature = session.signature
        if self._known is None:
            self._known = self.identity = identity = identity_of(self._source, self.file, self._layers, session)
            self.selection = selection_for(self._settings, identity.names, identity.classes, identity.card.conf)
            self.plan = replace(plan, batch=batch_for(self._settings, plan, session.signature, self.file, identity))
            if self._fit_estimate():
                return None
        card = self.identity.card
        engine = Engine(session, card)
        if self.gpu is not None:
            from detpost.detector.cuda_engine import CudaEngine

            ragged = bool(self.file.operators & RAGGED) and self.identity.classes is None
            noted = partial(note_no_workspace, self.steps)
            engine = CudaEngine(session, card, self.gpu, bound, ragged or self.identity.blind, noted)
        if self.gpu is not None or plan.card is not None or plan.limit is not None:
            # Only a run proves that cuDNN is there, and that a picture fits.
            blank = engine.prepare(np.zeros((*card.input.size_wh[::-1], 3), np.uint8))
            engine.run(_filled(engine, [blank]), self.selection)
        return engine

    def _checked_gpu(self) -> Gpu | None:
        if self.plan.post_card is None:
            return None
        from detpost.detector.selftest import ensure_checked

        try:
            gpu = self.gpu or cuda.Gpu(self.plan.post_card)
        except DeviceError as error:
            raise KernelError(str(error)) from error
        ensure_checked(gpu)
        return gpu

    def _leave_device(self, error: Exception) -> None:
        plan, settings = self.plan, self._settings
        if isinstance(error, KernelError) and plan.post_card is not None and may_leave_kernels(settings):
            self.plan = replace(plan, post_card=None)
            self._tell(Step("post-processing on the CPU", str(error)))
        elif isinstance(error, DeviceError) and not isinstance(error, KernelError) and may_leave_card(settings, plan):
            self._move_to_cpu()
            self._tell(Step("running on the CPU", str(error)))
        else:
            raise error

    def _move_to_cpu(self) -> None:
        on_cpu = first_plan(replace(self._settings, device="cpu"))
        self.plan = replace(on_cpu, batch=min(self.plan.batch, self._smallest_batch()))

    def _smallest_batch(self) -> int:
        return self.plan.batch if self._signature and self._signature.image.batch else 1

    def _fit_estimate(self) -> bool:
        """Step down while the estimate does not fit, but never off the device. Return whether anything changed."""
        memory, available = ("CPU", self.plan.limit) if self.plan.card is None else ("GPU", self._on_card)
        before = self.plan
        while available is not None and (need := self.estimate()) and need.total > available:
            step = leaner(self.plan, self._smallest_batch())
            if step is None or step[0].low_workspace:
                break
            self.plan = step[0]
            self._tell(Step(step[1], "memory", memory, need.total, available, "estimated"))
        return self.plan is not before

    def _step_down(self, shortage: Shortage) -> None:
        plan, settings = self.plan, self._settings
        on_card = plan.card is not None or (shortage.ours and plan.post_card is not None)
        if on_card:
            # Only the limit and the free memory can make an allocation fail, not the half rule.
            card = plan.post_card if plan.card is None else plan.card
            available = budget.available_on_card(card or 0, plan.limit, share=1)
        else:
            available = plan.limit or free_host_memory()
        estimate, measured = self.estimate(), shortage.lower_bound(plan.limit)
        guessed = estimate.total if estimate else self.path.stat().st_size
        if measured is not None and measured >= guessed:
            need, basis = measured, "measured up to the allocation that failed"
        else:
            need, basis = guessed, "estimated, after an allocation failed"

        if step := leaner(plan, self._smallest_batch()):
            self.plan, action = step
        elif may_leave_card(settings, plan):
            self._move_to_cpu()
            action = "running on the CPU"
        else:
            cures = ["a higher --memory-limit"] * (plan.limit is not None) + ["--device cpu"] * on_card
            cures += ["--half"] * (on_card and not settings.half) + ["a smaller --imgsz or model"]
            raise OutOfMemory(
                f"not enough {'GPU' if on_card else 'CPU'} memory for {self._source.name}: need {in_words(need)}, "
                f"available {in_words(available)} ({basis}); try {', or '.join(cures)}"
            )
        self._tell(Step(action, "memory", "GPU" if on_card else "CPU", need, available, basis))

    def _tell(self, step: Step) -> None:
        self.steps.append(step)
        log.warning("%s", step)


def _filled(engine: Engine, batch: list[Prepared]) -> list[Prepared]:
    """Repeat the last picture up to a fixed batch size."""
    return batch + batch[-1:] * ((engine.session.signature.image.batch or 0) - len(batch))
