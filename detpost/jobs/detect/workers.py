"""How many images to work on at once."""

from collections.abc import Iterator
from contextlib import contextmanager

import cv2

from detpost.detector.api import Detector
from detpost.settings import CPU, usable_cores

_MOST = 16  # past this, Python's own share of the work is the limit


def inferences_at_once(images: int | None, limited: bool) -> int:
    """Choose how many inferences share the CPU: several beat one, but each needs its own memory."""
    cores = usable_cores()
    return 1 if limited else max(1, min(images or cores, cores if cores <= 4 else cores // 2, _MOST))


@contextmanager
def threads_for(detector: Detector, asked: int | None) -> Iterator[int]:
    """Choose the number of threads. Where inferences take turns, further ones read and draw."""
    plan = detector.deployment.plan
    waiting = plan.device != CPU or plan.limit is not None
    threads = asked or (max(2, detector.lanes, min(usable_cores(), _MOST)) if waiting else plan.lanes)
    before = cv2.getNumThreads()
    cv2.setNumThreads(1 if threads > 1 else before)  # every core is busy already
    try:
        yield 1 if detector.tile_wh else threads  # a large image is held alone, and its tiles share the cores
    finally:
        cv2.setNumThreads(before)
