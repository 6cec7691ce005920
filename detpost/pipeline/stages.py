"""The work on one batch of files, before and after the model: read, finish the boxes, draw and encode."""

from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, TypeAlias

from msgspec import Struct

from detpost.arrays import Pixels
from detpost.core.bands import Bands
from detpost.core.candidates import Kept
from detpost.core.detections import Detections
from detpost.core.record import Record
from detpost.core.stopwatch import Stopwatch
from detpost.detector.engine import Prepared
from detpost.drawing.style import Style
from detpost.errors import ImageError
from detpost.media.images import Photo, read_photo
from detpost.postprocessing.finish import Finisher
from detpost.runs.header import RunHeader
from detpost.runs.ledger import Entry, digest_of, read_source, stamp_of
from detpost.runs.write import record_of, render
from detpost.runs.written import Written, written
from detpost.settings import MAX_PIXELS, Levels


@dataclass(frozen=True)
class Recipe:
    """What is done with each image, apart from detecting."""

    style: Style | None = None  # None writes no images
    bands: Bands | None = None
    max_pixels: int = MAX_PIXELS
    every: int = 1  # of a video, every so many frames
    report_shapes: bool = False


@dataclass(frozen=True)
class Task:
    """One source to run."""

    key: str
    path: str
    annotated: str | None  # the annotated image's name, if one is wanted
    input_wh: tuple[int, int] | None = None  # where tasks are grouped by it


class Done(Struct, frozen=True):
    """A task's result, ready to be stored."""

    record: Written
    entry: Entry
    annotated: bytes | None


Batch: TypeAlias = tuple[list[Done], Counter[str]]  # each task's result, and the seconds by stage
ModelResult: TypeAlias = Kept | Detections | ImageError  # tiles give finished boxes


class Pool(Protocol):
    """Does a job's tasks: on threads, in worker processes or on Ray."""

    def run(self, tasks: Iterator[Task]) -> Generator[Batch, None, None]:
        """Yield the results in the order of the tasks. A job calls this at most once."""

    def info(self) -> RunHeader:
        """Return what a run's header says of the model, and of the devices that have run it so far."""


class Read(Struct):
    """An image on its way from the file to its record."""

    task: Task
    entry: Entry
    error: str | None = None
    photo: Photo | None = None  # only if it is still needed, so that a batch holds little more than its inputs
    prepared: Prepared | None = None
    taken: str | None = None


class Stages(Struct, frozen=True):
    """All that comes before and after the model. It holds no model, so it can be sent to another process."""

    recipe: Recipe
    levels: Levels
    prepare: Callable[[Pixels], Prepared] | None  # None for tiles
    finisher: Finisher

    def read(self, task: Task) -> Read:
        """Decode a file, and prepare the model's input."""
        will_draw = self.recipe.style is not None
        entry, content = read_source(task.key, task.path)
        try:
            photo = read_photo(task.path, self.recipe.max_pixels, self.levels, will_draw, content)
        except ImageError as error:
            return Read(task, entry._replace(digest=None), str(error))
        digest = entry.digest or digest_of(task.path)
        if stamp_of(task.path) != entry.stamp:  # the file changed while it was read
            digest = None
        read = Read(task, entry._replace(digest=digest, has_more_pages=photo.has_more_pages), taken=photo.taken)
        if self.prepare is not None:
            read.prepared = self.prepare(photo.pixels)
        if self.prepare is None or will_draw:
            read.photo = photo
        return read

    def finish(self, reads: Sequence[Read], results: Iterable[ModelResult], timed: Stopwatch) -> list[Done]:
        """Make the records and the annotated images. `results` has one item for each image that could be read."""
        style = self.recipe.style
        remaining = iter(results)
        finished = []
        for read in reads:
            with timed("post-process"):
                record = self._record(read, remaining)
            name = read.task.annotated
            annotated = None
            if style is not None and name is not None and read.photo is not None and record.error is None:
                with timed("draw"):
                    record, annotated = render(record, read.photo, name, style)
            read.photo = read.prepared = None
            with timed("post-process"):
                entry = read.entry._replace(annotated=name) if annotated else read.entry
                finished.append(Done(written(record, self.recipe.report_shapes), entry, annotated))
        return finished

    def _record(self, read: Read, results: Iterator[ModelResult]) -> Record:
        if read.error:
            return Record(read.task.key, error=read.error)
        found = next(results)
        if isinstance(found, Kept):
            assert read.prepared is not None
            size_wh = read.prepared.placement.image_wh
            found = self.finisher(found, read.prepared.placement)
        else:
            assert read.photo is not None
            size_wh = read.photo.pixels.shape[1], read.photo.pixels.shape[0]
        record = record_of(read.task.key, size_wh, found, self.finisher.selection, self.recipe.bands)
        return record if read.taken is None else replace(record, taken=read.taken)
