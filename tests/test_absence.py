"""Less common ways in which results could call a file empty, or pass a gate."""

import json
import os
import shutil
import time
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

import detpost
from detpost.data.result_files import ResultFiles
from tests import graphs
from tests.clips import make_clip
from tests.model import blobs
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


def test_a_threshold_in_one_model_hides_no_boxes_that_both_runs_asked_for():
    save_photo(Path("photos/dim.png"), 40)  # its dog scores 0.14
    for name in ("a", "b"):
        detpost.detect("photos", out=name, conf=0.05, **QUICK)
    assert detpost.compare("a", "b", max_lost=0).passed
    header = json.loads(Path("b/run.json").read_text())
    Path("b/run.json").write_text(json.dumps(header | {"baked": {"nms": True, "conf": 0.25}}))
    assert not detpost.compare("a", "b", max_lost=0).passed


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


@pytest.mark.parametrize("options", [{}, {"events": True}, {"by": "region", "region": [0, 0, 60, 40]}])
def test_a_sampled_video_counts_a_class_but_not_its_absence(options):
    make_clip("clips/a.mp4")
    run = detpost.detect("clips", out="run", every=6, conf=0.05, **QUICK)
    assert detpost.count(run, classes="dog", **options).complete
    assert not detpost.count(run, classes="cat", **options).complete


@pytest.mark.parametrize("to", ["csv", "cvat", "megadetector", "darknet"])
@pytest.mark.parametrize("gap", ["failed", "every"])
def test_an_export_of_part_of_the_images_is_no_whole_ground_truth(to, gap):
    make_clip("clips/a.mp4")
    sources = "clips" if gap == "every" else "photos"
    detpost.detect(sources, out="whole", **QUICK)
    shutil.copytree(sources, "copy")
    if gap == "failed":
        Path("copy/dark.png").write_bytes(b"damaged")
    detpost.export(detpost.detect("copy", out="part", every=1 if gap == "failed" else 3, **QUICK), to, "truth")
    assert not detpost.evaluate("whole", "truth", images=sources, min_ap=0.1).passed


def test_a_sampled_video_may_hide_an_individual_but_no_crossing():
    make_clip("clips/a.mp4")
    run = detpost.detect("clips", out="run", every=2, track=True, conf=0.05, **QUICK)
    assert not detpost.count(run, classes="cat", tracks=True).complete
    assert detpost.count(run, classes="cat", line=[2, 0, 2, 40]).complete


@pytest.mark.parametrize("results", ["run", "copy.json"])
def test_a_class_that_is_a_further_label_is_not_absent(results):
    def add_label(record):
        for box in record["detections"][:1]:
            box["also"] = [{"class_id": graphs.NAMES.index("cat"), "label": "cat", "score": 0.4}]

    detpost.detect("photos", out="run", **QUICK)
    edit_lines("run/detections.jsonl", add_label)
    Path("copy.json").write_text(f"[{','.join(Path('run/detections.jsonl').read_text().splitlines())}]")

    def empty(**options):
        return [path.name for path in detpost.select(results, images="photos", empty=True, classes="cat", **options)]

    assert empty() == ["dark.png"]
    if results == "run":
        assert empty(conf=0.3) == ["dark.png"] and empty(conf=0.5) == ["bright.png", "dark.png"]


@pytest.fixture
def tracked():
    make_clip("clips/a.mp4")
    return detpost.detect("clips", out="run", track=True, conf=0.05, classes="dog,cat", **QUICK)


def test_a_class_that_its_track_outvoted_is_not_absent(tracked):
    assert len(detpost.select("run", empty=True, classes="cat")) == 1

    def outvote(record):
        for box in record["detections"] if record["frame"] == 8 else ():
            box["detected_as"] = {"class_id": graphs.NAMES.index("cat"), "label": "cat"}

    edit_lines("run/detections.jsonl", outvote)
    assert detpost.select("run", empty=True, classes="cat") == []
    detpost.export("run", "csv", "whole.csv")
    assert detpost.select("whole.csv", images="clips", empty=True, classes="cat") == []
    for to, options in {"coco": {"dataset": True}, "csv": {"classes": "dog"}}.items():
        with pytest.raises(detpost.DetpostError, match="may lack boxes of a class"):
            detpost.draw(detpost.export("run", to, to, **options).path, images="clips", blur=True)


