"""--min-ap passes only on evidence. Each case but the first would pass on its AP alone."""

import json
import shutil
from pathlib import Path

import pytest

import detpost
from tests import graphs
from tests.browser import data_of, images_of

LABELS = "".join(
    f"{class_id} {' '.join(str(value / 64) for value in graphs.cxcywh(box))}\n" for box, class_id, _ in graphs.PLANTED
)


@pytest.fixture
def data_set(cli, write_image, model):
    """A YOLO data set whose splits number their images alike. The model is right on every image."""
    for split, level in {"val": 200, "test": 100}.items():
        Path(f"ds/labels/{split}").mkdir(parents=True)
        for number in range(10):
            write_image(f"ds/images/{split}/{number}.png", (64, 64), level + number)
            Path(f"ds/labels/{split}/{number}.txt").write_text(LABELS)
    Path("ds/data.yaml").write_text("val: images/val\ntest: images/test\nnames: [cat, dog, fox]\n")

    def detect(sources="ds/images/val", out="run", **options):
        return detpost.detect(sources, model=model, out=out, no_images=True, device="cpu", **options)

    return detect


def gate(cli, *more, run="run", truth="ds/data.yaml"):
    return cli("eval", run, "--truth", truth, "--min-ap", 0.4, *more)


def gap_codes(run="run", truth="ds/data.yaml", **options):
    scores = detpost.evaluate(run, truth, min_ap=0.4, **options)
    codes = [gap["code"] for gap in scores.to_dict()["gaps"]]
    assert scores.coco["AP"] >= 0.4 and scores.passed == (not codes)
    return codes


def test_a_whole_run_passes(cli, data_set):
    data_set()
    done = gate(cli)
    assert (done.status, done.err) == (0, "")


def test_some_images_pass_only_as_a_subset(cli, data_set):
    data_set(["ds/images/val/0.png", "ds/images/val/1.png"])
    done = gate(cli)
    assert done.status == 1 and "INCONCLUSIVE: --min-ap 0.4: the run lacks 8 images" in done.err
    assert gate(cli, "--subset").status == cli("eval", "run", "--truth", "ds/data.yaml").status == 0


def test_an_unfinished_run_is_no_subset(data_set):
    data_set()
    records = Path("run/detections.jsonl")
    records.write_text("".join(records.read_text().splitlines(keepends=True)[:3]))
    assert gap_codes() == gap_codes(subset=True) == ["unfinished"]


def test_a_failed_image_is_no_subset(data_set):
    Path("ds/images/val/3.png").write_bytes(b"no image")
    data_set()
    assert gap_codes() == gap_codes(subset=True) == ["failed"]


def test_unsearched_classes_are_missed_unless_they_are_left_out(data_set):
    data_set(classes="dog")
    plain, subset = (detpost.evaluate("run", "ds/data.yaml", subset=subset).to_dict() for subset in (False, True))
    assert (plain["coco"]["AP"], subset["coco"]["AP"]) == (0.5, 1)
    assert [(caveat["kind"], caveat["AP"]) for caveat in plain["caveats"]] == [("not-searched", 1)]
    assert subset["caveats"] == [] and any("did not look for: fox" in note for note in subset["notes"])


def test_a_class_that_does_not_join_stays_missed_in_a_subset(data_set):
    data_set(names=["cat", "dog", "vixen"])
    assert detpost.evaluate("run", "ds/data.yaml", subset=True).coco["AP"] == 0.5


@pytest.mark.parametrize("truth", ["ds/data.yaml", "labels"])
@pytest.mark.parametrize(("lost", "codes"), [(0, []), (1, ["images-unlabelled"])])
def test_an_image_without_a_label_file_may_have_lost_it(data_set, truth, lost, codes):
    data_set()
    for number in range(10 - lost, 10):
        Path(f"ds/labels/val/{number}.txt").unlink()
    shutil.copytree("ds/labels/val", "labels")
    assert (gap_codes(truth=truth), gap_codes(truth=truth, subset=True)) == (codes, [])


