import gc
import os
import signal
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from detpost.cli.main import run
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


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "corpus" in item.fixturenames:
            item.add_marker("corpus")


def pytest_collection_finish():
    gc.freeze()  # or each full collection, as when a detector closes, would walk through thousands of collected tests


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
def interruptible():
    """Let child processes take Ctrl-C. Where the tests run in the background, they would inherit "ignore"."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)


@pytest.fixture
def write_image(tmp_path):
    """Write a plain image, and return its path."""

    def write(name="a.png", size=(128, 96), level=200):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(cv2.imencode(path.suffix.lower(), np.full((size[1], size[0], 3), level, np.uint8))[1])
        return path

    return write


@pytest.fixture
def model(tmp_path):
    return graphs.yolov8_model(tmp_path / "tiny.onnx")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.passed and "VIOLATION" in report.capstdout:  # how stand-in CUDA libraries report a misuse
        report.outcome, report.longrepr = "failed", report.capstdout
    # xdist cannot send the lone surrogates that tests of odd file names leave in the captured log.
    report.sections = [(title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections]
    return report
