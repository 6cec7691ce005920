import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import detpost
from tests import graphs

posix = pytest.mark.skipif(sys.platform != "linux", reason="needs links, pipes or free file names")


@pytest.fixture
def detect(cli, tmp_path):
    model = graphs.brightness_model(tmp_path / ".model.onnx")

    def call(*sources, out="out", status=0):
        result = cli("detect", *sources, "-m", model, "-o", out, "--json")
        assert result.status == status, result.err
        records = [json.loads(line) for line in result.out.splitlines()]
        result.keys = [record["image"] for record in records]
        result.failed = [record["image"] for record in records if "error" in record]
        return result

    return call


@pytest.fixture
def photos(write_image):
    for name in ("a.png", "b.png", "sub/a.png"):
        write_image(f"photos/{name}")
    return ["a.png", "b.png", "sub/a.png"]


def written(out="out"):
    top = Path(out, "images")
    return sorted(path.relative_to(top).as_posix() for path in top.rglob("*") if path.is_file())


def test_a_folder_is_mirrored_in_code_point_order(detect, write_image):
    keys = ["B.JPG", "a-b/x.png", "a.jpg", "a.png", "a/x.Png", "a0.bmp", "z10.png", "z9.png", "고양이.png", "🐈.png"]
    for key in [*reversed(keys), ".hidden.png", ".thumbs/a.png"]:
        write_image(f"photos/{key}")
    for name in ("notes.txt", "a/README"):
        Path("photos", name).touch()
    result = detect("photos")
    assert result.keys == written() == keys
    assert "skipped 2 files that are no images" in result.err
    assert "== 고양이.png 128x96" in Path("out/report.txt").read_text("utf-8")


@pytest.mark.parametrize(
    "sources",
    [
        ["photos/"],
        ["photos/sub/.."],
        ["photos/*"],
        ["photos/**"],
        ["photos/**/*"],
        ["ph*/**/*.png"],
        ["photos/sub", "photos/?.png"],
        ["photos", "photos/a.png", "./photos/sub/../b.png"],
    ],
    ids=" ".join,
)
def test_each_way_to_name_the_same_files(detect, photos, sources):
    assert detect(*sources).keys == photos


def test_a_pattern_may_match_folders_and_start_in_one_with_brackets(detect, write_image):
    for name in ("x/cam/a.png", "y/cam/a.png", "y/other/a.png"):
        write_image(f"trip [2020]/{name}")
    assert detect("trip [2020]/**/cam").keys == ["x/cam/a.png", "y/cam/a.png"]


@posix
def test_two_leading_slashes(detect, photos, tmp_path):
    assert detect(f"/{tmp_path}/photos").keys == photos


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_list_as_people_save_it(detect, photos, encoding):
    Path("list.txt").write_bytes('# mine\r\n"photos/b.png"\r\n\r\n photos/a.png \r\nphotos\\sub'.encode(encoding))
    assert detect("@list.txt").keys == photos


def test_a_missing_file_of_a_list_fails_and_leaves_the_keys_alone(detect, photos):
    Path("photos/list.txt").write_text("gone.png\na.png\nsub/a.png\n")
    result = detect("@photos/list.txt", status=1)
    assert (result.keys, result.failed) == (["a.png", "gone.png", "sub/a.png"], ["gone.png"])


@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\0"])
def test_a_list_on_standard_input(detect, photos, monkeypatch, end):
    listed = b"".join(f"photos/{key}".encode() + end for key in reversed(photos))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(listed)))
    assert detect("-").keys == photos


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("gone.png", "no file or folder gone.png"),
        ("", "no file or folder"),
        ("*.webp", "nothing matches *.webp"),
        ("empty", "no images were found in empty"),
        ("@gone.txt", "cannot read gone.txt"),
        ("@list.txt", "none of the paths in list.txt exists, such as x.png"),
    ],
)
def test_sources_that_give_nothing(detect, source, said):
    Path("empty").mkdir()
    Path("list.txt").write_text("x.png\n")
    assert said in detect(source, status=2).err
    assert not Path("out").exists()


@posix
@pytest.mark.parametrize("source", ["photos", "photos/**/*.png"])
def test_links_are_followed_but_not_in_circles(detect, photos, write_image, source):
    write_image("elsewhere/c.png")
    for link, target in {"photos/self": ".", "photos/sub/up": "..", "photos/more": "../elsewhere"}.items():
        Path(link).symlink_to(target)
    Path("elsewhere/back").symlink_to("../photos")
    assert detect(source).keys == ["a.png", "b.png", "more/c.png", "sub/a.png"]


