"""The view of a run, and the list that it saves, in real browsers."""

import json
import os
import shutil
import sys

import pytest
from PIL import Image

import detpost
from detpost.data.filter import filter_for
from detpost.formats.load import load
from tests.clips import make_clip
from tests.viewer.runs import SIZE, box, photo, record, write_run


@pytest.fixture
def mixed(tmp_path):
    records = [
        record("IMG_10.png", box(1, 0.9), below=[box(0, 0.25)]),
        record("IMG_2.png", box(0, 0.6), box(1, 0.3), box(1, 0.25)),
        {"image": "broken.png", "error": "the file is empty"},
        record("c.png", below=[box(2, 0.1)]),
        record("d.png", below=[box(2, 0.2)]),
        record("deep/e.png", box(0, 0.4), box(0, 0.35)),
    ]
    return write_run(tmp_path / "run", records)


def saved_paths(browser, steps=""):
    return os.fsdecode(bytes(browser.do(f"{steps}; return saved()"))).splitlines()


def test_filters_and_orders(browser, mixed):
    seen = browser.open(detpost.view(mixed).path).do("""
        const seen = { groups: counts("#groups"), classes: counts("#classes"), names: titles() };
        show("found");
        for (const order of ["surest", "doubtful", "most", "fewest"]) {
          set("#order", order, "change");
          seen[order] = titles().join(" ");
        }
        show("empty");
        seen.empty = ["surest", "doubtful"].map((order) => (set("#order", order, "change"), titles().join(" ")));
        show("all");
        set("#search", "DEEP/");
        seen.sought = [titles(), counts("#classes")];
        set("#search", "");
        click("#classes button", "dog");
        seen.dogs = [texts("#summary b")[0], counts("#groups")];
        return seen;
    """)
    assert seen == {
        "groups": {"All images": 6, "With boxes": 3, "Empty": 2, "Failed": 1},
        "classes": {"cat": 2, "dog": 2, "fox": 0},
        "names": ["broken.png", "c.png", "d.png", "deep/e.png", "IMG_2.png", "IMG_10.png"],
        "surest": "IMG_10.png IMG_2.png deep/e.png",
        "doubtful": "deep/e.png IMG_2.png IMG_10.png",
        "most": "IMG_2.png deep/e.png IMG_10.png",
        "fewest": "IMG_10.png deep/e.png IMG_2.png",
        "empty": ["d.png c.png", "c.png d.png"],
        "sought": [["deep/e.png"], {"cat": 1, "dog": 0, "fox": 0}],
        "dogs": ["2 images", {"All images": 6, "With these classes": 2, "Without these classes": 3, "Failed": 1}],
    }
    assert saved_paths(browser) == [str(mixed.with_name("photos") / name) for name in ("IMG_2.png", "IMG_10.png")]


def test_the_slider_keeps_what_the_filter_keeps(browser, mixed):
    confs = [0.1, 0.2, 0.25, 0.3, 0.35, 0.6]
    seen = browser.open(detpost.view(mixed, conf={"fox": 0.15}).path).do(f"""
        const boxes = {confs}.map((conf) => (setConf(conf), texts("#summary .faint")[0]));
        click("#classes button", "fox");
        const own = [$("#threshold [type=number]").value, texts("#classes .own")[0], titles()];
        setConf(0);
        return [boxes, own, titles()];
    """)
    filters = [filter_for(load(mixed), {"conf": [str(conf), "fox=0.15"]}) for conf in confs]
    wanted = [f"with {sum(len(chosen(line)) for line in load(mixed))} boxes" for chosen in filters]
    assert seen == [wanted, ["0.15", "> 0.15", ["d.png"]], ["c.png", "d.png"]]


def test_only_an_image_that_was_looked_at_whole_is_empty(browser, tmp_path):
    photos = tmp_path / "photos"
    photos.mkdir()
    page = Image.new("RGB", SIZE)
    page.save(photos / "pages.tif", save_all=True, append_images=[page])
    extra = {
        "cut.png": {"cut_off_at": 0.3},
        "full.png": {"detections": [box(1, 0.6), box(1, 0.4)], "capped": True},
        "nan.png": {"invalid": 2},
    }
    keys = "empty.png", "cut.png", "full.png", "gone.png", "nan.png", "pages.tif", "replaced.png"
    run = write_run(tmp_path / "run", [record(key) | extra.get(key, {}) for key in keys], classes=[0, 1])
    photo(photos / "replaced.png", level=9)
    (photos / "gone.png").unlink()
    browser.open(detpost.view(run, classes="cat").path)
    assert browser.do('show("unsure"); return titles()') == list(keys[1:])
    assert saved_paths(browser, 'show("empty")') == [str(photos / "empty.png")]
    assert browser.do("setConf(0.5); return titles()") == ["cut.png", "empty.png", "full.png"]
    assert "Empty" not in browser.do("return document.body.innerText")


