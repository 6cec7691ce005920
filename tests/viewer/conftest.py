import pytest

from tests.browser import launch, programs_of
from tests.viewer.runs import write_scene

BROWSERS = [
    pytest.param(name, marks=[pytest.mark.browser, pytest.mark.xdist_group(name)]) for name in ("chromium", "firefox")
]


@pytest.fixture(scope="session", params=BROWSERS)
def browser(request, tmp_path_factory):
    if not all(programs_of(request.param)):
        needed = "chromium and chromedriver" if request.param == "chromium" else "firefox-esr or firefox"
        pytest.skip(f"{needed} must be on PATH")
    with launch(request.param, tmp_path_factory.mktemp(request.param)) as started:
        yield started


@pytest.fixture(scope="session")
def scene(tmp_path_factory):
    """A folder with two runs and their ground truth. Tests may add pages to it."""
    folder = tmp_path_factory.mktemp("scene")
    write_scene(folder)
    return folder
