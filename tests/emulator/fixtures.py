import shutil
from functools import partial

import pytest

from detpost.detector import postprocess
from detpost.gpu import driver
from detpost.gpu.device import Gpu, open_gpu
from detpost.ops import cuda
from tests.emulator.fake_cupy import FakeCupy, open_emulated
from tests.emulator.fake_provider import FakeCudaSession

EMULATED_AND_REAL = [pytest.param("emulated", marks=pytest.mark.emulated), pytest.param("GPU", marks=pytest.mark.gpu)]


def _forget_open_gpus():
    cuda._opened.cache_clear()
    postprocess._on_gpu.cache_clear()


def emulate(monkeypatch, cupy):
    monkeypatch.setattr("detpost.gpu.device._import_cupy", lambda: cupy)
    monkeypatch.setattr(Gpu, "ort_device", "cpu")
    monkeypatch.setattr(driver, "current_gpu", cupy.cuda.runtime.getDevice)
    monkeypatch.setattr(driver, "bind_thread", lambda index: None)


@pytest.fixture
def fake_cupy(monkeypatch):
    """Put the emulator in CuPy's place, with two GPUs. Mark the test `emulated`."""
    if not shutil.which("g++"):
        pytest.skip("the kernel emulator needs g++")
    cupy = FakeCupy()
    emulate(monkeypatch, cupy)
    _forget_open_gpus()
    yield cupy
    _forget_open_gpus()


@pytest.fixture
def emulator(fake_cupy):
    """A `Gpu` on the emulator, for tests that read its `calls`."""
    return open_emulated(fake_cupy)


@pytest.fixture
def emulated_gpu(fake_cupy, monkeypatch):
    """Let `device="cuda"` work on the emulator."""
    monkeypatch.setattr(driver, "present", lambda: True)
    monkeypatch.setattr("detpost.runtime.session._open_on_cuda", partial(FakeCudaSession, fake_cupy))
    return fake_cupy


@pytest.fixture(params=EMULATED_AND_REAL)
def gpu(request):
    """A `Gpu`: once on the emulator, once on the real CuPy."""
    if request.param == "emulated":
        return request.getfixturevalue("emulator")
    if not driver.present():
        pytest.skip("no NVIDIA GPU")
    return open_gpu()


@pytest.fixture(params=EMULATED_AND_REAL)
def any_gpu(request):
    """Let `device="cuda"` work: once on the emulator, once on the real CUDA provider."""
    if request.param == "emulated":
        request.getfixturevalue("emulated_gpu")
    elif not driver.present():
        pytest.skip("no NVIDIA GPU")
    return request.param
