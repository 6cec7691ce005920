"""In real browsers, the page's figures equal those of `eval` and `diff` at every threshold."""

from collections import Counter

import pytest

import detpost
from detpost.evaluation.text import format_figure
from tests.viewer.runs import NAMES, box, record, write_run

KINDS = {"Missed": "missed", "Background": "background", "Wrong class": "wrong-class", "Duplicate": "duplicate"}
KINDS |= {"Poor location": "poor-location"}
CHANGES = ("lost", "gained", "relabelled", "moved", "rescored", "flicker", "swapped", "unchanged")
ROWS = 'all("#by-class tbody tr").map((row) => [...row.cells].map((cell) => cell.textContent))'


def page_of(result, path):
    path.write_text(result.to_html(), encoding="utf-8")
    return path


def matrix_of(scores):
    """Return the cells of the confusion matrix, as the page words them."""
    cells = []
    for true, said, count in zip(*scores._evaluation.confusions, strict=True):
        words = f"{NAMES[true]} taken for {NAMES[said]}" if true >= 0 else f"false {NAMES[said]}"
        if said in (true, -1):
            words = f"{NAMES[true]} {'found' if said == true else 'missed'}"
        cells.append(f"{words}: {count}")
    return sorted(cells)


@pytest.mark.parametrize("own", [[], ["dog=0.6"]])
def test_the_slider_of_eval(browser, scene, tmp_path, own):
    confs = [0.1, 0.17, 0.25, 0.5, 0.83, 1]
    page = page_of(detpost.evaluate(scene / "a", scene / "truth.json", conf=["0.3", *own]), tmp_path / "page.html")
    seen = browser.open(page, "tab=figures").do(f"""
        return {confs}.map((conf) => {{
          if (conf === 0.5) set("#threshold [type=range]", 50);
          else setConf(conf);
          const matrix = all("#matrix button").map((cell) => cell.title).sort();
          return [texts("#counts")[0], texts("#readout dd"), counts("#groups"), {ROWS}, matrix];
        }});
    """)
    for conf, (counts, rates, groups, rows, matrix) in zip(confs, seen, strict=True):
        scores = detpost.evaluate(scene / "a", scene / "truth.json", conf=[str(conf), *own])
        reported = scores.to_dict()
        assert counts == "{tp} right, {fp} false, {fn} missed".format(**reported["counts"])
        assert rates[:2] == [
            format_figure(reported["counts"][key]).replace("-", "\N{EN DASH}") for key in ("precision", "recall")
        ]
        assert Counter({kind: groups[label] for label, kind in KINDS.items()}) == Counter(
            row["kind"] for row in scores.mistakes
        )
        for of_class in reported["classes"]:
            applied = reported.get("class_conf", {}).get(of_class["label"], conf)
            wanted = of_class["label"], of_class["objects"], applied, *list(of_class["counts"].values())[:3]
            assert list(map(str, wanted)) in [row[:6] for row in rows]
        assert matrix == matrix_of(scores)
    assert all(seen[0][2][label] for label in KINDS)


def test_rows_chips_and_cells_show_their_images(browser, scene, tmp_path):
    scores = detpost.evaluate(scene / "a", scene / "truth.json", min_ap=0.9)
    seen = browser.open(page_of(scores, tmp_path / "page.html")).do("""
        const seen = { verdict: texts("h1 span").at(-1) };
        click("#tabs button", "Figures");
        const row = all("#by-class tbody tr").find((row) => row.cells[0].textContent === "dog");
        row.cells[0].click();
        seen.dog = titles().sort();
        show("missed");
        seen.missedDog = titles().sort();
        click("#tabs button", "Figures");
        $('#matrix [title^="cat taken for dog"]').click();
        seen.confused = titles();
        await open(titles()[0]);
        seen.caption = texts(".caption:not(.folded)")[0];
        $("#close").click();
        click("#tabs button", "Suspect");
        await until(() => $('#groups [data-id="suspects"]'));
        setConf(0);
        seen.suspects = [counts("#groups")["Any suspect"], titles()[0]];
        return seen;
    """)
    dogs = [row for row in scores.mistakes if row["label"] == "dog"]
    assert seen["verdict"] == scores.gate_failures[0]
    assert seen["dog"] == sorted({row["image"] for row in dogs})
    assert seen["missedDog"] == sorted({row["image"] for row in dogs if row["kind"] == "missed"})
    assert set() < set(seen["confused"]) <= {row["image"] for row in dogs if row["object_label"] == "cat"}
    assert seen["caption"].startswith("dog 0.") and seen["caption"].endswith("wrong class")
    suspects = scores.suspect_labels
    assert seen["suspects"][0] == len(suspects)
    assert seen["suspects"][1] in {suspect["image"] for suspect in suspects if suspect["score"] == suspects[0]["score"]}


