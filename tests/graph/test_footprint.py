import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.parser import parse_model

from detpost.core.files import sha256_of
from detpost.graph.footprint import Footprint, footprint


def save(folder, text, **weights):
    model = parse_model(f'<ir_version: 8, opset_import: ["": 17, "com.microsoft": 1, "own": 1]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in weights.items())
    onnx.save(model, folder / "m.onnx")
    return folder / "m.onnx"


CHAIN = "g (float[N, 100] x) => (float[N, 100] y) { a = Relu(x) b = Relu(a) c = Relu(b) y = Add(c, %s) }"


@pytest.mark.parametrize(("last", "live"), [("c", 2), ("a", 3)])
def test_a_tensor_lives_until_its_last_use(tmp_path, last, live):
    assert footprint(save(tmp_path, CHAIN % last), "h", {"x": (2, 100)}) == Footprint(0, live * 800, 800, True)


def test_stale_shapes_and_unsorted_nodes_change_nothing(tmp_path):
    path = save(tmp_path, "g (float[-1, 100] x) => (float[1, 100] y) { y = Relu(a) a = Relu(x) }")
    model = onnx.load(path)
    model.graph.value_info.append(helper.make_tensor_value_info("a", TensorProto.FLOAT, [1, 100]))
    onnx.save(model, path)
    assert footprint(path, "h", {"x": (4, 100)}) == Footprint(0, 1600, 1600, True)


def test_a_shape_computed_through_floats(tmp_path):
    text = """g (float[N, M] x, float k) => (float[A, B] y) {
        s = Shape(x) f = Cast<to = 1>(s) m = Mul(f, k) i = Cast<to = 7>(m) y = ConstantOfShape(i) }"""
    found = footprint(save(tmp_path, text, k=np.float32(1.5)), "h", {"x": (10, 20)})
    assert (found.outputs, found.complete) == (15 * 30 * 4, True)


def test_the_branch_taken_is_sized_and_both_hold_weights(tmp_path):
    text = """g (float[N] x) => (float[M] y) { n = Size(x) big = Greater(n, ten) y = If(big) <
        then_branch = t () => (float[M] p) { p = Concat<axis = 0>(x, x) },
        else_branch = e () => (float[M] q) { q = Constant<value = float[3] {1, 2, 3}>() }> }"""
    path = save(tmp_path, text, ten=np.int64(10))
    found = [footprint(path, "h", {"x": (n,)}) for n in (100, 5)]
    assert [(f.weights, f.outputs, f.complete) for f in found] == [(20, 800, True), (20, 12, True)]


def test_external_weights_are_counted_unread(tmp_path):
    path = save(tmp_path, "g (float[N, 100] x) => (float[N, 50] y) { y = MatMul(x, w) }", w=np.ones((100, 50), "f"))
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="w.bin")
    (tmp_path / "w.bin").unlink()
    assert footprint(path, "h", {"x": (1, 100)}) == Footprint(20000, 0, 200, True)


@pytest.mark.parametrize(("operator", "complete"), [("com.microsoft.QuickGelu", True), ("own.Thing", False)])
def test_operators_outside_the_standard(tmp_path, operator, complete):
    path = save(tmp_path, f"g (float[N, N] x) => (float[N, N] y) {{ a = {operator}(x) y = MatMul(a, a) }}")
    assert footprint(path, "h", {"x": (9, 9)}).complete is complete


def test_a_file_that_onnx_cannot_read(tmp_path):
    (tmp_path / "m.ort").write_bytes(b"\xff" * 99)
    assert footprint(tmp_path / "m.ort", "h", {}) == Footprint(99, 0, 0, False)


def test_a_cached_figure_needs_no_onnx(tmp_path, monkeypatch):
    path = save(tmp_path, CHAIN % "c")
    first = footprint(path, digest := sha256_of(path), {"x": (2, 100)})
    assert footprint(path, digest, {"x": (4, 100)}).activations == 2 * first.activations
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert footprint(path, digest, {"x": (2, 100)}) == first


def test_a_real_dynamic_export(corpus):
    found = footprint(corpus / "models" / "yolov8n-fp32-dynamic.onnx", "h", {"images": (4, 3, 640, 640)})
    first_layer = 4 * 16 * 320 * 320 * 4
    assert (found.activations, found.outputs, found.complete) == (3 * first_layer, 4 * 84 * 8400 * 4, True)
