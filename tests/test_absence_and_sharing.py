"""Less common ways in which results could call a file empty, pass a gate or reveal a path."""

import json
import os
import time
from pathlib import Path

import cv2
import numpy as np
import pytest

import detpost
from tests import graphs
from tests.clips import make_clip
from tests.model.exports import FAMILIES
from tests.test_coverage import save_photo

QUICK = {"model": "model.onnx", "device": "cpu", "no_images": True, "workers": 1}


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    graphs.brightness_model(tmp_path / "model.onnx")
    Path("photos").mkdir()
    save_photo(Path("photos/bright.png"), 255)
    save_photo(Path("photos/dark.png"), 0)


def edit_lines(path, change):
    records = [json.loads(line) for line in Path(path).read_text().splitlines()]
    for record in records:
        change(record)
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


def test_a_threshold_in_the_model_holds_whatever_conf_the_run_had():
    detpost.detect("photos", out="run", conf=0.25, **QUICK)
    header = json.loads(Path("run/run.json").read_text())
    Path("run/run.json").write_text(json.dumps(header | {"baked": {"nms": True, "conf": 0.7}}))
    with pytest.raises(detpost.DetpostError, match="under the model's own threshold"):
        detpost.select("run", empty=True, conf=0.5)
    assert not detpost.compare("run", "run", conf=0.5, max_lost=0).passed
    assert [path.name for path in detpost.select("run", empty=True, conf=0.7)] == ["dark.png"]


def test_a_run_object_is_not_read_once_its_folder_holds_another():
    first = detpost.detect("photos", out="run", **QUICK)
    assert detpost.count(first) == detpost.count(detpost.detect("photos", out="run", **QUICK))
    second = detpost.detect("photos", out="run", overwrite=True, conf=0.95, **QUICK)
    for use in (list, lambda run: detpost.compare(run, second, max_lost=0)):
        with pytest.raises(detpost.DetpostError, match="now holds another run"):
            use(first)


@pytest.mark.parametrize("by", ["image", "folder", "day"])
def test_a_sampled_video_is_counted_as_empty_in_no_group(by):
    make_clip("clips/camera/a.mp4")
    counts = detpost.count(detpost.detect("clips", out="run", every=6, conf=0.99, **QUICK), by)
    assert list(counts.values()) == [None] and not counts.complete


@pytest.fixture
def tracked():
    make_clip("clips/a.mp4")
    return detpost.detect("clips", out="run", track=True, conf=0.05, classes="dog,cat", **QUICK)


def test_a_class_that_its_track_outvoted_is_not_absent(tracked):
    assert len(detpost.select("run", empty=True, classes="cat")) == 1

    def outvote(record):
        for box in record["detections"] if record["frame"] == 8 else ():
            box["detected_as"] = {"class_id": next(key for key, name in tracked.names.items() if name == "cat")}

    edit_lines("run/detections.jsonl", outvote)
    assert detpost.select("run", empty=True, classes="cat") == []


def test_an_export_that_drops_untracked_boxes_proves_no_absence(tracked):
    def untrack(record):
        if record["frame"] == 8:
            del record["detections"][0]["track"]

    edit_lines("run/detections.jsonl", untrack)
    exported = detpost.export("run", "cvat", "copy").path
    with pytest.raises(detpost.DetpostError, match="lacks the boxes that were in none"):
        detpost.draw(exported, blur=True, images="clips")


def test_results_in_memory_give_no_empty_label_to_another_photo():
    results = dict(detpost.Detector("model.onnx", device="cpu").stream("photos"))
    cv2.imwrite("photos/dark.png", np.zeros((30, 50, 3), np.uint8))
    assert not detpost.export(results, "yolo", "set").complete
    assert [path.name for path in Path("set/labels").iterdir()] == ["bright.txt"]


def test_tensors_do_not_vouch_for_a_later_photo():
    np.save("dark.npy", graphs.yolov8_output([]))
    os.utime("dark.npy", (time.time() - 60,) * 2)
    options = {"model": "model.onnx", "images": "photos/dark.png", "out": "run"}
    with pytest.raises(detpost.DetpostError, match="newer than its tensors"):
        detpost.select(detpost.post("dark.npy", **options), empty=True)
    detpost.export("run", "csv", "copy.csv")
    with pytest.raises(detpost.DetpostError, match="describe other files"):
        detpost.select("copy.csv", images="photos", empty=True)
    Path("dark.npy").touch()
    assert len(detpost.select(detpost.post("dark.npy", **options), empty=True)) == 1


