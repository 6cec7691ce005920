import json
import math

import cv2
import numpy as np
import pytest

from detpost.core.bands import Bands, read_bands
from detpost.data.filter import Filter
from detpost.runs.records import parse_record, record_line
from tests import graphs


@pytest.fixture
def bands(tmp_path):
    """Write bands that reach a quarter of the box inwards, and `outer` outwards."""

    def write(outer=0.125, **more):
        weights = ((0, math.log(0.25), math.log(outer)),) * 4 + ((0, 0, 0),) * 2
        path = tmp_path / "bands.json"
        path.write_text(Bands((0.25, 1), (0.01, 1), weights, **more).to_json())
        return path

    return write


def test_bands_are_recorded_and_drawn(cli, write_image, model, bands, tmp_path):
    done = cli(write_image(), "-m", model, "--bands", bands(), "--json", "-o", "run")
    assert json.loads(done.out)["detections"][0]["bands"] == {
        "left": [12, 16, 24],
        "top": [19, 24, 34],
        "right": [40, 48, 52],
        "bottom": [54, 64, 69],
    }
    assert record_line(parse_record(done.out.encode())) + "\n" == done.out and "fitted for" not in done.err
    drawn = cv2.imread("run/images/a.png")
    assert np.flatnonzero((drawn[52, :60] != 200).any(1)).tolist() == [*range(12, 24), *range(40, 52)]
    assert cli("draw", "run", "-o", "again").status == 0
    assert (cv2.imread("again/images/a.png") == drawn).all()


def test_bands_end_with_the_image(cli, write_image, model, bands):
    found = json.loads(cli(write_image(), "-m", model, "--bands", bands(9), "--json").out)["detections"][0]["bands"]
    assert (found["left"][0], found["top"][0], found["right"][2], found["bottom"][2]) == (0, 0, 128, 96)


def test_bands_stay_with_their_boxes(cli, write_image, bands, tmp_path):
    output = graphs.yolov8_output([*graphs.PLANTED, ((0, 10, 6, 20), 0, 0.2)])
    model = graphs.constant_model(tmp_path / "m.onnx", {"out": output}, metadata={"names": '["cat", "dog", "fox"]'})
    fields = json.loads(cli(write_image(), "-m", model, "--bands", bands(), "--json").out)
    found = Filter(conf=0.15)(parse_record(json.dumps(fields).encode())).flattened()
    assert len(found) == 3 and (found.bands[..., 1] == found.boxes).all()
    del fields["detections"][0]["bands"]
    assert record_line(parse_record(json.dumps(fields).encode())) == json.dumps(fields)


def test_other_bands_are_other_settings_but_the_same_boxes(cli, write_image, model, bands, tmp_path):
    command = write_image(), "-m", model, "-o"
    cli(*command, "plain")
    assert "bands" not in json.loads((tmp_path / "plain" / "run.json").read_text())["settings"]
    assert [cli(*command, "run", "--bands", bands()).status for _ in range(2)] == [0, 0]
    for refused in cli(*command, "run", "--bands", bands(0.5)), cli(*command, "run"):
        assert refused.status == 2 and "bands was" in refused.err
    assert cli("diff", "plain", "run").status == 0


def test_bands_of_another_model_are_refused(cli, write_image, model, bands):
    done = cli(write_image(), "-m", model, "--bands", bands(model="other.onnx", model_sha256="0" * 64))
    assert done.status == 2 and "fitted for other.onnx" in done.err


def test_bands_of_other_preprocessing_are_refused(cli, write_image, model, bands, tmp_path):
    cli(write_image(), "-m", model, "-o", "plain")
    fitted = bands(input=json.loads((tmp_path / "plain/run.json").read_text())["card"]["input"])
    assert cli(write_image(), "-m", model, "--bands", fitted).status == 0
    done = cli(write_image(), "-m", model, "--bands", fitted, "--resize", "stretch")
    assert done.status == 2 and 'input.resize "letterbox", which is now "stretch"' in done.err


def test_a_run_that_began_with_another_models_bands_goes_on(cli, write_image, model, bands, monkeypatch):
    command = write_image(), "-m", model, "--bands", bands(model="other.onnx", model_sha256="0" * 64), "-o", "run"
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(Bands, "mismatch", lambda *_: None)
        assert cli(*command).status == 0
    done = cli(*command)
    assert done.status == 0 and "fitted for other.onnx" in done.err
    assert cli(*command, "--overwrite").status == 2


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ("not json", "not JSON"),
        ("[]", "no file of error bands"),
        ({"bands_format": 2}, "has format 2"),
        ({"weights": [[0, 0, 0]]}, "weights"),
        ({"score_range": [0, math.nan]}, "score_range"),
        ({"size_range": [0, 1]}, "size_range"),
        ({"size_range": [1, 0.5]}, "ends before it starts"),
    ],
)
def test_a_bad_file_is_refused(cli, write_image, model, bands, change, said):
    path = bands()
    path.write_text(change if isinstance(change, str) else json.dumps(json.loads(path.read_text()) | change))
    done = cli(write_image(), "-m", model, "--bands", path)
    assert done.status == 2 and said in done.err and "--save-bands" in done.err


def test_what_eval_saves_is_what_detect_applies(cli, write_image, model, tmp_path):
    random = np.random.default_rng(0)
    images, objects = [], []
    for number in range(60):
        images.append({"id": number, "file_name": write_image(f"in/{number}.png").name, "width": 128, "height": 96})
        for category, (left, top, width, height) in (1, (16, 24, 32, 40)), (2, (72, 20, 48, 52)):
            shift = width * random.uniform(0.09, 0.11)
            box = [left + shift, top, width - shift, height]
            objects.append({"id": len(objects) + 1, "image_id": number, "category_id": category, "bbox": box})
    categories = [{"id": 1, "name": "dog"}, {"id": 2, "name": "fox"}]
    (tmp_path / "truth.json").write_text(
        json.dumps({"images": images, "annotations": objects, "categories": categories})
    )
    cli("in", "-m", model, "-o", "run", "--no-images")
    figures = json.loads(cli("eval", "run", "--truth", "truth.json", "--json", "--save-bands", "fit.json").out)["bands"]
    assert figures["held_out_boxes"] + figures["fitted_boxes"] == 120
    assert read_bands(tmp_path / "fit.json").model == model.name
    done = cli("in/0.png", "-m", model, "--bands", "fit.json", "--json")
    found = json.loads(done.out)["detections"][0]["bands"]
    assert found["left"] == pytest.approx([18.94, 19.2, 19.46], abs=0.15) and "fitted for" not in done.err
    assert found["right"] == pytest.approx([48] * 3, abs=0.05)


def test_an_image_without_boxes_needs_no_bands(cli, write_image, model, bands):
    done = cli(write_image(), "-m", model, "--bands", bands(), "--conf", 0.99, "--floor", 0.98, "--json")
    assert done.status == 0 and json.loads(done.out)["detections"] == []
