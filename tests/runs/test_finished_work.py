"""No slip loses finished work, and what was stored is checked when it is read."""

import json
import os
import shutil
import signal
import subprocess
import sys
import weakref
from contextlib import suppress
from pathlib import Path

import pytest

import detpost
from detpost.pipeline import stages
from detpost.runs import records
from detpost.runs.header import RunHeader
from detpost.runs.journal import Journal
from tests.clips import make_clip
from tests.runs.folders import contents


def keys(out="out"):
    return [record.image for record in detpost.read_run(out)]


def test_one_file_sets_the_others_aside_and_they_come_back_unrun(detect, cli, read):
    detect()
    whole = contents("out")
    said = cli("photos/a.png", "-m", "model.onnx", "-o", "out").err
    assert "the work on 1 file no longer among the sources is set aside" in said
    assert keys() == ["a.png"] and not Path("out/images/sub").exists()
    read.clear()
    detect()
    assert read == [] and contents("out") == whole


def test_a_folder_that_is_empty_for_one_run_loses_nothing(detect, read):
    detect()
    whole = contents("out")
    Path("photos/sub").rename("unmounted")
    Path("photos/sub").mkdir()
    detect()
    assert keys() == ["a.png"]
    Path("unmounted").replace("photos/sub")
    read.clear()
    detect()
    assert read == [] and contents("out") == whole


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        ("photos/b.png", ["a.png", "b.png", "sub/c.png"]),
        ("photos/sub/d.png", ["a.png", "sub/c.png", "sub/d.png"]),
        ("more/a.png", ["more/a.png", "photos/a.png", "photos/sub/c.png"]),
    ],
)
def test_add_grows_a_run(detect, cli, read, write_image, new, expected):
    detect()
    read.clear()
    assert cli(write_image(new), "-m", "model.onnx", "-o", "out", "--add").status == 0
    assert read == [Path(new).name] and keys() == expected
    assert [name for name, content in sorted(contents("out/images").items()) if content] == expected
    assert detpost.draw(detpost.read_run("out"), out="drawn").images == 3


def test_add_brings_back_what_was_set_aside_even_without_its_source(detect):
    detect()
    report = Path("out/report.txt").read_text()
    shutil.rmtree("photos/sub")
    detect()
    detect("--add")
    assert Path("out/report.txt").read_text() == report and Path("out/images/sub/c.png").exists()


def test_prune_deletes_all_that_was_set_aside(detect):
    detect()
    shutil.rmtree("photos/sub")
    detect()
    detect("--prune")
    detect(out="whole")
    assert contents("out") == contents("whole")


@pytest.mark.parametrize("how", ["listed", "mount point", "link"])
def test_prune_keeps_the_work_on_sources_that_are_out_of_reach(detect, cli, read, write_image, how):
    write_image("photos/deleted.png")
    Path("list.txt").write_text("photos/a.png\nphotos/sub/c.png\n")
    detect()
    Path("photos/deleted.png").unlink()
    Path("photos/sub").rename("unmounted")
    if how == "mount point":
        Path("photos/sub").mkdir()
    elif how == "link":
        Path("photos/sub").symlink_to("nowhere")
    done = cli("@list.txt" if how == "listed" else "photos", "-m", "model.onnx", "-o", "out", "--prune")
    assert "the work on 1 file is not pruned" in done.err
    Path("photos/sub").unlink(missing_ok=True) if how != "mount point" else Path("photos/sub").rmdir()
    Path("unmounted").rename("photos/sub")
    read.clear()
    detect()
    assert read == []
    detect(out="whole")
    assert contents("out") == contents("whole")


def interrupted(*sources, **options):
    def stop(records, total):
        yield next(iter(records))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        detpost.detect(sources, model="model.onnx", workers=1, progress=stop, **options)


