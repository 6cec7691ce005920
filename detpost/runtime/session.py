"""An ONNX Runtime session that runs where it was told to, or raises."""

import io
import os
import re
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, NoReturn

from numpy.typing import NDArray

from detpost.core.ort import onnxruntime
from detpost.core.signature import Port, Signature
from detpost.errors import DeviceError, ModelError, OutOfMemory
from detpost.runtime.memory import shortage_in
from detpost.runtime.plan import Plan

CUDA_PROVIDER = "CUDAExecutionProvider"
_TYPES = {"float": "float32", "double": "float64"}
_ARENA_REGISTRY = threading.Lock()
_FATAL, _WARNING = 4, 2
_CUDA_FAULT = re.compile(r"(CUDA|CUDNN|CUDNN_FE|CUBLAS) (failure|error)|cuDNN|cudaError|no kernel image")


class Session:
    def __init__(self, path: Path, plan: Plan, stream_ptr: int | None = None) -> None:
        ort = onnxruntime()
        self._path, self._plan = path, plan
        options = ort.SessionOptions()
        options.log_severity_level = _FATAL  # every error is also raised
        options.intra_op_num_threads = plan.threads
        # Spinning threads would take the cores that read and draw between runs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.enable_mem_pattern = not plan.tight
        try:
            if plan.card is None:
                self._session = _open_on_cpu(path, options, plan)
            else:
                self._session = _open_on_cuda(path, options, plan, stream_ptr)
        except DeviceError:
            raise
        except Exception as error:  # ONNX Runtime's errors share no base class
            self._fail(error, "cannot be loaded")
        self._unsynchronised = ort.RunOptions()
        self._unsynchronised.add_run_config_entry("disable_synchronize_execution_providers", "1")
        self.providers: list[str] = self._session.get_providers()
        self.signature = Signature(
            tuple(map(_port, self._session.get_inputs())),
            tuple(map(_port, self._session.get_outputs())),
            dict(self._session.get_modelmeta().custom_metadata_map),
        )

    def run(self, names: Sequence[str], feeds: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        try:
            return dict(zip(names, self._session.run(list(names), feeds), strict=True))
        except Exception as error:
            self._fail(error, "failed on an input of shape " + str(feeds[self.signature.image.name].shape))

    def binding(self) -> Any:
        return self._session.io_binding()

    def run_bound(self, binding: Any, wait: bool) -> None:
        """Without `wait`, the outputs are ready only for later work on the shared stream."""
        try:
            self._session.run_with_iobinding(binding, None if wait else self._unsynchronised)
        except Exception as error:
            self._fail(error, "failed")

    def _fail(self, error: Exception, what: str) -> NoReturn:
        if shortage_in(error):
            raise OutOfMemory(str(error)) from error
        text = brief(str(error))
        if self._plan.card is not None and _CUDA_FAULT.search(text):
            raise DeviceError(f"CUDA failed: {text}") from error
        if "INVALID_PROTOBUF" in str(error) or "No graph was found" in text or "does not have a graph" in text:
            raise ModelError(_not_a_model(self._path)) from error
        if "is not a registered function/op" in text or "No Op registered" in text:
            text += "; export it without plugins, or run it in its own runtime and pass the outputs to `detpost post`"
        raise ModelError(f"{self._path} {what}: {text}") from error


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


def _open_on_cpu(path: Path, options: Any, plan: Plan) -> Any:
    ort = onnxruntime()
    # Only the process-wide arena takes a cap. Registering anew leaves earlier sessions with the arena that they have.
    with _ARENA_REGISTRY:
        if plan.limit is not None or plan.tight:
            memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
            arena = ort.OrtArenaCfg({"max_mem": plan.limit or 0, "arena_extend_strategy": int(plan.tight)})
            ort.create_and_register_allocator(memory, arena)
            options.add_session_config_entry("session.use_env_allocators", "1")
        return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def cuda_options(plan: Plan, stream_ptr: int | None) -> dict[str, Any]:
    chosen: dict[str, Any] = {"device_id": plan.card, "use_tf32": int(plan.tf32)}
    if stream_ptr is not None:
        chosen["user_compute_stream"] = str(stream_ptr)
    if plan.limit is not None:
        chosen["gpu_mem_limit"] = plan.limit
    if plan.tight:
        chosen["arena_extend_strategy"] = "kSameAsRequested"
    if plan.low_workspace:
        # The first selects cuDNN's fallback engines. The second reaches only FusedConv nodes.
        chosen |= {"cudnn_conv_algo_search": "DEFAULT", "cudnn_conv_use_max_workspace": 0}
    return chosen


def _open_on_cuda(path: Path, options: Any, plan: Plan, stream_ptr: int | None) -> Any:
    ort = onnxruntime()
    if CUDA_PROVIDER not in ort.get_available_providers():
        raise DeviceError(
            "this ONNX Runtime is the CPU build; run: pip uninstall -y onnxruntime onnxruntime-gpu "
            "&& pip install 'onnxruntime-gpu[cuda,cudnn]'"
        )
    with _overheard() as heard:
        ort.preload_dlls()
        ort.set_default_logger_severity(_WARNING)
        providers = [(CUDA_PROVIDER, cuda_options(plan, stream_ptr)), "CPUExecutionProvider"]
        session = ort.InferenceSession(path, options, providers=providers, enable_fallback=False)
    # A missing library raises nothing: the session just settles on the CPU.
    if CUDA_PROVIDER not in session.get_providers():
        missing = re.search(r"with error: (\S+?):? cannot open|depends on \"(\S+)\" which is missing", heard.getvalue())
        reason = f"{missing[1] or missing[2]} is missing" if missing else brief(heard.getvalue()) or "no reason given"
        raise DeviceError(f"ONNX Runtime's CUDA provider did not load ({reason}); see `detpost doctor`")
    return session


@contextmanager
def _overheard() -> Iterator[io.StringIO]:
    """Collect what the library prints, natively too: that is the only place where it names a missing library."""
    heard = io.StringIO()
    sys.stderr.flush()
    saved = os.dup(2)
    with tempfile.TemporaryFile() as native, redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        os.dup2(native.fileno(), 2)
        try:
            yield heard
        finally:
            os.dup2(saved, 2)
            os.close(saved)
            native.seek(0)
            heard.write(native.read().replace(b"\0", b"").decode(errors="replace"))
