"""Run any ONNX object detector, draw its boxes and write reports that can be diffed."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from detpost.core.detections import Detections as Detections
    from detpost.core.record import Record as Record
    from detpost.detector.api import Detector as Detector
    from detpost.detector.postprocess import postprocess as postprocess
    from detpost.errors import DetpostError as DetpostError
    from detpost.runs.run import Run as Run
    from detpost.runs.run import read_run as read_run

__version__ = "0.1.0"

# Loaded on first use, so that `detpost --help` pays for no numerical library.
_HOMES = {
    "Detections": "detpost.core.detections",
    "Detector": "detpost.detector.api",
    "DetpostError": "detpost.errors",
    "Record": "detpost.core.record",
    "Run": "detpost.runs.run",
    "read_run": "detpost.runs.run",
    "postprocess": "detpost.detector.postprocess",
}
__all__ = ["Detections", "Detector", "DetpostError", "Record", "Run", "postprocess", "read_run"]


def __getattr__(name: str) -> Any:
    if name == "ops":
        return import_module("detpost.ops")
    if name not in _HOMES:
        raise AttributeError(f"module 'detpost' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "ops", "__version__"]