def test_add_runs_what_an_interrupted_run_had_left(detect, cli, write_image):
    write_image("photos/z.png")
    interrupted("photos", out="out")
    Path("photos/z.png").unlink()
    assert cli(write_image("photos/b.png"), "-m", "model.onnx", "-o", "out", "--add").status == 1
    assert keys() == ["a.png", "b.png", "sub/c.png", "z.png"] and detpost.read_run("out").records[-1].error


def test_add_does_not_list_a_folder_for_each_record(detect, cli, write_image, monkeypatch):
    for number in range(30):
        write_image(f"photos/{number}.png")
    detect("--no-images")
    listed = []

    def counting(real):
        return lambda path: listed.append(len(real_listdir(path))) or real(path)

    real_listdir = os.listdir
    for name in ("listdir", "scandir"):
        monkeypatch.setattr(os, name, counting(getattr(os, name)))
    assert cli(write_image("more/a.png"), "-m", "model.onnx", "-o", "out", "--no-images", "--add").status == 0
    assert sum(listed) < 100 and len(keys()) == 33


def test_without_out_only_the_same_interrupted_command_is_continued(detect, cli, write_image):
    write_image("photos/b.png")
    shutil.copytree("photos", "copy")
    for number, other in enumerate([["photos", "--conf", 0.3], ["photos/a.png", "photos/sub"], ["copy"]]):
        interrupted("photos")
        assert f"saved in {Path('runs', str(2 * number + 2))}" in cli(*other, "-m", "model.onnx").err
    interrupted("photos")
    with Journal(Path("runs/7"), RunHeader(), overwrite=True):  # as if it were still running
        assert f"saved in {Path('runs/8')}" in cli("photos", "-m", "model.onnx").err
    interrupted("photos")
    said = cli("photos", "-m", "model.onnx").err
    assert "1 kept from before" in said and f"saved in {Path('runs/9')}" in said
    assert f"saved in {Path('runs/10')}" in cli("photos", "-m", "model.onnx").err


@pytest.mark.parametrize("other", ["--prune", "--overwrite"])
def test_add_does_not_go_with_deleting(detect, other):
    assert "choose one" in detect("--add", other, status=2).err


@pytest.mark.parametrize("folder", ["out", "photos"])
def test_a_run_stops_when_its_folder_is_replaced(detect, write_image, folder):
    write_image("photos/z.png")

    def replacing(items, total):
        for number, record in enumerate(items):
            if number == 0:
                Path(folder).rename("moved")
                shutil.copytree("moved", folder)
            yield record

    with pytest.raises(detpost.DetpostError, match=f"{folder} was moved, removed or replaced"):
        detpost.detect("photos", model="model.onnx", out="out", progress=replacing)
    assert keys() == ["a.png"] and not detpost.read_run("out").finished


@pytest.mark.parametrize("damaged", ["run.json", "detections.jsonl", ".detpost/ledger.jsonl", "images/a.png"])
def test_overwrite_works_on_a_file_of_zeros(detect, damaged):
    detect()
    whole, path = contents("out"), Path("out", damaged)
    path.write_bytes(bytes(path.stat().st_size))
    detect("--overwrite")
    assert contents("out") == whole


def test_a_run_that_lacks_records_is_not_whole(detect, cli):
    detect()
    detect(out="whole")
    path = Path("out/detections.jsonl")
    path.write_text(path.read_text().splitlines(keepends=True)[0])
    assert not detpost.read_run("out").finished
    compared = cli("diff", "whole", "out")
    assert compared.status != 0 and "it lacks 1 record" in compared.err
    detect()
    assert contents("out") == contents("whole")


def test_a_record_too_large_to_read_is_not_written(detect, monkeypatch):
    monkeypatch.setattr(records, "MAX_LINE_BYTES", 150)
    assert "lower --top-k or --max-det" in detect(status=1).out
    assert all(record.error for record in detpost.read_run("out"))


