import copy
import csv
import io
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image

import detpost
from detpost.core.box_json import as_stored
from detpost.data.filter import filter_for
from detpost.data.scan import Scan
from detpost.formats.load import load
from detpost.runs.layout import LEDGER
from detpost.runs.ledger import ledger_lines, read_source
from detpost.runs.records import record_line

NAMES = ["cat", "dog", "=1+1"]


def box(class_id, score=0.9, left=0):
    return {"box": [left, 0, left + 10, 10], "class_id": class_id, "label": NAMES[class_id], "score": score}


def record(image, *boxes, **more):
    return {"image": image, "width": 99, "height": 99, "detections": boxes, **more}


RECORDS = [
    record("a.jpg", box(1), box(1, 0.4, 50), box(0, 0.5)),
    {"image": "bad.jpg", "error": "damaged"},
    record("clip.mp4", frame=0, time=0.0),
    record("clip.mp4", box(1), frame=1, time=0.5),
    record("clip.mp4", box(1), frame=2, time=1.0),
    record("sub/b.jpg", box(2)),
    record("sub/c.jpg", below=[box(1, 0.2)]),
    record("sub/quiet.mp4", frame=0, time=0.0),
    record("torn.mp4", frame=0, time=0.0),
    {"image": "torn.mp4", "error": "cut short"},
]


@pytest.fixture
def write(tmp_path, cli):
    def write(records=RECORDS, settings=(), **more):
        (tmp_path / "run").mkdir(exist_ok=True)
        for one in records:
            (path := tmp_path / "src" / one["image"]).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(os.fsencode(one["image"]))
        settings = {"conf": 0.25, "floor": 0.125, **dict(settings)}
        header = {"format": 1, "card": {"names": NAMES}, "settings": settings, "sources": {"root": f"{tmp_path}/src"}}
        Path("run/run.json").write_text(json.dumps(header | more))
        Path("run/detections.jsonl").write_text("".join(json.dumps(one) + "\n" for one in records))
        Path("run", LEDGER).parent.mkdir(exist_ok=True)
        entries = (read_source(one["image"], tmp_path / "src" / one["image"])[0] for one in records)
        Path("run", LEDGER).write_bytes(ledger_lines(entries))

    write()
    return write


def keys(paths):
    return [str(path).partition("/src/")[2] for path in paths]


@pytest.mark.parametrize(
    ("words", "wanted"),
    [
        ("", ["a.jpg", "clip.mp4", "sub/b.jpg"]),
        ("--classes dog --conf 0.15", ["a.jpg", "clip.mp4", "sub/c.jpg"]),
        ("--classes dog --min-count 2", ["a.jpg"]),
        ("--conf dog=0.95 --conf cat=0.6", ["sub/b.jpg"]),
        ("--region 40,0,99,99", ["a.jpg"]),
        ("--empty", ["sub/c.jpg", "sub/quiet.mp4"]),
        ("--empty --classes cat", ["clip.mp4", "sub/b.jpg", "sub/c.jpg", "sub/quiet.mp4"]),
    ],
)
def test_select(cli, write, words, wanted):
    done = cli("select", "run", *words.split())
    assert keys(done.out.splitlines()) == wanted
    assert done.status == 1 and "bad.jpg failed in the run: damaged" in done.err


def test_an_unfinished_run_has_no_empty_video_and_lists_a_video_once(cli, write):
    write([RECORDS[3], RECORDS[6], RECORDS[4], RECORDS[7]], finished=False)
    done = cli("select", "run", "--empty")
    assert keys(done.out.splitlines()) == ["sub/c.jpg"]
    assert "unfinished" in done.err and "sub/quiet.mp4 is not called empty" in done.err
    assert keys(detpost.select("run")) == ["clip.mp4"]


def test_copies_keep_folders_and_overwrite_nothing(cli, write):
    write([one for one in RECORDS if "error" not in one])
    assert cli("select", "run", "--copy-to", "out").status == 0
    assert Path("out/sub/b.jpg").read_bytes() == Path("src/sub/b.jpg").read_bytes()
    assert Path("out/a.jpg").stat().st_mtime_ns == Path("src/a.jpg").stat().st_mtime_ns
    assert cli("select", "run", "--copy-to", "out").status == 0
    Path("out/a.jpg").write_text("mine")
    done = cli("select", "run", "--copy-to", "out")
    assert done.status == 1 and "in the way" in done.err and Path("out/a.jpg").read_text() == "mine"


