import json
import shutil
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest

import detpost
from detpost.errors import ImageError
from detpost.jobs.detect.video import expected_records
from detpost.media.video import read_frame
from detpost.runs.journal import Journal
from detpost.runs.sources import collect
from tests import graphs
from tests.clips import make_clip, played
from tests.runs.test_resume import Killed, contents

NO_BOXES = ("--conf", "0.99")


@pytest.fixture
def detect(cli):
    graphs.brightness_model("model.onnx")

    def call(*options, source="in", out="out", status=0):
        result = cli(source, "-m", "model.onnx", "-o", out, *options)
        assert result.status == status, result.err
        result.records = list(detpost.read_run(out)) if status < 2 else None
        return result

    return call


@pytest.fixture
def inferred(monkeypatch):
    seen, real = [], detpost.Detector.find
    monkeypatch.setattr(detpost.Detector, "find", lambda self, images: seen.extend(images) or real(self, images))
    return seen


def test_videos_and_images_come_in_key_order(detect, write_image):
    write_image("in/a.png"), make_clip("in/b.MOV", 2), make_clip("in/b.MOV.mp4", 1), write_image("in/c.png")
    done = detect()
    assert [one.title for one in done.records] == ["a.png", "b.MOV#0", "b.MOV#1", "b.MOV.mp4#0", "c.png"]
    assert done.out == Path("out/report.txt").read_text() and "2 images and 3 video frames" in done.err
    assert sorted(contents("out/images")) == ["a.png", "b.MOV.mp4", "b.MOV~1.mp4", "c.png"]
    assert expected_records(collect(["in"], videos=True), 1) == 5
    content = Path("out/images/b.MOV.mp4").read_bytes()
    assert content.index(b"moov") < content.index(b"mdat")


@pytest.mark.parametrize("name", ["v.mp4", "v.mkv"])
def test_uneven_timing_and_odd_sizes(detect, name):
    make_clip(f"in/{name}", size=(65, 47), times=[0, 40, 50, 300, 333, 1000])
    records = detect().records
    frames = played(next(Path("out/images").iterdir()))
    assert [one.time for one in records] == [time for time, _ in frames] == [0, 0.04, 0.05, 0.3, 0.333, 1]
    assert (records[0].width, records[0].height, frames[0][1].shape) == (65, 47, (48, 66, 3))


@pytest.mark.parametrize(("turn", "mirror"), [(90, False), (180, False), (270, False), (0, True), (90, True)])
def test_frames_are_upright(detect, turn, mirror):
    stored = played(make_clip("in/v.mp4", 2, turn=turn, mirror=mirror, sample_aspect_ratio=Fraction(4, 3)))[0][1]
    upright = np.rot90(stored, turn // 90)[:, :: -1 if mirror else 1]
    record = detect(*NO_BOXES).records[0]
    assert (record.height, record.width) == upright.shape[:2]
    assert np.abs(played("out/images/v.mp4")[0][1].astype(int) - upright).mean() < 5
    with av.open("out/images/v.mp4") as file:
        assert file.streams.video[0].sample_aspect_ratio == (Fraction(3, 4) if turn % 180 else Fraction(4, 3))
        assert next(file.decode(video=0)).rotation == 0


@pytest.mark.parametrize("space", [1, 6])
@pytest.mark.parametrize("color_range", [1, 2])
def test_colours_survive(detect, space, color_range):
    path = make_clip("in/v.mp4", 2, colorspace=space, color_range=color_range)
    detect(*NO_BOXES)
    for pixels in read_frame(path, 0), played("out/images/v.mp4")[0][1]:
        assert pixels[6, 6].tolist() == pytest.approx([20, 40, 220], abs=6)


@pytest.mark.parametrize(
    ("name", "codec", "sound", "kept"),
    [
        ("v.mp4", "libx264", "aac", True),
        ("v.ts", "libx264", "aac", True),
        ("v.flv", "flv", "aac", True),
        ("v.webm", "libvpx", "libopus", True),
        ("v.avi", "libx264", "mp3", True),
        ("v.mpg", "mpeg2video", "mp2", False),
        ("v.wmv", "wmv2", "pcm_s16le", False),
    ],
)
def test_containers_and_sound(detect, name, codec, sound, kept):
    make_clip(f"in/{name}", codec=codec, sound=sound)
    done = detect()
    assert [one.time for one in done.records] == pytest.approx([number / 25 for number in range(12)], abs=0.002)
    assert ("sound" in done.err) != kept
    with av.open(str(next(Path("out/images").iterdir()))) as file:
        assert (len(file.streams.audio), file.streams.video[0].codec_context.format.name) == (kept, "yuv420p")
        assert not kept or sum(frame.samples for frame in file.decode(audio=0)) > 0.35 * 48000


def test_every_keeps_numbers_and_length(detect, cli):
    make_clip("in/v.mp4")
    assert [(one.frame, one.time) for one in detect("--every", 5).records] == [(0, 0), (5, 0.2), (10, 0.4)]
    with av.open("out/images/v.mp4") as file:
        assert (file.duration, file.streams.video[0].frames) == (480_000, 3)
    assert cli("draw", "out").status == 0
    assert contents("out/drawn/images") == contents("out/images")
    assert "every was 5" in detect(status=2).err


@pytest.mark.parametrize("name", ["v.mp4", "v.mkv", "v.avi", "v.ts", "v.flv"])
@pytest.mark.parametrize("into", [0, 5])
def test_a_file_cut_short_keeps_its_first_frames(detect, name, into):
    path = make_clip(f"in/{name}", 50)
    whole = detect(out="whole").out
    with av.open(str(path)) as file:
        cut = [packet.pos for packet in file.demux()][25] + into + (name == "v.ts")
    path.write_bytes(path.read_bytes()[:cut])
    done = detect(status=1)
    *frames, failure = done.records
    assert 18 < len(frames) == len(played(next(Path("out/images").iterdir())))
    assert f"after frame {len(frames) - 1}" in failure.error
    assert whole.startswith(done.out[: done.out.rindex("== ")])
    before = contents("out")
    assert detect(status=1).out == done.out and contents("out") == before


def test_damage_in_the_middle(detect):
    path = make_clip("in/v.mp4", 30)
    with av.open(str(path)) as file:
        at = [packet.pos for packet in file.demux()][15]
    content = path.read_bytes()
    path.write_bytes(content[:at] + b"\xff" * 20 + content[at + 20 :])
    *frames, failure = detect(status=1).records
    assert 10 < len(frames) <= 15 and "damaged" in failure.error


@pytest.mark.parametrize(
    "text", ["", "words", "ffconcat version 1.0\nfile real.ts\n", "#EXTM3U\n#EXTINF:1,\nreal.ts\n"]
)
def test_what_is_no_video_fails_and_pulls_nothing_in(detect, text):
    make_clip("in/real.ts")
    Path("in/v.mp4").write_text(text)
    (record,) = detect(source="in/v.mp4", status=1).records
    assert "no video" in record.error and not contents("out/images")


@pytest.mark.parametrize("options", [[], ["--every", "2"], ["--no-images"]])
def test_resume_reuses_inference_and_ends_in_the_same_bytes(detect, inferred, monkeypatch, options):
    make_clip("in/v.mp4", sound="aac")
    total, real = len(detect(*options, out="whole").records), Journal.add

    def add(self, record):
        if record.frame == 8:
            raise Killed
        real(self, record)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Journal, "add", add)
        detect(*options)
    inferred.clear()
    assert detect(*options).out == Path("whole/report.txt").read_text()
    assert contents("out") == contents("whole") and len(inferred) == total // 3


