"""Whether PyAV, which is optional, is there."""

from importlib.util import find_spec

INSTALL = "videos need PyAV: run `pip install av`, or install detpost with its `video` extra"


def has_pyav() -> bool:
    return find_spec("av") is not None
