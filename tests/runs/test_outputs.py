"""Keys stay inside their folder, and an output never takes the place of someone else's file."""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path, PurePosixPath, PureWindowsPath

import pytest

from detpost.core.temporary import temporary_folder
from detpost.errors import ImageError, UsageError
from detpost.runs import output_file
from detpost.runs.output_file import check_output, save_output
from detpost.runs.output_folder import FileSet, FolderBusy, OutputFolder
from detpost.runs.sources import source_path
from tests import graphs
from tests.runs.folders import contents

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs links and POSIX file modes")
ANYWHERE = ["../a.jpg", "a/../../b.jpg", "/etc/a.jpg", "//host/share/a.jpg", "a\0.jpg"]
ON_WINDOWS = ["..\\a.jpg", "\\a.jpg", "D:/a.jpg", "D:a.jpg", "\\\\host\\share\\a.jpg", "\\\\?\\C:\\a.jpg", "a.jpg:x"]
ON_WINDOWS += ["NUL", "a/con.jpg", "COM1 .tar.gz", "conout$", ".. /a.jpg", "a/.../b.jpg"]


@pytest.mark.parametrize("key", ANYWHERE + ON_WINDOWS)
def test_a_key_cannot_leave_its_folder(key):
    with pytest.raises(ImageError):
        source_path(PureWindowsPath("C:/photos"), key)
    if key in ANYWHERE:
        with pytest.raises(ImageError):
            source_path(PurePosixPath("/photos"), key)
    else:
        assert source_path(PurePosixPath("/photos"), key) == PurePosixPath(f"/photos/{key}")


@pytest.mark.parametrize("key", ["a.jpg", "./2020/a..b.jpg", "console/null.jpg", "com10.jpg", "..a/b.jpg"])
def test_an_ordinary_key_is_taken_on_windows(key):
    assert source_path(PureWindowsPath("C:/photos"), key) == PureWindowsPath(f"C:/photos/{key}")


def test_a_ledger_cannot_make_a_run_read_or_remove_a_file_outside(detect, write_image, read):
    detect()
    write_image("secret.png"), write_image("out/mine.png")
    with Path("out/.detpost/ledger.jsonl").open("a") as ledger:
        ledger.write('["../secret.png", null]\n["b.png", null, "../mine.png"]\n')
    read.clear()
    detect("--add")
    assert read == [] and Path("out/mine.png").exists()


@pytest.mark.parametrize("root", ["C:\\Users\\jo\\photos", "/home/jo/photos"])
def test_a_run_from_another_system_opens_and_resumes(detect, cli, read, root):
    detect()
    whole = contents("out")
    header = json.loads(Path("out/run.json").read_text())
    header["sources"]["root"] = root
    Path("copy").mkdir()
    for name in ("photos", "out"):
        shutil.copytree(name, f"copy/{name}")
    Path("copy/out/run.json").write_text(json.dumps(header))
    assert cli("draw", "copy/out", "--blur", "-o", "share").status == 0
    read.clear()
    assert cli("copy/photos", "-m", "model.onnx", "-o", "copy/out", "--add").status == 0
    assert read == [] and contents("copy/out")["detections.jsonl"] == whole["detections.jsonl"]


def test_no_lock_or_scratch_file_stays(detect, cli):
    detect()
    cli("draw", "out"), cli("view", "out"), cli("export", "out", "--to", "yolo", "-o", "out/yolo")
    hidden = {name for name in contents("out") if Path(name).name.startswith(".") or ".detpost/" in name}
    assert hidden == {".detpost", ".detpost/ledger.jsonl", "drawn/.detpost-drawn", "yolo/.detpost-export"}


def test_a_folder_has_one_writer_and_stays_where_it_was_opened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with OutputFolder(Path("out")) as folder:
        with pytest.raises(FolderBusy), OutputFolder(Path("out")):
            pass
        monkeypatch.chdir(tmp_path / "out")
        folder.write("a/b.txt", b"1")
    assert contents(tmp_path) == {"out": False, "out/a": False, "out/a/b.txt": b"1"}


def save_folder(path, texts, manifest, overwrite):
    with OutputFolder(path) as folder:
        files = FileSet(folder, manifest, overwrite)
        for name, text in texts:
            files.add(name, text.encode())
        files.commit()


