import json

import numpy as np
import pytest

import detpost
from tests.browser import data_of
from tests.evaluation.scenes import found_in, save, scene

__all__ = ["save"]  # a fixture


def test_several_runs_make_one_table(cli, save, tmp_path):
    objects = scene()
    save(objects, good=found_in(objects, 1, 1), poor=found_in(objects, 12, 1))
    runs = ["poor.jsonl", "good.jsonl"]
    alone = [detpost.evaluate(run, "truth.json").to_dict() for run in runs]
    assert json.loads(cli("eval", *runs, "--truth", "truth.json", "--json").out) == {"runs": alone}
    assert detpost.evaluate(runs[:1], "truth.json").to_dict() == {"runs": alone[:1]}
    aps = [one["coco"]["AP"] for one in alone]
    done = cli("eval", *runs, "--truth", "truth.json", "--min-ap", sum(aps) / 2, "--html", "page.html")
    rows = [[run, "40", f"{ap:.3f}"] for run, ap in zip(runs, aps, strict=True)]
    assert [line.split()[:3] for line in done.out.splitlines()[3:5]] == rows and "warning" not in done.out
    assert done.status == 1 and done.err.count("MISSED") == 1 and "in poor.jsonl" in done.err
    table = data_of((tmp_path / "page.html").read_text())["report"]["table"]
    for cells, row, ap in zip(table[1:], rows, aps, strict=True):
        name, verdict, images, shown_ap, interval = (cell["text"] for cell in cells[:5])
        low, high = map(float, interval.split(" to "))
        assert [name, images, shown_ap] == row and low < ap < high < low + 0.2
        assert verdict == ("MISSED" if name == "poor.jsonl" else "PASS")
    assert "one run" in cli("eval", *runs, "--truth", "truth.json", "--save-bands", "bands.json").err


def test_a_table_tells_of_runs_that_do_not_compare(save):
    objects = scene()
    found = found_in(objects, 1, 1)
    save(objects, whole=found, part=found[:30], strong=[[box for box in own if box[2] > 0.5] for own in found])
    assert "30 images in common" in detpost.evaluate(["whole.jsonl", "part.jsonl"], "truth.json").caveats[0]
    assert "in strong.jsonl, and weak boxes" in str(detpost.evaluate(["whole.jsonl", "strong.jsonl"], "truth.json"))


def test_a_run_made_for_ap_leads_with_the_best_f1(cli, save):
    objects = scene()
    right = [[(kind, box, 0.9) for kind, box in own] for own in objects]
    save(objects, usual=right, faint=[[*own, (0, [500, 0, 590, 50], 0.002)] for own in right])
    scores = detpost.evaluate("faint.jsonl", "truth.json")
    text, usual = str(scores), str(detpost.evaluate("usual.jsonl", "truth.json"))
    assert text.index("best F1 1.000") < text.index("40 false") and usual.index("0 false") < usual.index("best F1")
    assert next(line for line in text.splitlines() if line.startswith("cat")).split()[4] == "1.000"
    assert scores.to_dict()["counts"]["fp"] == 40
    assert data_of(scores.to_html())["panels"][0]["settings"]["start"] == scores.to_dict()["best_f1"]["conf"]
    assert "bands" not in text and "error bands" in cli("eval", "faint.jsonl", "--truth", "truth.json", "--bands").out


@pytest.mark.parametrize(("dogs", "found", "suggested"), [(10, 5, True), (9, 9, False), (30, 4, False)])
def test_a_threshold_is_suggested_only_from_enough_objects(save, dogs, found, suggested):
    box = np.array([0, 0, 70, 90])
    objects = [[(0, box)]] * 20 + [[(1, box)]] * dogs
    save(objects, run=[[(0, box, 0.9)]] * 20 + [[(1, box, 0.6)]] * found + [[(1, box + 200, 0.2)]] * (dogs - found))
    scores = detpost.evaluate("run.jsonl", "truth.json")
    assert [word.partition("=")[0] for word in scores.best_conf[1:]] == (["cat", "dog"] if suggested else ["cat"])
    dog_row = next(line for line in str(scores).splitlines() if line.startswith("dog"))
    assert dog_row.endswith("-") == ("no threshold is suggested for dog" in str(scores)) == (not suggested)


def test_a_handful_of_objects_suggests_no_threshold_at_all(save):
    box = np.array([0, 0, 70, 90])
    save([[(0, box)]] * 9, run=[[(0, box, 0.9)]] * 9)
    scores = detpost.evaluate("run.jsonl", "truth.json")
    assert scores.best_conf == [] and "best F1 1.000 (on too few objects" in str(scores)
