"""Join the photos and videos of a folder that follow each other closely into events."""

from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from itertools import groupby
from operator import attrgetter
from typing import TypeAlias

from msgspec import Struct

from detpost.jobs.count.question import Question
from detpost.jobs.count.subtotals import Subtotal

_Merge: TypeAlias = Callable[[Subtotal, Subtotal], None]


class _Capture(Struct, gc=False):
    """One photo or video."""

    start: datetime | None
    seconds: float  # from its first frame to its last
    subtotals: list[Subtotal]  # one for each region and line, in the same order for all captures


def event_subtotals(subtotals: Iterable[Subtotal], question: Question, is_in_order: bool) -> Iterator[Subtotal]:
    """Yield each event under the key and time of its first image. One without a time is an event of its own.

    File names need not follow the clock, so a folder's images are held until it ends.
    """
    folders: dict[str, list[_Capture]] = {}
    merge_frames = Subtotal.add if question.needs_tracks else Subtotal.keep_most
    for key, members in groupby(subtotals, attrgetter("image")):
        folder = question.folder_of(key)
        if folder not in folders and is_in_order:
            for ended in [name for name in folders if name != "." and not key.startswith(f"{name}/")]:
                yield from _events(folders.pop(ended), question)
        folders.setdefault(folder, []).append(_capture(members, merge_frames))
    for captures in folders.values():
        yield from _events(captures, question)


def _capture(members: Iterable[Subtotal], merge: _Merge) -> _Capture:
    places: dict[tuple[str, str], Subtotal] = {}
    last_time = 0.0
    for subtotal in members:
        total = places.setdefault((subtotal.region, subtotal.line), subtotal)
        if total is not subtotal:
            merge(total, subtotal)
            last_time = max(last_time, subtotal.time or 0)
    subtotals = list(places.values())
    first = subtotals[0]
    return _Capture(_parsed(first.taken), max(last_time - (first.time or 0), 0), subtotals)


def _parsed(taken: str | None) -> datetime | None:
    try:
        return datetime.fromisoformat(taken or "")
    except ValueError:
        return None


def _events(captures: list[_Capture], question: Question) -> Iterator[Subtotal]:
    merge = Subtotal.add if question.lines else Subtotal.keep_most
    for first, *rest in _bursts(captures, question.gap):
        for capture in rest:
            for total, subtotal in zip(first.subtotals, capture.subtotals, strict=True):
                merge(total, subtotal)
        for total in first.subtotals:
            if question.events and total.counts:
                total.counts, total.events = dict.fromkeys(total.counts, 1), 1
            yield total


def _bursts(captures: list[_Capture], gap: float) -> Iterator[list[_Capture]]:
    timed = [(capture.start, capture) for capture in captures if capture.start is not None]
    if any(start.tzinfo is None for start, _ in timed):
        # A trail camera writes its one clock into photos without a zone, and into videos as if it were UTC.
        timed = [(start.replace(tzinfo=None) if start.tzinfo else start, capture) for start, capture in timed]
    timed.sort(key=lambda pair: pair[0])
    burst: list[_Capture] = []
    end = 0.0
    for start, capture in timed:
        seconds = (start - timed[0][0]).total_seconds()
        if burst and round(seconds - end, 6) >= gap:
            yield burst
            burst = []
        burst.append(capture)
        end = max(end, seconds + capture.seconds)
    if burst:
        yield burst
    yield from ([capture] for capture in captures if capture.start is None)
