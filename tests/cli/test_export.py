import csv
import errno
import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from detpost.cli.main import run

SOFA = {"box": [10, 20, 50, 80], "class_id": 2, "label": "sofa", "score": 0.9}
CAT = {"class_id": 0, "label": "cat", "score": 0.4}
WEAK = CAT | {"box": [100, 0, 200, 50], "score": 0.2}
FAILED = {"image": "bad.jpg", "error": "cut short"}


def record(image, *boxes, **more):
    return {"image": image, "width": 200, "height": 100, "detections": boxes, **more}


def make(*records, nms=True, multi_label=False):
    Path("run").mkdir(exist_ok=True)
    settings = {"conf": 0.25, "floor": 0.125, "multi_label": multi_label}
    card = {"names": ["cat", "", "sofa"], "output": {"nms": nms}}
    Path("run/run.json").write_text(
        json.dumps({"format": 1, "settings": settings, "card": card, "sources": {"root": ".."}})
    )
    Path("run/detections.jsonl").write_text("".join(json.dumps(one) + "\n" for one in records))


def tree(folder):
    return {path.relative_to(folder).as_posix(): path.read_text() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def export(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)

    def call(to, *more, out="out", status=0):
        assert run(["export", "run", "--to", to, "-o", out, *more]) == status
        return capfd.readouterr().err

    return call


def test_yolo_keeps_empty_and_failed_apart(export):
    make(record("sub/a.jpg", SOFA), record("b.png"), FAILED)
    assert "bad.jpg (cut short)" in export("yolo", status=1)
    assert tree("out/labels") == {"sub/a.txt": "2 0.150000 0.500000 0.200000 0.600000\n", "b.txt": ""}
    assert Path("out/classes.txt").read_text() == "cat\n1\nsofa\n"
    assert yaml.safe_load(Path("out/data.yaml").read_text())["names"] == {0: "cat", 1: "1", 2: "sofa"}
    make(record("sub/a.jpg", SOFA), FAILED | {"image": "b.png"})
    export("yolo", "--scores", status=1)
    assert tree("out/labels") == {"sub/a.txt": "2 0.150000 0.500000 0.200000 0.600000 0.9\n"}


def test_every_key_gets_its_own_file_inside_the_folder(export, tmp_path):
    keys = ["a.jpg", "a.png", "A.jpg", "a.jpg.png", "../../up.jpg", f"{tmp_path}/abs.jpg", "d.jpg", "d.txt/e.jpg"]
    keys += ["", "..", "n\0.jpg", "\ud800.jpg", "x" * 300 + ".jpg"]
    make(*(record(key, SOFA) for key in keys), record("v.mp4", frame=0), record("v.mp4", frame=1))
    assert "got another name" in export("yolo")
    assert {"a.png.txt", "__/__/up.txt"} <= tree("out/labels").keys()
    assert len({name.lower() for name in tree("out/labels")}) == len(keys) + 2
    assert "v_000001.txt" in tree("out/labels")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "run"]


def test_corrected_labels_are_kept(export):
    make(record("a.jpg", SOFA))
    export("yolo")
    Path("out/labels/a.txt").write_text("mine")
    before = tree("out")
    assert "labels/a.txt" in export("yolo", "--scores", status=2)
    assert tree("out") == before
    export("yolo", "--overwrite")
    assert Path("out/labels/a.txt").read_text().startswith("2 ")


def test_an_export_that_fails_removes_nothing(export, monkeypatch):
    make(record("a.jpg", SOFA))
    export("yolo")
    Path("out/labels/sub").write_text("mine")
    before = tree("out")
    make(record("sub/b.jpg", SOFA))
    assert "labels/sub is a file" in export("yolo", status=2)
    assert tree("out") == before

    def full(path, target, replace=Path.replace):
        if target.name == "b.txt":
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace(path, target)

    make(record("b.jpg", SOFA))
    with monkeypatch.context() as patched:
        patched.setattr(Path, "replace", full)
        assert "space" in export("yolo", status=2)
    assert tree("out/labels").keys() == {"a.txt", "sub"}
    export("yolo")
    assert tree("out/labels").keys() == {"b.txt", "sub"}


@pytest.mark.parametrize("out", ["a.jpg", "run/run.json", "run/detections.jsonl", "truth.json"])
def test_inputs_are_never_replaced(export, out):
    make(record("a.jpg", SOFA))
    Path("a.jpg").write_text("picture")
    Path("truth.json").write_text("{}")
    before = tree(".")
    assert "belongs to" in export("coco", "--truth", "truth.json", "--overwrite", out=out, status=2)
    assert tree(".") == before


