"""Facts about this machine, as plain data. Whatever is broken becomes a fact, never an exception."""

import ctypes
import platform
import re
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np

from detpost import __version__
from detpost.core.files import cache_folder
from detpost.core.ort import onnxruntime
from detpost.core.wheels import CUPY, ONNX_RUNTIME, OPENCV, Installer, find_installer, package_versions
from detpost.errors import DetpostError, DeviceError, Notice
from detpost.gpu.device import open_gpu
from detpost.gpu.driver import Driver, ask_driver
from detpost.gpu.install import SetupError
from detpost.model.detr.download import GRAPH_VERSION
from detpost.runtime.plan import Plan
from detpost.runtime.providers import CPU_PROVIDER, CUDA_PROVIDER, provider_named
from detpost.runtime.session import Session
from detpost.settings import CPU, DEFAULT_MODEL, device_of

_PACKAGES = (ONNX_RUNTIME, OPENCV, CUPY, re.compile(r"numpy|onnx|nvidia-(cudnn|cublas|cuda-nvrtc).*|tensorrt.*"))
_RUNS_NO_MODEL = "AzureExecutionProvider"  # it is in most wheels, and only calls remote endpoints
_NO_KERNELS = re.compile(r"no kernel image|NoKernelImage|ARCH_MISMATCH")
_NO_MEMORY = re.compile(r"out of memory|Failed to allocate|ALLOC_FAILED", re.IGNORECASE)
_MISSING_LIBRARY = re.compile(
    r"cuDNN is unavailable|cannot open shared object|not found|Failure finding", re.IGNORECASE
)


@dataclass(frozen=True)
class Runtime:
    """The ONNX Runtime that is imported, which need not be the one that pip lists."""

    version: str | None = None
    cuda: int | None = None  # the major version that it was built for; None for the CPU build
    error: str | None = None


@dataclass(frozen=True)
class OpenCv:
    has_windows: bool = False  # it is not a headless build
    error: str | None = None


@dataclass(frozen=True)
class Cache:
    folder: str
    has_default_model: bool
    error: str | None = None


@dataclass(frozen=True)
class Facts:
    detpost: str
    python: str
    system: str
    packages: dict[str, str]
    runtime: Runtime
    driver: Driver | None
    inference: dict[str, Notice | None]  # for each device that was tried, its error or None
    kernels: dict[str, Notice | None]  # likewise
    cache: Cache
    cudnn: tuple[int, int] | None  # the version that is loaded
    providers: dict[str, Notice | None]  # for each provider of this build, why it does not work or None
    opencv: OpenCv
    installer: Installer


def gather() -> Facts:
    driver = ask_driver()
    runtime = _runtime()
    opencv = _opencv()
    gpus = [device_of(index) for index in range(len(driver.gpus) if driver else 0)]
    devices = [] if runtime.error else [CPU, *gpus]
    inference = {str(device): inference_error(Plan(device)) for device in devices}
    kernels = {}
    if not opencv.error and not runtime.error:  # the kernels are compared with code that needs both
        kernels = {str(device): _error_of(partial(_check_kernels, index)) for index, device in enumerate(gpus)}
    return Facts(
        detpost=__version__,
        python=platform.python_version(),
        system=f"{platform.system()} {platform.machine()}",
        packages=package_versions(*_PACKAGES),
        runtime=runtime,
        driver=driver,
        inference=inference,
        kernels=kernels,
        cache=_cache(),
        cudnn=_cudnn() if gpus else None,  # only now, since the convolution loads it
        providers={} if runtime.error else _providers(inference),
        opencv=opencv,
        installer=find_installer(),
    )


