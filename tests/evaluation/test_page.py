from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest

from detpost.core.detections import Detections
from detpost.core.local_paths import hide_local_paths
from detpost.core.record import Record
from detpost.data.coverage import Coverage
from detpost.data.dataset import Dataset
from detpost.evaluation.evaluate import evaluate
from detpost.evaluation.page import MOST_BOXES, MOST_IMAGES, MOST_IN_MATRIX, page
from tests.browser import browse, data_of

__all__ = ["browse"]  # a fixture

NAMES = {0: "cat", 1: "dog", 2: "bird"}
A, B, C = [10, 10, 50, 50], [60, 20, 100, 90], [105, 5, 125, 30]


def scored(images, names=NAMES, size=(128, 96), root=None, **more):
    """`images` maps a key to its boxes (edges, score, class) and its objects (edges, class)."""
    records, annotated = [], []
    for key, (boxes, objects) in images.items():
        found = Detections.of(*zip(*boxes, strict=True), names) if boxes else Detections.empty()
        records.append(Record(key, *size, found))
        edges, ids = (np.array(part) for part in zip(*objects, strict=True))
        annotated.append(Record(key, *size, Detections.of(edges, np.ones(len(ids)), ids)))
    fractions = more.get("fractions", False)
    truth = Dataset(
        Path("truth"), "test", annotated, names, source_root=root, is_ground_truth=True, fractions=fractions
    )
    coverage = Coverage(conf=0.25, floor=0.25, has_scores=more.pop("has_scores", True))
    return evaluate(Dataset(Path("run"), "records", records, names, coverage, **more), truth)


def mixed(**more):
    return scored(
        {
            "a.png": ([(A, 0.9, 0)], [(A, 0), (C, 2)]),
            "b.png": ([(A, 0.8, 0), (B, 0.7, 0), (C, 0.6, 1)], [(A, 0), (B, 1)]),
            "c.png": ([(B, 0.5, 1)], [(B, 1)]),
        },
        **more,
    )


def test_figures_sorting_filter_and_keys(browse, write_image):
    steps = """
        const drawn = () => ["right", "false", "missed"].map((kind) => count(`g.box.${kind}`));
        const column = () => texts("#classes td:first-child");
        seen.top = [count("#coco b"), texts("#points li")[0], texts("#extra")[0], count("polyline")];
        seen.first = [title(), drawn(), count("#pane image"), texts("#pane text.missed")];
        seen.cells = texts("#matrix title");
        press("ArrowRight"); press("ArrowRight");
        seen.second = [title(), drawn(), count(".field"), texts("#remark")[0].includes("--images")];
        byId("kind-right").click(); seen.hidden = drawn();
        const byAp = document.querySelectorAll("#classes th button")[4];
        seen.orders = [1, 2].map(() => (byAp.click(), column()));
        byId("classes").rows[2].click();
        seen.dog = [texts("#class option:checked"), texts("#image option"), drawn(), count("#matrix .band")];
        seen.axis = texts("#by-recall text")[0];
    """
    assert browse(page(mixed(), write_image("b.png").parent, ["one  two", "three"]), steps) == {
        "top": [
            12,
            "Of boxes above 0.25, at IoU 0.5: precision 0.600, recall 0.600 (3 right, 2 false, 2 missed)",
            "one  two\nthree\n",
            6,
        ],
        "first": ["b.png", [1, 2, 1], 1, ["? dog"]],
        "cells": ["cat → cat: 2", "dog → cat: 1", "dog → dog: 1", "bird → missed: 1", "background → dog: 1"],
        "second": ["a.png", [1, 0, 1], 1, True],
        "hidden": [0, 0, 1],
        "orders": [["cat", "dog", "bird"], ["bird", "dog", "cat"]],
        "dog": [["dog"], ["b.png"], [0, 1, 1], 2],
        "axis": "recall (dog)",
    }


def test_curves_agree_with_the_figures():
    evaluation = mixed()
    data = data_of(page(evaluation, None))
    for curve, key in zip(data["overall"]["precision"], ("AP50", "AP75", "AP"), strict=True):
        assert abs(np.mean(curve) / 1000 - evaluation.coco.figures[key]) < 0.001
    places = [data["thresholds"].index(conf) for conf in (0.25, 0.65, 0.85)]
    assert [[data["overall"][kind][at] for at in places] for kind in ("right", "false")] == [[3, 2, 1], [2, 1, 0]]


