import json
import shutil
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image
from PIL.ExifTags import IFD, Base

import detpost
from detpost.jobs import draw as job
from detpost.media.images import read_image
from tests import graphs
from tests.cli.test_draw import files
from tests.clips import make_clip, played
from tests.drawing.test_blur import noise
from tests.runs.folders import write_ledger

CAT = {"box": [20, 10, 80, 70], "class_id": 0, "label": "cat", "score": 0.9}
FOX = {"box": [100, 80, 160, 140], "class_id": 1, "label": "fox", "score": 0.8}


def record(image, *found, **more):
    return {"image": image, "width": 200, "height": 150, "detections": found, **more}


@pytest.fixture
def blur(cli):
    Path("run").mkdir(), Path("in").mkdir()
    for name in ("a.png", "b.png"):
        cv2.imwrite(f"in/{name}", noise())

    def call(records, *options, **settings):
        header = {
            "format": 1,
            "settings": {"conf": 0.25, "floor": 0.125, **settings},
            "card": {"names": ["cat", "fox"]},
        }
        Path("run/run.json").write_text(json.dumps(header))
        Path("run/detections.jsonl").write_text("".join(json.dumps(one) + "\n" for one in records))
        write_ledger("run", "in")
        return cli("draw", "run", "--images", "in", "--blur", "-o", "out", *options)

    return call


def is_hidden(pixels, found):
    left, top, right, bottom = found["box"]
    return np.abs(np.diff(pixels[top:bottom, left:right].astype(int), axis=1)).mean() < 3


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_no_metadata_is_copied(blur, suffix):
    exif = Image.Exif()
    exif[Base.DateTime], exif[Base.Artist], exif[IFD.GPSInfo] = "2021:02:03 04:05:06", "secret", {18: "secret"}
    Image.fromarray(noise()).save(f"in/c.{suffix}", exif=exif.tobytes(), xmp=b"<x>secret</x>", comment="secret")
    with Path(f"in/c.{suffix}").open("ab") as file:
        file.write(b"secret, as a motion photo's film")
    assert blur([record(f"c.{suffix}", CAT)]).status == 0
    content = Path(f"out/images/c.{suffix}").read_bytes()
    assert b"secret" not in content and b"2021:02" not in content
    assert is_hidden(read_image(f"out/images/c.{suffix}"), CAT)


def test_the_filter_chooses_and_a_further_label_counts(blur):
    either, weak = FOX | {"also": [{"class_id": 0, "label": "cat", "score": 0.5}]}, CAT | {"score": 0.2}
    done = blur([record("a.png", CAT, FOX), record("b.png", either, below=[weak])], "--classes", "cat", "--conf", 0.25)
    a, b = read_image("out/images/a.png"), read_image("out/images/b.png")
    assert is_hidden(a, CAT) and (a[70:] == noise()[70:]).all() and is_hidden(b, FOX) and not is_hidden(b, CAT)
    assert "not blurred: 1 box under the threshold" in done.err
    assert "not blurred" not in blur([record("b.png", below=[weak])]).err
    assert is_hidden(read_image("out/images/b.png"), CAT)
    assert "no box to blur" in blur([record("a.png", FOX)], "--classes", "cat").err


@pytest.mark.parametrize(
    ("second", "options", "message"),
    [
        ({"image": "b.png", "error": "cut short"}, [], "cut short"),
        (record("b.png", CAT, width=400), [], "was 400x150"),
        (record("b.png", CAT, FOX, capped=True), [], "--max-det"),
        (record("b.png", CAT, below=[FOX | {"score": 0.2}]), ["--conf", "fox=0.15"], "--max-det"),
        (record("b.png", CAT, invalid=3), [], "NaN"),
    ],
)
def test_a_doubtful_image_is_not_written_and_loses_its_plain_drawing(blur, cli, second, options, message):
    blur([record("a.png", CAT), record("b.png", CAT)])
    assert "no longer fit to share" in cli("draw", "run", "--images", "in", "--crops", "-o", "out", "--overwrite").err
    done = blur([record("a.png", CAT), second], *options, max_det=2)
    assert done.status == 1 and message in done.err and list(files(Path("out"))) == ["images/a.png"]


def test_boxes_cut_off_under_the_threshold_do_no_harm(blur):
    assert blur([record("a.png", CAT, FOX, capped=True)], "--conf", 0.85, max_det=2).status == 0


