import json

import cv2
import numpy as np
import pytest

from detpost.shapes.masks import Patch, counts_from_patch
from tests.browser import marks_of
from tests.diff.test_diff import box, diff, record

__all__ = ["diff"]  # a fixture

SIZE = 640, 480
BOXES = [[40 + 140 * at, 60 + 50 * at, 160 + 140 * at, 260 + 50 * at] for at in range(4)]
MIRRORED = [0, 2, 1, 4, 3, 6, 5, 8, 7, 10, 9, 12, 11, 14, 13, 16, 15]


def oval(corners):
    left, top, right, bottom = corners
    shape = ((left + right) / 2, (top + bottom) / 2), (right - left - 4, bottom - top - 4), 0
    return cv2.ellipse(np.zeros(SIZE[::-1], np.uint8), shape, 1, -1)


def cut(bits, corners):
    inside = np.zeros_like(bits)
    inside[corners[1] : corners[3], corners[0] : corners[2]] = 1
    return bits * inside


def stretched(bits, above=80):
    return cv2.resize(np.pad(bits, ((above, 160 - above), (0, 0))), SIZE)


def rle(bits):
    return {"size": bits.shape, "counts": counts_from_patch(Patch(0, 0, bits > 0), bits.shape[::-1])}


def masked(change=lambda bits, corners: bits, boxes=BOXES):
    return [record(*(box(own, mask=rle(change(oval(own), own))) for own in boxes))]


def posed(change=lambda points: points, count=17):
    shares = np.random.default_rng(0).uniform(0.1, 0.9, (len(BOXES), count, 2))
    places = [own[:2] + share * (120, 200) for own, share in zip(BOXES, shares, strict=True)]
    points = [change(np.c_[own, np.full(count, 0.9)]).tolist() for own in places]
    return [record(*(box(own, keypoints=found) for own, found in zip(BOXES, points, strict=True)))]


def slanted(centre, degrees, score=0.9):
    corners = cv2.boxPoints((centre, (120, 14), degrees))
    return box([*corners.min(axis=0).tolist(), *corners.max(axis=0).tolist()], score, rotated=corners.tolist())


def turned(change=lambda degrees: degrees):
    angles = 20, 35, 58, 70, 115, 130
    return [record(*(slanted((70 + 100 * at, 100 + 250 * (at % 2)), change(own)) for at, own in enumerate(angles)))]


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (masked, lambda bits, _: np.roll(bits, 2, axis=0)),
        (posed, lambda points: np.c_[np.trunc(points[:, :2]), points[:, 2]]),
        (posed, lambda points: points * (1, 1, 0) + (0, 0, 2)),  # COCO's flag
        (turned, lambda degrees: degrees + 180),
    ],
)
def test_another_right_decoder_is_the_same(diff, make, change):
    done = diff(make(), make(change))
    assert (done.status, done.json["causes"], len(done.json["shapes"])) == (0, [], 1)
    assert done.json["shape_likeness"]["min"] > 0.9


@pytest.mark.parametrize(
    ("make", "change", "kind", "words"),
    [
        (masked, lambda bits, _: stretched(bits), "mask-padding", "the padding"),
        (masked, lambda bits, own: cut(stretched(bits), own), "mask-padding", "the padding"),
        (masked, lambda bits, _: stretched(bits, 0), "mask-padding", "right and bottom"),
        (masked, lambda bits, _: bits | oval([500, 10, 630, 100]), "mask-uncut", "not cut"),
        (posed, lambda points: points[MIRRORED], "keypoint-order", "left and right"),
        (posed, lambda points: points[::-1], "keypoint-order", "another order"),
        (posed, lambda points: points * (0.5, 0.5, 1) + (0, 40, 0), "keypoint-place", "input (320x320)"),
        (posed, lambda points: points / (*SIZE, 1), "keypoint-place", "fractions"),
        (turned, lambda degrees: -degrees, "angle-sign", "wrong sign"),
        (turned, lambda degrees: degrees + 90, "angle-offset", "quarter turn"),
        (turned, np.radians, "angle-unit", "taken for degrees"),
        (turned, np.degrees, "angle-unit", "unrelated angles"),
    ],
)
def test_usual_faults_are_named_on_either_side(diff, make, change, kind, words):
    for sides, faulty in ((make(), make(change)), "B"), ((make(change), make()), "A"):
        (cause,) = diff(*sides).json["causes"]
        assert (cause["kind"], cause["left"]) == (kind, {})
        assert cause["side"] in (faulty, None) and words in cause["detail"]


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (masked, lambda bits, own: cut(bits, [*own[:2], own[0] + 60, own[3]])),
        (masked, lambda bits, _: bits * 0),
        (posed, lambda points: points + np.c_[np.random.default_rng(1).normal(0, 20, (17, 2)), np.zeros(17)]),
        (posed, lambda points: points * (1, 1, 0.1)),
    ],
)
def test_other_damage_is_reshaped_without_a_cause(diff, make, change):
    found = diff(make(), make(change)).json
    assert (found["reshaped"], found["classes"][0]["reshaped"], found["causes"]) == (4, 4, [])


