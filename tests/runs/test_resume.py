import json
import os
import shutil
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import numpy as np
import pytest

import detpost
from detpost.runs.header import RunHeader
from detpost.runs.journal import Journal
from detpost.runs.records import record_line
from tests import graphs
from tests.detector.test_shapes import shaped_model
from tests.runs.folders import COMMAND, Fault, Killed, contents


@pytest.mark.parametrize("scene", ["first", "resume"])
def test_a_full_disk_at_any_step_ends_in_the_same_bytes(detect, write_image, monkeypatch, scene):
    Path("before").mkdir()
    if scene == "resume":
        gone = write_image("photos/old/deep/b.png")
        detect(out="before")
        gone.unlink()
        write_image("photos/a.png", level=180)
    shutil.copytree("before", "whole")
    detect(out="whole")
    whole = contents("whole")
    for step in count():
        shutil.copytree("before", "out")
        with monkeypatch.context() as patch:
            fault = Fault(patch, step, "full")
            result = detect("--workers", "1", status=None)
            assert result.status == 0 or "No space left on device; " in result.err
        detect()
        assert contents("out") == whole, step
        shutil.rmtree("out")
        if not fault.has_struck:
            break
    assert step > 15


def start(*options):
    command = [sys.executable, "-m", "detpost", *COMMAND, "out", *options]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, pipesize=4096)


@pytest.mark.skipif(sys.platform != "linux", reason="needs signals and a small pipe")
@pytest.mark.parametrize(("name", "status"), [("SIGKILL", -9), ("SIGINT", 130), ("head", 0)])
def test_a_real_process_is_stopped(detect, write_image, name, status, interruptible):
    for number in range(60):  # more lines than the pipe holds, so the process cannot end before it is stopped
        write_image(f"photos/{number:0200}.png", level=150 + number)
    with start() as process:
        os.read(process.stdout.fileno(), 1)
        assert "another detpost is writing" in detect(status=2).err
        if name == "head":
            process.stdout.close()
        else:
            process.send_signal(getattr(signal, name))
        said = process.communicate()[1].decode()
    assert process.returncode == status
    assert not any(word in said for word in ("Traceback", "rror", "Broken"))
    assert detpost.read_run("out").finished == (name == "head")
    assert "kept from before" in detect().err
    detect(out="whole")
    assert contents("out") == contents("whole")


def test_only_changed_new_and_failed_files_are_read_again(detect, write_image, read):
    gone = write_image("photos/old/gone.png")
    Path("photos/bad.png").touch()
    detect(status=1)
    shutil.rmtree(gone.parent)
    write_image("photos/a.png", level=190)
    write_image("photos/new.png")
    read.clear()
    again = detect("--prune", status=1)
    assert sorted(read) == ["a.png", "bad.png", "new.png"]
    assert "the work on 1 file no longer among the sources is deleted" in again.err
    assert again.out == detect(out="whole", status=1).out == Path("out/report.txt").read_text()
    assert contents("out") == contents("whole")


@pytest.mark.parametrize("options", [[], ["--overwrite"]])
@pytest.mark.parametrize("lost", [".detpost", "images", "images/a.png", "detections.jsonl", "report.txt"])
def test_what_is_lost_is_made_again(detect, lost, options):
    shutil.copy("photos/a.png", "photos/a.gif")
    shutil.copy("photos/a.png", "photos/a.gif.jpg")
    detect(out="photos/out")
    whole, path = contents("photos/out"), Path("photos/out", lost)
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    detect(*options, out="photos/out")
    assert contents("photos/out") == whole


def test_a_run_without_its_header_can_only_be_overwritten(detect):
    detect()
    whole = contents("out")
    Path("out/run.json").unlink()
    assert "lost its run.json; pass --overwrite" in detect(status=2).err
    detect("--overwrite")
    assert contents("out") == whole


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--conf", "0.4"], "conf was 0.25 and is now 0.4"),
        (["--classes", "dog"], "classes was null"),
        (["--no-images"], "drawing.images was true and is now false"),
        (["-m", "other.onnx"], "model.sha256 was"),
    ],
)
def test_other_settings_are_refused_unless_overwritten(detect, options, said):
    graphs.yolov8_model("other.onnx")
    detect()
    mine = {"notes.txt": b"1", "images/sub/mine.png": b"2"}
    for name, content in mine.items():
        Path("out", name).write_bytes(content)
    before = contents("out")
    assert said in detect(*options, status=2).err
    assert contents("out") == before
    detect(*options, "--overwrite")
    detect(*options, out="whole")
    assert contents("out") == contents("whole") | mine | {"images": False, "images/sub": False}


