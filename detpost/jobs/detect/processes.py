"""A job's images in worker processes, so that Python's lock leaves this one free to feed the model."""

import os
import pickle
import subprocess
import sys
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import chain, islice
from queue import SimpleQueue
from typing import Any

from detpost.detector.api import Detector
from detpost.detector.engine import prepare, prepare_for_upload
from detpost.errors import DetpostError, log
from detpost.jobs.detect.child import PixelFile, Reply
from detpost.jobs.detect.stages import Batch, Recipe, Stages, Task, in_chunks, process_all
from detpost.settings import CPU

# Not multiprocessing, which would run the caller's script again.
_START = "import sys; sys.path[:] = sys.argv[2:]; from detpost.jobs.detect.child import serve; serve(int(sys.argv[1]))"
# Else glibc gives each batch's images back to the system, and the next batch faults their pages in again.
_TUNING = {"OPENBLAS_NUM_THREADS": "1", "MALLOC_TRIM_THRESHOLD_": str(2**26), "MALLOC_MMAP_THRESHOLD_": str(2**24)}
_TRIAL, _QUICK = 64, 1 / 3  # images; the share of their time


class _Child:
    def __init__(self, stages: Stages) -> None:
        self._descriptor = os.memfd_create("detpost")  # unlike /dev/shm, a container does not cap it
        # In a group of its own, Ctrl-C reaches only the parent, which then ends it.
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", "-c", _START, str(self._descriptor), *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[self._descriptor],
            process_group=0,
            env=_TUNING | os.environ,
        )
        self._pixels, self._first = PixelFile(self._descriptor), [stages]

    def work(self, tasks: Sequence[Task], detector: Detector) -> Batch:
        kept = detector.select(list(map(self._pixels.at, self._ask(tasks, None))))
        batch: Batch = self._ask(tasks[:1], kept)
        return batch

    def _ask(self, tasks: Sequence[Task], kept: object) -> Any:
        try:
            for message in (*self._first, (tasks, kept)):
                pickle.dump(message, self._process.stdin, pickle.HIGHEST_PROTOCOL)
            self._first = []
            self._process.stdin.flush()
            reply: Reply = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError) as error:
            raise DetpostError(
                f"a worker process died (status {self._process.wait()}) in the batch that starts with {tasks[0].key}, "
                "perhaps for lack of memory; what was finished is kept, and --processes 0 goes on without them"
            ) from error
        for level, notice in reply.notices:
            log.log(level, "%s", notice)
        if reply.error is not None:
            raise reply.error
        return reply.value

    def close(self) -> None:
        self._process.kill()  # it holds nothing that is not thrown away
        with suppress(BrokenPipeError), self._process:
            os.close(self._descriptor)


def in_processes(tasks: Iterator[Task], detector: Detector, recipe: Recipe, count: int) -> Generator[Batch, None, None]:
    plan = detector.deployment.plan
    preparing = prepare_for_upload if plan.device == plan.post_device != CPU else prepare
    stages = Stages(recipe, detector.settings.levels, partial(preparing, spec=detector.card.input), detector.finisher)
    idle: SimpleQueue[_Child] = SimpleQueue()

    def work(batch: list[Task]) -> Batch:
        child = idle.get()
        try:
            return child.work(batch, detector)
        finally:
            idle.put(child)

    if (first := next(tasks, None)) is None:  # as in a run that is already finished
        return
    tasks = chain([first], tasks)
    with ExitStack() as children:
        for _ in range(count):
            idle.put(children.enter_context(closing(_Child(stages))))
        yield from in_chunks(work, tasks, detector.batch, count)


def in_processes_if_quick(
    tasks: Iterator[Task], detector: Detector, recipe: Recipe, count: int
) -> Generator[Batch, None, None]:
    """Start on threads, and stay there if the model on the CPU takes much of the time anyway."""
    spent: Counter[str] = Counter()
    with closing(process_all(islice(tasks, _TRIAL), detector, recipe, count)) as trial:
        for done, seconds in trial:
            spent.update(seconds := seconds + detector.seconds())
            yield done, seconds
    quick = spent["infer"] < _QUICK * spent.total()
    yield from (in_processes if quick else process_all)(tasks, detector, recipe, count)
