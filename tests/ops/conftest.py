import pytest

from detpost.gpu import driver
from detpost.gpu.device import open_gpu
from tests.emulator.fixtures import EMULATED_AND_REAL
from tests.ops.reference import Side


@pytest.fixture
def on_gpu(gpu):
    return Side(gpu)


@pytest.fixture
def emulated(emulator):
    return Side(emulator)


@pytest.fixture(params=["numpy", *EMULATED_AND_REAL])
def side(request):
    """Where the operations run: NumPy, and both sides of the `gpu` fixture."""
    if request.param == "emulated":
        return request.getfixturevalue("emulated")
    if request.param == "GPU" and not driver.present():
        pytest.skip("no NVIDIA GPU")
    return Side(open_gpu() if request.param == "GPU" else None)