def test_lost_xml_files_are_noticed(data_set):
    detpost.export(data_set(), to="voc", out="voc")
    for path in sorted(Path("voc").rglob("*.xml"))[2:]:
        path.unlink()
    assert gap_codes(truth="voc") == ["images-unlabelled"]


def test_a_run_may_have_more_images_than_an_annotation_file(data_set):
    detpost.export(data_set(["ds/images/val/0.png"], "part"), to="coco", dataset=True, out="truth.json")
    data_set()
    assert gap_codes(truth="truth.json") == []
    assert (gap_codes(truth="part"), gap_codes(truth="part", subset=True)) == (["images-unlabelled"], [])


@pytest.mark.parametrize("more", [[], ["--subset"], ["--images", "ds/images/test"]])
@pytest.mark.parametrize("truth", ["ds/data.yaml", "ds/labels/val"])
def test_a_run_on_another_split_is_refused(cli, data_set, truth, more):
    data_set("ds/images/test")
    done = cli("eval", "run", "--truth", truth, *more)
    assert done.status == 2 and "made on the test split" in done.err and "labels the val split" in done.err
    assert gate(cli, truth="ds/labels/test").status == 0


def test_other_images_pass_no_gate_whatever_their_folder_is_called(data_set):
    shutil.copytree("ds/images/test", "monday")
    data_set("monday")
    assert gap_codes() == gap_codes(subset=True) == ["other-split"]


def test_copies_in_a_folder_named_test_are_no_other_split(data_set):
    shutil.copytree("ds/images/val", "test")
    data_set("test")
    assert gap_codes() == []


def test_names_alone_only_stop_the_gate_until_the_images_are_named(data_set):
    Path("elsewhere").mkdir()
    detpost.export(data_set("ds/images/test"), to="coco", dataset=True, out="elsewhere/instances_val2017.json")
    truth = "elsewhere/instances_val2017.json"
    assert (gap_codes(truth=truth), gap_codes(truth=truth, images="ds/images/test")) == (["other-split"], [])


@pytest.mark.parametrize(("min_ap", "passed"), [(0.5, True), (0.51, False)])
def test_without_scores_the_order_of_the_file_does_not_decide(data_set, min_ap, passed):
    rows = [
        f"{number}.png,{graphs.NAMES[c]},{','.join(map(str, box))}"
        for number in range(10)
        for box, c, _ in graphs.PLANTED
    ]
    rows += [f"9.png,{label},{left},50,{left + 2},60" for label in ("dog", "fox") for left in range(0, 40, 4)]
    Path("boxes.csv").write_text("\n".join(["image,class,x1,y1,x2,y2", *rows]))
    scores = detpost.evaluate("boxes.csv", "ds/data.yaml", min_ap=min_ap)
    assert (scores.coco["AP"], scores.passed) == (1, passed)


def test_output_that_was_not_finite_is_no_evidence(data_set):
    data_set()
    records = Path("run/detections.jsonl")
    first, *rest = records.read_text().splitlines(keepends=True)
    records.write_text("".join([json.dumps(json.loads(first) | {"invalid": 3}) + "\n", *rest]))
    assert gap_codes() == ["invalid-output"]


def test_options_without_effect_are_reported(cli, data_set):
    data_set()
    done = gate(
        cli,
        "--ignore-difficult",
        "--sigmas",
        0.1,
        "--names",
        "ds/data.yaml",
        "--truth-names",
        "ds/data.yaml",
        "--box-format",
        "xywh",
    )
    for flag in ("--ignore-difficult", "--sigmas", "--names", "--truth-names", "--box-format"):
        assert f"{flag} has no effect" in done.out or f"{flag} is not used" in done.err, flag


def test_box_format_reaches_the_ground_truth_beside_a_run(data_set):
    data_set()
    rows = [
        f"{n}.png,{graphs.NAMES[c]},{','.join(map(str, graphs.cxcywh(box)))}"
        for n in range(10)
        for box, c, _ in graphs.PLANTED
    ]
    Path("truth.csv").write_text("\n".join(["image,class,x,y,width,height", *rows]))
    assert detpost.evaluate("run", "truth.csv", box_format="cxcywh").coco["AP"] == 1


