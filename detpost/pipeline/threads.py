"""The pool of threads, on which the other pools build."""

import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from itertools import groupby, islice
from operator import attrgetter

from msgspec import Struct

from detpost.core.iterators import in_batches, in_order
from detpost.core.stopwatch import Stopwatch
from detpost.detector.api import Detector
from detpost.pipeline.stages import Batch, ModelResult, Recipe, Stages, Task
from detpost.runs.header import RunHeader

_CHUNK_SECONDS = 0.05
_LARGEST_CHUNK = 8


class ThreadPool(Struct, frozen=True):
    """Each thread takes a batch through all stages."""

    detector: Detector
    recipe: Recipe
    threads: int

    def run(self, tasks: Iterator[Task]) -> Generator[Batch, None, None]:
        return in_chunks(self.run_batch, tasks, self.detector.batch, self.threads)

    def info(self) -> RunHeader:
        return self.detector.info()

    def run_batch(self, tasks: Sequence[Task]) -> Batch:
        detector = self.detector
        prepare = None if detector.tile_wh else detector.prepare
        stages = Stages(self.recipe, detector.settings.levels, prepare, detector.finisher)
        timed = Stopwatch()
        with timed("read"):
            reads = [stages.read(task) for task in tasks]
        results: Sequence[ModelResult]
        if detector.tile_wh:
            results = detector.find([read.photo.pixels for read in reads if read.photo])
        else:
            results = detector.select([read.prepared for read in reads if read.prepared])
        return stages.finish(reads, results, timed), timed.taken()


def in_chunks(
    work: Callable[[list[Task]], Batch], tasks: Iterable[Task], batch_size: int, threads: int
) -> Generator[Batch, None, None]:
    """Hand threads batches of one input size. Without batches, quick images go several at a time, which costs less."""
    if batch_size > 1 or threads == 1:
        by_size = groupby(tasks, attrgetter("input_wh"))
        batches = (batch for _, same_size in by_size for batch in in_batches(same_size, batch_size))
        return in_order(work, batches, threads)
    remaining = iter(tasks)
    chunk_size = 1

    def next_chunk() -> list[Task]:
        return list(islice(remaining, chunk_size))

    def work_and_resize(chunk: list[Task]) -> Batch:
        nonlocal chunk_size
        start = time.perf_counter()
        batch = work(chunk)
        seconds_each = (time.perf_counter() - start) / len(chunk)
        chunk_size = max(1, min(int(_CHUNK_SECONDS / seconds_each), _LARGEST_CHUNK))
        return batch

    return in_order(work_and_resize, iter(next_chunk, []), threads)