def test_a_copy_of_a_project_draws_its_own_images(detect, cli, write_image):
    detect()
    Path("copy").mkdir()
    for name in ("photos", "out"):
        shutil.copytree(name, f"copy/{name}")
    cli("draw", "out", "-o", "before")
    write_image("photos/a.png", level=10)
    cli("draw", "copy/out", "-o", "after")
    assert contents("after/images") == contents("before/images")


def test_a_draw_that_fails_keeps_the_earlier_drawing(detect, cli):
    detect()
    cli("draw", "out", "--crops")
    before = contents("out/drawn")
    Path("empty").mkdir()
    assert cli("draw", "out", "--crops", "--images", "empty").status != 0
    assert contents("out/drawn") == before


def test_draw_leaves_a_file_that_the_user_has_changed(detect, cli):
    detect()
    cli("draw", "out")
    Path("out/drawn/images/a.png").write_text("retouched")
    assert "was changed since it was drawn" in cli("draw", "out").err
    assert Path("out/drawn/images/a.png").read_text() == "retouched"


def test_a_batch_holds_no_whole_image_that_is_not_drawn(detect, write_image, monkeypatch):
    for number in range(6):
        write_image(f"photos/{number}.png", (300, 200))
    held, most, real = [], [], stages.read_photo

    def watched(*args):
        most.append(sum(pixels() is not None for pixels in held))
        photo = real(*args)
        held.append(weakref.ref(photo.pixels))
        return photo

    monkeypatch.setattr(stages, "read_photo", watched)
    detect("--no-images", "--batch", "8", "--workers", "1")
    assert most == [0] * 8


@pytest.mark.skipif(sys.platform != "linux", reason="needs signals")
def test_a_second_ctrl_c_ends_at_once_and_quietly(detect, interruptible):
    stuck = (
        "import os, sys, threading; from detpost.cli.main import main; from detpost.pipeline import stages\n"
        "stages.read_photo = lambda *_: (os.write(1, b'\\n'), threading.Event().wait())\n"
        "sys.argv[1:] = 'photos -m model.onnx --workers 2'.split(); main()"
    )
    with subprocess.Popen([sys.executable, "-c", stuck], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        for _ in range(100):
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.2)
                break
        process.kill()
        assert process.returncode == 130 and b"Traceback" not in process.stderr.read()


@pytest.mark.parametrize("name", ["a.png", "v.mp4"])
@pytest.mark.parametrize("change", ["--prune", "--overwrite", "removed", "replaced"])
def test_a_file_that_was_saved_over_an_annotated_one_is_never_removed(detect, write_image, name, change):
    make_clip("photos/v.mp4", 2)
    detect()
    mine = Path("out/images", name)
    mine.write_bytes(b"my own mark-up")
    detect()  # it may stay for as long as its source does
    before = contents("out")
    if change == "replaced":
        write_image("photos/a.png", level=190), make_clip("photos/v.mp4", 3)
    elif change != "--overwrite":
        Path("photos", name).unlink()
    options = [change] if change.startswith("--") else []
    assert f"images/{name}" in detect(*options, status=2).err and contents("out") == before
    assert mine.read_bytes() == b"my own mark-up"
    mine.unlink()
    detect(*options)


def test_a_file_that_was_saved_over_a_tracked_video_is_never_removed(detect, cli):
    make_clip("photos/v.mp4", 2)
    detect()
    assert cli("track", "out", "-o", "tracked").status == 0
    Path("tracked/images/v.mp4").write_bytes(b"my own cut")
    assert cli("track", "out", "-o", "tracked", "--overwrite").status == 2
    assert Path("tracked/images/v.mp4").read_bytes() == b"my own cut"


def test_a_run_without_checksums_of_its_images_can_be_pruned(detect):
    detect()
    ledger = Path("out/.detpost/ledger.jsonl")
    ledger.write_text("".join(json.dumps(json.loads(line)[:7]) + "\n" for line in ledger.read_text().splitlines()))
    Path("photos/a.png").unlink()
    detect("--prune")
    assert keys() == ["sub/c.png"] and not Path("out/images/a.png").exists()
