"""detpost detect"""

from pathlib import Path
from typing import Any

import click

from detpost.cli import options, progress
from detpost.cli.command import BARE, command
from detpost.errors import UsageError


@command(
    "Find objects in images.",
    everyday="-m -o --conf --classes --tile --track --every --no-images --add --json --device",
)
@click.argument("sources", nargs=-1, required=True, metavar="SOURCE...", type=click.Path(readable=False))
@options.model
@options.card
@options.card_facts
@options.selection
@options.run_folder
@options.option("Output", "--add", None, "Add these sources to the run in --out, and keep its earlier ones.")
@options.option(
    "Output",
    "--prune",
    None,
    "Delete the results of images that are no longer among the sources; --overwrite starts afresh.",
)
@options.option(
    "Output",
    "--bands",
    "FILE",
    "Record and draw each edge's likely error, from `eval --save-bands`.",
    type=options.PATH,
)
@options.style
@options.tiles
@options.levels
@options.option("Output", "--every", "N", "Take every Nth frame of a video.", type=click.IntRange(min=1), default=1)
@options.option("Output", "--track", None, "Follow the objects in videos, and number their tracks.")
@options.hardware
@options.option(
    "Hardware",
    "--processes",
    "N",
    "Read and draw in N processes, for a GPU or a very quick model.  [default: automatic]",
    type=int,
)
@options.option("Hardware", "--ray", "[ADDRESS]", "Work on a Ray cluster, or start a local one.")
@options.max_pixels
@options.debug
def detect(sources: tuple[str, ...], as_json: bool, **keywords: Any) -> int:
    """Find objects, print the report, and save it with the annotated images in a run folder.

    A SOURCE is an image, a video, a folder, a pattern, @list.txt, or - for paths on standard input.
    The same command continues where it stopped.

    \b
    Examples:
      detpost photo.jpg
      detpost photos/ -m model.onnx -o out --conf 0.5
    """
    from detpost.jobs.detect import start

    root = click.get_current_context().find_root()
    commands = root.command.list_commands(root) if isinstance(root.command, click.Group) else []
    for source in sources:
        if source in commands and not Path(source).exists():
            raise UsageError(f"there is no file or folder {source}; a command comes first: detpost {source} ...")
    for name in ("tile", "ray"):
        if keywords[name] == BARE:
            keywords[name] = True
    # Whoever names a folder wants it finished, also when `| head` has seen enough.
    printer = progress.Printer(as_json, stop_unread=keywords["out"] is None)
    start.detect(sources, progress=printer, grouped=progress.with_bar, **keywords)
    return int(printer.failed > 0)
