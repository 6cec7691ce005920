"""From facts to faults, each with its cause and the commands that fix it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from detpost.core.wheels import CUPY, ONNX_RUNTIME, OPENCV, installed
from detpost.errors import Notice
from detpost.gpu.driver import Driver
from detpost.gpu.install import JETSON_ADVICE, OLDEST_GPU, newest_cuda
from detpost.jobs.doctor.facts import Facts

# For each major version of CUDA, what the extras `cuda12` and `cuda` install.
RUNTIMES = {12: "onnxruntime-gpu[cuda,cudnn]>=1.24,<1.27", 13: "onnxruntime-gpu[cuda,cudnn]>=1.27"}
CUPYS = {12: "cupy-cuda12x>=14", 13: "cupy-cuda13x>=14"}
OLD_CUDNN = "nvidia-cudnn-cu12>=9,<9.11"
_OLDEST_CUPY = 14
_CUDNN_FROM_TURING = (9, 11)
_USUAL_RUNTIMES = ("onnxruntime", "onnxruntime-gpu")
_USE_CPU = "detpost IMAGES --device cpu"


@dataclass(frozen=True)
class SetupFault:
    kind: str
    cause: str
    commands: tuple[str, ...]


def faults_of(facts: Facts) -> list[SetupFault]:
    """List the faults, without those that only follow from another."""
    driver = facts.driver
    faults = list(_driver_faults(driver)) if driver else []
    if driver is None or not driver.gpus or faults or _other_runtime(facts):
        faults += _runtime_faults(facts, None)
        faults += _cupy_conflict(facts, None)
    else:
        cuda = _suitable_cuda(facts, driver)
        faults += list(_runtime_faults(facts, cuda)) or _inference_faults(facts, driver, cuda)
        faults += list(_cupy_conflict(facts, cuda)) or _kernel_faults(facts, cuda)
    return [*faults, *_opencv_faults(facts), *_cache_faults(facts)]


def _driver_faults(driver: Driver) -> Iterator[SetupFault]:
    if driver.error:
        cause = f"the NVIDIA driver does not start ({driver.error}); reboot if it was just updated, else reinstall it"
        yield SetupFault("driver", cause, ("nvidia-smi",))
    elif driver.gpus and driver.cuda[0] < min(RUNTIMES):
        cause = (
            f"the driver runs CUDA up to {_dotted(driver.cuda)}, and detpost needs 12; "
            "install NVIDIA's driver 525 or later, or use the CPU"
        )
        yield SetupFault("old-driver", cause, (_USE_CPU,))


def _dotted(version: tuple[int, int]) -> str:
    return f"{version[0]}.{version[1]}"


def _suitable_cuda(facts: Facts, driver: Driver) -> int:
    """Keep the installed major version if driver and GPUs allow it."""
    # The CUDA 12 wheels also hold portable code, which serves GPUs that they have no kernels for.
    lacks_kernels = any(error.code == "no-kernels" for error in facts.inference.values() if error)
    if lacks_kernels or facts.runtime.cuda == 12:
        return 12
    return newest_cuda(driver)


def _other_runtime(facts: Facts) -> str | None:
    """Return a wheel such as onnxruntime-openvino. Nothing brings one along, so the user has chosen it."""
    return next((name for name in installed(ONNX_RUNTIME, facts.packages) if name not in _USUAL_RUNTIMES), None)


def _cuda_runtime(cuda: int) -> tuple[str, ...]:
    return (RUNTIMES[cuda], OLD_CUDNN) if cuda == 12 else (RUNTIMES[cuda],)


def _reinstall_runtime(facts: Facts, cuda: int | None) -> tuple[str, ...]:
    wanted = _cuda_runtime(cuda) if cuda else (_other_runtime(facts) or "onnxruntime",)
    return facts.installer.replace(installed(ONNX_RUNTIME, facts.packages), *wanted)


def _overwrite_each_other(wheels: list[str]) -> str:
    return f"{' and '.join(wheels)} are installed together, and overwrite each other"


def _runtime_faults(facts: Facts, cuda: int | None) -> Iterator[SetupFault]:
    """Check ONNX Runtime's wheels. `cuda` is None unless a GPU is to be used."""
    fix = _reinstall_runtime(facts, cuda)
    wheels = installed(ONNX_RUNTIME, facts.packages)
    error = facts.runtime.error or facts.inference.get("cpu")
    note = ""
    if cuda == 12 and facts.system.endswith("aarch64"):  # PyPI has no such wheel
        note = f"; {JETSON_ADVICE}"
        fix = facts.installer.replace(wheels, "NVIDIAS_WHEEL.whl")
    if len(wheels) > 1:
        yield SetupFault("both-wheels", _overwrite_each_other(wheels) + note, fix)
    elif error:
        yield SetupFault("runtime", f"ONNX Runtime does not work ({error}){note}", fix)
    elif cuda and facts.runtime.cuda is None and any(facts.inference.values()):
        yield SetupFault("cpu-wheel", f"there is a GPU, but this ONNX Runtime is the CPU build{note}", fix)


