"""An ONNX Runtime session that runs where its plan says, or raises."""

import atexit
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from operator import call
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from detpost.core.candidates import Array
from detpost.core.ort import onnxruntime
from detpost.core.signature import Port, Signature
from detpost.errors import DeviceError, ModelError, OutOfMemory, PluginError
from detpost.gpu.install import SetupError, install_advice
from detpost.gpu.threads import GpuResource, OneThread, on_own_gpu
from detpost.graph.scan import GraphFile, describe_file, unchanged
from detpost.graph.weights import detached
from detpost.runtime import forks, provider_log
from detpost.runtime.assignment import Assignment
from detpost.runtime.memory import shortage_in
from detpost.runtime.plan import Plan
from detpost.runtime.providers import CPU_PROVIDER, CUDA_PROVIDER, Provider

if TYPE_CHECKING:
    from detpost.gpu.device import Gpu

_Result = TypeVar("_Result")
_Providers = list[tuple[Provider, Mapping[str, Any]]]

_TYPES = {"float": "float32", "double": "float64"}
_ARENA_REGISTRY = forks.Lock()
# A new CUDA session waits for its whole GPU, which CUDA forbids while any stream there is being captured.
OPENING_OR_CAPTURING = forks.Lock()
_CUDA_FAULT = re.compile(r"(CUDA|CUDNN|CUDNN_FE|CUBLAS) (failure|error)|cuDNN|cudaError|no kernel image")
_MISSING_LIBRARY = re.compile(r'with error: (\S+?):? cannot open|depends on "(\S+)" which is missing')
# Held from here, so that the garbage collector cannot destroy them before a session's last run.
_KEPT: "WeakKeyDictionary[Session, object]" = WeakKeyDictionary()
# At exit, the order of destruction is anybody's guess.
atexit.register(lambda: forks.never_free(list(_KEPT.items())))


class NotFinite(Exception):
    """A session that `refuses_nan` gave NaN or infinity."""