def test_a_model_that_dropped_only_weak_boxes_fails_an_image_only_if_those_are_asked_for(blur):
    records = [record("a.png", CAT, cut_off_at=0.2)]
    assert [blur(records, *options).status for options in ([], ["--conf", 0.15])] == [0, 1]


def test_a_source_that_changed_is_not_written(cli, write_image, model):
    write_image("in/a.png"), write_image("in/b.png"), make_clip("in/v.mp4", 2)
    cli("in", "-m", model, "-o", "run")
    write_image("in/b.png", level=90), make_clip("in/v.mp4", 3)
    done = cli("draw", "run", "--blur")
    assert done.status == 1 and done.err.count("changed since the run") == 2
    assert list(files(Path("run/drawn"))) == ["images/a.png"]


def test_an_interruption_leaves_no_plain_drawing(blur, cli, monkeypatch):
    blur([record("a.png", CAT)])
    assert cli("draw", "run", "--images", "in", "--crops", "-o", "out", "--overwrite").status == 0

    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(job, "blur", stop)
    assert blur([record("a.png", CAT)]).status != 0 and not files(Path("out"))


def test_files_that_would_stay_unblurred_are_refused_and_kept(blur):
    blur([record("a.png", CAT), record("b.png", CAT)])
    Path("out/images/a.png").write_bytes(b"edited"), Path("out/images/mine.png").write_bytes(b"mine")
    before = files(Path("out"))
    assert "images/a.png, images/mine.png; remove them" in blur([record("b.png", CAT)]).err
    assert "as images/mine.png; remove them" in blur([record("b.png", CAT)], "--overwrite").err
    assert files(Path("out")) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--crops"], "--crops would"),
        (["--line-width", 3], "draws no lines"),
        (["--classes", "fox"], "look for fox"),
        (["--conf", 0.01], "floor"),
    ],
)
def test_refusals(blur, options, message):
    done = blur([record("a.png", CAT)], *options, classes=[0])
    assert done.status == 2 and message in done.err and not Path("out").exists()


def test_a_video_bridges_missed_frames_and_loses_its_sound(blur):
    make_clip("in/v.mp4", 16, (200, 150), sound="aac")
    corner = CAT | {"box": [0, 0, 31, 31]}
    frames = [record("v.mp4", *[corner] * (number in (2, 5)), frame=number) for number in range(16)]
    assert "sound is left out" in blur(frames).err
    is_red = [bool(pixels[8, 8, 0] < 60) for _, pixels in played("out/images/v.mp4")]
    assert is_red == [False] * 12 + [True] * 4
    with av.open("out/images/v.mp4") as file:
        assert len(file.streams) == 1
    frames[9]["capped"] = True
    done = blur(frames)
    assert done.status == 1 and "in frame 9" in done.err and not files(Path("out"))


def test_frames_beyond_copied_records_are_reported(blur, cli):
    make_clip("in/v.mp4", 6, (200, 150))
    blur([record("v.mp4", CAT, frame=number) for number in range(3)])
    shutil.copy("run/detections.jsonl", "first.jsonl")
    assert "further frames" in cli("draw", "first.jsonl", "--images", "in", "--blur", "-o", "share").err
    assert len(played("share/images/v.mp4")) == 3


def moving_face(lefts, missed=(), every=1):
    """Write a video of a noisy square, and return its records without the boxes of the `missed` ones."""
    square = np.random.default_rng(0).integers(0, 2, (10, 10, 1), np.uint8).repeat(4, 0).repeat(4, 1) * 255
    with av.open("in/v.mp4", "w") as clip:
        stream = clip.add_stream("libx264", 25, width=400, height=96, options={"crf": "5"})
        for left in np.repeat(lefts, every):
            pixels = np.full((96, 400, 3), 128, np.uint8)
            pixels[28:68, left : left + 40] = square
            clip.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "bgr24")))
        clip.mux(stream.encode())
    boxes = [
        [] if number in missed else [CAT | {"box": [left, 28, left + 40, 68]}] for number, left in enumerate(lefts)
    ]
    return [record("v.mp4", *found, frame=every * number, width=400, height=96) for number, found in enumerate(boxes)]


