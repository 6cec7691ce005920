import os
import subprocess
import sys
from pathlib import Path

import pytest

MODELS = ["detr-resnet-50", "yolov8n-fp32", "yolov8n-fp32-dynamic", "yolov5n-fp16"]


@pytest.mark.parametrize("name", MODELS)
def test_agrees_with_the_models_own_code(name, corpus, monkeypatch):
    if name == "detr-resnet-50":
        monkeypatch.delenv("DETPOST_CACHE")  # downloaded once, not for every run of the tests
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    script = corpus.parent / "tools" / "parity.py"
    done = subprocess.run([sys.executable, script, name], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
