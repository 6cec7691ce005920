import pytest

from tests.browser import launch, programs_of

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
