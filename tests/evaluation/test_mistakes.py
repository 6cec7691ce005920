"""The list of mistakes, and the suspect labels."""

import csv
import json
from collections import Counter
from pathlib import Path

import pytest

import detpost
from benchmarks.suspects import found_first, with_errors
from tests.evaluation.scenes import found_in, save, scene  # noqa: F401

NAMES = ["cat", "dog", "=fox"]
BOX = [100, 100, 200, 200]
ELSEWHERE = [400, 400, 500, 500]


def write(objects, boxes):
    """Write truth.json and run.jsonl: one image as given, and ten on which the two agree."""
    images = [(objects, boxes)] + [([(0, BOX), (1, ELSEWHERE)], [(0, BOX, 0.9), (1, ELSEWHERE, 0.9)])] * 10
    annotations, lines = [], []
    for number, (objects, boxes) in enumerate(images):
        for class_id, (left, top, right, bottom), *crowd in objects:
            bbox = [left, top, right - left, bottom - top]
            annotations.append({"image_id": number, "category_id": class_id, "bbox": bbox, "iscrowd": len(crowd)})
        found = [{"box": box, "class_id": id, "label": NAMES[id], "score": score} for id, box, score in boxes]
        lines.append(json.dumps({"image": f"{number}.jpg", "width": 600, "height": 600, "detections": found}) + "\n")
    truth = {
        "images": [{"id": n, "file_name": f"{n}.jpg", "width": 600, "height": 600} for n in range(len(images))],
        "categories": [{"id": id, "name": name} for id, name in enumerate(NAMES)],
        "annotations": annotations,
    }
    Path("truth.json").write_text(json.dumps(truth))
    Path("run.jsonl").write_text("".join(lines))


def read_rows(path="mistakes.csv"):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_each_mistake_has_its_kind(cli):
    boxes = [
        (0, BOX, 0.9),
        (0, [102, 100, 200, 200], 0.8),
        (2, BOX, 0.7),
        (1, [400, 400, 500, 430], 0.6),
        (0, [400, 400, 500, 430], 0.5),  # it only touches an object of another class
        (0, [10, 510, 40, 540], 0.4),  # in the crowd
    ]
    write([(0, BOX), (1, ELSEWHERE), (0, [0, 500, 100, 600], "crowd")], boxes)
    assert cli("eval", "run.jsonl", "--truth", "truth.json", "--mistakes", "mistakes.csv").status == 0
    assert [list(row.values()) for row in read_rows()] == [
        ["0.jpg", "duplicate", "cat", "0.8", "102.0", "100.0", "200.0", "200.0", "", "cat", "0.98"],
        ["0.jpg", "wrong-class", "'=fox", "0.7", "100.0", "100.0", "200.0", "200.0", "", "cat", "1.0"],
        ["0.jpg", "poor-location", "dog", "0.6", "400.0", "400.0", "500.0", "430.0", "", "dog", "0.3"],
        ["0.jpg", "background", "cat", "0.5", "400.0", "400.0", "500.0", "430.0", "", "", ""],
        ["0.jpg", "missed", "dog", "", "400.0", "400.0", "500.0", "500.0", "", "", ""],
    ]


@pytest.mark.parametrize("conf", [None, 0.5, [0.3, "dog=0.8"]])
def test_the_rows_add_up_to_the_counts(save, conf):  # noqa: F811
    objects = scene()
    save(objects, run=found_in(objects, 12, 1))
    scores = detpost.evaluate("run.jsonl", "truth.json", conf=conf, mistakes="mistakes.csv")
    assert len(read_rows()) == len(scores.mistakes) > 20
    listed = Counter((row["label"], row["kind"] == "missed") for row in read_rows())
    for of_class in scores.to_dict()["classes"]:
        label, counts = of_class["label"], of_class["counts"]
        assert (listed[label, False], listed[label, True]) == (counts["fp"], counts["fn"])


