"""Compiles a kernel source with g++ and the shim, once per text."""

import hashlib
import subprocess
from functools import cache
from pathlib import Path

from filelock import FileLock

from tests.emulator import signatures

_SHIM = Path(__file__).with_name("shim.h")
_FOLDER = Path(__file__).parents[2] / ".pytest_cache" / "emulator"
# Fortified longjmp refuses to jump between stacks.
_FLAGS = ["-std=c++17", "-O1", "-g1", "-shared", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing"]
_FLAGS += ["-U_FORTIFY_SOURCE", "-fno-gnu-unique", "-Wl,-Bsymbolic"]


@cache
def library(source, sanitizer=None):
    text = _SHIM.read_text(encoding="utf-8") + source + "\n"
    for name, parameters in signatures.kernels(source).items():
        text += f"EXPORT_KERNEL({name})\n"
        for kind in sorted({kind for kind, *_ in parameters} - {"void"}):
            text += f"static_assert(sizeof({kind}) == {signatures.dtype_of(kind, source).itemsize});\n"
    command = ["g++", *_FLAGS, *([f"-fsanitize={sanitizer}"] if sanitizer else [])]
    path = _FOLDER / f"{hashlib.sha256(repr((command, text)).encode()).hexdigest()[:24]}.so"
    _FOLDER.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            partial = path.with_suffix(".partial")
            done = subprocess.run([*command, "-xc++", "-", "-o", partial], input=text, text=True, capture_output=True)
            assert done.returncode == 0, done.stderr
            partial.replace(path)
    return path
