"""No GPU work depends on a thread's current device or stream, or leaves them changed."""

import gc

import numpy as np
import pytest

import detpost
from detpost import ops
from detpost.gpu.device import open_gpu
from tests import graphs
from tests.emulator.transfer import to_device

pytestmark = pytest.mark.emulated

WHITE = np.full((64, 64, 3), 255, np.uint8)


@pytest.fixture
def model(tmp_path):
    return graphs.brightness_model(tmp_path / "m.onnx")


@pytest.mark.parametrize(("device", "used"), [("cuda:1", {1}), ("cuda:0,cuda:1", {0, 1})])
def test_a_folder_runs_on_the_gpus_asked_for_and_no_other(cli, emulated_gpu, model, write_image, device, used):
    for level in range(140, 250, 5):
        write_image(f"in/{level}.png", level=level)
    job = "in", "-m", model, "--no-images", "--batch", 1, "--device"
    assert cli(*job, device).out == cli(*job, "cpu").out != ""
    assert emulated_gpu.contexts == emulated_gpu.launches.keys() == used


@pytest.mark.parametrize("closed", [True, False])
@pytest.mark.parametrize(("current", "device", "post_device"), [(0, 1, 1), (1, 0, 0), (0, 1, "cpu"), (0, 0, 1)])
def test_the_callers_device_stays_current(emulated_gpu, model, current, device, post_device, closed):
    runtime = emulated_gpu.cuda.runtime
    runtime.setDevice(current)
    detector = detpost.Detector(model, device=device, post_device=post_device)
    assert len(detector(WHITE)) == 2 and runtime.getDevice() == current
    if closed:
        detector.close()
    del detector
    gc.collect()
    assert runtime.getDevice() == current


def test_the_callers_stream_stays_current(emulated_gpu, model):
    stream = emulated_gpu.cuda.Stream(non_blocking=True)
    raw = to_device(open_gpu(), graphs.yolov8_output())
    stream.use()
    for call in (lambda: ops.argmax(raw), lambda: detpost.postprocess(raw), lambda: detpost.Detector(model)(WHITE)):
        assert len(call()) and emulated_gpu.cuda.get_current_stream(0) is stream


def test_arrays_on_another_gpu_are_worked_on_there(fake_cupy):
    gpu = open_gpu(1)
    raw = to_device(gpu, graphs.yolov8_output())
    assert len(detpost.postprocess(raw)[0]) == 2
    assert gpu.fetch(ops.argmax(raw[0, 4:]))[1:].tolist() == [0, 1]
    assert fake_cupy.contexts == {1} and fake_cupy.cuda.runtime.getDevice() == 0
