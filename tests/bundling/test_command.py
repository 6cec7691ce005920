"""`detpost bundle` as users meet it, and detpost running what it wrote."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import detpost
from detpost.bundling import check
from detpost.bundling.network import load_network
from detpost.core.candidates import Selection
from detpost.core.ort import onnxruntime
from detpost.shapes.masks import Masks, Patch, counts_from_patch
from tests import graphs
from tests.detector import test_shapes as shaped

CROWD = [((x, y, x + 2, y + 2), 1, 0.5 + (x + 64 * y) / 10_000) for x in range(2, 62, 3) for y in range(12, 52, 2)]


def first(run):
    return next(iter(detpost.read_run(run))).detections


def test_the_file_keeps_the_contract(cli, model):
    done = cli("bundle", model, "-o", "app.onnx", "--json")
    result = json.loads(done.out)
    assert (done.status, result["agreement"], result["images"], result["names"]) == (0, 1, 3, graphs.NAMES)
    onnx.checker.check_model("app.onnx", full_check=True)
    session = onnxruntime().InferenceSession("app.onnx", providers=["CPUExecutionProvider"])
    assert [(port.name, port.type, port.shape) for port in session.get_inputs() + session.get_outputs()] == [
        ("image", "tensor(uint8)", ["H", "W", 3]),
        ("boxes", "tensor(float)", ["N", 4]),
        ("scores", "tensor(float)", ["N"]),
        ("class_ids", "tensor(int64)", ["N"]),
    ]
    assert json.loads(session.get_modelmeta().custom_metadata_map["names"]) == graphs.NAMES
    assert {node.domain for node in onnx.load("app.onnx").graph.node} == {""}
    with detpost.Detector(model) as original, detpost.Detector("app.onnx") as bundled:
        for size in (96, 128), (1, 1), (2, 5000), (5000, 2):
            pixels = np.zeros((*size, 3), np.uint8)
            np.testing.assert_allclose(session.run(["boxes"], {"image": pixels})[0], original(pixels).boxes, atol=1e-3)
            np.testing.assert_allclose(bundled(pixels).boxes, original(pixels).boxes, atol=1e-3)


@shaped.each_task
def test_detpost_runs_a_bundle_with_its_shapes(cli, write_image, tmp_path, task):
    assert cli("bundle", shaped.shaped_model(tmp_path / "m.onnx", task), "-o", "app.onnx").status == 0
    done = cli(write_image(), "-m", "app.onnx", "-o", "run")
    assert done.status == 0
    shaped.check(first("run"), task)
    assert cli("inspect", "app.onnx").status == 0
    assert list(detpost.bundle("m.onnx", "plain.onnx", no_shapes=True).outputs) == ["boxes", "scores", "class_ids"]


def test_a_bundle_needs_no_post_processing_on_a_gpu(cli, write_image, tmp_path, any_gpu):
    detpost.bundle(shaped.shaped_model(tmp_path / "m.onnx", "segment"), "app.onnx")
    done = cli(write_image(), "-m", "app.onnx", "-o", "run", "--device", "cpu", "--post-device", "cuda")
    assert done.status == 0 and "--post-device has no effect" in done.err
    shaped.check(first("run"), "segment")


def test_a_run_knows_the_built_in_threshold_and_cap(cli, write_image, model):
    detpost.bundle(model, "high.onnx", conf=0.7)
    assert cli(write_image(), "-m", "high.onnx", "-o", "high").status == 0
    assert first("high").labels == ["dog"]
    done = cli("count", "high", "--conf", "0.5")
    assert done.status == 2 and "gives no box below 0.7" in done.err
    assert "no effect below 0.7" in cli("a.png", "-m", "high.onnx", "--conf", "0.3").err

    for most, is_capped in (1, True), (3, False):
        detpost.bundle(model, "few.onnx", max_det=most)
        cli("a.png", "-m", "few.onnx", "-o", f"few{most}")
        assert first(f"few{most}").capped == is_capped
        assert cli("count", f"few{most}").status == int(is_capped)


def test_a_run_records_the_built_in_cap_and_cannot_raise_it(cli, write_image, model):
    detpost.bundle(model, "app.onnx", max_det=1, agnostic_nms=True)
    done = cli(write_image(), "-m", "app.onnx", "-o", "run", "--max-det", 400, "--agnostic-nms")
    assert "--max-det has no effect above 1," in done.err and "--agnostic-nms has no effect" not in done.err
    baked = json.loads(Path("run/run.json").read_text())["baked"]
    assert baked == {"nms": True, "conf": 0.25, "iou": 0.45, "max_det": 1, "agnostic_nms": True}


@pytest.mark.parametrize(("conf", "is_capped"), [(0.25, True), (0.55, False)])
def test_a_run_knows_that_the_models_own_slots_were_full(cli, write_image, conf, is_capped):
    """Two of the ten slots hold one box, so the number of final boxes does not show it."""
    rows = [[5 * slot, 20, 5 * slot + 4, 40, 0.95 - slot / 20, 1] for slot in range(10)]
    rows[9][:4] = rows[0][:4]
    graphs.constant_model("m.onnx", {"output0": np.array([rows], "float32")})
    detpost.bundle("m.onnx", "app.onnx", layout="end2end", conf=conf, images=write_image())
    cli("a.png", "-m", "app.onnx", "-o", "run")
    found = first("run")
    assert len(found) < 10 and found.capped == is_capped


def test_the_default_cap_drops_no_confident_box(cli, write_image):
    graphs.constant_model("m.onnx", {"output0": graphs.yolov8_output(CROWD, rows=420)})
    detpost.bundle("m.onnx", "app.onnx", layout="yolov8", images=write_image())
    cli("a.png", "-m", "app.onnx", "-o", "run", "--no-images")
    assert (len(first("run")), first("run").capped) == (400, False)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("bundle app.onnx -o again.onnx", "is a bundle already"),
        ("bundle tiny.onnx -o tiny.onnx", "one of the inputs"),
        ("bundle tiny.onnx -o other.onnx", "in the way"),
        ("bundle tiny.onnx -o again.onnx --conf dog=0.5", "one --conf for all classes"),
        ("bundle tiny.onnx -o again.onnx --images broken.png", "none of the images"),
        ("a.png -m app.onnx --color bgr", "built in"),
        ("inspect app.onnx --try a.png", "built in"),
    ],
)
def test_refusals(cli, write_image, model, line, reason):
    detpost.bundle(model, "app.onnx", images=write_image())
    Path("other.onnx").write_bytes(model.read_bytes())
    Path("broken.png").write_text("no image")
    done = cli(*line.split())
    assert done.status == 2 and reason in done.err
    assert not Path("again.onnx").exists() and Path("other.onnx").read_bytes() == model.read_bytes()


def test_a_bundle_takes_its_own_card_and_resumes(cli, write_image, model):
    detpost.bundle(model, "app.onnx", images=write_image("photos/a.png"))
    Path("app.toml").write_text(cli("inspect", "app.onnx", "--card").out)
    assert cli("photos", "-m", "app.onnx", "-o", "run").status == 0
    write_image("photos/b.png")
    assert cli("photos", "-m", "app.onnx", "-o", "run").status == 0
    assert [len(record.detections) for record in detpost.read_run("run")] == [2, 2]


def test_a_bundle_takes_other_names(tmp_path, model):
    detpost.bundle(model, tmp_path / "app.onnx")
    with detpost.Detector(tmp_path / "app.onnx", names=["a", "b", "c"]) as detector:
        assert detector(np.zeros((9, 9, 3), np.uint8)).labels == ["b", "c"]


@pytest.mark.parametrize("conf", [0.25, 0.99])
def test_a_bundle_that_disagrees_is_not_written(cli, model, monkeypatch, conf):
    assert cli("bundle", model, "-o", "right.onnx", "--conf", conf).status == 0
    monkeypatch.setattr("detpost.bundling.decode._around", decode_wrongly)
    done = cli("bundle", model, "-o", "wrong.onnx", "--conf", conf)
    assert done.status == 1 and "only 0 of" in done.err and not Path("wrong.onnx").exists()


def decode_wrongly(centre, size):
    return centre.apply("Concat", centre + size, axis=1)


def test_a_model_that_finds_nothing_cannot_be_checked(cli):
    graphs.yolov8_model("blind.onnx", [])
    done = cli("bundle", "blind.onnx", "-o", "app.onnx", "--layout", "yolov8")
    assert done.status == 2 and "finds nothing in these images" in done.err and not Path("app.onnx").exists()


@pytest.mark.parametrize(
    ("change", "agreeing"),
    [({}, 1), ({"scores": [0.86]}, 0), ({"class_ids": [2]}, 0), ({"masks": np.zeros((1, 30, 30))}, 0)],
)
def test_the_check_compares_scores_classes_and_masks(change, agreeing):
    masks = Masks.of((60, 60), [counts_from_patch(Patch(11, 11, np.ones((8, 8), bool)), (60, 60))])
    expected = detpost.Detections.of([[11, 11, 19, 19]], [0.9], [1]).with_shapes(masks=masks)
    ports = {"boxes": expected.boxes, "scores": [0.88], "class_ids": [1], "masks": np.zeros((1, 30, 30))}
    ports["masks"][0, 5:10, 5:10] = 1
    ports = {name: np.asarray(value) for name, value in (ports | change).items()}
    assert check.count_agreeing(expected, ports, Selection()).agreeing == agreeing


def test_an_awkward_graph(cli, write_image):
    """It uses our names, also in a subgraph, is old and unsorted, and has external weights among its inputs."""
    branch = helper.make_graph(
        [helper.make_node("Identity", ["scores"], ["detpost/1"])], "b", [], [graphs.port("detpost/1", "float32", None)]
    )
    nodes = [
        helper.make_node("If", ["class_ids"], ["boxes"], then_branch=branch, else_branch=branch),
        helper.make_node("Identity", ["masks"], ["scores"], doc_string="/home/someone/export.py"),
    ]
    weights = [
        numpy_helper.from_array(graphs.yolov8_output().repeat(2, 0), "masks"),
        numpy_helper.from_array(np.array(True), "class_ids"),
    ]
    inputs = [graphs.port("image", "float32", [2, 3, 64, 64]), graphs.port("masks", "float32", [2, 7, 84])]
    inputs.append(graphs.port("class_ids", "bool", []))
    graph = helper.make_graph(nodes, "old", inputs, [graphs.port("boxes", "float32", [2, 7, 84])], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 8)], ir_version=3)
    onnx.save(model, "m.onnx", save_as_external_data=True, location="m.data")
    assert cli("bundle", "m.onnx", "-o", "out/app.onnx", "--layout", "yolov8").status == 0
    assert b"someone" not in Path("out/app.onnx").read_bytes()
    cli(write_image(), "-m", "out/app.onnx", "-o", "run")
    assert first("run").class_ids.tolist() == [1, 2]


@pytest.mark.parametrize(("operator", "opset"), [("Upsample", 9), ("Resize", 10)])
@pytest.mark.parametrize("mode", ["linear", "nearest"])
def test_an_old_resize_keeps_its_meaning(tmp_path, operator, opset, mode):
    ports = [graphs.port("x", "float32", [1, 1, 4, 4])], [graphs.port("y", "float32", [1, 1, 10, 10])]
    node = helper.make_node(operator, ["x", "scales"], ["y"], mode=mode)
    scales = numpy_helper.from_array(np.array([1, 1, 2.5, 2.5], "float32"), "scales")
    graph = helper.make_graph([node], "old", *ports, [scales])
    old = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=5)
    onnx.save(old, tmp_path / "old.onnx")
    feeds = {"x": np.arange(16, dtype="float32").reshape(1, 1, 4, 4)}
    before, after = (
        onnxruntime().InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"]).run(None, feeds)
        for model in (old, load_network(tmp_path / "old.onnx"))
    )
    np.testing.assert_array_equal(before, after)


@pytest.mark.parametrize(
    "name", ["models/ultraface-rfb-320", "models/ssd-mobilenet-v1-uint8", "wild/models/blazeface-back-e2e"]
)
def test_trained_models(corpus, tmp_path, name):
    written = detpost.bundle(corpus / f"{name}.onnx", tmp_path / "app.onnx", images=corpus / "photos/astronaut.png")
    assert written.agreement == 1 and written.checked_conf == written.conf
    with pytest.raises(detpost.DetpostError, match="--half"):
        detpost.Detector(written.out, half=True, device="cpu")