def test_a_key_cannot_lead_a_copy_out_of_its_folder(write):
    write([record("../x.jpg", box(0))])
    assert detpost.select("run", copy_to="out/deep").failed == 1
    assert not Path("out/x.jpg").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse these names")
def test_odd_names_pipe_into_detect(cli, write_image, model):
    names = sorted(["-a b.png", "line\nbreak.png", "quote'\".png", "back\\slash.png", "\udcff.png", "猫.png"])
    for name in names:
        write_image(f"src/{name}")
    cli("src", "-m", model, "-o", "run", "--no-images")

    def call(*words, **more):
        return subprocess.run([sys.executable, "-m", "detpost", *map(str, words)], capture_output=True, **more)

    assert call("-", "-m", model, "-o", "again", input=call("select", "run", "-0").stdout).returncode == 0
    assert [one.image for one in detpost.read_run("again")] == names
    plain = call("select", "run")
    assert plain.returncode == 1 and b"pass -0" in plain.stderr
    assert keys(os.fsdecode(plain.stdout).splitlines()) == [name for name in names if "\n" not in name]


@pytest.mark.parametrize(
    ("by", "wanted"),
    [
        ("class", {"dog": 4, "=1+1": 1, "cat": 1}),
        ("folder", {".": {"dog": 4, "cat": 1}, "sub": {"=1+1": 1}}),
        ("image", {"a.jpg": {"dog": 2, "cat": 1}, "bad.jpg": None, "clip.mp4": {"dog": 2}, "sub/c.jpg": {}}),
        ("image", {"torn.mp4": None, "sub/quiet.mp4": {}}),
        ("frame", {"clip.mp4#0": {}, "clip.mp4#1": {"dog": 1}, "torn.mp4#0": {}, "torn.mp4": None}),
    ],
)
def test_count(cli, write, by, wanted):
    counts = detpost.count("run", by=by)
    assert {key: counts[key] for key in wanted} == wanted and counts.failed == 2
    assert json.loads(cli("count", "run", "--by", by, "--json").out) == counts == copy.deepcopy(counts)
    assert cli("count", "run", "--by", by).out == f"{counts}\n"
    assert cli("count", "run", "--by", by, "--csv").out == counts.to_csv()


def test_the_table_and_the_csv(cli, write):
    assert cli("count", "run").out.splitlines()[:2] == ["class  boxes  images", "dog        4       3"]
    rows = list(csv.reader(io.StringIO(cli("count", "run", "--by", "image", "--csv").out.removeprefix("\ufeff"))))
    assert rows[0] == ["image", "class", "boxes", "failed"]
    assert all(row in rows for row in (["bad.jpg", "", "", "1"], ["sub/c.jpg", "", "0", "0"]))
    assert ["sub/b.jpg", "'=1+1", "1", "0"] in rows
    assert json.loads(cli("count", "run", "--conf", "1", "--json").out) == {}


@pytest.mark.parametrize("options", [{}, {"conf": [0.15, "dog=0.5"]}, {"classes": "dog", "region": "0,0,30,30"}])
def test_the_stream_keeps_what_the_filter_keeps_of_a_record(write, options):
    run = load("run")
    chosen = filter_for(run, options)
    assert [sorted(match.labels) for match in Scan(run, chosen)] == [sorted(chosen(one).labels) for one in run]


def test_another_format_is_counted_alike(cli, write):
    cli("export", "run", "--to", "csv", "-o", "boxes.csv")
    assert detpost.count("boxes.csv", conf={"cat": 0.6}) == {"dog": 4, "=1+1": 1}
    assert keys(detpost.select("boxes.csv", classes="cat", images="src")) == ["a.jpg"]


def test_what_would_mislead_is_reported(cli, write):
    write([RECORDS[0], record("b.jpg", capped=True), RECORDS[0]], {"classes": [0, 1]})
    Path("src/a.jpg").unlink()
    done = cli("select", "run", "--classes", "1")
    assert all(words in done.err for words in ("--max-det", "has one already", "paths are not"))