@pytest.mark.parametrize("name", ["run.json", "report.txt", "detections.jsonl", "images/a.png"])
def test_other_peoples_files_are_not_replaced(detect, name):
    Path("out/images").mkdir(parents=True)
    Path("out", name).write_text("mine")
    before = contents("out")
    assert "choose another --out" in detect("--overwrite", status=2).err
    assert contents("out") == before


def test_a_file_where_a_new_image_would_go_is_kept(detect, write_image):
    detect()
    write_image("photos/b.png")
    Path("out/images/b.png").write_text("mine")
    assert "is in the way" in detect("--overwrite", status=2).err
    assert Path("out/images/b.png").read_text() == "mine"


def test_a_second_writer_is_refused(detect):
    with Journal(Path("out"), RunHeader(), False):
        assert "another detpost is writing to out" in detect("--overwrite", status=2).err
    detect()


def test_workers_and_batch_change_nothing_and_records_round_trip(detect, write_image):
    for number in range(9):
        write_image(f"photos/{number}.png", (100 + number, 90), level=30 * number)
    Path("photos/4-bad.png").touch()
    detect("--workers", "1", "--batch", "1", out="one", status=1)
    detect("--workers", "3", "--batch", "4", status=1)
    assert contents("out") | {"run.json": None} == contents("one") | {"run.json": None}
    run = detpost.read_run("out")
    assert "".join(record_line(record) + "\n" for record in run).encode() == contents("out")["detections.jsonl"]
    assert len({float(record.detections.scores.max(initial=0)) for record in run}) > 5


def test_the_device_of_kept_records_outlives_an_interrupted_resume(detect, monkeypatch):
    detect()
    header = json.loads(Path("out/run.json").read_text())
    header["devices"]["device"] = "cuda:0"
    Path("out/run.json").write_text(json.dumps(header))
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Journal, "finish", lambda *_: Fault(patch, 0, "kill").step())
        detect()
    detect()
    assert detpost.read_run("out").header["earlier_devices"] == [header["devices"]]


def test_post_has_the_same_guards(detect, cli, write_image):
    def post(tensors, images, out, *options):
        return cli("post", tensors, "-m", "model.onnx", "--images", images, "-o", out, *options)

    np.save("a.npy", graphs.yolov8_output())
    detect()
    before = contents("out")
    assert "sources lie in" in post("a.npy", "out/images", "out", "--overwrite").err
    assert post("a.npy", "photos", "out").status == 2
    assert contents("out") == before
    assert post("a.npy", "photos", "port").status == post("a.npy", "photos", "port").status == 0
    assert detpost.read_run("port").source_root.samefile("photos")
    assert "other images" in post("a.npy", write_image("more/z.png"), "port").err
    assert "other images" in cli("more", "-m", "model.onnx", "-o", "out").err


def test_a_run_of_boxes_alone_does_not_go_on_with_shapes(detect):
    shaped_model("model.onnx", "pose")
    detect("--no-shapes")
    assert "card.shapes was null" in detect("--shapes", status=2).err


def test_a_run_of_a_later_format_is_refused_as_such(detect):
    detect()
    Path("out/run.json").write_text('{"format": 2}')
    assert "upgrade detpost" in detect(status=2).err


def test_add_keeps_a_file_that_moved_under_both_keys(detect, cli):
    cli("photos/sub", "-m", "model.onnx", "-o", "out")
    Path("photos/sub/c.png").rename("photos/c.png")
    assert cli("photos/c.png", "-m", "model.onnx", "-o", "out", "--add").status == 0
    assert Path("out/images/c.png").read_bytes() == Path("out/images/sub/c.png").read_bytes()


def test_add_keeps_the_latest_record_although_an_older_one_still_has_its_image(detect, write_image):
    detect()
    write_image("photos/a.png", level=190)
    latest = detect().out
    Path("photos/a.png").unlink(), Path("out/images/a.png").unlink()
    assert detect("--add").out == latest


def test_work_without_a_checksum_outlasts_a_swap_of_its_folder(detect, write_image, read):
    detect()
    ledger = Path("out/.detpost/ledger.jsonl")  # as the first release wrote it
    ledger.write_text("".join(json.dumps(json.loads(line)[:5]) + "\n" for line in ledger.read_text().splitlines()))
    Path("photos").rename("first")
    write_image("photos/a.png", level=190)
    detect()
    shutil.rmtree("photos")
    Path("first").rename("photos")
    read.clear()
    detect()
    assert read == []
