"""The everyday job: files in, a run folder out, continued wherever it stopped."""

import dataclasses
import os
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from math import ceil
from pathlib import Path

from msgspec.structs import replace

from detpost.arrays import Pixels
from detpost.core.bands import Bands
from detpost.core.record import Record
from detpost.core.stopwatch import Stopwatch
from detpost.core.suffixes import is_video
from detpost.core.text import counted
from detpost.detector.api import Detector
from detpost.errors import ImageError, OutOfMemory, UsageError, log, warn
from detpost.jobs.detect.watch import InputWatch
from detpost.jobs.progress import Progress, unwatched
from detpost.jobs.run_checks import warn_of_more_pages
from detpost.media.images import read_image
from detpost.pipeline.grouping import by_input_size, gains_by_grouping
from detpost.pipeline.stages import Done, Pool, Recipe, Task
from detpost.runs.claim import refuse_sources_inside
from detpost.runs.header import DevicesInfo, RunHeader
from detpost.runs.image_names import annotated_name
from detpost.runs.journal import Journal
from detpost.runs.resume import keys_of
from detpost.runs.run import HEADER, IMAGES
from detpost.runs.sources import Sources
from detpost.runs.tally import Tally
from detpost.runs.work import Spans
from detpost.runs.write import with_output
from detpost.runs.written import written

_EXPLAINED_SOURCES = 4  # that are run again to explain an empty run


@dataclass(frozen=True)
class Job:
    sources: Sources
    out: Path | None
    recipe: Recipe
    pool: Pool  # does the images
    overwrite: bool = False
    threads: int = 1  # for videos, and for sorting images by size
    add: bool = False
    prune: bool = False
    grouped: Progress = unwatched  # is handed the images where they are done out of order, and the frames to track
    track: bool = False

    def task(self, key: str) -> Task:
        name = None if self.recipe.style is None else annotated_name(key, self.sources)
        return Task(key, os.path.join(self.sources.root, key), name)  # noqa: PTH118


def run_job(job: Job, detector: Detector, tally: Tally, progress: Progress) -> Path:
    """Do what is left of a job, and return its run folder."""
    if job.out is not None:
        refuse_sources_inside(job.out / IMAGES, job.sources)
    if job.recipe.bands is not None:
        is_continued = job.out is not None and not job.overwrite and (job.out / HEADER).is_file()
        _check_bands(job.recipe.bands, detector.info(), is_continued)
    with Journal(job.out, _header(job, None), job.overwrite, job.sources) as journal:
        earlier = None if job.overwrite else journal.earlier
        job = _resume(job, journal, earlier)
        tally.folder = journal.folder
        total = None
        if progress is not unwatched and not job.add:
            total = _expected_records(job)
        with closing(_reported(job, detector, journal, tally, earlier)) as records:
            deque(progress(records, total=total), maxlen=0)
    tally.seconds.update(detector.seconds())
    tally.warn_of_losses(detector.selection.max_det)
    if job.recipe.every > 1 and tally.frames:
        log.warning("only one video frame in %d was run, as --every asks", job.recipe.every)
    return journal.current_name


def _expected_records(job: Job) -> int | None:
    if not any(map(is_video, job.sources.keys)):
        return len(job.sources)
    from detpost.jobs.detect.video import expected_records  # a job without videos is spared their modules

    return expected_records(job.sources, job.recipe.every)


def _reported(
    job: Job, detector: Detector, journal: Journal, tally: Tally, earlier: RunHeader | None
) -> Generator[Record, None, None]:
    """Report and yield every source's records, those kept from an earlier attempt included. Then finish the run."""
    timed = Stopwatch()
    with closing(_records(job, detector, journal, tally)) as records:
        for record in records:
            with timed("write"):
                with_texts = written(record, job.recipe.report_shapes)
                journal.report(with_texts)
            tally.add(with_texts)
            yield with_texts
    doubt = _explain_empty_run(job, detector, tally) if tally.found_nothing else None
    with timed("write"):
        journal.finish(replace(_header(job, earlier if tally.reused else None), doubt=doubt), job.prune)
    tally.seconds.update(timed.taken())


def _resume(job: Job, journal: Journal, earlier: RunHeader | None) -> Job:
    """Start the journal with what need not be done again, and return the job with all of its sources."""
    sources, kept = journal.plan(job.add)
    job = dataclasses.replace(job, sources=sources, out=journal.path)
    left = journal.start(kept, _header(job, earlier))
    if job.track:
        journal.keep_reported()
    gone = sum(not any(key in sources for key in keys_of(work, sources.root)) for work in left)
    if gone:
        fate = "deleted once the run is finished" if job.prune else "set aside; --add keeps it, --prune deletes it"
        log.warning("the work on %s no longer among the sources is %s", counted(gone, "file"), fate)
    return job


