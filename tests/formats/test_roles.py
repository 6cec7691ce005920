"""Every format works in every role, and a new one needs only its row."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import detpost
from detpost.core.detections import Detections
from detpost.core.record import Record
from detpost.data.dataset import Dataset
from detpost.errors import FormatError
from detpost.formats.load import Role, load
from detpost.formats.reading import ReadRequest
from detpost.formats.table import FORMATS, Format, writable
from detpost.runs.records import record_line
from detpost.runs.report import report_block
from tests.formats.test_other_tools import BOXES, records, studio
from tests.formats.test_truth import made

NAMES = ["cat", "dog"]
OBJECTS = list(zip(NAMES, BOXES, strict=True))
OPTIONS = {"images": "photos"}


def exported(to, **options):
    return lambda: detpost.export("run.jsonl", to, "file", **options).path


def written(files, entry="file"):
    return lambda: made(Path(), files) / entry


def data_yaml():
    detpost.export("run.jsonl", "yolo", "set")
    return made(Path(), {"set/images/a.jpg": None}) / "set/data.yaml"


def report():
    return made(Path(), {"file": "".join(map(report_block, detpost.read_run("run.jsonl")))}) / "file"


def record_list():
    return made(Path(), {"file": f"[{','.join(map(record_line, detpost.read_run('run.jsonl')))}]"}) / "file"


def darknet_object(class_id, label, box):
    left, top, right, bottom = np.divide(box, (200, 100, 200, 100)).tolist()
    place = {
        "center_x": (left + right) / 2,
        "center_y": (top + bottom) / 2,
        "width": right - left,
        "height": bottom - top,
    }
    return {"class_id": class_id, "name": label, "relative_coordinates": place, "confidence": 0.9}


def studio_region(label, box):
    left, top, right, bottom = box
    place = {"x": left / 2, "y": top, "width": (right - left) / 2, "height": bottom - top}
    return {"value": place | {"rectanglelabels": [label]}}


LABELME = [{"label": label, "shape_type": "rectangle", "points": [box[:2], box[2:]]} for label, box in OBJECTS]
DARKNET = [darknet_object(class_id, *item) for class_id, item in enumerate(OBJECTS)]
# By the name of the format's row, and perhaps its variant. Each writes the same two objects, and returns the path.
SAMPLES = {
    "run": lambda: Path("run.jsonl"),
    "record-list": record_list,
    "yolo-dataset": data_yaml,
    "voc": exported("voc"),
    "cvat": exported("cvat"),
    "labelme": written({"file/a.json": {"shapes": LABELME, "imagePath": "a.jpg"}}),
    "label-studio": written({"file": [studio(*(studio_region(*item) for item in OBJECTS))]}),
    "megadetector": exported("megadetector"),
    "darknet-json": written({"file": [{"frame_id": 1, "filename": "a.jpg", "objects": DARKNET}]}),
    "coco results": exported("coco"),
    "coco data set": exported("coco", dataset=True),
    "report": report,
    "dota labels": exported("dota"),
    "dota results": exported("dota", scores=True),
    "text": written({"file/a.txt": "".join(f"{label} 0.9 {' '.join(map(str, box))}\n" for label, box in OBJECTS)}),
    "yolo": exported("yolo", scores=True),
    "json": written({"file": {"a.jpg": [{"box": box, "score": 0.9, "class": label} for label, box in OBJECTS]}}),
    "csv": exported("csv"),
    "darknet": exported("darknet"),
}


@pytest.fixture
def scene(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made(tmp_path, {"run.jsonl": records(), "photos/a.jpg": None})
    moved = [BOXES[0], [20, 50, 80, 90]]
    made(tmp_path, {"other.jsonl": records(boxes=moved)})


def test_every_format_has_a_sample():
    of_videos = {"mot"}  # it cannot describe a photo, so test_mot.py tries its roles
    assert {name.split()[0] for name in SAMPLES} == {row.name for row in FORMATS} - of_videos


def check_every_role(path, **options):
    options |= OPTIONS
    assert detpost.compare(path, "run.jsonl", **options).same
    assert detpost.compare("run.jsonl", path, **options).same
    assert not detpost.compare(path, "other.jsonl", **options).same
    assert detpost.evaluate(path, "run.jsonl", **options).coco["AP"] == pytest.approx(1)
    as_truth = {"truth": path, "truth_names": options.get("names"), **OPTIONS}
    assert detpost.evaluate("run.jsonl", **as_truth).coco["AP"] == pytest.approx(1)
    assert detpost.evaluate("other.jsonl", **as_truth).coco["AP"] == pytest.approx(0.5)
    assert detpost.count(path, **options) == {"cat": 1, "dog": 1}
    assert detpost.select(path, classes="dog", **options) == [Path("photos/a.jpg").absolute()]
    detpost.export(path, "yolo", "labels", **options)
    assert Path("labels/labels/a.txt").read_text().split()[5:] == ["1", "0.700000", "0.700000", "0.400000", "0.400000"]
    assert detpost.draw(path, out="drawn", **options).images == 1
    assert detpost.view(path, out="page.html", **options).images == 1


@pytest.mark.parametrize("text", ["_background_\ncat\ndog\n", "# label:color_rgb:parts:actions\ncat:128,0,0::\n"])
def test_a_list_of_classes_does_not_hide_a_voc_root(scene, text):
    root = SAMPLES["voc"]()
    (root / "labelmap.txt").write_text(text)
    check_every_role(root)


@pytest.mark.parametrize("name", SAMPLES)
def test_every_format_works_in_every_role(scene, name):
    path = SAMPLES[name]()
    assert next(row.name for row in FORMATS if row.sniff(ReadRequest(path))) == name.split()[0]
    check_every_role(path, **({"names": NAMES} if name == "coco results" else {}))


def read_toy(request, files):
    rows = [line.split() for line in files[0].read_text().splitlines()[1:]]
    names = dict(enumerate(NAMES))
    found = Detections.of([row[2:] for row in rows], [0.9] * len(rows), [NAMES.index(row[1]) for row in rows], names)
    return Dataset(request.path, "toy", [Record(rows[0][0], detections=found)], names)


def write_toy(request):
    yield "TOY\n"
    for record in request.records():
        for label, box in zip(record.detections.labels, record.detections.boxes.tolist(), strict=True):
            yield f"{record.image} {label} {' '.join(map(str, box))}\n"


def test_a_new_format_is_one_row(scene):
    toy = Format(
        "toy",
        "toy lines",
        lambda request: [request.path] if request.head[:3] == "TOY" else [],
        read_toy,
        write=write_toy,
    )
    FORMATS.append(toy)
    try:
        check_every_role(detpost.export("run.jsonl", "toy", "file").path)
        with pytest.raises(FormatError, match="or toy lines"):
            load(made(Path(), {"unknown": "hello"}) / "unknown")
        with pytest.raises(detpost.DetpostError, match="did you mean 'toy'"):
            detpost.export("run.jsonl", "toys", "file")
    finally:
        FORMATS.remove(toy)


def test_the_help_lists_the_table_without_loading_numpy():
    script = "import sys; from detpost.cli.main import run; run(['export', '--help']); print('numpy' in sys.modules)"
    words = (
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.replace(",", "").split()
    )
    assert words[-1] == "False" and all(name in words for name in writable())


def test_a_run_as_ground_truth_means_its_listed_boxes(scene):
    record = json.loads(records())
    record["below"] = [{"box": [1, 1, 9, 9], "class_id": 0, "label": "cat", "score": 0.1}]
    record["detections"][0] |= {"also": [{"class_id": 1, "label": "dog", "score": 0.3}]}
    for box in record["detections"]:
        box["keypoints"] = [[30, 30, 0.9], [40, 30, 0.2]]
    made(Path(), {"truth.jsonl": json.dumps(record) + '\n{"image": "b.jpg", "error": "damaged"}'})
    truth = load("truth.jsonl", Role.GROUND_TRUTH)
    (image,) = truth.records
    assert (image.detections.top_classes.tolist(), len(image.below)) == ([[0], [1]], 0)
    assert image.detections.annotations.geometry[0].keypoints[:, 2].tolist() == [2, 0]
    assert "1 image that failed" in truth.notes[0] and "a model's results" in truth.notes[1]
    assert detpost.evaluate("truth.jsonl", "truth.jsonl").shapes["keypoints"]["AP"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("files", "codes"),
    [
        ({"file": "image,x1,y1,x2,y2,score,class\na.jpg,50,50,70,70,0.9,cat"}, []),
        ({"file": "image,x,y,w,h,score,class\na.jpg,50,50,20,20,0.9,cat"}, ["corner-or-centre"]),
        ({"file": "image,x,y,w,h,score,class\na.jpg,2,50,20,20,0.9,cat"}, []),
        ({"file": "image,x1,y1,x2,y2,score,class\na.jpg,50,50,70,70,90,cat"}, ["percentages"]),
        ({"file": "image,x1,y1,x2,y2\na.jpg,50,50,70,70"}, ["no-score-column", "no-class-column"]),
        ({"file/a.txt": "3 50 50 70 70 0.9"}, ["column-order"]),
        ({"file/a.txt": "1 .95 .2 .3 .2 .2\n" * 3}, ["column-order"]),
        ({"file/a.txt": "0 .5 .5 .2 .4" + " .45 .4 .98 .55 .6 .9" * 8}, ["pose-layout"]),
    ],
)
def test_readers_state_their_guesses(tmp_path, caplog, files, codes):
    guesses = load(made(tmp_path, files) / "file", Role.RESULTS).coverage.guesses
    assert [guess.code for guess in guesses] == codes
    assert all(guess.message in caplog.text for guess in guesses)


@pytest.mark.parametrize(
    ("name", "option", "is_used"),
    [
        ("run", {"box_format": "xywh"}, False),
        ("csv", {"box_format": "cxcywh"}, False),
        ("json", {"box_format": "xyxy"}, True),
        ("csv", {"names": NAMES}, False),
        ("json", {"names": NAMES}, True),
    ],
)
def test_an_option_that_changes_nothing_is_reported(scene, caplog, name, option, is_used):
    load(SAMPLES[name](), **option)
    assert ("is not used" in caplog.text) != is_used


def test_a_run_is_streamed_as_a_source(scene):
    with Path("run.jsonl").open("a") as file:
        file.write("not a record\n")
    assert next(iter(load("run.jsonl"))).image == "a.jpg"
    with pytest.raises(FormatError, match="line 2"):
        load("run.jsonl", Role.RESULTS)
