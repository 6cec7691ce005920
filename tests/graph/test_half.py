import sys

import cv2
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.parser import parse_model

from detpost.core.ort import onnxruntime
from detpost.errors import ModelError, UsageError
from detpost.graph.half import half_path
from detpost.graph.scan import describe_file

X = {"x": np.random.default_rng(0).random((2, 16), np.float32)}


def halved(path):
    return half_path(path, describe_file(path))


def save(folder, tail="y = Add(c, far)", seed=1, **options):
    model = parse_model(f"""<ir_version: 8, opset_import: ["": 17, "own": 1]>
        g (float[N, 16] x) => (float[N, 16] y) {{ a = MatMul(x, w) b = Relu(a) c = MatMul(b, w) {tail} }}""")
    weights = {"w": np.random.default_rng(seed).normal(0, 0.2, (16, 16)), "far": 4000.25, "huge": 1e9}
    model.graph.initializer.extend(numpy_helper.from_array(np.float32(v), name) for name, v in weights.items())
    helper.set_model_props(model, {"names": "{0: 'cat'}"})
    (folder / "w.bin").unlink(missing_ok=True)
    onnx.save(model, folder / "m.onnx", **options)
    return folder / "m.onnx"


def run(path, feeds):
    """The CPU provider computes float16 nodes in float32; an Identity after each makes it round as a card does."""
    model = onnx.load(path)
    for node in list(model.graph.node):
        for slot, name in enumerate(node.output):
            if name.endswith(".half"):
                node.output[slot] = f"{name}.raw"
                model.graph.node.append(helper.make_node("Identity", [f"{name}.raw"], [name]))
    ort = onnxruntime()
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    return ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"]).run(None, feeds)


def test_the_network_is_float16_and_the_tail_is_not(tmp_path):
    path = save(tmp_path, "d = Add(c, far) y = Sub(d, far)")
    copy = halved(path)
    before, after = onnx.load(path), onnx.load(copy)
    assert [n.op_type for n in after.graph.node] == ["Cast", "MatMul", "Relu", "MatMul", "Cast", "Add", "Sub"]
    assert [t.data_type for t in after.graph.initializer] == [TensorProto.FLOAT, TensorProto.FLOAT16]
    assert (after.graph.input, after.graph.output) == (before.graph.input, before.graph.output)
    assert after.metadata_props == before.metadata_props
    np.testing.assert_allclose(run(copy, X), run(path, X), atol=0.003)


def test_a_constant_beyond_float16_stays_float32(tmp_path):
    path = save(tmp_path, "d = Mul(c, huge) e = Div(d, huge) y = MatMul(e, w)")
    np.testing.assert_allclose(run(halved(path), X), run(path, X), atol=0.003)


def test_new_external_weights_give_a_new_copy(tmp_path):
    for seed in (1, 2):
        path = save(tmp_path, seed=seed, save_as_external_data=True, location="w.bin", size_threshold=100)
        np.testing.assert_allclose(run(halved(path), X), run(path, X), atol=0.003, rtol=0)


@pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege")
def test_a_model_linked_from_a_download_cache(tmp_path):
    path = save(tmp_path, save_as_external_data=True, location="w.bin", size_threshold=100)
    expected = run(path, X)
    (tmp_path / "snapshot").mkdir()
    for name in ("m.onnx", "w.bin"):
        (tmp_path / "snapshot" / name).symlink_to((tmp_path / name).rename(tmp_path / f"blob-{name}"))
    np.testing.assert_allclose(run(halved(tmp_path / "snapshot" / "m.onnx"), X), expected, atol=0.003, rtol=0)


def test_a_cached_copy_needs_no_onnx_and_a_lost_one_is_made_again(tmp_path, monkeypatch):
    path = save(tmp_path)
    halved(path).unlink()
    copy = halved(path)
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert halved(path) == copy and copy.is_file()


def test_a_float16_model_is_left_alone(tmp_path, caplog):
    copy = halved(save(tmp_path))
    assert [halved(copy) for _ in range(2)] == [copy, copy]
    assert caplog.text.count("float16 already") == 2


def test_a_quantised_model_is_refused(tmp_path):
    with pytest.raises(UsageError, match="is quantised"):
        halved(save(tmp_path, "q = QuantizeLinear(c, far) y = DequantizeLinear(q, far)"))


def test_a_copy_that_does_not_load_is_refused(tmp_path):
    with pytest.raises(ModelError, match=r"(?s)Thing.*leave --half out"):
        halved(save(tmp_path, "y = own.Thing(c)"))


def test_a_cache_that_cannot_be_written(tmp_path, monkeypatch):
    path = save(tmp_path)
    monkeypatch.setenv("DETPOST_CACHE", str(path / "cache"))
    with pytest.raises(ModelError, match="set DETPOST_CACHE"):
        halved(path)


@pytest.mark.parametrize("name", ["yolov8n-fp32-dynamic", "ultraface-rfb-320"])
def test_real_models_find_the_same_boxes(corpus, name):
    path = corpus / "models" / f"{name}.onnx"
    photo = cv2.imread(str(corpus / "photos" / "zidane.jpg"))
    if name.startswith("yolo"):
        feeds = {"images": cv2.dnn.blobFromImage(photo, 1 / 255, (320, 320), swapRB=True)}
        raw = [run(model, feeds)[0][0].T for model in (path, halved(path))]
        full, half = [(rows[:, :4], rows[:, 4:].max(1)) for rows in raw]
    else:
        feeds = {"input": cv2.dnn.blobFromImage(photo, 1 / 128, (320, 240), (127, 127, 127), swapRB=True)}
        raw = [run(model, feeds) for model in (path, halved(path))]
        full, half = [(boxes[0] * 320, scores[0, :, 1]) for scores, boxes in raw]
    found = full[1] > 0.25
    assert found.any()
    np.testing.assert_allclose(half[0][found], full[0][found], atol=0.5)
    np.testing.assert_allclose(half[1], full[1], atol=0.02)