def replace_source(write):
    Path("src/b.tif").write_text("b.TIF")  # of the same size


def add_page(write):
    pages = [Image.new("RGB", (9, 9)), Image.new("RGB", (9, 9), "red")]
    pages[0].save("src/b.tif", save_all=True, append_images=pages[1:])
    entries = [read_source(name, f"src/{name}")[0] for name in ("a.jpg", "b.tif")]
    Path("run", LEDGER).write_bytes(ledger_lines(entries))


GAPS = {
    "has changed since the run": replace_source,
    "only the first of its pages": add_page,
    "cut off by --max-det": lambda write: write([record("a.jpg"), record("b.tif", box(0), capped=True)]),
    "NaN or infinity": lambda write: write([record("a.jpg"), record("b.tif", invalid=3)]),
}


@pytest.mark.parametrize("reason", GAPS)
def test_no_absence_is_claimed_where_detpost_did_not_look(cli, write, reason):
    write([record("a.jpg"), record("b.tif")])
    assert keys(detpost.select("run", empty=True, classes="dog")) == ["a.jpg", "b.tif"]
    GAPS[reason](write)
    commands = ["select run --empty", "count run --by image --json", "export run --to yolo -o out"]
    listed, counted, exported = (cli(*command.split(), "--classes", "dog") for command in commands)
    assert [(done.status, reason in done.err) for done in (listed, counted, exported)] == [(1, True)] * 3
    assert keys(listed.out.splitlines()) == ["a.jpg"]
    assert json.loads(counted.out) == {"a.jpg": {}, "b.tif": None}
    assert [path.name for path in Path("out/labels").iterdir()] == ["a.txt"]
    results = [
        detpost.select("run", empty=True, classes="dog"),
        detpost.count("run", classes="dog"),
        detpost.export("run", "csv", "out.csv", classes="dog"),
    ]
    assert [(result.failed, result.complete) for result in results] == [(1, False)] * 3


def test_a_replaced_image_is_not_listed_or_exported_with_its_old_boxes(cli, write):
    write([record("a.jpg", box(1)), record("b.tif", box(1))])
    replace_source(write)
    listed = cli("select", "run")
    assert (listed.status, keys(listed.out.splitlines())) == (1, ["a.jpg"])
    assert cli("export", "run", "--to", "coco", "-o", "out.json").status == 1
    assert [entry["file_name"] for entry in json.loads(Path("out.json").read_text())] == ["a.jpg"]


def test_an_image_with_two_records_is_not_called_empty(cli, write):
    write([record("a.jpg"), record("b.jpg"), record("a.jpg", box(1))])
    Path("run/run.json").unlink()
    done = cli("select", "run/detections.jsonl", "--empty")
    assert (done.status, done.out) == (1, "b.jpg\n")
    assert not detpost.count("run/detections.jsonl").complete


def test_a_copied_source_is_still_the_same_file(write):
    write([record("a.jpg")])
    shutil.copytree("src", "copy/src")
    assert detpost.select("run", empty=True, images="copy/src") == [Path("copy/src/a.jpg").absolute()]


@pytest.mark.parametrize("lost", [f"run/{LEDGER}", "src/a.jpg"])
def test_the_list_of_empty_images_needs_proof_of_each_file(cli, write, lost):
    write([record("a.jpg")])
    Path(lost).unlink()
    listed = cli("select", "run", "--empty")
    assert (listed.status, listed.out) == (1, "")


def test_a_count_needs_proof_of_the_files_that_are_there(cli, write):
    write([record("a.jpg", box(1)), record("b.tif")])
    recorded = {"a.jpg": {"dog": 1}, "b.tif": {}}
    Path("run", LEDGER).unlink()
    unverified = detpost.count("run", "image")
    assert (unverified, unverified.complete) == (recorded | {"b.tif": None}, False)
    trusted = detpost.count("run", "image", as_recorded=True)
    assert (trusted, trusted.complete) == (recorded, True)
    shutil.rmtree("src")
    archived = cli("count", "run", "--by", "image", "--json")
    assert (archived.status, json.loads(archived.out)) == (0, recorded) and "2 files are not there" in archived.err


