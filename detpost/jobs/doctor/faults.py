"""From facts to faults, each with its cause and the commands that mend it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from detpost.gpu.driver import Driver
from detpost.jobs.doctor.facts import Facts

# For each major version of CUDA, what the extras `cuda12` and `cuda` install.
RUNTIMES = {12: "onnxruntime-gpu[cuda,cudnn]>=1.24,<1.27", 13: "onnxruntime-gpu[cuda,cudnn]>=1.27"}
CUPYS = {12: "cupy-cuda12x>=14", 13: "cupy-cuda13x>=14"}
OLD_CUDNN = "nvidia-cudnn-cu12>=9,<9.11"
_OLDEST_CUPY = 14
_OLDEST_GPU = {12: (6, 0), 13: (7, 5)}
_CUDNN_FROM_TURING = (9, 11)
_WHEELS = ("onnxruntime", "onnxruntime-gpu")
_NO_KERNELS = re.compile(r"no kernel image|NoKernelImage|ARCH_MISMATCH")
_NO_MEMORY = re.compile(r"out of memory|Failed to allocate|ALLOC_FAILED", re.IGNORECASE)
_MISSING_LIBRARY = re.compile(r"is missing|cannot open shared object|not found|Failure finding", re.IGNORECASE)
_USE_CPU = "detpost PICTURES --device cpu"


@dataclass(frozen=True)
class Fault:
    kind: str
    cause: str
    commands: tuple[str, ...]


def faults_of(facts: Facts) -> list[Fault]:
    """List the faults, without those that only follow from another."""
    driver = facts.driver
    if driver and (fault := _driver_fault(driver)):
        found = [fault, *_installation_faults(facts, None)]
    elif driver and driver.gpus:
        cuda = _suitable_cuda(facts, driver)
        found = list(_installation_faults(facts, cuda)) or list(_inference_faults(facts, driver, cuda))
        found += _kernel_faults(facts, cuda)
    else:
        found = list(_installation_faults(facts, None))
    if facts.cache.error and not facts.cache.has_default_model:
        cause = f"{facts.cache.folder} cannot be written ({facts.cache.error}), so the default model cannot be kept"
        command = "setx DETPOST_CACHE " if facts.system.startswith("Windows") else "export DETPOST_CACHE="
        found.append(Fault("cache", cause, (command + "WRITABLE_FOLDER",)))
    return found


def _driver_fault(driver: Driver) -> Fault | None:
    if driver.error:
        cause = f"the NVIDIA driver does not start ({driver.error}); reboot if it was just updated, else reinstall it"
        return Fault("driver", cause, ("nvidia-smi",))
    if driver.gpus and driver.cuda[0] < min(RUNTIMES):
        cause = "the driver runs CUDA up to {}.{}, and detpost needs 12; install NVIDIA's driver 525 or later, or use"
        return Fault("old-driver", cause.format(*driver.cuda) + " the CPU", (_USE_CPU,))
    return None


def _suitable_cuda(facts: Facts, driver: Driver) -> int:
    """Keep the installed major version if driver and GPUs allow it."""
    old_gpu = any(gpu.capability < _OLDEST_GPU[13] for gpu in driver.gpus)
    if driver.cuda[0] < 13 or old_gpu:
        return 12
    # The CUDA 12 wheels also hold portable code, which serves GPUs that they have no kernels for.
    if any(_NO_KERNELS.search(error or "") for error in facts.inference.values()):
        return 12
    return facts.runtime.cuda if facts.runtime.cuda in RUNTIMES else 13


def _reinstall_runtime(cuda: int | None) -> tuple[str, ...]:
    wheel = f'"{RUNTIMES[cuda]}"' + f' "{OLD_CUDNN}"' * (cuda == 12) if cuda else "onnxruntime"
    return f"pip uninstall -y {' '.join(_WHEELS)}", f"pip install {wheel}"


def _installation_faults(facts: Facts, cuda: int | None) -> Iterator[Fault]:
    """Check ONNX Runtime's wheels. `cuda` is None without a usable GPU."""
    mend = _reinstall_runtime(cuda)
    if all(wheel in facts.packages for wheel in _WHEELS):
        yield Fault("both-wheels", "onnxruntime and onnxruntime-gpu are both installed, and overwrite each other", mend)
    elif error := facts.runtime.error or facts.inference.get("cpu"):
        yield Fault("runtime", f"ONNX Runtime does not work ({error})", mend)
    elif cuda and facts.runtime.cuda is None and any(facts.inference.values()):
        yield Fault("cpu-wheel", "there is a GPU, but this ONNX Runtime is the CPU build", mend)