def _records(job: Job, detector: Detector, journal: Journal, tally: Tally) -> Generator[Record, None, None]:
    """Yield the records in order. Each is stored as soon as it is done, so one that is early waits on the disk."""
    early: dict[str, Spans] = {}
    with_more_pages = []
    watch = InputWatch(job.sources.root, detector)
    timed = Stopwatch()
    with closing(_image_results(job, detector, journal, tally)) as results:
        for key in job.sources.keys:
            if journal.is_done(key):
                for record in _earlier_records(job, key, journal):
                    tally.reused += 1
                    yield record
            elif is_video(key):
                watch.check()
                with closing(_frames(job, key, detector, journal, tally, watch)) as frames:
                    for record in frames:
                        yield record
                        watch.check()
            elif key in early:
                yield journal.record_at(early.pop(key))
            else:
                watch.check()
                for done in results:
                    with timed("write"):
                        span = journal.add(done.record, done.entry, done.annotated)
                    if done.entry.has_more_pages:
                        with_more_pages.append(done.entry.key)
                    if done.entry.key == key:
                        yield done.record
                        break
                    early[done.entry.key] = span
                    watch.check()
    tally.seconds.update(timed.taken())
    warn_of_more_pages(sorted(with_more_pages))


def _earlier_records(job: Job, key: str, journal: Journal) -> Iterator[Record]:
    if not (job.track and is_video(key)):
        return journal.earlier_records(key)
    from detpost.jobs.detect.video import with_tracks

    return with_tracks(journal.earlier_records(key), journal)


def _frames(
    job: Job, key: str, detector: Detector, journal: Journal, tally: Tally, watch: InputWatch
) -> Generator[Record, None, None]:
    from detpost.jobs.detect.video import VideoWork, expected_records

    work = VideoWork(job.task(key), detector, job.recipe, job.threads, journal, tally)
    if not job.track:
        return work.annotated()

    def watched(records: Iterable[Record]) -> Iterator[Record]:
        total = expected_records(Sources(job.sources.root, [key]), job.recipe.every)
        for record in job.grouped(records, total=total):
            yield record
            watch.check()

    return work.tracked(watched)


def _image_results(job: Job, detector: Detector, journal: Journal, tally: Tally) -> Generator[Done, None, None]:
    """Have the pool do the images that are not done yet."""

    def is_due(key: str) -> bool:
        return not journal.is_done(key) and not is_video(key)

    tasks: Iterator[Task] = map(job.task, filter(is_due, job.sources.keys))
    if gains_by_grouping(detector):
        total = sum(map(is_due, job.sources.keys))
        tasks = iter(job.grouped(by_input_size(tasks, detector, job.threads), total=total))
    with closing(job.pool.run(tasks)) as batches:
        for results, seconds in batches:
            tally.seconds.update(seconds)
            yield from results


def _header(job: Job, earlier: RunHeader | None) -> RunHeader:
    recipe = job.recipe
    header = with_output(job.pool.info(), recipe.style, job.sources, job.out)
    settings = replace(header.settings, bands=recipe.bands.sha256 if recipe.bands else None, every=recipe.every)
    earlier_devices = _other_devices(earlier, header.devices) or ()
    header = replace(header, tracked=job.track)
    return replace(header, settings=settings, earlier_devices=earlier_devices, report_shapes=recipe.report_shapes)


def _other_devices(earlier: RunHeader | None, current: DevicesInfo) -> list[DevicesInfo]:
    """Return the devices of earlier attempts that ran elsewhere, or after a fallback."""
    if earlier is None or not earlier.format:
        return []
    return [
        devices
        for devices in (*earlier.earlier_devices, earlier.devices)
        if _hardware(devices) != _hardware(current) or (devices.steps and devices != current)
    ]


def _hardware(devices: DevicesInfo) -> object:
    main_provider = (devices.providers or [])[:1]  # older runs on CUDA list the CPU after it
    return devices.device, devices.post_device, devices.gpu, main_provider, devices.provider_options or []


def _check_bands(bands: Bands, header: RunHeader, is_continued: bool) -> None:
    """Refuse bands that describe other errors than this model's. A run that began with them may go on."""
    problem = bands.mismatch(header.model.sha256, header.card.input)
    if problem is None:
        return
    if not is_continued:
        raise UsageError(f"{problem}; fit new ones with `detpost eval --save-bands`")
    log.warning("%s, and may be wrong", problem)


def _explain_empty_run(job: Job, detector: Detector, tally: Tally) -> str | None:
    """Warn of the cause, and return it if the run then cannot show that its images are empty."""
    from detpost.jobs.detect.empty_run import doubt_from, explain_empty_run

    with suppress(OutOfMemory):
        images = []
        for key in job.sources.keys[:: ceil(len(job.sources) / _EXPLAINED_SOURCES)]:
            with suppress(ImageError):
                images.append(detector.prepare(_first_image(job, key, detector)).pixels)
        cause = explain_empty_run(detector, images, tally.best_below)
        warn(cause)
        return doubt_from(cause, detector)
    return None


def _first_image(job: Job, key: str, detector: Detector) -> Pixels:
    path = job.sources.root / key
    if is_video(key):
        from detpost.media.video import read_frame

        return read_frame(path, 0, job.recipe.max_pixels, detector.settings.levels)
    return read_image(path, job.recipe.max_pixels, detector.settings.levels)