@pytest.mark.parametrize("flag", ["--html", "--save-bands"])
def test_no_output_replaces_a_file_of_the_users(cli, data_set, flag):
    data_set()
    Path("mine").write_text("my notes")
    for path in ("mine", "ds/data.yaml", "run/run.json"):
        before = Path(path).read_bytes()
        done = gate(cli, flag, path)
        assert (done.status, done.out, Path(path).read_bytes()) == (2, "", before)
    assert "a file of its own" in gate(cli, "--html", "new", "--save-bands", "new").err


def test_a_page_holds_no_local_path(cli, data_set, tmp_path):
    data_set()
    Path("ds/labels/val/0.txt").write_text(LABELS * 2)  # the warning about it names the file
    home = tmp_path / "Jo Doe"
    home.mkdir()
    for name in ("ds", "run"):
        shutil.move(name, home)
    shutil.copytree(home / "run", home / "other")
    for runs in (home / "run", [home / "run", Path("Jo Doe/other")]):
        scores = detpost.evaluate(runs, home / "ds/data.yaml", bands=True)
        page = scores.to_html()
        assert "0.txt" in page and "data.yaml" in page
        assert not [word for word in ("Jo Doe", tmp_path.name, tmp_path.parent.name) if word in page]


def test_a_page_shows_no_replaced_photo(data_set, write_image):
    data_set()
    for number in (0, 1):
        Path(f"ds/labels/val/{number}.txt").write_text("")
    write_image("ds/images/val/0.png", (64, 64), 3)

    def shown(**options):
        images = images_of(detpost.evaluate("run", "ds/data.yaml", **options).to_html())
        return [title for title in ("0.png", "1.png") if "preview" in images[title]]

    assert shown() == shown(images="ds/images/val") == ["1.png"]
    shutil.rmtree(next(Path("run").glob(".*/")))
    assert (shown(), shown(images="ds/images/val")) == ([], ["0.png", "1.png"])


@pytest.mark.parametrize("score", [0, 1])
def test_one_score_for_all_boxes_ranks_nothing(cli, score):
    Path("truth.csv").write_text("image,x1,y1,x2,y2,class\na.png,0,0,9,9,cat\n")
    rows = [f"a.png,{left},0,{left + 9},9,cat,{score}" for left in (0, 20, 40)]
    Path("found.csv").write_text("\n".join(["image,x1,y1,x2,y2,class,score", *rows]))
    scores = detpost.evaluate("found.csv", "truth.csv", min_ap=0.9)
    assert scores.coco["AP"] > 0.9 and "as low as 0.3333" in scores.gate_failures[0]
    assert detpost.evaluate("found.csv", "truth.csv", min_ap=0.3).passed


def test_a_page_shows_the_verdict(data_set):
    def shown(runs, **options):
        report = data_of(detpost.evaluate(runs, "ds/data.yaml", **options).to_html())["report"]
        verdicts = [row[1]["text"] for row in report["table"][1:]]
        return verdicts or [line["text"] for line in report["lines"] if line["tone"] != "plain"]

    data_set()
    data_set(["ds/images/val/0.png"], out="part")
    assert shown("run") == [] and shown("run", min_ap=0.4) == ["PASS: --min-ap 0.4"]
    assert shown("part", min_ap=0.4)[0].startswith("INCONCLUSIVE: --min-ap 0.4: the run lacks 9 images")
    assert [line.split(":")[0] for line in shown(["run", "part"], min_ap=0.4)] == ["PASS", "INCONCLUSIVE"]


def test_the_path_outlasts_a_change_of_folder(data_set, monkeypatch, tmp_path):
    data_set()
    scores = detpost.evaluate("run", "ds/data.yaml")
    assert scores.path == Path("run")
    monkeypatch.chdir("ds")
    assert scores.path == tmp_path / "run"
