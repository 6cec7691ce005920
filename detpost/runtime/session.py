"""An ONNX Runtime session that runs where it was told to, or raises."""

import atexit
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from operator import call
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar
from weakref import WeakKeyDictionary

from numpy.typing import NDArray

from detpost.core.candidates import Array
from detpost.core.ort import onnxruntime
from detpost.core.signature import Port, Signature
from detpost.errors import DeviceError, ModelError, OutOfMemory, PluginError
from detpost.gpu.device import Gpu
from detpost.gpu.threads import GpuResource, OneThread, on_own_gpu
from detpost.graph.scan import GraphFile, describe_file, unchanged
from detpost.graph.weights import detached
from detpost.runtime import forks, provider_log
from detpost.runtime.assignment import Assignment
from detpost.runtime.memory import shortage_in
from detpost.runtime.plan import Plan
from detpost.settings import CPU

_Result = TypeVar("_Result")

CUDA_PROVIDER = "CUDAExecutionProvider"
_TYPES = {"float": "float32", "double": "float64"}
_ARENA_REGISTRY = forks.Lock()
# A new CUDA session waits for its whole GPU, which CUDA forbids while any stream there is being captured.
OPENING_OR_CAPTURING = forks.Lock()
_CUDA_FAULT = re.compile(r"(CUDA|CUDNN|CUDNN_FE|CUBLAS) (failure|error)|cuDNN|cudaError|no kernel image")
# Held from here, so that the garbage collector cannot destroy them before a session's last run.
_KEPT: "WeakKeyDictionary[Session, object]" = WeakKeyDictionary()
# At exit, the order of destruction is anybody's guess.
atexit.register(lambda: forks.never_free(list(_KEPT.items())))