@pytest.mark.parametrize(
    ("header", "options", "labels"),
    [
        ({}, [], ["sofa"]),
        ({"nms": False}, [], ["sofa", "cat"]),
        ({"multi_label": True}, ["--conf", "0.4"], ["sofa"]),
        ({"multi_label": True}, ["--classes", "cat"], ["cat"]),
        ({}, ["--conf", "0.15"], ["sofa", "cat"]),
        ({}, ["--conf", "0.2"], ["sofa"]),
    ],
)
def test_which_boxes_are_exported(export, header, options, labels):
    make(record("a.jpg", SOFA | {"also": [CAT]}, below=[WEAK]), **header)
    export("darknet", *options)
    lines = [line for line in Path("out").read_text().splitlines() if not line.startswith("detpost-gaps:")]
    assert [line.split(":")[0] for line in lines] == ["a.jpg", *labels]
    assert lines[1].endswith("%\t(left_x:   10   top_y:   20   width:   40   height:   60)")


def test_the_floor_is_said_and_another_file_is_kept(export):
    make(record("a.jpg", below=[WEAK]))
    assert "under the run's floor" in export("csv", "--conf", "0.01", status=2)
    assert "under the run's floor" in export("coco", "--conf", "0.01")
    assert "--overwrite" in export("csv", status=2)


def test_coco_results_score_against_the_truth(export):
    make(record("x/a.jpg", SOFA, WEAK), record("extra.jpg", SOFA))
    truth = {
        "images": [{"id": 7, "file_name": "a.jpg"}, {"id": 8, "file_name": "unrun.jpg"}],
        "categories": [{"id": 63, "name": "couch"}],
        "annotations": [
            {"id": 1, "image_id": 7, "category_id": 63, "bbox": [10, 20, 40, 60], "area": 2400, "iscrowd": 0}
        ],
    }
    Path("truth.json").write_text(json.dumps(truth))
    said = export("coco", "--truth", "truth.json")
    assert all(words in said for words in ("extra.jpg", "unrun.jpg", "cat (1 box)", "1 box of 1 image"))
    scoring = COCOeval(COCO("truth.json"), COCO("truth.json").loadRes("out"), "bbox")
    scoring.evaluate(), scoring.accumulate(), scoring.summarize()
    assert scoring.stats[0] == pytest.approx(1)


@pytest.mark.parametrize(("other", "ids"), [("0042.jpg", [9, 42]), ("9.png", [1, 2]), ("b.jpg", [1, 2])])
def test_coco_dataset(export, other, ids):
    make(record("0009.jpg", SOFA), record(other))
    export("coco", "--dataset")
    loaded = COCO("out")
    assert loaded.getImgIds() == ids
    assert (loaded.anns[1]["image_id"], loaded.anns[1]["area"], loaded.cats[3]["name"]) == (ids[0], 2400, "sofa")
    assert (loaded.anns[1]["category_id"], loaded.getCatIds()) == (3, [1, 3])  # CVAT rejects category 0


def test_voc_takes_any_name(export):
    make(
        record(
            "é&.jpg", SOFA | {"label": "<a>\x01\udcff\uffff"}, SOFA | {"box": [199.7, 0, 200, 0.2]} | {"class_id": 0}
        )
    )
    export("voc")
    root = ElementTree.parse("out/Annotations/é&.xml")
    assert (root.findtext("filename"), root.findtext("object/name")) == ("é&.jpg", r"<a>\x01\xff\uffff")
    assert [[int(edge.text) for edge in box] for box in root.iter("bndbox")] == [[10, 20, 50, 80], [199, 0, 200, 1]]


def test_csv_holds_no_formula(export):
    make(record('=1,"\udcff".jpg', SOFA | {"label": " @x"}), record("b.jpg"), FAILED)
    export("csv", status=1)
    rows = list(csv.DictReader(Path("out").read_text("utf-8-sig").splitlines()))
    assert [row["status"] for row in rows] == ["found", "nothing found", "failed"]
    assert (rows[0]["image"], rows[0]["label"], rows[0]["bottom"]) == ('\'=1,"\\xff".jpg', "' @x", "80.0")
    assert rows[2]["error"] == "cut short"
    assert Path("out").read_text("utf-8-sig").splitlines()[2] == '"b.jpg",,200,100,"nothing found",,,,,,,,,,,".",,'
