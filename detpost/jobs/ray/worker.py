"""What is shipped to Ray's workers, and what they do with it."""

import logging
import pickle
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import tomlkit
from numpy.typing import NDArray

from detpost.detector.api import Detector
from detpost.errors import ModelError, log
from detpost.graph.scan import unchanged
from detpost.jobs.detect.job import Job
from detpost.jobs.detect.stages import Done, Recipe, Task, process_all
from detpost.model.sources import INPUT_FLAGS
from detpost.runs.header import DevicesInfo
from detpost.settings import CPU, usable_cores

# The resolved card holds what these said, and they may name files that only the driver has.
_IN_CARD = ("examples", "anchors", "card", "names", "layout", "imgsz", *INPUT_FLAGS)


@dataclass(frozen=True)
class Payload:
    files: dict[str, NDArray[np.uint8]]  # arrays, which the workers of a node share in the object store
    model: str
    header: dict[str, Any]
    options: dict[str, Any]
    recipe: Recipe


@dataclass(frozen=True)
class Status:
    devices: DevicesInfo
    notices: list[str]
    at_once: int  # the fewest images that keep this worker busy


def pack(job: Job, detector: Detector, options: dict[str, Any]) -> Payload:
    model, style = detector.source.path, job.recipe.style
    paths = {f"model/{name}": model.parent / name for name in (model.name, *detector.deployment.original.external)}
    if style is not None and style.font is not None:
        font = f"font/{style.font.name}"
        paths[font], style = style.font, replace(style, font=Path(font))
    with unchanged(model, detector.deployment.original):
        files = {name: np.fromfile(path, np.uint8) for name, path in paths.items()}
    options = {name: value for name, value in options.items() if name not in _IN_CARD}
    return Payload(files, f"model/{model.name}", detector.describe(), options, replace(job.recipe, style=style))


class Worker:
    """Loads the model at its first call, so that a failure reaches the driver as the error that it is.

    Every call names the payload, since any may be the first after a restart. Inside a list, Ray does not fetch it.
    """

    _recipe: Recipe

    def __init__(self, device: str, cores: int, scratch: Path | None) -> None:
        self._device, self._cores = device, cores
        self._detector: Detector | None = None
        self._threads = 1
        self._folder = tempfile.TemporaryDirectory(prefix="detpost-", dir=scratch, ignore_cleanup_errors=True)
        self._log = BufferingHandler(capacity=10_000)
        self._log.setLevel(logging.WARNING)
        log.addHandler(self._log)

    def status(self, shipped: list[Any]) -> Status:
        detector = self._loaded(shipped)
        told = {f"{detector.source.name}: {notice}" for notice in detector.notices}  # by the driver's own detector
        notices = [text for record in self._log.buffer if (text := record.getMessage()) not in told]
        self._log.flush()
        return Status(detector.info().devices, notices, self._threads * detector.batch)

    def work(self, shipped: list[Any], tasks: Sequence[Task]) -> tuple[bytes, Status]:
        detector = self._loaded(shipped)
        results: list[Done] = []
        seconds: Counter[str] = Counter()
        for done, spent in process_all(tasks, detector, self._recipe, self._threads):
            results += done
            seconds.update(spent)
        seconds.update(detector.seconds())
        # As one string of bytes: Ray would give each small array a buffer of its own.
        return pickle.dumps((results, seconds)), self.status(shipped)

    def close(self) -> None:
        if self._detector is not None:
            self._detector.close()
        self._folder.cleanup()

    def _loaded(self, shipped: list[Any]) -> Detector:
        if self._detector is None:
            import ray

            self._detector = self._load(ray.get(shipped[0]))
        return self._detector

    def _load(self, payload: Payload) -> Detector:
        folder, style = Path(self._folder.name), payload.recipe.style
        for name, content in payload.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            content.tofile(folder / name)
        card = folder / "card.toml"
        card.write_text(tomlkit.dumps(payload.header["card"]), encoding="utf-8")
        style = replace(style, font=folder / style.font) if style and style.font else style
        self._recipe = replace(payload.recipe, style=style)
        asked = payload.options.get("workers")
        lanes = asked or (1 if payload.options.get("memory_limit") else self._cores)
        # A detector divides all of the machine's cores among `workers`, and only some of them are this worker's.
        workers = min(max(1, usable_cores() * lanes // self._cores), 1024)
        options: dict[str, Any] = payload.options | {"card": card, "device": self._device, "workers": workers}
        detector = Detector(folder / payload.model, **options)
        deployment = detector.deployment
        if deployment.plan.device == CPU:
            deployment.plan = replace(deployment.plan, lanes=min(lanes, deployment.plan.lanes))
        self._threads = 1 if detector.tile_wh else asked or max(self._cores, detector.lanes)
        cv2.setNumThreads(1)
        header = detector.describe()
        for part in ("card", "settings"):
            if header[part] != payload.header[part]:
                raise ModelError(f"a Ray worker arrived at the {part} {header[part]}, not {payload.header[part]}")
        return detector