def test_each_of_several_runs_has_its_mistakes(browser, scene, tmp_path):
    table = detpost.evaluate([scene / "a", scene / "b"], scene / "truth.json")
    seen = browser.open(page_of(table, tmp_path / "page.html")).do("""
        const first = texts("#counts")[0];
        click("#runs button", "b");
        await until(() => $("#tabs").textContent.endsWith("of b"));
        return [first, texts("#counts")[0], all(".tile .reason").length];
    """)
    wanted = ["{tp} right, {fp} false, {fn} missed".format(**scores.to_dict()["counts"]) for scores in table.runs]
    assert seen == [*wanted, 0]


@pytest.mark.parametrize("own", [[], ["dog=0.6"]])
def test_the_slider_of_diff(browser, scene, tmp_path, own):
    sides = scene / "a", scene / "b"
    seen = browser.open(
        page_of(detpost.compare(*sides, conf=["0.33", *own]), tmp_path / "page.html"), "tab=figures"
    ).do(f"""
        return [0, 3, 5, 9, 14].map((stop) => {{
          set("#threshold [type=range]", stop);
          return [$("#threshold [type=number]").value, counts("#groups"), {ROWS}];
        }});
    """)
    assert [conf for conf, _, _ in seen] == ["0.1", "0.25", "0.33", "0.5", "0.75"]
    for conf, groups, rows in seen:
        reported = detpost.compare(*sides, conf=[conf, *own]).to_dict()
        assert [groups[kind.title()] for kind in CHANGES] == [reported[kind] for kind in CHANGES]
        wanted = [[str(row[key]) for key in ("label", "a", "b", *CHANGES[:-1])] for row in reported["classes"]]
        assert sorted(rows) == sorted(wanted)
    assert all(any(groups[kind.title()] for _, groups, _ in seen) for kind in CHANGES if kind != "swapped")


def test_a_single_file_says_what_it_does_not_embed(browser, scene, tmp_path, monkeypatch):
    monkeypatch.setattr("detpost.viewer.write.MOST_EMBEDDED", 5)
    changes = detpost.compare(scene / "a", scene / "b", max_lost=0, truth=scene / "truth.json")
    seen = browser.open(page_of(changes, tmp_path / "page.html"), "show=all").do("""
        const note = $("#left-out").textContent;
        show("regression");
        const seen = [note, texts("h1 span").at(-1), titles().sort(), texts('#groups [data-id="flicker"] small')[0]];
        click("#classes button", "fox");
        const foxes = [counts("#groups").Regressions, titles().sort()];
        await open(titles()[0]);
        return [...seen, foxes, texts("#items small")[0]];
    """)
    judged = changes.to_dict()["truth"]["changes"]
    assert "7 of these 12 images are not embedded" in seen[0] and seen[1] == "FAIL: 1 of 1 gate missed"
    assert seen[2] == sorted({change["image"] for change in judged if change["verdict"] == "regression"})
    assert "threshold" in seen[3]
    regressions = [change for change in judged if change["verdict"] == "regression"]
    foxes = [change["image"] for change in regressions if change["line"].startswith("fox")]
    assert 0 < len(foxes) <= seen[4][0] < len(regressions) and set(foxes) <= set(seen[4][1]) < set(seen[2])
    assert "regression: " in seen[5]


def test_the_best_f1_and_missed_objects_follow_the_chosen_class(browser, tmp_path):
    places = [(left, 10, left + 10, 20) for left in range(0, 120, 12)]
    objects = [box(class_id, 1, edges) for class_id in (0, 1) for edges in places]
    truth = write_run(tmp_path / "truth", [record("a.png", *objects[:10]), record("b.png", *objects[10:])])
    cats = [*(box(0, 0.8, edges) for edges in places[2:]), box(0, 0.5, (0, 50, 10, 60)), box(1, 0.9, places[0])]
    found = [
        record("a.png", *cats, below=[box(0, 0.2, places[1])]),
        record("b.png", *(box(1, 0.3, at) for at in places)),
    ]
    scores = detpost.evaluate(write_run(tmp_path / "run", found), truth, conf=0.95)
    seen = browser.open(page_of(scores, tmp_path / "page.html"), "classes=1").do("""
        click("#readout button", "Go to the best F1");
        const best = [$("#threshold [type=number]").value, texts("#readout small").at(-1)];
        click("#classes button", "dog");
        click("#classes button", "cat");
        await open("a.png");
        const remarks = texts("#items small");
        setConf(-1);
        setConf(-2);
        return [best, remarks, $("#threshold [type=number]").value];
    """)
    assert seen == [
        [dict(conf.partition("=")[::2] for conf in scores.best_conf)["dog"], "This threshold has the best F1."],
        ["seen as dog 0.90", "seen as cat 0.20"],
        "0.1",
    ]
