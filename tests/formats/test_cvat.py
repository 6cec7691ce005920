from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from detpost.shapes.masks import Patch, counts_from_patch
from detpost.shapes.rotated import corners_of, rotated_iou, upright_around
from tests.cli.test_export import CAT, FAILED, SOFA, WEAK, make, record
from tests.formats.loading import load_results, load_truth

OUT = Path("out.xml")
POSED = SOFA | {"keypoints": [[12, 22, 0.9], [30.5, 40.25, 0.2], [40, 70, 0.5]]}


@pytest.fixture
def export(cli):
    def call(*options, status=0):
        done = cli("export", "run", "--to", "cvat", "-o", OUT, "--overwrite", *options)
        assert done.status == status, done.err
        done.root = ElementTree.parse(OUT).getroot() if status < 2 else None
        return done

    return call


def test_boxes_scores_and_empty_images_come_back(export, cli):
    make(record("b.png"), FAILED, record("sub/c.jpg", SOFA, CAT | {"box": [1.25, 2, 3, 4]}, below=[WEAK]))
    done = export(status=1)
    assert "needs these labels: cat, sofa" in done.err and "bad.jpg" in done.err
    assert [(one.get("id"), one.get("name")) for one in done.root.iter("image")] == [("0", "b.png"), ("1", "sub/c.jpg")]
    empty, full, failed = load_results(OUT).records
    assert (failed.image, failed.error) == ("bad.jpg", "it was left out of the export")
    assert (len(empty.detections), full.width, full.height) == (0, 200, 100)
    assert full.detections.boxes.tolist() == [[1.25, 2, 3, 4], SOFA["box"]]
    assert (full.detections.labels, full.detections.scores.tolist()) == (["cat", "sofa"], [0.4, 0.9])
    assert [len(image.detections.boxes) for image in load_truth(OUT).records] == [0, 2]
    assert [one.text for one in export("--classes", "sofa", status=1).root.findall(".//label/name")] == ["sofa"]


def test_names_and_labels_stay_text(export):
    text = "<a href='x'>&amp;\"]]>é猫"
    make(record(f"{text}.jpg", SOFA | {"class_id": 7, "label": text}), record("\x01\ufffe\udcff.jpg"))
    export()
    _, own = sorted(load_results(OUT).records, key=lambda one: len(one.detections))
    assert (own.image, own.detections.labels) == (f"{text}.jpg", [text])


def test_a_mask_is_exact_and_its_box_stands(export):
    counts = counts_from_patch(Patch(9, 30, np.array([[1, 1, 0], [0, 1, 1]], bool)), (200, 100))
    make(record("a.jpg", SOFA | {"mask": {"size": [100, 200], "counts": counts}}, CAT | {"box": [60, 2, 70, 9]}))
    assert export().root.find(".//mask") is None
    mask = export("--shapes").root.find(".//mask")
    assert [mask.get(key) for key in ("rle", "left", "top", "width", "height")] == ["0, 2, 2, 2", "9", "30", "3", "2"]
    found, truth = load_results(OUT).records[0].detections, load_truth(OUT, shapes=["masks"])
    assert found.masks.counts.tolist() == [counts, ""] and not truth.notes
    assert found.boxes[0].tolist() == truth.records[0].detections.boxes[0].tolist() == SOFA["box"]


def test_rotated_boxes_come_back(export):
    corners = corners_of(
        np.array([[20.0 * at + 30, 50, 30, 8] for at in range(6)]), np.radians([0, 30, 45, 90, 135, -1])
    )
    rows = zip(upright_around(corners).tolist(), corners.tolist(), strict=True)
    make(record("a.jpg", *(SOFA | {"box": box, "rotated": own} for box, own in rows)))
    turns = [float(box.get("rotation")) for box in export().root.iter("box")]
    assert [turns[at] for at in (0, 1, 3, 5)] == pytest.approx([0, 30, 0, 359], abs=0.05)
    assert rotated_iou(load_results(OUT).records[0].detections.rotated, corners).min() > 0.995


def test_keypoints_are_a_skeleton_beside_the_box(export):
    make(record("a.jpg", POSED))
    assert "sofa pose (a skeleton of points 1 to 3)" in export("--shapes").err
    assert load_results(OUT).records[0].detections.keypoints.tolist() == [POSED["keypoints"]]
    truth = load_truth(OUT, shapes=["keypoints"])
    assert truth.records[0].detections.annotations.geometry[0].keypoints.tolist() == [
        [12, 22, 2],
        [0, 0, 0],
        [40, 70, 2],
    ]
    assert list(truth.names.values()) == ["cat", "sofa"] and not load_truth(OUT).notes
    OUT.write_text(OUT.read_text().replace('outside="1"', 'outside="0"').replace('group_id="1"', ""))
    assert load_results(OUT).records[0].detections.keypoints[0, 1].tolist() == [30.5, 40.25, 1]


def test_one_video_is_a_task_and_more_are_refused(export, cli):
    frames = [record("v.mp4", SOFA, frame=0), record("v.mp4", frame=10)]
    make(*frames)
    assert [(one.get("id"), one.get("name")) for one in export().root.iter("image")][1] == ("10", "frame_000010")
    assert [one.title for one in load_results(OUT).records] == ["v.mp4#0", "v.mp4#10"]
    assert cli("eval", "run", "--truth", OUT, "--min-ap", 0.99).status == cli("diff", "run", OUT).status == 0
    make(record("a.jpg"), *frames)
    assert "has v.mp4 among other sources" in export(status=2).err


@pytest.mark.parametrize("score", ["", "nan", "7", "good"])
def test_a_models_box_without_a_score_leaves_the_file_without_scores(export, cli, score):
    make(record("a.jpg", SOFA, CAT | {"box": [1, 2, 3, 4]}))
    export()
    OUT.write_text(OUT.read_text().replace(">0.9<", f">{score}<"))
    assert "only some objects have a score" in cli("diff", "run", OUT).err
    assert not load_results(OUT).coverage.has_scores
    assert len(load_truth(OUT).records[0].detections.boxes) == 2
