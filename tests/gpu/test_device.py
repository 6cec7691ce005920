import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from detpost.errors import DeviceError
from detpost.gpu import device, driver
from detpost.postprocessing.cuda.structs import JOB, program_for
from tests.emulator.transfer import to_device, to_host

PROGRAM = program_for(np.dtype(np.float32), 4, False)


def test_strided_copies_cast_on_any_thread(gpu):
    values = np.arange(24, dtype=np.int64).reshape(2, 3, 4)

    def work():
        target = to_device(gpu, np.zeros((2, 5, 3), np.float16))
        gpu.copy(target[:, 1:], to_device(gpu, values).transpose(0, 2, 1))
        return to_host(gpu, target)

    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(work).result()
    np.testing.assert_array_equal(result, np.pad(values.transpose(0, 2, 1), [(0, 0), (1, 0), (0, 0)]))


def test_empty_arrays_and_memory_figures(gpu):
    assert to_host(gpu, gpu.empty((0, 4), np.float32)).shape == (0, 4)
    gpu.release()
    free, total = gpu.memory()
    assert 0 < free <= total


@pytest.mark.emulated
def test_a_gpu_that_is_not_there_is_named(fake_cupy):
    with pytest.raises(DeviceError, match="no GPU 3: found 2"):
        device.open_gpu(3)


def test_missing_cupy_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(DeviceError, match=r"CuPy is not installed.*detpost doctor"):
        device.open_gpu()


def test_real_cupy_without_a_driver_gives_the_reason():
    if driver.present():
        pytest.skip("this machine has a GPU")
    done = subprocess.run([sys.executable, "-c", "from detpost.gpu.device import *; open_gpu()"], capture_output=True)
    last_line = done.stderr.decode().splitlines()[-1]
    if "CuPy is not installed" in last_line:
        pytest.skip("CuPy is not installed")
    assert "DeviceError: CUDA cannot start (cudaError" in last_line


@pytest.mark.parametrize(("status", "expected"), [(0, True), (100, False), (34, False), (803, True)])
def test_present_asks_the_driver(monkeypatch, status, expected):
    monkeypatch.setattr(driver, "_library", lambda: SimpleNamespace(cuInit=lambda flags: status))
    assert driver.present() is expected


def test_probing_is_quiet_and_leaves_cupy_alone():
    code = "import sys, detpost.postprocessing.cuda.select, detpost.gpu.driver as d; d.present()"
    code += "; print('cupy' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("False\n", "")


@pytest.mark.emulated
@pytest.mark.parametrize("misuse", [np.asarray, np.sum, list, lambda a: a + 1, lambda a: a[[0]], lambda a: a == 0])
def test_the_emulator_refuses_host_reads(emulator, misuse):
    with pytest.raises(TypeError):
        misuse(emulator.empty((2, 3), np.float32))


@pytest.mark.emulated
def test_an_emulated_download_lands_only_at_the_wait(emulator):
    host = emulator.pinned(3, np.int32)
    emulator.download(host, to_device(emulator, np.int32([1, 2, 3])))
    assert host.tolist() != [1, 2, 3]
    emulator.wait()
    assert host.tolist() == [1, 2, 3]


@pytest.mark.emulated
@pytest.mark.parametrize(
    "arguments",
    [(), (1,), (np.zeros(2, JOB),), (np.zeros(1, np.dtype([(n, JOB[n]) for n in JOB.names[::-1]], align=True)),)],
)
def test_the_emulator_checks_arguments_against_the_signature(emulator, arguments):
    with pytest.raises(TypeError, match="gate"):
        emulator.launch(PROGRAM, "gate", (1,), 128, *arguments)


@pytest.mark.emulated
def test_an_empty_grid_launches_nothing(emulator):
    emulator.launch(PROGRAM, "gate", (0, 1), 128, np.zeros(1, JOB))
    assert emulator.calls["launch"] == 0
