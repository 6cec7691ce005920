"""Individuals, crossings, regions, hours and events."""

import csv
import io
import json
import pickle
from datetime import datetime, timedelta

import pytest

import detpost

NAMES = ["car", "deer"]
LINE = "100,0,100,100"
HALVES = {"north": (0, 0, 300, 100), "south": (0, 100, 300, 300)}


def box(x=50, y=50, label="car", score=0.9, **more):
    return {
        "box": [x - 10, y - 10, x + 10, y + 10],
        "class_id": NAMES.index(label),
        "label": label,
        "score": score,
        **more,
    }


def record(image, boxes, **more):
    return {"image": image, "width": 300, "height": 300, "detections": boxes, **more}


def photo(image, taken, deer=1, cars=0):
    return record(image, [box(label="deer")] * deer + [box()] * cars, taken=taken and f"2026-05-{taken}")


def video(image, *tracks, start="2026-05-06T07:59:58"):
    """Each track has a box for each second, from the first on."""
    return [
        record(
            image,
            [track[frame] | {"track": number} for number, track in enumerate(tracks, 1) if frame < len(track)],
            frame=frame,
            time=float(frame),
            taken=(datetime.fromisoformat(start) + timedelta(seconds=frame)).isoformat(),
        )
        for frame in range(max(map(len, tracks)))
    ]


def drive(*xs, **more):
    return [box(x, **more) for x in xs]


@pytest.fixture
def write(tmp_path):
    def write(records, tracked=True, every=1):
        settings = {"conf": 0.25, "floor": 0.1, "every": every}
        header = {"format": 1, "card": {"names": NAMES}, "settings": settings, "tracked": tracked}
        (tmp_path / "run").mkdir(exist_ok=True)
        (tmp_path / "run/run.json").write_text(json.dumps(header))
        lines = (json.dumps(fields) + "\n" for fields in sorted(records, key=lambda fields: fields["image"]))
        (tmp_path / "run/detections.jsonl").write_text("".join(lines))
        return tmp_path / "run"

    return write


def crossed(forward, backward):
    return {"car": {"forward": forward, "backward": backward}}


@pytest.mark.parametrize(
    ("track", "wanted"),
    [
        pytest.param(drive(20, 180), crossed(1, 0), id="jumps"),
        pytest.param(drive(180, 100, 100, 20), crossed(0, 1), id="stops exactly on it"),
        pytest.param(drive(20, 97, 104, 95, 108, 99, 180), crossed(1, 0), id="jitters"),
        pytest.param(drive(20, 97, 104, 95, 103), crossed(1, 0), id="jitters to the end"),
        pytest.param(drive(97, 104, 95, 180), crossed(1, 0), id="begins on it"),
        pytest.param(drive(20, 104, 95, 103, 20), {}, id="jitters and goes back"),
        pytest.param(drive(98, 103, 97, 102), {}, id="is parked on it"),
        pytest.param(drive(20, 180, 20, 180), crossed(2, 1), id="turns round"),
        pytest.param(drive(20, 180, y=150), {}, id="passes beyond its end"),
        pytest.param([box(20), box(180), box(180, 200), box(20, 200), box(20)], crossed(1, 0), id="returns around it"),
        pytest.param([box(20, 170), box(180, 10)], crossed(1, 0), id="is slanted"),
        pytest.param(drive(20, 90), {}, id="does not reach it"),
    ],
)
def test_a_track_and_a_line(write, track, wanted):
    assert detpost.count(write(video("v.mp4", track)), line=LINE) == wanted


def test_forward_follows_the_order_of_the_line_s_ends(write):
    run = write(video("v.mp4", [box(20, 20), box(180, 180)]))
    assert detpost.count(run, line=(100, 300, 100, 0)) == crossed(0, 1)
    assert detpost.count(run, line=(300, 100, 0, 100)) == crossed(1, 0)
    assert detpost.count(run, line=(200, 0, 0, 200)) == crossed(1, 0)


