import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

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
