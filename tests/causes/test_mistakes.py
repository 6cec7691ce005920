"""Scripts with the mistakes that public ones have, written here with nothing of detpost."""

import json
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import pytest

import detpost
from detpost.causes import table
from tests.causes.test_port import seeing_model

SIDE = 64


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("scripts"), np.random.default_rng(1)
    seeing_model(folder / "m.onnx")
    (folder / "photos").mkdir()
    for number in range(4):
        blocks = rng.integers(0, 256, (6, 6, 3), np.uint8)
        size = (320, 200 + 20 * number)[:: 1 if number % 2 else -1]
        cv2.imwrite(str(folder / f"photos/{number}.png"), cv2.resize(blocks, size, interpolation=cv2.INTER_NEAREST))
    for name, resize in (("letterboxed", "letterbox"), ("stretched", "stretch")):
        detpost.detect(folder / "photos", model=folder / "m.onnx", out=folder / name, no_images=True, resize=resize)
    return folder


def area(box):
    return (box[2] - box[0]) * (box[3] - box[1])


def shared(a, b, least=0):
    return max(least, min(a[2], b[2]) - max(a[0], b[0])) * max(least, min(a[3], b[3]) - max(a[1], b[1]))


def iou(a, b, least=0):
    return shared(a, b, least) / (area(a) + area(b) - shared(a, b, least))


def script(folder, resize=lambda image: cv2.resize(image, (SIDE, SIDE)), conf=0.25, overlap=iou, order=-1, keep=None):
    """Stretch, and write rows of [left, top, right, bottom, class, score]."""
    session, results = onnxruntime.InferenceSession(folder / "m.onnx", providers=["CPUExecutionProvider"]), {}
    for path in sorted((folder / "photos").iterdir()):
        image = cv2.imread(str(path))
        blob = cv2.dnn.blobFromImage(resize(image), 1 / 255, swapRB=True)
        x, y = image.shape[1] / SIDE, image.shape[0] / SIDE
        rows = [
            [
                (cx - w / 2) * x,
                (cy - h / 2) * y,
                (cx + w / 2) * x,
                (cy + h / 2) * y,
                int(np.argmax(scores)),
                max(scores),
            ]
            for cx, cy, w, h, *scores in session.run(None, {"images": blob})[0][0].T.tolist()
            if max(scores) > conf
        ]
        kept = []
        for row in sorted(rows, key=lambda row: order * row[5]):
            if all(row[4] != other[4] or overlap(other, row) <= 0.45 for other in kept):
                kept.append(row)
        results[path.name] = kept[:keep]
    path = folder / "script.json"
    path.write_text(json.dumps(results))
    return path


def explained(folder, reference, results):
    return detpost.compare(folder / reference, results, images=folder / "photos", explain=True, model=folder / "m.onnx")


def causes_of(diff):
    return [(cause["kind"], cause["proven"]) for cause in diff.to_dict()["causes"]]


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ({"overlap": lambda a, b: iou(a, b, -np.inf)}, "does not clamp"),
        ({"overlap": lambda a, b: shared(a, b) / min(area(a), area(b))}, "smaller box's area"),
        ({"order": 1}, "lets the weaker box win"),
        ({"order": 0}, "in the model's order"),
        ({"keep": 1}, "keeps up to 1 box"),
    ],
)
def test_a_mistake_in_a_hand_written_nms_is_named(folder, mistake, words):
    (cause,) = explained(folder, "stretched", script(folder, **mistake)).to_dict()["causes"]
    assert cause["kind"] == "nms" and words in cause["detail"] and cause["proven"]


def test_an_nms_that_is_not_in_the_table_proves_no_other(folder):
    def near(a, b):
        return float(np.hypot(a[0] - b[0], a[1] - b[1]) < 70)

    assert not any(proven for _, proven in causes_of(explained(folder, "stretched", script(folder, overlap=near))))


def test_a_higher_threshold_is_a_cause_and_its_boxes_are_not_lost(folder):
    results = script(folder, conf=0.4)
    plain = detpost.compare(folder / "stretched", results, images=folder / "photos")
    assert causes_of(plain) == [("threshold", False)] and plain.to_dict()["lost"] == 0 and not plain.passed
    replayed = explained(folder, "letterboxed", results)
    assert causes_of(replayed) == [("resize", True), ("threshold", True)]
    assert str(replayed).startswith("B is reproduced by `--resize stretch --conf 0.4`")


