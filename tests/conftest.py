import os
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from detpost.cli.main import run
from detpost.core.ort import onnxruntime
from detpost.detector import api, cuda_engine, selftest  # noqa: F401  (loaded before a test replaces `Gpu`)
from detpost.gpu.device import present
from tests import graphs

pytest_plugins = ["tests.emulator.fixtures"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def corpus():
    """The folder of real models and photos that DETPOST_CORPUS names."""
    folder = os.environ.get("DETPOST_CORPUS")
    if not folder or not Path(folder).is_dir():
        pytest.skip("DETPOST_CORPUS does not name a folder")
    return Path(folder).resolve()


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    """Keep each test away from the user's cache and from the other tests'."""
    monkeypatch.setenv("DETPOST_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def cli(capfd, tmp_path, monkeypatch):
    """Run a command line in this process, inside the test's own folder."""
    monkeypatch.chdir(tmp_path)

    def call(*args):
        capfd.readouterr()
        status = run([str(arg) for arg in args])
        out, err = capfd.readouterr()
        assert "Traceback" not in err and "unexpected" not in err, err
        return SimpleNamespace(status=status, out=out, err=err)

    return call


@pytest.fixture
def picture(tmp_path):
    """Write a plain picture, and return its path."""

    def write(name="a.png", size=(128, 96), level=200):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(cv2.imencode(path.suffix.lower(), np.full((size[1], size[0], 3), level, np.uint8))[1])
        return path

    return write


@pytest.fixture
def model(tmp_path):
    return graphs.yolov8_model(tmp_path / "tiny.onnx")


@pytest.fixture
def emulated_card(emulator, monkeypatch):
    """Make the emulator this machine's card. Its "CUDA" sessions are CPU sessions that bind the same addresses."""

    def open_on_cpu(path, options, plan, stream_ptr):
        assert stream_ptr in (None, emulator.stream_ptr)
        return onnxruntime().InferenceSession(path, options, providers=["CPUExecutionProvider"])

    monkeypatch.setattr("detpost.gpu.device.present", lambda: True)
    monkeypatch.setattr("detpost.gpu.device.Gpu", lambda index=0: emulator)
    monkeypatch.setattr("detpost.runtime.session._open_on_cuda", open_on_cpu)
    return emulator


@pytest.fixture(
    params=[pytest.param("emulated", marks=pytest.mark.emulated), pytest.param("card", marks=pytest.mark.gpu)]
)
def any_card(request):
    """Let `device="cuda"` work: once on the emulator, once on a card."""
    if request.param == "emulated":
        request.getfixturevalue("emulated_card")
    elif not present():
        pytest.skip("no NVIDIA card")
    return request.param


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """xdist cannot send the lone surrogates that tests of odd file names leave in the captured log."""
    report = yield
    report.sections = [(title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections]
    return report
