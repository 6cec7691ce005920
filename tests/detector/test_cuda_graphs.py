import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import onnx
import pytest
from onnx import helper

import detpost
from detpost.detector.cuda import graphs as cuda_graphs
from detpost.detector.cuda.engine import CudaEngine
from detpost.gpu.device import Gpu
from detpost.runtime.session import Session
from tests import graphs
from tests.detector.test_shapes import shaped_model

IMAGES = [np.full((40 + level % 7, 64, 3), level, np.uint8) for level in range(255, 150, -7)]


@pytest.fixture
def path(tmp_path):
    return graphs.brightness_model(tmp_path / "m.onnx")


def as_bytes(results):
    return [pickle.dumps((found.boxes.tolist(), found.scores.tolist(), found.shapes)) for found in results]


def devices_after(path, images=IMAGES, device="cuda", **options):
    """Check that the option changes no result, and return what is recorded."""
    with detpost.Detector(path, device=device, **options) as plain:
        expected = as_bytes(plain.detect(images))
    with detpost.Detector(path, device=device, cuda_graph=True, **options) as detector:
        assert as_bytes(detector.detect(images)) == expected
        devices = detector.describe()["devices"]
    return devices["cuda_graphs"], [step["message"] for step in devices.get("steps", [])]


def edited(path, edit):
    model = onnx.load(path)
    edit(model.graph)
    onnx.save(model, path)
    return path


def following_the_image(graph):
    """Raise the last output with the input's mean, so that each image has its own answer."""
    name = graph.output[-1].name
    next(node for node in graph.node if name in node.output).output[0] = "fixed"
    graph.initializer.append(helper.make_tensor("share", 1, [], [1.5 if len(graph.output) > 1 else 0.01]))
    graph.node.append(helper.make_node("ReduceMean", ["images"], ["brightness"], keepdims=0))
    graph.node.append(helper.make_node("Mul", ["brightness", "share"], ["factor"]))
    graph.node.append(helper.make_node("Abs", ["fixed"], ["size"]))
    graph.node.append(helper.make_node("Mul", ["size", "factor"], ["more"]))
    graph.node.append(helper.make_node("Add", ["fixed", "more"], [name]))


def test_full_and_short_batches_give_the_same_bytes(any_gpu, path):
    assert devices_after(path, IMAGES[:14], batch=3) == (["3x64x64"], [])


@pytest.mark.parametrize("task", ["segment", "pose", "obb"])
def test_shapes_give_the_same_bytes(any_gpu, tmp_path, task):
    path = edited(shaped_model(tmp_path / "m.onnx", task), following_the_image)
    assert devices_after(path) == (["1x64x64"], [])


@pytest.mark.emulated
@pytest.mark.parametrize("cuda_graph", [False, True])
def test_masks_are_traced_from_their_own_batch(emulated_gpu, tmp_path, monkeypatch, cuda_graph):
    path, images = edited(shaped_model(tmp_path / "m.onnx", "segment"), following_the_image), IMAGES[::14]
    detector = detpost.Detector(path, device="cuda", cuda_graph=cuda_graph)
    expected = as_bytes(map(detector, images * 2))[:2]
    assert expected[0] != expected[1]
    collect, both_queued = CudaEngine._collect, Barrier(2, timeout=30)
    monkeypatch.setattr(CudaEngine, "_collect", lambda *arguments: (both_queued.wait(), collect(*arguments))[1])
    with ThreadPoolExecutor(2) as pool:
        assert as_bytes(pool.map(detector, images)) == expected


@pytest.mark.emulated
def test_a_replayed_batch_is_one_kernel_and_one_graph_on_each_gpu(emulated_gpu, path):
    assert devices_after(path, IMAGES * 2, device="0,1", batch=1) == (["1x64x64"], [])
    detector = detpost.Detector(path, device="cuda:1", batch=2, cuda_graph=True)
    detector.detect(IMAGES[:8])
    emulated_gpu.calls.clear()
    detector.detect(IMAGES[:2])
    assert emulated_gpu.calls == {"upload": 1, "follow": 1, "launch": 1, "replay": 1, "download": 1, "wait": 1}


def test_only_a_few_shapes_get_a_graph(any_gpu, path, monkeypatch):
    def free_size(graph):
        for axis, name in zip(graph.input[0].type.tensor_type.shape.dim[2:], "hw", strict=True):
            axis.dim_param = name

    monkeypatch.setattr(cuda_graphs, "MOST_GRAPHS", 2)
    images = [np.full((32, width, 3), 250 - 9 * turn, np.uint8) for turn in range(6) for width in (32, 48, 64)]
    made, (step,) = devices_after(edited(path, free_size), images, batch=1, resize="shortest-edge", imgsz=32)
    assert len(made) == 2 and step.startswith("running other shapes without a CUDA graph: 2 shapes have one already")