class Session(GpuResource):
    refuses_nan = False  # for `run`
    _last_run: Literal["done", "queued", "failed"] = "done"
    _thread: OneThread | None = None

    def __init__(self, path: Path, plan: Plan, stream_ptr: int | None = None, file: GraphFile | None = None) -> None:
        """`file` is what the path has to hold. Once loaded, the session needs none of the model's files."""
        self.gpu_index = plan.device.gpu
        self.path = path.absolute()
        self.file = file or describe_file(path)
        self.plan = plan
        self._given_path = path
        self._provider = plan.effective_provider
        self._binding: Any = None
        # DirectML forbids runs side by side, and the other providers that compile use all their hardware for one.
        self._turn: AbstractContextManager[None] = forks.Lock() if plan.compiles else nullcontext()
        with unchanged(path, self.file):
            try:
                self._session = self._open(plan, stream_ptr)
            except DeviceError:
                raise
            except Exception as error:  # ONNX Runtime's errors share no base class
                self._fail(error, "cannot be loaded")
            forks.watch(self)
        self.providers = [CPU_PROVIDER.ort_name]  # those that run at least one node
        self.assignment: Assignment | None = None
        if self._provider is not CPU_PROVIDER:
            self._read_assignment()
        self.signature = Signature(
            tuple(map(_port, self._session.get_inputs())),
            tuple(map(_port, self._session.get_outputs())),
            dict(self._session.get_modelmeta().custom_metadata_map),
        )

    def _read_assignment(self) -> None:
        nodes: dict[str, Counter[str]] = {name: Counter() for name in self._session.get_providers()}
        for part in self._session.get_provider_graph_assignment_info():
            nodes.setdefault(part.ep_name, Counter()).update(node.op_type for node in part.get_nodes())
        self.providers = [name for name, operators in nodes.items() if operators]
        on_cpu = nodes.pop(CPU_PROVIDER.ort_name, Counter())
        self.assignment = Assignment(self._provider.title, sum(nodes.values(), Counter()), on_cpu)
        if self.plan.provider is not None and self._provider.ort_name not in self.providers:
            raise DeviceError(
                f"{_described(self.plan)} takes no node of {self._given_path}, so it would run nothing; "
                f"{_provider_advice(self.plan)}"
            )

    def after_fork(self) -> None:
        forks.never_free(self)

    def run(self, names: Sequence[str], feeds: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        what = f"failed on an input of shape {feeds[self.signature.image.name].shape}"
        outputs = self._infer(lambda: self._session.run(list(names), feeds), what)
        if self.refuses_nan and not all(map(_is_finite, outputs)):
            raise NotFinite
        return dict(zip(names, outputs, strict=True))

    @property
    def binding(self) -> Any:
        """The inputs and outputs of `run_bound`. Keep no reference: it has to be freed with the session."""
        if self._binding is None:
            self._binding = self._session.io_binding()
        return self._binding

    def run_bound(self, wait: bool = True) -> None:
        """Without `wait`, the run is only queued, and its pinned buffers are held until a run that waits."""
        # A run frees only its own thread's buffers. A session for a graph also makes cuBLAS and cuDNN handles for each
        # thread, which must happen in the runs before the capture.
        needs_one_thread = not wait or self.plan.captured
        if needs_one_thread and self._thread is None and self.gpu_index is not None:
            self._thread = OneThread(self.gpu_index)
        self._last_run = "failed"
        self._infer(partial(self._run_with, _run_options(wait)), "failed")
        self._last_run = "done" if wait else "queued"

    def _run_with(self, options: Any) -> None:
        def run() -> None:
            self._kept[0].make_current()  # ONNX Runtime takes that for granted
            self._session.run_with_iobinding(self.binding, options)

        (self._thread or call)(run)

    def keep_alive(self, gpu: "Gpu", bound: list[Array]) -> None:
        """Have the owner of the stream, and whatever is in the list of bound arrays, outlive the session."""
        self._kept = _KEPT[self] = gpu, bound

    def before_destruction(self) -> None:
        # Left with pinned buffers, ONNX Runtime would free their arena in a stream's callback, which CUDA forbids.
        if self._thread is None or self._last_run == "done":
            return
        failed = self._last_run == "failed"
        if failed:
            # Another run would fail too. But even a cancelled one frees the buffers of threads that have ended.
            self._thread.end()
            self._thread = None
        with suppress(Exception):
            self._run_with(_run_options(wait=True, cancelled=failed))
        self._kept[0].drain()

    def ports_on_gpu(self) -> bool:
        """Return whether only GPU nodes read the inputs and write the outputs."""
        places = *self._session.get_input_memory_infos(), *self._session.get_output_memory_infos()
        return all(place.name == "Cuda" for place in places)

    def named_axes(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
        """Return the size that each named free axis has in inputs of these shapes."""
        sizes = {}
        for node in self._session.get_inputs():
            for axis, size in zip(node.shape, shapes.get(node.name, ()), strict=False):
                if isinstance(axis, str):
                    sizes[axis] = size
        return sizes

    def for_capture(self, shape: tuple[int, ...], stream_ptr: int) -> "Session":
        """Load the model again for one input shape, so that its arithmetic on shapes is folded away."""
        plan = replace(self.plan, captured=True, fixed_axes=self.named_axes({self.signature.image.name: shape}))
        return Session(self.path, plan, stream_ptr, self.file)

    @on_own_gpu
    def _open(self, plan: Plan, stream_ptr: int | None) -> Any:
        options = onnxruntime().SessionOptions()
        options.log_severity_level = provider_log.FATAL  # every error is also raised
        options.intra_op_num_threads = plan.threads
        # Spinning threads would take the cores that read and draw between runs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if plan.shares_cores:
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.enable_mem_pattern = not plan.tight
        for axis, size in plan.fixed_axes.items():
            options.add_free_dimension_override_by_name(axis, size)
        with detached(self.path, self.file, options) as model:
            if self._provider is CPU_PROVIDER:
                return _open_on_cpu(model, options, plan)
            if not self._provider.on_cuda:
                return _open_checked(model, options, plan, [(self._provider, plan.provider_options)])
            with OPENING_OR_CAPTURING:
                return _open_on_cuda(model, options, plan, stream_ptr)

    @on_own_gpu
    def _infer(self, inference: Callable[[], _Result], what: str) -> _Result:
        try:
            if self._provider is CPU_PROVIDER:
                return inference()
            with self._turn, provider_log.muted():
                return inference()
        except Exception as error:
            if "CUDNN_FE failure" not in str(error):
                self._fail(error, what)
        # That message is the same for every cause, a lack of memory among them. Only the log has cuDNN's status.
        try:
            with provider_log.captured() as printed:
                return inference()
        except Exception as error:
            self._fail(error, what, *re.findall(r"CUDNN_STATUS_\w+", printed.getvalue())[-1:])

    def _fail(self, error: Exception, what: str, cudnn_status: str = "") -> NoReturn:
        if shortage_in(error) or shortage_in(RuntimeError(cudnn_status)):
            raise OutOfMemory(f"{type(error).__name__}: {error} {cudnn_status}") from error
        text = brief(str(error))
        if self.gpu_index is not None and _CUDA_FAULT.search(text):
            culprit = f"cuDNN failed with {cudnn_status}" if cudnn_status else "CUDA failed"
            advice = install_advice() if "cuDNN is unavailable" in text else "see `detpost doctor`"
            raise SetupError(f"{culprit}: {text}", advice) from error
        if "INVALID_PROTOBUF" in str(error) or "No graph was found" in text or "does not have a graph" in text:
            raise ModelError(_not_a_model(self._given_path)) from error
        if self._provider.libraries and f"install {self._provider.title} libraries" in text:
            cause = f"ONNX Runtime's {self._provider.title} provider did not load (its libraries are missing)"
            raise SetupError(cause, _library_advice(self._provider), code="missing-library") from error
        if self.plan.provider is not None:
            what = f"{what} with {_described(self.plan)}"
            text = f"{text.removesuffix('.')}; {_provider_advice(self.plan)}"
        if "is not a registered function/op" in text or "No Op registered" in text:
            advice = "export it without plugins, or run it in its own runtime and pass the outputs to `detpost post`"
            raise PluginError(f"{self._given_path} {what}: {text}; {advice}") from error
        raise ModelError(f"{self._given_path} {what}: {text}") from error


@cache
def _run_options(wait: bool, cancelled: bool = False) -> Any:
    options = onnxruntime().RunOptions()
    options.terminate = cancelled
    options.add_run_config_entry("disable_synchronize_execution_providers", str(int(not wait)))
    # ONNX Runtime's own graphs belong to the thread that made them, and could not hold our kernels.
    options.add_run_config_entry("gpu_graph_id", "-1")
    return options


def brief(message: str) -> str:
    """Strip ONNX Runtime's codes, source paths and C++ signatures from a message."""
    text = " ".join(re.sub(r"\x1b\[[0-9;]*m|\x00", "", message).split())
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:", "", text)
    text = re.sub(
        r"\S+\.(?:cc|h|cu|cpp):\d+ (?:[^()]*\((?:[^()]|\([^()]*\))*\)(?: const)?(?: \[with [^\]]*\])?)?", "", text
    )
    return re.sub(r" ; GPU=.*", "", text).strip()[:400]


def _described(plan: Plan) -> str:
    """Name the plan's provider, with the options that the user gave."""
    title = plan.effective_provider.title
    return f"{title} ({', '.join(plan.given_options)})" if plan.given_options else title


def _provider_advice(plan: Plan) -> str:
    provider = plan.effective_provider
    if not plan.given_options:
        return f"{provider.title} may not support this model, so try it without --provider"
    hint = f" ({provider.options_hint})" if provider.options_hint else ""
    return f"check the provider's options{hint}, or leave out --provider"


def _is_finite(output: object) -> bool:
    return not isinstance(output, np.ndarray) or output.dtype.kind != "f" or bool(np.isfinite(output).all())


def _not_a_model(path: Path) -> str:
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            return f"{path} is a Git LFS pointer, not the model itself; fetch it with: git lfs pull"
    return f"{path} is not an ONNX model, or it is cut short; export or download it again"


def _port(node: Any) -> Port:
    dtype = node.type
    if dtype.startswith("tensor("):
        dtype = dtype.removeprefix("tensor(").removesuffix(")")
    shape = tuple(size if isinstance(size, int) and size > 0 else None for size in node.shape or ())
    return Port(node.name, _TYPES.get(dtype, dtype), shape)


def _open_on_cpu(model: Path | bytes, options: Any, plan: Plan) -> Any:
    ort = onnxruntime()
    # Only the process-wide arena takes a cap. Registering anew leaves earlier sessions with the arena that they have.
    with _ARENA_REGISTRY:
        if plan.limit is not None or plan.tight:
            memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
            arena = ort.OrtArenaCfg({"max_mem": plan.limit or 0, "arena_extend_strategy": int(plan.tight)})
            ort.create_and_register_allocator(memory, arena)
            options.add_session_config_entry("session.use_env_allocators", "1")
        return _new_session(model, options, plan, [])


def cuda_options(plan: Plan, stream_ptr: int | None) -> dict[str, Any]:
    chosen: dict[str, Any] = {"device_id": plan.device.gpu, "use_tf32": int(plan.tf32)}
    if stream_ptr is not None:
        chosen["user_compute_stream"] = str(stream_ptr)
    if plan.limit is not None:
        chosen["gpu_mem_limit"] = max(plan.limit - plan.reserved, 1)
    if plan.tight:
        chosen["arena_extend_strategy"] = "kSameAsRequested"
    if plan.sizes_vary:
        # Each new size plans every convolution again, and the default search is cuDNN's slow heuristic.
        chosen["cudnn_conv_algo_search"] = "HEURISTIC"
    if plan.provider is CUDA_PROVIDER:
        chosen |= plan.provider_options
    if plan.low_workspace:
        # The first selects cuDNN's fallback engines. The second reaches only FusedConv nodes.
        chosen |= {"cudnn_conv_algo_search": "DEFAULT", "cudnn_conv_use_max_workspace": 0}
    if plan.captured:
        chosen["enable_cuda_graph"] = 1  # makes it refuse control flow, and copies to or from the CPU
    return chosen


def _open_on_cuda(model: Path | bytes, options: Any, plan: Plan, stream_ptr: int | None) -> Any:
    if CUDA_PROVIDER.ort_name not in onnxruntime().get_available_providers():
        raise SetupError("this ONNX Runtime has no CUDA provider", install_advice(has_cuda_provider=False))
    on_cuda = cuda_options(plan, stream_ptr)
    providers: _Providers = [(CUDA_PROVIDER, on_cuda)]
    if plan.compiles:  # CUDA takes the nodes that TensorRT leaves
        shared: dict[str, Any] = {key: on_cuda[key] for key in ("device_id", "user_compute_stream") if key in on_cuda}
        providers.insert(0, (plan.effective_provider, {**plan.provider_options, **shared}))
    return _open_checked(model, options, plan, providers)


def _open_checked(model: Path | bytes, options: Any, plan: Plan, providers: _Providers) -> Any:
    """Open a session, and raise unless all its providers loaded. ONNX Runtime would settle on the CPU instead."""
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if plan.captured:  # a job is under way, and capturing the log would swallow what it prints
        with provider_log.muted():
            session = _new_session(model, options, plan, providers)
        printed = ""
    else:
        with provider_log.captured() as log_text:
            _preload(plan.effective_provider)
            session = _new_session(model, options, plan, providers)
        printed = log_text.getvalue()
    for provider, _ in reversed(providers):
        if provider.ort_name not in session.get_providers():
            raise _load_error(provider, plan, printed)
    return session


def _new_session(model: Path | bytes, options: Any, plan: Plan, providers: _Providers) -> Any:
    return onnxruntime().InferenceSession(
        model,
        options,
        providers=[*((provider.ort_name, dict(given)) for provider, given in providers), CPU_PROVIDER.ort_name],
        enable_fallback=False,
        disabled_optimizers=list(plan.disabled_optimizers),
    )


def _preload(provider: Provider) -> None:
    """Load the libraries that came as wheels, for which the providers have no search path."""
    if provider.on_cuda:
        onnxruntime().preload_dlls()
    if provider.preload is not None:
        with suppress(ImportError):  # they may be on the system's path instead
            import_module(provider.preload)


def _library_advice(provider: Provider) -> str:
    cuda = str(getattr(onnxruntime(), "cuda_version", "")).partition(".")[0]
    return f'run: pip install "{str(provider.libraries).format(cuda=cuda)}"'


def _load_error(provider: Provider, plan: Plan, printed: str) -> SetupError:
    missing = _MISSING_LIBRARY.search(printed)
    if missing:
        reason = f"{missing[1] or missing[2]} is missing"
    else:
        first_entry = re.sub(r"^.*?\[[EW]:onnxruntime[^\]]*\]", "", printed.strip().partition("\n")[0])
        reason = brief(first_entry) or "no reason given"
    if provider is CUDA_PROVIDER:
        advice = install_advice()
    elif missing and provider.libraries:
        advice = _library_advice(provider)
    else:
        advice = f"check {_described(plan)} and the installation of {provider.package or provider.ort_name}"
    cause = f"ONNX Runtime's {provider.title} provider did not load ({reason})"
    return SetupError(cause, advice, code="missing-library" if missing else None)
