"""The manual's examples, run in a folder that holds the files they name.

Blocks marked `sh` and `python` are run. Those marked `bash` and `py` need another machine or library, and are not.
"""

import json
import re
import shlex
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest

import detpost
from detpost.cli.main import COMMANDS, load_command
from detpost.model.card import parse_card
from tests import graphs
from tests.clips import make_clip
from tests.optimizing import nets

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").rglob("*.md"))]
GUIDES = [page for page in PAGES if page.parent.name == "guides"]
FIRST_RUN = ["samples/coffee.jpg"]  # it needs the default model, and has a test of its own
MOST_WORDS = 26_000


def for_each(pages):
    return pytest.mark.parametrize("page", list(pages), ids=lambda page: page.name)


def text_of(page):
    return page.read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text_of(page), re.S | re.M)


def command_lines(page):
    lines = (shlex.split(line, comments=True) for block in blocks(page, "sh") for line in block.splitlines())
    return [words[1:] for words in lines if words[:1] == ["detpost"] and words[1:] != FIRST_RUN]


@pytest.fixture
def workplace(page, cli, write_image, model, tmp_path):
    for name in ("model", "model-int8", "reference", "export"):
        shutil.copy(model, tmp_path / f"{name}.onnx")
    (tmp_path / "saved").mkdir()
    rng = np.random.default_rng(0)
    images, annotations = [], []
    for number, name in enumerate(["dog", *map(str, range(59))]):
        write_image(f"val/{name}.jpg")
        images.append({"id": number, "file_name": f"{name}.jpg", "width": 128, "height": 96})
        for category, bbox in ((1, [16, 24, 32, 40]), (2, [72, 20, 48, 52])):
            annotations.append({"image_id": number, "category_id": category, "bbox": list(bbox + rng.normal(0, 1, 4))})
    categories = [{"id": number, "name": name} for number, name in enumerate(graphs.NAMES)]
    truth = {"images": images, "annotations": annotations, "categories": categories}
    (tmp_path / "instances.json").write_text(json.dumps(truth))
    write_image("photos/dog.jpg")
    write_image("photo.jpg")
    write_image("large/a.jpg", size=(200, 150))
    np.save(tmp_path / "saved/dog.npy", graphs.yolov8_output())
    for name, size in (("clip.mp4", (128, 96)), ("road.mp4", (768, 432))):
        if name in text_of(page):
            make_clip(name, 10, size)
    for table in blocks(page, "csv"):
        Path("port.csv").write_text(table)
    if page not in GUIDES:  # a guide starts from nothing
        cli("photos", "-m", "model.onnx")  # runs/1


@for_each(filter(command_lines, PAGES))
def test_the_commands_run(page, cli, workplace, monkeypatch):
    if any(words[:1] == ["optimize"] for words in command_lines(page)):  # it needs a network, and different images
        nets.squares_model("model.onnx"), nets.write_photos("photos"), nets.fix_times(monkeypatch)
        shutil.rmtree("val")
        Path("instances.json").write_text(json.dumps(nets.write_photos("val", 30)))
    for words in command_lines(page):
        done = cli(*words)
        assert done.status == 0, (words, done.out, done.err)


@for_each(GUIDES)
def test_every_command_of_a_guide_is_run(page):
    shown = re.findall(r"^[ $]*detpost .*", "".join(blocks(page, r"\w*")), re.M)
    assert shown and [shlex.split(line, comments=True)[1:] for line in shown] == command_lines(page)


@for_each(page for page in PAGES if blocks(page, "python"))
def test_the_python_runs(page, workplace):
    names = {}
    for block in blocks(page, "python"):
        exec(compile(block, page.name, "exec"), names)
    assert "detpost" in names


def test_the_cards_are_valid():
    cards = [parse_card(tomllib.loads(block), page.name) for page in PAGES for block in blocks(page, "toml")]
    assert len(cards) >= 2


@for_each([*PAGES, ROOT / "CONTRIBUTING.md"])
def test_the_source_files_that_are_named_exist(page):
    tops = ROOT, ROOT / "detpost"
    names = re.findall(r"`((?:\w+/)+\w+\.(?:py|cuh?|h))`", text_of(page))
    assert [name for name in names if "NAME" not in name and not any((top / name).exists() for top in tops)] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT).as_posix()})" not in text_of(README)] == []


def test_the_api_reference_lists_every_public_name():
    listed = re.findall(r"^::: detpost\.(\w+)$", text_of(ROOT / "docs/api.md"), re.M)
    assert set(detpost.__all__) - set(listed) == set()


def test_every_option_has_help_and_the_manual_names_no_other():
    parameters = [parameter for command in map(load_command, COMMANDS) for parameter in command.params]
    options = [parameter for parameter in parameters if parameter.opts[0].startswith("-")]
    assert [option.opts for option in options if not option.help] == []
    known = {name for option in options for name in (*option.opts, *option.secondary_opts)} | {"--help", "--help-all"}
    manual = "".join(text_of(page) for page in PAGES if page.name != "speed.md")  # that has the benchmarks' options
    named = set(re.findall(r"(?:`|^detpost |`detpost )[^`\n]*", manual, re.M))
    in_code = {name for code in named if re.match("`?detpost|`--", code) for name in re.findall(r"--[\w-]+", code)}
    assert len(in_code) > 50 and in_code - known == {"--no-deps", "--only"}  # of pip and a benchmark


def test_the_manual_stays_short():
    assert sum(len(text_of(page).split()) for page in PAGES) <= MOST_WORDS


def test_the_readme_shows_the_real_report(cli, corpus, monkeypatch):
    monkeypatch.delenv("DETPOST_CACHE")  # with the corpus at hand, so is the default model
    Path("shown.txt").write_text(re.search(r"^== coffee.*?(?=^```)", text_of(README), re.S | re.M)[0])
    assert f"\ndetpost {FIRST_RUN[0]}\n" in text_of(README)
    cli(ROOT / FIRST_RUN[0], "-o", "run")
    assert cli("diff", "shown.txt", "run").status == 0