@pytest.mark.parametrize(
    ("lefts", "missed", "every"),
    [
        (range(0, 360, 24), range(4, 9), 1),
        (range(0, 360, 8), range(5, 40), 1),
        ([20] * 22 + [90, 160] + [200] * 22, range(3, 43), 1),
        (range(0, 360, 24), [0, 1, 2, 12, 13, 14], 1),
        (range(0, 360, 70), [2, 3], 10),
    ],
    ids=["short", "long", "uneven", "at the ends", "every"],
)
def test_a_moving_object_stays_hidden_where_the_model_misses_it(blur, lefts, missed, every):
    assert blur(moving_face(lefts, missed, every), every=every).status == 0
    frames = [pixels for _, pixels in played("out/images/v.mp4")]
    contrast = [np.abs(np.diff(pixels.astype(int), axis=1)).max() for pixels in frames]
    assert len(frames) == len(lefts) and max(contrast) < 128


def is_hidden_throughout(path="out/images/v.mp4"):
    return all(np.abs(np.diff(pixels.astype(int), axis=1)).max() < 128 for _, pixels in played(path))


def test_an_object_that_turns_back_within_a_gap_stays_hidden(blur):
    lefts = [round(300 - 0.7 * (number - 20) ** 2) for number in range(41)]
    assert blur(moving_face(lefts, range(4, 37))).status == 0 and is_hidden_throughout()


@pytest.mark.parametrize("turn", [14, 20])
def test_an_object_that_bounces_within_a_gap_stays_hidden(blur, turn):
    lefts = [350 - 12 * abs(number - turn) for number in range(41)]
    assert blur(moving_face(lefts, range(4, 37))).status == 0 and is_hidden_throughout()


@pytest.mark.parametrize(("side", "is_hidden"), [(150, True), (390, False)])
def test_an_object_that_comes_nearer_within_a_gap_stays_hidden(blur, side, is_hidden):
    records = moving_face([100] * 40, range(3, 37))
    for late in records[37:]:
        late["detections"][0]["box"] = [0, 0, side, 96]
    blur(records)
    assert is_hidden_throughout() == is_hidden


@pytest.mark.parametrize(("rate", "track", "is_hidden"), [(25, None, False), (120, None, True), (25, 1, True)])
def test_a_gap_is_measured_in_time_and_has_no_limit_within_a_track(blur, rate, track, is_hidden):
    records = moving_face([100] * 90, range(3, 87))
    for line in records:
        line["time"] = line["frame"] / rate
        for box in line["detections"] if track else ():
            box["track"] = track
    blur(records)
    assert is_hidden_throughout() == is_hidden


def test_a_gap_is_covered_although_the_label_changes(blur):
    records = moving_face([100] * 30, range(3, 27))
    for late in records[27:]:
        late["detections"][0].update(class_id=1, label="fox")
    blur(records)
    assert np.ptp(played("out/images/v.mp4")[15][1][28:68, 100:140]) < 100


def test_unrelated_objects_do_not_blur_the_frames_between_them(blur):
    records = moving_face([0] * 20 + [360] * 20, range(3, 37))
    assert blur(records).status == 0
    assert np.ptp(played("out/images/v.mp4")[20][1][28:68, 360:]) > 200


def half_erased():
    pixels = np.dstack([noise(), np.full((150, 200), 255, np.uint8)])
    pixels[100:, :, 3] = 0
    return pixels


@pytest.mark.parametrize(
    "name",
    ["c.png", "c.webp", "c.tif", "planar.tif", "untagged.tif", "deep.png", "palette.gif", "palette.png", "turned.png"],
)
def test_erased_pixels_stay_erased(blur, name):
    pixels, path = half_erased(), f"in/{name}"
    if name == "planar.tif":
        tifffile.imwrite(path, np.moveaxis(pixels, 2, 0), photometric="rgb", planarconfig="separate", extrasamples=[2])
    elif name == "untagged.tif":
        cv2.imwrite(path, pixels)
    elif name == "deep.png":
        cv2.imwrite(path, pixels.astype(np.uint16) * 257)
    elif name == "palette.png":
        Image.fromarray(pixels).quantize().save(path)
    elif name == "turned.png":
        exif = Image.Exif()
        exif[Base.Orientation] = 6
        Image.fromarray(np.rot90(pixels)).save(path, exif=exif)
    else:
        Image.fromarray(pixels).save(path, lossless=True, exact=True)
    assert blur([record(name, CAT)]).status == 0
    (written,) = Path("out/images").iterdir()
    assert read_image(written)[116:].min() > 245 and read_image(written)[:90, 100:].std() > 30
    found = detpost.Detections.of([CAT["box"]], [0.9], [0])
    with Image.open(path) as image:
        assert np.asarray(detpost.draw(image if name == "c.png" else path, found, blur=True))[100:].min() == 255


