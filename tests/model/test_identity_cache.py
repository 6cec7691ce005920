"""A cached identity never outlives the code, the data or the options that it came from."""

import ast
import shutil
from importlib.util import resolve_name
from pathlib import Path

import cv2
import pytest

import detpost
from detpost import Detector
from detpost.detector import identities, probe
from detpost.model import catalog

PACKAGE = Path(detpost.__file__).parent


def imported_files(path):
    """Yield the package's modules that a module imports, also inside its functions."""
    package = ".".join(path.parent.relative_to(PACKAGE.parent).parts)
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names = [module, *(f"{module}.{alias.name}" for alias in node.names)]
        for name in names:
            file = PACKAGE.parent.joinpath(*name.split(".")).with_suffix(".py")
            if name.startswith("detpost.") and file.is_file():
                yield file


def test_every_module_and_data_file_that_identification_uses_is_in_the_key():
    used = set()
    waiting = [Path(probe.__file__)]
    while waiting:
        used.add(path := waiting.pop())
        waiting += set(imported_files(path)) - used
    assert {PACKAGE / "model/identify/experiment.py", PACKAGE / "postprocessing/cpu/decode.py"} <= used
    used |= {file for module in used for file in module.parent.iterdir() if file.suffix in (".jpg", ".onnx")}
    used |= {Path(identities.__file__), probe.PROBE_IMAGE, *catalog.FOLDER.rglob("*.*")}
    assert used - set(map(Path, identities.implementation_files())) == set()


@pytest.fixture
def probes(monkeypatch):
    """One entry for each identification that was not answered from the cache."""
    calls = []
    real = probe.probe
    monkeypatch.setattr(probe, "probe", lambda *args: calls.append(None) or real(*args))
    return calls


@pytest.fixture
def package_copy(tmp_path, monkeypatch):
    """The key is computed from this copy, while the real package runs."""
    copy = shutil.copytree(PACKAGE, tmp_path / "package", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(catalog.FOLDER, copy / "cards", dirs_exist_ok=True)
    monkeypatch.setattr(identities, "_PACKAGE", copy)
    monkeypatch.setattr(catalog, "FOLDER", copy / "cards")
    monkeypatch.setattr(identities, "_implementation_checksum", identities._implementation_checksum.__wrapped__)
    return copy


def test_a_changed_file_is_a_cache_miss(model, probes, package_copy):
    Detector(model)
    (package_copy / "cli/main.py").write_text("# identification does not use this")
    Detector(model)
    assert len(probes) == 1
    changed = ["detector/probe.py", "detector/probe.jpg", "core/boxes.py", "cards/labels/face.txt", "cards/ssd.toml"]
    for count, name in enumerate(changed, 2):
        with (package_copy / name).open("ab") as file:
            file.write(b"\n")
        Detector(model)
        assert len(probes) == count, name


def test_another_library_version_is_a_cache_miss(model, probes, monkeypatch):
    Detector(model)
    monkeypatch.setattr(cv2, "__version__", "99.0")
    Detector(model)
    assert len(probes) == 2


def test_a_cached_identity_equals_the_fresh_one(model, probes):
    fresh, cached = (Detector(model, layout="yolov8-pose").identity for _ in range(2))
    assert cached == fresh and len(probes) == 1
    assert [notice.code for notice in cached.notices] == ["shapes-unread"]