def test_several_runs_share_one_file_which_replaces_only_its_like(cli):
    write([(0, BOX)], [])
    Path("other.jsonl").write_text(Path("run.jsonl").read_text())
    Path("notes.csv").write_text("image,kind\nmine,too\n")
    command = "eval", "run.jsonl", "other.jsonl", "--truth", "truth.json", "--mistakes"
    assert [cli(*command, "mistakes.csv").status for _ in range(2)] == [0, 0]
    assert [row["run"] for row in read_rows()] == ["run.jsonl", "other.jsonl"]
    assert cli(*command, "notes.csv").status == 2 and read_rows("notes.csv") == [{"image": "mine", "kind": "too"}]
    assert "both name" in cli(*command, "page.html", "--html", "page.html").err


SHIFTED = [135, 100, 235, 200]
ERRORS = {
    "missing": ([], [(0, BOX, 0.9)], "cat", BOX),
    "wrong-class": ([(1, BOX)], [(0, BOX, 0.9)], "dog", BOX),
    "misplaced": ([(0, SHIFTED)], [(0, BOX, 0.9)], "cat", SHIFTED),
    "duplicate": ([(0, BOX), (0, [101, 101, 200, 200])], [(0, BOX, 0.9)], "cat", [101, 101, 200, 200]),
}


@pytest.mark.parametrize("kind", ERRORS)
def test_an_error_of_the_ground_truth_is_named_once(cli, kind):
    objects, boxes, label, box = ERRORS[kind]
    write(objects, boxes)
    before = Path("truth.json").read_bytes()
    suspects = json.loads(cli("eval", "run.jsonl", "--truth", "truth.json", "--json").out)["suspect_labels"]
    assert [(s["image"], s["kind"], s["label"], s["box"]) for s in suspects] == [("0.jpg", kind, label, box)]
    assert f"0.jpg: {kind} {label} at" in cli("eval", "run.jsonl", "--truth", "truth.json").out
    assert Path("truth.json").read_bytes() == before


@pytest.mark.parametrize(
    ("objects", "boxes"),
    [
        pytest.param([(0, BOX)], [], id="the model misses it"),
        pytest.param([(0, BOX)], [(0, BOX, 0.9), (0, [102, 100, 200, 200], 0.8)], id="the model repeats itself"),
        pytest.param([(0, BOX)], [(1, BOX, 0.6), (0, BOX, 0.5)], id="the model wavers"),
        pytest.param([(0, BOX), (1, BOX)], [(0, BOX, 0.9)], id="two classes in one place"),
        pytest.param([(0, [0, 0, 300, 300], "crowd")], [(0, BOX, 0.9)], id="in a crowd"),
        pytest.param([(0, BOX), (0, SHIFTED)], [(0, BOX, 0.9)], id="one hides the other"),
    ],
)
def test_a_fault_of_the_model_is_no_suspect(cli, objects, boxes):
    write(objects, boxes)
    assert detpost.evaluate("run.jsonl", "truth.json").suspect_labels == []


def test_confident_and_large_boxes_rank_first(cli):
    write([], [(0, [0, 0, 12, 12], 0.9), (0, BOX, 0.5), (0, ELSEWHERE, 0.9)])
    suspects = detpost.evaluate("run.jsonl", "truth.json").suspect_labels
    assert [suspect["box"] for suspect in suspects] == [ELSEWHERE, BOX, [0, 0, 12, 12]]


def test_most_planted_errors_rank_first(corpus, tmp_path):
    photos = corpus / "coco-val"
    run = detpost.detect(photos / "images", corpus / "models/nanodet-m-320.onnx", out=tmp_path / "run", no_images=True)
    truth, errors = with_errors(json.loads((photos / "instances.json").read_bytes()), 0)
    (tmp_path / "truth.json").write_text(json.dumps(truth))
    assert len(found_first(run, tmp_path / "truth.json", errors)) >= 22  # chance gives 8
