"""Files that users have kept from the first release. Never remake them: add new ones beside them."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from detpost import Detector
from detpost.core.bands import read_bands
from detpost.runs.run import read_run
from tests import graphs

STORED = Path(__file__).parent / "fixtures" / "format1"
DOG, FOX = [16, 24, 48, 64], [72, 20, 120, 72]


def plain_model(path):
    """It has no metadata, so all that is known of it comes from the card."""
    output = graphs.yolov8_output([*graphs.PLANTED, ((2, 10, 10, 18), 0, 0.2)])
    output[0, 4, 0] = 0.4  # the dog may be a cat
    return graphs.constant_model(path, {"output0": output})


@pytest.fixture(autouse=True)
def stored(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)


def test_the_run_opens(tmp_path):
    run = read_run(tmp_path / "run")
    assert run.finished and run.names == {0: "cat", 1: "dog", 2: "fox"}
    assert (run.threshold("conf"), run.threshold("floor")) == (0.25, 0.125)
    assert [one.title for one in run.records] == ["bright.png", "broken.jpg", "clip.mp4#0", "clip.mp4#1", "dark.png"]
    bright, broken, _, frame, dark = run.records
    found = bright.detections
    assert (bright.width, bright.height, found.boxes.tolist()) == (128, 96, [DOG, FOX])
    assert list(found.labels) == ["dog", "fox"] and found.scores.tolist() == [0.7623, 0.5082]
    assert list(found.also(0)) == [(0, 0.3388)]
    assert found.bands[0, 0].tolist() == [14.65, 16, 17.35]
    assert bright.below.boxes.tolist() == [[4, 4, 20, 20]] and list(bright.below.labels) == ["cat"]
    assert broken.error.startswith("not a picture")
    assert (frame.image, frame.frame, frame.time, len(frame.detections)) == ("clip.mp4", 1, 0.04, 2)
    assert dark.error is None and (dark.width, len(dark.detections)) == (64, 0)


def test_diff_finds_its_report_equal_and_a_lost_box_lost(cli, tmp_path):
    assert cli("diff", "run", "run/report.txt").status == 0
    lines = (tmp_path / "run/report.txt").read_text().splitlines(keepends=True)
    (tmp_path / "less.txt").write_text("".join(line for line in lines if not line.startswith("fox: 51%")))
    assert [cli("diff", "run", "less.txt", "--max-lost", most).status for most in (0, 1)] == [1, 0]


def test_it_exports(cli, tmp_path):
    assert cli("export", "run", "--to", "csv", "-o", "all.csv", "--conf", 0.15).status == 1  # for the failed image
    rows = list(csv.DictReader((tmp_path / "all.csv").read_text("utf-8-sig").splitlines()))
    assert {row["status"] for row in rows} == {"found", "failed", "nothing found"}
    assert {"cat", "dog", "fox"} == {row["label"] for row in rows if row["image"] == "bright.png"}


def test_it_is_scored(cli, tmp_path):
    truth = {
        "images": [{"id": 1, "file_name": "bright.png", "width": 128, "height": 96}],
        "categories": [{"id": 7, "name": "dog"}, {"id": 8, "name": "fox"}],
        "annotations": [
            {"image_id": 1, "category_id": 7, "bbox": [16, 24, 32, 40]},
            {"image_id": 1, "category_id": 8, "bbox": [0, 70, 20, 20]},
        ],
    }
    (tmp_path / "truth.json").write_text(json.dumps(truth))
    assert [cli("eval", "run", "--truth", "truth.json", "--min-ap", ap).status for ap in (0.49, 0.51)] == [0, 1]


def test_the_card_and_the_bands_still_give_the_run(tmp_path):
    plain_model(tmp_path / "tiny.onnx")
    found = Detector(tmp_path / "card.toml", device="cpu")(np.zeros((96, 128, 3), np.uint8))
    assert list(found.labels) == ["dog", "fox"] and found.boxes.tolist() == [DOG, FOX]
    bands, run = read_bands(tmp_path / "bands.json"), read_run(tmp_path / "run")
    stored = run.records[0].detections
    assert bands.sha256 == run.section("settings")["bands"]
    np.testing.assert_allclose(bands.predict(stored, (128, 96)).bands, stored.bands, atol=0.01)
