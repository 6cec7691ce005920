"""Scenes with a known answer. An object is a function from the time to its box, or to None while it is not seen."""

import tracemalloc
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

from detpost.core.box_json import as_stored
from detpost.core.detections import Detections
from detpost.core.record import Record
from detpost.errors import FormatError
from detpost.runs.records import parse_record, record_line
from detpost.tracking.video import track_video

NAMES = {0: "car", 1: "truck"}


def mover(x=0, y=100, speed=80, size=40, hidden=(0, 0), seen=(0, 1e9), score=lambda _: 0.9, class_id=lambda _: 0):
    def at(time):
        if hidden[0] <= time < hidden[1] or not seen[0] <= time < seen[1]:
            return None
        left = x + speed * time
        return [left, y, left + size, y + size], score(time), class_id(time)

    return at


def frames(objects, seconds=4, fps=10, times=None, conf=0.25, jitter=0.0):
    rng = np.random.default_rng(0)
    for frame, time in enumerate(times or (np.arange(round(seconds * fps)) / fps).tolist()):
        boxes, scores, class_ids = list(zip(*filter(None, (at(time) for at in objects)), strict=True)) or ([], [], [])
        boxes = np.reshape(boxes, (-1, 4)) + rng.normal(0, jitter, (len(boxes), 4))
        found = as_stored(Detections.of(boxes, scores, class_ids, NAMES))
        yield Record("a.mp4", 640, 480, found[found.scores > conf], found[found.scores <= conf], frame=frame, time=time)


def tracks(records):
    """Return for each track number its boxes by frame, each as a Detections."""
    by_track = defaultdict(dict)
    for record in track_video(records):
        for row, track in enumerate(record.detections.track_ids.tolist()):
            if track > 0:
                assert record.frame not in by_track[track]
                by_track[track][record.frame] = record.detections[row]
    return by_track


def test_a_short_gap_is_filled_on_the_way():
    [boxes] = tracks(frames([mover(hidden=(1.5, 2.5))])).values()
    assert list(boxes) == list(range(40))
    assert [frame for frame, found in boxes.items() if found.interpolated[0]] == list(range(15, 25))
    assert boxes[20].boxes.tolist() == [[160, 100, 200, 140]]


def test_a_long_gap_is_joined_and_not_filled():
    [boxes] = tracks(frames([mover(speed=30, hidden=(2, 4.5))], seconds=7)).values()
    assert list(boxes) == [*range(20), *range(45, 70)]


def test_objects_that_pass_each_other_unseen_keep_their_numbers():
    objects = [mover(hidden=(1.6, 2.4)), mover(x=320, y=104, speed=-80, hidden=(1.6, 2.4))]
    found = tracks(frames(objects, jitter=1))
    assert [np.sign(boxes[39].boxes[0, 0] - boxes[0].boxes[0, 0]) for boxes in found.values()] == [1, -1]


def test_a_car_that_leaves_is_not_the_next_one_that_comes():
    assert len(tracks(frames([mover(seen=(0, 2)), mover(x=-200, seen=(2.5, 5))], seconds=5))) == 2


def test_a_parked_object_outlasts_a_long_occlusion():
    assert len(tracks(frames([mover(x=50, speed=0, hidden=(3, 23))], seconds=27, jitter=1))) == 1


def test_weak_boxes_continue_a_track_and_make_none():
    fading = mover(score=lambda time: 0.9 if 1 <= time < 2 else 0.15)
    [boxes] = tracks(frames([fading, mover(y=300, score=lambda _: 0.2)])).values()
    assert len(boxes) == 40 and not any(found.interpolated[0] for found in boxes.values())


@pytest.mark.parametrize(("fps", "count"), [(10, 2), (30, 4)])
def test_a_flicker_stays_recorded_and_gets_no_number(fps, count):
    records = list(track_video(frames([mover(), mover(y=300, seen=(1, 1 + (count - 0.5) / fps))], fps=fps)))
    assert records[fps].detections.track_ids.tolist() == [1, -1]


@pytest.mark.parametrize("scores", [(0.95, 0.9), (0.3, 0.28), (0.95, 0.35)])
def test_an_object_that_stays_is_kept_at_any_listed_score(scores):
    objects = [mover(score=lambda _: scores[0]), mover(y=300, score=lambda _: scores[1])]
    assert len(tracks(frames(objects))) == 2


def test_a_track_has_one_class_and_one_box_a_frame():
    wavering = mover(class_id=lambda time: int(1 <= time < 2))
    twin = mover(x=1, seen=(2, 4), score=lambda _: 0.6, class_id=lambda _: 1)
    [boxes] = tracks(frames([wavering, twin])).values()
    assert {found.labels[0] for found in boxes.values()} == {"car"} and len(boxes) == 40