def test_a_video_is_saved_once_and_as_empty_only_if_all_of_it_is(browser, tmp_path):
    found = {"busy.mp4": [[], [box(0, 0.5)]], "cut (1).mp4": [[]], "still.mp4": [[], []]}
    for key in found:
        make_clip(tmp_path / "photos" / key, 2)
    records = [
        record(key, *boxes, size=(64, 48), frame=number) for key in found for number, boxes in enumerate(found[key])
    ]
    records.append({"image": "cut (1).mp4", "error": "the video is cut short"})
    browser.open(detpost.view(write_run(tmp_path / "run", records)).path)
    assert saved_paths(browser) == [str(tmp_path / "photos" / key) for key in found]
    assert saved_paths(browser, 'show("empty")') == [str(tmp_path / "photos/still.mp4")]
    browser.open(detpost.view(write_run(tmp_path / "some", records, every=2)).path, "show=empty")
    assert browser.do('return texts("#save")') == ["Save 0 paths"]
    (tmp_path / "moved").mkdir()
    for name in ("photos", "run"):
        (tmp_path / name).rename(tmp_path / "moved" / name)
    assert saved_paths(browser.open(tmp_path / "moved/run/index.html"))[0] == str(tmp_path / "moved/photos/busy.mp4")


def test_the_list_is_right_after_a_move(browser, tmp_path):
    run = write_run(tmp_path / "work/run", [record("a.png", box(0, 0.5))])
    detpost.view(run), detpost.view(run, portable=True, out=run / "portable.html")
    shutil.copytree(run, tmp_path / "alone/run")
    assert saved_paths(browser.open(tmp_path / "alone/run/index.html")) == [str(tmp_path / "work/photos/a.png")]
    moved = (tmp_path / "work").rename(tmp_path / "moved")
    assert saved_paths(browser.open(moved / "run/index.html")) == [str(moved / "photos/a.png")]
    assert saved_paths(browser.open(tmp_path / "alone/run/index.html")) == ["a.png"]
    assert "relative to the images' folder" in browser.do('return $("#toast").textContent')
    assert saved_paths(browser.open(moved / "run/portable.html")) == ["a.png"]
    shutil.rmtree(moved / "run/index_files")
    browser.open(moved / "run/index.html").do('await until(() => $("#lost-files"))')


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse these names")
def test_odd_names_stay_text(browser, tmp_path):
    odd = ["</script><img src=x>.png", "a\"b'#1?&.png", "100%41.png", "caf\udce9.png", "two\nlines.png", "a\\b.png"]
    label = "</script><b>$data猫"
    home = tmp_path / "ph#o%20to?s é"
    run = write_run(home / "run", [record(key, box(0, 0.5) | {"label": label}) for key in odd], names=[label])
    browser.open(detpost.view(run, out=tmp_path / "else where/#1 %.html").path)
    seen = browser.do("""
        const names = titles();
        for (const name of names) {
          await open(name);
          await $(".pane img").decode();
        }
        return [names, counts("#classes"), texts(".caption"), all("script").length, $("#lost-files")];
    """)
    assert {"caf\\xe9.png", "two\\nlines.png", *odd[:3]} < set(seen[0])
    assert seen[1:] == [{label: 6}, [f"{label} 0.50"], 2, None]
    listed = os.fsdecode(bytes(browser.do("return saved()"))).split("\0")
    assert sorted(listed) == sorted(["", *(f"{home}/photos/{key}" for key in odd)])


def test_only_the_tiles_in_sight_exist_and_their_place_is_kept(browser, tmp_path):
    run = write_run(tmp_path / "run", [record("0.png")])
    (run / "detections.jsonl").write_text(
        "".join(f'{{"image": "{number}.png", "width": 4, "height": 3, "detections": []}}\n' for number in range(1000))
    )
    page = detpost.view(run).path
    first_in_sight = 'all(".tile").find((tile) => tile.getBoundingClientRect().bottom > 0).title'
    count, first, state = browser.open(page).do(f"""
        scrollTo(0, 30000);
        await until(() => location.hash.includes("at="));
        return [all(".tile").length, {first_in_sight}, location.hash];
    """)
    assert count < 60 and first != "0.png"
    assert browser.open(page, state).do(f"return {first_in_sight}") == first
    browser.do('scrollTo(0, 1e6); await until(() => titles().at(-1) === "999.png")')


def test_the_class_search_and_what_is_unfolded_are_in_the_address(browser, tmp_path):
    names = [f"kind {number}" for number in range(14)]
    boxes = [box(0, 0.9) | {"class_id": class_id, "label": name} for class_id, name in enumerate(names)]
    run = write_run(tmp_path / "run", [record("a.png", *boxes)], names)
    header = json.loads((run / "run.json").read_text()) | {"finished": False}  # for a section of warnings
    (run / "run.json").write_text(json.dumps(header))
    page = detpost.view(run).path
    read = """
        await until(() => !location.hash || location.hash.includes("toggled"));
        const unfolded = [$("#filters").className, $("#sections details").open];
        return [location.hash, $("#class-search").value, texts("#classes .label").length, unfolded];
    """
    _, *first = browser.open(page).do(read)
    steps = """click("#classes button", "All 14"); set("#class-search", "d 1");
        $("#more-filters").click(); $("#sections summary").click();"""
    address, *changed = browser.do(steps + read)
    assert changed[:2] == ["d 1", 5] and all(a != b for a, b in zip(first[2], changed[2], strict=True))
    assert browser.open(page, address).do(read)[1:] == changed
    assert browser.do('set("#class-search", ""); return texts("#classes .label").length') == 14
