"""Wheels that own the same folder, and the commands that change this interpreter's packages."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterable
from importlib.util import find_spec
from typing import Literal

from msgspec import Struct

# The wheels of one family overwrite each other's files, and removing one takes the shared files along.
ONNX_RUNTIME = re.compile(r"onnxruntime(-(gpu|openvino|directml|qnn|rocm|migraphx|silicon|training))?")
OPENCV = re.compile(r"opencv(-contrib)?-python(-headless)?")
CUPY = re.compile(r"cupy(-(cuda|rocm).*)?")


def installed(family: re.Pattern[str], packages: Iterable[str]) -> list[str]:
    return [name for name in packages if family.fullmatch(name)]


def package_versions(*families: re.Pattern[str]) -> dict[str, str]:
    """Return the version of each installed package of these families, sorted by name."""
    from importlib import metadata  # slow to import, and a job that works never comes here

    found: dict[str, str] = {}
    for distribution in metadata.distributions():
        name = (distribution.name or "").lower().replace("_", "-")
        if any(family.fullmatch(name) for family in families):
            found.setdefault(name, distribution.version)
    return dict(sorted(found.items()))


class Installer(Struct, frozen=True):
    """How to install into one interpreter. A bare `pip` may belong to another, or be missing."""

    python: str
    tool: Literal["pip", "uv", "ensurepip"]

    def install(self, *requirements: str) -> tuple[str, ...]:
        return self.replace([], *requirements)

    def replace(self, wheels: list[str], *requirements: str) -> tuple[str, ...]:
        """Return the commands that remove these wheels and then install the requirements."""
        import subprocess  # slow to import, and only an error needs it

        python = subprocess.list2cmdline([self.python]) if os.name == "nt" else shlex.quote(self.python)
        commands = [f"{python} -m ensurepip"] if self.tool == "ensurepip" else []
        if self.tool == "uv":
            uninstall = f"uv pip uninstall --python {python}"
            install = f"uv pip install --python {python}"
        else:
            uninstall = f"{python} -m pip uninstall -y"
            install = f"{python} -m pip install"
        if wheels:
            commands.append(f"{uninstall} {' '.join(wheels)}")
        # Double quotes protect < and > in every shell.
        words = [word if re.fullmatch(r"[\w.=-]+", word) else f'"{word}"' for word in requirements]
        return (*commands, f"{install} {' '.join(words)}")


def find_installer() -> Installer:
    if find_spec("pip"):
        return Installer(sys.executable, "pip")
    return Installer(sys.executable, "uv" if shutil.which("uv") else "ensurepip")


def runtime_replacement(requirement: str) -> str:
    """Return the commands that put this requirement in place of every ONNX Runtime wheel, as part of a sentence.

    The wanted wheel goes too: while it is listed, installing it would not bring back the files that it has lost.
    """
    commands = find_installer().replace(list(package_versions(ONNX_RUNTIME)), requirement)
    return ", then ".join(f"`{command}`" for command in commands)
