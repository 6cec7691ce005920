"""Files that users have kept from earlier releases. Never remake them: add new ones beside them."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import detpost
from detpost import Detector
from detpost.core.bands import read_bands
from detpost.core.files import sha256_of
from detpost.runs.migration import migrate_file
from detpost.runs.output_file import BANDS, PAGE, SUMMARY, save_output
from detpost.runs.records import record_line
from detpost.runs.report import report_block
from detpost.runs.run import read_run
from tests import graphs
from tests.clips import played
from tests.detector.test_shapes import check, shaped_model
from tests.runs.folders import contents

FIXTURES = Path(__file__).parent / "fixtures"
DOG, FOX = [16, 24, 48, 64], [72, 20, 120, 72]


def plain_model(path):
    """It has no metadata, so all that is known of it comes from the card."""
    output = graphs.yolov8_output([*graphs.PLANTED, ((2, 10, 10, 18), 0, 0.2)])
    output[0, 4, 0] = 0.4  # the dog may be a cat
    return graphs.constant_model(path, {"output0": output})


@pytest.fixture
def first(tmp_path):
    shutil.copytree(FIXTURES / "format1", tmp_path, dirs_exist_ok=True)


@pytest.fixture
def second(cli, tmp_path):
    """The second release's files, with their models. Another version of onnx may give those other checksums."""
    shutil.copytree(FIXTURES / "format1-shapes", tmp_path, dirs_exist_ok=True)
    graphs.brightness_model("boxes.onnx")
    for task in ("segment", "pose", "obb"):
        shaped_model(f"{task}.onnx", task)
    for path in tmp_path.glob("*/run.json"):
        model = json.loads(path.read_text())["model"]
        path.write_text(path.read_text().replace(model["sha256"], sha256_of(Path(model["name"]))))


def test_the_run_opens(first, tmp_path):
    run = read_run(tmp_path / "run")
    assert run.finished and run.names == {0: "cat", 1: "dog", 2: "fox"}
    assert (run.info.settings.conf, run.info.settings.floor) == (0.25, 0.125)
    assert [record.title for record in run.records] == [
        "bright.png",
        "broken.jpg",
        "clip.mp4#0",
        "clip.mp4#1",
        "dark.png",
    ]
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


def test_diff_finds_its_report_equal_and_a_lost_box_lost(first, cli, tmp_path):
    changes = detpost.compare("run", "run/report.txt").to_dict()
    assert changes["unchanged"] == changes["a"]["boxes"] == changes["b"]["boxes"] > 0
    assert [gap["code"] for gap in changes["gaps"]] == ["failed"]
    lines = (tmp_path / "run/report.txt").read_text().splitlines(keepends=True)
    (tmp_path / "less.txt").write_text("".join(line for line in lines if not line.startswith("fox: 51%")))
    assert detpost.compare("run", "less.txt").to_dict()["lost"] == 1


def test_it_exports(first, cli, tmp_path):
    assert cli("export", "run", "--to", "csv", "-o", "all.csv", "--conf", 0.15).status == 1  # for the failed image
    rows = list(csv.DictReader((tmp_path / "all.csv").read_text("utf-8-sig").splitlines()))
    assert {row["status"] for row in rows} == {"found", "failed", "nothing found"}
    assert {"cat", "dog", "fox"} == {row["label"] for row in rows if row["image"] == "bright.png"}


def test_it_is_scored(first, cli, tmp_path):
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


def test_the_card_and_the_bands_still_give_the_run(first, tmp_path):
    plain_model(tmp_path / "tiny.onnx")
    found = Detector(tmp_path / "card.toml", device="cpu")(np.zeros((96, 128, 3), np.uint8))
    assert list(found.labels) == ["dog", "fox"] and found.boxes.tolist() == [DOG, FOX]
    bands, run = read_bands(tmp_path / "bands.json"), read_run(tmp_path / "run")
    stored = run.records[0].detections
    assert bands.sha256 == run.info.settings.bands
    np.testing.assert_allclose(bands.predict(stored, (128, 96)).bands, stored.bands, atol=0.01)


COMMANDS = {
    "segment": ["photos", "-m", "segment.onnx", "--shapes"],
    "pose": ["photos", "-m", "pose.onnx", "--no-images"],
    "obb": ["photos", "-m", "obb.onnx", "--no-images"],
    "video": ["mixed/clip.mp4", "-m", "boxes.onnx", "--every", 2],
}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_finished_run_opens_whole_and_is_not_run_again(second, cli, name):
    before, run = contents(name), read_run(name)
    assert run.finished and "".join(record_line(record) + "\n" for record in run).encode() == before["detections.jsonl"]
    assert "".join(report_block(record, run.info.report_shapes) for record in run).encode() == before["report.txt"]
    if name != "video":
        check(run.records[0].detections, name)
    assert cli("draw", name, "--blur", "-o", "share").status == 0
    done = cli(*COMMANDS[name], "-o", name)
    assert done.status == 0 and f"{len(run)} kept from before" in done.err
    changed = {file for file, content in before.items() if contents(name).get(file) != content}
    assert changed <= {"run.json", ".detpost/ledger.jsonl", ".detpost/lock"}