def test_sources_are_verified_in_any_order(write, monkeypatch):
    monkeypatch.setattr("detpost.runs.ledger._PART_BYTES", 200)
    names = [f"{number}.jpg" for number in range(9)]
    write(list(map(record, names)))
    Path("src/4.jpg").write_text("other")
    for order in (names, names[::-1]):
        coverage = load("run").coverage
        assert [name for name in order if coverage.source_gap(name, f"src/{name}")] == ["4.jpg"]


@pytest.mark.parametrize("command", ["select run --empty", "count run", "export run --to voc -o out"])
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--classes dog", "did not look for dog"),
        ("--classes cat --conf 0.1", "under the run's floor"),
        ("--classes cat --conf 0.15", "the model's own threshold"),
    ],
)
def test_a_question_that_the_run_cannot_answer_is_refused(cli, write, command, options, words):
    write([record("a.jpg")], {"classes": [0]}, baked={"conf": 0.2})
    done = cli(*command.split(), *options.split())
    assert (done.status, done.out, words in done.err, Path("out").exists()) == (2, "", True, False)
    assert cli(*command.split(), "--classes", "cat", "--conf", 0.2).status == 0


def test_a_run_of_some_classes_calls_no_image_empty_of_all(cli, write):
    write([record("a.jpg")], {"classes": [0]})
    assert "add --classes cat" in cli("select", "run", "--empty").err
    write([record("a.jpg")], {"classes": [0, 1, 2]})
    assert keys(detpost.select("run", empty=True)) == ["a.jpg"]


def test_a_video_with_skipped_frames_is_not_empty(cli, write):
    write([record("v.mp4", frame=0), record("v.mp4", frame=5)], {"every": 5})
    done = cli("select", "run", "--empty")
    assert (done.status, done.out) == (1, "") and "--every" in done.err
    assert detpost.count("run", by="image") == {"v.mp4": None}
    assert detpost.count("run", by="frame") == {"v.mp4#0": {}, "v.mp4#5": {}}


@pytest.mark.parametrize("command", ["select run", "count run", "export run --to yolo -o out"])
def test_an_unfinished_run_gives_status_1(cli, write, command):
    write([RECORDS[0]], finished=False)
    assert cli(*command.split()).status == 1


@pytest.mark.parametrize(
    ("capped", "conf", "complete"),
    [
        (True, None, False),
        (True, 0.3, False),
        (True, 0.5, True),  # the boxes that were dropped scored 0.4 at most
        (True, {"dog": 0.5}, False),
        (False, None, True),
        (False, 0.3, True),
        (False, 0.2, False),  # the record is full, so weaker boxes may be missing
    ],
)
def test_a_count_is_complete_only_if_no_cap_reaches_its_threshold(write, capped, conf, complete):
    write([record("a.jpg", box(1), box(1, 0.4, 50), capped=capped)], {"max_det": 2})
    assert detpost.count("run", conf=conf).complete == complete


def test_a_model_s_own_limit_counts_under_the_run_s_threshold(write):
    write([record("a.jpg", box(1), cut_off_at=0.2)])
    assert [detpost.count("run", conf=conf).complete for conf in (None, 0.2, 0.15)] == [True, True, False]
    (stored,) = detpost.read_run("run")
    assert json.loads(record_line(replace(stored, detections=as_stored(stored.detections[:1]))))["cut_off_at"] == 0.2


def test_a_box_in_any_region_counts_once(cli, write):
    write([RECORDS[0]])
    regions = "--region", "0,0,20,20", "--region", "40,0,99,99", "--region", "2,2,99,99"
    assert json.loads(cli("count", "run", "--json", *regions[:4]).out) == {"dog": 2, "cat": 1}
    assert json.loads(cli("count", "run", "--json", *regions).out) == {"dog": 2, "cat": 1}


@pytest.mark.parametrize(
    "words", ["select run --empty --min-count 2", "select run --min-count 0", "count run --csv --json"]
)
def test_refuses(cli, write, words):
    done = cli(*words.split())
    assert (done.status, done.out) == (2, "") and words.split()[2] in done.err


def test_a_sampled_video_without_boxes_may_be_a_further_event(cli, write):
    write([record("a.mp4", box(1), frame=0), record("b.mp4", frame=0)], {"every": 5})
    done = cli("count", "run", "--events")
    assert done.status == 1 and done.err.count("b.mp4 is not counted as empty") == 1
