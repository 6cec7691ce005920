import ctypes
import tomllib
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from detpost.core.wheels import Installer
from detpost.gpu import driver
from detpost.gpu.driver import Driver, GpuFacts, ask_driver
from detpost.gpu.install import SetupError
from detpost.jobs.doctor.facts import Cache, Facts, OpenCv, Runtime, failure, inference_error
from detpost.jobs.doctor.faults import CUPYS, OLD_CUDNN, RUNTIMES, faults_of
from detpost.runtime.plan import Plan

GPU = GpuFacts("Some GPU", (8, 6), 8 << 30, 7 << 30)
PACKAGES = {"onnxruntime-gpu": "1.32.0", "cupy-cuda13x": "14.2.0"}
SOUND = Facts(
    *("0.1.0", "3.11.7", "Linux x86_64", PACKAGES, Runtime("1.32.0", 13), Driver((13, 0), (GPU,))),
    *(
        {"cpu": None, "cuda:0": None},
        {"cuda:0": None},
        Cache("cache", True),
        None,
        {},
        OpenCv(),
        Installer("python", "pip"),
    ),
)
NO_GPU = {"driver": None, "inference": {"cpu": None}, "kernels": {}}
CUDA_12 = {"runtime": Runtime("1.26.0", 12), "packages": {"onnxruntime-gpu": "1.26.0", "cupy-cuda12x": "14.2.0"}}
NO_KERNELS = "CUDA error cudaErrorNoKernelImageForDevice:no kernel image is available for execution on the device"


def failing(error, code="error"):
    return {"inference": {"cpu": None, "cuda:0": failure(code, error)}}


def kernels(error, code="error"):
    return {"kernels": {"cuda:0": failure(code, error)}}


def gpu(*capability):
    return {"driver": Driver((13, 0), (replace(GPU, capability=capability),))}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        CUDA_12,
        CUDA_12 | gpu(6, 1) | {"cudnn": (9, 10)},
        CUDA_12 | gpu(7, 5) | {"cudnn": (9, 11)},
        NO_GPU | {"packages": {"onnxruntime": "1.32.0"}, "runtime": Runtime("1.32.0")},
        NO_GPU | {"driver": Driver((11, 4))},
        failing("no CUDA provider") | {"packages": {"onnxruntime-openvino": "1.24.1"}, "runtime": Runtime("1.24.1")},
        {"cache": Cache("cache", True, "Read-only file system")},
    ],
)
def test_sound_machines_have_no_fault(changes):
    assert faults_of(replace(SOUND, **changes)) == []


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (failing("the CPU build") | {"runtime": Runtime("1.32.0")}, {"cpu-wheel": RUNTIMES[13]}),
        (
            failing("the CPU build")
            | CUDA_12
            | {"runtime": Runtime("1.32.0"), "system": "Linux aarch64", "driver": Driver((12, 6), (GPU,))},
            {"cpu-wheel": "NVIDIAS_WHEEL"},
        ),
        ({"packages": PACKAGES | {"onnxruntime": "1.32.0"}}, {"both-wheels": RUNTIMES[13]}),
        (NO_GPU | {"packages": PACKAGES | {"onnxruntime": "1.32.0"}}, {"both-wheels": "pip install onnxruntime"}),
        ({"runtime": Runtime(error="ImportError"), "inference": {}}, {"runtime": RUNTIMES[13]}),
        (
            failing("CUDA failure 35") | {"driver": Driver((12, 8), (GPU,))} | kernels("cannot start"),
            {"cuda-mismatch": RUNTIMES[12], "cupy-mismatch": CUPYS[12]},
        ),
        ({"packages": CUDA_12["packages"]}, {"cupy-mismatch": CUPYS[13]}),
        ({"packages": PACKAGES | CUDA_12["packages"]}, {"both-cupys": CUPYS[13]}),
        (failing("CUDA failed: cuDNN is unavailable or disabled"), {"cudnn": RUNTIMES[13]}),
        (failing("did not load (libcudnn.so.9 is missing)", "missing-library") | CUDA_12, {"cudnn": RUNTIMES[12]}),
        (failing("did not load (libcublasLt.so.13 is missing)", "missing-library"), {"cuda-libraries": RUNTIMES[13]}),
        ({"packages": {}} | kernels("CuPy is not installed"), {"cupy": CUPYS[13]}),
        (failing("CUBLAS failure 8") | gpu(7, 0), {"card-unsupported": RUNTIMES[12], "cupy-mismatch": CUPYS[12]}),
        (failing(NO_KERNELS) | gpu(10, 0), {"card-unsupported": RUNTIMES[12], "cupy-mismatch": CUPYS[12]}),
        (failing(NO_KERNELS) | gpu(5, 0) | CUDA_12, {"card-unsupported": "--device cpu"}),
        (CUDA_12 | gpu(7, 0) | {"cudnn": (9, 11)}, {"card-unsupported": OLD_CUDNN}),
        (gpu(6, 1), {"card-unsupported": OLD_CUDNN, "cupy-mismatch": CUPYS[12]}),
        ({"packages": PACKAGES | {"cupy-cuda13x": "13.6.0"}}, {"cupy-old": CUPYS[13]}),
        (failing("CUDA failure 2: out of memory"), {"memory": "nvidia-smi"}),
        (failing("something new"), {"inference": RUNTIMES[13]}),
        (kernels("a pixel is off", "self-test"), {"kernels": "--post-device cpu"}),
        (kernels("select.cu cannot be compiled"), {"cupy-broken": CUPYS[13]}),
        (NO_GPU | {"driver": Driver((13, 0), error="cuInit gave 803")}, {"driver": "nvidia-smi"}),
        ({"driver": Driver((11, 8), (GPU,))}, {"old-driver": "--device cpu"}),
        ({"cache": Cache("cache", False, "Permission denied")}, {"cache": "DETPOST_CACHE"}),
    ],
)
def test_each_fault_has_its_command(changes, expected):
    faults = faults_of(replace(SOUND, **changes))
    assert [fault.kind for fault in faults] == list(expected)
    for fault in faults:
        assert expected[fault.kind] in fault.commands[-1]


