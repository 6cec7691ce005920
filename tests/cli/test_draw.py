import cv2
import numpy as np
import pytest

from tests import graphs
from tests.detector.test_shapes import shaped_model


def files(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def test_drawing_again_needs_no_model_and_gives_the_same_images(cli, write_image, model, tmp_path):
    write_image("photos/a.png"), write_image("photos/deep/a.jpg")
    cli("photos", "-m", model, "-o", "run")
    model.unlink()
    assert cli("draw", "run").status == 0
    assert files(tmp_path / "run/drawn/images") == files(tmp_path / "run/images") != {}


def test_another_threshold_reaches_below_and_crops_follow_it(cli, write_image, tmp_path):
    planted = [*graphs.PLANTED, ((0, 10, 6, 20), 0, 0.2)]
    cli(write_image(), "-m", graphs.yolov8_model(tmp_path / "m.onnx", planted, ["../cat", "dog", "fox"]), "-o", "run")
    told = cli("draw", "run", "--conf", 0.1, "--crops", "-o", "out").err
    assert "no box below 0.125 was recorded" in told and "3 boxes" in told
    assert sorted(files(tmp_path / "out/crops")) == ["_._cat/a.png-1.png", "dog/a.png-2.png", "fox/a.png-3.png"]
    assert cv2.imread("out/crops/dog/a.png-2.png").shape == (40, 32, 3)
    cli("draw", "run", "--classes", "fox", "--crops", "-o", "out")
    assert list(files(tmp_path / "out/crops")) == ["fox/a.png-1.png"]


def test_changed_or_moved_images_and_foreign_files(cli, write_image, model, tmp_path):
    cli(write_image("photos/a.png"), write_image("photos/b.png"), "-m", model, "-o", "run")
    write_image("photos/b.png", size=(50, 50))
    (tmp_path / "photos").rename(tmp_path / "images")
    assert "--images" in cli("draw", "run").err
    done = cli("draw", "run", "--images", "images")
    assert done.status == 1 and "b.png: the image is 50x50, but was 128x96" in done.err
    assert "sources lie in" in cli("draw", "run", "--images", "images", "-o", ".", "--overwrite").err
    assert "is in the way" in cli("draw", "run", "--images", "images", "-o", "run").err


@pytest.mark.parametrize("task", ["segment", "pose", "obb"])
def test_shapes_are_drawn_again_or_left_out(cli, write_image, tmp_path, task):
    cli(write_image(), "-m", shaped_model(tmp_path / "m.onnx", task), "-o", "run")
    assert cli("draw", "run", "--crops", "-o", "shapes").status == 0
    assert cli("draw", "run", "--crops", "--no-shapes", "-o", "boxes").status == 0
    assert files(tmp_path / "run/images") == files(tmp_path / "shapes/images") != files(tmp_path / "boxes/images")
    assert files(tmp_path / "shapes/crops") == files(tmp_path / "boxes/crops") != {}


def test_a_replaced_photo_is_not_drawn_under_its_old_boxes(cli, write_image, model, tmp_path):
    cli(write_image("photos/a.png"), write_image("photos/b.png"), "-m", model, "-o", "run")
    write_image("photos/b.png", level=20)
    done = cli("draw", "run", "--crops")
    assert done.status == 1 and "b.png: it has changed since the run" in done.err
    assert not [name for name in files(tmp_path / "run/drawn") if "b.png" in name]


@pytest.mark.parametrize(("images", "prefix"), [(".", "walk/img1/"), ("walk", "img1/"), ("walk/img1", "")])
def test_a_mot_sequence_is_drawn_on_its_images(cli, tmp_path, images, prefix):
    (tmp_path / "walk/img1").mkdir(parents=True)
    noise = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
    names = [f"{number:06}.png" for number in (1, 2, 3)]
    for name in names:
        cv2.imwrite(f"walk/img1/{name}", noise)
    (tmp_path / "walk.txt").write_text("".join(f"{frame},-1,10,10,20,20,0.9,-1,-1,-1\n" for frame in (1, 3)))
    for options, is_changed in ((), [True, False, True]), (("--blur",), [True, True, True]):
        assert cli("draw", "walk.txt", "--images", images, "-o", "out", *options).status == 0
        drawn = [cv2.imread(f"out/images/{prefix}{name}") for name in names]
        assert [(pixels != noise).any() for pixels in drawn] == is_changed
    (tmp_path / "walk/img1" / names[2]).unlink()
    assert "no image for frame 2" in cli("draw", "walk.txt", "--images", images, "-o", "other").err
