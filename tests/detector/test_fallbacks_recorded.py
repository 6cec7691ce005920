import json

import numpy as np
import pytest

import detpost
from detpost.detector.cuda.engine import CudaEngine
from detpost.detector.engine import Engine
from detpost.postprocessing.cuda.select import CudaSelector
from tests import graphs

IMAGE = np.full((64, 64, 3), 200, np.uint8)


def fail_once(monkeypatch):
    run, failures = Engine.run, [MemoryError()]

    def short_of_memory(*arguments):
        if failures:
            raise failures.pop()
        return run(*arguments)

    monkeypatch.setattr(Engine, "run", short_of_memory)


@pytest.mark.emulated
def test_selecting_without_workspace_is_a_step(emulated_gpu, model, monkeypatch):
    def full(*arguments):
        raise MemoryError

    detpost.Detector(model, device="cuda")  # passes the self-test while there is memory
    monkeypatch.setattr(CudaSelector, "_buffer", full)
    detector = detpost.Detector(model, device="cuda")
    assert detector(IMAGE).labels == detpost.Detector(model, device="cpu")(IMAGE).labels != []
    (step,) = detector.describe()["devices"]["steps"]
    assert step["action"] == "selecting boxes on the CPU" and step["need"] > 0


def test_a_resumed_run_keeps_the_steps_of_its_earlier_records(cli, write_image, model, monkeypatch, tmp_path):
    write_image("in/a.png")
    fail_once(monkeypatch)
    for name in ("in/b.png", "in/c.png"):
        assert cli("in", "-m", model, "-o", "run", "--device", "cpu").status == 0
        write_image(name)
    header = json.loads((tmp_path / "run/run.json").read_text())
    assert [step["action"] for step in header["earlier_devices"][0]["steps"]] == ["using a tight arena"]


def test_a_shortage_in_a_short_batch_leaves_a_fixed_batch_whole(tmp_path, monkeypatch):
    detector = detpost.Detector(graphs.brightness_model(tmp_path / "m.onnx", batch=4), device="cpu")
    fail_once(monkeypatch)
    assert len(detector(IMAGE)) == 2
    assert detector.batch == 4


@pytest.mark.parametrize(("score", "warned"), [(0.9, False), (17, True)])
def test_postprocess_warns_of_a_score_outside_its_range(caplog, score, warned):
    rows = np.zeros((1, 300, 6), np.float32)
    rows[0, :2] = [[0, 0, 9, 9, 0.5, 1], [20, 20, 40, 40, score, 0]]
    assert len(detpost.postprocess(rows, layout="end2end")[0]) == 2
    assert ("outside 0..1" in caplog.text) == warned


@pytest.mark.emulated
def test_with_the_model_on_the_cpu_only_a_smaller_batch_saves_gpu_memory(emulated_gpu, tmp_path, monkeypatch):
    detector = detpost.Detector(graphs.brightness_model(tmp_path / "m.onnx"), device="cpu", post_device="cuda", batch=4)
    run = CudaEngine.run

    def two_at_most(engine, batch, selection):
        if len(batch) > 2:
            raise RuntimeError("cudaErrorMemoryAllocation")
        return run(engine, batch, selection)

    monkeypatch.setattr(CudaEngine, "run", two_at_most)
    assert [len(found) for found in detector.detect([IMAGE] * 4)] == [2] * 4
    assert [step.action for step in detector.deployment.steps] == ["using batch 2 instead of 4"]
