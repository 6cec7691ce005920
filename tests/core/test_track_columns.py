from dataclasses import replace

import numpy as np
import pytest

from detpost.core.detections import Detections
from detpost.core.record import Record
from detpost.core.tracks import TrackColumns
from detpost.formats.load import Role, load
from detpost.runs.records import parse_record, record_line
from detpost.runs.report import report_block

NAMES = {0: "car", 1: "truck"}
BOXES = [[0, 0, 9, 9], [20, 0, 29, 9], [40, 0, 49, 9], [60, 0, 69, 9]]


@pytest.fixture
def tracked():
    """A box that was outvoted, one from under the threshold, an interpolated one and a flicker."""
    columns = TrackColumns(
        np.array([1, 2, 3, -1]), np.array([0, 0, 1, 0], bool), np.array([0, 1, 0, 0], bool), np.array([1, -1, -1, -1])
    )
    found = replace(Detections.of(BOXES, [0.9, 0.1, 0.8, 0.7], [0, 0, 0, 0], NAMES), tracks=columns)
    return Record("a.mp4", 100, 50, found, frame=3, time=0.1, taken="2026-05-06T07:00:00")


def test_tracks_and_the_time_survive_storing(tracked):
    line = record_line(tracked)
    stored = parse_record(line.encode())
    assert record_line(stored) == line
    assert stored.taken == "2026-05-06T07:00:00"
    assert stored.detections.track_ids.tolist() == [1, 2, 3, -1]
    assert stored.detections[1:].interpolated.tolist() == [False, True, False]


def test_undoing_gives_what_the_model_gave(tracked):
    detected = parse_record(record_line(tracked).encode()).as_detected()
    assert detected.detections.labels == ["truck", "car"]
    assert detected.detections.boxes.tolist() == [BOXES[0], BOXES[3]]
    assert detected.below.boxes.tolist() == [BOXES[1]]
    assert "track" not in record_line(detected)


@pytest.mark.parametrize(("name", "write"), [("a.jsonl", record_line), ("a.txt", report_block)])
def test_interpolated_boxes_are_listed_but_not_compared(tracked, tmp_path, name, write):
    (tmp_path / name).write_text(write(tracked))
    [listed] = load(tmp_path / name)
    [compared] = load(tmp_path / name, Role.RESULTS)
    assert listed.detections.track_ids.tolist() == [1, 2, 3, -1]
    assert BOXES[2] not in compared.detections.boxes.tolist()
