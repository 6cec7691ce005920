"""detpost detect"""

from pathlib import Path
from typing import Any

import click

from detpost.cli import options, progress
from detpost.errors import UsageError


@click.command(cls=options.GroupedCommand, short_help="Find objects in images.")
@click.argument("sources", nargs=-1, required=True, metavar="SOURCE...", type=click.Path(readable=False))
@options.model
@options.card
@options.card_facts
@options.selection
@options.run_folder
@options.option("Output", "--add", None, "Keep the run's earlier images, and add these to them.")
@options.option("Output", "--prune", None, "Delete the work on images that are no longer among the sources.")
@options.option(
    "Output", "--bands", "FILE", "Record and draw error bands, from `eval --save-bands`.", type=options.PATH
)
@options.style
@options.tiles
@options.levels
@options.option("Output", "--every", "N", "Take every Nth frame of a video.", type=click.IntRange(min=1), default=1)
@options.option("Output", "--track", None, "Follow the objects in videos, and number their tracks.")
@options.hardware
@options.option("Hardware", "--processes", "N", "Read and draw in N processes.  [default: where it pays]", type=int)
@options.option("Hardware", "--ray", "[ADDRESS]", "Work on a Ray cluster, or start a local one.")
@options.max_pixels
@options.debug
def detect(sources: tuple[str, ...], as_json: bool, **keywords: Any) -> int:
    """Find objects, print the report, and save it with the annotated images in a run folder.

    A SOURCE is an image, a video, a folder (with its sub-folders), a pattern, @list.txt, or - for paths on
    standard input. The same command on the same --out continues where it stopped.

    \b
    Examples:
      detpost photo.jpg
      detpost photos/ -m model.onnx -o out --conf 0.5
    """
    from detpost.jobs.detect import start

    commands = getattr(click.get_current_context().find_root().command, "commands", ())
    for source in sources:
        if source in commands and not Path(source).exists():
            raise UsageError(f"there is no file or folder {source}; a command comes first: detpost {source} ...")
    for name in ("tile", "ray"):
        if keywords[name] == options.BARE:
            keywords[name] = True
    # Whoever names a folder wants it finished, also when `| head` has seen enough.
    printer = progress.Printer(as_json, stop_unread=keywords["out"] is None)
    start.detect(sources, progress=printer, grouped=progress.with_bar, **keywords)
    return int(printer.failed > 0)
