"""The everyday job: files in, a run folder out, continued wherever it stopped."""

import logging
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from detpost.core.bands import Bands
from detpost.core.pipeline import in_batches, in_order
from detpost.core.record import Record
from detpost.core.text import counted
from detpost.detector.api import Detector
from detpost.drawing.draw import Style
from detpost.errors import ImageError, OutOfMemory
from detpost.jobs.detect.empty_run import explain_silence
from detpost.jobs.detect.stages import Batch, Done, Stopwatch, Task, process
from detpost.jobs.detect.video import Clips, annotate_clip
from detpost.media.images import read_image
from detpost.media.video import is_video, read_frame
from detpost.runs.claim import refuse_sources_inside
from detpost.runs.image_names import annotated_name
from detpost.runs.journal import Entry, Journal, stamp_of
from detpost.runs.run import PICTURES
from detpost.runs.sources import Sources
from detpost.runs.tally import Tally
from detpost.runs.write import describe_drawing, describe_sources
from detpost.settings import MAX_PIXELS

log = logging.getLogger("detpost")

_SECOND_LOOKS = 4


def on_threads(job: "Job", detector: Detector, tasks: Iterator[Task]) -> Generator[Batch, None, None]:
    batches = in_batches(tasks, detector.batch)
    return in_order(lambda batch: process(batch, detector, job.style, job.max_pixels, job.bands), batches, job.workers)


@dataclass(frozen=True)
class Job:
    sources: Sources
    out: Path | None = None
    style: Style | None = None  # None writes no pictures
    overwrite: bool = False
    workers: int = 1
    max_pixels: int = MAX_PIXELS
    bands: Bands | None = None
    # Does the tasks, and yields their results in order.
    crew: Callable[["Job", Detector, Iterator[Task]], Generator[Batch, None, None]] = on_threads
    every: int = 1  # of a video, every so many frames

    def task(self, key: str) -> Task:
        name = None if self.style is None else annotated_name(key, self.sources)
        return Task(key, self.sources.root / key, name)

    def expected(self, key: str) -> Entry | None:
        if key not in self.sources:
            return None
        task = self.task(key)
        return Entry(key, stamp_of(task.path), task.picture)


def annotate(job: Job, detector: Detector, tally: Tally) -> Generator[Record, None, None]:
    """Yield every source's records in the report's order, those kept from an earlier attempt included."""
    if job.out is not None:
        refuse_sources_inside(job.out / PICTURES, job.sources)
    if job.bands is not None:
        _check_bands(job.bands, detector)
    timed = Stopwatch()
    clips = Clips(detector, job.style, job.bands, job.every, job.workers, job.max_pixels)
    with Journal(job.out, _header(job, detector, None), job.overwrite) as journal:
        earlier = None if job.overwrite else journal.earlier
        journal.refuse_other_sources(job.sources)
        journal.start(job.expected, _header(job, detector, earlier))
        tally.folder = journal.folder
        if journal.dropped:
            log.warning(
                "dropped %s no longer among the sources", counted(journal.dropped, "file that is", "files that are")
            )
        with closing(_results(job, detector, journal, tally)) as results:
            for key in job.sources.keys:
                if journal.is_done(key):
                    for record in journal.earlier_records(key):
                        tally.reused += 1
                        tally.add(record)
                        yield record
                    continue
                if is_video(key):
                    with closing(annotate_clip(job.task(key), clips, journal, tally)) as frames:
                        for record in frames:
                            tally.add(record)
                            yield record
                    continue
                done = next(results)
                with timed("write"):
                    journal.add(done.record, done.entry, done.picture)
                tally.add(done.record)
                yield done.record
        with timed("write"):
            journal.finish(_header(job, detector, earlier if tally.reused else None))
    tally.seconds.update(timed.seconds)
    tally.warn_of_losses(detector.selection.max_det)
    if tally.found_nothing:
        _explain(job, detector, tally)


def _results(job: Job, detector: Detector, journal: Journal, tally: Tally) -> Generator[Done, None, None]:
    tasks = (job.task(key) for key in job.sources.keys if not journal.is_done(key) and not is_video(key))
    with closing(job.crew(job, detector, tasks)) as work:
        for results, seconds in work:
            tally.seconds.update(seconds)
            yield from results


def _header(job: Job, detector: Detector, earlier: dict[str, Any] | None) -> dict[str, Any]:
    header = detector.describe() | {
        "drawing": describe_drawing(job.style),
        "sources": describe_sources(job.sources, job.out),
    }
    if job.bands is not None:
        header["settings"] = header["settings"] | {"bands": job.bands.sha256}
    if job.every > 1:
        header["settings"] = header["settings"] | {"every": job.every}
    if earlier:
        # Some records were made before, perhaps elsewhere or after a fallback.
        used = [*earlier.get("earlier_devices", ()), earlier.get("devices", {})]
        now = header["devices"]
        if others := [one for one in used if _place(one) != _place(now) or (one.get("steps") and one != now)]:
            header["earlier_devices"] = others
    return header


def _check_bands(bands: Bands, detector: Detector) -> None:
    model = detector.describe()["model"]
    if bands.model_sha256 not in (None, model["sha256"]):
        log.warning(
            "the bands were fitted for %s (sha256 %.12s), not for %s (%.12s), and may be wrong; "
            "fit new ones with `detpost eval --save-bands`",
            *(bands.model, bands.model_sha256, model["name"], model["sha256"]),
        )


def _place(devices: dict[str, Any]) -> list[Any]:
    return [devices.get(name) for name in ("device", "post_device", "gpu")]


def _explain(job: Job, detector: Detector, tally: Tally) -> None:
    def pictures() -> Iterator[Any]:
        for key in job.sources.keys[:: -(-len(job.sources) // _SECOND_LOOKS)]:
            with suppress(ImageError):
                path = job.sources.root / key
                yield detector.prepare(
                    read_frame(path, 0) if is_video(key) else read_image(path, job.max_pixels)
                ).pixels

    with suppress(OutOfMemory):
        log.warning("%s", explain_silence(detector, list(pictures()), tally.best_below))
