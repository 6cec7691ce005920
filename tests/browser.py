"""Run a page in headless Chromium."""

import json
import os
import re
import shutil
import subprocess
from urllib.parse import unquote

import pytest

from detpost.pages.build import source_hash

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --enable-logging=stderr --window-size=1280,800 --dump-dom "
    "--virtual-time-budget=600000"
)
DRIVER = """
const seen = {};
const texts = (selector) => [...document.querySelectorAll(selector)].map((node) => node.textContent);
const count = (selector) => document.querySelectorAll(selector).length;
const press = (key) => document.body.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
const title = () => texts("#image option:checked")[0] ?? null;
const until = async (test) => {
  for (let tries = 0; !test(); tries++) {
    if (tries > 2000) throw Error(`waited in vain for ${test}`);
    await new Promise((done) => setTimeout(done, 10));
  }
};
addEventListener("load", async () => {
  try { STEPS } catch (error) { seen.error = String(error); }
  document.head.append(new Comment(`seen:${encodeURIComponent(JSON.stringify(seen))}:`));
});
"""


def data_of(text):
    return json.loads(re.search(r'id="data">(.*?)</script>', text)[1])


@pytest.fixture
def browse(tmp_path):
    """Open a page, run steps in it, and return what they put into `seen`. Its policy gains only their hash."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on PATH")

    def run(text, steps, folder=tmp_path):
        script, path = DRIVER.replace("STEPS", steps), folder / "page.html"
        text = text.replace("script-src ", f"script-src {source_hash(script)} ", 1)
        path.write_text(text.replace("</body>", f"<script>{script}</script></body>"), encoding="utf-8")
        root = ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
        command = [chromium, *FLAGS.split(), *root, f"--user-data-dir={tmp_path / 'profile'}", path.as_uri()]
        done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True)
        # A script error, or something that the policy refused.
        assert "CONSOLE" not in done.stderr, re.findall(".*CONSOLE.*", done.stderr)
        return json.loads(unquote(re.search(r"seen:(%\S*?):", done.stdout)[1]))

    return run
