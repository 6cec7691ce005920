"""Shapes go out in each format, and come back through the readers."""

import json

import numpy as np
import pytest
from pycocotools.coco import COCO

from detpost.shapes.masks import Patch, counts_from_patch
from tests.formats.loading import load_results, load_truth
from tests.formats.test_shapes import BLOCK, DIAMOND, HEIGHT, WIDTH, found_in
from tests.formats.test_truth import made

POINTS = [[45.5, 25.25, 0.9], [70, 30, 0.2], [-3, 35, 0.8]]


def mask_of(pixels):
    return {"mask": {"size": [HEIGHT, WIDTH], "counts": counts_from_patch(Patch(0, 0, pixels), (WIDTH, HEIGHT))}}


@pytest.fixture
def export(cli, tmp_path):
    def call(shape, *options):
        box = {"box": [30, 10, 90, 70], "class_id": 0, "label": "small car", "score": 0.75} | shape
        record = {"image": "a.jpg", "width": WIDTH, "height": HEIGHT, "detections": [box], "below": []}
        made(tmp_path, {"run.jsonl": record, "photos/a.jpg": None})
        done = cli("export", "run.jsonl", "-o", "out", "--to", *options)
        done.found = None if done.status else found_in(tmp_path / "out", images=tmp_path / "photos")
        return done

    return call


@pytest.mark.parametrize("to", [["coco"], ["coco", "--dataset"], ["yolo"], ["yolo", "--scores"]])
@pytest.mark.parametrize("pixels", [BLOCK, np.tri(HEIGHT, WIDTH, dtype=bool), np.pad([[True]], ((5, 94), (9, 190)))])
def test_a_mask_comes_back_to_the_pixel(export, to, pixels):
    assert (export(mask_of(pixels), *to, "--shapes").found.masks[0] == pixels).all()


def test_what_yolo_loses_of_a_mask_is_told(export):
    pixels = BLOCK.copy()
    pixels[25:30, 50:60], pixels[20:41, 90:95] = False, True
    done = export(mask_of(pixels), "yolo", "--shapes")
    assert "1 object with holes or several parts" in done.err
    back = done.found.masks[0]
    assert back[pixels].all() and back[25:30, 50:60].mean() < 0.2 and (back & ~pixels).sum() < 20  # thin lines


@pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")  # inside pycocotools
def test_pycocotools_reads_the_masks(export, tmp_path):
    export(mask_of(BLOCK), "coco", "--dataset", "--shapes")
    dataset = COCO(tmp_path / "out")
    assert (dataset.annToMask(dataset.anns[1]) == BLOCK).all() and dataset.anns[1]["area"] == BLOCK.sum()


@pytest.mark.parametrize(
    ("to", "expected"),
    [
        (["coco"], POINTS),
        (["yolo", "--scores"], POINTS),
        (["coco", "--dataset"], [[45.5, 25.25, 1], [0, 0, 0], [-3, 35, 1]]),
        (["yolo"], [[45.5, 25.25, 1], [0, 0, 0], [0, 0, 0]]),
    ],
)
def test_keypoints_come_back(export, to, expected):
    found = export({"keypoints": POINTS}, *to, "--shapes").found
    assert found.keypoints[0] == pytest.approx(np.array(expected), abs=1e-3)
    assert found.boxes[0] == pytest.approx([30, 10, 90, 70])


@pytest.mark.parametrize("to", [["coco"], ["coco", "--dataset"], ["yolo"], ["dota"], ["dota", "--scores"]])
def test_rotated_boxes_need_no_flag(export, to):
    corners = export({"rotated": DIAMOND}, *to).found.rotated[0]
    assert sorted(corners.round(2).tolist()) == sorted(DIAMOND)


def test_dotas_lines(export, tmp_path):
    export({}, "dota")
    assert (tmp_path / "out/labelTxt/a.txt").read_text() == "30.0 10.0 90.0 10.0 90.0 70.0 30.0 70.0 small-car 0\n"
    assert load_truth(tmp_path / "out").records[0].image == "a"
    export({"rotated": DIAMOND}, "dota", "--scores")
    assert (tmp_path / "out/Task1_small-car.txt").read_text() == "a 0.75 50.0 10.0 90.0 50.0 70.0 70.0 30.0 30.0\n"


@pytest.mark.parametrize("shape", [mask_of(BLOCK), {"keypoints": POINTS}])
@pytest.mark.parametrize("to", ["coco", "yolo"])
def test_masks_and_keypoints_need_the_flag(export, shape, to):
    done = export(shape, to)
    assert done.found.shapes == {} and "--shapes writes them" in done.err


def test_another_tools_rotated_boxes_stay_upright_without_the_flag(cli, tmp_path):
    entry = {"image_id": 1, "category_id": 1, "score": 0.5, "bbox": [30, 10, 60, 60]}
    made(tmp_path, {"in.json": [entry | {"rotated": DIAMOND}]})
    cli("export", "in.json", "--to", "coco", "-o", "plain.json")
    cli("export", "in.json", "--to", "coco", "-o", "turned.json", "--shapes")
    assert json.loads((tmp_path / "plain.json").read_text()) == [entry]
    assert load_results(tmp_path / "turned.json").records[0].detections.rotated is not None


def test_shapes_that_cannot_be_written(export):
    assert "has no masks" in export({}, "coco", "--shapes").err
    assert "--shapes goes with" in export(mask_of(BLOCK), "voc", "--shapes").err
    assert "no place for the rotated boxes" in export({"rotated": DIAMOND}, "csv").err