def test_keys_that_spell_the_home_folder_are_not_shared(tmp_path, monkeypatch):
    home = tmp_path / "users/alice"
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(home))
    (home / "client").mkdir(parents=True)
    save_photo(home / "client/a.png", 255)
    run = detpost.detect([home, "photos"], out="run", **QUICK)
    changes = detpost.compare(
        run, detpost.detect([home, "photos"], out="other", conf=0.95, divide=300, **QUICK), conf=0.7
    )
    detpost.view(run, out="page.html", portable=True)
    for text in (changes.to_markdown(), changes.to_html(), Path("page.html").read_text()):
        assert "a.png" in text and "alice" not in text


def test_blurred_files_of_sources_far_apart_get_numbered_folders(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "users/alice"))
    folders = [tmp_path / "disk/client", tmp_path / "users/alice/client"]
    for folder, level in zip(folders, (255, 0), strict=True):
        folder.mkdir(parents=True)
        save_photo(folder / "a.png", level)
    make_clip(folders[1] / "b.mp4")
    detpost.draw(detpost.detect(folders, out="run", **QUICK), blur=True, out="share")
    written = [path for path in Path("share/images").rglob("*") if path.is_file()]
    assert sorted(path.as_posix() for path in written) == [
        f"share/images/{name}" for name in ("1/a.png", "2/a.png", "2/b.mp4")
    ]
    assert cv2.imread("share/images/1/a.png").mean() > cv2.imread("share/images/2/a.png").mean()
    for path in Path("share").rglob("*"):
        assert path.is_dir() or not any(word in path.read_bytes() for word in (b"alice", b"client"))


@pytest.mark.parametrize("has_checksum", [True, False], ids=["this release", "earlier release"])
@pytest.mark.parametrize(
    ("change", "is_kept"),
    [
        (lambda text: text + b"ask about this one\n", True),
        (lambda text: text.replace(b"%", b"% (a cat?)", 1), True),
        (lambda text: text.split(b"\n", 2)[2], True),
        (lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n") + b"\r\n", False),
        (lambda text: text[:30], False),
        (lambda text: bytes(len(text)), False),
    ],
    ids=["added", "changed", "removed", "saved on Windows", "cut short", "zeros"],
)
def test_a_report_that_was_typed_in_is_not_replaced(change, is_kept, has_checksum):
    detpost.detect("photos", out="run", **QUICK)
    if not has_checksum:
        header = json.loads(Path("run/run.json").read_text())
        del header["report_sha256"]
        Path("run/run.json").write_text(json.dumps(header))
    report = Path("run/report.txt")
    original = report.read_bytes()
    report.write_bytes(change(original))
    if is_kept:
        with pytest.raises(detpost.DetpostError, match=r"report\.txt was changed"):
            detpost.detect("photos", out="run", **QUICK)
        assert report.read_bytes() == change(original)
    detpost.detect("photos", out="run", overwrite=is_kept, **QUICK)
    assert report.read_bytes() == original


def test_tracking_again_keeps_an_edited_report():
    make_clip(Path("clip.mp4"))
    detpost.track(detpost.detect("clip.mp4", out="run", **QUICK), "tracked")
    with Path("tracked/report.txt").open("a") as report:
        report.write("a note\n")
    with pytest.raises(detpost.DetpostError, match=r"report\.txt was changed"):
        detpost.track("run", "tracked")


def test_an_exported_region_is_counted_only_as_that_region():
    everywhere, corner = [0, 0, 500, 500], [0, 0, 5, 5]
    detpost.export(detpost.detect("photos", out="run", **QUICK), "csv", "corner.csv", region=corner)
    assert detpost.count("run", region=everywhere) == {"dog": 1, "fox": 1}
    assert sum(detpost.count("corner.csv", images="photos", region=corner).values()) == 0
    for other in (everywhere, None):
        with pytest.raises(detpost.DetpostError, match="pass the same --region"):
            detpost.count("corner.csv", images="photos", region=other)


def test_motion_jpeg_that_is_named_as_a_photo_is_not_empty_without_a_ledger():
    frame = cv2.imencode(".jpg", np.zeros((96, 128, 3), np.uint8))[1].tobytes()
    Path("photos/one.jpg").write_bytes(frame)
    Path("photos/many.jpg").write_bytes(frame * 25)
    detpost.detect("photos", out="run", **QUICK)
    Path("alone.jsonl").write_bytes(Path("run/detections.jsonl").read_bytes())
    assert [path.name for path in detpost.select("alone.jsonl", images="photos", empty=True)] == ["dark.png", "one.jpg"]


def test_options_for_steps_that_the_model_does_itself_are_reported(tmp_path):
    listed = FAMILIES["end2end"].save(tmp_path / "list.onnx")
    notices = detpost.Detector(listed, multi_label=True, anchors="10,13,16,30,33,23").notices
    assert [notice.message.split()[0] for notice in notices if notice.code == "no-effect"] == [
        "--multi-label",
        "--anchors",
    ]