def rewritten(path, row_of):
    results = json.loads(path.read_text())
    path.write_text(json.dumps({name: list(map(row_of, rows)) for name, rows in results.items()}))
    return path


def keep_rows(monkeypatch, *keys):
    """Shorten the search."""
    rows = [row for row in table.CAUSES if set(getattr(row, "keys", ())) & set(keys)]
    monkeypatch.setattr(table, "CAUSES", tuple(rows))


@pytest.mark.parametrize("conf", [0.15, 0.4])
def test_the_threshold_of_a_script_without_scores_is_found(folder, monkeypatch, conf):
    keep_rows(monkeypatch, "conf", "resize", "max_det", "iou", "agnostic")
    results = rewritten(script(folder, conf=conf), lambda row: {"box": row[:4], "class": row[4]})
    (cause,) = explained(folder, "stretched", results).to_dict()["causes"]
    assert (cause["kind"], cause["proven"], cause["flags"]) == (
        "threshold",
        True,
        ["--resize", "stretch", "--conf", str(conf)],
    )


def test_scores_of_two_decimals_prove_no_interpolation(folder, monkeypatch):
    keep_rows(monkeypatch, "interpolation")
    results = script(folder, lambda image: cv2.resize(image, (SIDE, SIDE), interpolation=cv2.INTER_AREA))
    results = rewritten(results, lambda row: [*row[:5], round(row[5], 2)])
    (cause,) = explained(folder, "stretched", results).to_dict()["causes"]
    assert "interpolates" in cause["detail"] and cause["likely"]


def test_a_centre_crop_that_is_scaled_back_as_a_stretch(folder):
    def cover(image):
        side = min(image.shape[:2])
        top, left = (np.subtract(image.shape[:2], side) // 2).tolist()
        return cv2.resize(image[top : top + side, left : left + side], (SIDE, SIDE))

    (cause,) = explained(folder, "letterboxed", script(folder, cover)).to_dict()["causes"]
    assert "only the middle of the image, and scales the boxes back as if" in cause["detail"] and cause["proven"]


def test_an_unknown_resampler_leaves_the_stretch_named_and_no_filter_proven(folder):
    def blurred(image):
        return cv2.resize(cv2.GaussianBlur(image, (0, 0), 4), (SIDE, SIDE))

    result = explained(folder, "letterboxed", script(folder, blurred)).to_dict()
    assert "uses a stretch" in result["causes"][0]["detail"]
    assert all(cause["proven"] != cause["likely"] for cause in result["causes"])
    assert not any(cause["proven"] and "interpolates" in cause["detail"] for cause in result["causes"])


def padding(size):
    return np.tile((size.max() - size) / 2, 2)


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        (lambda box, size: box * np.tile(size[0] / size, 2), "by the width's factor in both axes"),
        (lambda box, size: box * size[1] / size.max(), "letterboxed, but scaled back by the height's factor"),
        (lambda box, size: box + padding(size) - padding(size)[::-1], "other axis's padding"),
        (lambda box, size: box + padding(size) * [0, 0, 1, 1], "top left corner only"),
        (lambda box, size: np.minimum(box, np.tile(size[::-1], 2)), "clipped with width and height swapped"),
        (lambda box, size: box * np.tile(size[::-1] / size, 2), "width and height swapped"),
        (lambda box, size: box + np.tile(box[2:] - box[:2], 2) * [-0.1, -0.1, 0.1, 0.1], "1.2 times as large"),
        (lambda box, size: (box + padding(size)) * 300 / size.max(), "letterboxed input (300x300)"),
        (lambda box, size: box * (SIDE / size.max()) ** 2, "multiplied by the resize's factor"),
    ],
)
def test_a_mapping_that_depends_on_each_image_s_shape_is_named(folder, tmp_path, wrong, words):
    results = {}
    for record in map(json.loads, Path(folder, "stretched/detections.jsonl").read_text().splitlines()):
        size = np.array([record["width"], record["height"]])
        boxes = [(wrong(np.array(found["box"]), size), found) for found in record["detections"]]
        results[record["image"]] = [[*box, found["score"], found["class_id"]] for box, found in boxes]
    (tmp_path / "b.json").write_text(json.dumps(results))
    (cause,) = detpost.compare(folder / "stretched", tmp_path / "b.json").to_dict()["causes"]
    assert words in cause["detail"]