@posix
@pytest.mark.parametrize("how", ["folder", "pattern", "named"])
def test_bad_files_fail_one_by_one(detect, write_image, how):
    whole = write_image("photos/good.jpg").read_bytes()
    Path("photos/half.jpg").write_bytes(whole[:-100])
    Path("photos/empty.png").touch()
    Path("photos/broken.png").symlink_to("nowhere")
    Path("photos/itself.png").symlink_to("itself.png")
    os.mkfifo("photos/pipe.png")
    sources = {"folder": ["photos"], "pattern": ["photos/*.*"], "named": list(Path("photos").iterdir())}[how]
    assert detect(*sources, status=1).failed == ["broken.png", "empty.png", "half.jpg", "itself.png", "pipe.png"]
    assert written() == ["good.jpg"]


def test_a_folder_that_cannot_be_listed_does_not_stop_the_run(detect, photos, monkeypatch):
    def scandir(path, real=os.scandir):
        if str(path).endswith("sub"):
            raise PermissionError(13, "Permission denied")
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)
    result = detect("photos", status=1)
    assert (result.keys, result.failed) == (["a.png", "b.png", "sub"], ["sub"])
    assert "sub: Permission denied" in result.err


@posix
def test_any_name_gets_its_own_image_and_is_resumed(detect, write_image):
    content = write_image(".a.png").read_bytes()
    long = ["x" * 251 + ".png", "x" * 251 + ".gif", "x" * 250 + "y.gif", "猫" * 83 + ".gif"]
    keys = sorted([os.fsdecode(b"caf\xe9.png"), "a\n== b.png", "back\\slash.png", *long])
    Path("photos").mkdir()
    for key in keys:
        Path("photos", key).write_bytes(content)
    assert detect("photos").keys == [record.image for record in detpost.read_run("out")] == keys
    assert len(written()) == 7
    assert sum(line.startswith("== ") for line in Path("out/report.txt").read_text("utf-8").splitlines()) == 7
    assert "7 kept from before" in detect("photos").err


def test_no_two_sources_share_an_image(detect):
    names = {"a.gif": "a.gif~2.jpg", "a.gif.jpg": "a.gif.jpg", "a.gif~1": "a.gif~1.jpg"}
    for width, key in enumerate(names, 70):
        Image.new("RGB", (width, 64), "white").save(key, "JPEG" if key.endswith("jpg") else "GIF")
    detect(*names)
    for width, name in enumerate(names.values(), 70):
        with Image.open(f"out/images/{name}") as drawn:
            assert drawn.width == width


@pytest.mark.parametrize("source", ["photos", "photos/**/*.png"])
@pytest.mark.parametrize("out", ["photos/out", "photos", "photos/sub", "."])
def test_a_run_among_its_sources_is_not_taken_for_them(detect, photos, source, out):
    before = [Path("photos", key).read_bytes() for key in photos]
    detect(source, out=out)
    again = detect(source, out=out)
    assert again.keys == written(out) == photos
    assert "3 kept from before" in again.err
    assert [Path("photos", key).read_bytes() for key in photos] == before


def test_other_runs_are_skipped(detect, photos):
    detect("photos", out="photos/first")
    result = detect("photos")
    assert result.keys == photos
    assert "skipped 1 run folder" in result.err


@posix
@pytest.mark.parametrize(
    "sources", [["out/images"], ["photos", "out/images/a.png"], ["photos", "link/a.png"], ["link"]]
)
def test_sources_are_never_overwritten(detect, photos, sources):
    detect("photos")
    Path("link").symlink_to("out/images")
    before = Path("out/images/a.png").read_bytes()
    assert "sources lie in" in detect(*sources, "--overwrite", status=2).err
    assert Path("out/images/a.png").read_bytes() == before


@posix
def test_nothing_is_written_through_a_link_out_of_the_run(detect, photos):
    detect("photos")
    Path("out/images/sub").rename("elsewhere")
    Path("out/images/sub").symlink_to("../../elsewhere")
    Path("elsewhere/a.png").write_text("mine")
    assert "leads out of out" in detect("photos", "--overwrite", status=2).err
    assert Path("elsewhere/a.png").read_text() == "mine"


@posix
def test_a_list_is_read_in_an_ascii_locale(write_image, tmp_path):
    write_image("café.png")
    (tmp_path / "list.txt").write_bytes("café.png\n".encode())
    code = "import os; from detpost.runs.sources import collect; print(*map(os.fsencode, collect(['@list.txt']).keys))"
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=env, text=True)
    assert printed.strip() == repr("café.png".encode())


@pytest.mark.parametrize("source", ["photos", "photos/**/*.png"])
def test_only_the_images_that_draw_wrote_are_skipped(cli, detect, write_image, model, source):
    own = ["a.png", "crops/mine.png", "set/images/mine.png"]
    for name in own:
        write_image(f"photos/{name}")
    cli("photos/a.png", "-m", model, "-o", "run")
    assert cli("draw", "run", "--crops", "-o", "photos/set").status == 0 and Path("photos/set/images/a.png").exists()
    for _ in range(2):
        assert detect(source, out="photos").keys == own
