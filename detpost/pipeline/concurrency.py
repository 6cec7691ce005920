"""How many images to work on at once. A job needs this before its model loads, so it imports no stage."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import cv2

from detpost.detector.api import Detector
from detpost.detector.choices import MOST_WORKERS
from detpost.settings import CPU, usable_cores

_WORTH_PROCESSES = 1000  # images; starting them takes about half a second


@contextmanager
def threads_for(detector: Detector, requested: int | None) -> Iterator[int]:
    """Choose the number of threads, and keep OpenCV from starting its own beside several of ours."""
    threads = requested or _default_threads(detector)
    if threads == 1:
        yield 1
        return
    with _OPENCV.on_one_thread():
        yield 1 if detector.tile_wh else threads  # a large image is held alone, and its tiles share the cores


def _default_threads(detector: Detector) -> int:
    plan = detector.deployment.plan
    if plan.device == CPU and plan.limit is None:
        return plan.lanes
    # Inferences take turns, so further threads read and draw.
    return max(2, detector.lanes, min(usable_cores(), MOST_WORKERS))


def default_processes(detector: Detector, threads: int, images: int) -> int:
    """Choose how many worker processes may speed up a job; 0 if none. Their gain has been measured on Linux only."""
    if sys.platform != "linux" or detector.tile_wh or images < _WORTH_PROCESSES or min(threads, usable_cores()) < 2:
        return 0
    plan = detector.deployment.plan
    if plan.device != CPU:
        return min(threads + 1, MOST_WORKERS)  # one waits while the GPU has its batch
    if plan.limit is not None:
        return 0
    return min(threads, MOST_WORKERS)


def stages_at_once(detector: Detector, threads: int) -> dict[str, int]:
    """Say how much of a stage can run at once. "cores" stands for all stages that have no limit of their own."""
    limits = {"cores": min(threads, usable_cores()), "write": 1}
    if detector.deployment.plan.device != CPU:
        limits["infer"] = detector.lanes
    return limits


class _OpenCVThreads:
    """OpenCV has one thread count for the whole process. Of overlapping jobs, the last to end gives it back."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._jobs = 0
        self._callers_count = 1

    @contextmanager
    def on_one_thread(self) -> Iterator[None]:
        with self._lock:
            count = cv2.getNumThreads()
            if self._jobs == 0 or count > 1:
                self._callers_count = count
            if count > 1:
                cv2.setNumThreads(1)
            self._jobs += 1
        try:
            yield
        finally:
            with self._lock:
                self._jobs -= 1
                # Any other count is one that the caller has set meanwhile.
                if self._jobs == 0 and self._callers_count > 1 and cv2.getNumThreads() == 1:
                    cv2.setNumThreads(self._callers_count)


_OPENCV = _OpenCVThreads()
