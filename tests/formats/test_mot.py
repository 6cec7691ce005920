import gc
import json
from pathlib import Path

import cv2
import numpy as np
import pytest

import detpost
from detpost.data.align import align
from detpost.errors import FormatError, UsageError
from detpost.formats.load import Role, load
from detpost.jobs.count.job import CountJob

INFO = "[Sequence]\nname=street\nimDir=img1\nframeRate=10\nseqLength=6\nimWidth=640\nimHeight=480\nimExt=.jpg\n"
DETECTIONS = "".join(f"{frame},-1,{10 * frame},20,50.5,60,0.9,-1,-1,-1\n" for frame in (1, 2, 4, 5))


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(name, text):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def sequence(name="street", detections=DETECTIONS):
    saved(f"{name}/det/det.txt", detections)
    return saved(f"{name}/seqinfo.ini", INFO).parent


def test_a_sequence_has_a_record_for_every_frame():
    records = list(load(sequence()))
    assert [(record.frame, record.time, len(record.detections)) for record in records[1:3]] == [
        (1, 0.1, 1),
        (2, 0.2, 0),
    ]
    assert len(records) == 6 and (records[0].image, records[0].width) == ("street", 640)
    assert records[0].detections.boxes.tolist() == [[10, 20, 60.5, 80]]


@pytest.mark.parametrize(
    "text",
    [
        "".join(reversed(DETECTIONS.splitlines(True))),
        DETECTIONS.replace(",-1,-1,-1", ""),
        "\ufeff" + DETECTIONS.replace(",", ", ").replace("\n", "\r\n\r\n"),
        DETECTIONS.replace(",", " ").rstrip(),
        DETECTIONS.replace(",", ";").replace(".", ","),
    ],
)
def test_other_spellings_give_the_same_tracks(text):
    detpost.export(detpost.track(sequence(detections=text), "run"), "mot", "tracks.txt")
    expected = "".join(f"{frame},1,{10 * frame}.00,20.00,50.50,60.00,0.9,-1,-1,-1\n" for frame in range(1, 6))
    assert Path("tracks.txt").read_text() == expected
    assert [record.detections.track_ids.tolist() for record in load("tracks.txt")] == [[1]] * 5


def test_a_sorted_file_is_not_held_in_memory():
    folder = sequence("long", "".join(f"{n},-1,10,20,50,60,0.9,-1,-1,-1\n" for n in range(1, 1001)))
    held = []

    def watch(records, total=None):
        for number, record in enumerate(records):
            if number == 0:
                held.append(sum(type(item) is detpost.Record and item.image == "long" for item in gc.get_objects()))
            yield record

    assert len(detpost.track(folder, progress=watch)) == 1000
    assert len(list(watch(CountJob(folder, "frame", {"images": "."}).groups()))) == 1000
    assert len(held) == 2 and max(held) < 500


def test_scores_of_another_range_are_scaled():
    path = saved("dpm.txt", "1,-1,0,0,9,9,-1,-1,-1,-1\n1,-1,20,0,9,9,0,-1,-1,-1\n1,-1,40,0,9,9,3,-1,-1,-1\n")
    assert next(iter(load(path))).detections.scores.tolist() == [0, 0.25, 1]
    assert not load(saved("results.txt", "1,3,0,0,9,9,-1,-1,-1,-1\n")).coverage.has_scores


def test_ground_truth_heeds_flags_and_classes():
    rows = [(1, 1, 1), (2, 0, 7), (3, 0, 3)]  # a pedestrian, a static person and a car
    saved("street/gt/gt.txt", "".join(f"1,{n},{100 * n},0,50,50,{flag},{kind},1\n" for n, flag, kind in rows))

    def precision(*places):
        found = "".join(f"1,-1,{100 * n},0,50,50,0.{n + 5}\n" for n in places)
        return detpost.evaluate(sequence(detections=found), "street").coco["AP"]

    assert precision(1, 2) == pytest.approx(1)
    assert precision(1, 3) == pytest.approx(0.25, abs=0.01)  # the car is a false box, and the others are not
    assert len(next(iter(load("street/gt/gt.txt"))).detections) == 1


def test_cvat_names_its_classes():
    saved("task/gt/labels.txt", "car\nbus\n")
    saved("task/gt/gt.txt", "1,1,0,0,9,9,1,2,1.0\n1,2,20,0,9,9,1,1,1.0\n")
    [record] = load("task", Role.GROUND_TRUTH)
    assert record.detections.labels == ["bus", "car"]


