"""The manual's programs for Python, Node.js and a browser print the boxes that detpost finds."""

import os
import queue
import re
import shutil
import signal
import subprocess
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import detpost
from tests import graphs

ROOT = Path(__file__).parents[2]
PACKAGES = ROOT / "node_modules"
PAGE = """<!doctype html>
<script type="importmap">
{"imports": {"onnxruntime-web": "./node_modules/onnxruntime-web/dist/ort.wasm.min.mjs"}}
</script>
<script type="module">
const lines = [];
console.log = (...words) => lines.push(words.join(" "));
await import("./example.mjs").catch((error) => console.log(error));
fetch("printed", { method: "POST", body: lines.join("\\n") });
</script>"""
CHROMIUM_FLAGS = "--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update"


def example(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text("utf-8"), re.S | re.M)[-1]


def require(*packages):
    missing = [name for name in packages if not (PACKAGES / name).is_dir()]
    if missing:
        pytest.skip(f"{missing[0]} is not installed; run npm ci")


def in_node(folder, program):
    require("onnxruntime-node", "sharp")
    (folder / "node_modules").symlink_to(PACKAGES)
    (folder / "example.mjs").write_text(program)
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    done = subprocess.run(["node", "example.mjs"], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@contextmanager
def served(folder, posted):
    class Handler(SimpleHTTPRequestHandler):
        extensions_map = {".mjs": "text/javascript", ".wasm": "application/wasm"}  # noqa: RUF012

        def do_POST(self):
            posted.put(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.send_error(404)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


def in_browser(folder, program):
    require("onnxruntime-web")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None or os.name != "posix":
        pytest.skip("Chromium is not on PATH")
    (folder / "node_modules").symlink_to(PACKAGES)
    (folder / "example.mjs").write_text(program)
    (folder / "index.html").write_text(PAGE)
    flags = [*CHROMIUM_FLAGS.split(), f"--user-data-dir={folder / 'profile'}"]
    if os.geteuid() == 0:
        flags.append("--no-sandbox")
    posted = queue.Queue()
    with served(folder, posted) as address:
        browser = subprocess.Popen([chromium, *flags, address], stderr=subprocess.DEVNULL, start_new_session=True)
        try:
            return posted.get(timeout=600)
        finally:
            os.killpg(browser.pid, signal.SIGKILL)
            browser.wait()


@pytest.fixture
def expected(tmp_path):
    """Write app.onnx and a photo that is stored on its side. Return rows of class id, score and box."""
    photo = Image.new("RGB", (96, 128), (250, 200, 180))
    exif = photo.getexif()
    exif[274] = 6
    photo.save(tmp_path / "photo.jpg", exif=exif)
    model = graphs.brightness_model(tmp_path / "model.onnx")
    detpost.bundle(model, tmp_path / "app.onnx", images=tmp_path / "photo.jpg")
    with detpost.Detector(model) as detector:
        found = detector(tmp_path / "photo.jpg")
    assert len(found) == 2
    return np.column_stack([found.class_ids, found.scores, found.boxes])


def assert_prints(text, expected):
    assert re.fullmatch(r"[-0-9.e \n]+", text), text
    np.testing.assert_allclose(np.loadtxt(text.splitlines()), expected, atol=0.01)


def test_python(expected, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(example("bundle.md", "python"), {})
    assert_prints(capsys.readouterr().out.replace("dog", "1").replace("fox", "2"), expected)


def test_node(expected, tmp_path):
    assert_prints(in_node(tmp_path, example("bundle.md", "js")), expected)


def test_browser(expected, tmp_path):
    assert_prints(in_browser(tmp_path, example("guides/ship-a-model.md", "js")), expected)