def _opencv_faults(facts: Facts) -> Iterator[SetupFault]:
    wheels = installed(OPENCV, facts.packages)
    if facts.opencv.error:
        kind = "opencv"
        cause = f"OpenCV does not work ({facts.opencv.error})"
    elif len(wheels) > 1:
        kind = "both-opencvs"
        cause = _overwrite_each_other(wheels)
    else:
        return
    # A build with windows needs system libraries that servers lack, so it is kept only where it has just loaded.
    wanted = "opencv-contrib-python" if any("contrib" in name for name in wheels) else "opencv-python"
    if not facts.opencv.has_windows:
        wanted += "-headless"
    if wanted in wheels:
        wanted += f"=={facts.packages[wanted]}"  # a newer one may ask for another NumPy
    yield SetupFault(kind, cause, facts.installer.replace(wheels, wanted))


def _inference_faults(facts: Facts, driver: Driver, cuda: int) -> Iterator[SetupFault]:
    built_for = facts.runtime.cuda or cuda
    reinstall = _reinstall_runtime(facts, cuda)
    if built_for > driver.cuda[0] and any(facts.inference.values()):
        cause = f"ONNX Runtime is built for CUDA {built_for}, but the driver runs CUDA up to {_dotted(driver.cuda)}"
        yield SetupFault("cuda-mismatch", cause, reinstall)
        return
    for index, gpu in enumerate(driver.gpus):
        device = f"cuda:{index}"
        error = facts.inference.get(device)
        named = f"{device} ({gpu.name}, compute capability {_dotted(gpu.capability)})"
        # One small convolution may pass where a model's would not, so these two go by the versions.
        if (error and error.code == "no-kernels") or gpu.capability < OLDEST_GPU.get(built_for, (0, 0)):
            cause = f"ONNX Runtime {facts.runtime.version}, built for CUDA {built_for}, has no kernels for {named}"
            other_wheel_helps = built_for != cuda and gpu.capability >= OLDEST_GPU[cuda]
            yield SetupFault("card-unsupported", cause, reinstall if other_wheel_helps else (_USE_CPU,))
        elif facts.cudnn and facts.cudnn >= _CUDNN_FROM_TURING and gpu.capability < OLDEST_GPU[13]:
            cause = f"cuDNN {_dotted(facts.cudnn)} does not support {named}: 9.11 dropped Pascal and Volta"
            yield SetupFault("card-unsupported", cause, facts.installer.install(OLD_CUDNN))
        elif error:
            yield _failed_inference(facts, device, error, cuda)


def _failed_inference(facts: Facts, device: str, error: Notice, cuda: int) -> SetupFault:
    if error.code == "no-memory":
        return SetupFault("memory", f"{device} is full ({error}); see which programs hold its memory", ("nvidia-smi",))
    if error.code not in ("missing-library", "missing-cudnn"):
        return SetupFault("inference", f"models do not run on {device}: {error}", _reinstall_runtime(facts, cuda))
    fix = facts.installer.install(*_cuda_runtime(cuda))
    if error.code == "missing-cudnn":
        return SetupFault("cudnn", f"cuDNN 9 cannot be loaded for {device} ({error})", fix)
    return SetupFault("cuda-libraries", f"{device} lacks a library of CUDA {facts.runtime.cuda or cuda}: {error}", fix)


def _cupy_conflict(facts: Facts, cuda: int | None) -> Iterator[SetupFault]:
    wheels = installed(CUPY, facts.packages)
    if len(wheels) > 1:
        wanted = CUPYS[cuda or (12 if facts.runtime.cuda == 12 else 13)]
        yield SetupFault("both-cupys", _overwrite_each_other(wheels), facts.installer.replace(wheels, wanted))


def _kernel_faults(facts: Facts, cuda: int) -> Iterator[SetupFault]:
    wheels = installed(CUPY, facts.packages)
    errors = {device: error for device, error in facts.kernels.items() if error}
    install = facts.installer.install(CUPYS[cuda])
    if not wheels and errors:
        yield SetupFault("cupy", "CuPy is not installed, so post-processing cannot run on the GPU", install)
        return
    for wheel in wheels:
        built_for = re.match(r"cupy-cuda(\d\d)", wheel)
        version = facts.packages[wheel]
        if built_for and int(built_for[1]) != cuda:
            cause = f"CuPy is built for CUDA {built_for[1]}, but driver, GPU and ONNX Runtime call for CUDA {cuda}"
            yield SetupFault("cupy-mismatch", cause, facts.installer.replace(wheels, CUPYS[cuda]))
            return
        if int(version.partition(".")[0]) < _OLDEST_CUPY:
            yield SetupFault("cupy-old", f"CuPy {version} is too old; detpost needs {_OLDEST_CUPY} or later", install)
            return
    for device, error in errors.items():
        if error.code == "no-memory":
            yield SetupFault("memory", f"{device} is too full for the kernels ({error})", ("nvidia-smi",))
        elif error.code == "self-test":
            yield SetupFault("kernels", f"{device}: {error}", ("detpost IMAGES --post-device cpu",))
        else:  # the runtime's extras bring the compiler and the headers that CuPy needs
            fix = facts.installer.replace(wheels, CUPYS[cuda], RUNTIMES[cuda])
            yield SetupFault("cupy-broken", f"the kernels do not start on {device}: {error}", fix)


def _cache_faults(facts: Facts) -> Iterator[SetupFault]:
    cache = facts.cache
    if cache.error and not cache.has_default_model:
        cause = f"{cache.folder} cannot be written ({cache.error}), so the default model cannot be kept"
        command = "setx DETPOST_CACHE " if facts.system.startswith("Windows") else "export DETPOST_CACHE="
        yield SetupFault("cache", cause, (command + "WRITABLE_FOLDER",))
