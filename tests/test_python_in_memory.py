"""The Python functions on images and results that are held in memory."""

import io
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from PIL import Image

import detpost
from detpost.media.given import held, to_pixels
from tests import graphs
from tests.clips import make_clip

DOG = [16, 24, 48, 64]
GREY = np.full((96, 128), 200, np.uint8)


@pytest.fixture
def detector(cli, model):
    with detpost.Detector(model) as loaded:
        yield loaded


def turned_jpeg():
    exif = Image.Exif()
    exif[0x112] = 6
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (32, 48, 3), np.uint8)).save(file, "JPEG", exif=exif)
    return file


@pytest.mark.parametrize("form", [io.BytesIO.getvalue, io.BytesIO.getbuffer, lambda file: file])
def test_encoded_images_are_read_as_their_files(tmp_path, form):
    (tmp_path / "a.jpg").write_bytes(turned_jpeg().getvalue())
    pixels = to_pixels(held(form(turned_jpeg())))
    assert pixels.shape == (48, 32, 3) and np.array_equal(pixels, to_pixels(tmp_path / "a.jpg"))


@pytest.mark.parametrize("image", [GREY, GREY[..., None], GREY.astype(np.uint16) * 257, np.asfortranarray(GREY)])
def test_a_grey_array_is_its_colour_form(detector, image):
    assert np.array_equal(to_pixels(image), np.dstack([GREY] * 3)) and detector(image).boxes[0].tolist() == DOG


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (io.StringIO("a"), 'mode "rb"'),
        (None, "found NoneType"),
        (GREY.astype(np.float32), "found float32"),
        (np.zeros((3, 96, 128), np.uint8), r"found uint8 \(3, 96, 128\)"),
        (b"", "empty"),
    ],
)
def test_what_is_no_image_is_refused_by_name(detector, image, message):
    with pytest.raises(detpost.DetpostError, match=message):
        detector(image)


@pytest.mark.parametrize("tile", [None, 64])
def test_options_of_one_call_equal_those_of_a_detector(cli, tmp_path, tile):
    model = graphs.yolov8_model(tmp_path / "weak.onnx", [*graphs.PLANTED, ((26, 20, 34, 40), 0, 0.05)])
    choices = [{}, {"conf": 0.01}, {"conf": 0.7}, {"classes": "fox"}, {"conf": {"cat": 0.01}, "classes": [0, 1]}]
    expected = [detpost.Detector(model, tile=tile, **options)(GREY).to_dict() for options in choices]
    assert len(set(map(json.dumps, expected))) == len(choices)
    with detpost.Detector(model, tile=tile) as detector, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda options: detector(GREY, **options).to_dict(), choices * 8)) == expected * 8


def test_a_class_threshold_of_one_call_keeps_the_detectors_for_the_others(cli, model):
    assert detpost.Detector(model, conf=0.7)(GREY, conf={"cat": 0.1}).labels == ["dog"]


def test_filter(detector, caplog):
    found = detector(GREY)
    assert found.filter(classes="fox").labels == found.filter(region=(64, 0, 128, 96)).labels == ["fox"]
    assert found.filter(conf=0.6).labels == found.filter(conf={"fox": 0.8}).labels == ["dog"]
    assert len(found.filter(classes=["fox", 0], conf=0.7)) == 0 and len(found.filter()) == 2
    with pytest.raises(detpost.UsageError, match="did you mean 'dog'"):
        found.filter(classes="dogs")
    caplog.clear()
    found.filter(conf=0.1)
    assert "no box under 0.25" in caplog.text
    with pytest.raises(detpost.UsageError, match="did not look for"):
        detector(GREY, classes="dog").filter(classes="fox")


def test_detections_do_not_follow_the_callers_buffers():
    boxes, scores, ids, names = np.array([DOG], float), np.array([0.5]), np.array([1]), {1: "dog"}
    found = detpost.Detections.of(boxes, scores, ids, names).with_tracks(ids)
    moved = found.with_boxes(boxes)
    boxes[:], scores[:], ids[:], names[1] = 0, 0, 0, "cat"
    assert found.boxes.tolist() == moved.boxes.tolist() == [DOG]
    assert (found.scores.tolist(), found.labels, found.track_ids.tolist()) == ([0.5], ["dog"], [1])