@posix
def test_a_file_set_removes_only_its_own_unchanged_files(tmp_path):
    out, mine = tmp_path / "out", tmp_path / "mine.txt"
    save_folder(out, [(name, "1") for name in ("stale/a", "edited", "linked", "kept")], ".list", False)
    mine.write_text("1")
    (out / "edited").write_text("mine")
    (out / "linked").unlink(), (out / "linked").symlink_to(mine)
    with (out / ".list").open("a") as manifest:
        manifest.write('"../mine.txt"\ntorn [')
    save_folder(out, [("kept", "2")], ".list", True)
    assert contents(out) | {".list": None} == {".list": None, "edited": b"mine", "linked": b"1", "kept": b"2"}
    with pytest.raises(UsageError, match="in the way"):
        save_folder(out, [("kept", "3"), ("linked", "3")], ".list", False)
    assert (out / "kept").read_text() == "2"
    save_folder(out, [("linked", "3")], ".list", True)
    assert mine.read_text() == "1"


def test_a_file_is_replaced_only_if_it_is_empty_or_signed_or_equal(tmp_path):
    path = tmp_path / "bands.json"
    path.touch()
    for text in ('{\n "bands_format": 1}', '{"bands_format": 2}'):
        save_output(path, text, output_file.BANDS)
        assert path.read_text() == text
    save_output(path, iter([text[:5], text[5:]]))
    with pytest.raises(UsageError, match="--overwrite"):
        save_output(path, "other")
    with pytest.raises(UsageError, match="in the way"):
        save_output(path, "<html>", output_file.PAGE)
    with pytest.raises(UsageError, match="one of the inputs"):
        save_output(path, "other", inputs=[path], overwrite=True)
    assert contents(tmp_path) == {"bands.json": text.encode()}


@posix
def test_links_devices_and_modes(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    link.symlink_to(target)
    with pytest.raises(UsageError, match="leads nowhere"):
        check_output(link)
    target.write_text("mine")
    with pytest.raises(UsageError, match="in the way"):
        save_output(link, "new", output_file.SUMMARY)
    target.chmod(0o600)
    save_output(link, "new", overwrite=True)
    assert link.is_symlink() and target.read_text() == "new" and target.stat().st_mode & 0o777 == 0o600
    reading, writing = os.pipe()
    save_output(Path(f"/dev/fd/{writing}"), "piped", output_file.SUMMARY)
    os.close(writing)
    with os.fdopen(reading) as pipe:
        assert pipe.read() == "piped"


def test_a_dash_is_not_taken_for_a_file_s_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match="cannot be printed"):
        save_output(Path("-"), "text")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("signature", "start"),
    [
        (output_file.MISTAKES, "\ufeffimage,kind,label,score,left,top,right,bottom,frame,object_label,iou\r\n"),
        (output_file.SUMMARY, "### detpost diff: same\n"),
        (output_file.BANDS, '{"bands_format": 1'),
        (output_file.MODEL, output_file.MODEL_NOTE),
    ],
)
def test_an_output_that_was_edited_is_not_replaced(tmp_path, signature, start):
    path = tmp_path / "output"
    save_output(path, start + "first", signature)
    save_output(path, start + "second", signature)
    path.write_bytes(path.read_bytes() + b", checked")
    with pytest.raises(UsageError, match="has been edited"):
        save_output(path, start + "third", signature)
    assert path.read_bytes().endswith(b"second, checked")


def test_no_folder_is_named_after_standard_output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match="cannot be printed"):
        OutputFolder(Path("-"))


def test_a_list_of_mistakes_that_the_cache_does_not_know_gives_way_only_to_its_equal(tmp_path):
    header = "\ufeffimage,kind,label,score,left,top,right,bottom,frame,object_label,iou\r\n"
    path = tmp_path / "moved.csv"
    path.write_bytes(f"{header}checked".encode())
    with pytest.raises(UsageError, match="may have been edited"):
        save_output(path, header, output_file.MISTAKES)
    assert path.read_bytes().endswith(b"checked")
    save_output(path, f"{header}checked", output_file.MISTAKES)
    save_output(path, header, output_file.MISTAKES)


def test_the_temporary_folder_of_a_killed_process_is_removed_by_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "detpost-work-1").mkdir()
    (tmp_path / "detpost-work-1/variant.onnx").touch()
    (tmp_path / "detpost-work-1.lock").touch()
    with temporary_folder() as first, temporary_folder() as second:
        assert first.is_dir() and second.is_dir()
    assert not list(tmp_path.glob("detpost-work-*"))


@posix
@pytest.mark.parametrize("command", [["export", "--to", "csv"], ["export", "--to", "yolo"], ["draw"]])
def test_a_link_to_itself_is_refused_as_an_output(cli, tmp_path, write_image, command):
    cli(write_image(), "-m", graphs.brightness_model(tmp_path / "m.onnx"), "-o", "run")
    (tmp_path / "loop").symlink_to("loop")
    done = cli(*command, "run", "-o", "loop")
    assert done.status == 2 and "loop" in done.err and "unexpected" not in done.err