class Session(GpuResource):
    _last_run: Literal["done", "queued", "failed"] = "done"
    _thread: OneThread | None = None

    def __init__(self, path: Path, plan: Plan, stream_ptr: int | None = None, file: GraphFile | None = None) -> None:
        """`file` is what the path has to hold. Once loaded, the session needs none of the model's files."""
        self.gpu_index = plan.device.gpu
        self.path, self.file, self._plan = path, file or describe_file(path), plan
        self._binding: Any = None
        with unchanged(path, self.file):
            try:
                self._session = self._open(plan, stream_ptr)
            except DeviceError:
                raise
            except Exception as error:  # ONNX Runtime's errors share no base class
                self._fail(error, "cannot be loaded")
            forks.watch(self)
        self.providers: list[str] = self._session.get_providers()
        self.assignment = None if plan.device == CPU else _assignment(self._session)
        self.signature = Signature(
            tuple(map(_port, self._session.get_inputs())),
            tuple(map(_port, self._session.get_outputs())),
            dict(self._session.get_modelmeta().custom_metadata_map),
        )

    def after_fork(self) -> None:
        forks.never_free(self)

    def run(self, names: Sequence[str], feeds: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        what = f"failed on an input of shape {feeds[self.signature.image.name].shape}"
        return dict(zip(names, self._infer(lambda: self._session.run(list(names), feeds), what), strict=True))

    @property
    def binding(self) -> Any:
        """The inputs and outputs of `run_bound`. Keep no reference: it has to be freed with the session."""
        if self._binding is None:
            self._binding = self._session.io_binding()
        return self._binding

    def run_bound(self, wait: bool = True) -> None:
        """Without `wait`, the run is only queued, and its pinned buffers are held until a run that waits."""
        if not wait and self.gpu_index is not None:
            self._thread = self._thread or OneThread(self.gpu_index)  # a run frees only its own thread's buffers
        self._last_run = "failed"
        self._infer(partial(self._run_with, _run_options(wait)), "failed")
        self._last_run = "done" if wait else "queued"

    def _run_with(self, options: Any) -> None:
        def run() -> None:
            self._kept[0].make_current()  # ONNX Runtime takes that for granted
            self._session.run_with_iobinding(self.binding, options)

        (self._thread or call)(run)

    def keep_alive(self, gpu: Gpu, bound: list[Array]) -> None:
        """Have the owner of the stream, and whatever is in the list of bound arrays, outlive the session."""
        self._kept = _KEPT[self] = gpu, bound

    def before_destruction(self) -> None:
        # Left with pinned buffers, ONNX Runtime would free their arena in a stream's callback, which CUDA forbids.
        if self._thread is None or self._last_run == "done":
            return
        if failed := self._last_run == "failed":
            # Another run would fail too. But even a cancelled one frees the buffers of threads that have ended.
            self._thread.end()
            self._thread = None
        with suppress(Exception):
            self._run_with(_run_options(wait=True, cancelled=failed))
        self._kept[0].drain()

    def ports_on_gpu(self) -> bool:
        """Tell whether only GPU nodes read the inputs and write the outputs."""
        places = *self._session.get_input_memory_infos(), *self._session.get_output_memory_infos()
        return all(place.name == "Cuda" for place in places)

    def for_capture(self, shape: tuple[int, ...], stream_ptr: int) -> "Session":
        """Load the model again for one input shape, so that its arithmetic on shapes is folded away."""
        axes = next(node.shape for node in self._session.get_inputs() if node.name == self.signature.image.name)
        sizes = tuple((axis, size) for axis, size in zip(axes, shape, strict=False) if isinstance(axis, str))
        return Session(self.path, replace(self._plan, captured_sizes=sizes), stream_ptr, self.file)

    @on_own_gpu
    def _open(self, plan: Plan, stream_ptr: int | None) -> Any:
        options = onnxruntime().SessionOptions()
        options.log_severity_level = provider_log.FATAL  # every error is also raised
        options.intra_op_num_threads = plan.threads
        # Spinning threads would take the cores that read and draw between runs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.enable_mem_pattern = not plan.tight
        for axis, size in plan.captured_sizes or ():
            options.add_free_dimension_override_by_name(axis, size)
        with detached(self.path, self.file, options) as model:
            if plan.device == CPU:
                return _open_on_cpu(model, options, plan)
            with OPENING_OR_CAPTURING:
                return _open_on_cuda(model, options, plan, stream_ptr)

    @on_own_gpu
    def _infer(self, inference: Callable[[], _Result], what: str) -> _Result:
        try:
            if self.gpu_index is None:
                return inference()
            with provider_log.muted():
                return inference()
        except Exception as error:
            if "CUDNN_FE failure" not in str(error):
                self._fail(error, what)
        # That message is the same for every cause, a lack of memory among them. Only the log has cuDNN's status.
        try:
            with provider_log.overheard() as heard:
                return inference()
        except Exception as error:
            self._fail(error, what, *re.findall(r"CUDNN_STATUS_\w+", heard.getvalue())[-1:])

    def _fail(self, error: Exception, what: str, cudnn_status: str = "") -> NoReturn:
        if shortage_in(error) or shortage_in(RuntimeError(cudnn_status)):
            raise OutOfMemory(f"{type(error).__name__}: {error} {cudnn_status}") from error
        text = brief(str(error))
        if self.gpu_index is not None and _CUDA_FAULT.search(text):
            culprit = f"cuDNN failed with {cudnn_status}" if cudnn_status else "CUDA failed"
            raise DeviceError(f"{culprit}: {text}; see `detpost doctor`") from error
        if "INVALID_PROTOBUF" in str(error) or "No graph was found" in text or "does not have a graph" in text:
            raise ModelError(_not_a_model(self.path)) from error
        if "is not a registered function/op" in text or "No Op registered" in text:
            cure = "export it without plugins, or run it in its own runtime and pass the outputs to `detpost post`"
            raise PluginError(f"{self.path} {what}: {text}; {cure}") from error
        raise ModelError(f"{self.path} {what}: {text}") from error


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


def _not_a_model(path: Path) -> str:
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            return f"{path} is a Git LFS pointer, not the model itself; fetch it with: git lfs pull"
    return f"{path} is not an ONNX model, or it is cut short; export or download it again"


def _port(node: Any) -> Port:
    dtype = node.type.removeprefix("tensor(").removesuffix(")") if node.type.startswith("tensor(") else node.type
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
        return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"], enable_fallback=False)


def cuda_options(plan: Plan, stream_ptr: int | None) -> dict[str, Any]:
    chosen: dict[str, Any] = {"device_id": plan.device.gpu, "use_tf32": int(plan.tf32)}
    if stream_ptr is not None:
        chosen["user_compute_stream"] = str(stream_ptr)
    if plan.limit is not None:
        chosen["gpu_mem_limit"] = max(plan.limit - plan.reserved, 1)
    if plan.tight:
        chosen["arena_extend_strategy"] = "kSameAsRequested"
    if plan.low_workspace:
        # The first selects cuDNN's fallback engines. The second reaches only FusedConv nodes.
        chosen |= {"cudnn_conv_algo_search": "DEFAULT", "cudnn_conv_use_max_workspace": 0}
    if plan.captured_sizes is not None:
        chosen["enable_cuda_graph"] = 1  # makes it refuse control flow, and copies to or from the CPU
    return chosen


def _open_on_cuda(model: Path | bytes, options: Any, plan: Plan, stream_ptr: int | None) -> Any:
    ort = onnxruntime()
    if CUDA_PROVIDER not in ort.get_available_providers():
        raise DeviceError(
            "this ONNX Runtime is the CPU build; run: pip uninstall -y onnxruntime onnxruntime-gpu "
            "&& pip install 'onnxruntime-gpu[cuda,cudnn]'"
        )
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    providers = [(CUDA_PROVIDER, cuda_options(plan, stream_ptr)), "CPUExecutionProvider"]
    if plan.captured_sizes is not None:  # a job is under way, and listening would swallow what it prints
        with provider_log.muted():
            session = ort.InferenceSession(model, options, providers=providers, enable_fallback=False)
        if CUDA_PROVIDER not in session.get_providers():
            raise DeviceError("ONNX Runtime's CUDA provider did not load a second time")
        return session
    with provider_log.overheard() as heard:
        ort.preload_dlls()
        session = ort.InferenceSession(model, options, providers=providers, enable_fallback=False)
    # A missing library raises nothing: the session just settles on the CPU.
    if CUDA_PROVIDER not in session.get_providers():
        missing = re.search(r"with error: (\S+?):? cannot open|depends on \"(\S+)\" which is missing", heard.getvalue())
        reason = f"{missing[1] or missing[2]} is missing" if missing else brief(heard.getvalue()) or "no reason given"
        raise DeviceError(f"ONNX Runtime's CUDA provider did not load ({reason}); see `detpost doctor`")
    return session


def _assignment(session: Any) -> Assignment:
    on_gpu: Counter[str] = Counter()
    on_cpu: Counter[str] = Counter()
    for part in session.get_provider_graph_assignment_info():
        (on_gpu if part.ep_name == CUDA_PROVIDER else on_cpu).update(node.op_type for node in part.get_nodes())
    return Assignment(on_gpu, on_cpu)
