"""Names a kernel, and puts its source together as one text."""

import re
from dataclasses import dataclass
from importlib.resources import files

# A fused multiply-add rounds differently from NumPy, which would break byte equality with the CPU.
OPTIONS = ("--std=c++17", "--fmad=false")

_INCLUDE = re.compile(r'^#include "([^"]+)"$', re.MULTILINE)


@dataclass(frozen=True)
class Program:
    """One compiled variant of a .cu file."""

    path: str  # inside the package, such as "postprocessing/cuda/select.cu"; includes are written the same way
    defines: tuple[tuple[str, str], ...] = ()

    def source(self) -> str:
        """Return the text with each header inlined once, so that CuPy's cache notices a changed header."""
        return "".join(f"#define {name} {value}\n" for name, value in self.defines) + _inlined(self.path, set())


def _inlined(path: str, seen: set[str]) -> str:
    if path in seen:
        return ""
    seen.add(path)
    text = files("detpost").joinpath(path).read_text(encoding="utf-8")

    def header(match: re.Match[str]) -> str:
        next_line = text.count("\n", 0, match.end()) + 2
        return f'{_inlined(match[1], seen)}\n#line {next_line} "{path}"'

    return f'#line 1 "{path}"\n{_INCLUDE.sub(header, text)}'
