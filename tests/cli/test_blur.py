import json
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from PIL import Image
from PIL.ExifTags import IFD, Base

from detpost.jobs import draw as job
from detpost.media.images import read_image
from tests.cli.test_draw import files
from tests.clips import make_clip, played
from tests.drawing.test_blur import noise

CAT = {"box": [20, 10, 80, 70], "class_id": 0, "label": "cat", "score": 0.9}
FOX = {"box": [100, 80, 160, 140], "class_id": 1, "label": "fox", "score": 0.8}


def record(image, *found, **more):
    return {"image": image, "width": 200, "height": 150, "detections": found, **more}


@pytest.fixture
def blur(cli):
    Path("run").mkdir(), Path("in").mkdir()
    for name in ("a.png", "b.png"):
        cv2.imwrite(f"in/{name}", noise())

    def call(records, *options, **settings):
        header = {
            "format": 1,
            "settings": {"conf": 0.25, "floor": 0.125, **settings},
            "card": {"names": ["cat", "fox"]},
        }
        Path("run/run.json").write_text(json.dumps(header))
        Path("run/detections.jsonl").write_text("".join(json.dumps(one) + "\n" for one in records))
        return cli("draw", "run", "--images", "in", "--blur", "-o", "out", *options)

    return call


def is_hidden(pixels, found):
    left, top, right, bottom = found["box"]
    return np.abs(np.diff(pixels[top:bottom, left:right].astype(int), axis=1)).mean() < 3


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_no_metadata_is_copied(blur, suffix):
    exif = Image.Exif()
    exif[Base.DateTime], exif[Base.Artist], exif[IFD.GPSInfo] = "2021:02:03 04:05:06", "secret", {18: "secret"}
    Image.fromarray(noise()).save(f"in/c.{suffix}", exif=exif.tobytes(), xmp=b"<x>secret</x>", comment="secret")
    with Path(f"in/c.{suffix}").open("ab") as file:
        file.write(b"secret, as a motion photo's film")
    assert blur([record(f"c.{suffix}", CAT)]).status == 0
    content = Path(f"out/images/c.{suffix}").read_bytes()
    assert b"secret" not in content and b"2021:02" not in content
    assert is_hidden(read_image(f"out/images/c.{suffix}"), CAT)


def test_the_filter_chooses_and_a_further_label_counts(blur):
    either, weak = FOX | {"also": [{"class_id": 0, "label": "cat", "score": 0.5}]}, CAT | {"score": 0.2}
    done = blur([record("a.png", CAT, FOX), record("b.png", either, below=[weak])], "--classes", "cat")
    a, b = read_image("out/images/a.png"), read_image("out/images/b.png")
    assert is_hidden(a, CAT) and (a[70:] == noise()[70:]).all() and is_hidden(b, FOX) and not is_hidden(b, CAT)
    assert "not blurred: 1 box under the threshold; --conf 0.125" in done.err
    assert "not blurred" not in blur([record("b.png", below=[weak])], "--conf", 0.125).err
    assert is_hidden(read_image("out/images/b.png"), CAT)
    assert "no box to blur" in blur([record("a.png", FOX)], "--classes", "cat").err


@pytest.mark.parametrize(
    ("second", "options", "message"),
    [
        ({"image": "b.png", "error": "cut short"}, [], "cut short"),
        (record("b.png", CAT, width=400), [], "was 400x150"),
        (record("b.png", CAT, FOX, capped=True), [], "--max-det"),
        (record("b.png", CAT, below=[FOX | {"score": 0.2}]), ["--conf", "fox=0.15"], "--max-det"),
        (record("b.png", CAT, invalid=3), [], "NaN"),
    ],
)
def test_a_doubtful_image_is_not_written_and_loses_its_plain_drawing(blur, cli, second, options, message):
    blur([record("a.png", CAT), record("b.png", CAT)])
    assert "no longer fit to share" in cli("draw", "run", "--images", "in", "--crops", "-o", "out").err
    done = blur([record("a.png", CAT), second], *options, max_det=2)
    assert done.status == 1 and message in done.err and list(files(Path("out"))) == ["images/a.png"]


def test_boxes_cut_off_under_the_threshold_do_no_harm(blur):
    assert blur([record("a.png", CAT, FOX, capped=True)], "--conf", 0.85, max_det=2).status == 0


def test_a_source_that_changed_is_not_written(cli, write_image, model):
    write_image("in/a.png"), write_image("in/b.png"), make_clip("in/v.mp4", 2)
    cli("in", "-m", model, "-o", "run")
    write_image("in/b.png", level=90), make_clip("in/v.mp4", 3)
    done = cli("draw", "run", "--blur")
    assert done.status == 1 and done.err.count("changed since the run") == 2
    assert list(files(Path("run/drawn"))) == ["images/a.png"]


def test_an_interruption_leaves_no_plain_drawing(blur, cli, monkeypatch):
    blur([record("a.png", CAT)])
    cli("draw", "run", "--images", "in", "--crops", "-o", "out")

    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(job, "blur", stop)
    assert blur([record("a.png", CAT)]).status != 0 and not files(Path("out"))


def test_files_that_would_stay_unblurred_are_refused_and_kept(blur):
    blur([record("a.png", CAT), record("b.png", CAT)])
    Path("out/images/a.png").write_bytes(b"edited"), Path("out/images/mine.png").write_bytes(b"mine")
    before = files(Path("out"))
    assert "images/a.png, images/mine.png; remove them" in blur([record("b.png", CAT)]).err
    assert ": images/mine.png; remove them" in blur([record("b.png", CAT)], "--overwrite").err
    assert files(Path("out")) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--crops"], "--crops would"), (["--line-width", 3], "draws no lines"), (["--classes", "fox"], "left out fox")],
)
def test_refusals(blur, options, message):
    done = blur([record("a.png", CAT)], *options, classes=[0])
    assert done.status == 2 and message in done.err and not Path("out").exists()


def test_a_video_bridges_missed_frames_and_loses_its_sound(blur):
    make_clip("in/v.mp4", 16, (200, 150), sound="aac")
    corner = CAT | {"box": [0, 0, 31, 31]}
    frames = [record("v.mp4", *[corner] * (number in (2, 5)), frame=number) for number in range(16)]
    assert "sound is left out" in blur(frames).err
    is_red = [bool(pixels[8, 8, 0] < 60) for _, pixels in played("out/images/v.mp4")]
    assert is_red == [False] * 12 + [True] * 4
    with av.open("out/images/v.mp4") as file:
        assert len(file.streams) == 1
    frames[9]["capped"] = True
    done = blur(frames)
    assert done.status == 1 and "in frame 9" in done.err and not files(Path("out"))