def test_erased_pixels_of_a_video_stay_erased(blur):
    with av.open("in/v.mov", "w") as clip:
        stream = clip.add_stream("png", 25, width=200, height=150, pix_fmt="rgba")
        clip.mux([*stream.encode(av.VideoFrame.from_ndarray(half_erased(), "rgba")), *stream.encode()])
    assert blur([record("v.mov", CAT, frame=0)]).status == 0
    assert played("out/images/v.mov.mp4")[0][1][116:].min() > 240


def write_webm(codec):
    """The lower part is erased in the first frame, and the upper part in the second."""
    with av.open("in/v.webm", "w") as clip:
        stream = clip.add_stream(codec, 25, {"auto-alt-ref": "0"}, width=200, height=150, pix_fmt="yuva420p")
        for pixels in (half_erased(), half_erased()[::-1].copy()):
            clip.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgba")))
        clip.mux(stream.encode())
    return [record("v.webm", CAT, frame=number) for number in range(2)]


@pytest.mark.parametrize("codec", ["libvpx", "libvpx-vp9"])
def test_erased_pixels_of_a_webm_stay_erased(blur, cli, codec):
    assert blur(write_webm(codec)).status == 0
    (_, first), (_, second) = played("out/images/v.webm.mp4")
    assert first[116:].min() > 235 and second[:32].min() > 235 and first[:32, 120:].std() > 10
    assert cli("view", "run", "--images", "in", "--portable", "-o", "page.html").status == 0
    previews = [read_image(path) for path in Path("page_files").glob("*.jpg")]
    assert previews and all(max(preview[116:].min(), preview[:32].min()) > 235 for preview in previews)


def test_a_video_whose_transparency_cannot_be_decoded_is_left_out(blur, monkeypatch):
    records = write_webm("libvpx-vp9")
    monkeypatch.setattr(av, "codecs_available", av.codecs_available - {"libvpx-vp9"})
    done = blur(records)
    assert done.status == 1 and "transparency" in done.err and not Path("out/images").exists()


def test_erased_colours_of_a_videos_palette_stay_erased(blur):
    indices = noise()[..., 0] // 2
    indices[100:] += 128
    palette = np.arange(256, dtype=np.uint8)[:, None].repeat(4, axis=1)  # ARGB
    palette[:128, 0], palette[128:, 0] = 255, 0
    with av.open("in/v.mov", "w") as clip:
        stream = clip.add_stream("png", 25, width=200, height=150, pix_fmt="pal8")
        clip.mux([*stream.encode(av.VideoFrame.from_ndarray((indices, palette), "pal8")), *stream.encode()])
    assert blur([record("v.mov", CAT, frame=0)]).status == 0
    assert played("out/images/v.mov.mp4")[0][1][116:].min() > 240


def test_a_fourth_band_hides_nothing_from_the_model_and_one_of_data_nothing_at_all(blur):
    cv2.imwrite("in/untagged.tif", half_erased())
    assert np.array_equal(read_image("in/untagged.tif"), noise())
    tifffile.imwrite("in/infrared.tif", half_erased(), photometric="rgb", extrasamples=["unspecified"])
    assert blur([record("infrared.tif", CAT)]).status == 0
    assert np.array_equal(read_image("out/images/infrared.tif")[100:], noise()[100:, :, ::-1])


def test_every_record_of_an_image_counts(blur):
    assert blur([record("a.png", CAT), record("b.png"), record("a.png", FOX)]).status == 0
    assert is_hidden(read_image("out/images/a.png"), CAT) and is_hidden(read_image("out/images/a.png"), FOX)


def test_only_the_page_that_was_run_is_written(blur):
    page = Image.fromarray(noise())
    page.save("in/c.tif", save_all=True, append_images=[page])
    assert "only that one is written" in blur([record("c.tif", CAT)]).err
    with Image.open("out/images/c.tif") as written:
        assert written.n_frames == 1


