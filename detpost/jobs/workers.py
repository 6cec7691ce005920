"""How many pictures to work on at once."""

import cv2

from detpost.runtime.plan import Plan
from detpost.settings import usable_cores

_MOST = 16  # past this, Python's own share of the work is the limit


def inferences_at_once(pictures: int, limited: bool) -> int:
    """On the CPU, several inferences with few threads each beat one with many; but each needs its own memory."""
    cores = usable_cores()
    return 1 if limited else max(1, min(pictures, cores if cores <= 4 else cores // 2, _MOST))


def threads_for(plan: Plan, asked: int | None) -> int:
    """Where inferences take turns, further threads read and draw meanwhile."""
    waiting = plan.card is not None or plan.limit is not None
    threads = asked or (max(2, min(usable_cores(), _MOST)) if waiting else plan.lanes)
    if threads > 1:
        cv2.setNumThreads(1)  # every core is busy already
    return threads
