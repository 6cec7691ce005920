"""Run any ONNX object detector, draw its boxes and write reports that can be diffed."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from detpost import ops as ops
    from detpost.core.detections import Detections
    from detpost.core.record import Record
    from detpost.detector.api import Detector
    from detpost.detector.postprocess import postprocess
    from detpost.errors import DetpostError, ImageError, UsageError
    from detpost.jobs.bundle import bundle
    from detpost.jobs.compare import Diff, compare
    from detpost.jobs.count.job import count
    from detpost.jobs.detect.start import detect
    from detpost.jobs.draw import draw
    from detpost.jobs.evaluate import Scores, ScoreTable, evaluate
    from detpost.jobs.export.job import export
    from detpost.jobs.inspect.start import Inspection, inspect
    from detpost.jobs.optimize import optimize
    from detpost.jobs.post.job import post
    from detpost.jobs.select import select
    from detpost.jobs.track import track
    from detpost.jobs.view import view
    from detpost.runs.header import RunHeader
    from detpost.runs.run import Run, read_run

__version__ = "0.2.0"

# Loaded on first use, so that `detpost --help` pays for no numerical library.
_MODULES = {
    "Detections": "detpost.core.detections",
    "Detector": "detpost.detector.api",
    "DetpostError": "detpost.errors",
    "Diff": "detpost.jobs.compare",
    "ImageError": "detpost.errors",
    "Inspection": "detpost.jobs.inspect.start",
    "Record": "detpost.core.record",
    "Run": "detpost.runs.run",
    "RunHeader": "detpost.runs.header",
    "ScoreTable": "detpost.jobs.evaluate",
    "Scores": "detpost.jobs.evaluate",
    "UsageError": "detpost.errors",
    "bundle": "detpost.jobs.bundle",
    "compare": "detpost.jobs.compare",
    "count": "detpost.jobs.count.job",
    "detect": "detpost.jobs.detect.start",
    "draw": "detpost.jobs.draw",
    "evaluate": "detpost.jobs.evaluate",
    "export": "detpost.jobs.export.job",
    "inspect": "detpost.jobs.inspect.start",
    "optimize": "detpost.jobs.optimize",
    "post": "detpost.jobs.post.job",
    "postprocess": "detpost.detector.postprocess",
    "read_run": "detpost.runs.run",
    "select": "detpost.jobs.select",
    "track": "detpost.jobs.track",
    "view": "detpost.jobs.view",
}
__all__ = [
    "Detections",
    "Detector",
    "DetpostError",
    "Diff",
    "ImageError",
    "Inspection",
    "Record",
    "Run",
    "RunHeader",
    "ScoreTable",
    "Scores",
    "UsageError",
    "bundle",
    "compare",
    "count",
    "detect",
    "draw",
    "evaluate",
    "export",
    "inspect",
    "optimize",
    "post",
    "postprocess",
    "read_run",
    "select",
    "track",
    "view",
]


def __getattr__(name: str) -> Any:
    if name == "ops":
        return import_module("detpost.ops")
    if name not in _MODULES:
        raise AttributeError(f"module 'detpost' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "ops", "__version__"]
