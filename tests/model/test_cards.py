import re
from pathlib import Path

import pytest

from detpost import Detector
from detpost.model.card import Card, Input, Output, Tensor
from tests.model import heads as h
from tests.model.exports import FAMILIES

MANUAL = (Path(__file__).parents[2] / "docs" / "models.md").read_text("utf-8")
EXPORT = FAMILIES["yolov8"].but(classes=3, size=(160, 128))
TENSOR = '[output]\ntensors = [{{ name = "{}", axes = "{}", columns = {} }}]'


@pytest.mark.parametrize(
    ("card", "words"),
    [
        ('[input]\nresise = "stretch"', "unknown key 'input.resise' (did you mean 'resize'?)"),
        ("zzz = 1", "unknown key 'zzz'; the keys are format, layout"),
        ('[input]\ncolor = "grb"', "input.color is 'grb', and must be one of bgr, rgb"),
        ("[input]\npad = 300", "input.pad"),
        ('[input]\nsize = "big"', "input.size"),
        ("conf = 1.5", "conf"),
        ("format = 2", "upgrade detpost"),
        ("names = [", "not valid TOML"),
        ('layout = "yolo8"', "did you mean"),
        ('names = ["a", "b"]', "2 class names, but read as yolov8 the model has 3 classes"),
        (TENSOR.format("output", "BCN", ["boxes", "scores"]), "'output', but there is no such output (did you mean"),
        (TENSOR.format("output0", "BCC", ["boxes", "scores"]), "axes 'BCC'"),
        (TENSOR.format("output0", "BCN", ["boxes"]), "must hold boxes and scores"),
    ],
)
def test_a_faulty_card_is_refused_with_the_fault(tmp_path, cli, write_image, card, words):
    (tmp_path / "model.toml").write_text(card)
    result = cli("detect", write_image(), "-m", EXPORT.save(tmp_path / "model.onnx"))
    assert result.status == 2 and words in result.err


def test_flags_beat_the_card_and_the_card_beats_metadata(tmp_path):
    path = EXPORT.but(metadata={"names": "['a', 'b', 'c']"}).save(tmp_path / "model.onnx")
    assert Detector(path).names[0] == "a"
    (tmp_path / "model.toml").write_text('names = ["d", "e", "f"]')
    assert Detector(path).names[0] == "d"
    assert Detector(path, names=["g", "h", "i"]).names[0] == "g"


def test_the_manuals_card_reads_a_model_of_no_family(tmp_path):
    def outputs(scene):
        boxes, scores = scene.dense(500)
        return [h.one(boxes[:, [1, 0, 3, 2]]), h.one(h.logit(scores)).transpose(0, 2, 1)]

    (tmp_path / "model.toml").write_text(re.findall(r"```toml\n(.*?)```", MANUAL, re.DOTALL)[-1])
    found = EXPORT.but(family="custom", names="locations logits", outputs=outputs, fit="stretch").check(tmp_path)
    assert found.labels == ["nut", "washer"]


def test_the_manual_names_every_key():
    keys = [key for kind in (Card, Input, Output, Tensor) for key in kind.__struct_fields__]
    assert [key for key in keys if not re.search(rf"`\[?{key}\]?`", MANUAL)] == []
