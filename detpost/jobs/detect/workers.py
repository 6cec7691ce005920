"""How many pictures to work on at once."""

import cv2

from detpost.detector.api import Detector
from detpost.settings import usable_cores

_MOST = 16  # past this, Python's own share of the work is the limit


def inferences_at_once(pictures: int | None, limited: bool) -> int:
    """On the CPU, several inferences with few threads each beat one with many; but each needs its own memory.

    `pictures` is None where there is no telling how many inferences there will be.
    """
    cores = usable_cores()
    return 1 if limited else max(1, min(pictures or cores, cores if cores <= 4 else cores // 2, _MOST))


def threads_for(detector: Detector, asked: int | None) -> int:
    """Where inferences take turns, further threads read and draw meanwhile."""
    plan = detector.deployment.plan
    waiting = plan.card is not None or plan.limit is not None
    threads = asked or (max(2, detector.lanes, min(usable_cores(), _MOST)) if waiting else plan.lanes)
    if threads > 1:
        cv2.setNumThreads(1)  # every core is busy already
    return 1 if detector.tile_wh else threads  # a large picture is held alone, and its tiles share the cores
