"""A worker process. It reads, finishes, draws and encodes images, while its parent runs the model.

The two exchange pickles over pipes, and pixels through a file in memory.
"""

import logging
import mmap
import os
import pickle
import sys
from contextlib import suppress
from logging.handlers import BufferingHandler
from typing import Any, NamedTuple

import cv2
import numpy as np

from detpost.core.placement import Placement
from detpost.core.stopwatch import Stopwatch
from detpost.detector.engine import Prepared
from detpost.errors import log
from detpost.jobs.detect.stages import Read, Stages


class Shared(NamedTuple):
    """Where an image's pixels lie in the file."""

    start: int
    shape: tuple[int, ...]
    placement: Placement


class Reply(NamedTuple):
    value: Any
    notices: list[tuple[int, str]]  # each with its level
    error: Exception | None = None


class PixelFile:
    """The file in memory, mapped as far as it has grown."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._bytes = descriptor, np.empty(0, np.uint8)

    def at(self, shared: Shared) -> Prepared:
        if (end := shared.start + shared.shape[0] * shared.shape[1] * 3) > len(self._bytes):
            if end > os.fstat(self._descriptor).st_size:
                os.ftruncate(self._descriptor, 2 * end)
            self._bytes = np.frombuffer(mmap.mmap(self._descriptor, 0), np.uint8)
        return Prepared(self._bytes[shared.start : end].reshape(shared.shape), shared.placement)


def serve(memory: str, pipe: str) -> None:
    """Answer requests until the parent closes the stream, or is gone. The arguments are file descriptors."""
    requests, replies = sys.stdin.buffer, os.fdopen(int(pipe), "wb")
    cv2.setNumThreads(1)
    notices, pixels, timed, reads = BufferingHandler(10_000), PixelFile(int(memory)), Stopwatch(), list[Read]()
    log.addHandler(notices)
    log.setLevel(logging.INFO)
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError), replies:
        stages: Stages = pickle.load(requests)
        reply = Reply(None, [])  # says that it has started
        while True:
            pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
            replies.flush()
            tasks, kept = pickle.load(requests)
            value: Any = None
            failure = None
            try:
                if kept is None:
                    with timed("read"):
                        value = _share(reads := list(map(stages.read, tasks)), pixels)
                else:
                    value = stages.finish(reads, kept, timed), timed.taken()
            except Exception as error:  # the parent raises it
                failure = error
            reply = Reply(value, [(record.levelno, record.getMessage()) for record in notices.buffer], failure)
            notices.flush()


def _share(reads: list[Read], pixels: PixelFile) -> list[Shared]:
    shared, start = [], 0
    for prepared in (read.prepared for read in reads if read.prepared):
        shared.append(place := Shared(start, prepared.pixels.shape, prepared.placement))
        pixels.at(place).pixels[...] = prepared.pixels
        start += prepared.pixels.size
    return shared
