"""Keep a model loaded on a device, and load it again whenever a fallback changes its plan."""

import gc
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from detpost.arrays import Pixels
from detpost.core.candidates import Kept, Selection
from detpost.core.signature import Signature
from detpost.core.stopwatch import Stopwatch
from detpost.detector import budget, step_down
from detpost.detector.bundle_engine import BundleEngine
from detpost.detector.choices import batch_for, first_plan
from detpost.detector.engine import Engine, Prepared, prepare
from detpost.detector.identities import identity_of
from detpost.detector.input_sizes import sizes_vary, with_input_shapes
from detpost.detector.nan_check import NanCheck, hides_nan
from detpost.detector.selection import box_limits, selection_for
from detpost.errors import DeviceError, KernelError, ModelError, Notice, UsageError, log, warn
from detpost.graph.adapt import adapt, cached_copy
from detpost.graph.half import half_path
from detpost.graph.scan import RAGGED, GraphFile, describe_file, ensure_unchanged
from detpost.model import bundled
from detpost.model.identity import Identity
from detpost.model.sources import Layer, ModelSource
from detpost.runtime.memory import Shortage, Shortfall, Step, note_no_workspace, report_step, shortage_in
from detpost.runtime.plan import Plan
from detpost.runtime.providers import CPU_PROVIDER, cache_options
from detpost.runtime.session import NotFinite, Session
from detpost.settings import AUTO, CPU, Device, Settings, usable_cores

if TYPE_CHECKING:
    from detpost.detector.cuda.graphs import Graphs
    from detpost.gpu.device import Gpu

CLOSED = "this detector is closed"


