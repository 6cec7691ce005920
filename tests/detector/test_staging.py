import numpy as np
import pytest

from tests.emulator import inputs


@pytest.mark.parametrize("form", inputs.FORMS, ids=str)
def test_the_kernel_is_within_one_grey_level_of_the_cpu(gpu, form):
    inputs.check(gpu, *form)


@pytest.mark.emulated
def test_the_emulator_shows_a_missing_event_wait(emulator, monkeypatch):
    monkeypatch.setattr(emulator, "follow", lambda event: None)
    with pytest.raises(AssertionError, match="values differ"):
        inputs.check(emulator, *inputs.FORMS[0])


@pytest.mark.emulated
def test_the_emulator_shows_a_slot_reused_too_early(emulator):
    pinned, arrived, target = emulator.pinned(4, np.uint8), emulator.event(), emulator.empty(4, np.uint8, ahead=True)
    emulator.upload_ahead(target, pinned, arrived)
    emulator.follow(arrived)
    pinned[:] = 1
    with pytest.raises(AssertionError, match="changed during its upload"):
        emulator.wait()
