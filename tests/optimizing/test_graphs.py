"""The rewrites of a graph, each against plain ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from detpost.core.ort import onnxruntime
from detpost.core.signature import Port, Signature
from detpost.errors import ModelError
from detpost.optimizing.free_size import with_free_size
from detpost.optimizing.int8 import Calibration, Network, quantised
from detpost.optimizing.search import LayerHarms
from detpost.optimizing.simplify import expand_slow_softmax, simplified
from tests.graphs import port
from tests.optimizing.nets import Builder, squares_model


def run(model, pixels, saved_as=None):
    options = onnxruntime().SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.optimized_model_filepath = str(saved_as or "")
    session = onnxruntime().InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return session.run(None, {"images": pixels})[0]


def noise(*shape, dtype="float32"):
    return np.random.default_rng(0).random(shape).astype(dtype)


def model_of(net, shape, output_shape, opset=17):
    ports = [port("images", "float32", shape)], [port(net.nodes[-1].output[0], "float32", output_shape)]
    graph = helper.make_graph(net.nodes, "net", *ports, net.constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)


def image_port(*shape):
    return Signature((Port("images", "float32", shape),), ()).image


def two_levels(height, width):
    """A head as it is exported at one size: three anchors, two levels, and as many columns as one level has cells."""
    net = Builder("float32")
    fine = net.layer("images", 3, 16)
    coarse = net.layer(fine, 12, 2)
    fine = net.add("Add", fine, net.add("Resize", coarse, "", "", [1, 12, height // 16, width // 16]))
    levels, strides = [], []
    for tensor, stride in ((fine, 16), (coarse, 32)):
        down, across = height // stride, width // stride
        tensor = net.add("Transpose", net.add("Reshape", tensor, [1, 3, 4, down, across]), perm=[0, 1, 3, 4, 2])
        rows, columns = np.indices((down, across))
        grid = np.stack([columns - 0.5, rows - 0.5, 0 * rows, 0 * rows], axis=2) + np.arange(3)[:, None, None, None]
        levels.append(net.add("Reshape", net.add("Add", tensor, grid[None]), [1, 3 * down * across, 4]))
        strides += [[float(stride)]] * (3 * down * across)
    net.add("Mul", net.add("Concat", *levels, axis=1), strides)
    return model_of(net, [1, 3, height, width], [1, len(strides), 4])


@pytest.mark.parametrize("size", [(64, 64), (32, 64), (64, 32), (96, 160)])
def test_a_freed_model_equals_an_export_at_that_size(size):
    freed = with_free_size(simplified(two_levels(64, 64)), image_port(1, 3, 64, 64))
    onnx.checker.check_model(freed, full_check=True)
    pixels = noise(1, 3, *size)
    np.testing.assert_allclose(run(freed, pixels), run(two_levels(*size), pixels), rtol=1e-5, atol=1e-4)


def test_a_size_that_was_freed_and_fixed_again_can_be_freed_again():
    model = with_free_size(simplified(two_levels(64, 64)), image_port(1, 3, 64, 64))
    model.graph.input[0].CopyFrom(port("images", "float32", [1, 3, 96, 96]))
    freed = with_free_size(simplified(model), image_port(1, 3, 96, 96))
    onnx.checker.check_model(freed, full_check=True)
    pixels = noise(1, 3, 32, 64)
    np.testing.assert_allclose(run(freed, pixels), run(two_levels(32, 64), pixels), rtol=1e-5, atol=1e-4)


def test_a_free_batch_and_channels_last_stay(tmp_path):
    original = onnx.load(squares_model(tmp_path / "model.onnx", channels_last=True, batch="batch"))
    freed = with_free_size(simplified(original), image_port(None, 64, 64, 3))
    pixels = noise(3, 64, 64, 3)
    np.testing.assert_allclose(run(freed, pixels[:, :32]), run(original, pixels)[..., :32], atol=1e-5)


def test_a_learned_value_for_each_cell_is_refused(tmp_path):
    model = onnx.load(squares_model(tmp_path / "model.onnx", cells=noise(4, 64)))
    with pytest.raises(ModelError, match="position embedding"):
        with_free_size(simplified(model), image_port(1, 3, 64, 64))


@pytest.mark.parametrize("mode", ["linear", "nearest"])
def test_an_old_export_keeps_its_results(mode):
    net = Builder("float32")
    statistics = (noise(12) + shift for shift in range(4))
    tensor = net.add("BatchNormalization", net.layer("images", 3, 2), *statistics)
    net.add("Upsample", tensor, [1.0, 1.0, 3.0, 3.0], mode=mode)
    old = model_of(net, [1, 3, 8, 8], [1, 12, 12, 12], opset=9)
    old.ir_version = 3
    old.graph.input.extend(port(tensor.name, "float32", list(tensor.dims)) for tensor in net.constants)
    new = simplified(old)
    assert [node.op_type for node in new.graph.node] == ["Conv", "Resize"]
    assert [port.name for port in new.graph.input] == ["images"]
    np.testing.assert_allclose(run(new, noise(1, 3, 8, 8)), run(old, noise(1, 3, 8, 8)), atol=1e-5)


@pytest.mark.parametrize(("opset", "axis"), [(17, 1), (18, 2), (17, 3)])
def test_a_softmax_over_an_inner_axis_is_written_out(opset, axis):
    net = Builder("float32")
    net.add("Softmax", net.add("Transpose", "images", perm=[0, 2, 1, 3]), axis=axis)
    model = model_of(net, [1, 4, 16, 5], [1, 16, 4, 5], opset)
    logits = 200 * noise(1, 4, 16, 5)
    expected = run(model, logits)
    assert expand_slow_softmax(model) == (axis != 3)
    np.testing.assert_allclose(run(model, logits), expected, atol=1e-6)


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory):
    network = Network(simplified(onnx.load(squares_model(tmp_path_factory.mktemp("net") / "model.onnx"))))
    return network, Calibration(network, iter([{"images": noise(1, 3, 64, 64)}]))


@pytest.mark.parametrize("in_float", [(), (2,), (0, 3, 4)])
def test_what_onnx_runtime_runs_cannot_saturate_and_leaves_the_float_layers(calibrated, in_float, tmp_path):
    network, calibration = calibrated
    layers = {name for index, name in enumerate(calibration.work) if index not in in_float}
    model = quantised(network, calibration, layers)
    onnx.checker.check_model(model, full_check=True)
    pixels = noise(1, 3, 64, 64)
    found = run(model, pixels, saved_as=tmp_path / "loaded.onnx")
    np.testing.assert_allclose(found, run(network.model, pixels), atol=0.02)
    assert np.array_equal(found[:, :4], run(network.model, pixels)[:, :4])

    loaded = onnx.load(tmp_path / "loaded.onnx").graph
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in loaded.initializer}
    weights = [stored[node.input[3]] for node in loaded.node if node.op_type == "QLinearConv"]
    assert len(weights) == 7 - len(in_float)
    assert all(array.dtype == np.int8 and np.abs(array.astype(int)).max() == 64 for array in weights)


def test_the_bias_makes_up_for_rounded_weights():
    net = Builder("float32")
    weights = np.full((12, 12, 1, 1), 0.007)  # under half a step, so they round to 0
    weights[:, 0] = 1
    net.add("Conv", net.add("Conv", "images", weights), np.eye(12)[..., None, None])
    model = model_of(net, [1, 12, 3, 16], [1, 12, 3, 16])
    network = Network(simplified(model))
    pixels = noise(1, 12, 3, 16)
    network.model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "channels"
    calibration = Calibration(network, [{"images": pixels}])
    error = run(quantised(network, calibration, set(calibration.work)), pixels) - run(model, pixels)
    assert abs(error.mean()) < 0.003  # without the correction, 11 * 0.007 / 2


def test_the_search_weighs_harm_against_work():
    work = {f"layer{index}": 1.0 for index in range(40)} | {"layer30": 20.0}
    noises = {"layer7": 0.1, "layer30": 0.3}

    def agreement_with(layers):
        return 1 - float(np.linalg.norm([noises.get(layer, 0.001) for layer in layers]))

    harms = LayerHarms(work, agreement_with)
    assert harms.worst(0.02) == {"layer7"}
    assert {"layer7", "layer30"} <= harms.worst(0.4)
