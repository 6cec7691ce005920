import json
import subprocess
import sys
from itertools import pairwise

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper

import detpost
from detpost.core.candidates import Selection
from detpost.core.detections import Detections
from detpost.detector.tiling import merge, windows
from detpost.drawing.draw import draw
from tests import graphs


def seen_in(window, objects, scores):
    """What a flawless detector finds in a window: the visible part of every object, unless it is a sliver."""
    boxes = np.clip(np.float32(objects), np.tile(window[:2], 2), np.tile(window[2:], 2)) - np.tile(window[:2], 2)
    visible = (boxes[:, 2:] - boxes[:, :2] >= 4).all(axis=1)
    return Detections.of(boxes, scores, np.zeros(len(boxes)))[visible]


def merged(objects, overlap=0.2, whole_pass=False, size=(1000, 700), selection=None):
    places = windows(size, (320, 320), overlap)
    parts = [seen_in(window, objects, np.full(len(objects), 0.9)) for window in places]
    return merge([parts[0] if whole_pass else parts[0][:0], *parts[1:]], places, selection or Selection())


@given(st.integers(1, 3000), st.integers(1, 3000), st.sampled_from([0, 0.2, 0.5]))
def test_tiles_cover_the_image_with_at_least_the_overlap(width, height, overlap):
    whole, *tiles = windows((width, height), (320, 256), overlap)
    assert whole == (0, 0, width, height) and bool(tiles) == (width > 320 or height > 256)
    for axis, side in enumerate((320, 256)) if tiles else ():
        spans = sorted({(tile[axis], tile[axis + 2]) for tile in tiles})
        assert (spans[0][0], spans[-1][1]) == (0, whole[axis + 2])
        assert all(one[1] - other[0] >= side * overlap - 1 for one, other in pairwise(spans))


@pytest.mark.parametrize("whole_pass", [False, True])
def test_one_object_on_a_seam_and_two_neighbours_give_three_boxes(whole_pass):
    objects = [[180, 40, 420, 100], [440, 150, 500, 260], [490, 150, 560, 260]]
    assert merged(objects, whole_pass=whole_pass).boxes.tolist() == objects


@settings(max_examples=150)
@given(st.integers(0, 10**6), st.sampled_from([0, 0.2, 0.4]), st.booleans())
def test_objects_of_any_size_come_out_once(seed, overlap, whole_pass):
    rng = np.random.default_rng(seed)
    xs, ys = (np.sort(rng.choice(np.arange(0, side + 1, 50), 4, replace=False)) for side in (1000, 700))
    objects = [[xs[x] + 3, ys[y] + 3, xs[x + 1] - 8, ys[y + 1] - 8] for x in range(3) for y in range(3)]
    found = merged(objects, overlap, whole_pass, size=(960 if not overlap else 1000, 700))
    expected = np.minimum(objects, [960 if not overlap else 1000, 700] * 2)
    expected = expected[expected[:, 2] - expected[:, 0] >= 4]
    assert len(found) == len(expected)
    assert np.abs(found.boxes[:, None] - expected).max(axis=2).min(axis=0).max() <= 4


def test_a_box_under_the_threshold_changes_no_box_above_it():
    places = windows((500, 320), (320, 320), 0.2)
    pieces = [Detections.of([[100, 50, 320, 90]], [0.8], [0]), Detections.of([[0, 50, 220, 90]], [0.7], [0])]
    results = [
        merge([Detections.of([[90, 45, 410, 95]], [0.15], [0])[:count], *pieces], places, Selection(floor=0.1))
        for count in (0, 1)
    ]
    assert [one.boxes.tolist() for one in results] == [[[100, 50, 400, 90]]] * 2


def merged_rows(*rows):
    """Merge (window, box in the image's pixels, score, class) of a 1000x700 image that the whole pass shrinks by 2."""
    places = windows((1000, 700), (320, 320), 0.2)
    parts = []
    for number, window in enumerate(places):
        own = np.float32([(*box, score, class_id) for at, box, score, class_id in rows if at == number]).reshape(-1, 6)
        parts.append(Detections.of(own[:, :4] - np.tile(window[:2], 2), own[:, 4], own[:, 5]))
    found = merge(parts, places, Selection(floor=0.1), blur=2)
    return found.boxes[found.scores > 0.25].tolist()


LARGE = [20, 20, 900, 650]


@pytest.mark.parametrize(
    ("box", "score", "class_id", "stays"),
    [
        ([200, 200, 320, 320], 0.95, 0, False),  # a piece that fills too little of its tile to be linked
        ([200, 200, 320, 320], 0.6, 1, False),  # a piece that is taken for something else
        ([60, 60, 180, 200], 0.6, 0, False),  # a limb that is taken for the whole
        ([60, 60, 180, 200], 0.6, 1, True),  # something else in front of it
        ([60, 60, 100, 100], 0.6, 0, True),  # too small for the whole pass
        ([290, 60, 320, 100], 0.6, 1, True),  # and on a seam
        ([200, 200, 320, 320], 0.95, 1, True),  # surer than the whole pass
    ],
)
def test_an_object_that_spans_many_tiles_is_one_box_and_hides_no_other(box, score, class_id, stays):
    assert merged_rows((0, LARGE, 0.8, 0), (1, box, score, class_id)) == [LARGE, box][: 1 + stays]


