import csv
import io
import os
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageOps, PngImagePlugin

from detpost.core.suffixes import IMAGE_SUFFIXES, WRITTEN_SUFFIXES, image_name
from detpost.errors import ImageError
from detpost.media.images import _ENCODINGS, encode_image, image_size, read_image

pytestmark = pytest.mark.filterwarnings("error::PIL.Image.DecompressionBombWarning")

PHOTO = cv2.resize(np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8), (96, 64))
FORMATS = ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF", "JPEG2000", "PPM"]


def saved(kind, image=None, **options):
    image, file = image or Image.fromarray(PHOTO[..., ::-1]), io.BytesIO()
    if kind == "HEIF":
        pillow_heif.from_pillow(image).save(file, **options)
    else:
        image.save(file, kind, **options)
    return file.getvalue()


def chunk(kind, body):
    return len(body).to_bytes(4) + kind + body + zlib.crc32(kind + body).to_bytes(4)


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags.tobytes()


def difference(first, second):
    assert first.shape == second.shape
    return np.abs(first.astype(int) - second).mean()


@pytest.fixture
def stored(tmp_path, capfd):
    """Store bytes under a name that tells nothing, and fail the test if a decoder prints."""

    def store(data):
        (tmp_path / "picture.jpg").write_bytes(data)
        return tmp_path / "picture.jpg"

    yield store
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("kind", FORMATS)
def test_content_decides_the_format(stored, kind):
    path = stored(saved(kind))
    pixels = read_image(path)
    assert difference(pixels, PHOTO) < 6
    assert pixels.dtype == np.uint8 and pixels.flags.c_contiguous and pixels.flags.writeable
    assert image_size(path) == (96, 64)


@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        *(("JPEG", "RGB", {"subsampling": sampling}) for sampling in (0, 1, 2)),
        ("JPEG", "RGB", {"progressive": True}),
        ("JPEG", "L", {}),
        *(("PNG", mode, {}) for mode in ("1", "L", "LA", "P", "RGB", "RGBA")),
        ("PNG", "P", {"transparency": 3}),
    ],
)
def test_everyday_images_have_opencvs_pixels(stored, kind, mode, options):
    data = saved(kind, Image.fromarray(PHOTO[:61, :93]).convert(mode), **options)
    assert np.array_equal(read_image(stored(data)), cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR))


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_cmyk(stored, kind):
    assert difference(read_image(stored(saved(kind, Image.fromarray(PHOTO[..., ::-1]).convert("CMYK")))), PHOTO) < 4


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_images_come_upright(stored, kind, orientation):
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(saved("PNG", exif=exif(orientation))))))
    path = stored(saved(kind, exif=exif(orientation)))
    assert difference(read_image(path), upright[..., ::-1]) < 6
    assert image_size(path) == upright.shape[1::-1]


def test_png_orientation_after_the_pixels(stored):
    data = saved("PNG")
    path = stored(data[:-12] + chunk(b"eXIf", exif(6)[6:]) + data[-12:])
    assert np.array_equal(read_image(path), np.rot90(PHOTO, -1))


def test_odd_metadata_is_harmless(stored):
    text = PngImagePlugin.PngInfo()
    text.add_text("workflow", "x" * 3_000_000, zip=True)
    data = saved("PNG", pnginfo=text)
    assert np.array_equal(read_image(stored(data[:33] + chunk(b"iCCP", b"icc\0\0junk") + data[33:])), PHOTO)
    for tags in b"Exif\0\0nonsense", exif(0), exif(9):
        assert difference(read_image(stored(saved("JPEG", exif=tags))), PHOTO) < 6


def test_harmless_jpeg_quirks_are_read(stored):
    data = saved("JPEG")
    whole = read_image(stored(data))
    assert np.array_equal(read_image(stored(data + b"a video follows")), whole)
    assert np.array_equal(read_image(stored(data.replace(b"\xff\xda", b"\0\0\xff\xda", 1))), whole)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("samples", "expected"),
    [([0x1000, 0x4000, 0xC000], [0x10, 0x40, 0xC0]), ([300, 400, 800], [0, 51, 255]), ([0, 0, 0], [0, 0, 0])],
)
def test_16_bits_are_stretched_only_when_low(stored, suffix, channels, samples, expected):
    write_image = np.repeat(np.array([samples], np.uint16)[..., None], channels, axis=2)
    assert read_image(stored(cv2.imencode(suffix, write_image)[1].tobytes()))[0].T.tolist() == [expected] * 3


@pytest.mark.parametrize(
    ("samples", "expected"), [([0.2, 0.4, 0.6], [51, 102, 153]), ([-1, 0, 4, np.nan, np.inf], [0, 51, 255, 0, 255])]
)
def test_float_samples(stored, samples, expected):
    data = saved("TIFF", Image.fromarray(np.array([samples], np.float32)))
    assert read_image(stored(data))[0, :, 0].tolist() == expected


