import json

import numpy as np
import pytest

import detpost
from tests.browser import report_of
from tests.evaluation.scenes import found_in, save, scene

__all__ = ["save"]  # a fixture


def change_of(a, b):
    return detpost.compare(a, b, truth="truth.json").to_dict()["ap_change"]


def test_every_form_leads_with_the_verdict_and_has_the_truth(cli, save, tmp_path):
    objects = scene()
    save(objects, a=found_in(objects, 2, 0), b=found_in(objects, 6, 0))
    change = change_of("a.jsonl", "b.jsonl")
    job = "diff", "a.jsonl", "b.jsonl", "--truth", "truth.json", "--markdown", "d.md", "--html", "d.html"
    for limit, start, status in [
        (0.001 - change["low"], "PASS: every gate holds", 0),
        (0.01 - change["change"], "INCONCLUSIVE: the 95% interval", 1),
        (-0.001 - change["high"], "FAIL: 1 of 2 gates missed", 1),
    ]:
        done = cli(*job, "--max-lost", "100%", "--max-ap-drop", limit)
        lines, markdown = done.out.splitlines(), (tmp_path / "d.md").read_text()
        headline = lines[0]
        assert headline.startswith(start) and done.status == status and f"by {change['change']:+.4f}" in lines[1]
        assert ("images would decide it" in headline) == start.startswith("INCONCLUSIVE")
        figures = next(line for line in lines if line.startswith("AP "))
        assert markdown.startswith(f"## {headline}\n\n- {lines[1]}\n") and f"- {figures}\n" in markdown
        shown = report_of((tmp_path / "d.html").read_text())["lines"]
        assert shown[:3] == lines[:3] and figures in shown and "B is worse" in figures
    assert cli(*job).out.startswith("A: ") and (tmp_path / "d.md").read_text().startswith("### detpost diff")


def test_a_gate_on_ap_that_cannot_judge_is_an_error(cli, save):
    crowd = [[(0, np.array([300, 300, 370, 390]))]]
    save(crowd, a=[[(0, crowd[0][0][1], 0.9)]])
    job = "diff", "a.jsonl", "a.jsonl"
    assert "needs ground truth" in cli(*job, "--max-ap-drop", 0.01).err
    assert "never be missed" in cli(*job, "--truth", "truth.json", "--max-ap-drop", 1).err
    assert cli(*job, "--truth", "truth.json", "--max-ap-drop", 0.01).status == 2
    done = cli(*job, "--truth", "truth.json", "--json")
    assert json.loads(done.out)["ap_change"] is None and "no change in AP" in done.err


def test_a_missing_image_fails_whatever_the_gates_say(cli, save):
    save(a=[[(0, [0, 0, 9, 9], 0.9)]] * 2, b=[[(0, [0, 0, 9, 9], 0.9)]])
    assert cli("diff", "a.jsonl", "b.jsonl", "--max-lost", 5).out.startswith("FAIL: 1 image missing")


@pytest.mark.parametrize(
    ("lost", "limit", "options", "passed"),
    [
        (1, "*=20%", {}, True),
        (2, "*=20%", {}, True),
        (3, "*=20%", {}, False),
        (1, "*=20%", {"min_count": 1}, False),
        (1, "*=0%", {}, False),
        (1, "<b>toaster=20%", {}, False),
    ],
)
def test_one_lost_toaster_fails_no_share_for_each_class(save, lost, limit, options, passed):
    cats = [[(0, [0, 0, 50, 50], 0.9)]] * 10
    save(a=cats + [[(2, [0, 0, 50, 50], 0.9)]] * lost, b=cats + [[]] * lost)
    changes = detpost.compare("a.jsonl", "b.jsonl", max_lost=limit, **options)
    assert changes.passed == passed == ("not judged: <b>toaster" in str(changes))


def test_a_share_for_each_class_is_undecided_if_rare_classes_hide_a_loss_of_the_whole_run(cli, save):
    save(a=[[(class_id, [0, 0, 50, 50], 0.9)] for class_id in range(3)], b=[[]] * 3)
    done = cli("diff", "a.jsonl", "b.jsonl", "--max-lost", "*=20%")
    assert done.status == 1 and done.out.startswith("INCONCLUSIVE: all classes together")
