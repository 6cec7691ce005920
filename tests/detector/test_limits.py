"""No confident box is dropped by the default --max-det, and a model's own limit is noticed."""

import numpy as np
import pytest
from onnx import helper

import detpost
from detpost.core import candidates
from detpost.gpu import driver
from detpost.graph.box_limits import nms_limits
from detpost.graph.scan import describe_file
from tests import graphs
from tests.emulator.fixtures import EMULATED_AND_REAL

IMAGE = np.full((64, 64, 3), 200, np.uint8)


@pytest.fixture(params=["CPU", *EMULATED_AND_REAL])
def device(request):
    if request.param == "emulated":
        request.getfixturevalue("emulated_gpu")
    elif request.param == "GPU" and not driver.present():
        pytest.skip("no NVIDIA GPU")
    return "cpu" if request.param == "CPU" else "cuda"


def crowd(confident):
    """A YOLOv8 output with 400 separate boxes. Those that are not confident lie between the floor and conf."""
    corners = [(3 * x, 3 * y, 3 * x + 2, 3 * y + 2) for x in range(20) for y in range(20)]
    planted = [(box, 0, 0.9 if index < confident else 0.2) for index, box in enumerate(corners)]
    return graphs.yolov8_output(planted, rows=400)


def crowd_model(path, confident):
    metadata = {"author": "Ultralytics", "names": repr(graphs.NAMES)}
    return graphs.constant_model(path, {"output0": crowd(confident)}, metadata=metadata)


@pytest.mark.parametrize(
    ("confident", "max_det", "expected"),
    [(350, None, (350, False)), (300, None, (300, False)), (10, None, (300, False)), (350, 300, (300, True))],
)
def test_only_a_given_max_det_drops_confident_boxes(device, tmp_path, confident, max_det, expected):
    detector = detpost.Detector(
        crowd_model(tmp_path / "m.onnx", confident), layout="yolov8", device=device, max_det=max_det
    )
    (found,) = detector.find([IMAGE])
    assert (len(found), found.capped) == expected


def test_past_the_limit_the_record_is_flagged(device, tmp_path, monkeypatch):
    monkeypatch.setattr(candidates, "MAX_CONFIDENT", 320)
    found = detpost.Detector(crowd_model(tmp_path / "m.onnx", 350), layout="yolov8", device=device)(IMAGE)
    assert (len(found), found.capped) == (320, True)


def test_postprocess_keeps_them_in_the_images_that_need_it(gpu):
    raw = np.concatenate([crowd(10), crowd(350)])
    on_gpu = gpu.empty(raw.shape, raw.dtype)
    gpu.upload(on_gpu, raw)
    gpu.wait()
    for arrays in (raw, on_gpu):
        assert [len(found) for found in detpost.postprocess(arrays)] == [10, 350]
        assert [len(found) for found in detpost.postprocess(arrays, max_det=300)] == [10, 300]


def test_tiles_keep_them(tmp_path):
    detector = detpost.Detector(
        crowd_model(tmp_path / "m.onnx", 200), layout="yolov8", device="cpu", tile=64, tile_overlap=0
    )
    found = detector(np.zeros((64, 192, 3), np.uint8))
    assert len(found) >= 600 and not found.capped


def slots(scores):
    """The rows of a model with its own NMS. The last is of class 1, the others of class 0."""
    rows = [[8 * index, 10, 8 * index + 6, 30, score, 0] for index, score in enumerate(scores)]
    rows[-1][-1] = 1
    return np.float32([rows])


@pytest.mark.parametrize("classes", [None, "0"])
@pytest.mark.parametrize(("last", "capped", "cut_off_at"), [(0.5, True, 0.5), (0.2, False, 0.2), (0.05, False, 0)])
def test_full_slots_are_noticed(device, tmp_path, classes, last, capped, cut_off_at):
    path = graphs.constant_model(tmp_path / "m.onnx", {"output0": slots([0.9] * 7 + [last])})
    detector = detpost.Detector(path, layout="end2end", device=device, classes=classes)
    (found,) = detector.find([IMAGE])
    assert (found.capped, found.cut_off_at) == (capped, pytest.approx(cut_off_at))


@pytest.mark.parametrize(
    ("flags", "warning"), [([], "the model's own limit cut boxes off"), (["--max-det", "3"], "raise it above 3")]
)
def test_the_warning_names_the_limit_that_was_reached(cli, tmp_path, write_image, flags, warning):
    path = graphs.constant_model(tmp_path / "m.onnx", {"output0": slots([0.9] * 8)})
    assert warning in cli(write_image(), "-m", path, "--layout", "end2end", *flags).err


def test_post_notices_full_slots_too(cli, tmp_path):
    rows = slots([0.9] * 8)
    np.save(tmp_path / "a.npy", rows)
    path = graphs.constant_model(tmp_path / "m.onnx", {"output0": rows})
    assert '"capped": true' in cli("post", "a.npy", "-m", path, "--layout", "end2end", "--size", "64x64", "--json").out


def test_queries_are_a_limit_only_if_all_are_confident(tmp_path):
    for confident in (29, 30):
        planted = [((2 * index, 10, 2 * index + 2, 30), 0, 0.9) for index in range(confident)]
        path = graphs.constant_model(tmp_path / f"{confident}.onnx", graphs.detr_outputs(planted))
        assert detpost.Detector(path, layout="detr", device="cpu")(IMAGE).capped == (confident == 30)


def suppressing_model(path, limit, fed=False):
    """A model that gives 400 boxes of one class to its own NMS, which lets `limit` through."""
    rows = np.float32([[3 * x, 3 * y, 3 * x + 2, 3 * y + 2, 0.9, 2] for x in range(20) for y in range(20)])
    nodes = [
        helper.make_node("Min", ["max_detections", "all"], ["most"]),
        helper.make_node("NonMaxSuppression", ["boxes", "scores", "most", "iou"], ["chosen"]),
        helper.make_node("Gather", ["chosen", "two"], ["indices"], axis=1),
        helper.make_node("Gather", ["rows", "indices"], ["output0"], axis=1),
    ]
    constants = {
        "rows": rows[None],
        "boxes": rows[None, :, :4],
        "scores": rows[None, None, :, 4],
        "iou": np.float32([0.5]),
    }
    constants |= {"two": np.int64(2), "all": np.int64([1000])}
    inputs = [graphs.port("images", "float32", [1, 3, 64, 64])]
    if fed:
        inputs.append(graphs.port("max_detections", "int64", [1]))
    else:
        constants["max_detections"] = np.int64([limit])
    return graphs.save(path, nodes, inputs, [graphs.port("output0", "float32", [1, "n", 6])], constants)


@pytest.mark.parametrize(
    ("limit", "fed", "expected"), [(20, False, (20, True)), (500, False, (400, False)), (0, True, (400, False))]
)
def test_the_limit_of_a_graphs_own_nms(tmp_path, limit, fed, expected):
    found = detpost.Detector(suppressing_model(tmp_path / "m.onnx", limit, fed), layout="end2end", device="cpu")(IMAGE)
    assert (len(found), found.capped) == expected


@pytest.mark.parametrize(("name", "limit"), [("picodet-xs-320-nms", 100), ("ssd-mobilenet-v1-uint8", 10)])
def test_real_limits_are_read(corpus, name, limit):
    path = corpus / f"models/{name}.onnx"
    assert min(nms_limits(path, describe_file(path))) == limit
