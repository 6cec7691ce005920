"""Files as labelling tools and trainers export them, scored against a run that is exactly right."""

import json

import pytest

import detpost
from tests.formats.loading import load_results, load_truth
from tests.formats.test_truth import made

BOXES = [[20, 20, 60, 40], [100, 50, 180, 90]]
LINES = "0 .2 .3 .2 .2\n1 .7 .7 .4 .4\n"
YOLO = {"images/val/a.jpg": None, "labels/val/a.txt": LINES}
PART = '<polygon label="cat" group_id="2" points="{0},20;{1},20;{1},40"/>'
CVAT_BOXES = '<box label="cat" xtl="20" ytl="20" xbr="60" ybr="40" {0}/><box label="{1}" xtl="100" ytl="50" xbr="180" ybr="90" {0}/>'  # noqa: E501


def records(labels=("cat", "dog"), images=("a.jpg",), ids=(0, 1), boxes=BOXES, **more):
    found = [
        {"box": box, "class_id": class_id, "label": label, "score": 0.9}
        for box, class_id, label in zip(boxes, ids, labels, strict=True)
    ]
    rows = ({"image": image, "width": 200, "height": 100, "detections": found, **more} for image in images)
    return "".join(json.dumps(row) + "\n" for row in rows)


def coco(categories):
    annotations = [
        {"image_id": 1, "category_id": class_id, "bbox": [left, top, right - left, bottom - top]}
        for class_id, (left, top, right, bottom) in zip(list(categories)[-2:], BOXES, strict=True)
    ]
    return {
        "images": [{"id": 1, "file_name": "a.jpg", "width": 200, "height": 100}],
        "categories": [{"id": class_id, "name": name} for class_id, name in categories.items()],
        "annotations": annotations,
    }


def cvat(*images):
    tags = (f'<image name="a.jpg" width="200" height="100" {more}>{shapes}</image>' for more, shapes in images)
    return f"<annotations>{''.join(tags)}</annotations>"


def studio(*results, **task):
    regions = [{"original_width": 200, "original_height": 100, **result} for result in results]
    return {"data": {"image": "/data/upload/3/0a1b2c3d-a.jpg"}, "annotations": [{"result": regions}], **task}


