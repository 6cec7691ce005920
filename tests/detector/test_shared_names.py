"""A label map may give several classes one name, and then they are one class."""

import json

import numpy as np
import pytest

import detpost
from detpost.core.labels import sharing_a_name
from tests import graphs

NAMES = ["car", "dog", "car"]
VEHICLE = [((8, 20, 40, 40), 2, 0.9), ((9, 20, 40, 41), 0, 0.6)]
IMAGE = np.zeros((64, 64, 3), np.uint8)


def vehicle_output():
    output = graphs.yolov8_output(VEHICLE)
    output[0, 4:6, 0] = 0.7, 0.5
    return output


def labels(found):
    return [(found.class_ids[row], [class_id for class_id, _ in found.also(row)]) for row in range(len(found))]


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("classes", [None, "car,dog", [1, 2]])
def test_one_vehicle_is_one_car_with_its_best_score(multi_label, classes):
    (found,) = detpost.postprocess(vehicle_output(), names=NAMES, multi_label=multi_label, classes=classes)
    assert labels(found) == [(0, [1])] and found.scores[0] == np.float32(0.9)


@pytest.mark.parametrize("name", ["", "N/A", "n/a", "???", "-", "__background__", "unused"])
def test_a_placeholder_is_not_shared_on_purpose(name):
    assert sharing_a_name(dict(enumerate([name, "a", name, "A", "a"]))) == ((1, 4),)
    (found,) = detpost.postprocess(vehicle_output(), names=[name, "dog", name])
    assert found.class_ids.tolist() == [2, 0]


def test_the_nms_inside_a_model_is_finished_but_not_repeated():
    rows = np.zeros((1, 300, 6), np.float32)
    planted = [*VEHICLE, ((10, 20, 40, 42), 2, 0.5), ((9, 20, 40, 41), 1, 0.4), ((50, 50, 60, 60), 0, 0.3)]
    rows[0, :5] = [[*box, score, class_id] for box, class_id, score in planted]
    (found,) = detpost.postprocess(rows, "end2end", names=NAMES)
    assert labels(found) == [(0, []), (1, []), (0, []), (0, [])]
    assert found.scores.tolist() == pytest.approx([0.9, 0.4, 0.5, 0.3])


def test_both_devices_merge_and_say_so(any_gpu, tmp_path, caplog):
    model = graphs.yolov8_model(tmp_path / "m.onnx", VEHICLE, NAMES)
    for device in ("cpu", "cuda"):
        assert labels(detpost.Detector(model, device=device)(IMAGE)) == [(0, [])]
    assert caplog.text.count("count as one, under the first id: car (0, 2)") == 2


def test_post_merges_too(cli, tmp_path):
    np.save(tmp_path / "a.npy", vehicle_output())
    (tmp_path / "names.txt").write_text("\n".join(NAMES))
    done = cli("post", "a.npy", "--layout", "yolov8", "--size", "64x64", "--names", "names.txt", "--json")
    (box,) = json.loads(done.out)["detections"]
    assert [box["label"], *(other["label"] for other in box["also"])] == ["car", "dog"]


def test_the_header_is_that_of_a_run_started_before_classes_were_merged(tmp_path):
    model = graphs.yolov8_model(tmp_path / "m.onnx", VEHICLE, NAMES)
    merged, apart = (detpost.Detector(model, classes=[2], names=names).describe() for names in (NAMES, graphs.NAMES))
    assert merged["settings"] == apart["settings"] and merged["card"]["names"] == NAMES