def test_an_export_that_drops_untracked_boxes_proves_no_absence(tracked):
    def untrack(record):
        if record["frame"] == 8:
            del record["detections"][0]["track"]

    edit_lines("run/detections.jsonl", untrack)
    exported = detpost.export("run", "cvat", "copy").path
    with pytest.raises(detpost.DetpostError, match="lacks the boxes that were in none"):
        detpost.draw(exported, blur=True, images="clips")
    assert detpost.count(exported, classes="dog").complete and not detpost.count(exported, classes="cat").complete


@pytest.mark.parametrize("size", [(30, 50), (64, 64)])
def test_results_in_memory_give_no_empty_label_to_another_photo(size):
    os.utime("photos/dark.png", (time.time() - 60,) * 2)
    results = dict(detpost.Detector("model.onnx", device="cpu").stream("photos"))
    cv2.imwrite("photos/dark.png", np.full((*size, 3), 255, np.uint8))
    assert not detpost.export(results, "yolo", "set").complete
    assert [path.name for path in Path("set/labels").iterdir()] == ["bright.txt"]


def test_results_in_memory_may_be_keyed_by_a_file_that_was_saved_later():
    found = detpost.Detector("model.onnx", device="cpu")("photos/dark.png")
    Path("photos/dark.png").rename("kept.png")
    save_photo(Path("photos/dark.png"), 255)
    assert detpost.export({"kept.png": found}, "yolo", "set").complete


def test_converting_results_does_not_make_them_newer_than_a_photo():
    detpost.export(detpost.detect("photos", out="run", **QUICK), "csv", "first.csv")
    detpost.export("first.csv", "coco", "before.json", dataset=True, images="photos")
    assert len(detpost.select("before.json", images="photos", empty=True)) == 1
    os.utime("first.csv", (time.time() - 60,) * 2)
    detpost.export("first.csv", "coco", "after.json", dataset=True, images="photos")
    with pytest.raises(detpost.DetpostError, match="describe other files"):
        detpost.select("after.json", images="photos", empty=True)


def test_a_copied_image_does_not_get_another_tools_labels_of_another_size():
    detpost.export(detpost.detect("photos/bright.png", out="run", **QUICK), "yolo", "set", copy_images=True)
    cv2.imwrite("photos/bright.png", np.full((40, 90, 3), 255, np.uint8))
    detpost.export(detpost.detect("photos/bright.png", out="later", **QUICK), "coco", "later.json", dataset=True)
    with pytest.raises(detpost.DetpostError, match="those of another image"):
        detpost.export("later.json", "yolo", "set")


def test_tensors_do_not_vouch_for_a_later_photo():
    np.save("dark.npy", graphs.yolov8_output([]))
    os.utime("dark.npy", (time.time() - 60,) * 2)
    options = {"model": "model.onnx", "images": "photos/dark.png", "out": "run"}
    with pytest.raises(detpost.DetpostError, match="newer than its tensors"):
        detpost.select(detpost.post("dark.npy", **options), empty=True)
    assert detpost.count("run", "image") == {"dark.png": None}
    assert detpost.export("run", "yolo", "set").images == 0
    detpost.export("run", "csv", "copy.csv")
    with pytest.raises(detpost.DetpostError, match="describe other files"):
        detpost.select("copy.csv", images="photos", empty=True)
    Path("dark.npy").touch()
    assert len(detpost.select(detpost.post("dark.npy", **options), empty=True)) == 1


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


def test_an_export_finds_its_copied_images():
    run = detpost.detect("photos", out="run", **QUICK)
    detpost.export(run, "yolo", "set", copy_images=True)
    assert detpost.count("set") == detpost.count(run)


@pytest.mark.parametrize("to", ["yolo", "voc", "dota"])
def test_an_export_vouches_for_its_copied_images_until_one_is_replaced(to, monkeypatch):
    run = detpost.detect("photos", out="run", **QUICK)
    copy = shutil.copyfile
    # A file's time is only as fine as the kernel's tick.
    monkeypatch.setattr(shutil, "copyfile", lambda *paths: (time.sleep(0.02), copy(*paths)))
    detpost.export(run, to, "set", copy_images=True)
    (empty,) = detpost.select("set", empty=True)
    assert Path(empty).read_bytes() == Path(detpost.select(run, empty=True)[0]).read_bytes()
    shutil.copyfile("photos/bright.png", empty)
    assert not detpost.select("set", empty=True)


def test_a_stream_of_relative_paths_outlives_a_change_of_folder(monkeypatch):
    stream = detpost.Detector("model.onnx", device="cpu").stream(["photos/bright.png"])
    Path("other/photos").mkdir(parents=True)
    save_photo(Path("other/photos/bright.png"), 0)
    monkeypatch.chdir("other")
    assert [(key, len(found)) for key, found in stream] == [("photos/bright.png", 2)]


