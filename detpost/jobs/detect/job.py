"""The everyday job: files in, a run folder out, continued wherever it stopped."""

import dataclasses
import os
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from detpost.core.bands import Bands
from detpost.core.record import Record
from detpost.core.stopwatch import Stopwatch
from detpost.core.suffixes import is_video
from detpost.core.text import counted
from detpost.detector.api import Detector
from detpost.errors import ImageError, OutOfMemory, UsageError, log
from detpost.jobs.detect.grouping import by_input_size, gains_by_grouping
from detpost.jobs.detect.stages import Done, Pool, Recipe, Task, process_all
from detpost.jobs.detect.video import annotate_clip
from detpost.jobs.detect.weights import WeightsWatch
from detpost.jobs.progress import Progress, unwatched
from detpost.media.images import read_image
from detpost.media.video import read_frame
from detpost.runs.claim import refuse_sources_inside
from detpost.runs.header import DevicesInfo, RunHeader
from detpost.runs.image_names import annotated_name
from detpost.runs.journal import Journal
from detpost.runs.resume import grown, keys_of, reusable
from detpost.runs.run import IMAGES
from detpost.runs.sources import Sources
from detpost.runs.tally import Tally
from detpost.runs.work import Spans
from detpost.runs.write import with_output
from detpost.runs.written import written

_SECOND_LOOKS = 4


@dataclass(frozen=True)
class Job:
    sources: Sources
    out: Path | None
    recipe: Recipe
    overwrite: bool = False
    workers: int = 1
    add: bool = False
    prune: bool = False
    grouped: Progress = unwatched  # is handed the images where they are done out of order
    pool: Pool | None = None  # in place of this process's threads

    def task(self, key: str) -> Task:
        name = None if self.recipe.style is None else annotated_name(key, self.sources)
        return Task(key, os.path.join(self.sources.root, key), name)  # noqa: PTH118


def annotate(job: Job, detector: Detector, tally: Tally) -> Generator[Record, None, None]:
    """Yield every source's records in the report's order, those kept from an earlier attempt included."""
    if job.out is not None:
        refuse_sources_inside(job.out / IMAGES, job.sources)
    if job.recipe.bands is not None:
        _check_bands(job.recipe.bands, detector)
    timed, weights = Stopwatch(), WeightsWatch(detector)
    root, root_then = job.sources.root, job.sources.root.stat() if job.sources.root.is_dir() else None

    def check() -> None:
        _check_sources(root, root_then)
        weights.check()

    with Journal(job.out, _header(job, detector, None), job.overwrite, root) as journal:
        earlier = None if job.overwrite else journal.earlier
        job, tally.folder = _resume(job, journal, detector, earlier), journal.folder
        with closing(_records(job, detector, journal, tally, check)) as records:
            for record in records:
                with timed("write"):
                    journal.report(text := written(record, job.recipe.report_shapes))
                tally.add(text)
                yield text
        with timed("write"):
            journal.finish(_header(job, detector, earlier if tally.reused else None), job.prune)
    tally.seconds.update(timed.taken() + detector.seconds())
    tally.warn_of_losses(detector.selection.max_det)
    if tally.found_nothing:
        _explain(job, detector, tally)


def _resume(job: Job, journal: Journal, detector: Detector, earlier: RunHeader | None) -> Job:
    """Start the journal with what need not be done again, and return the job with all of its sources."""
    if job.add:
        sources, kept = grown(journal.work, journal.failed_before, job.sources)
        job = dataclasses.replace(job, sources=sources)
    else:
        journal.refuse_other_sources(job.sources, "--add or --overwrite")
        kept = reusable(journal.work, job.sources)
    left = journal.start(kept, _header(job, detector, earlier))
    if gone := sum(not any(key in job.sources for key in keys_of(work, job.sources.root)) for work in left):
        fate = "deleted once the run is finished" if job.prune else "set aside; --add keeps it, --prune deletes it"
        log.warning("the work on %s no longer among the sources is %s", counted(gone, "file"), fate)
    return job


