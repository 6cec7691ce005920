"""Open pages from the disk in real browsers, over WebDriver BiDi. Each browser starts once for all tests."""

import base64
import json
import os
import re
import shutil
import subprocess
import time
import zlib
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import pytest

DESKTOP, PHONE = (1280, 800), (390, 800)
KEYS = {"Escape": "\ue00c", "Left": "\ue012", "Up": "\ue013", "Right": "\ue014", "Down": "\ue015", "Shift": "\ue008"}
CHROMIUM_FLAGS = ["--headless", "--disable-gpu", "--disable-background-networking", "--disable-component-update"]
FIREFOX_SETTINGS = {
    "layout.css.prefers-color-scheme.content-override": 0,  # dark, where Chromium is light
    "fission.autostart": False,
    "dom.ipc.processPrelaunch.enabled": False,
    "network.dns.disabled": True,
}
# What the steps of a test can use. They see only what a user sees, since the page's script is a module.
HELPERS = """
const $ = (selector) => document.querySelector(selector);
const all = (selector) => [...document.querySelectorAll(selector)];
const texts = (selector) => all(selector).map((node) => node.textContent);
const pause = () => new Promise((done) => setTimeout(done, 5));
const until = async (test) => {
  for (let tries = 0; !test(); tries++) {
    if (tries > 4000) throw Error(`waited in vain for ${test}`);
    await pause();
  }
};
const set = (selector, value, event = "input") => {
  $(selector).value = value;
  $(selector).dispatchEvent(new Event(event, { bubbles: true }));
};
const setConf = (conf) => set("#threshold [type=number]", conf, "change");
const click = (selector, text) => all(selector).find((node) => node.textContent.startsWith(text)).click();
const show = (group) => $(`#groups [data-id="${group}"]`).click();
const titles = () => texts(".tile .title");
const counts = (list) => Object.fromEntries(all(`${list} button`).map((button) =>
  [button.querySelector(".label").textContent, Number(button.querySelector(".count").textContent.replace(",", ""))]));
const open = async (title) => {
  click(".tile .title", title);
  await until(() => $("#name").textContent === title && $(".pane") && $("#items li"));
};
const saved = () => new Promise((done) => {
  URL.createObjectURL = (blob) => { blob.arrayBuffer().then((bytes) => done([...new Uint8Array(bytes)])); return "#"; };
  HTMLAnchorElement.prototype.click = () => {};
  $("#save").click();
});
"""
WATCH_POLICY = "() => addEventListener('securitypolicyviolation', (event) => console.error(event.violatedDirective))"


def data_of(text):
    return json.loads(re.search(r'id="data">(.*?)</script>', text)[1])


def images_of(text, panel=0):
    """Return a page's rows of images, by their titles."""
    return {row["title"]: row for row in data_of(text)["panels"][panel]["images"]}


def report_of(text):
    """Return the texts at the top of a page: its lines, and each section's under its title."""
    report = data_of(text)["report"]
    sections = {section["title"]: section["lines"] for section in report["sections"]}
    return {"lines": [line["text"] for line in report["lines"]], **sections}


def marks_of(text, folder=None, panel=0):
    """Return all the marks of a page, whose files lie in `folder` if it is a gallery."""
    chunks = filter(None, data_of(text)["panels"][panel]["chunks"])
    if folder is not None:
        chunks = (Path(folder, f"{name}.js").read_text().split('"')[1] for name in chunks)
    return [mark for chunk in chunks for image in unpacked(chunk) for item in image for mark in item]


def unpacked(text):
    return json.loads(zlib.decompress(base64.b64decode(text)))