TRAFFIC = [
    *video("a/1.mp4", drive(20, 60, 140, 20, 140), drive(180, 20, y=150, score=0.4), [box(), box(y=150)]),
    *video("b/1.mp4", [box(20, label="deer"), box(140, label="deer", score=0.15)], start="2026-05-07T00:00:00"),
]
LONG_LINE = "100,0,100,300"
DEER_CROSSED = {"deer": {"forward": 1, "backward": 0}}


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({"tracks": True}, {"car": 3, "deer": 1}),
        ({"tracks": True, "conf": 0.5, "classes": "car"}, {"car": 2}),
        ({"tracks": True, "by": "image"}, {"a/1.mp4": {"car": 3}, "b/1.mp4": {"deer": 1}}),
        ({"tracks": True, "region": HALVES}, {"car": 3, "deer": 1}),
        ({"tracks": True, "region": HALVES, "by": "region"}, {"north": {"car": 2, "deer": 1}, "south": {"car": 2}}),
        (
            {"tracks": True, "by": "hour"},
            {"2026-05-06T07": {"car": 3}, "2026-05-06T08": {}, "2026-05-07T00": {"deer": 1}},
        ),
        ({"line": LONG_LINE}, crossed(2, 2) | DEER_CROSSED),
        ({"line": LONG_LINE, "tracks": True}, crossed(1, 2) | DEER_CROSSED),
        ({"line": LONG_LINE, "conf": 0.5}, crossed(2, 1) | DEER_CROSSED),  # a weak box still shows the way
        (
            {"line": LONG_LINE, "by": "hour"},
            {"2026-05-06T07": crossed(0, 1), "2026-05-06T08": crossed(2, 1), "2026-05-07T00": DEER_CROSSED},
        ),
        (
            {"line": LONG_LINE, "region": HALVES, "by": "region", "classes": "car"},
            {"north": crossed(2, 1), "south": crossed(0, 1)},
        ),
        ({"line": LONG_LINE, "region": "100,100,300,300"}, crossed(0, 1)),
        (
            {"line": ["gate=100,100,100,300", "250,0,250,300"], "by": ["folder", "line"]},
            {"a": {"gate": crossed(0, 1), "line 2": {}}, "b": {"gate": {}, "line 2": {}}},
        ),
        ({"line": LONG_LINE, "by": "event"}, {"a/1.mp4": crossed(2, 2), "b/1.mp4": DEER_CROSSED}),
        (
            {"region": ["n=0,0,300,100", "all=0,0,300,300", "0,290,9,300"], "by": "region", "classes": "car"},
            {"n": {"car": 6}, "all": {"car": 9}, "region 3": {}},
        ),
    ],
)
def test_traffic(write, options, wanted):
    counts = detpost.count(write(TRAFFIC), **options)
    assert counts == wanted == pickle.loads(pickle.dumps(counts)) and list(counts) == list(wanted) and counts.complete


def test_the_command_prints_each_form(cli, write):
    words = ["count", write(TRAFFIC), "--line", LONG_LINE, "--by", "folder", "--by", "day"]
    assert json.loads(cli(*words, "--json").out)["a"] == {"2026-05-06": crossed(2, 2)}
    assert cli(*words).out.splitlines()[:2] == [
        "folder  day         forward  backward  images  classes",
        "a       2026-05-06        2         2       5  car 2/2",
    ]
    assert list(csv.reader(io.StringIO(cli(*words, "--csv").out[1:])))[:2] == [
        ["folder", "day", "class", "forward", "backward", "images", "failed"],
        ["a", "2026-05-06", "car", "2", "2", "5", "0"],
    ]
    assert cli("count", "run", "--tracks").out == "class  tracks\ncar         3\ndeer        1\n"


@pytest.mark.parametrize("options", [{"tracks": True}, {"line": LINE}])
def test_boxes_without_a_track_are_no_proof_of_absence(write, caplog, options):
    frames = video("a.mp4", drive(50, 150))
    for frame in frames:
        frame["detections"].append(box(label="deer"))
    assert detpost.count(write(frames, every=5), **options).complete
    assert "deer: 2 of 2 boxes left out" in caplog.text and "car:" not in caplog.text
    for frame in frames:
        del frame["detections"][0]
    assert not detpost.count(write(frames, every=5), **options).complete
    assert "a lower --every" in caplog.text


def test_a_count_of_boxes_in_a_video_says_so(cli, write):
    run = write(TRAFFIC, tracked=False)
    assert "counts boxes" in cli("count", run).err and "counts boxes" not in cli("count", run, "--by", "frame").err
    refused = cli("count", run, "--tracks")
    assert refused.status == 2 and f"detpost track {run}" in refused.err


def test_a_photo_s_boxes_are_individuals_only_within_an_event(write):
    run = write([*video("v.mp4", drive(20, 30), [box()]), photo("a.jpg", "06T07:59:50", deer=0, cars=3)])
    total = detpost.count(run, tracks=True)
    assert (total, total.complete) == ({"car": 2}, False)
    assert detpost.count(run, "event", tracks=True) == {"a.jpg": {"car": 3}}


