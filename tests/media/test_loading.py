"""Libraries that are slow to import are loaded only for the files that need them."""

import subprocess
import sys

import pytest

SLOW = ("av", "pillow_heif", "tifffile")
SCRIPT = f"""
import sys
from detpost.cli.main import run
assert run(sys.argv[1:]) == 0
print("loaded:", *(name for name in {SLOW} if name in sys.modules))
"""


@pytest.mark.parametrize(("names", "loaded"), [(["a.jpg", "b.png"], []), (["a.tif"], ["tifffile"])])
def test_a_run_imports_only_the_readers_that_it_needs(tmp_path, model, write_image, names, loaded):
    for name in names:
        write_image(f"photos/{name}")
    command = [sys.executable, "-c", SCRIPT, tmp_path / "photos", "-m", model, "-o", tmp_path / "run"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1].split() == ["loaded:", *loaded]


def test_selecting_from_a_run_loads_no_image_library(cli, model, write_image):
    cli(write_image(), "-m", model, "-o", "run")
    script = SCRIPT.replace(str(SLOW), str(("cv2", "PIL")))
    done = subprocess.run([sys.executable, "-c", script, "select", "run"], capture_output=True, text=True, check=True)
    selected, loaded = done.stdout.splitlines()
    assert selected.endswith("a.png") and loaded == "loaded:"
