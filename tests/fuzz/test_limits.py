"""Input past the limits of docs/limits.md is refused, by a process that has too little memory to read it."""

import json
import shutil
import struct
import subprocess
import sys
import zlib

import pytest

from tests.fuzz.samples import FILES, lay_out

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")

MIB = 2**20
# The cap comes after a first run, since libraries and threads reserve address space by the number of cores.
_CAPPED = """
import contextlib, io, json, pathlib, resource, sys
from detpost.cli.main import run

def outcome(command):
    with contextlib.redirect_stderr(io.StringIO()) as err:
        return run(command.split()), err.getvalue()

outcome("images -m card.toml --device cpu --workers 1")
most = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + 448 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (most, most))
pathlib.Path("outcomes").write_text(json.dumps({name: outcome(line) for name, line in json.load(sys.stdin).items()}))
"""
DIFF, EVAL, NAMES = "diff good {}", "eval good --truth {}", "diff good coco.json --names {}"
DETECT = "detect --device cpu --workers 1 pictures/bright.png -m"
CARD, BANDS, BESIDE = DETECT + " {}", DETECT + " card.toml --bands {}", DETECT + " {folder}/tiny.onnx --layout yolov8"
COCO = '[{"image_id": 1, "category_id": 1, "bbox": [0, 0, 1, 1], "x": '
DARKNET = '[{"frame_id": 1, "filename": "a.png", "objects": '
DEEP = "[" * 200_000
ALIASES = "a0: &a0 {x: y}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}, *a{n}]}}\n" for n in range(40))
ENTITIES = '<!ENTITY e0 "ha">' + "".join(f'<!ENTITY e{n + 1} "&e{n};&e{n};&e{n};">' for n in range(40))
BOX = "dog: 9%  (left: 1  right: 9  top: 2  bottom: 8)\n"
CANARY = "canary-in-a-local-file"


def voc(doctype, name):
    return f"<!DOCTYPE annotation {doctype}>" + FILES["voc/bright.xml"].replace("dog", name)