@pytest.mark.parametrize(("lost", "again"), [("nothing", 0), ("video", 0), ("line", 5), ("end", 5), ("ledger", 12)])
def test_what_is_lost_is_made_again(detect, inferred, lost, again):
    make_clip("in/v.mp4")
    detect()
    whole, records = contents("out"), Path("out/detections.jsonl")
    lines = records.read_bytes().splitlines(True)
    records.write_bytes(b"".join({"line": lines[:7] + lines[8:], "end": lines[:7]}.get(lost, lines)))
    if lost in ("video", "ledger"):
        shutil.rmtree("out/images" if lost == "video" else "out/.detpost")
    inferred.clear()
    detect()
    assert contents("out") == whole and len(inferred) == again


def test_other_commands_take_a_video_run(detect, cli):
    make_clip("in/v.mp4", 3)
    boxes = sum(len(one.detections) for one in detect("--tile", 32).records)
    assert cli("diff", "out", "out").status == cli("draw", "out", "--crops").status == 0
    assert len(list(Path("out/drawn/crops").rglob("*.jpg"))) == boxes > 0
    with pytest.raises(ImageError, match="too far"):
        read_frame(Path("in/v.mp4"), 2, 64 * 48)


def test_export_and_eval_tell_frames_apart(detect, cli):
    make_clip("in/v.mp4", 3)
    detect()
    assert cli("export", "out", "--to", "coco", "-o", "c.json").status == 0
    found = json.loads(Path("c.json").read_text())
    truth = {
        "images": [{"id": n + 1, "file_name": f"v.mp4#{n}", "width": 64, "height": 48} for n in range(3)],
        "annotations": [one | {"id": n + 1} for n, one in enumerate(found)],
        "categories": [{"id": n, "name": name} for n, name in detpost.read_run("out").names.items()],
    }
    Path("truth.json").write_text(json.dumps(truth))
    assert {one["image_id"] for one in found} == {1, 2, 3}
    scored = cli("eval", "out", "--truth", "truth.json")
    assert scored.status == 0 and "1.000" in scored.out


def test_the_bar_counts_frames(detect, monkeypatch):
    make_clip("in/v.mp4", 45)
    monkeypatch.setattr(type(sys.stderr), "isatty", lambda _: True)
    assert "0/23 " in detect("--every", 2).err


def test_without_pyav(detect, write_image, monkeypatch):
    make_clip("in/v.mp4")
    monkeypatch.setitem(sys.modules, "av", None)
    assert "pip install av" in detect(source="in/v.mp4", status=2).err
    assert "pip install av" in detect(status=2).err
    write_image("in/a.png")
    assert "skipped 1 video; " in detect().err


def test_images_alone_never_import_pyav(write_image, model, tmp_path):
    code = "import sys; from detpost.cli.main import run; sys.exit(run(sys.argv[1:]) or 'av' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, write_image(), "-m", model], cwd=tmp_path, check=True)


def test_skipped_frames_and_unused_processes_are_named(detect):
    make_clip(Path("in/a.mp4"))
    errors = detect("--every", 3, "--processes", 2).err
    assert "only one video frame in 3 was run" in errors and "--processes has no effect" in errors
