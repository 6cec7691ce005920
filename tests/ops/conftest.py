import pytest

from detpost.gpu.device import Gpu, present
from detpost.ops import card
from tests.ops.reference import Side


@pytest.fixture
def on_card(gpu, monkeypatch):
    monkeypatch.setattr(card, "_opened", lambda index: gpu)
    return Side(gpu)


@pytest.fixture
def emulated(emulator, monkeypatch):
    monkeypatch.setattr(card, "_opened", lambda index: emulator)
    return Side(emulator)


@pytest.fixture(
    params=["numpy", pytest.param("emulated", marks=pytest.mark.emulated), pytest.param("card", marks=pytest.mark.gpu)]
)
def side(request):
    """Where the operations run: NumPy, and both sides of the `gpu` fixture."""
    if request.param == "emulated":
        return request.getfixturevalue("emulated")
    if request.param == "card" and not present():
        pytest.skip("no NVIDIA card")
    return Side(Gpu() if request.param == "card" else None)
