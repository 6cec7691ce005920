import shutil

import pytest

from detpost.gpu.device import Gpu, present
from tests.emulator.fake_cupy import emulated_gpu


@pytest.fixture
def emulator():
    """A `Gpu` on the emulator, for tests that read its `calls`. Mark them `emulated`."""
    if not shutil.which("g++"):
        pytest.skip("the kernel emulator needs g++")
    return emulated_gpu()


@pytest.fixture(
    params=[pytest.param("emulated", marks=pytest.mark.emulated), pytest.param("card", marks=pytest.mark.gpu)]
)
def gpu(request):
    """A `Gpu`: once on the emulator, once on a card."""
    if request.param == "emulated":
        return request.getfixturevalue("emulator")
    if not present():
        pytest.skip("no NVIDIA card")
    return Gpu()