CASES = {
    "CVAT project with one name in two subsets": (
        records(images=["Train/a.jpg", "Test/a.jpg"]),
        {"t": cvat(*((f'subset="{name}"', CVAT_BOXES.format("", "dog")) for name in ("Train", "Test")))},
    ),
    "CVAT polygons grouped as one object": (
        records(["cat"], ids=[0], boxes=BOXES[:1]),
        {"t": cvat(("", PART.format(20, 30) + PART.format(50, 60)))},
    ),
    "CVAT boxes grouped as two objects": (
        records(["cat", "cat"], ids=[0, 0]),
        {"t": cvat(("", CVAT_BOXES.format('group_id="1"', "cat")))},
    ),
    "CVAT's Ultralytics export, which has no val": (
        records(),
        {
            "t/data.yaml": "names: {0: cat, 1: dog}\npath: .\ntrain: train.txt",
            "t/train.txt": "data/images/train/a.jpg",
            "t/images/train/a.jpg": None,
            "t/labels/train/a.txt": LINES,
        },
    ),
    "Label Studio's YOLO export": (
        records(),
        {
            "t/classes.txt": "cat\ndog\n",
            "t/notes.json": {"categories": [{"id": 0, "name": "cat"}, {"id": 1, "name": "dog"}], "info": {}},
            "t/images/a.jpg": None,
            "t/labels/a.txt": LINES,
        },
    ),
    "Label Studio's JSON": (
        records(),
        {
            "t": [
                studio(
                    {"value": {"x": 10, "y": 20, "width": 20, "height": 20, "rectanglelabels": ["cat"]}},
                    {"value": {"points": [[50, 50], [90, 50], [70, 90]], "polygonlabels": ["dog"]}},
                ),
                {"data": {"image": "b.jpg"}, "annotations": []},
            ]
        },
    ),
    "Roboflow's parent category": (records(), {"t": coco({0: "cat", 1: "cat", 2: "dog"})}),
    "digits as names, equal to COCO's ids": (records(["1", "2"]), {"t": coco({1: "1", 2: "2"})}),
    "digits as names, equal to the model's ids": (records(["0", "1"]), {"t": coco({1: "0", 2: "1"})}),
    "a digit among YOLO's names": (
        records(["0", "A"]),
        {"t/data.yaml": "val: images/val\nnames: ['0', A]"} | {f"t/{name}": text for name, text in YOLO.items()},
    ),
    "repeated YOLO lines, under the key validation": (
        records(),
        {
            "t/data.yaml": "train: images/train\nvalidation: images/val\nnames: [cat, dog]",
            "t/images/val/a.jpg": None,
            "t/labels/val/a.txt": LINES * 2,
        },
    ),
    "settings named in capitals": (
        records(ids=[1, 0]),
        {"t/DATA.YAML": "val: images/val\nnames: [cat, dog]"} | {f"t/{name}": text for name, text in YOLO.items()},
    ),
    "a quadrilateral that could pass for a pose": (
        records(["0"], ids=[0], boxes=[[80, 48, 120, 60]]),
        {"t/a.jpg": None, "t/a.txt": "0 .4 .48 .6 .5 .59 .6 .41 .59"},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_right_run_scores_one(tmp_path, case):
    run, files = CASES[case]
    made(tmp_path, {"run.jsonl": run, **files})
    figures = detpost.evaluate(tmp_path / "run.jsonl", tmp_path / "t")
    assert figures.coco["AP"] == pytest.approx(1)
    assert not any(figures._evaluation.unjoined.values())


@pytest.mark.parametrize(("encoding", "name"), [("ISO-8859-1", "Käfer"), ("GBK", "猫"), ("Shift_JIS", "ねこ")])
def test_xml_is_decoded_as_it_declares(tmp_path, encoding, name):
    text = f'<?xml version="1.0" encoding="{encoding}"?>' + cvat(("", CVAT_BOXES.format("", name)))
    (tmp_path / "t.xml").write_bytes(text.encode(encoding))
    assert set(load_truth(tmp_path / "t.xml").names.values()) == {"cat", name}


def test_cvat_tracks_label_every_frame_of_a_video(tmp_path):
    box = '<box frame="{}" outside="{}" xtl="20" ytl="20" xbr="60" ybr="40"/>'
    size = "<original_size><width>200</width><height>100</height></original_size>"
    track = f'<track id="0" label="cat">{box.format(1, 0)}{box.format(2, 0)}{box.format(3, 1)}</track>'
    frames = [
        records(["cat"][:seen], ["clip.mp4"], [0][:seen], BOXES[:seen], frame=frame)
        for frame, seen in enumerate([0, 1, 1, 0, 0])
    ]
    text = f"<annotations><meta><task><size>5</size>{size}</task></meta>{track}</annotations>"
    made(tmp_path, {"t.xml": text, "run.jsonl": "".join(frames)})
    images = [(one.image, one.width, len(one.detections.boxes)) for one in load_truth(tmp_path / "t.xml").records]
    assert images == [(f"frame_00000{frame}", 200, int(frame in (1, 2))) for frame in range(5)]
    assert detpost.evaluate(tmp_path / "run.jsonl", tmp_path / "t.xml").coco["AP"] == pytest.approx(1)


@pytest.mark.parametrize("names", [None, ["cat", "dog"]])
def test_ultralytics_predictions_count_classes_from_one(tmp_path, names):
    entries = [
        one | {"image_id": "a", "file_name": "a.jpg", "score": 0.9} for one in coco({1: "", 2: ""})["annotations"]
    ]
    made(
        tmp_path, {"p.json": entries, "data.yaml": "val: images/val\nnames: [cat, dog]", "run.jsonl": records(), **YOLO}
    )
    assert detpost.evaluate(tmp_path / "p.json", tmp_path / "data.yaml", names=names).coco["AP"] == pytest.approx(1)
    assert detpost.compare(tmp_path / "run.jsonl", tmp_path / "p.json", names=names).same


def test_current_darknet(tmp_path):
    text = "a.jpg: Predicted in 3.1 milliseconds.\n\x1b[0;32mcat\x1b[0m\tc=97.25%\tx=20\ty=20\tw=40\th=20\n"
    found = load_results(made(tmp_path, {"r": text}) / "r").records[0].detections
    assert (found.labels, found.scores.tolist(), found.boxes.tolist()) == (["cat"], [0.9725], BOXES[:1])


def test_classes_that_differ_only_by_case_stay_apart(tmp_path):
    sides = {
        "a": records("aa", ids=[0, 0]),
        "b": records("AA", ids=[1, 1]),
        "c": records(["Cat", "Dog"]),
        "d": records(),
    }
    made(tmp_path, sides)
    assert not detpost.compare(tmp_path / "a", tmp_path / "b").same
    assert detpost.compare(tmp_path / "c", tmp_path / "d").same


EXPORTS = {
    "coco": {"to": "coco"},
    "dataset": {"to": "coco", "dataset": True},
    "yolo": {"to": "yolo", "scores": True},
    "voc": {"to": "voc", "scores": True},
    "csv": {"to": "csv"},
    "darknet": {"to": "darknet"},
}


@pytest.mark.parametrize("labels", [("cat", "=dog"), ("0", "1"), ("1", "2")], ids=["names", "no names", "digits"])
@pytest.mark.parametrize("form", EXPORTS)
def test_our_exports_read_back(tmp_path, form, labels):
    images = dict.fromkeys(["a.jpg", "sub/a.jpg", "empty.jpg"])
    made(tmp_path, {"run": records(labels, list(images)[:2]) + records([], ["empty.jpg"], [], []), **images})
    run, out = tmp_path / "run", tmp_path / "out"
    detpost.export(run, out=out, **EXPORTS[form])
    assert detpost.compare(run, out, images=tmp_path).same
    if form in ("dataset", "yolo", "voc"):
        assert detpost.evaluate(run, out, images=tmp_path).coco["AP"] == pytest.approx(1)


@pytest.mark.parametrize("form", ["dataset", "yolo", "voc"])
def test_a_video_s_labels_read_back_as_truth(tmp_path, form):
    frames = (records(images=["clip.mp4"], boxes=BOXES[::step], frame=frame) for frame, step in ((0, 1), (5, -1)))
    run = made(tmp_path, {"run": "".join(frames)}) / "run"
    detpost.export(run, out=tmp_path / "out", **EXPORTS[form])
    assert detpost.evaluate(run, tmp_path / "out").coco["AP"] == pytest.approx(1)
    assert detpost.compare(run, tmp_path / "out").same


def test_a_name_is_one_class_however_its_accents_are_stored(tmp_path):
    shapes = [{"label": label, "points": [[1, 1], [5, 1], [5, 5]]} for label in ("café", "cafe\u0301")]
    truth = load_truth(made(tmp_path, {"a.json": {"shapes": shapes}}))
    assert (truth.names, truth.records[0].detections.class_ids.tolist()) == ({0: "café"}, [0, 0])


@pytest.mark.parametrize("has_boxes", [True, False])
def test_coco_camera_traps_labels_whole_images(tmp_path, caplog, has_boxes):
    images = [{"id": name, "file_name": f"{name}.jpg", "width": 99, "height": 99} for name in "abc"]
    annotations = [
        {"id": "1", "image_id": "a", "category_id": 0},
        {"id": "2", "image_id": "b", "category_id": 1},
        {"id": "3", "image_id": "c", "category_id": 1},
    ]
    if has_boxes:
        annotations.append({"id": "4", "image_id": "c", "category_id": 1, "bbox": [1, 2, 30, 40]})
    categories = [{"id": 0, "name": "empty"}, {"id": 1, "name": "deer"}]
    path = tmp_path / "traps.json"
    path.write_text(json.dumps({"images": images, "categories": categories, "annotations": annotations}))
    assert detpost.count(path, "image") == {"a.jpg": {}, "b.jpg": None, "c.jpg": {"deer": 1} if has_boxes else None}
    assert "3 annotations without a box" in caplog.text
    assert [file.name for file in detpost.select(path, empty=True)] == ["a.jpg"]
    assert [record.image for record in load_truth(path)] == ["a.jpg", "c.jpg"][: 1 + has_boxes]
