"""Images and video as instruments write them."""

from pathlib import Path

import av
import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

import detpost
from detpost.media.images import read_image
from detpost.settings import Levels
from tests import graphs
from tests.clips import make_clip

RGB = np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)
RGB[:2, :2] = [[[0] * 3, [255] * 3]] * 2
BGR = RGB[..., ::-1]


@pytest.mark.parametrize("compression", [None, "lzw", "zlib", "zstd"])
@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize(
    "samples", [RGB, RGB * np.uint16(257), (RGB * np.uint16(257)).astype(">u2"), RGB / np.float32(255), RGB / 255]
)
def test_every_layout_of_a_tiff_gives_the_same_image(tmp_path, samples, planar, compression):
    stored, layout = (samples.transpose(2, 0, 1), "separate") if planar else (samples, "contig")
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="rgb", planarconfig=layout, compression=compression)
    assert np.array_equal(read_image(tmp_path / "a.tif"), BGR)


@pytest.fixture
def satellite(tmp_path):
    """Five bands of twelve bits: coastal, blue, green, red and infrared."""
    bands = np.dstack([RGB[..., :1] * 0, BGR, RGB[..., :1] * 0 + 9]) * np.uint16(16)
    tifffile.imwrite(tmp_path / "scene.tif", bands, photometric="minisblack", planarconfig="contig")
    return tmp_path / "scene.tif"


def test_the_user_chooses_bands_and_range(satellite, caplog):
    assert np.array_equal(read_image(satellite, levels=Levels((4, 3, 2), (0, 4080))), BGR)
    assert np.unique(read_image(satellite, levels=Levels((5,), (0, 288)))).tolist() == [128]
    assert not caplog.messages
    with pytest.raises(detpost.DetpostError, match="band 6, and the image has 5"):
        read_image(satellite, levels=Levels((6,)))


def test_the_mapping_is_said_once_and_kept_in_the_run(satellite, cli):
    graphs.brightness_model("model.onnx")
    Path("copy.tif").write_bytes(satellite.read_bytes())
    said = cli(".", "-m", "model.onnx").err
    assert said.count("--image-bands") == said.count("--value-range") == 1
    chosen = ["scene.tif", "-m", "model.onnx", "-o", "out", "--image-bands", "4,3,2", "--value-range", "0,4080"]
    assert "--image-bands" not in cli(*chosen).err
    assert "1 kept from before" in cli(*chosen).err
    assert "value_range was" in cli(*chosen[:-1], "0,9000").err
    cli("draw", "out")
    assert Path("out/drawn/images/scene.tif").read_bytes() == Path("out/images/scene.tif").read_bytes()
    with detpost.Detector("model.onnx", image_bands=(4, 3, 2), value_range=(0, 4080), conf=0.1) as detector:
        by_path = detector(satellite)
    with detpost.Detector("model.onnx", conf=0.1) as detector:
        assert by_path.scores.tolist() == detector(BGR).scores.tolist() != []


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("dead_pixel", [False, True])
def test_a_thermal_frame_is_stretched(tmp_path, name, dead_pixel):
    kelvin = 29_000 + RGB[..., 0] * np.uint16(4)
    kelvin[9, 9] *= not dead_pixel
    cv2.imwrite(str(tmp_path / name), kelvin)
    assert np.array_equal(read_image(tmp_path / name)[:9, :, 0], RGB[:9, :, 0])


@pytest.mark.parametrize("fill", [-9999, np.nan])
def test_missing_values_do_not_set_the_range(tmp_path, fill):
    heights = RGB[..., 0].astype(np.float32) * 3 + 500
    heights[12:] = fill
    tifffile.imwrite(tmp_path / "a.tif", heights, extratags=[(42113, "s", 0, str(fill), True)])
    pixels = read_image(tmp_path / "a.tif")[..., 0]
    assert np.array_equal(pixels[:12], RGB[:12, :, 0]) and not pixels[12:].any()


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tif"])
def test_an_annotated_photo_keeps_its_time_and_nothing_else(cli, model, name):
    exif = Image.Exif()
    exif[0x010F], exif[0x0112] = "Maker", 6
    exif.get_ifd(0x8769)[0x9003] = "2021:06:01 04:05:06"
    exif.get_ifd(0x8825)[1] = "N"
    Image.fromarray(RGB).save(name, exif=exif.tobytes())
    cli(name, "-m", model, "-o", "out")
    cli("draw", "out", "--crops")
    written = list(Path("out").rglob(f"*{Path(name).suffix}"))
    assert len(written) > 2
    for path in written:
        with Image.open(path) as image:
            kept = image.getexif()
            assert kept.get_ifd(0x8769)[0x9003] == "2021:06:01 04:05:06"
            assert not {0x010F, 0x0112, 0x8825} & kept.keys()


@pytest.mark.parametrize(("name", "codec"), [("a.h264", "libx264"), ("a.264", "libx264"), ("a.hevc", "libx265")])
def test_a_bare_stream_is_a_video(cli, model, name, codec):
    make_clip(f"clips/{name}", size=(128, 96), codec=codec)
    assert cli("clips", "-m", model, "-o", "out").status == 0
    assert [record.time for record in detpost.read_run("out")] == pytest.approx(np.arange(12) / 25)
    with av.open(f"out/images/{name}.mp4") as file:
        assert file.streams.video[0].frames == 12
