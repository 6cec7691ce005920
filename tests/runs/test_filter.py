import json

import numpy as np
import pytest

import detpost
from detpost.core.region import parse_region
from detpost.data.filter import filter_for
from detpost.errors import UsageError
from detpost.formats.load import load

NAMES = ["cat", "dog", "traffic light", "airplane"]


def box(class_id, score, left, **more):
    return {"box": [left, 0, left + 10, 10], "class_id": class_id, "label": NAMES[class_id], "score": score, **more}


@pytest.fixture
def run(tmp_path):
    listed = [
        box(0, 0.5, 0, also=[{"class_id": 1, "label": "dog", "score": 0.3}]),
        box(1, 0.25, 20, keypoints=[[21, 2, 0.9]]),
        box(2, 0.9, 40),
    ]
    record = {"image": "a.jpg", "width": 99, "height": 99, "detections": listed, "below": [box(0, 0.2, 60)]}
    (tmp_path / "detections.jsonl").write_text(json.dumps(record) + "\n")
    header = {"format": 1, "card": {"names": NAMES}, "settings": {"conf": 0.25, "floor": 0.125}}
    (tmp_path / "run.json").write_text(json.dumps(header))
    return detpost.read_run(tmp_path)


def kept(run, **options):
    return filter_for(load(run), options)(run.records[0])


@pytest.mark.parametrize(
    ("options", "lefts"),
    [
        ({}, [0, 20, 40]),
        ({"conf": 0.25}, [0, 20, 40]),
        ({"conf": {"cat": 0.6}}, [20, 40]),
        ({"conf": {0: 0.15}}, [0, 20, 40, 60]),
        ({"conf": [0.95, "cat=0.15"]}, [0, 60]),
        ({"conf": ["0.1", "0.6"]}, [40]),
        ({"conf": ["cat=0.1", "Cat=0.6"]}, [20, 40]),
        ({"classes": "Traffic_Light,aeroplane"}, [40]),
        ({"region": "0,0,25,9"}, [0]),
        ({"region": (25, 0, 99, 9), "conf": 0.125}, [20, 40, 60]),
        ({"region": [(0, 0), (70, 0), (0, 10)]}, [0, 20]),
        ({"region": ["0,0,12,9", "40,0,99,9"]}, [0, 40]),
        ({"region": [(0, 0, 12, 9), [(40, 0), (99, 0), (40, 20)], (2, 2, 9, 9)]}, [0, 40]),
    ],
)
def test_keeps(run, options, lefts):
    assert kept(run, **options).boxes[:, 0].tolist() == lefts


def test_shapes_and_further_labels_are_carried(run):
    found = kept(run, conf="cat=0.15", region="0,0,99,99")
    assert found.also(0) == [(1, 0.3)]
    assert found.keypoints[1].tolist() == [[21, 2, 0.9]]
    assert kept(run, conf="dog=0.4").also(0) == []


def test_records_alone_give_the_names(run):
    (run.path.parent / "run.json").unlink()
    assert kept(detpost.read_run(run.path), conf={"dog": 0.3}, classes="dog,cat").labels == ["cat"]


def test_a_threshold_under_the_floor_is_told(run, caplog):
    assert len(kept(run, conf="cat=0.01")) == 4
    assert "no box below 0.125 was recorded" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": "dgo"}, "did you mean 'dog'"),
        ({"classes": "zebu"}, "the classes are cat, dog"),
        ({"conf": "CATS=0.5"}, "--conf: there is no class 'CATS' .did you mean 'cat'"),
        ({"conf": {9: 0.5}}, "from 0 to 3"),
        ({"conf": "cat=60"}, "from 0 to 1"),
        ({"conf": "cat=nan"}, "from 0 to 1"),
        ({"conf": "cat"}, "CLASS=NUMBER"),
        ({"conf": "=0.5"}, "CLASS=NUMBER"),
        ({"conf": "cat=0.6,dog=0.5"}, "one CLASS=NUMBER"),
        ({"region": "1,2,3"}, "LEFT,TOP"),
        ({"region": "1,2,nan,4"}, "LEFT,TOP"),
        ({"region": "50,50,20,20"}, "is empty"),
        ({"region": "0,0,5,5,9,9"}, "one line"),
        ({"region": "0,0,0.5,1"}, "in pixels"),
    ],
)
def test_refuses(run, options, message):
    with pytest.raises(UsageError, match=message):
        kept(run, **options)


def test_regions_that_share_edges_count_a_point_once():
    points = np.mgrid[:12, :12].T.reshape(-1, 2)
    parts = ("0,0,12,0,6,6,12,12,0,12", "12,0,12,12,6,6")
    assert (sum(parse_region(part).holds(points).astype(int) for part in parts) == 1).all()


def test_export_takes_the_filter(run, cli, tmp_path):
    words = "--conf", "0.9", "--conf", "0.15", "--conf", "dog=0.5", "--region", "10,0,99,99"
    cli("export", str(tmp_path), "--to", "csv", "-o", "out.csv", *words)
    rows = (tmp_path / "out.csv").read_text().splitlines()[1:]
    assert [name for row in rows for name in NAMES if name in row] == ["traffic light", "cat"]


def test_a_second_threshold_for_a_class_is_reported(run, cli):
    assert "several times for dog" in cli("count", run.path, "--conf", "dog=0.9", "--conf", "Dog=0.5").err