CAMERAS = [
    photo("east/100/1.jpg", "06T23:59:30", deer=2),
    photo("east/100/2.jpg", "07T00:00:29.900", deer=3),
    photo("east/100/3.jpg", "07T00:01:29.900", deer=0),
    photo("east/100/4.jpg", "06T23:59:29", cars=1),  # the names do not follow the clock
    photo("east/101/1.jpg", "07T00:01:31"),
    photo("west/1.jpg", "06T23:59:30"),
    photo("west/2.jpg", None),
]


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        (
            {"by": "event"},
            {"east/100/4.jpg": {"deer": 3, "car": 1}, "east/100/3.jpg": {}}
            | {key: {"deer": 1} for key in ("east/101/1.jpg", "west/1.jpg", "west/2.jpg")},
        ),
        (
            {"by": "event", "gap": 61, "depth": 1, "classes": "deer"},
            {"east/100/4.jpg": {"deer": 3}, "west/1.jpg": {"deer": 1}, "west/2.jpg": {"deer": 1}},
        ),
        ({"events": True}, {"deer": 4, "car": 1}),
        ({"events": True, "gap": 0}, {"deer": 6, "car": 1}),
        (
            {"events": True, "by": "folder,hour", "depth": 1, "classes": "deer"},
            {
                "east": {"2026-05-06T23": {"deer": 1}, "2026-05-07T00": {"deer": 1}},
                "west": {"2026-05-06T23": {"deer": 1}, "unknown": {"deer": 1}},
            },
        ),
        ({"by": "day"}, {"2026-05-06": {"deer": 4, "car": 1}, "2026-05-07": {"deer": 4}, "unknown": {"deer": 1}}),
        ({"by": "folder", "depth": 1}, {"east": {"deer": 7, "car": 1}, "west": {"deer": 2}}),
    ],
)
def test_cameras(write, options, wanted):
    assert detpost.count(write(CAMERAS), **options) == wanted


def test_an_event_with_two_classes_is_one_in_the_table(write):
    table = str(detpost.count(write(CAMERAS), "folder", events=True, depth=1))
    assert table.splitlines()[1].split() == ["east", "2", "5", "deer", "2,", "car", "1"]


def test_tracks_and_times_are_read_back_from_the_csv(write, tmp_path):
    run = write([*TRAFFIC, *video("c.mp4", [box(20), box(60, interpolated=True), box(140)])])
    table = detpost.export(run, "csv", tmp_path / "boxes.csv").path
    assert detpost.count(table, "hour", line=LONG_LINE) == detpost.count(run, "hour", line=LONG_LINE)
    assert detpost.compare(run, table).same
    rows = list(csv.DictReader(table.read_text("utf-8-sig").splitlines()))
    assert list(rows[-2].values())[-7:-2] == ["1.0", "2026-05-06T07:59:59", ".", "1", "1"] and rows[0]["folder"] == "a"


def test_the_csv_of_a_tracked_run_holds_what_the_model_gave(write, tmp_path):
    frames = video("a.mp4", [box(), box(label="deer", score=0.6), box()], drive(200, 200, 200))
    for number, frame in enumerate(frames):
        frame["time"] = number / 10
    plain = write(frames, tracked=False)
    tracked = detpost.track(plain, tmp_path / "tracked", no_images=True)
    path = detpost.export(tracked, "csv", tmp_path / "boxes.csv").path
    assert detpost.count(path) == {"car": 6}
    assert detpost.compare(tracked, path).same and detpost.compare(plain, path).same


def test_a_sub_folder_does_not_end_its_parent_s_event(write):
    run = write([photo(f"site/{name}.jpg", "06T07:00:00") for name in ("a", "m/a", "z")])
    assert sorted(detpost.count(run, "event")) == ["site/a.jpg", "site/m/a.jpg"]


def test_the_gap_is_measured_from_a_video_s_end_and_on_the_camera_s_clock(write):
    clip = video("1.mp4", drive(*range(20, 31)), [box()], start="2026-05-06T07:00:00+00:00")
    run = write([*clip, photo("2.jpg", "06T07:01:09"), photo("3.jpg", "06T07:02:09")])
    assert detpost.count(run, "event") == {"1.mp4": {"car": 2, "deer": 1}, "3.jpg": {"deer": 1}}


def test_a_burst_outlasts_a_change_of_the_zone(write):
    run = write([photo("1.jpg", "06T01:59:59+01:00"), photo("2.jpg", "06T03:00:01+02:00")])
    assert list(detpost.count(run, "event")) == ["1.jpg"]
    assert list(detpost.count(run, "hour")) == ["2026-05-06T01", "2026-05-06T03"]


def test_an_event_with_a_doubtful_photo_is_not_called_empty(write):
    run = write([photo("1.jpg", "06T07:00:00", 0), photo("2.jpg", "06T07:00:01", 0) | {"capped": True}])
    assert detpost.count(run, "event") == {"1.jpg": None}


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("--by region", "--region"),
        ("--by line", "--line"),
        ("--by huor", "'hour'"),
        ("--gap 5", "--by event"),
        ("--by event --gap -1", "--gap"),
        ("--by event --gap nan", "--gap"),
        ("--depth 1", "--by folder"),
        ("--by event --by image", "several images"),
        ("--events --by event", "choose one"),
        ("--events --tracks", "--by event"),
        ("--tracks --by frame", "without --tracks"),
        ("--line 1,2,3", "two ends"),
        ("--line 5,5,5,5", "no length"),
        ("--line 0.5,0,0.5,1", "fractions"),
        ("--line 400,0,400,99", "outside every image"),
        ("--region =0,0,9,9", "no name"),
    ],
)
def test_what_means_nothing_is_refused(cli, write, words, named):
    done = cli("count", write(TRAFFIC), *words.split())
    assert (done.status, done.out) == (2, "") and named in done.err