@pytest.mark.parametrize(("chosen", "code"), [({"classes": "dog"}, "not-searched"), ({"conf": 0.6}, "under-floor")])
def test_a_filter_does_not_make_a_gate_easier(detector, chosen, code):
    whole = {"a.png": detector(GREY)}
    filtered = {"a.png": whole["a.png"].filter(**chosen)}
    changes = detpost.compare(filtered, whole, max_lost=0, conf=0.25)
    assert not changes.passed and [gap["code"] for gap in changes.to_dict()["gaps"]] == [code]
    assert detpost.compare(filtered, filtered, max_lost=0).passed


def test_a_stored_record_is_filtered_by_a_class_that_it_lacks(detector, model, write_image):
    record = detpost.detect(write_image(), model).records[0]
    assert len(record.detections.filter(classes="cat")) == 0


def test_to_dict_is_the_records_form_and_to_table_the_runs(detector, model, write_image):
    run = detpost.detect(write_image(), model, out="run")
    found = detector("a.png")
    assert found.to_dict() | {"image": "a.png", "below": []} == json.loads(Path("run/detections.jsonl").read_text())
    table = found.to_table()
    assert list(table) == ["label", "class_id", "score", "left", "top", "right", "bottom"]
    assert all(column == pytest.approx(run.to_table()[name]) for name, column in table.items())
    assert found[:0].to_table() == {name: [] for name in table}


def test_a_round_trip_through_supervisions_fields(detector):
    masks = np.zeros((2, 96, 128), bool)
    masks[0, 30:60, 20:40] = masks[1, 95, 127] = True
    fields = detector(GREY).with_tracks([4, 7]).to_supervision() | {"mask": masks}
    found = detpost.Detections.from_supervision(SimpleNamespace(**fields))
    assert (found.labels, found.track_ids.tolist(), found.boxes[0].tolist()) == (["dog", "fox"], [4, 7], DOG)
    assert np.array_equal(found.to_supervision()["mask"], masks)
    bare = SimpleNamespace(xyxy=fields["xyxy"], confidence=None, class_id=None, mask=None, tracker_id=None, data={})
    assert detpost.Detections.from_supervision(bare).scores.tolist() == [1, 1]


def test_drawing_on_a_pil_image_keeps_its_colours(detector):
    image = Image.new("RGB", (128, 96), (250, 10, 20))
    found = detector(image)
    drawn = detpost.draw(image, found)
    assert isinstance(drawn, Image.Image) and drawn.getpixel((0, 95)) == (250, 10, 20)
    assert np.array_equal(np.asarray(drawn)[..., ::-1], detpost.draw(np.asarray(image)[..., ::-1], found))
    assert image.getcolors() == [(128 * 96, (250, 10, 20))]


def test_blurring_bytes_hides_what_transparency_hid(detector):
    erased = cv2.imencode(".png", np.zeros((96, 128, 4), np.uint8))[1].tobytes()
    assert detpost.draw(erased, detector(erased), blur=True).min() > 240


def threads():
    """The threads of streams. Those of GPUs, which other tests leave, have other names."""
    return [thread for thread in threading.enumerate() if thread.name.startswith("detpost_")]


def test_a_stream_is_lazy_keeps_each_frame_and_ends_with_its_loop(detector):
    taken, released = [], []

    def camera():
        buffer = np.empty((96, 128, 3), np.uint8)
        try:
            for number in count():
                buffer[:] = number
                taken.append(threading.current_thread())
                yield buffer
        finally:
            released.append(True)

    stream = detector.stream(camera(), conf=0.7)
    assert not taken
    results = list(islice(stream, 5))
    assert [(frame.max(), found.labels) for frame, found in results] == [(number, ["dog"]) for number in range(5)]
    del stream
    assert released and not threads() and len(taken) < 12 and set(taken) == {threading.current_thread()}


def test_a_stream_of_a_video_equals_its_run(detector, model):
    make_clip("clip.mp4", 7)
    results = list(detector.stream("clip.mp4"))
    assert [frame.shape for frame, _ in results] == [(48, 64, 3)] * 7
    assert detpost.detect("clip.mp4", model).to_table()["left"] == [
        left for _, found in results for left in found.to_table()["left"]
    ]


