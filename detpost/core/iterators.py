"""Work on several threads, with results in order and memory bounded."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def in_order(work: Callable[[_Item], _Result], items: Iterable[_Item], workers: int) -> Generator[_Result, None, None]:
    """Map on threads, with at most two items a worker taken ahead. Closing waits for those started."""
    waiting = iter(items)
    first = list(islice(waiting, 2)) if workers > 1 else []
    if len(first) < 2:  # a thread would gain nothing
        yield from map(work, chain(first, waiting))
        return
    pending: deque[Future[_Result]] = deque()
    pool = ThreadPoolExecutor(workers, "detpost")
    try:
        for item in chain(first, waiting):
            pending.append(pool.submit(work, item))
            while len(pending) >= 2 * workers or (pending and pending[0].done()):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def in_batches(items: Iterable[_Item], size: int) -> Iterator[list[_Item]]:
    """Yield lists of `size` items; the last may be shorter."""
    waiting = iter(items)
    while batch := list(islice(waiting, size)):
        yield batch