class Deployment:
    """Threads may share one; `plan.lanes` of them run at once."""

    path: Path  # of the model that runs, which may be a converted copy
    file: GraphFile
    _unconverted: Path  # the model without --half
    identity: Identity
    selection: Selection

    def __init__(
        self,
        source: ModelSource,
        file: GraphFile,
        layers: Sequence[Layer],
        settings: Settings,
        device: Device,
        examples: Sequence[Path],
    ) -> None:
        self._source = source
        self._layers = layers
        self._settings = settings
        self._asked = device
        self._examples = examples
        self.plan = first_plan(settings, device)
        self.original = file
        self._adapted = cached_copy(file)
        self._half = settings.half  # until float16 gives NaN
        self._choose_file()
        self.steps: list[Step] = []
        self.graphs: list[str] | None = [] if settings.cuda_graph else None  # the shapes that were captured
        self.timed = Stopwatch()  # of all its engines
        self.gpu: Gpu | None = None
        self._engine: Engine | None = None
        self._nan_check: NanCheck | None = None  # of that engine, unless it runs the unconverted model on the CPU
        self._signature: Signature | None = None
        self._known: Identity | None = None
        self._graphs_refused = False
        self._kernel_fault: str | None = (
            None  # held back until the model runs, since that may have to leave the GPU too
        )
        self._turns = threading.Condition()
        self._running = 0
        self._reloading = False
        self._closed = False
        self._failure: Exception | None = None  # of a reload
        # Read before the weights take their share.
        self._gpu_memory = budget.gpu_memory(self.plan.device.gpu)
        self._load()
        # A reload may come after the caller has changed its directory.
        self.path = self.path.absolute()
        self._unconverted = self._unconverted.absolute()
        self._warn_of_work_on_cpu()

    def _warn_of_work_on_cpu(self) -> None:
        assignment = self.engine.session.assignment
        if assignment is None:
            if self._half:
                warn(Notice("half-on-cpu", "--half is no faster on the CPU; it only shows what float16 weights change"))
            return
        shortfall = assignment.shortfall()
        if shortfall is None:
            return
        if self.plan.device == CPU:
            log.warning("%s; those run on ONNX Runtime's CPU provider", shortfall)
        else:
            advice = "; --device cpu is likely faster" if assignment.belongs_on_cpu else ""
            log.warning("%s; those run on the CPU, with copies to and from the GPU in every batch%s", shortfall, advice)

    @property
    def engine(self) -> Engine:
        with self._turns:
            self._turns.wait_for(lambda: not self._reloading)
            if self._closed:
                raise UsageError(CLOSED)
            if self._engine is None:
                raise self._failure or ModelError("loading the model again was interrupted; make a new Detector")
            return self._engine

    def prepare(self, pixels: Pixels) -> Prepared:
        engine = self._engine
        return prepare(pixels, self.identity.card.input) if engine is None else engine.prepare(pixels)

    def run(self, images: Sequence[Prepared], selection: Selection) -> list[Kept]:
        """Run as many of the first images as a batch holds. They share one input size."""
        while True:
            with self._turns:
                self._turns.wait_for(lambda: not self._reloading and self._running < self.plan.lanes)
                engine = self.engine
                plan = self.plan
                nan_check = self._nan_check
                self._running += 1
            batch = list(images[: plan.batch])
            shortage = None
            try:
                kept = engine.run(batch, selection)
                if nan_check is None or not nan_check.gave_nan(batch, kept, selection):
                    return kept
            except Exception as error:
                shortage = shortage_in(error)
                if shortage is None:
                    raise
            finally:
                del engine
                with self._turns:
                    self._running -= 1
                    self._turns.notify_all()
                    self._free_if_closed()
            with self._turns:
                # Another thread may have met the same fault, and fixed it.
                if plan is not self.plan or self._reloading or self._closed:
                    continue
                if shortage is None:
                    self._ensure_nan_fallback()
                    self._reload(self._fall_back_from_nan)
                else:
                    self._reload(partial(self._make_room, shortage, len(batch)))

    def close(self) -> None:
        """Refuse further batches. Those under way finish, and the last frees the model."""
        with self._turns:
            self._closed = True
            self._free_if_closed()

    def _free_if_closed(self) -> None:
        if self._closed and not self._running and not self._reloading:
            self._unload()

    def _unload(self) -> None:
        self._engine = None
        self._nan_check = None
        if self.gpu is not None:
            gc.collect()
            self.gpu.release()

    def estimate(self) -> budget.Estimate:
        if self._signature is None:  # the model did not even load on the GPU
            self._signature = Session(self.path, Plan(), file=self.file).signature
        selection = self.selection if self._known else Selection()
        return budget.estimate(self.path, self.file.sha256, self._signature, self._known, self.plan, selection)

    def _choose_file(self) -> None:
        self._unconverted = self._adapted or self._source.path
        self._unconverted_file = describe_file(self._adapted) if self._adapted else self.original
        self.path = self._unconverted
        self.file = self._unconverted_file
        if self._half:
            self.path = half_path(self.path, self.file)
            self.file = describe_file(self.path)

    @property
    def _is_converted(self) -> bool:
        return self.path != self._unconverted

    def _reload(self, fall_back: Callable[[], None]) -> None:
        """Wait for the batches under way, change the plan and load the model again."""
        self._reloading = True
        try:
            self._turns.wait_for(lambda: not self._running)
            fall_back()
            self._unload()
            self._load()
        except Exception as error:
            self._failure = error
            raise
        finally:
            self._reloading = False
            self._turns.notify_all()
            self._free_if_closed()

    def _make_room(self, shortage: Shortage, batch: int) -> None:
        # A short batch is filled up to a fixed size, so there fewer images would save nothing.
        self.plan = replace(self.plan, batch=max(batch, self._smallest_batch()))
        free_then = self._free_on_gpu()
        self._unload()
        ensure_unchanged(self.path, self.file)
        self._step_down(shortage, free_then)

    def _load(self) -> None:
        while self._engine is None:
            shortage = free_then = None
            try:
                self._engine = self._attempt()
            except Exception as error:
                shortage = shortage_in(error)
                if shortage is None:
                    self._leave_device(error)
                else:
                    free_then = self._free_on_gpu()
            # Only here, outside the handler, does no traceback hold the failed attempt's memory.
            if self._engine is None:
                self._unload()
            if shortage is not None:
                self._step_down(shortage, free_then)

    def _attempt(self) -> Engine | None:
        """Load and warm up an engine. Return None if the plan or the file changed, which needs another session."""
        self.gpu = self._checked_gpu()
        capped = self._is_bound and self.plan.limit is not None
        self.plan = replace(self.plan, reserved=self.estimate().own if capped and self._known else 0)
        # A provider that compiles must be given the input shapes, and would compile anew for each size that
        # identification tries. So the model is first looked at on the CPU.
        session = self._open_on_cpu() if self.plan.compiles else self._open(self.plan)
        if self._prepare_for(session):
            return None
        self._signature = session.signature
        if session.assignment and session.assignment.belongs_on_cpu and self._may_leave_gpu():
            self._move_to_cpu(str(session.assignment.shortfall()))
            return None
        if self._known is None:
            self._identify(session)
            if self._fit_estimate() or capped or self.plan.sizes_vary:
                return None
        if self.plan.compiles:
            plan = with_input_shapes(self.plan, session, self.identity.card.input)
            del session
            cached = cache_options(plan.effective_provider, {**plan.provider_options, **plan.fixed_axes}, self.file)
            session = self._open(replace(plan, provider_options={**cached, **plan.provider_options}))
        return self._warm_engine(session)

    def _prepare_for(self, session: Session) -> bool:
        """Suit the plan to a bundle, or adapt any other model's file. Tell whether either has changed."""
        if bundled.KEY not in session.signature.metadata:
            if self._known is not None or self._adapted:
                return False
            self._adapted = adapt(self._source.path, self.original, session.signature)
            if self._adapted:
                self._choose_file()
            return bool(self._adapted)
        if self._half:
            raise UsageError("--half cannot be used with a bundle, whose coordinates need float32")
        if self.gpu is None:
            return False
        if self._settings.post != AUTO:
            warn(Notice("no-effect", "--post-device has no effect: a bundle does its own post-processing"))
        self.plan = replace(self.plan, post_device=CPU)
        return True

    def _warm_engine(self, session: Session) -> Engine | None:
        """Return the session's engine, or None after falling back from NaN."""
        engine = self._engine_for(session)
        if not self._warm_up(engine):
            self._ensure_nan_fallback()
            self._fall_back_from_nan()
            return None
        if self._kernel_fault is not None:
            self._report("post-processing on the CPU", self._kernel_fault)
            self._kernel_fault = None
        engine.timed = self.timed
        return engine

    @property
    def _is_bound(self) -> bool:
        """Whether the model and its post-processing share a GPU, and so a stream."""
        return self.gpu is not None and self.plan.device == self.plan.post_device

    def _open(self, plan: Plan) -> Session:
        stream_ptr = self.gpu.stream_ptr if self.gpu and self._is_bound else None
        return Session(self.path, plan, stream_ptr, self.file)

    def _open_on_cpu(self) -> Session:
        return Session(self.path, Plan(threads=usable_cores()), file=self.file)

    def _identify(self, session: Session) -> None:
        identity = self._identity_from(session)
        if self._settings.no_shapes:
            identity = identity.boxes_only()
        self._known = self.identity = identity
        self.selection = selection_for(self._settings, identity.names, identity.classes, identity.card.conf)
        self.plan = replace(
            self.plan,
            batch=batch_for(self._settings, self.plan, session.signature, self.file, identity),
            sizes_vary=self.plan.device != CPU and sizes_vary(session.signature, identity.card.input),
        )

    def _identity_from(self, session: Session) -> Identity:
        """Work out the model. The verdict is cached for all devices, so it must not rest on a GPU's NaN."""
        identify = partial(identity_of, self._source, self.file, self._layers)
        if session.gpu_index is None:
            return identify(session, self._examples, self._settings.levels)
        if not hides_nan(session, self._is_converted):
            session.refuses_nan = True
            try:
                with suppress(NotFinite):
                    return identify(session, self._examples, self._settings.levels)
            finally:
                session.refuses_nan = False
        return identify(self._open_on_cpu(), self._examples, self._settings.levels)

    def _engine_for(self, session: Session) -> Engine:
        card = self.identity.card
        graphs = self._graphs_for(session)
        limits = box_limits(self.path, self.file, session.signature, self.identity)
        if bundled.KEY in session.signature.metadata:
            return BundleEngine(session, card, limits)
        if self.gpu is None:
            return Engine(session, card, limits)
        from detpost.detector.cuda.engine import CudaEngine
        from detpost.detector.cuda.selftest import ensure_checked

        if card.shapes or card.output.coding == "rotated":
            ensure_checked(self.gpu, shapes=True)
        ragged = bool(self.file.operators & RAGGED) and (self.identity.classes is None or not card.output.nms)
        on_shortage = partial(note_no_workspace, self.steps)
        return CudaEngine(
            session, card, self.gpu, self._is_bound, ragged or self.identity.blind, on_shortage, graphs, limits
        )

    def _warm_up(self, engine: Engine) -> bool:
        """Run one image, since only a run proves that the libraries are there and that it fits. False means NaN."""
        card = self.identity.card
        if self._is_converted or self.plan.effective_provider is not CPU_PROVIDER:
            self._nan_check = NanCheck(self._unconverted, self._unconverted_file, card)
        elif self.gpu is None and self.plan.limit is None:
            return True
        blank = engine.prepare(np.zeros((*card.input.size_wh[::-1], 3), np.uint8))
        kept = engine.run([blank], self.selection)
        if self._nan_check is None:
            return True
        if self._nan_check.gave_nan([blank], kept, self.selection):
            return False
        is_hidden = hides_nan(engine.session, self._is_converted)
        return not (is_hidden and self._nan_check.loses_all_boxes(engine, self.selection))

    def _graphs_for(self, session: Session) -> "Graphs | None":
        if self.graphs is None:
            return None
        from detpost.detector.cuda.graphs import WITHOUT, Graphs, obstacle

        reason = obstacle(session, self.plan, self.identity.blind)
        if reason is None and self.gpu is not None:
            return Graphs(session, self.identity.card, self.gpu, partial(report_step, self.steps), self.graphs)
        if not self._graphs_refused:
            self._graphs_refused = True
            self._report(WITHOUT, str(reason))
        return None

    def _checked_gpu(self) -> "Gpu | None":
        index = self.plan.post_device.gpu
        if index is None:
            return None
        from detpost.detector.cuda.selftest import open_checked

        return self.gpu or open_checked(index)

    def _leave_device(self, error: Exception) -> None:
        if isinstance(error, KernelError) and self.plan.post_device != CPU and self._settings.post == AUTO:
            self.plan = replace(self.plan, post_device=CPU)
            self._kernel_fault = str(error)
        elif isinstance(error, DeviceError) and not isinstance(error, KernelError) and self._may_leave_gpu():
            self._move_to_cpu(str(error))
        else:
            raise error

    def _ensure_nan_fallback(self) -> None:
        """Raise DeviceError if NaN could only be escaped by leaving a device or provider that was asked for."""
        if self._is_converted or self._may_leave_gpu():
            return
        other_way = "leave out --provider" if self.plan.provider else "use --device cpu"
        raise DeviceError(
            f"{self._source.name} gives NaN or infinity on {self._place()} but not on the CPU, as float16 does on some "
            f"hardware; run it in float32, or {other_way}"
        )

    def _fall_back_from_nan(self) -> None:
        if self._is_converted:
            self._half = False
            self.path = self._unconverted
            self.file = self._unconverted_file
            self._report("running in float32", f"float16 gave NaN or infinity on {self._place()}")
        else:
            self._move_to_cpu(f"the model gave NaN or infinity on {self._place()}, as float16 does on some GPUs")

    def _place(self) -> str:
        return str(self.plan.device) if self.plan.device != CPU else self.plan.effective_provider.title

    def _may_leave_gpu(self) -> bool:
        return self._asked == AUTO and self.plan.device != CPU

    def _move_to_cpu(self, cause: Shortfall | str) -> None:
        self._kernel_fault = None
        on_cpu = first_plan(self._settings, CPU)
        self.plan = replace(on_cpu, batch=min(self.plan.batch, self._smallest_batch()))
        self._report("running on the CPU", cause)

    def _smallest_batch(self) -> int:
        return self.plan.batch if self._signature and self._signature.image.batch else 1

    def _fit_estimate(self) -> bool:
        """Step down while the estimate does not fit, but never off the device. Return whether anything changed."""
        before = self.plan
        if before.limit is None and (before.device == CPU or self._gpu_memory is None):
            return False
        while foreseen := step_down.ahead(self.estimate(), self.plan, self._gpu_memory, self._smallest_batch()):
            self.plan, step = foreseen
            report_step(self.steps, step)
        return self.plan is not before

    def _free_on_gpu(self) -> int | None:
        device = self.plan.post_device if self.plan.device == CPU else self.plan.device
        memory = budget.gpu_memory(device.gpu)
        return None if memory is None else memory[0]

    def _step_down(self, shortage: Shortage, free_then: int | None) -> None:
        plan = self.plan
        if self._signature is None and plan.device == CPU:  # the model did not even load
            need = budget.Estimate(self.path.stat().st_size, 0, 0, False)
        else:
            need = self.estimate()
        shortfall = step_down.failed_shortfall(shortage, need, plan, free_then, self._free_on_gpu())
        leaner = step_down.after_failure(shortfall, plan, self._smallest_batch())
        if leaner:
            self.plan, action = leaner
            self._report(action, shortfall)
        elif self._may_leave_gpu():
            self._move_to_cpu(shortfall)
        else:
            raise step_down.out_of_memory(self._source.name, shortage, shortfall, plan, self._settings.half)

    def _report(self, action: str, cause: Shortfall | str) -> None:
        report_step(self.steps, Step(action, cause))
