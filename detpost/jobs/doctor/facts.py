"""Facts about this machine, as plain data. Whatever is broken becomes a fact, never an exception."""

import ctypes
import platform
import re
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path

import numpy as np

from detpost import __version__
from detpost.core.files import cache_folder
from detpost.core.ort import onnxruntime
from detpost.detector.cuda import selftest
from detpost.errors import DetpostError, DeviceError
from detpost.gpu.device import open_gpu
from detpost.gpu.driver import Driver, ask_driver
from detpost.model.detr.download import GRAPH_VERSION
from detpost.runtime.plan import Plan
from detpost.runtime.session import Session
from detpost.settings import DEFAULT_MODEL, device_of

_PACKAGES = re.compile(r"numpy|onnx|onnxruntime(-gpu)?|opencv-.*|cupy(-cuda.*)?|nvidia-(cudnn|cublas|cuda-nvrtc).*")
_ADVICE = re.compile(r"; (run: |see `detpost doctor`).*")


@dataclass(frozen=True)
class Runtime:
    """The ONNX Runtime that is imported, which need not be the one that pip lists."""

    version: str | None = None
    cuda: int | None = None  # the major version that it was built for; None for the CPU build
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
    inference: dict[str, str | None]  # for each device that was tried, its error or None
    kernels: dict[str, str | None]  # likewise
    cache: Cache
    cudnn: tuple[int, int] | None = None  # the version that is loaded


def gather() -> Facts:
    driver, runtime = ask_driver(), _runtime()
    gpus = range(len(driver.gpus) if driver else 0)
    devices = [] if runtime.error else [None, *gpus]
    return Facts(
        __version__,
        platform.python_version(),
        f"{platform.system()} {platform.machine()}",
        _packages(),
        runtime,
        driver,
        {str(device_of(index)): inference_error(index) for index in devices},
        {str(device_of(index)): _error_of(partial(_check_kernels, index)) for index in gpus},
        _cache(),
        _cudnn() if gpus else None,  # only now, since the convolution loads it
    )


def inference_error(index: int | None) -> str | None:
    """Say why a model cannot run on a GPU, or on the CPU. Only a run tells: a listed provider may not load."""
    return _error_of(partial(_run_convolution, index))


def _run_convolution(index: int | None) -> None:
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
        sums = Session(path, Plan(device_of(index))).run(["sums"], {"images": np.ones((1, 1, 4, 4), np.float32)})[
            "sums"
        ]
    if not np.allclose(sums, -10, atol=0.01):
        raise DeviceError(f"a convolution gave {sums.ravel().tolist()} instead of -10 throughout")


def _check_kernels(index: int) -> None:
    gpu = open_gpu(index)
    selftest.check_kernels(gpu)
    selftest.check_operations(gpu)


def _error_of(attempt: Callable[[], object]) -> str | None:
    try:
        attempt()
    except Exception as error:  # a broken installation can raise anything
        text = " ".join(str(error).split())
        # The advice in a message is left to the faults, which see the whole image.
        return _ADVICE.sub("", text) if isinstance(error, DetpostError) else f"{type(error).__name__}: {text}"
    return None


def _runtime() -> Runtime:
    # Removing one of two wheels leaves a folder that imports but is empty.
    if error := _error_of(lambda: (onnxruntime().InferenceSession, onnxruntime().__version__)):
        return Runtime(error=error)
    ort = onnxruntime()
    built_for = getattr(ort, "cuda_version", None)
    return Runtime(ort.__version__, int(built_for.split(".")[0]) if built_for else None)


def _cudnn() -> tuple[int, int] | None:
    try:
        version = ctypes.CDLL("cudnn64_9.dll" if sys.platform == "win32" else "libcudnn.so.9").cudnnGetVersion()
    except OSError:
        return None
    return version // 10_000, version % 10_000 // 100


def _packages() -> dict[str, str]:
    found: dict[str, str] = {}
    for distribution in metadata.distributions():
        name = (distribution.name or "").lower().replace("_", "-")
        if _PACKAGES.fullmatch(name):
            found.setdefault(name, distribution.version)
    return dict(sorted(found.items()))


def _cache() -> Cache:
    folder, has_model = cache_folder(), False
    try:
        has_model = (folder / f"{DEFAULT_MODEL}-v{GRAPH_VERSION}.onnx").is_file()
        nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        return Cache(str(folder), has_model, error.strerror or str(error))
    return Cache(str(folder), has_model)