def test_an_interrupted_run_goes_on_in_the_middle_of_its_video(second, cli, write_image):
    assert not read_run("interrupted").finished
    refused = cli(write_image("new.png"), "-m", "boxes.onnx", "-o", "interrupted", "--add")
    assert refused.status == 2 and "unfinished" in refused.err
    done = cli("mixed", "-m", "boxes.onnx", "-o", "interrupted")
    assert done.status == 0 and "4 kept from before" in done.err
    assert done.out == Path("interrupted-whole.txt").read_text() and read_run("interrupted").finished
    assert len(played("interrupted/images/clip.mp4")) == 6


def test_work_that_was_set_aside_comes_back_with_its_bands(second, cli):
    options = "--bands", "bands.json", "--conf", 0.25, "--conf", "fox=0.5"
    done = cli("photos", "-m", "boxes.onnx", *options, "-o", "aside")
    assert done.out == Path("aside-whole.txt").read_text() and "2 kept from before" in done.err
    assert cli("photos", "-m", "boxes.onnx", *options, "-o", "new").status == 0
    assert Path("new/detections.jsonl").read_bytes() == Path("aside/detections.jsonl").read_bytes()


def test_a_card_with_shapes_still_gives_its_run(second, cli):
    card = Path("segment.toml")
    card.write_text(card.read_text().replace("/home/user/project/", ""))
    assert cli("photos", "-m", card, "--shapes").out == Path("segment/report.txt").read_text()


def test_released_outputs_are_recognised_and_replaced(second, cli):
    assert cli("draw", "obb", "-o", "drawn").status == 0 and not Path("drawn/crops").exists()
    assert "holds blurred images" in cli("draw", "obb", "-o", "blurred").err
    before = contents("blurred")
    assert cli("draw", "obb", "--blur", "-o", "blurred").status == 0
    assert contents("blurred").keys() == before.keys()
    assert cli("export", "video", "--to", "yolo", "-o", "yolo").status == 0 and not Path("yolo/labels/a.txt").exists()
    before = contents("gallery_files")
    assert cli("view", "video", "-o", "gallery.html").status == 0
    assert before.keys() & contents("gallery_files").keys() == {"detpost-gallery.txt"}
    for name, signature in {"diff.html": PAGE, "eval.html": PAGE, "diff.md": SUMMARY, "bands.json": BANDS}.items():
        save_output(Path(name), "new", signature)
        assert Path(name).read_text() == "new"


@pytest.mark.parametrize(("boxes", "is_full"), [(10, True), (9, False)])
def test_a_model_that_ran_out_of_room_in_the_first_release_proves_no_absence(cli, write_image, boxes, is_full):
    rows = np.float32([[[6 * slot, 10, 6 * slot + 5, 30, 0.9 * (slot < boxes), 0] for slot in range(10)]])
    rows[0, 1, :4], rows[0, 1, 5] = rows[0, 0, :4], 1  # a second label of the first box
    graphs.constant_model(Path("m.onnx"), {"output0": rows})
    command = (
        write_image("photos/a.png").parent,
        "-m",
        "m.onnx",
        "--layout",
        "end2end",
        "--names",
        "coco80",
        "-o",
        "run",
    )
    assert cli(*command).status == 0
    header, records = Path("run/run.json"), Path("run/detections.jsonl")
    header.write_text(header.read_text().replace(f'"{detpost.__version__}"', '"0.1.0"'))
    stored = json.loads(records.read_text())
    records.write_text(json.dumps({key: stored[key] for key in stored if key not in ("capped", "cut_off_at")}) + "\n")

    shutil.copy(records, "copy.jsonl")
    file_id = Path("copy.jsonl").stat().st_ino
    migrate_file(Path("copy.jsonl"), read_run("run").info, Path())
    assert (Path("copy.jsonl").stat().st_ino != file_id) == is_full  # written again only if a record needs its mark

    for _ in ("as stored", "once continued"):
        assert read_run("run").records[0].detections.capped == is_full
        assert bool(cli("select", "run", "--empty", "--classes", "cat").out) != is_full
        assert cli("count", "run").status == is_full
        assert cli(*command).status == 0
    assert "0.1.0" not in header.read_text()
