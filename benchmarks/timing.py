"""Interleaved timing: contenders take turns, so that a noisy machine is noisy for all of them."""

import statistics
import time


def interleaved(contenders, rounds, warm=None):
    """Return each contender's seconds per round, after a round that warms up all, or those named in `warm`."""
    seconds = {name: [] for name in contenders}
    for number in range(rounds + 1):
        for name in list(contenders if number or warm is None else warm)[:: -1 if number % 2 else 1]:
            start = time.perf_counter()
            contenders[name]()
            if number:
                seconds[name].append(time.perf_counter() - start)
    return seconds


def ratio(slower, faster):
    """Describe the round-by-round ratios as their median and range."""
    ratios = [a / b for a, b in zip(slower, faster, strict=True)]
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