@pytest.mark.parametrize("fps", [30, 5, 2, 0.1])
def test_any_frame_rate_works(fps):
    speed = min(100, 50 * fps)  # where there are few frames, an object's boxes do not overlap
    objects = [mover(speed=speed), mover(x=900, y=300, speed=-speed), mover(x=300, y=200, speed=0)]
    assert [len(boxes) for boxes in tracks(frames(objects, seconds=12 / fps, fps=fps)).values()] == [12] * 3


def test_gaps_are_filled_by_time_and_not_by_frame():
    times = [*np.arange(20) / 20, 1.0, 1.05, 1.5, *(1.6 + np.arange(20) / 20)]
    [boxes] = tracks(frames([mover(hidden=(1.02, 1.55))], times=times)).values()
    assert [boxes[frame].boxes[0, 0] for frame in (21, 22)] == [84, 120]


def test_a_jump_of_the_camera_changes_no_number():
    def jumping(x, y):
        return [mover(x, y, 10, seen=(0, 2)), mover(x + 90, y + 50, 10, seen=(2, 4))]

    objects = [part for place in [(0, 0), (150, 60), (260, 200), (40, 300)] for part in jumping(*place)]
    assert [len(boxes) for boxes in tracks(frames(objects)).values()] == [40] * 4


def test_a_cut_starts_new_tracks():
    before = [mover(100 * place, 100, 0, seen=(0, 2)) for place in range(4)]
    after = [mover(x, y, 0, size, seen=(2, 4)) for x, y, size in [(18, 105, 40), (90, 300, 90), (400, 10, 20)]]
    assert [len(boxes) for boxes in tracks(frames(before + after)).values()] == [20] * 7


def test_a_failed_frame_stays_failed():
    records = list(frames([mover()]))
    records[20] = Record("a.mp4", error="NaN", frame=20, time=2.0)
    tracked = list(track_video([*records, Record("a.mp4", error="cut short")]))
    assert [record.error for record in tracked] == [None] * 20 + ["NaN"] + [None] * 19 + ["cut short"]
    assert {track for record in tracked for track in record.detections.track_ids.tolist()} == {1}


def test_tracking_can_be_undone_and_repeated():
    rng = np.random.default_rng(1)
    objects = [
        mover(
            y=60 * row,
            hidden=(row / 2, row / 2 + 0.4),
            score=lambda _: rng.random(),
            class_id=lambda _: rng.integers(2),
        )
        for row in range(6)
    ]
    original = list(frames(objects, jitter=2))
    lines = [record_line(record) for record in track_video(original)]
    assert all(key in "".join(lines) for key in ("interpolated", "from_below", "detected_as"))
    stored = [parse_record(line.encode()) for line in lines]
    assert [record_line(record.as_detected()) for record in stored] == list(map(record_line, original))
    assert list(map(record_line, track_video(stored))) == lines


def test_shapes_stay_with_their_boxes():
    def with_shapes(record):
        found = record.detections
        corners = found.boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]
        return Record("a.mp4", 640, 480, found.with_shapes(rotated=corners), frame=record.frame, time=record.time)

    for record in track_video(map(with_shapes, frames([mover(hidden=(1, 1.5)), mover(x=300, y=300, speed=-80)]))):
        found = parse_record(record_line(record).encode()).detections
        assert (found.rotated[~found.interpolated, 0] == found.boxes[~found.interpolated, :2]).all()
        assert np.isnan(found.rotated[found.interpolated]).all() and len(found) == 2


def test_a_repeated_frame_is_refused():
    records = list(frames([mover()], seconds=1))
    with pytest.raises(FormatError, match=r"a\.mp4#9 is not later"):
        list(track_video([*records, records[-1]]))


def test_memory_does_not_follow_the_length():
    def peak(seconds):
        tracemalloc.start()
        for _ in track_video(frames([lambda time: mover(y=time // 4 % 4 * 100)(time % 4)], seconds)):
            pass
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)
    assert peak(60) < 1.3 * peak(20)


def test_a_car_that_leaves_is_not_one_that_comes_the_other_way():
    leaving, coming = mover(speed=60, seen=(0, 2)), mover(x=300, y=110, speed=-60, seen=(3, 6))
    assert len(tracks(frames([leaving, coming], seconds=6))) == 2


@pytest.mark.parametrize("sizes_a_frame", [1, 2])
def test_small_objects_are_followed_although_their_boxes_never_overlap(sizes_a_frame):
    balls = [mover(y=y, size=12, speed=sizes_a_frame * 12 * 30) for y in (100, 160)]
    found = tracks(frames(balls, seconds=0.8, fps=30))
    assert [{box.boxes[0, 1] for box in boxes.values()} for boxes in found.values()] == [{100}, {160}]


def test_each_frame_keeps_its_own_flags_and_weak_boxes():
    records = list(frames([mover(), mover(y=300, seen=(0.5, 0.55), score=lambda _: 0.2)], seconds=6))
    records[7] = replace(records[7], detections=replace(records[7].detections, capped=True, invalid=2))
    assert [record_line(record.as_detected()) for record in track_video(records)] == list(map(record_line, records))
