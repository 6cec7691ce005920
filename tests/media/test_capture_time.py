"""When a photo or a frame was taken."""

import os
import re
from pathlib import Path

import av
import numpy as np
import pillow_heif
import pytest
from PIL import Image
from PIL.ExifTags import IFD, Base

import detpost
from detpost.media.capture_time import photo_taken, video_start
from detpost.media.images import read_photo, read_taken
from detpost.media.video import Video

CLOCK = "2024:05:06 07:08:09"
ISO = "2024-05-06T07:08:09"
EDITED = {Base.DateTime: "2025:01:02 03:04:05"}


@pytest.mark.parametrize(
    ("tags", "wanted"),
    [
        ({Base.DateTimeOriginal: CLOCK} | EDITED, ISO),
        ({Base.DateTimeOriginal: CLOCK + "\0", Base.SubsecTimeOriginal: "05 "}, ISO + ".050"),
        ({Base.DateTimeOriginal: CLOCK, Base.OffsetTimeOriginal: "-05:30"}, ISO + "-05:30"),
        ({Base.DateTimeOriginal: CLOCK, Base.OffsetTimeOriginal: "   :  ", Base.SubsecTimeOriginal: "?"}, ISO),
        ({Base.DateTimeOriginal: "2024/05/06 07:08:09"}, ISO),
        ({Base.DateTimeOriginal: ISO + "+02:00"}, ISO + "+02:00"),
        ({Base.DateTimeOriginal: "0000:00:00 00:00:00", Base.DateTimeDigitized: CLOCK}, ISO),
        ({Base.DateTimeOriginal: "    :  :     :  :  ", Base.DateTime: CLOCK}, ISO),
        ({Base.DateTimeOriginal: "2025:01:01 00:00:00"}, "2025-01-01T00:00:00"),
        ({Base.DateTimeOriginal: "0000:00:00 00:00:00"} | EDITED, None),
        ({Base.DateTimeOriginal: "1970:01:03 10:00:00"}, None),
        ({Base.DateTimeOriginal: "2000:01:01 00:03:10"}, None),
        ({Base.DateTimeOriginal: "2106:02:07 06:28:15"}, None),
        ({Base.DateTimeOriginal: "2024:02:30 07:08:09"}, None),
        ({Base.DateTimeOriginal: "2024:05:06"}, None),
        ({}, None),
    ],
)
def test_a_photo_s_tags(tags, wanted):
    assert photo_taken(tags) == wanted


def save_photo(path, clock=CLOCK):
    exif = Image.Exif()
    exif[IFD.Exif] = {Base.DateTimeOriginal: clock, Base.OffsetTimeOriginal: "+02:00"}
    image = Image.new("RGB", (64, 64), "white")
    Path(path).parent.mkdir(exist_ok=True)
    saved = pillow_heif.from_pillow(image) if str(path).endswith(".heic") else image
    saved.save(path, exif=exif.tobytes())
    return path


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp", ".heic", ".avif"])
def test_each_image_format(tmp_path, suffix):
    path = save_photo(tmp_path / f"a{suffix}")
    assert read_photo(path, with_exif=False).taken == read_taken(path) == ISO + "+02:00"


def save_clip(path, **metadata):
    with av.open(str(path), "w") as file:
        file.metadata.update(metadata)
        stream = file.add_stream("mpeg4", 2, width=64, height=64)
        for _ in range(3):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((64, 64, 3), 255, np.uint8))))
        file.mux(stream.encode())
    return path


@pytest.mark.parametrize(
    ("suffix", "metadata", "wanted"),
    [
        *((suffix, {"creation_time": ISO + "Z"}, ISO + "+00:00") for suffix in (".mp4", ".mov", ".mkv")),
        (".avi", {"date": "2024-05-06 07:08:09"}, ISO),
        (".avi", {"date": "2024"}, None),
        (".mp4", {}, None),
        (".mp4", {"creation_time": "1970-01-01T00:00:12Z"}, None),
        (".mkv", {"creation_time": "2001-01-01T00:00:00Z"}, None),
    ],
)
def test_each_container(tmp_path, suffix, metadata, wanted):
    with Video(save_clip(tmp_path / f"a{suffix}", **metadata)) as video:
        assert (video.started and video.started.isoformat()) == wanted


def test_a_phone_s_local_time_goes_before_utc():
    metadata = {"creation_time": "2024-05-06T05:08:09.000000Z", "com.apple.quicktime.creationdate": ISO + "+0200"}
    assert video_start(metadata).isoformat() == ISO + "+02:00"
    assert video_start({"creation_time": "1904-01-01T00:00:01.000000Z"}) is None


@pytest.fixture
def run(cli, model):
    save_photo("src/a.jpg")
    Image.new("RGB", (64, 64), "white").save("src/b.jpg")
    save_clip("src/c.mp4", creation_time="2024-05-06T23:59:59Z")
    assert cli("src", "-m", model, "-o", "run", "--no-images").status == 0
    return Path("run")


def test_records_have_their_times_and_earlier_runs_get_them_from_unchanged_sources(run):
    frames = ["2024-05-06T23:59:59+00:00", "2024-05-06T23:59:59.500+00:00", "2024-05-07T00:00:00+00:00"]
    assert [record.taken for record in detpost.read_run(run)] == [ISO + "+02:00", None, *frames]
    counts, table = detpost.count(run, "hour"), detpost.export(run, "csv", "new.csv").path.read_text("utf-8")
    assert list(counts) == ["2024-05-06T07", "2024-05-06T23", "2024-05-07T00", "unknown"] and frames[1] in table

    records = run / "detections.jsonl"
    records.write_text(re.sub(r'"taken": "[^"]*", ', "", records.read_text()))
    os.utime("src/a.jpg", (0, 0))
    assert "taken" not in records.read_text() and detpost.count(run, "hour") == counts
    assert detpost.export(run, "csv", "old.csv").path.read_text("utf-8") == table
    save_photo("src/a.jpg", "2025:01:01 01:01:01")
    assert list(detpost.count(run, "day", as_recorded=True)) == ["2024-05-06", "2024-05-07", "unknown"]


def test_outputs_for_sharing_tell_no_time(run):
    detpost.draw(run, out="shared/blurred", blur=True)
    detpost.view(run, out="shared/page.html", portable=True)
    for to in ("coco", "darknet", "voc", "yolo", "megadetector"):
        detpost.export(run, to, f"shared/{to}")
    files = [path for path in Path("shared").rglob("*") if path.is_file()]
    assert len(files) > 9 and not [path for path in files if re.search(rb"2024[-:]05[-:]0", path.read_bytes())]