def test_a_source_that_cannot_be_verified_is_drawn_but_not_blurred(cli, write_image, model):
    cli(write_image("in/a.png"), "-m", model, "-o", "run")
    shutil.rmtree("run/.detpost")
    assert cli("draw", "run", "--blur", "-o", "share").status == 1 and not files(Path("share"))
    done = cli("draw", "run")
    assert done.status == 0 and "1 source cannot be verified" in done.err


def test_a_run_of_post_is_blurred_until_its_image_changes(cli, write_image, model):
    np.save("a.npy", graphs.yolov8_output())
    cli("post", "a.npy", "-m", model, "--images", write_image("in/a.png"), "-o", "run")
    assert cli("draw", "run", "--blur").status == 0
    write_image("in/a.png", level=3)
    assert cli("draw", "run", "--blur").status == 1


def test_an_unfinished_run_is_refused(blur, cli):
    blur([record("a.png", CAT)])
    Path("run/run.json").write_text('{"format": 1, "finished": false}')
    assert cli("draw", "run", "--images", "in", "--blur", "-o", "new").status == 2 and not Path("new").exists()


def test_another_tools_boxes_are_not_laid_on_a_turned_photo(blur, cli):
    exif = Image.Exif()
    exif[Base.Orientation] = 3
    Image.fromarray(noise()).save("in/c.jpg", exif=exif)
    Path("found.csv").write_text(
        "image,label,score,x1,y1,x2,y2\na.png,cat,0.9,20,10,80,70\nc.jpg,cat,0.9,20,10,80,70\n"
    )
    done = cli("draw", "found.csv", "--images", "in", "--blur", "-o", "out")
    assert (
        done.status == 1 and "c.jpg: it is stored turned" in done.err and list(files(Path("out"))) == ["images/a.png"]
    )


def test_sharp_images_and_blurred_ones_never_share_a_folder(blur, cli, model):
    blur([record("a.png", CAT)])
    before = files(Path("out"))
    for command in (
        ("draw", "run", "--images", "in", "-o", "out"),
        ("draw", "run", "--images", "in", "-o", "out/more", "--overwrite"),
        ("view", "run", "--images", "in", "-o", "out/page.html"),
        ("in", "-m", model, "-o", "out/run"),
    ):
        done = cli(*command)
        assert done.status == 2 and "holds blurred images" in done.err and files(Path("out")) == before
    cli("view", "run", "--images", "in", "-o", "share/page.html")
    for out in ("share", "in"):
        assert "would stay unblurred" in cli("draw", "run", "--images", "in", "--blur", "-o", out).err


def test_a_guessed_box_format_is_refused_until_it_is_stated(blur, cli):
    Path("found.csv").write_text("image,label,score,x,y,w,h\na.png,cat,0.9,50,40,60,60\n")
    command = "draw", "found.csv", "--images", "in", "--blur", "-o", "out"
    done = cli(*command)
    assert done.status == 2 and "--box-format" in done.err and not Path("out").exists()
    assert cli(*command, "--box-format", "cxcywh").status == 0 and is_hidden(read_image("out/images/a.png"), CAT)


def test_a_page_with_sharp_images_never_lies_among_blurred_ones(blur, cli):
    blur([record("a.png", CAT)])
    assert "would be sharp" in cli("diff", "run", "run", "--html", "out/diff.html").err
    cli("diff", "run", "run", "--html", "diff.html")
    shutil.move("diff.html", "out")
    assert "such as diff.html" in blur([record("a.png", CAT)]).err


@pytest.mark.parametrize(
    "name",
    [
        "preview/.detpost/.0.detpost-partial",
        ".page.detpost-partial",
        ".detpost/aside/0123.image",
        "preview/.detpost-drawing/v.mp4",
        ".thumbnails/a.png",
    ],
)
def test_a_sharp_image_in_a_hidden_place_stops_the_blur(blur, name):
    path = Path("out", name)
    path.parent.mkdir(parents=True)
    shutil.copy("in/a.png", path)
    done = blur([record("a.png", CAT)])
    assert done.status == 2 and name in done.err and path.exists()
    path.unlink()
    assert blur([record("a.png", CAT)]).status == 0