def png_header(side):
    chunks = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0), b"IDAT" + zlib.compress(b"\0"), b"IEND"
    framed = (struct.pack(">I", len(one) - 4) + one + struct.pack(">I", zlib.crc32(one)) for one in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


# file: command, its start, the MiB that it is one byte longer than
TOO_LARGE = {
    "large/run.json": (DIFF, "{", 32),
    "large.txt": (DIFF, "== a.png 9x9\n" + BOX, 1024),
    "large-darknet.txt": (DIFF, FILES["darknet.txt"], 1024),
    "large-darknet.json": (DIFF, DARKNET + "[", 1024),
    "large-coco.json": (DIFF, COCO, 2048),
    "large-script.json": (DIFF, '{"a.png": [', 1024),
    "large-script.csv": (DIFF, FILES["script.csv"], 1024),
    "large-yolo/a.txt": ("diff good {folder}", "0 ", 64),
    "large-truth.json": (EVAL, '{"images": [', 2048),
    "large-data.yaml": (EVAL, "val: ", 1),
    "large-voc.xml": (EVAL, "<annotation>", 16),
    "large-cvat.xml": (EVAL, "<annotations>", 512),
    "large-labelme.json": (EVAL, '{"shapes": [', 256),
    "large.names": (NAMES, "cat", 8),
    "large-names.json": (NAMES, "[", 64),
    "large.toml": (CARD, "format", 8),
    "large-bands.json": (BANDS, "{", 1),
    "large.list": (DETECT + " card.toml @{}", "a.png", 1024),
}
# file: command, content, exit status, words of the message
CASES = {
    **{name: (line, start, 2, f"larger than {most} MiB") for name, (line, start, most) in TOO_LARGE.items()},
    "endless.jsonl": (DIFF, '{"image": "', 2, "longer than 64 MiB"),
    "deep.jsonl": (DIFF, '{"image": "a", "x": ' + DEEP, 2, "not a JSON record"),
    "deep/run.json": (DIFF, '{"x": ' + DEEP, 2, "nested too deeply"),
    "deep-coco.json": (DIFF, COCO + DEEP, 2, "nested too deeply"),
    "deep-script.json": (DIFF, '[{"x": ' + DEEP, 2, "nested too deeply"),
    "deep-darknet.json": (DIFF, DARKNET + DEEP, 2, "recursion"),
    "deep-truth.json": (EVAL, '{"images": [], "x": ' + DEEP, 2, "nested too deeply"),
    "deep-labelme.json": (EVAL, '{"shapes": [], "x": ' + DEEP, 2, "nested too deeply"),
    "deep-names.json": (NAMES, DEEP, 2, "nested too deeply"),
    "deep-bands.json": (BANDS, DEEP, 2, "not JSON"),
    "deep-names.yaml": (NAMES, DEEP, 2, "nest"),  # newer versions of libyaml refuse it first
    "nested-names.yaml": (NAMES, "[" * 21 + "]" * 21, 2, "more than 20 levels"),
    "deep-data.yaml": (EVAL, "val: " + DEEP, 2, "nest"),
    "deep.xml": (EVAL, "<annotation>" * 200_000, 2, "more than 32 levels"),
    "deep.toml": (CARD, "names = " + DEEP, 2, "nested too deeply"),
    "dotted.toml": (CARD, "a . 'b'.\"c\"." * 50_000 + "d = 1", 2, "32 dotted parts"),
    "labels.txt": (DIFF, "== a.png 9x9\n" + BOX * 40_000 + "  cat: 1%\n" * 999, 2, "than a record may hold"),
    "ids.yaml": (NAMES, "names: {999999999: cat}", 2, "from 0 to 99,999"),
    "aliases.yaml": (NAMES, ALIASES + "names: [*a40]", 2, "expected a list of names"),
    "aliases-data.yaml": (EVAL, ALIASES + "val: *a40", 2, 'expected "val:"'),
    "paddle/infer_cfg.yml": (BESIDE, ALIASES, 0, "more than 200,000 values"),
    "entities.xml": (EVAL, voc(f"[{ENTITIES}]", "&e40;"), 2, "entities are not read"),
    "external.xml": (EVAL, voc('[<!ENTITY e SYSTEM "canary.txt">]', "&e;"), 2, "entities are not read"),
    "parameter.xml": (EVAL, voc('[<!ENTITY % p SYSTEM "canary.dtd">%p;]', "&e;"), 2, "entities are not read"),
    "dtd.xml": (EVAL, voc('SYSTEM "canary.dtd"', "&e;"), 2, "line"),
    "huge.png": ("detect {} -m card.toml --device cpu --workers 1", png_header(60_000), 1, "--max-pixels"),
    "truth.json": (EVAL, json.dumps(FILES["truth.json"]), 0, ""),  # a small file needs no room for its limit
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    lay_out(folder)
    (folder / "canary.txt").write_text(CANARY)
    (folder / "canary.dtd").write_text(f'<!ENTITY e "{CANARY}">')
    lengths = {name: most * MIB + 1 for name, (*_, most) in TOO_LARGE.items()} | {"endless.jsonl": 4096 * MIB}
    for name, (_, content, *_) in CASES.items():
        (folder / name).parent.mkdir(exist_ok=True)
        if name.endswith("run.json"):
            (folder / name).with_name("detections.jsonl").touch()
        with (folder / name).open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.truncate(lengths.get(name))  # sparse, so it takes no room
    lines = {name: line.format(name, folder=name.split("/")[0]) for name, (line, *_) in CASES.items()}
    done = subprocess.run(
        [sys.executable, "-c", _CAPPED],
        input=json.dumps(lines),
        cwd=folder,
        text=True,
        capture_output=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    found = json.loads((folder / "outcomes").read_text())
    shutil.rmtree(folder)
    return found, done.stdout


def test_each_limit_holds(outcomes):
    wrong = {
        name: (status, message)
        for name, (status, message) in outcomes[0].items()
        if status != CASES[name][2] or CASES[name][3] not in message or (CASES[name][3] and name not in message)
    }
    assert not wrong and outcomes[0].keys() == CASES.keys(), wrong


def test_no_entity_brings_in_a_local_file(outcomes):
    assert CANARY not in str(outcomes)