def test_the_commands_install_what_the_extras_do():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = {
        name: [requirement.partition(";")[0] for requirement in requirements]
        for name, requirements in project["optional-dependencies"].items()
    }
    assert extras["cuda"] == [CUPYS[13], RUNTIMES[13]] and extras["cuda12"] == [CUPYS[12], RUNTIMES[12], OLD_CUDNN]


def put(pointer, value):
    (pointer if isinstance(pointer, ctypes.Array) else pointer.contents).value = value


@pytest.mark.parametrize(
    ("started", "context", "expected"),
    [
        (0, 0, Driver((12, 8), (GPU,))),
        (0, 2, Driver((12, 8), (replace(GPU, free_bytes=None),))),
        (100, 0, Driver((12, 8))),
        (34, 0, None),
        (803, 0, Driver((12, 8), error="cuInit gave SOME_NAME (803)")),
    ],
)
def test_the_driver_is_read_without_cupy(monkeypatch, started, context, expected):
    library = SimpleNamespace(
        cuInit=lambda flags: started,
        cuGetErrorName=lambda status, name: put(name, b"SOME_NAME"),
        cuDriverGetVersion=lambda version: put(version, 12080),
        cuDeviceGetCount=lambda count: put(count, 1),
        cuDeviceGet=put,
        cuDeviceGetName=lambda name, size, device: put(name, b"Some GPU"),
        cuDeviceTotalMem_v2=lambda total, device: put(total, 8 << 30),
        cuDeviceGetAttribute=lambda value, which, device: put(value, {18: 0, 75: 8, 76: 6}[which]),
        cuDevicePrimaryCtxRetain=lambda handle, device: context,
        cuMemGetInfo_v2=lambda free, total: put(free, 7 << 30),
        **dict.fromkeys(["cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2", "cuDevicePrimaryCtxRelease_v2"], lambda _: 0),
    )
    monkeypatch.setattr(driver, "_library", lambda: library)
    assert ask_driver() == expected


def test_a_fact_holds_the_cause_without_the_advice(monkeypatch):
    def refuse(path, plan):
        raise SetupError("a library is missing", "install it", code="missing-library")

    monkeypatch.setattr("detpost.jobs.doctor.facts.Session", refuse)
    assert inference_error(Plan()) == ("missing-library", "a library is missing")


@pytest.mark.parametrize(
    ("wheels", "changes", "kind", "kept"),
    [
        ("onnxruntime-gpu onnxruntime-openvino", {}, "both-wheels", "onnxruntime-openvino"),
        ("onnxruntime onnxruntime-directml onnxruntime-gpu", {}, "both-wheels", "onnxruntime-directml"),
        ("onnxruntime-openvino", {"runtime": Runtime(error="empty")}, "runtime", "onnxruntime-openvino"),
        ("opencv-python opencv-python-headless", {}, "both-opencvs", "opencv-python-headless==4.1"),
        ("opencv-python opencv-python-headless", {"opencv": OpenCv(True)}, "both-opencvs", "opencv-python==4.1"),
        ("opencv-contrib-python opencv-python-headless", {}, "both-opencvs", "opencv-contrib-python-headless"),
        ("opencv-python", {"opencv": OpenCv(error="no libGL")}, "opencv", "opencv-python-headless"),
        ("cupy-cuda12x cupy-cuda13x", {}, "both-cupys", '"cupy-cuda13x>=14"'),
    ],
)
def test_all_wheels_of_a_folder_go_and_one_comes_back(wheels, changes, kind, kept):
    packages = dict.fromkeys([*wheels.split(), "onnxruntime-extensions"], "4.1")
    (fault,) = faults_of(replace(SOUND, **NO_GPU, **changes, packages=packages))
    assert fault.kind == kind
    assert fault.commands == (f"python -m pip uninstall -y {wheels}", f"python -m pip install {kept}")


def test_the_commands_work_without_pip():
    assert Installer("python", "uv").replace(["a"], "b>1") == (
        "uv pip uninstall --python python a",
        'uv pip install --python python "b>1"',
    )
    assert Installer("python", "ensurepip").install("b") == ("python -m ensurepip", "python -m pip install b")
