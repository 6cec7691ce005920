"""Models of which the CUDA provider runs only a part."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import detpost
from tests import graphs

WHITE = np.full((64, 64, 3), 255, np.uint8)


def behind(path, nodes, constants):
    """The brightness model, behind nodes that turn "images" into "passed"."""
    graph = onnx.load(graphs.brightness_model(path, batch=1)).graph
    graph.node[0].input[0] = "passed"
    constants = constants | {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    metadata = {"author": "Ultralytics", "names": "[1,2,3]"}
    return graphs.save(path, [*nodes, *graph.node], graph.input, graph.output, constants, metadata)


@pytest.fixture
def quantised(tmp_path):
    nodes = [
        helper.make_node("DynamicQuantizeLinear", ["images"], ["bytes", "step", "zero"]),
        helper.make_node("ConvInteger", ["bytes", "weight", "zero"], ["sums"], group=3),
        helper.make_node("Cast", ["sums"], ["floats"], to=onnx.TensorProto.FLOAT),
        helper.make_node("Mul", ["floats", "step"], ["passed"]),
    ]
    return behind(tmp_path / "q.onnx", nodes, {"weight": np.ones((3, 1, 1, 1), np.uint8)})


@pytest.fixture
def pooled(tmp_path):
    return behind(tmp_path / "p.onnx", [helper.make_node("LpPool", ["images"], ["passed"], kernel_shape=[1, 1])], {})


def test_auto_runs_a_model_where_its_convolutions_run(any_gpu, quantised, caplog):
    detector = detpost.Detector(quantised)
    devices = detector.describe()["devices"]
    assert (devices["device"], devices["post_device"], len(detector(WHITE))) == ("cpu", "cpu", 2)
    assert devices["steps"][0]["message"] in caplog.messages
    assert "running on the CPU: CUDA cannot run 2 of this quantised model's" in caplog.text


def test_cuda_obeys_and_warns(any_gpu, quantised, caplog):
    assert detpost.Detector(quantised, device="cuda").describe()["devices"]["device"] == "cuda:0"
    assert "1 ConvInteger" in caplog.text and "--device cpu is likely faster" in caplog.text


def test_a_model_that_runs_wholly_on_the_gpu_is_quiet(any_gpu, tmp_path, caplog, capfd):
    detector = detpost.Detector(graphs.brightness_model(tmp_path / "m.onnx"))
    assert len(detector(WHITE)) == 2 and detector.describe()["devices"]["device"] == "cuda:0"
    assert "CPU" not in caplog.text and capfd.readouterr().err == ""


def test_a_node_on_the_cpu_reads_the_current_image(any_gpu, pooled):
    detector = detpost.Detector(pooled, device="cuda")
    assert [detector(WHITE - dark).scores[0] for dark in (0, 51, 102)] == pytest.approx([0.9, 0.72, 0.54], abs=1e-3)


@pytest.mark.emulated
def test_the_input_is_waited_for_before_a_node_on_the_cpu(emulated_gpu, pooled):
    detector = detpost.Detector(pooled, device="cuda")
    emulated_gpu.calls.clear()
    detector(WHITE)
    order = list(emulated_gpu.calls)
    assert order.index("launch") < order.index("wait") < order.index("inference")


@pytest.mark.emulated
def test_the_providers_log_is_muted_only_while_it_runs(emulated_gpu, pooled, monkeypatch):
    detector, levels = detpost.Detector(pooled, device="cuda"), []
    monkeypatch.setattr("onnxruntime.set_default_logger_severity", levels.append)
    detector(WHITE)
    assert levels == [4, 2]