def with_node(operator, **attributes):
    def edit(graph):
        graph.node.append(helper.make_node(operator, ["images"], ["beside"], **attributes))
        graph.node.append(helper.make_node("Cast", ["beside"], ["real"], to=1))
        graph.node.append(helper.make_node("ReduceSum", ["real"], ["most"], keepdims=0))
        graph.node.append(helper.make_node("Sub", ["most", "most"], ["zero"]))
        next(node for node in graph.node if "output0" in node.output).output[0] = "fixed"
        graph.node.append(helper.make_node("Add", ["fixed", "zero"], ["output0"]))

    return edit


def with_scale_factor(graph):
    graph.input.append(graphs.port("scale_factor", "float32", ["batch", 2]))


@pytest.mark.parametrize(
    ("edit", "options", "reason"),
    [
        (id, {"device": "cpu"}, "on one GPU"),
        (id, {"post_device": "cpu"}, "on one GPU"),
        (id, {"memory_limit": "1GiB"}, "--memory-limit"),
        (with_node("Unique"), {}, "depends on the image (Unique)"),
        (with_node("LpPool", kernel_shape=[2, 2]), {}, "1 LpPool"),
        (with_scale_factor, {"layout": "yolov8"}, "scale_factor"),
    ],
)
def test_where_no_graph_can_work_the_reason_is_given(any_gpu, path, edit, options, reason):
    made, (step,) = devices_after(edited(path, edit), IMAGES[:5], batch=1, **options)
    assert made == [] and step.startswith("running without a CUDA graph: ") and reason in step


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("fault", "reason"),
    [("wait", "StreamCaptureUnsupported"), ("nothing", "differs"), ("memory", "out of memory"), ("full", "half")],
)
def test_a_failed_capture_costs_no_batch(emulated_gpu, path, monkeypatch, caplog, fault, reason):
    run_bound = Session.run_bound

    def faulty(session, wait=True):
        if wait or not session.plan.captured:
            run_bound(session, wait)
        elif fault == "wait":
            run_bound(session, True)
        elif fault == "memory":
            raise RuntimeError("cudaErrorMemoryAllocation")

    monkeypatch.setattr(Session, "run_bound", faulty)
    monkeypatch.setattr(Gpu, "memory", lambda gpu: ((3 if fault == "full" else 7) << 30, 8 << 30))
    made, (step,) = devices_after(path, batch=2)
    assert made == [] and "capturing 2x64x64 failed" in step and reason in step and step in caplog.text


@pytest.mark.emulated
def test_a_graph_may_round_differently_from_the_first_session(emulated_gpu, path, tmp_path, monkeypatch):
    def last_bit(graph):
        scores = next(tensor for tensor in graph.initializer if tensor.name == "scores")
        scores.CopyFrom(
            onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(scores) * np.float32(1 + 1e-6), "scores")
        )

    detector = detpost.Detector(path, device="cuda", batch=1, cuda_graph=True)
    fused = edited(graphs.brightness_model(tmp_path / "fused.onnx"), last_bit)
    monkeypatch.setattr("tests.emulator.fake_provider.as_computed", lambda path: fused)
    detector.detect(IMAGES[:5])
    assert (detector.deployment.graphs, detector.deployment.steps) == (["1x64x64"], [])


@pytest.mark.emulated
def test_the_ladder_gives_up_the_graphs(emulated_gpu, path, monkeypatch):
    def full(*arguments):
        raise RuntimeError("cudaErrorMemoryAllocation")

    monkeypatch.setattr(
        Gpu, "replay", lambda gpu, graph, real=Gpu.replay: (real if not gpu._beside else full)(gpu, graph)
    )
    made, steps = devices_after(path, batch=2)
    assert made == ["2x64x64"] and "using a tight arena" in steps[0] and "memory is low" in steps[1]


def test_the_run_records_its_graphs_and_no_difference(any_gpu, cli, write_image, path, tmp_path):
    for index in range(6):
        write_image(f"in/{index}.png")
    for run, flags in {"a": [], "b": ["--cuda-graph"]}.items():
        assert cli("in", "-m", path, "-o", run, "--device", "cuda", "--batch", "1", *flags).status == 0
    a, b = (json.loads((tmp_path / run / "run.json").read_text())["devices"] for run in "ab")
    assert b == a | {"cuda_graphs": ["1x64x64"]} != a
    assert cli("diff", "a", "b").status == 0
