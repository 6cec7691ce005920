import json
import tracemalloc

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import detpost
from tests.browser import report_of


def scattered(seed, images=30, each=4, ids=(0, 1, 2)):
    """Return objects as COCO rows."""
    rng = np.random.default_rng(seed)
    return [
        {"image_id": image, "category_id": int(rng.choice(ids)), "bbox": [*rng.uniform(0, 500, 2).round(1), 60, 80]}
        for image in range(images)
        for _ in range(each)
    ]


@pytest.fixture
def scored(tmp_path):
    def score(objects, found, ids=(0, 1, 2), **options):
        images = [{"id": n, "file_name": f"{n}.jpg"} for n in sorted({row["image_id"] for row in objects})]
        rows = [{"id": n, "area": 1, "iscrowd": 0} | row for n, row in enumerate(objects, 1)]
        categories = [{"id": n, "name": f"class {n}"} for n in ids]
        truth = {"info": {}, "images": images, "annotations": rows, "categories": categories}
        (tmp_path / "truth.json").write_text(json.dumps(truth))
        (tmp_path / "found.json").write_text(json.dumps([{"score": 0.9} | row for row in found]))
        return detpost.evaluate(tmp_path / "found.json", tmp_path / "truth.json", **options)

    return score


def kinds(scores):
    return {caveat["kind"]: caveat["AP"] for caveat in scores.to_dict()["caveats"]}


@pytest.mark.parametrize(
    ("ids", "said", "words"),
    [
        ((0, 1, 2), (1, 2, 3), "one too high"),
        ((1, 2, 3), (0, 1, 2), "one too low"),
        ((1, 3, 4, 9), (0, 1, 2, 3), "count from 0"),
        ((1, 3, 4, 9), (1, 2, 3, 4), "count from 1"),
    ],
)
def test_shifted_class_ids_are_named_with_the_fixed_ap(scored, ids, said, words):
    objects = scattered(0, ids=ids)
    scores = scored(objects, [row | {"category_id": said[ids.index(row["category_id"])]} for row in objects], ids)
    assert scores.coco["AP"] < 0.3 and kinds(scores) == {"class-shift": pytest.approx(1)}
    assert words in scores.caveats[0]


def test_classes_in_another_order_are_suspected(scored):
    objects, ids = scattered(0, ids=range(4)), (0, 1, 2, 3)
    assert kinds(scored(objects, [row | {"category_id": 3 - row["category_id"]} for row in objects], ids)) == {
        "class-map": None
    }


def test_results_for_a_part_of_the_truth_give_the_ap_of_that_part(scored):
    objects = scattered(0)
    scores = scored(objects, objects[:40])
    assert scores.coco["AP"] < 0.4 and kinds(scores) == {"partial": pytest.approx(1)}
    assert "nothing for 20 of 30 images" in scores.caveats[0]


def test_results_of_other_images_are_suspected_in_every_form(scored, cli):
    scores = scored(scattered(0), scattered(1))
    assert kinds(scores) == {"other-images": None}
    assert f"\nwarning: {scores.caveats[0]}\n" in str(scores)
    assert "other images" in cli("eval", "found.json", "--truth", "truth.json", "--json").err
    assert report_of(scores.to_html())["Why these figures may mislead"] == scores.caveats


@pytest.mark.parametrize("seed", range(4))
def test_a_merely_weak_detector_gets_no_caveat(scored, seed):
    rng, objects = np.random.default_rng(seed), scattered(seed)
    found = [
        row | {"category_id": int(rng.integers(3)), "score": rng.random()} for row in objects if rng.random() < 0.4
    ]
    scores = scored(objects, found + [row | {"score": rng.random()} for row in scattered(99)])
    assert scores.coco["AP"] < 0.15 and scores.caveats == [] and scores.to_dict()["uncapped"] is None


def test_past_the_cap_both_figures_agree_with_pycocotools(scored, tmp_path):
    rng, objects = np.random.default_rng(0), scattered(0, images=2, each=260, ids=(0, 1))
    objects[0] |= {"iscrowd": 1}
    found = [row | {"bbox": [*row["bbox"] + rng.normal(0, 4, 4)], "score": round(rng.random(), 2)} for row in objects]
    ours = scored(objects, found).to_dict()
    truth = COCO(tmp_path / "truth.json")
    oracle = COCOeval(truth, truth.loadRes(str(tmp_path / "found.json")), "bbox")
    oracle.params.maxDets, oracle.params.areaRng = [100, 1000], oracle.params.areaRng[:1]
    oracle.evaluate(), oracle.accumulate()
    capped, uncapped = oracle.eval["precision"][:, :, :2, 0].mean(axis=(0, 1, 2))
    assert (ours["coco"]["AP"], ours["uncapped"]["AP"]) == pytest.approx((capped, uncapped)) and uncapped > capped
    by_iou, recall = oracle.eval["precision"][:, :, :2, 0, 1].mean(axis=(1, 2)), oracle.eval["recall"][:, :2, 0, 1]
    assert [ours["uncapped"][key] for key in ("AP50", "AP75", "AR")] == pytest.approx([*by_iou[[0, 5]], recall.mean()])
    assert [(caveat["kind"], caveat["AP"]) for caveat in ours["caveats"]] == [("cap", ours["uncapped"]["AP"])]


def test_memory_follows_the_boxes_of_a_crowded_image(scored, tmp_path, monkeypatch):
    import hotcoco
    import scipy.optimize
    import scipy.sparse.csgraph  # noqa: F401

    # Each box overlaps its neighbours by more than a half, so all of them contest each other in one chain.
    objects = [{"image_id": 0, "category_id": 0, "bbox": [x * 6, y * 6, 20, 20]} for x in range(60) for y in range(60)]
    handed, evaluation = [], hotcoco.COCOeval
    # What hotcoco allocates is not traced, but it is its boxes times its objects.
    monkeypatch.setattr(hotcoco, "COCOeval", lambda *sides: handed.append(sides[1]) or evaluation(*sides))
    tracemalloc.start()
    try:
        scores = scored(objects, objects)
        same = detpost.compare(tmp_path / "found.json", tmp_path / "found.json").same
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert same and scores.to_dict()["uncapped"]["AP"] == 1
    assert peak < 4 * len(objects) ** 2 and [len(boxes.get_ann_ids()) for boxes in handed] == [100]
