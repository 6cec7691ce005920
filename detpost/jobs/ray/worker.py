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
import tomli_w
from numpy.typing import NDArray

from detpost.core.bands import Bands
from detpost.core.pipeline import in_batches, in_order
from detpost.detector.api import Detector
from detpost.drawing.draw import Style
from detpost.errors import ModelError
from detpost.jobs.detect.job import Job
from detpost.jobs.detect.stages import Done, Task, process
from detpost.settings import usable_cores

# The resolved card holds what these said, and they may name files that only the driver has.
_IN_CARD = ("card", "names", "layout", "imgsz", "resize", "interpolation", "pad", "color", "divide", "mean", "std")


@dataclass(frozen=True)
class Parcel:
    files: dict[str, NDArray[np.uint8]]  # arrays, which the workers of a node share in the object store
    model: str
    header: dict[str, Any]
    options: dict[str, Any]
    style: Style | None
    max_pixels: int
    bands: Bands | None


@dataclass(frozen=True)
class Status:
    devices: dict[str, Any]
    notices: list[str]
    at_once: int  # the fewest pictures that keep this worker busy


def pack(job: Job, detector: Detector, options: dict[str, Any]) -> Parcel:
    model, style = detector.source.path, job.style
    paths = {f"model/{name}": model.parent / name for name in (model.name, *detector.deployment.original.external)}
    if style is not None and style.font is not None:
        font = f"font/{style.font.name}"
        paths[font], style = style.font, replace(style, font=Path(font))
    files = {name: np.fromfile(path, np.uint8) for name, path in paths.items()}
    options = {name: value for name, value in options.items() if name not in _IN_CARD}
    return Parcel(files, f"model/{model.name}", detector.describe(), options, style, job.max_pixels, job.bands)


class Worker:
    """Loads the model at its first call, so that a failure reaches the driver as the error that it is.

    Every call names the parcel, since any may be the first after a restart. Inside a list, Ray does not fetch it.
    """

    _parcel: Parcel

    def __init__(self, device: str, cores: int, scratch: Path | None) -> None:
        self._device, self._cores = device, cores
        self._detector: Detector | None = None
        self._style: Style | None = None
        self._threads = 1
        self._folder = tempfile.TemporaryDirectory(prefix="detpost-", dir=scratch, ignore_cleanup_errors=True)
        self._log = BufferingHandler(capacity=10_000)
        self._log.setLevel(logging.WARNING)
        logging.getLogger("detpost").addHandler(self._log)

    def status(self, shipped: list[Any]) -> Status:
        detector = self._loaded(shipped)
        told = {f"{detector.source.name}: {notice}" for notice in detector.notices}  # by the driver's own detector
        notices = [text for record in self._log.buffer if (text := record.getMessage()) not in told]
        self._log.flush()
        return Status(detector.describe()["devices"], notices, self._threads * detector.batch)

    def work(self, shipped: list[Any], tasks: Sequence[Task]) -> tuple[bytes, Status]:
        detector, parcel = self._loaded(shipped), self._parcel
        results: list[Done] = []
        seconds: Counter[str] = Counter()
        for done, spent in in_order(
            lambda batch: process(batch, detector, self._style, parcel.max_pixels, parcel.bands),
            in_batches(tasks, detector.batch),
            self._threads,
        ):
            results += done
            seconds.update(spent)
        # As one string of bytes: Ray would give each small array a buffer of its own.
        return pickle.dumps((results, seconds)), self.status(shipped)

    def close(self) -> None:
        if self._detector is not None:
            self._detector.close()
        self._folder.cleanup()

    def _loaded(self, shipped: list[Any]) -> Detector:
        if self._detector is None:
            import ray

            self._parcel = ray.get(shipped[0])
            self._style = self._parcel.style
            self._detector = self._load()
        return self._detector

    def _load(self) -> Detector:
        parcel, folder = self._parcel, Path(self._folder.name)
        for name, content in parcel.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            content.tofile(folder / name)
        card = folder / "card.toml"
        card.write_text(tomli_w.dumps(parcel.header["card"]), encoding="utf-8")
        if parcel.style is not None and parcel.style.font is not None:
            self._style = replace(parcel.style, font=folder / parcel.style.font)
        asked = parcel.options.get("workers")
        lanes = asked or (1 if parcel.options.get("memory_limit") else self._cores)
        # A detector divides all of the machine's cores among `workers`, and only some of them are this worker's.
        workers = min(max(1, usable_cores() * lanes // self._cores), 1024)
        options = parcel.options | {"card": card, "device": self._device, "workers": workers}
        detector = Detector(folder / parcel.model, **options)
        deployment = detector.deployment
        if deployment.plan.card is None:
            deployment.plan = replace(deployment.plan, lanes=min(lanes, deployment.plan.lanes))
        self._threads = 1 if detector.tile_wh else asked or max(self._cores, detector.lanes)
        cv2.setNumThreads(1)
        header = detector.describe()
        for part in ("card", "settings"):
            if header[part] != parcel.header[part]:
                raise ModelError(f"a Ray worker arrived at the {part} {header[part]}, not {parcel.header[part]}")
        return detector
