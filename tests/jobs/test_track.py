import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import detpost
from detpost.drawing.colors import class_color
from tests import graphs
from tests.clips import make_clip, played
from tests.runs.folders import contents

DETECT = "detect", "-m", "model.onnx", "--workers", "1"


@pytest.fixture
def footage(cli, write_image):
    graphs.brightness_model("model.onnx")
    make_clip("in/a.mp4", 10, size=(128, 96)), make_clip("in/c.mp4", 10, size=(128, 96))
    write_image("in/b.png")


def lines_of(run):
    return [json.loads(line) for line in Path(run, "detections.jsonl").read_text().splitlines()]


def edit(run, change):
    records = lines_of(run)
    for record in records:
        change(record)
    Path(run, "detections.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


def test_both_ways_give_the_same_run(cli, footage):
    assert cli(*DETECT, "in", "--every", 2, "-o", "plain").status == 0
    before = contents("plain")
    done = cli("track", "plain", "-o", "later")
    at_once = cli(*DETECT, "in", "--every", 2, "--track", "-o", "once")
    assert done.status == at_once.status == 0 and contents("plain") == before
    assert done.out == at_once.out == Path("once/report.txt").read_text()
    assert "4 tracks: dog 2, fox 2" in done.err
    for name in ("detections.jsonl", "images/a.mp4", "images/b.png", ".detpost/ledger.jsonl"):
        assert Path("later", name).read_bytes() == Path("once", name).read_bytes(), name
    numbers = {(line["image"], box.get("track")) for line in lines_of("later") for box in line["detections"]}
    assert numbers == {("a.mp4", 1), ("a.mp4", 2), ("b.png", None), ("c.mp4", 1), ("c.mp4", 2)}
    assert detpost.compare("plain", "later").same


@pytest.mark.parametrize(("hook", "stop"), [("grouped", 4), ("progress", 4), ("progress", 15)])
def test_an_interrupted_run_resumes_to_the_same_bytes(footage, hook, stop):
    def interrupt(records, total=None):
        for number, record in enumerate(records):
            if number == stop:
                raise KeyboardInterrupt
            yield record

    options = {"model": "model.onnx", "track": True, "workers": 1}
    detpost.detect("in", out="whole", **options)
    with pytest.raises(KeyboardInterrupt):
        detpost.detect("in", out="broken", **options, **{hook: interrupt})
    assert not detpost.track("broken", "partial", no_images=True).finished
    for _ in range(2):
        detpost.detect("in", out="broken", **options)
        for name in ("detections.jsonl", "report.txt", "run.json", "images/a.mp4", "images/c.mp4"):
            assert Path("broken", name).read_bytes() == Path("whole", name).read_bytes(), name


def test_frames_that_lie_too_far_apart_are_refused(cli):
    graphs.brightness_model("model.onnx")
    make_clip("a.mp4", 51)
    assert cli(*DETECT, "a.mp4", "--every", 50, "--no-images", "-o", "plain").status == 0
    for done in cli("track", "plain", "-o", "out"), cli(*DETECT, "a.mp4", "--every", 50, "--track", "-o", "out"):
        assert done.status == 2 and "2 seconds apart" in done.err and "--every 25 or less" in done.err
    assert not Path("out").exists()
    assert cli(*DETECT, "a.mp4", "--every", 25, "--track", "--no-images", "-o", "out").status == 0


def test_the_copy_keeps_what_the_run_lacks(cli, footage):
    cli(*DETECT, "in/a.mp4", "in/c.mp4", "--max-det", 1, "-o", "plain")
    make_clip("in/c.mp4", 11)
    done = cli("track", "plain", "-o", "later")
    assert "c.mp4 is tracked, but not drawn: it has changed" in done.err
    assert [path.name for path in Path("later/images").iterdir()] == ["a.mp4"]
    assert all(line["capped"] for line in lines_of("later"))
    drawn = cli("draw", "later")
    assert drawn.status == 1 and "c.mp4: it has changed" in drawn.err


def test_a_damaged_video_is_tracked_as_far_as_it_goes(cli, footage):
    whole = make_clip("long.mp4", 40).read_bytes()
    Path("long.mp4").write_bytes(whole[:-150])
    assert cli(*DETECT, "long.mp4", "--track", "-o", "out").status == 1
    *frames, failure = lines_of("out")
    assert "error" in failure and all(box["track"] for line in frames for box in line["detections"])
    assert len(played("out/images/long.mp4")) == len(frames) > 10


def test_nothing_else_is_replaced(cli, footage):
    cli(*DETECT, "in/a.mp4", "--no-images", "-o", "plain")
    cli(*DETECT, "in/c.mp4", "--no-images", "--track", "-o", "other")
    shutil.copytree("plain", "runs/1")
    before = contents(".")
    assert "never changed" in cli("track", "plain", "-o", "plain", "--overwrite").err
    assert "holds another run" in cli("track", "plain", "-o", "other").err
    assert "tracked was" in cli(*DETECT, "in/a.mp4", "--no-images", "--track", "-o", "plain").err
    assert contents(".") == before
    assert "saved in runs/2" in cli("track", "runs/1").err.replace("\\", "/")


def test_photos_alone_are_refused(cli, footage):
    assert "no video" in cli(*DETECT, "in/b.png", "--track").err
    cli(*DETECT, "in/b.png", "-o", "plain")
    done = cli("track", "plain", "-o", "later")
    assert done.status == 2 and "nothing to track" in done.err and not Path("later").exists()


@pytest.fixture
def moving(cli, footage):
    """A tracked run of one dog that moves right, is missed in frame 5, and is taken for a fox in frame 2."""

    def move(record):
        frame = record["frame"]
        label = {"class_id": 2, "label": "fox"} if frame == 2 else {"class_id": 1, "label": "dog"}
        box = {"box": [2 + 4 * frame, 2, 42 + 4 * frame, 60], "score": 0.9, **label}
        record["detections"], record["below"] = [] if frame == 5 else [box], []

    cli(*DETECT, "in/a.mp4", "-o", "plain")
    edit("plain", move)
    assert cli("track", "plain", "-o", "later", "--line-width", 4, "--no-captions").status == 0


def test_the_video_shows_a_colour_and_a_trail(moving):
    frames = [pixels.astype(int) for _, pixels in played("later/images/a.mp4")]
    for frame, x in (2, 30), (5, 40), (9, 60):
        assert np.abs(frames[frame][58, x] - class_color(1)[::-1]).max() < 40
    assert np.abs(frames[9][31, 28] - class_color(1)[::-1]).max() < 40


def test_blur_is_given_interpolated_and_outvoted_boxes(moving):
    def hidden_frames(label):
        frames = []

        def note(records, total=None):
            for record in records:
                frames.extend([record.frame] * len(record.detections))
                yield record

        detpost.draw("later", blur=True, classes=label, out=label, progress=note)
        return frames

    assert hidden_frames("dog") == list(range(10))
    assert hidden_frames("fox") == [2]


def test_lines_and_regions_are_drawn(cli, moving):
    marks = "--line", "100,10,100,90", "--region", "yard=0,0,128,80", "--line-width", 3, "--no-captions"
    assert cli("draw", "later", *marks).status == 0
    _, pixels = played("later/drawn/images/a.mp4")[0]
    line, arrow, edge, behind = pixels[20, 100], pixels[50, 115], pixels[80, 60], pixels[50, 85]
    assert min(line.min(), arrow.min(), edge.min()) > 220 and behind.max() < 150
    assert "--line does not go with --blur" in cli("draw", "later", "--blur", *marks[:2]).err


def test_the_public_sequences(corpus, tmp_path):
    """IDF1, worked out here, and the error in the number of individuals. The best public tracker errs by 20%."""
    from scipy.optimize import linear_sum_assignment

    from detpost.core.boxes import box_iou, xywh_to_xyxy

    figures = []
    for sequence in sorted(path.parent for path in corpus.glob("tracks/*/seqinfo.ini")):
        run = detpost.track(sequence, tmp_path / sequence.name)
        path = detpost.export(run, "mot", tmp_path / f"{sequence.name}.txt").path
        found, truth = (np.loadtxt(file, delimiter=",") for file in (path, sequence / "gt/gt.txt"))
        rows, columns = np.nonzero(found[:, None, 0] == truth[:, 0])
        is_match = box_iou(xywh_to_xyxy(found[rows, 2:6]), xywh_to_xyxy(truth[columns, 2:6])) >= 0.5
        shared = np.zeros((int(found[:, 1].max()) + 1, int(truth[:, 1].max()) + 1))
        np.add.at(shared, (found[rows, 1].astype(int), truth[columns, 1].astype(int)), is_match)
        idf1 = 2 * shared[linear_sum_assignment(-shared)].sum() / (len(found) + len(truth))
        figures.append((idf1, abs(len(set(found[:, 1])) / len(set(truth[:, 1])) - 1)))
    idf1, count_error = np.mean(figures, axis=0)
    assert len(figures) == 7 and idf1 > 0.8 and count_error <= 0.12