def test_results_in_memory_stay_with_their_file_after_a_change_of_folder(monkeypatch):
    dark = Path("photos/dark.png").absolute()
    results = {"photos/dark.png": detpost.Detector("model.onnx", device="cpu")("photos/dark.png")}
    Path("other/photos").mkdir(parents=True)
    save_photo(Path("other/photos/dark.png"), 255)
    monkeypatch.chdir("other")
    assert list(detpost.select(results, empty=True)) == [dark]


def test_a_run_whose_model_sees_only_in_another_range_proves_no_absence_until_it_finds_something():
    blobs.save("blobs.onnx")
    Path("blobs").mkdir()
    blobs.photo("blobs/a.png")
    options = QUICK | {"model": "blobs.onnx", "layout": "yolov8", "divide": 4, "out": "run"}
    run = detpost.detect("blobs", **options)
    with pytest.raises(detpost.DetpostError, match="another input range"):
        detpost.select(run, empty=True)
    assert not detpost.count(run).complete
    pixels = np.zeros((256, 256, 3), np.uint8)
    pixels[50:100, 50:100] = 3, 0, 3
    cv2.imwrite("blobs/b.png", pixels)
    assert len(detpost.select(detpost.detect("blobs", **options), empty=True)) == 1


@pytest.mark.parametrize(("row", "is_empty"), [("nan,nan,nan,nan,nan,cat", False), ("nan,nan,nan,nan,nan,nan", True)])
def test_a_box_of_nan_is_no_absence(row, is_empty):
    Path("r.csv").write_text(f"image,x1,y1,x2,y2,score,class\nbright.png,1,1,9,9,0.9,cat\ndark.png,{row}\n")
    selected = detpost.select("r.csv", images="photos", empty=True)
    assert (len(selected), selected.complete) == (is_empty, is_empty)


def cvat_with(element):
    return f"""<annotations><meta><task><labels><label><name>cat</name></label>
    <label><name>night</name><type>tag</type></label></labels></task></meta>
    <image name="dark.png" width="64" height="64">{element}</image></annotations>"""


POINT = {"type": "keypointlabels", "original_width": 64, "original_height": 64}
POINT["value"] = {"x": 5, "y": 5, "keypointlabels": ["cat"]}


@pytest.mark.parametrize(
    ("name", "text", "is_empty"),
    [
        ("a.xml", cvat_with('<polyline label="cat" points="1,1;9,9"/>'), False),
        ("a.xml", cvat_with('<points label="cat" points="1,1"/>'), False),
        ("a.xml", cvat_with('<tag label="cat"/>'), False),
        ("a.xml", cvat_with('<tag label="night"/>'), True),
        ("dark.xml", "<annotation><filename>dark.png</filename><object><name>cat</name></object></annotation>", False),
        ("dark.json", {"imagePath": "dark.png", "shapes": [{"shape_type": "point", "points": [[1, 1]]}]}, False),
        ("a.json", [{"data": {"image": "dark.png"}, "annotations": [{"result": [POINT]}]}], False),
    ],
)
def test_an_image_that_is_labelled_without_a_box_is_not_empty(name, text, is_empty):
    Path(name).write_text(text if isinstance(text, str) else json.dumps(text))
    selected = detpost.select(name, images="photos", empty=True)
    assert (len(selected), selected.complete) == (is_empty, is_empty)


def test_a_threshold_of_one_for_every_class_is_refused():
    run = detpost.detect("photos", out="run", **QUICK)
    with pytest.raises(detpost.DetpostError, match="no box can pass"):
        detpost.select(run, empty=True, conf=dict.fromkeys(run.names.values(), 1))


@pytest.mark.parametrize("to", ["voc", "yolo"])
def test_saving_another_label_does_not_vouch_for_a_replaced_photo(monkeypatch, to):
    monkeypatch.setattr("detpost.data.result_files._LONGEST_PAUSE_NS", 10**8)
    save_photo(Path("photos/brighter.png"), 255)
    detpost.export(detpost.detect("photos", out="run", **QUICK), to=to, out="set", copy_images=True)
    labels = {path.stem: path for path in Path("set").rglob("*") if path.suffix in (".xml", ".txt")}
    photo = next(Path("set").rglob("dark.png"))
    assert len(detpost.select("set", images=photo.parent, empty=True)) == 1
    time.sleep(0.2)
    save_photo(photo, 255)
    labels["bright"].touch()
    assert not len(detpost.select("set", images=photo.parent, empty=True))