def test_a_stream_raises_each_error_in_its_turn(cli, tmp_path, write_image):
    def failing():
        yield from [GREY] * 5
        raise OSError("unplugged")

    for name in "abcde":
        write_image(f"photos/{name}.png")
    Path("photos/f.png").write_text("no image")
    detector = detpost.Detector(graphs.yolov8_model(tmp_path / "free.onnx", shape=("n", 3, 64, 64)), batch=3)
    for source, message in (("photos", r"f\.png"), (failing(), "unplugged"), ([GREY] * 5 + [None], "NoneType")):
        results = []
        with pytest.raises((detpost.DetpostError, OSError), match=message):
            for result in detector.stream(source):
                results.append(result)
        assert len(results) == 5 and not threads()


@pytest.fixture
def results(detector, model, write_image):
    """A run, and the same results in memory."""
    paths = [write_image("photos/a.png"), write_image("photos/sub/b.png")]
    return detpost.detect("photos", model, out="run"), dict(detector.stream(paths))


@pytest.mark.parametrize("to", ["coco", "yolo", "csv", "cvat"])
def test_results_in_memory_export_as_their_run(results, to):
    def written(source, out):
        detpost.export(source, to, f"{out}/labels")
        return {file.relative_to(out): file.read_bytes() for file in Path(out).rglob("[!.]*") if file.is_file()}

    assert written(results[1], "from memory") == written(results[0], "from the run") != {}


def test_results_in_memory_are_compared_and_scored_as_their_run(results):
    run, found = results
    assert detpost.compare(run, found).same and detpost.compare(found, found).same
    by_name = {path.name: boxes.filter(classes="dog") for path, boxes in found.items()}
    assert "different: 2 lost\n" in str(detpost.compare(found, by_name))
    assert detpost.evaluate(found, truth=run).coco == detpost.evaluate(run, truth=found).coco
    assert detpost.evaluate([found, by_name], run).runs[1].coco["AP"] == pytest.approx(0.5)


def test_results_in_memory_know_what_was_not_looked_for(results, detector):
    run, found = results
    with pytest.raises(detpost.UsageError, match="floor"):
        detpost.evaluate(found, run, conf=0.1)
    with pytest.raises(detpost.UsageError, match="did not look for fox"):
        detpost.export({"a.png": detector(GREY, classes="dog")}, "yolo", "labels", classes="fox")
    with pytest.raises(detpost.UsageError, match=r"found list for 'a\.png'"):
        detpost.compare(run, {"a.png": []})


def test_results_without_a_size_take_their_files(write_image, tmp_path):
    found = detpost.Detections.of([[0, 0, 64, 24]], [0.9], [0], {0: "dog"})
    detpost.export({write_image("a.jpg", size=(128, 96)): found}, "yolo", tmp_path / "out")
    assert list(map(float, (tmp_path / "out/labels/a.txt").read_text().split())) == [0, 0.25, 0.125, 0.5, 0.25]


def test_detections_print_as_a_table():
    found = detpost.Detections.of([[0, 0, 64, 24]], [0.9], [0], {0: "dog"})
    assert str(found) == "label  score  left  top  right  bottom\ndog    0.900   0.0  0.0   64.0    24.0"
    assert str(found[:0]) == "(no detections)"


@pytest.mark.parametrize(
    ("options", "threads", "lanes"),
    [({}, 4, 4), ({"workers": 1}, 4, 1), ({"workers": 2}, 2, 2), ({"memory_limit": "1GiB"}, 4, 1)],
)
def test_one_call_may_use_all_cores_and_a_stream_overlaps_its_inferences(model, monkeypatch, options, threads, lanes):
    for module in ("detpost.detector.choices", "detpost.runtime.plan"):
        monkeypatch.setattr(f"{module}.usable_cores", lambda: 4)
    with detpost.Detector(model, device="cpu", **options) as detector:
        plan = detector.deployment.plan
    assert (plan.threads, plan.lanes, plan.shares_cores) == (threads, lanes, not options)
    assert plan.with_one_lane().threads == 4