def _check_sources(root: Path, then: os.stat_result | None) -> None:
    with suppress(OSError):
        if then is None or os.path.samestat(then, root.stat()):
            return
    raise UsageError(f"{root} was moved, removed or replaced during the run; what was finished is kept")


def _records(
    job: Job, detector: Detector, journal: Journal, tally: Tally, check: Callable[[], None]
) -> Generator[Record, None, None]:
    """Yield the records in order. Each is stored as soon as it is done, so one that is early waits on the disk."""
    early: dict[str, Spans] = {}
    timed = Stopwatch()
    with closing(_results(job, detector, journal, tally)) as results:
        for key in job.sources.keys:
            if journal.is_done(key):
                for record in journal.earlier_records(key):
                    tally.reused += 1
                    yield record
            elif is_video(key):
                check()
                with closing(annotate_clip(job.task(key), detector, job.recipe, job.workers, journal, tally)) as frames:
                    for record in frames:
                        yield record
                        check()
            elif key in early:
                yield journal.record_at(early.pop(key))
            else:
                check()
                for done in results:
                    with timed("write"):
                        span = journal.add(done.record, done.entry, done.annotated)
                    if done.entry.key == key:
                        yield done.record
                        break
                    early[done.entry.key] = span
                    check()
    tally.seconds.update(timed.taken())


def _results(job: Job, detector: Detector, journal: Journal, tally: Tally) -> Generator[Done, None, None]:
    def is_due(key: str) -> bool:
        return not journal.is_done(key) and not is_video(key)

    tasks: Iterator[Task] = map(job.task, filter(is_due, job.sources.keys))
    if gains_by_grouping(detector):
        total = sum(map(is_due, job.sources.keys))
        tasks = iter(job.grouped(by_input_size(tasks, detector, job.workers), total=total))
    with closing(job.pool(tasks) if job.pool else process_all(tasks, detector, job.recipe, job.workers)) as work:
        for results, seconds in work:
            tally.seconds.update(seconds)
            yield from results


def _header(job: Job, detector: Detector, earlier: RunHeader | None) -> RunHeader:
    header = with_output(detector.info(), job.recipe.style, job.sources, job.out)
    settings = replace(
        header.settings, bands=job.recipe.bands.sha256 if job.recipe.bands else None, every=job.recipe.every
    )
    # Some records were made before, perhaps elsewhere or after a fallback.
    now, used = header.devices, [*earlier.earlier_devices, earlier.devices] if earlier and earlier.format else []
    others = [then for then in used if _place(then) != _place(now) or (then.steps and then != now)]
    return replace(header, settings=settings, earlier_devices=others or (), report_shapes=job.recipe.report_shapes)


def _check_bands(bands: Bands, detector: Detector) -> None:
    model = detector.info().model
    if bands.model_sha256 not in (None, model.sha256):
        log.warning(
            "the bands were fitted for %s (sha256 %.12s), not for %s (%.12s), and may be wrong; "
            "fit new ones with `detpost eval --save-bands`",
            *(bands.model, bands.model_sha256, model.name, model.sha256),
        )


def _place(devices: DevicesInfo) -> object:
    return devices.device, devices.post_device, devices.gpu


def _explain(job: Job, detector: Detector, tally: Tally) -> None:
    def images() -> Iterator[Any]:
        for key in job.sources.keys[:: -(-len(job.sources) // _SECOND_LOOKS)]:
            with suppress(ImageError):
                path, how = job.sources.root / key, (job.recipe.max_pixels, detector.settings.levels)
                yield detector.prepare(read_frame(path, 0, *how) if is_video(key) else read_image(path, *how)).pixels

    with suppress(OutOfMemory):
        from detpost.jobs.detect.empty_run import explain_empty_run

        log.warning("%s", explain_empty_run(detector, list(images()), tally.best_below))
