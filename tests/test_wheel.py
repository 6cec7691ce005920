import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
NEEDED_BY_TESTS = ("benchmarks", "docs", "examples", "samples", "tests")


def test_the_wheel_from_the_sdist_holds_every_file_and_runs_elsewhere(tmp_path, model, write_image):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("detpost", "models", *NEEDED_BY_TESTS):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", "MANIFEST.in"):
        shutil.copy(ROOT / name, source)
    files = {path.relative_to(source).as_posix() for path in source.rglob("*") if path.is_file()}
    wanted = {
        name.replace("models/", "detpost/cards/", 1) for name in files if name.startswith(("detpost/", "models/"))
    }
    (source / "models" / "weights.onnx").write_bytes(b"never shipped")
    subprocess.run([sys.executable, "-m", "build", "--no-isolation"], cwd=source, check=True, capture_output=True)
    with tarfile.open(next((source / "dist").glob("*.tar.gz"))) as sdist:
        assert not files - {name.partition("/")[2] for name in sdist.getnames()}
    with zipfile.ZipFile(next((source / "dist").glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if name.startswith("detpost/")} == wanted
        wheel.extractall(site)
    shutil.rmtree(source)

    code = "from detpost.model.catalog import FOLDER; print(FOLDER); from detpost.cli.main import main; main()"
    call = [sys.executable, "-c", code, write_image(), "-m", model]
    done = subprocess.run(
        call, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, capture_output=True, text=True
    )
    assert done.stdout.startswith(f"{site / 'detpost' / 'cards'}\n== a.png 128x96\ndog: 90%"), done.stderr