class Browser:
    """One tab. An error in the page's console fails the command during which it came."""

    def __init__(self, name, socket):
        self.name = name
        self._socket = socket
        self._ids = count(1)
        if name == "firefox":
            self.send("session.new", capabilities={})
        self.send("session.subscribe", events=["log.entryAdded"])
        self.send("script.addPreloadScript", functionDeclaration=WATCH_POLICY)
        self._context = self.send("browsingContext.create", type="tab")["context"]
        self._size = None
        self._visits = count()

    def send(self, method, **params):
        reply = self._exchange(method, **params)
        assert reply["type"] == "success", reply
        return reply["result"]

    def _exchange(self, method, **params):
        number = next(self._ids)
        self._socket.send(json.dumps({"id": number, "method": method, "params": params}))
        errors = []
        while (reply := json.loads(self._socket.recv(timeout=120))).get("id") != number:
            if reply.get("method") == "log.entryAdded" and reply["params"]["level"] == "error":
                errors.append(reply["params"]["text"])
        assert not errors, (reply, errors)
        return reply

    def open(self, path, state="", size=DESKTOP):
        self.resize(size)
        # The query makes it a new page, where an address that differs only in its state would not be loaded again.
        query = f"?{next(self._visits)}"
        url = f"{Path(path).absolute().as_uri()}{query}#{state.removeprefix('#')}"
        self.send("browsingContext.navigate", context=self._context, url=url, wait="complete")
        # Firefox may answer while the old page is still there, or while the new one is being parsed.
        is_drawn = f'location.search === "{query}" && document.querySelector("#workspace")?.hidden === false'
        deadline = time.monotonic() + 60
        while not self._is_true(is_drawn):
            assert time.monotonic() < deadline, f"{url} was never drawn"
            time.sleep(0.005)
        return self

    def _is_true(self, expression):
        """A page that goes away meanwhile gives False."""
        target = {"context": self._context}
        reply = self._exchange("script.evaluate", expression=expression, target=target, awaitPromise=False)
        return reply.get("result", {}).get("result", {}).get("value") is True

    def resize(self, size):
        if size != self._size:
            viewport = {"width": size[0], "height": size[1]}
            self.send("browsingContext.setViewport", context=self._context, viewport=viewport)
            self._size = size

    def do(self, steps):
        """Run JavaScript in the page, and return what it returns."""
        expression = f"(async () => {{ {HELPERS} {steps} }})().then((value) => JSON.stringify(value ?? null))"
        target = {"context": self._context}
        result = self.send("script.evaluate", expression=expression, target=target, awaitPromise=True)
        assert result["type"] == "success", result["exceptionDetails"]["text"]
        return json.loads(result["result"]["value"])

    def press(self, *keys):
        """Press keys in turn. One such as "Shift+Left" is a combination."""
        actions = []
        for key in keys:
            values = [KEYS.get(part, part) for part in re.split(r"\b\+\b", key)]
            actions += [{"type": "keyDown", "value": value} for value in values]
            actions += [{"type": "keyUp", "value": value} for value in reversed(values)]
        self._perform([{"type": "key", "id": "keys", "actions": actions}])

    def stroke(self, *paths, pointer="mouse"):
        """Press, move along and release, with one pointer for each list of points. A single point is a click."""
        sources = []
        for number, path in enumerate(paths):
            moves = [{"type": "pointerMove", "x": round(x), "y": round(y), "duration": 0} for x, y in path]
            actions = [moves[0], {"type": "pointerDown", "button": 0}, *moves[1:], {"type": "pointerUp", "button": 0}]
            parameters = {"pointerType": pointer}
            sources.append(
                {"type": "pointer", "id": f"{pointer}{number}", "parameters": parameters, "actions": actions}
            )
        self._perform(sources)

    def wheel(self, x, y, pixels):
        scroll = {"type": "scroll", "x": round(x), "y": round(y), "deltaX": 0, "deltaY": pixels}
        self._perform([{"type": "wheel", "id": "wheel", "actions": [scroll]}])

    def _perform(self, sources):
        self.send("input.performActions", context=self._context, actions=sources)

    def screenshot(self):
        """Return a PNG, once the images in sight have come."""
        self.do("await Promise.allSettled(all('img').map((img) => img.decode()))")
        return base64.b64decode(self.send("browsingContext.captureScreenshot", context=self._context)["data"])


def programs_of(name):
    """Return the programs that a browser needs, with None for one that is not on PATH."""
    if name == "firefox":
        return [shutil.which("firefox-esr") or shutil.which("firefox")]
    return [shutil.which("chromium") or shutil.which("chromium-browser"), shutil.which("chromedriver")]


@contextmanager
def launch(name, folder):
    """Start a browser that keeps its files in `folder` and listens on loopback."""
    from websockets.sync.client import connect  # the helpers above must work without it

    with ExitStack() as stack:
        start = _start_firefox if name == "firefox" else _start_chromium
        address = start(stack, Path(folder), *programs_of(name))
        yield Browser(name, stack.enter_context(connect(address, proxy=None, max_size=None, open_timeout=120)))


def _announced(stack, command, folder, pattern):
    """Start a program, and return what a pattern finds in its output."""
    log = folder / "output.txt"
    environment = os.environ | {"HOME": str(folder)}
    process = subprocess.Popen(
        command, stdout=stack.enter_context(log.open("wb")), stderr=subprocess.STDOUT, env=environment
    )
    stack.callback(process.wait)
    stack.callback(process.terminate)
    for _ in range(2400):
        found = re.search(pattern, log.read_text(errors="replace"))
        if found:
            return found[1]
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.05)
    raise TimeoutError(log.read_text(errors="replace"))


def _start_firefox(stack, folder, program):
    lines = [f"user_pref({json.dumps(key)}, {json.dumps(value)});\n" for key, value in FIREFOX_SETTINGS.items()]
    (folder / "user.js").write_text("".join(lines))
    command = [program, "--headless", "--no-remote", "--profile", folder, "--remote-debugging-port", "0", "about:blank"]
    return _announced(stack, command, folder, r"BiDi listening on (ws://\S+)\s") + "/session"


def _start_chromium(stack, folder, program, driver):
    port = _announced(stack, [driver, "--port=0"], folder, r"successfully on port (\d+)\.")
    flags = [*CHROMIUM_FLAGS, f"--user-data-dir={folder / 'profile'}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")
    wanted = {"webSocketUrl": True, "goog:chromeOptions": {"binary": program, "args": flags}}
    call = build_opener(ProxyHandler({})).open
    body = json.dumps({"capabilities": {"alwaysMatch": wanted}}).encode()
    with call(f"http://127.0.0.1:{port}/session", body) as reply:
        session = json.load(reply)["value"]
    stack.callback(
        lambda: call(Request(f"http://127.0.0.1:{port}/session/{session['sessionId']}", method="DELETE")).close()
    )
    return session["capabilities"]["webSocketUrl"]