@pytest.mark.parametrize(
    "line", ["3,-1,1,2,3", "3.5,-1,1,2,3,4,1,-1,-1,-1", "3,-1,1,2,nan,4,1,-1,-1,-1", "3e9" + ",1" * 9]
)
def test_a_bad_line_is_named(line):
    with pytest.raises(FormatError, match="line 5: expected 10 numbers"):
        load(sequence(detections=DETECTIONS + line))


def test_each_video_gets_a_file():
    sequence("train/a"), sequence("train/b")
    run = detpost.track("train", "run")
    with pytest.raises(UsageError, match="give --out a folder"):
        detpost.export(run, "mot", "tracks.txt")
    detpost.export(run, "mot", "results")
    assert sorted(path.name for path in Path("results").glob("*.txt")) == ["a.txt", "b.txt"]
    assert {record.image for record in load("results")} == {"a", "b"}


def test_numbered_images_are_written_as_detections():
    box = {"box": [1, 2, 4, 8], "class_id": 0, "score": 0.5, "also": []}
    saved("run.jsonl", "".join(json.dumps({"image": f"f{n}.jpg", "detections": [box]}) + "\n" for n in (10, 2)))
    detpost.export("run.jsonl", "mot", "det.txt")
    assert Path("det.txt").read_text() == "".join(f"{n},-1,1.00,2.00,3.00,6.00,0.5,-1,-1,-1\n" for n in (2, 10))


@pytest.mark.parametrize("name", ["street.txt", "results.txt"])
def test_objects_after_the_last_result_are_missed(name):
    saved("street/gt/gt.txt", "".join(f"{frame},1,{10 * frame},20,50.5,60,1,1,1\n" for frame in range(1, 7)))
    folder = sequence()
    alignment = align(load(saved(name, DETECTIONS)), load(folder, Role.GROUND_TRUTH))
    assert (len(alignment.labels), len(alignment.objects), alignment.problems) == (4, 6, [])


def test_an_export_equals_its_run_and_reports_the_flickers(caplog):
    folder = sequence(detections=DETECTIONS + "5,-1,400,300,50,60,0.9,-1,-1,-1\n")
    detpost.export(folder, "mot", "boxes.txt")
    assert detpost.compare(folder, "boxes.txt").same
    detpost.track(folder, "tracked")
    assert detpost.export("tracked", "mot", "tracks.txt").boxes == 5
    assert "1 object in no track, left out" in caplog.text


@pytest.fixture
def labelled():
    """A sequence of six images, with one object that moves and leaves the image."""
    saved("street/gt/gt.txt", "".join(f"{frame},1,{120 * frame},20,50,60,1,1,1\n" for frame in range(1, 6)))
    saved("street/seqinfo.ini", INFO)
    Path("street/img1").mkdir()
    for frame in range(1, 7):
        cv2.imwrite(f"street/img1/{frame:06}.jpg", np.full((480, 640, 3), 40 * frame, np.uint8))
    return Path("street")


@pytest.mark.parametrize("folder", ["", "img1/", "street/img1/"])
@pytest.mark.parametrize("frames", [range(1, 7), range(1, 4), range(2, 5)])
def test_results_on_a_sequences_images_are_scored_against_it(labelled, folder, frames):
    boxes = {frame: [[120 * frame, 20, 120 * frame + 50, 80]] * (frame < 6) for frame in frames}
    results = {
        f"{folder}{frame:06}.jpg": detpost.Detections.of(found, [0.9] * len(found), [0] * len(found))
        for frame, found in boxes.items()
    }
    assert detpost.evaluate(results, labelled, subset=True).coco["AP"] == pytest.approx(1)


@pytest.mark.parametrize("to", ["coco", "yolo", "voc", "cvat", "csv", "darknet", "megadetector"])
def test_a_sequence_equals_its_exports(labelled, to):
    detpost.export(labelled, to, "copy", names=["person"])
    for sides in (labelled, "copy"), ("copy", labelled):
        changes = detpost.compare(*sides, names=["person"])
        assert changes.same, str(changes)


def test_a_sequences_images_are_copied_beside_their_labels(labelled):
    detpost.export(labelled, "yolo", "set", images=labelled, copy_images=True)
    assert Path("set/images/street_000001.jpg").read_bytes() == Path("street/img1/000002.jpg").read_bytes()
    assert float(Path("set/labels/street_000001.txt").read_text().split()[1]) == pytest.approx(265 / 640, abs=1e-5)