@pytest.mark.parametrize(
    ("kind", "options"),
    [*((kind, {}) for kind in FORMATS), ("JPEG", {"progressive": True}), ("TIFF", {"compression": "tiff_lzw"})],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_truncated_files_are_refused(stored, kind, options):
    data = saved(kind, **options)
    for share in 0.05, 0.5, 0.95:
        with pytest.raises(ImageError, match=r"ends early|damaged"):
            read_image(stored(data[: int(len(data) * share)]))


def test_a_cut_jpeg_with_an_end_marker_is_refused(stored):
    with pytest.raises(ImageError, match="the JPEG data ends early"):
        read_image(stored(saved("JPEG")[:-300] + b"\xff\xd9"))


def test_a_changed_byte_in_a_png_is_refused(stored):
    data = bytearray(saved("PNG"))
    data[200] ^= 1
    with pytest.raises(ImageError, match="the PNG data is damaged"):
        read_image(stored(data))


def test_reasons_hold_no_path(tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "text").write_text("BMW owners' club, minutes")
    reasons = {"empty": "is empty", "text": "not an image", "gone": "does not exist", "": "not a regular file"}
    for name, reason in reasons.items():
        for read in read_image, image_size:
            with pytest.raises(ImageError, match=reason) as caught:
                read(tmp_path / name)
            assert tmp_path.name not in str(caught.value)


def test_the_pixel_limit_comes_from_the_header(stored):
    data = saved("PNG")
    assert read_image(stored(data), max_pixels=96 * 64).shape == PHOTO.shape
    with pytest.raises(ImageError, match="--max-pixels"):
        read_image(stored(data), max_pixels=96 * 64 - 1)
    path = stored(data[:8] + chunk(b"IHDR", (90_000).to_bytes(4) * 2 + data[24:29]) + data[33:])
    assert image_size(path) == (90_000, 90_000)
    with pytest.raises(ImageError, match=r"90000 x 90000.*--max-pixels"):
        read_image(path)


@pytest.mark.parametrize("kind", FORMATS)
def test_pillows_own_limit_neither_applies_nor_changes(stored, monkeypatch, kind):
    path = stored(saved(kind))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert read_image(path).shape == PHOTO.shape
    assert Image.MAX_IMAGE_PIXELS == 100


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_names_that_are_not_utf8(tmp_path):
    path = tmp_path / os.fsdecode(b"caf\xe9.png")
    path.write_bytes(encode_image(PHOTO, image_name(path.name)))
    assert np.array_equal(read_image(path), PHOTO)


def test_threads_read_what_one_reads(tmp_path):
    paths = [tmp_path / kind for kind in FORMATS]
    for path in paths:
        path.write_bytes(saved(path.name))
    with ThreadPoolExecutor(4) as pool:
        for path, pixels in zip(paths * 3, pool.map(read_image, paths * 3), strict=True):
            assert np.array_equal(pixels, read_image(path))


def test_image_names():
    keys = ["a/b.PNG", "b.jpeg", "c.heic", "d.png/e"]
    assert [image_name(key) for key in keys] == ["a/b.PNG", "b.jpeg", "c.heic.jpg", "d.png/e.jpg"]


@pytest.mark.parametrize("suffix", sorted(IMAGE_SUFFIXES))
def test_every_source_has_an_image_that_matches_its_name(stored, suffix):
    name = image_name("photo" + suffix)
    data = encode_image(PHOTO, name)
    assert data == encode_image(PHOTO.copy(), name)
    assert Image.open(io.BytesIO(data)).format == Image.registered_extensions()[name[name.rindex(".") :]]
    assert difference(read_image(stored(data)), PHOTO) < 4


@pytest.mark.parametrize(("name", "width"), [("a.jpg", 65_501), ("a.webp", 16_384)])
def test_a_format_that_cannot_hold_the_image(name, width):
    assert encode_image(np.zeros((1, width - 1, 3), np.uint8), name)
    with pytest.raises(ImageError, match=f"cannot hold an image of {width} x 1"):
        encode_image(np.zeros((1, width, 3), np.uint8), name)


def test_real_awkward_images(corpus, capfd):
    folder = corpus / "awkward-images"
    for row in csv.DictReader((folder / "images.tsv").read_text().splitlines(), delimiter="\t"):
        path, size = folder / row["file"], (int(row["upright_w"]), int(row["upright_h"]))
        verdict = next(value for column, value in row.items() if column.endswith("imdecode"))
        assert image_size(path) == size, path.name
        if verdict.startswith("grey-filled"):
            with pytest.raises(ImageError, match="ends early"):
                read_image(path)
            continue
        pixels = read_image(path)
        assert pixels.shape == (*size[::-1], 3), path.name
        if row["value_range"]:
            assert (pixels.min(), pixels.max()) == (0, 255), path.name
        elif row["format"] != "HEIF":
            with Image.open(path) as image:
                reference = np.asarray(ImageOps.exif_transpose(image).convert("RGBA"))[..., 2::-1]
            assert difference(pixels, reference) < 1, path.name
    for path in (folder / "truncated").iterdir():
        with pytest.raises(ImageError, match="the JPEG data ends early"):
            read_image(path)
    assert capfd.readouterr().err == ""


def test_the_suffixes_that_keep_their_name_are_those_that_can_be_written():
    assert set(WRITTEN_SUFFIXES) == set(_ENCODINGS)
