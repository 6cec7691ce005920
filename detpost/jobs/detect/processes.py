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
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from detpost.detector.api import Detector
from detpost.detector.engine import prepare, prepare_for_upload
from detpost.errors import DetpostError, describe_os_error, log
from detpost.jobs.detect.child import PixelFile, Reply
from detpost.jobs.detect.stages import Batch, Recipe, Stages, Task, in_chunks, process_all
from detpost.settings import CPU

# Not multiprocessing, which would run the caller's script again.
_START = "import sys; sys.path[:] = sys.argv[3:]; from detpost.jobs.detect.child import serve; serve(*sys.argv[1:3])"
# Else glibc gives each batch's images back to the system, and the next batch faults their pages in again.
_TUNING = {"OPENBLAS_NUM_THREADS": "1", "MALLOC_TRIM_THRESHOLD_": str(2**26), "MALLOC_MMAP_THRESHOLD_": str(2**24)}
_TRIAL, _QUICK = 64, 1 / 3  # images; the share of their time


class _Child:
    def __init__(self, held: ExitStack) -> None:
        """Start a process, which ends when `held` closes."""
        if not Path(sys.executable or "").name.lower().startswith("python"):  # it would start the host program again
            raise ChildProcessError(f"Python is built into {sys.executable or 'this program'}")
        memory = os.memfd_create("detpost")  # unlike /dev/shm, a container does not cap it
        held.callback(os.close, memory)
        self._pixels = PixelFile(memory)
        ours, theirs = os.pipe()  # not its standard output, where a start-up hook or a library may print
        self._replies = held.enter_context(os.fdopen(ours, "rb"))
        with os.fdopen(theirs, "wb"):
            # In a group of its own, Ctrl-C reaches only the parent, which then ends it.
            self._process: Any = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, str(memory), str(theirs), *_import_path()],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[memory, theirs],
                process_group=0,
                env=_TUNING | os.environ,
            )
        held.callback(self._end)

    def work(self, tasks: Sequence[Task], detector: Detector) -> Batch:
        try:
            kept = detector.select(list(map(self._pixels.at, self.ask((tasks, None)))))
            batch: Batch = self.ask(((), kept))
        except ChildProcessError as error:
            raise DetpostError(
                f"{error} in the batch that starts with {tasks[0].key}, "
                "perhaps for lack of memory; what was finished is kept, and --processes 0 goes on without them"
            ) from error
        return batch

    def ask(self, request: object) -> Any:
        try:
            pickle.dump(request, self._process.stdin, pickle.HIGHEST_PROTOCOL)
            self._process.stdin.flush()
            reply: Reply = pickle.load(self._replies)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError) as error:
            raise ChildProcessError(f"a worker process died (status {self._process.wait()})") from error
        for level, notice in reply.notices:
            log.log(level, "%s", notice)
        if reply.error is not None:
            raise reply.error
        return reply.value

    def _end(self) -> None:
        with suppress(BrokenPipeError), self._process:
            self._process.kill()  # it holds nothing that is not thrown away


def _import_path() -> list[str]:
    """Lead to this very package, though the working directory may have changed since it was imported."""
    home, places = str(Path(__file__).parents[3]), [str(place) for place in sys.path if Path(place).is_absolute()]
    return places if home in places else [home, *places]


def in_processes(
    tasks: Iterator[Task], detector: Detector, recipe: Recipe, count: int, threads: int | None
) -> Generator[Batch, None, None]:
    """`threads` do the work if the processes cannot start. None makes that an error."""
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
    with ExitStack() as held:
        try:
            for child in [_Child(held) for _ in range(count)]:  # all load at once
                child.ask(stages)
                idle.put(child)
        except OSError as error:
            held.close()
            problem = f"worker processes cannot start: {describe_os_error(error)}"
            if threads is None:
                raise DetpostError(f"{problem}; leave out --processes") from error
            log.warning("%s; threads do the work, which may be slower", problem)
        else:
            yield from in_chunks(work, tasks, detector.batch, count)
            return
    yield from process_all(tasks, detector, recipe, threads)


def in_processes_if_quick(
    tasks: Iterator[Task], detector: Detector, recipe: Recipe, count: int, threads: int
) -> Generator[Batch, None, None]:
    """Start on threads, and stay there if the model on the CPU takes much of the time anyway."""
    spent: Counter[str] = Counter()
    with closing(process_all(islice(tasks, _TRIAL), detector, recipe, threads)) as trial:
        for done, seconds in trial:
            spent.update(seconds := seconds + detector.seconds())
            yield done, seconds
    if spent["infer"] < _QUICK * spent.total():
        yield from in_processes(tasks, detector, recipe, count, threads)
    else:
        yield from process_all(tasks, detector, recipe, threads)
