"""Readings are tested by behaviour: right ones pass, broken ones are refused, untested ones are called assumed."""

import json
import re

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from detpost import Detector
from detpost.core.boxes import box_iou
from detpost.detector import probe
from detpost.errors import ModelError
from tests.model import blobs


@pytest.fixture
def photo(tmp_path):
    return blobs.photo(tmp_path / "blob.png")


def reading(tmp_path):
    return json.loads((tmp_path / "out" / "run.json").read_text())["reading"]


def test_a_model_blind_to_the_probe_passes_on_the_users_image(cli, tmp_path, photo):
    model = blobs.save(tmp_path / "m.onnx")
    done = cli(photo, "-m", model, "-o", "out")
    assert "(left: 30  right: 130  top: 120  bottom: 180)" in done.out and "the layout itself" not in done.err
    assert reading(tmp_path)["status"] == "passed" and "blob.png" in reading(tmp_path)["evidence"]


def test_until_it_sees_something_a_reading_is_assumed(cli, tmp_path, write_image, photo):
    model = blobs.save(tmp_path / "m.onnx")
    assert "the layout itself" in cli(write_image(), "-m", model, "-o", "out").err
    assert reading(tmp_path)["status"] == "assumed"
    assert Detector(model, examples=[photo]).identity.status == "passed"


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"order": "y, x, w, h"}, "0 of 1 boxes moved"),
        ({"order": "w, h, x, y"}, "0 of 1 boxes moved"),
        ({"order": "x, y, h, w"}, "widths and heights are swapped"),
        ({"x_offset": 30}, "elsewhere once blob.png is mirrored"),
        ({"box_scale": 0.4}, "0 of 1 boxes moved"),
    ],
)
def test_a_broken_model_is_refused_and_a_given_layout_is_obeyed(cli, tmp_path, photo, fault, words):
    model = blobs.save(tmp_path / "m.onnx", **fault)
    refused = cli(photo, "-m", model)
    assert (refused.status, refused.out) == (2, "") and words in refused.err
    obeyed = cli(photo, "-m", model, "--layout", "yolov8", "-o", "out")
    assert obeyed.status == 0 and "fails its test" in obeyed.err and reading(tmp_path)["status"] == "failed"


def test_a_long_search_shows_progress_and_ends_at_its_limit_with_a_draft(cli, tmp_path, photo, monkeypatch):
    model = blobs.save(tmp_path / "m.onnx")
    monkeypatch.setattr(probe, "_QUIET_SECONDS", -1)
    with monkeypatch.context() as patch:
        patch.setattr(probe, "_MOST_INFERENCES", 4)
        refused = cli(photo, "-m", model)
    assert (refused.status, refused.out) == (2, "")
    assert re.findall(r"still identifying the model, after (\d+) test", refused.err) == ["1", "2", "3", "4"]
    assert "its limit of 4 test inferences" in refused.err and 'coding = "cxcywh"  # UNKNOWN' in refused.err
    assert cli(photo, "-m", model).status == 0  # the refusal was not cached


def test_fractions_are_told_from_pixels(tmp_path, photo):
    with Detector(blobs.save(tmp_path / "m.onnx", box_scale=1 / blobs.SIDE), examples=[photo]) as detector:
        assert np.allclose(detector(photo).boxes, [[30, 120, 130, 180]], atol=0.5)


@pytest.mark.parametrize("flags", [{"divide": 1}, {"color": "bgr"}])
def test_flags_for_the_pixels_never_change_the_reading(tmp_path, photo, flags):
    model = blobs.save(tmp_path / "m.onnx")
    plain, flagged = (Detector(model, examples=[photo], **more).identity for more in ({}, flags))
    assert (flagged.card.output, flagged.status) == (plain.card.output, "passed")


def with_outputs(model, names):
    kind = model.graph.output[0].type.tensor_type.elem_type
    del model.graph.output[:], model.graph.value_info[:]
    model.graph.output.extend(helper.make_tensor_value_info(name, kind, None) for name in names)


def without_decoding(model):
    """End the graph at its last convolutions."""
    feeding = set()
    for node in reversed(model.graph.node):
        if node.op_type == "Conv" or feeding.intersection(node.output):
            feeding.update(node.input)
    with_outputs(model, [n.output[0] for n in model.graph.node if n.op_type == "Conv" and n.output[0] not in feeding])


def changed(operator, operand, **attributes):
    def change(model):
        model.graph.initializer.append(numpy_helper.from_array(operand, "operand"))
        model.graph.node.append(
            helper.make_node(operator, [model.graph.output[0].name, "operand"], ["out"], **attributes)
        )
        others = [output.name for output in model.graph.output[1:]]
        with_outputs(model, ["out", *others])

    return change


def swapped(order, columns, axis=2):
    return changed("Gather", np.r_[order, np.arange(4, columns)], axis=axis)


def edited(corpus, tmp_path, name, change):
    model = onnx.load(corpus / f"{name}.onnx")
    change(model)
    onnx.save(model, tmp_path / "edited.onnx")
    return tmp_path / "edited.onnx"


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("models/yolov5n-fp16", "yolov5-raw"),
        ("models/darknet-yolo-fastest-xl", "darknet-raw"),
        ("models/yolox-nano", "yolox"),
        ("models/nanodet-m-320", "nanodet"),
        ("wild/models/v5lite-e-320", "yolov5-raw"),
        ("wild/models/yolo5face-500m-320", "yolov5-face-raw"),
        ("wild/models/retinaface-mnet025", "retinaface"),
    ],
)
def test_a_real_model_without_its_decoding_gives_the_same_boxes(corpus, tmp_path, name, layout):
    photo = corpus / "photos" / "zidane.jpg"
    whole = Detector(corpus / f"{name}.onnx", conf=0.5)(photo)
    with Detector(edited(corpus, tmp_path, name, without_decoding)) as detector:
        assert (detector.card.layout, detector.identity.status) == (layout, "passed")
        assert len(whole) and box_iou(whole.boxes[:, None], detector(photo).boxes[None]).max(axis=1).min() > 0.8


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("models/yolov8n-fp32", swapped([0, 1, 3, 2], 84, axis=1)),
        ("models/yolov8n-fp32", changed("Mul", np.r_[1, 1, 0.5, 0.5, [1] * 80].astype("float32")[:, None])),
        ("models/yolox-nano", swapped([1, 0, 2, 3], 85)),
        ("wild/models/v5lite-e-320", swapped([1, 0, 2, 3], 85)),
        ("wild/models/v5lite-e-320", swapped([0, 1, 3, 2], 85)),
        ("wild/models/retinaface-mnet025", swapped([0, 1, 3, 2], 4)),
    ],
)
def test_a_real_model_broken_on_purpose_is_refused(corpus, tmp_path, name, change):
    with pytest.raises(ModelError, match="passes its test"):
        Detector(edited(corpus, tmp_path, name, change))


def test_anchors_of_ones_own(corpus):
    model, photo = corpus / "wild/models/v5lite-e-320.onnx", corpus / "photos" / "dog.jpg"
    own = Detector(model, anchors="11,13,16,30,33,23/31,63,64,47,61,123/120,93,161,204,385,336")
    assert own.identity.facts["output.anchors"].known and own.card.output.anchors[2][0] == (120, 93)
    assert not np.allclose(own(photo).boxes[0], Detector(model)(photo).boxes[0], atol=1)
