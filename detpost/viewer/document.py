"""Join the page's markup, styles, scripts and data into one file that can load nothing from the network."""

import base64
import hashlib
import html
import json
import re
import zlib
from collections.abc import Mapping
from importlib.resources import files
from string import Template
from typing import Any

# In this order, each module finds what it uses while it loads.
_SCRIPTS = (
    *("dom", "data", "state", "thresholds", "kinds", "selection", "charts", "matrix", "eval_figures", "diff_figures"),
    *("run_view", "diff_view", "eval_view", "header", "filters", "overlay", "saved_list", "grid", "gestures"),
    *("sketch", "stage", "large", "main"),
)
_STYLES = ("base", "layout", "figures", "large")
# A browser lets no page on the disk import a module, so the modules become one, and must not share a name.
_IMPORTS_AND_EXPORTS = re.compile(r"^import [^;]*;\n|^export ", re.M)


def page_text(title: str, data: Mapping[str, Any], loads_files: bool) -> str:
    """`loads_files` lets the page take images and scripts from the disk, or from the server that it is put on."""
    style = "".join(_asset("styles", f"{name}.css") for name in _STYLES)
    script = _IMPORTS_AND_EXPORTS.sub("", "".join(_asset("scripts", f"{name}.js") for name in _SCRIPTS))
    local = " 'self' file:" if loads_files else ""
    policy = (
        f"default-src 'none'; img-src data:{local}; style-src {_source_hash(style)}; "
        f"script-src {_source_hash(script)}{local}; base-uri 'none'; form-action 'none'"
    )
    # Without a "<" nothing can end the script element, and ASCII can hold even a lone surrogate.
    embedded = _as_json(data).replace("<", "\\u003c")
    template = Template(_asset("page.html"))
    return template.substitute(policy=policy, title=html.escape(title), style=style, data=embedded, script=script)


def packed(value: Any) -> str:
    """Compress numbers for `unpack` in data.js. Users' text is never packed, so that a search of the file finds it."""
    return base64.b64encode(zlib.compress(_as_json(value).encode(), 4)).decode()


def _as_json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def _source_hash(text: str) -> str:
    """Return what allows this inline script or style in a Content-Security-Policy."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _asset(*names: str) -> str:
    return files("detpost.viewer").joinpath(*names).read_text(encoding="utf-8")
