"""The work on one batch of files: read, detect, draw and encode. Any thread or process may do it."""

import time
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from detpost.core.bands import Bands
from detpost.core.pipeline import in_batches, in_order
from detpost.core.record import Record
from detpost.detector.api import Detector
from detpost.drawing.draw import Style
from detpost.errors import ImageError
from detpost.media.images import read_photo
from detpost.runs.ledger import Entry, digest_of, stamp_of
from detpost.runs.write import record_of, render
from detpost.settings import MAX_PIXELS


@dataclass(frozen=True)
class Recipe:
    """What is done with each image, beside detecting."""

    style: Style | None = None  # None writes no images
    bands: Bands | None = None
    max_pixels: int = MAX_PIXELS
    every: int = 1  # of a video, every so many frames


@dataclass(frozen=True)
class Task:
    key: str
    path: Path
    annotated: str | None  # the annotated image's name, if one is wanted


@dataclass(frozen=True)
class Done:
    record: Record
    entry: Entry
    annotated: bytes | None


Batch: TypeAlias = tuple[list[Done], Counter[str]]  # each task's result, and the seconds by stage


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()

    @contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[stage] += time.perf_counter() - start  # type: ignore[assignment]


def process(tasks: Sequence[Task], detector: Detector, recipe: Recipe) -> Batch:
    timed, style = Stopwatch(), recipe.style
    entries, records, photos, sizes, inputs = {}, {}, {}, {}, []
    for task in tasks:
        try:
            with timed("read"):
                # Taken first: a file that changes while it is read must look changed next time.
                entries[task.key] = entry = Entry(task.key, stamp_of(task.path))
                photo = read_photo(task.path, recipe.max_pixels, detector.settings.levels, style is not None)
                if (digest := digest_of(task.path)) and stamp_of(task.path) == entry.stamp:
                    entries[task.key] = entry._replace(digest=digest)
        except ImageError as error:
            records[task.key] = Record(task.key, error=str(error))
            continue
        sizes[task.key] = photo.pixels.shape[1], photo.pixels.shape[0]
        if style is not None or detector.tile_wh:
            photos[task.key] = photo
        if not detector.tile_wh:
            with timed("detect"):
                inputs.append(detector.prepare(photo.pixels))
        del photo  # unless it is drawn, the batch holds only its shrunken copy
    with timed("detect"):
        whole = [photo.pixels for photo in photos.values() if detector.tile_wh]
        answers = detector.find(whole) if whole else detector.infer(inputs)
        for (key, size_wh), found in zip(sizes.items(), answers, strict=True):
            records[key] = record_of(key, size_wh, found, detector.selection, recipe.bands)
    results = []
    for task in tasks:
        record, annotated = records[task.key], None
        if style is not None and task.annotated is not None and record.error is None:
            with timed("draw"):
                record, annotated = render(record, photos.pop(task.key), task.annotated, style)
        results.append(
            Done(record, entries[task.key]._replace(annotated=task.annotated if annotated else None), annotated)
        )
    return results, timed.seconds


def process_all(
    tasks: Iterable[Task], detector: Detector, recipe: Recipe, threads: int
) -> Generator[Batch, None, None]:
    return in_order(lambda batch: process(batch, detector, recipe), in_batches(tasks, detector.batch), threads)