def _inference_faults(facts: Facts, driver: Driver, cuda: int) -> Iterator[Fault]:
    built_for, mend = facts.runtime.cuda or cuda, _reinstall_runtime(cuda)
    if built_for > driver.cuda[0] and any(facts.inference.values()):
        cause = "ONNX Runtime is built for CUDA {}, but the driver runs CUDA up to {}.{}"
        yield Fault("cuda-mismatch", cause.format(built_for, *driver.cuda), mend)
        return
    for index, gpu in enumerate(driver.gpus):
        error = facts.inference.get(device := f"cuda:{index}") or ""
        named = "{} ({}, compute capability {}.{})".format(device, gpu.name, *gpu.capability)
        # One small convolution may pass where a model's would not, so these two go by the versions.
        if _NO_KERNELS.search(error) or gpu.capability < _OLDEST_GPU.get(built_for, (0, 0)):
            cause = f"ONNX Runtime {facts.runtime.version}, built for CUDA {built_for}, has no kernels for {named}"
            other_wheel_helps = built_for != cuda and gpu.capability >= _OLDEST_GPU[cuda]
            yield Fault("card-unsupported", cause, mend if other_wheel_helps else (_USE_CPU,))
        elif facts.cudnn and facts.cudnn >= _CUDNN_FROM_TURING and gpu.capability < _OLDEST_GPU[13]:
            cause = "cuDNN {}.{} does not support {}: 9.11 dropped Pascal and Volta".format(*facts.cudnn, named)
            yield Fault("card-unsupported", cause, (f'pip install "{OLD_CUDNN}"',))
        elif not error:
            continue
        elif _NO_MEMORY.search(error):
            yield Fault("memory", f"{device} is full ({error}); see which programs hold its memory", ("nvidia-smi",))
        elif "cuDNN is unavailable" in error or (_MISSING_LIBRARY.search(error) and "cudnn" in error.lower()):
            yield Fault("cudnn", f"cuDNN 9 cannot be loaded for {device} ({error})", mend[1:])
        elif _MISSING_LIBRARY.search(error):
            yield Fault("cuda-libraries", f"{device} lacks a library of CUDA {built_for}: {error}", mend[1:])
        else:
            yield Fault("inference", f"models do not run on {device}: {error}", mend)


def _kernel_faults(facts: Facts, cuda: int) -> Iterator[Fault]:
    installed = [name for name in facts.packages if name.startswith("cupy")]
    errors = {device: error for device, error in facts.kernels.items() if error}
    mend = (f'pip install "{CUPYS[cuda]}"',)
    replace = (f"pip uninstall -y {' '.join(installed)}", *mend)
    built_for = re.match(r"cupy-cuda(\d\d)", installed[0]) if installed else None
    if not installed and errors:
        yield Fault("cupy", "CuPy is not installed, so post-processing cannot run on the GPU", mend)
    elif len(installed) > 1:
        yield Fault("both-cupys", f"{' and '.join(installed)} are installed, and overwrite each other", replace)
    elif built_for and int(built_for[1]) != cuda:
        cause = f"CuPy is built for CUDA {built_for[1]}, but driver, GPU and ONNX Runtime call for CUDA {cuda}"
        yield Fault("cupy-mismatch", cause, replace)
    elif installed and int((version := facts.packages[installed[0]]).partition(".")[0]) < _OLDEST_CUPY:
        yield Fault("cupy-old", f"CuPy {version} is too old; detpost needs {_OLDEST_CUPY} or later", mend)
    else:
        for device, error in errors.items():
            if _NO_MEMORY.search(error):
                yield Fault("memory", f"{device} is too full for the kernels ({error})", ("nvidia-smi",))
            elif "self-test" in error:
                yield Fault("kernels", f"{device}: {error}", ("detpost PICTURES --post-device cpu",))
            else:  # the runtime's extras bring the compiler and the headers that CuPy needs
                commands = (replace[0], f'{mend[0]} "{RUNTIMES[cuda]}"')
                yield Fault("cupy-broken", f"the kernels do not start on {device}: {error}", commands)