def test_names_stay_text_and_scores_may_lack(browse):
    name = "</script><!--<img src=x>\"'&amp;$data猫"
    evaluation = scored({name: ([(B, 1, 0)], [(A, 0)])}, {0: name}, has_scores=False)
    steps = """
        seen.names = [title(), texts("#classes td")[0], texts("#class option")[1], texts("#extra")[0].trim()];
        seen.rest = [count("img"), count("script"), texts("#by-threshold")[0]];
    """
    seen = browse(page(evaluation, None, [name]), steps)
    assert seen == {"names": [name] * 4, "rest": [0, 3, "The run has no scores."]}


def test_images_come_from_the_run_or_the_truth(write_image):
    evaluation = mixed(source_root=write_image("run/a.png").parent, root=write_image("truth/b.png").parent)
    assert [bool(image["thumbnail"]) for image in data_of(page(evaluation, None))["images"]] == [True, True]


def test_coco_results_find_their_image_by_the_truth(write_image):
    evaluation = scored({"7": ([], [(A, 0)])})
    truth = replace(evaluation.truth, records=[replace(evaluation.truth.records[0], image="a.png", image_id="7")])
    evaluation = evaluate(replace(evaluation.results, has_coco_ids=True), truth)
    assert data_of(page(evaluation, write_image().parent))["images"][0]["thumbnail"].startswith("data:image/webp")


def test_fractions_are_stretched_over_the_image(write_image):
    evaluation = scored({"a.png": ([], [([0.25, 0.5, 0.5, 1], 0)])}, size=(0, 0), fractions=True)
    (image,) = data_of(page(evaluation, write_image().parent))["images"]
    assert (image["size"], image["boxes"][0][-1]) == ([128, 96], [32, 48, 64, 96])


def test_stays_small_and_says_what_is_left_out(browse, tmp_path):
    rng = np.random.default_rng(0)
    noise = cv2.imencode(".bmp", rng.integers(0, 256, (300, 400, 3), np.uint8))[1]
    images = {}
    for at in range(MOST_IMAGES + 4):
        (tmp_path / f"{at}.bmp").write_bytes(noise)
        corners = rng.uniform(0, 280, (150 if at else 3000, 2))
        edges = np.hstack([corners, corners + 9])
        images[f"{at}.bmp"] = (
            [(box, 0.9, i) for i, box in enumerate(edges[::-1])],
            list(zip(edges, range(3000), strict=False)),
        )
    evaluation = scored(images, {at: f"{at} {'long name ' * 4}" for at in range(3000)}, (400, 300))
    text = page(replace(evaluation, notes=["猫" * 5000] * 300), tmp_path)
    data = data_of(text)
    assert len(text.encode()) < 3_000_000
    assert len(data["images"][0]["boxes"]) == MOST_BOXES
    assert np.sum(data["matrix"]["cells"]) == evaluation.confusions[2].sum()
    lines = browse(text, 'seen.out = texts("#left-out li");')["out"]
    assert lines[0] == f"{len(data['images'])} of 40 images with mistakes are shown, the worst ones."
    assert f"{MOST_IN_MATRIX} of 3,000 classes have a row in the matrix; the others share one." in lines
    assert len(lines) == 6


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("in /home/jo/runs/7, 1 image failed", "in runs/7, 1 image failed"),
        (
            "client/labels has none (first: client/labels/a.txt, line 2)",
            "labels has none (first: labels/a.txt, line 2)",
        ),
        (
            "2 images (/data/Jo Doe/a.jpg, C:\\Users\\Jo Doe\\b.jpg) are left out",
            "2 images (a.jpg, b.jpg) are left out",
        ),
        ("\\\\server\\share\\c.jpg", "c.jpg"),
        ("cats/a.jpg and/or 1/17 of rtsp://camera/live", "cats/a.jpg and/or 1/17 of rtsp://camera/live"),
    ],
)
def test_local_paths_are_cut_to_their_names(text, shown):
    assert hide_local_paths(text, [Path("/home/jo/runs/7"), Path("client/labels")]) == shown