def _providers(inference: dict[str, Notice | None]) -> dict[str, Notice | None]:
    """Try each provider of this build with its default options."""
    errors: dict[str, Notice | None] = {}
    for ort_name in onnxruntime().get_available_providers():
        if ort_name == _RUNS_NO_MODEL:
            continue
        provider = provider_named(ort_name)
        device = device_of(0) if provider.on_cuda else CPU
        if str(device) not in inference:
            errors[provider.name] = Notice("no-gpu", "there is no NVIDIA GPU")
        elif provider in (CPU_PROVIDER, CUDA_PROVIDER):
            errors[provider.name] = inference[str(device)]
        else:
            plan = Plan(device, provider=provider, provider_options=provider.defaults)
            errors[provider.name] = inference_error(plan, with_advice=True)
    return errors


def inference_error(plan: Plan, with_advice: bool = False) -> Notice | None:
    """Say why a model cannot run by this plan. Only a run shows that: a listed provider may not load."""
    return _error_of(partial(_run_convolution, plan), with_advice)


def _run_convolution(plan: Plan) -> None:
    from onnx import parser

    # Conv needs cuDNN; Neg needs the kernels that the wheel itself holds for this GPU.
    model = parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 13]>
        check (float[1, 1, 4, 4] images) => (float[1, 1, 3, 3] sums) <float[1, 1, 2, 2] weights = {1, 2, 3, 4}> {
            convolved = Conv(images, weights)
            sums = Neg(convolved)
        }""")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "check.onnx")
        path.write_bytes(model.SerializeToString())
        sums = Session(path, plan).run(["sums"], {"images": np.ones((1, 1, 4, 4), np.float32)})["sums"]
    if not np.allclose(sums, -10, atol=0.01):
        raise DeviceError(f"a convolution gave {sums.ravel().tolist()} instead of -10 throughout")


def _check_kernels(index: int) -> None:
    from detpost.detector.cuda import selftest  # it imports OpenCV, which may be broken

    gpu = open_gpu(index)
    selftest.check_kernels(gpu)
    selftest.check_operations(gpu)


def _error_of(attempt: Callable[[], object], with_advice: bool = False) -> Notice | None:
    try:
        attempt()
    except DetpostError as error:
        # The faults give better advice than one error can, since they see the whole installation.
        text = error.args[0] if isinstance(error, SetupError) and not with_advice else str(error)
        return failure(error.code or "error", text)
    except Exception as error:  # a broken installation can raise anything
        return failure("error", f"{type(error).__name__}: {error}")
    return None


def failure(code: str, text: str) -> Notice:
    """Give an error the code of its cause. CUDA's libraries and ONNX Runtime tell that only in words."""
    text = " ".join(text.split())
    if _NO_KERNELS.search(text):
        code = "no-kernels"
    elif _NO_MEMORY.search(text):
        code = "no-memory"
    elif code == "missing-library" or (code != "self-test" and _MISSING_LIBRARY.search(text)):
        code = "missing-cudnn" if "cudnn" in text.lower() else "missing-library"
    return Notice(code, text)


def _opencv() -> OpenCv:
    # Removing one of two wheels leaves a folder that imports but is empty.
    error = _error_of(lambda: import_module("cv2").resize)
    if error:
        return OpenCv(error=error.message)
    version = getattr(import_module("cv2"), "version", None)  # only the wheels have this module
    return OpenCv(has_windows=not getattr(version, "headless", True))


def _runtime() -> Runtime:
    error = _error_of(lambda: (onnxruntime().InferenceSession, onnxruntime().__version__))
    if error:
        return Runtime(error=error.message)
    ort = onnxruntime()
    built_for = getattr(ort, "cuda_version", None)
    return Runtime(ort.__version__, int(built_for.split(".")[0]) if built_for else None)


def _cudnn() -> tuple[int, int] | None:
    try:
        version = ctypes.CDLL("cudnn64_9.dll" if sys.platform == "win32" else "libcudnn.so.9").cudnnGetVersion()
    except OSError:
        return None
    return version // 10_000, version % 10_000 // 100


def _cache() -> Cache:
    folder = cache_folder()
    has_model = False
    try:
        has_model = (folder / f"{DEFAULT_MODEL}-v{GRAPH_VERSION}.onnx").is_file()
        nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        return Cache(str(folder), has_model, error.strerror or str(error))
    return Cache(str(folder), has_model)