def test_tolerances_gates_and_text(diff):
    a, b = masked(), masked(lambda bits, own: cut(bits, [*own[:2], own[0] + 60, own[3]]))
    assert diff(a, b, "--shape-tol", "0.6").status == 0
    gates = ("--max-reshaped", "4"), ("--max-reshaped", "dog=3"), ("--max-changed", "3"), ("--max-moved", "0")
    assert [diff(a, b, *gate).status for gate in gates] == [0, 1, 1, 0]
    text = diff(a, b, text=True).out
    assert text.count("[reshaped, mask IoU 0.49]") == 4 and "--explain" not in text
    assert "| dog | 4 | 4 | 4 |" in diff(a, b, "--markdown", "-", text=True).out


def test_a_small_mask_may_shift_by_a_pixel_but_not_vanish(diff):
    small = [[100, 100, 110, 110]]
    a, shifted = masked(boxes=small), masked(lambda bits, _: np.roll(bits, 1), small)
    assert diff(a, shifted).status == 0
    assert diff(a, shifted, "--box-tol", "0").json["reshaped"] == 1
    assert diff(a, masked(lambda bits, _: bits * 0, small)).json["reshaped"] == 1


@pytest.mark.parametrize(("make", "key"), [(masked, "mask"), (posed, "keypoints"), (turned, "rotated")])
def test_missing_shapes(diff, make, key):
    b = make()
    del b[0]["detections"][0][key]
    assert diff(make(), b).json["reshaped"] == 1
    for found in b[0]["detections"][1:]:
        del found[key]
    done = diff(make(), b)
    assert (done.status, done.json["shapes"]) == (0, []) and done.json["notes"][0].startswith("only A has")
    refused = diff(make(), b, "--max-reshaped", "0")
    assert refused.status == 2 and "could never be missed" in refused.err


def test_masks_of_an_image_of_another_size_are_scaled(diff):
    half = [record(*(box(own, mask=rle(cv2.resize(oval(own), (320, 240)))) for own in BOXES), size=(320, 240))]
    found = diff(masked(), half).json
    assert (found["problem_count"], found["reshaped"]) == (1, 0) and found["shape_likeness"]["min"] > 0.95


def test_other_skeletons_are_not_compared(diff):
    assert diff(posed(), posed(count=5)).json["notes"] == [
        "A has 17 keypoints a box and B has 5, so they are not compared"
    ]


def test_slanted_neighbours_keep_their_partners(diff):
    row = [slanted((200 + 11 * at, 200 - 11 * at), 45) for at in range(4)]
    found = diff([record(*row[:3])], [record(*row[1:])]).json
    assert [found[kind] for kind in ("unchanged", "lost", "gained", "moved")] == [2, 1, 1, 0]
    cross = [
        record(*(slanted((200, 200), degrees, score) for degrees, score in own))
        for own in (((45, 0.9), (-45, 0.88)), ((45, 0.88), (-45, 0.9)))
    ]
    assert diff(cross[:1], cross[1:]).json["unchanged"] == 2


def test_faults_of_boxes_and_of_shapes_are_both_named(diff):
    b = posed(lambda points: points[MIRRORED])
    for found in b[0]["detections"]:
        found["score"] *= 0.7
    causes = diff(posed(), b).json["causes"]
    assert [(cause["kind"], cause["shape"]) for cause in causes] == [
        ("score-scale", None),
        ("keypoint-order", "keypoints"),
    ]


@pytest.mark.parametrize(
    ("make", "change", "look", "drawn"),
    [
        (masked, lambda bits, _: stretched(bits), "mask", 8),
        (posed, lambda points: points[MIRRORED], "points", 8),
        (turned, lambda degrees: -degrees, "rotated", 12),
    ],
)
def test_the_page_has_the_shapes_of_both_sides(diff, tmp_path, make, change, look, drawn):
    diff(make(), make(change), "--html", "diff.html")
    marks = marks_of((tmp_path / "diff.html").read_text())
    assert len({json.dumps(mark[-1]["shapes"][look]) for mark in marks}) == drawn


def test_polygons_take_their_size_from_the_other_side_or_are_said_to_be_left_out(cli, tmp_path):
    left, top, right, bottom = BOXES[0]
    run = masked(boxes=BOXES[:1])[0]
    (tmp_path / "a.jsonl").write_text(json.dumps(run) + "\n")
    found = run["detections"][0]
    triangle = {"x": [left, right, left], "y": [top, top, bottom]}
    row = {"box": BOXES[0], "confidence": found["score"], "name": found["label"], "segments": triangle}
    (tmp_path / "b.json").write_text(json.dumps({run["image"]: [row]}))
    for sides in ("a.jsonl", "b.json"), ("b.json", "a.jsonl"):
        assert json.loads(cli("diff", *sides, "--json").out)["reshaped"] == 1
    assert "polygons are not compared" in cli("diff", "b.json", "b.json").out
