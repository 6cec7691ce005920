import json
from pathlib import Path

import pytest
from PIL import Image

import detpost
from detpost.errors import FormatError, UsageError
from detpost.formats.load import load
from tests.clips import make_clip

CATEGORIES = {"1": "animal", "2": "person", "3": "vehicle"}


def detection(category="1", conf=0.9, **more):
    return {"category": category, "conf": conf, "bbox": [0.25, 0.5, 0.5, 0.25], **more}


IMAGES = [
    {"file": "site\\a.jpg", "datetime": "2024:05:06 07:08:09", "detections": [detection(), detection("2", 0.01)]},
    {"file": "site/b.jpg", "detections": [detection(conf=-0.8), detection("9")], "failure": None},
    {"file": "site/c.jpg", "failure": "Failure image access"},
    {"file": "v.mp4", "frame_rate": 25, "frames_processed": [0, 5], "detections": [detection("3", frame_number=5)]},
]


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(images=IMAGES, threshold=None):
        info = {"detector_metadata": {"typical_detection_threshold": threshold}}
        Path("md.json").write_text(json.dumps({"images": images, "detection_categories": CATEGORIES, "info": info}))
        return "md.json"

    return write


def test_it_is_counted_without_the_images(write, caplog):
    wanted = {"site/a.jpg": {"animal": 1}, "site/b.jpg": {}, "site/c.jpg": None, "v.mp4": {"vehicle": 1}}
    assert detpost.count(write(), "image", conf=0.2) == wanted
    assert detpost.count("md.json", "day")["2024-05-06"] == {"animal": 1, "person": 1}
    assert all(words in caplog.text for words in ("not listed", "negative score", "1 box under 0.2"))
    with pytest.raises(UsageError, match="--images"):
        detpost.count("md.json", region="0,0,9,9")


@pytest.mark.parametrize("is_absolute", [False, True])
def test_the_images_give_the_sizes(write, is_absolute):
    Path("site").mkdir()
    Image.new("RGB", (200, 100)).save("site/a.jpg")
    make_clip("v.mp4", 6)
    prefix = f"{Path.cwd()}/" if is_absolute else ""
    photo, *_, frame = load(write([image | {"file": prefix + image["file"]} for image in IMAGES]))
    assert (photo.image, photo.taken, photo.detections.boxes[0].tolist()) == (
        "site/a.jpg",
        "2024-05-06T07:08:09",
        [50, 50, 150, 75],
    )
    assert (frame.title, frame.time, frame.detections.boxes.tolist()) == ("v.mp4#5", 0.2, [[16, 24, 48, 36]])


def test_a_stated_threshold_is_the_results_own(write, caplog):
    scores = {"a.png": (0.9, 0.3, 0.25), "b.png": (0.01,)}
    for name in scores:
        Image.new("RGB", (200, 100)).save(name)
    write([{"file": name, "detections": [detection(conf=conf) for conf in scores[name]]} for name in scores], 0.3)
    counts = [detpost.count("md.json", conf=conf)["animal"] for conf in (None, 0.3, 0.5, 0.1, 0)]
    assert counts == [2, 2, 1, 3, 4]
    assert [path.name for path in detpost.select("md.json", empty=True)] == ["b.png"]
    dataset = load("md.json")
    assert dataset.conf == 0.3 and [record.below.boxes.tolist() for record in dataset] == [[[50, 50, 150, 75]]] * 2
    assert "unless --conf" not in caplog.text

    detpost.export("md.json", "megadetector", "all.json", conf=0)
    assert detpost.count("all.json") == {"animal": 4}
    detpost.export("md.json", "megadetector", "listed.json")
    assert detpost.compare("md.json", "listed.json").same
    assert detpost.compare("md.json", "all.json", conf=0.005).same
    assert not detpost.compare("md.json", "listed.json", conf=0.005).same


def test_tracking_keeps_a_stated_threshold(write):
    boxes = [detection(frame_number=0), detection("2", 0.01, frame_number=1)]
    video = {"file": "v.mp4", "width": 64, "height": 48, "frame_rate": 25, "detections": boxes}
    assert load(detpost.track(write([video], 0.3), "tracked")).conf == 0.3


def test_it_is_recognised_behind_many_empty_images(write):
    images = [{"file": f"{number}.jpg", "detections": []} for number in range(2500)]
    assert detpost.count(write([*images, IMAGES[0]]), conf=0.5) == {"animal": 1}


def test_a_sampled_video_is_not_called_empty(write):
    assert detpost.select(write([IMAGES[3] | {"detections": []}, IMAGES[1]]), empty=True) == [Path("site/b.jpg")]


@pytest.mark.parametrize(
    ("images", "words"),
    [
        ([IMAGES[1], IMAGES[1]], "site/b.jpg twice"),
        ([{"file": "a.jpg", "detections": [detection(bbox=[10, 10, 50, 50])]}], r"images\[0\].detections\[0\].bbox"),
        ([{"file": "a.jpg", "detections": [detection(conf=90)]}], "conf"),
    ],
)
def test_a_faulty_file_is_refused(write, images, words):
    with pytest.raises(FormatError, match=words):
        detpost.count(write(images))


def test_what_is_written(write):
    found = [{"box": [50, 50, 250, 75], "class_id": 0, "label": "animal", "score": 1}]
    size = {"width": 200, "height": 100}
    records = [
        {"image": "a.jpg", **size, "detections": found},
        {"image": "bad.jpg", "error": "damaged"},
        {"image": "quiet.mp4", "frame": 0, "time": 0, **size, "detections": []},
        {"image": "quiet.mp4", "error": "cut short"},
        {"image": "v.mp4", "frame": 0, "time": 0, **size, "detections": []},
        {"image": "v.mp4", "frame": 1, "time": 0.04, **size, "detections": found},
        {"image": "v.mp4", "error": "cut short"},
    ]
    Path("run.jsonl").write_text("\n".join(json.dumps(record | {"below": []}) for record in records))
    document = json.loads(detpost.export("run.jsonl", "megadetector", "out.json").path.read_text())
    entry = {"category": "1", "conf": 1.0, "bbox": [0.25, 0.5, 0.75, 0.25]}
    assert (document["info"]["format_version"], document["detection_categories"]) == ("1.6", {"1": "animal"})
    assert document["images"] == [
        {"file": "a.jpg", **size, "detections": [entry]},
        {"file": "bad.jpg", "failure": "damaged", "detections": None},
        {"file": "quiet.mp4", "failure": "cut short", "detections": None, "frame_rate": -1, "frames_processed": []},
        {"file": "v.mp4", **size, "frame_rate": 25, "partial_failure": "cut short", "frames_processed": [0, 1]}
        | {"detections": [entry | {"frame_number": 1}]},
    ]
    assert detpost.count("out.json", "image") == detpost.count("run.jsonl", "image")
