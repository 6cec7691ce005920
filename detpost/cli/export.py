"""detpost export"""

from pathlib import Path
from typing import Any

import click

from detpost.cli import console, options
from detpost.cli.command import command
from detpost.cli.options import PATH, option
from detpost.formats.table import names_taking, one_of, writable

_NAMES = list(writable())
_FORMATS = click.Choice(_NAMES, case_sensitive=False)
_FOLDERS = one_of([name for name, row in writable().items() if row.folder])


def _format_option(name: str, metavar: str | None, what: str, **more: Any) -> options.Decorator:
    return option("Formats", f"--{name}", metavar, f"{', '.join(names_taking(name))}: {what}", **more)


@command(
    "Write a run in another tool's format.",
    everyday="--to -o --conf --classes --dataset --shapes --polygons --copy-images --overwrite",
)
@click.argument("run", type=PATH)
@option("Output", "--to", "FORMAT", f"{one_of(_NAMES)}.", type=_FORMATS, required=True)
@option("Output", "-o --out", "PATH", f"A folder for {_FOLDERS}, else a file.", type=PATH, required=True)
@option("Output", "--overwrite", None, "Replace files that are in the way.")
@options.box_filter
@_format_option("truth", "FILE", "take image and category ids from this annotation file.", type=PATH)
@_format_option("dataset", None, "write a data set instead of a list of results.")
@_format_option("scores", None, "add each box's score, or write DOTA's Task 1 results.")
@_format_option("shapes", None, "also write masks or keypoints.")
@_format_option("polygons", None, "write masks, as polygons.")
@_format_option("copy-images", None, "copy the images to where a trainer looks for them.")
@_format_option("image-url", "URL", "where Label Studio finds the images' folder.  [default: its local files]")
@options.foreign_formats
@options.debug
def export(run: Path, **choices: Any) -> int:
    """Write a run, a results file or annotations in another tool's format.

    \b
    Examples:
      detpost export runs/1 --to yolo -o dataset --conf 0.5
      detpost export runs/1 --to coco -o results.json --truth instances_val2017.json
    """
    from detpost.jobs.export import job

    exported = job.export(run, **choices)
    console.note(str(exported))
    return 0 if exported.complete else 1