def test_a_photo_is_compared_with_the_label_in_its_own_subset_or_else_with_a_typical_one():
    labels = [Path("labels", name) for name in ("train/1.txt", "train/2.txt", "val/1.txt")]
    photos = [Path("images", name) for name in ("train/1.png", "val/1.png", "val/unlabelled.png")]
    for path, seconds in zip(photos + labels, [200, 200, 200, 100, 100, 300], strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        os.utime(path, (seconds, seconds))
    assert list(map(ResultFiles(labels).are_older_than, photos)) == [True, False, True]


def test_labels_that_were_copied_among_their_images_vouch_for_them():
    detpost.export(detpost.detect("photos", out="run", **QUICK), to="voc", out="set")
    Path("copy").mkdir()
    for name in "dark.xml", "dark.png", "bright.png", "bright.xml":
        shutil.copy(next(Path("set" if name.endswith("xml") else "photos").rglob(name)), "copy")
        time.sleep(0.02)
    assert [path.name for path in detpost.select("copy", images="copy", empty=True)] == ["dark.png"]


def test_results_of_an_image_that_pil_opened_fail_if_its_file_is_replaced():
    with Image.open("photos/dark.png") as image:
        results = {"photos/dark.png": detpost.Detector("model.onnx", device="cpu")(image)}
    assert len(detpost.select(results, empty=True)) == 1
    time.sleep(0.02)
    save_photo(Path("photos/dark.png"), 255)
    assert not len(detpost.select(results, empty=True))


def cvat_images(label):
    box = '<box label="{}" xtl="1" ytl="1" xbr="9" ybr="9"/>'.format
    return {
        "a.xml": f"""<annotations><image name="bright.png" width="64" height="64">{box("cat")}</image>
        <image name="dark.png" width="64" height="64">{box("dog")}<points label="{label}" points="1,1"/></image>
        </annotations>"""
    }


def labelme_flags(label):
    def document(name, boxed, flags):
        shape = {"label": boxed, "shape_type": "rectangle", "points": [[1, 1], [9, 9]]}
        return json.dumps({"imagePath": f"{name}.png", "flags": flags, "shapes": [shape]})

    flags = {"cat": False} | {label: True}
    return {"bright.json": document("bright", "cat", {}), "dark.json": document("dark", "dog", flags)}


def label_studio_choices(label):
    box = POINT | {"type": "rectanglelabels"}
    box["value"] = {"x": 1, "y": 1, "width": 9, "height": 9, "rectanglelabels": ["cat"]}
    regions = {"bright.png": box, "dark.png": {"type": "choices", "value": {"choices": [label]}}}
    tasks = [{"data": {"image": name}, "annotations": [{"result": [each]}]} for name, each in regions.items()]
    return {"a.json": json.dumps(tasks)}


@pytest.mark.parametrize("files", [cvat_images, labelme_flags, label_studio_choices])
@pytest.mark.parametrize(("label", "is_empty"), [("cat", False), ("night", True)])
def test_an_image_is_not_empty_of_a_class_that_marks_it_without_a_box(files, label, is_empty):
    Path("labels").mkdir()
    for name, text in files(label).items():
        Path("labels", name).write_text(text)
    selected = detpost.select("labels", images="photos", empty=True, classes="cat")
    assert (len(selected), selected.complete) == (is_empty, is_empty)


FOUND = [{"box": [1, 1, 9, 9], "score": 0.9, "class": "cat"}]


def listed(key, **results):
    return [{"image": f"{name}.png", key: found} for name, found in results.items()]


@pytest.mark.parametrize(
    ("document", "counted"),
    [
        ({"a.png": FOUND, "b.png": None}, {}),
        ({"a.png": FOUND, "b.png": None, "c.png": []}, None),
        (listed("detections", a=FOUND, b=None), {}),
        (listed("detections", a=FOUND, b=None, c=[]), None),
        (listed("boxes", a=FOUND, b=None, c=[]), None),
        ([*listed("detections", a=FOUND), {"image": "b.png", "detections": [], "success": False}], None),
        ([*listed("detections", a=FOUND), {"image": "b.png", "detections": [], "success": True}], {}),
    ],
)
def test_a_script_s_failure_is_no_absence(cli, document, counted):
    Path("r.json").write_text(json.dumps(document))
    assert json.loads(cli("count", "r.json", "--by", "image", "--json").out)["b.png"] == counted