def test_a_box_in_another_stays_if_the_whole_pass_sees_it_or_the_other_is_faint():
    inner, piece = [200, 200, 400, 400], [200, 200, 320, 320]
    assert merged_rows((0, LARGE, 0.8, 0), (0, inner, 0.5, 0), (1, piece, 0.6, 0)) == [LARGE, inner]
    assert merged_rows((0, LARGE, 0.2, 0), (1, piece, 0.3, 0)) == [piece]
    assert merged_rows((0, LARGE, 0.3, 0), (1, piece, 0.9, 0)) == [LARGE, piece]


def test_the_cap_holds_for_the_whole_image_and_is_told():
    found = merged([[x, 10, x + 20, 30] for x in range(0, 900, 100)], selection=Selection(max_det=5))
    assert (len(found), found.capped) == (5, True)


@pytest.fixture
def colour_model(tmp_path):
    """Finds the bounds of what is fully red, green or blue, as one box a class."""
    node, steps = helper.make_node, np.arange(64, dtype=np.float32)
    nodes = [node("Greater", ["images", "bright"], ["lit"]), node("Cast", ["lit"], ["mask"], to=1)]
    for axis, name in ((2, "x"), (3, "y")):
        nodes.append(node("ReduceMax", ["mask"], [name], axes=[axis], keepdims=0))
        for ramp in ("up", "down"):
            nodes.append(node("Mul", [name, ramp], [f"{name} {ramp} all"]))
            nodes.append(node("ReduceMax", [f"{name} {ramp} all"], [f"{name} {ramp}"], axes=[2]))
        nodes.append(node("Sub", ["side", f"{name} down"], [f"{name} start"]))
    nodes += [
        node("Concat", ["x start", "y start", "x up", "y up"], ["bounds"], axis=2),
        node("ReduceMax", ["x"], ["present"], axes=[2]),
        node("Mul", ["bounds", "present"], ["boxes"]),
        node("Mul", ["present", "diagonal"], ["scores"]),
    ]
    constants = {"bright": np.float32(0.99), "up": steps + 1, "down": 64 - steps, "side": np.float32(64)}
    outputs = [graphs.port("boxes", "float32", ["batch", 3, 4]), graphs.port("scores", "float32", ["batch", 3, 3])]
    inputs = [graphs.port("images", "float32", ["batch", 3, 64, 64])]
    return graphs.save(
        tmp_path / "colour.onnx", nodes, inputs, outputs, constants | {"diagonal": np.eye(3, dtype="f") * 0.9}
    )


@pytest.fixture
def large(tmp_path):
    pixels = np.zeros((400, 600, 3), np.uint8)
    pixels[100:104, 30:230, 2] = pixels[300:303, 500:503, 1] = 255
    cv2.imwrite(str(tmp_path / "large.png"), pixels)
    return pixels


def test_tiles_find_what_shrinking_loses_whatever_the_workers(cli, colour_model, large):
    job = "large.png", "-m", colour_model, "--layout", "boxes-scores"
    assert "0: 90%" not in cli(*job).out
    boxes = (
        "0: 90%  (left: 30  right: 230  top: 100  bottom: 104)\n1: 90%  (left: 500  right: 503  top: 300  bottom: 303)"
    )
    for flags in (["--tile"], ["--tile", 64, "--workers", 3, "--batch", 4], ["--workers", 1, "--tile"]):
        assert cli(*flags, *job).out == f"== large.png 600x400\n{boxes}\n"
    cli(*job, "-o", "out")
    assert "tile was" in cli(*job, "-o", "out", "--tile").err
    assert "at least 32" in cli(*job, "--tile", 5).err


@pytest.mark.emulated
def test_several_cards_share_the_work(emulated_gpu, colour_model, large, monkeypatch):
    with detpost.Detector(colour_model, layout="boxes-scores", device="cuda:0,1", tile=True) as detector:
        emulated_gpu.launches.clear()
        assert detector(large).boxes.tolist() == [[30, 100, 230, 104], [500, 300, 503, 303]]
        assert emulated_gpu.launches.keys() == {0, 1}
        assert detector.describe()["devices"]["device"] == "cuda:0,cuda:1"


def test_the_mosaics_reach_their_ap(cli, corpus, tmp_path):
    subprocess.run([sys.executable, corpus.parent / "tools/mosaic.py", tmp_path], check=True)
    cli("images", "-m", corpus / "models/yolov8n-fp32.onnx", "--tile", "--floor", 0.25, "--no-images", "-o", "run")
    assert json.loads(cli("eval", "run", "--truth", "instances.json", "--json").out)["coco"]["AP"] >= 0.30


def test_many_small_boxes_on_a_large_image_get_finer_lines():
    pixels, boxes = np.full((2400, 3000, 3), 200, np.uint8), [[x, 500, x + 80, 580] for x in range(100, 2500, 200)]
    drawn = (draw(pixels, Detections.of(boxes[:count], [0.9] * count, [0] * count)) for count in (3, 12))
    few, many = (int((image[540, 90:140] != 200).any(axis=1).sum()) for image in drawn)
    assert (few, many) == (8, 3)
