"""detpost detect"""

from contextlib import closing
from importlib import import_module
from pathlib import Path
from threading import Thread
from typing import Any

import click

from detpost.cli import console, options, progress
from detpost.core.suffixes import is_image, is_video
from detpost.errors import UsageError
from detpost.settings import Settings


@click.command(cls=options.GroupedCommand, short_help="Find objects in images.")
@click.argument("sources", nargs=-1, required=True, metavar="SOURCE...", type=click.Path(readable=False))
@options.model
@options.card
@options.card_facts
@options.selection
@options.run_folder
@options.option(
    "Output", "--bands", "FILE", "Record and draw error bands, from `eval --save-bands`.", type=options.PATH
)
@options.style
@options.tiles
@options.option("Output", "--every", "N", "Take every Nth frame of a video.", type=click.IntRange(min=1), default=1)
@options.hardware
@options.option("Hardware", "--ray", "[ADDRESS]", "Work on a Ray cluster, or start a local one.")
@options.max_pixels
@options.debug
def detect(
    sources: tuple[str, ...],
    model: str | None,
    out: Path | None,
    no_images: bool,
    overwrite: bool,
    as_json: bool,
    max_pixels: int,
    bands: Path | None,
    ray: str | None,
    every: int,
    **settings: Any,
) -> int:
    """Find objects, print the report, and save it with the annotated images in a run folder.

    A SOURCE is an image, a video, a folder (with its sub-folders), a pattern, @list.txt, or - for paths on
    standard input. The same command on the same --out continues where it stopped.

    \b
    Examples:
      detpost photo.jpg
      detpost photos/ -m model.onnx -o out --conf 0.5
    """
    from detpost.core.bands import read_bands
    from detpost.detector.api import Detector
    from detpost.jobs.detect.workers import inferences_at_once, threads_for
    from detpost.runs.sources import collect
    from detpost.runs.tally import Tally

    _refuse_slips(sources, out)
    style = options.take_style(settings)
    settings["tile"] = settings["tile"] == options.BARE or settings["tile"]
    Settings.from_options(settings)  # a bad value is told before a large folder is listed
    fit = None if bands is None else read_bands(bands)
    found, asked, tally = collect(sources, videos=True), settings["workers"], Tally()
    images = None if settings["tile"] or any(map(is_video, found.keys)) else len(found)
    settings["workers"] = asked or inferences_at_once(images, settings["memory_limit"] is not None)
    if ray is not None:
        from detpost.jobs.ray.detector import RayDetector
    # ONNX Runtime loads a model without Python's lock, so the rest of the job can be imported meanwhile.
    Thread(target=import_module, args=["detpost.jobs.detect.job"]).start()
    address = None if ray == options.BARE else ray
    with Detector(model, **settings) if ray is None else RayDetector(address, model, asked, **settings) as detector:
        from detpost.jobs.detect.job import Job, annotate
        from detpost.jobs.detect.stages import Recipe

        threads = threads_for(detector, asked)
        job = Job(found, out, Recipe(None if no_images else style, fit, max_pixels, every), overwrite, threads)
        if ray is not None and isinstance(detector, RayDetector):
            job = detector.enlist(job)
        try:
            with closing(annotate(job, detector, tally)) as records:
                # Whoever names a folder wants it finished, also when `| head` has seen enough.
                if not progress.show(records, progress.total_of(found, every), as_json, stop_unread=out is None):
                    return 0
        except KeyboardInterrupt:
            if out is None and tally.folder:  # the same command would start a new folder
                console.note(f"to continue, repeat the command with -o {tally.folder}")
            raise
    console.note("\n".join(tally.summary()))
    return int(tally.failed > 0)


def _refuse_slips(sources: tuple[str, ...], out: Path | None) -> None:
    """Stop command lines that would otherwise do something, but not what was meant."""
    commands = getattr(click.get_current_context().find_root().command, "commands", ())
    for word in sources:
        if word in commands and not Path(word).exists():
            raise UsageError(f"there is no file or folder {word}; a command comes first: detpost {word} ...")
        if word.lower().endswith(".onnx") and not word.startswith("@") and not Path(word).is_dir():
            raise UsageError(f"{word} is a model, not a picture; pass it with -m {word}")
    if out is not None and (is_image(out.name) or is_video(out.name)) and not out.is_dir():
        raise UsageError(f"--out takes a folder, not a file such as {out}; annotated files go to its images/")
