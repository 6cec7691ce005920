"""Less common ways in which shared output could reveal a path or an image."""

from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile

import detpost
from tests.clips import make_clip
from tests.test_absence import QUICK, photos  # noqa: F401 (a fixture)
from tests.test_coverage import save_photo


def test_keys_that_spell_the_home_folder_are_not_shared(tmp_path, monkeypatch):
    home = tmp_path / "users/alice"
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(home))
    (home / "client").mkdir(parents=True)
    save_photo(home / "client/a.png", 255)
    run = detpost.detect([home, "photos"], out="run", **QUICK)
    changes = detpost.compare(
        run, detpost.detect([home, "photos"], out="other", conf=0.95, divide=300, **QUICK), conf=0.7
    )
    detpost.view(run, out="page.html", portable=True)
    save_photo(home / "client/unlabelled.png", 255)
    scores = detpost.evaluate(detpost.detect([home, "photos"], out="later", **QUICK), run)
    for text in (changes.to_markdown(), changes.to_html(), Path("page.html").read_text(), scores.to_html()):
        assert "a.png" in text and "alice" not in text


def test_blurred_files_of_sources_far_apart_get_numbered_folders(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "users/alice"))
    folders = [tmp_path / "disk/client", tmp_path / "users/alice/client"]
    for folder, level in zip(folders, (255, 0), strict=True):
        folder.mkdir(parents=True)
        save_photo(folder / "a.png", level)
    make_clip(folders[1] / "b.mp4")
    detpost.draw(detpost.detect(folders, out="run", **QUICK), blur=True, out="share")
    written = [path for path in Path("share/images").rglob("*") if path.is_file()]
    assert sorted(path.as_posix() for path in written) == [
        f"share/images/{name}" for name in ("1/a.png", "2/a.png", "2/b.mp4")
    ]
    assert cv2.imread("share/images/1/a.png").mean() > cv2.imread("share/images/2/a.png").mean()
    for path in Path("share").rglob("*"):
        assert path.is_dir() or not any(word in path.read_bytes() for word in (b"alice", b"client"))


@pytest.mark.parametrize("name", ["a.jpg~", "a.mp4.bak", "scan", "IMG_1.CR2", "notes.txt"])
def test_blur_refuses_a_folder_with_an_image_under_any_name(name):
    Path("share").mkdir()
    Path("share", name).write_bytes({"scan": b"\xff\xd8\xff\xe0", "IMG_1.CR2": b"II*\0"}.get(name, b"words"))
    run = detpost.detect("photos", out="run", **QUICK)
    if name == "notes.txt":
        assert detpost.draw(run, blur=True, out="share").images == 2
        return
    with pytest.raises(detpost.DetpostError, match="would stay unblurred"):
        detpost.draw(run, blur=True, out="share")


def test_what_a_tiffs_mask_hides_stays_hidden():
    mask = np.ones((64, 64), bool)
    mask[:8] = False
    with tifffile.TiffWriter("a.tif") as file:
        file.write(np.zeros((64, 64, 3), np.uint8))
        file.write(mask, subfiletype=4, photometric="mask")
    detpost.draw(detpost.detect("a.tif", out="run", **QUICK), blur=True, out="share")
    assert ((cv2.imread("share/images/a.tif")[..., 0] == 0) == mask).all()
