"""The manual's examples, run in a folder that holds the files they name."""

import json
import re
import shlex
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest

from detpost.cli.main import COMMANDS, load_command
from detpost.model.card import parse_card
from tests import graphs
from tests.optimizing import nets

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


def command_lines(page):
    lines = (shlex.split(line, comments=True) for block in blocks(page, "sh") for line in block.splitlines())
    # Ray has tests of its own, on loopback; the addresses in the manual are only examples.
    return [words[1:] for words in lines if words[:1] == ["detpost"] and "--ray" not in words]


@pytest.fixture
def workplace(cli, write_image, model, tmp_path):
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
    cli("photos", "-m", "model.onnx")  # runs/1


@pytest.mark.parametrize("page", [page for page in PAGES if command_lines(page)], ids=lambda page: page.name)
def test_the_commands_run(page, cli, workplace, monkeypatch):
    if any(words[:1] == ["optimize"] for words in command_lines(page)):  # it needs a network, and different images
        nets.squares_model("model.onnx"), nets.write_photos("photos"), nets.fix_times(monkeypatch)
        shutil.rmtree("val")
        Path("instances.json").write_text(json.dumps(nets.write_photos("val", 30)))
    for words in command_lines(page):
        done = cli(*words)
        assert done.status == 0, (words, done.err)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_the_python_runs(page, cli, workplace):
    cli("photos", "-m", "model.onnx", "-o", "out")
    names = {}
    for block in blocks(page, "python"):
        exec(compile(block, page.name, "exec"), names)
    assert names.keys() & {"detpost", "ops"}


def test_the_cards_are_valid():
    cards = [
        parse_card(tomllib.loads(block), page.name)
        for page in PAGES
        for block in blocks(page, "toml")
        if "[match]" not in block
    ]
    assert len(cards) >= 2


@each_page
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@each_page
def test_the_source_files_that_are_named_exist(page):
    tops = ROOT, ROOT / "detpost"
    names = re.findall(r"`((?:\w+/)+\w+\.(?:py|cuh?|h))`", page.read_text(encoding="utf-8"))
    assert [name for name in names if "NAME" not in name and not any((top / name).exists() for top in tops)] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_every_option_is_documented():
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    parameters = [parameter for command in map(load_command, COMMANDS) for parameter in command.params]
    options = [[*parameter.opts, *parameter.secondary_opts] for parameter in parameters]
    assert {names[-1] for names in options if names[0][0] == "-" and not any(name in manual for name in names)} == set()


def test_the_readme_shows_the_real_report(cli, corpus, monkeypatch):
    monkeypatch.delenv("DETPOST_CACHE")  # with the corpus at hand, so is the default model
    shown = re.search(r"^== coffee.*?(?=^```)", PAGES[0].read_text(encoding="utf-8"), re.S | re.M)[0]
    Path("shown.txt").write_text(shown)
    cli(ROOT / "samples/coffee.jpg", "-o", "run")
    assert cli("diff", "shown.txt", "run").status == 0
