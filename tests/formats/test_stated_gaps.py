"""What a run lacks stays known in its exports."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import detpost
from detpost.formats import table
from detpost.runs.gaps_note import GapsNote, read_note
from detpost.runs.report import report_block
from tests.cli.test_export import CAT, FAILED, SOFA, make, record
from tests.clips import make_clip
from tests.formats.loading import load_results
from tests.formats.test_truth import made

KITTEN = CAT | {"box": [100, 10, 150, 60]}
WHOLE = [record("a.jpg", SOFA, KITTEN), record("b.jpg", SOFA)]
TARGETS = [
    ("coco", {}),
    ("coco", {"dataset": True}),
    ("yolo", {}),
    ("voc", {}),
    ("cvat", {}),
    ("csv", {}),
    ("darknet", {}),
    ("dota", {"scores": True}),
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made(tmp_path, {"photos/a.jpg": None, "photos/b.jpg": None})


def codes_of(to, options, **chosen):
    detpost.export("run", to, "out", overwrite=True, **options, **chosen)
    changes = detpost.compare("out", "whole.jsonl", images="photos", max_lost=0).to_dict()
    return [gap["code"] for gap in changes.get("gaps", [])]


@pytest.mark.parametrize(("to", "options"), TARGETS)
def test_an_export_has_the_gaps_of_its_run(to, options):
    make(*WHOLE)
    shutil.copy("run/detections.jsonl", "whole.jsonl")
    assert codes_of(to, options, classes="sofa") == ["not-searched"]
    assert codes_of(to, options, classes="sofa,cat") == []
    make(WHOLE[0], record("b.jpg", SOFA, capped=True))
    assert codes_of(to, options) == ["cut-off"]
    assert [image.detections.capped for image in load_results("out")] == [False, True]
    assert not detpost.evaluate("whole.jsonl", "out", images="photos", min_ap=0.1).passed
    make(*WHOLE)
    assert codes_of(to, options) == []
    header = Path("run/run.json")
    header.write_text(header.read_text().replace("{", '{"finished": false, ', 1))
    assert codes_of(to, options) == ["unfinished"]


@pytest.mark.parametrize("to", ["yolo", "voc", "cvat", "csv", "megadetector"])
def test_an_export_knows_which_classes_were_searched(to):
    make(record("a.jpg", SOFA), record("b.jpg"))
    header = Path("run/run.json")
    header.write_text(header.read_text().replace('"conf"', '"classes": [1, 2], "conf"').replace('""', '"dog"'))
    detpost.export("run", to, "out")
    assert [path.name for path in detpost.select("out", classes="sofa", empty=True, images="photos")] == ["b.jpg"]
    assert detpost.compare("out", "run", images="photos", max_lost=0).passed
    with pytest.raises(detpost.DetpostError, match="looked only for dog, sofa"):
        detpost.select("out", empty=True, images="photos")
    with pytest.raises(detpost.DetpostError, match=r"did not look for cat|no class 'cat'"):
        detpost.draw("out", blur=True, classes="cat", images="photos")


def test_ground_truth_of_chosen_classes_is_whole():
    make(*WHOLE)
    detpost.export("run", "voc", "labels")
    detpost.export("labels", "yolo", "sofas", classes="sofa")
    assert detpost.evaluate("run", "sofas", images="photos", min_ap=0.9).passed


def test_a_folder_of_sequences_has_the_gaps():
    make(record("a.mp4", SOFA, frame=0, capped=True), record("b.mp4", SOFA, frame=0))
    detpost.export("run", "mot", "out")
    assert not detpost.count("out").complete
    assert [frame.detections.capped for frame in detpost.track("out", "tracked")] == [True, False]


def frames_with(*boxes, numbers=range(4)):
    return [record("a.mp4", *boxes, frame=frame, time=frame / 25) for frame in numbers]


def assert_proves_no_absence(cli, results, reason="lacks the boxes that were in none"):
    for command in ("draw", "--blur"), ("select", "--empty", "--classes", "0"):
        done = cli(*command, results, "--images", "photos")
        assert (done.status, done.out) == (2, "")
        assert f"{reason}; name a folder that `detect` wrote" in done.err


@pytest.mark.parametrize("out", ["a.mp4.txt", "gt.txt"])
def test_one_file_of_tracks_proves_no_absence(cli, out):
    make_clip("photos/a.mp4", 4, size=(200, 100))
    make(*frames_with(SOFA, numbers=range(3)), *frames_with(SOFA, KITTEN, numbers=[3]))
    assert detpost.export(detpost.track("run", "tracked"), "mot", out).boxes == 4
    assert_proves_no_absence(cli, out)
    counts = detpost.count(out, tracks=True)
    assert (counts, counts.complete) == ({"0": 1}, True)


def test_nor_does_what_is_made_of_a_trackers_file(cli):
    make_clip("photos/a.mp4", 4, size=(200, 100))
    Path("a.mp4.txt").write_text("".join(f"{frame},1,10,20,50,60,0.9,-1,-1,-1\n" for frame in range(1, 5)))
    detpost.export("a.mp4.txt", "csv", "boxes.csv")
    detpost.track("a.mp4.txt", "tracked", no_images=True)
    detpost.export("tracked", "csv", "tracks.csv")
    for results in "boxes.csv", "tracked":
        assert_proves_no_absence(cli, results)
    assert_proves_no_absence(cli, "tracks.csv", "may lack boxes of a class, or describe other files")


@pytest.mark.parametrize(
    ("name", "rest"), [("det/det.txt", "-1,10,20,50,60,0.9"), ("gt/gt.txt", "1,10,20,50,60,1,1,1")]
)
def test_detections_and_ground_truth_of_a_sequence_can_be_blurred(name, rest):
    made(Path(), {"street/img1/1.jpg": None, f"street/{name}": f"1,{rest}\n"})
    drawn = detpost.draw("street", blur=True, images="street", out="blurred")
    assert (drawn.images, drawn.failed) == (1, 0)


def test_a_file_without_classes_answers_for_no_other_class(cli):
    make_clip("photos/a.mp4", 4, size=(200, 100))
    make(*frames_with(SOFA, KITTEN))
    detpost.export("run", "mot", "a.mp4.txt", classes="sofa")
    around_kitten = "--region", "120,30,130,40"
    for command in ("draw", "--blur", "--classes", 2), ("count", "--classes", 2), ("select", "--empty", *around_kitten):
        done = cli(*command, "a.mp4.txt", "--images", "photos")
        assert done.status == 2 and "--classes 0" in done.err
    assert len(detpost.select("a.mp4.txt", empty=True, classes=0, region=around_kitten[1], images="photos")) == 1


def state_every(step):
    header = Path("run/run.json")
    header.write_text(header.read_text().replace('"conf"', f'"every": {step}, "conf"'))


@pytest.mark.parametrize("gap", ["every", "region", "left-out", "from=report", "only=tracks"])
def test_one_sequence_file_is_refused_where_it_would_hide_a_gap(cli, gap):
    make(*frames_with(SOFA, numbers=[0, 3]), *([{"image": "a.mp4", "error": "damaged"}] if gap == "left-out" else []))
    arguments = ["run", "--region", "0,0,200,50"] if gap == "region" else ["run"]
    if gap == "every":
        state_every(3)
    if gap == "from=report":
        Path("copy.txt").write_text("".join(map(report_block, detpost.read_run("run"))))
        arguments = ["copy.txt"]
    if gap == "only=tracks":  # by way of a format without track numbers
        Path("a.mp4.txt").write_text("1,1,10,20,50,60,0.9,-1,-1,-1\n")
        arguments = [detpost.export("a.mp4.txt", "coco", "boxes.json").path]
    done = cli("export", *arguments, "--to", "mot", "-o", "out")
    assert done.status == 2 and gap in done.err and "a folder" in done.err and not Path("out").exists()
    Path("out").mkdir()
    assert cli("export", *arguments, "--to", "mot", "-o", "out").status == (gap == "left-out")
    assert gap in Path("out/DETPOST-GAPS").read_text()


def test_frames_that_were_not_run_are_not_filled_in():
    make(*frames_with(numbers=[0]), *frames_with(SOFA, numbers=[3]))
    state_every(3)
    Path("out").mkdir()
    detpost.export("run", "mot", "out")
    assert [frame.frame for frame in load_results("out")] == [0, 3]


def test_a_folder_of_sequences_may_start_with_an_empty_one():
    make(record("a.mp4", frame=0), record("b.mp4", SOFA, frame=0))
    detpost.export("run", "mot", "out")
    assert [frame.title for frame in load_results("out")] == ["b#0"]


@pytest.mark.parametrize(("to", "options"), [("coco", {"dataset": True}), ("cvat", {}), ("darknet", {})])
def test_a_damaged_video_is_not_counted_as_empty(to, options):
    make(*frames_with(), {"image": "a.mp4", "error": "damaged"})
    detpost.export("run", to, "out", **options)
    counts = detpost.count("out", by="image")
    assert (counts["a.mp4"], counts.complete) == (None, False)


@pytest.mark.parametrize(("frames", "is_empty"), [([0, 1, 2], True), ([0, 5], False), ([0], False), ([7, 8], False)])
def test_a_sampled_video_is_not_empty_in_an_export(frames, is_empty):
    make(*(record("a.mp4", frame=frame) for frame in frames), record("a.jpg", SOFA))
    detpost.export("run", "csv", "out")
    selected = detpost.select("out", empty=True)
    assert (len(selected), selected.complete) == (is_empty, is_empty)


def test_a_failed_image_is_not_empty_in_a_list_of_results():
    make(WHOLE[0], FAILED)
    detpost.export("run", "coco", "out")
    assert [(image.title, image.error is None) for image in load_results("out")] == [
        ("a.jpg", True),
        ("bad.jpg", False),
    ]


def test_the_labels_folder_alone_has_the_gaps():
    make(record("a.jpg", SOFA, invalid=2))
    detpost.export("run", "yolo", "out")
    assert not detpost.count("out/labels", images="photos").complete


def test_a_format_without_a_place_for_them_is_refused(monkeypatch):
    csv = table.writable()["csv"]
    monkeypatch.setattr(table, "FORMATS", [replace(csv, write=lambda _request: ["boxes"])])
    make(record("a.jpg", SOFA, capped=True))
    with pytest.raises(detpost.DetpostError, match="no place to say so"):
        detpost.export("run", "csv", "out")
    assert not Path("out").exists()


@pytest.mark.parametrize(("most", "codes"), [(20, ["cut-off"]), (21, []), (30, [])])
def test_a_copied_report_shows_its_cap_by_where_it_stops(most, codes):
    crowd = [CAT | {"box": [6 * place, 20, 6 * place + 5, 40], "score": 0.9 - place / 100} for place in range(30)]
    sparse = record("b.jpg", KITTEN | {"score": 0.26})
    make(record("a.jpg", *crowd[:most]), sparse)
    Path("copy.txt").write_text("".join(map(report_block, detpost.read_run("run"))))
    make(record("a.jpg", *crowd), sparse)
    changes = detpost.compare("copy.txt", "run", max_lost=0)
    assert [gap["code"] for gap in changes.to_dict().get("gaps", [])] == codes and changes.passed == (not codes)


def test_a_cap_of_any_number_shows_where_several_images_stop_at_it():
    crowd = [CAT | {"box": [6 * place, 20, 6 * place + 5, 40], "score": 0.9 - place / 100} for place in range(5)]
    sparse = record("c.jpg", KITTEN | {"score": 0.26})
    make(record("a.jpg", *crowd[:3]), record("b.jpg", *crowd[:3]), sparse)
    Path("copy.txt").write_text("".join(map(report_block, detpost.read_run("run"))))
    make(record("a.jpg", *crowd), record("b.jpg", *crowd), sparse)
    assert [gap["code"] for gap in detpost.compare("copy.txt", "run", max_lost=0).to_dict()["gaps"]] == ["cut-off"]


def test_any_title_comes_back_and_a_long_list_stands_for_all():
    title = 'é "x";a=b/--<&>.jpg'
    Path("note").write_text(f"<a>{GapsNote(cut_off=[title], invalid=[*map(str, range(5000))]).to_text()}</a>")
    assert read_note(Path("note")) == GapsNote(cut_off=[title], invalid=["all"])


def test_an_export_of_a_sampled_video_states_its_step():
    make(record("a.mp4", SOFA, frame=0), record("a.mp4", SOFA, frame=5))
    state_every(5)
    detpost.export("run", "csv", "out")
    assert load_results("out").coverage.every == 5
    assert detpost.track("out", "tracked").info.settings.every == 5


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("offset", [0, 2**18 - 20, 2**18 - 5, 2**19])
def test_a_note_is_found_anywhere_in_any_text(offset, encoding):
    note = GapsNote(cut_off=["a.jpg", "b.jpg"])
    Path("note").write_text(" " * offset + note.to_text(), encoding)
    assert read_note(Path("note")) == note


def test_ground_truth_that_hides_its_limits_passes_a_gate_only_as_a_subset():
    make(*WHOLE)
    Path("report.txt").write_text("".join(report_block(found) for found in detpost.read_run("run")))
    assert not detpost.evaluate("run", "report.txt", min_ap=0.5).passed
    assert detpost.evaluate("run", "report.txt", min_ap=0.5, subset=True).passed


def test_results_of_a_region_pass_a_gate_only_as_a_subset():
    make(*WHOLE)
    detpost.export("run", "csv", "part.csv", region=[0, 0, 200, 100])
    assert not detpost.evaluate("part.csv", "run", min_ap=0.5).passed
    assert detpost.evaluate("part.csv", "run", min_ap=0.5, subset=True).passed


def test_a_file_of_tracks_vouches_only_for_other_tracks():
    make(*frames_with(SOFA, numbers=range(4)))
    detpost.export(detpost.track("run", "tracked", no_images=True), "mot", "a.mp4.txt")
    assert detpost.compare("a.mp4.txt", "a.mp4.txt", max_lost=0).passed
    assert "tracks-only" in [gap["code"] for gap in detpost.compare("a.mp4.txt", "run").to_dict()["gaps"]]
    assert not detpost.evaluate("run", "a.mp4.txt", min_ap=0).passed
