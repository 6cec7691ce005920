"""detpost select"""

import os
import sys
from pathlib import Path
from typing import Any, cast

import click

from detpost.cli import options
from detpost.cli.command import command
from detpost.cli.options import PATH, option
from detpost.errors import Notice


@command(
    "List the images that have, or lack, certain boxes.",
    everyday="--classes --conf --region --empty --min-count --copy-to -0",
)
@click.argument("run", type=PATH)
@options.box_filter
@option("Images", "--empty", None, "List the images without such a box instead.")
@option("Images", "--min-count", "N", "List only images with N such boxes or more.", type=int)
@option("Output", "--copy-to", "FOLDER", "Also copy them there, with their sub-folders.", type=PATH)
@option("Output", "-0 --null", None, "End each path with NUL, for `xargs -0`.")
@options.run_with_sources
@options.debug
def select(run: Path, null: bool, **keywords: Any) -> int:
    """Print the paths of a run's source images and videos that have a box which passes the filter, one a line.

    RUN is a run folder or a results file. An image is listed as empty only if it is unchanged and was fully run.

    \b
    Examples:
      detpost select runs/1 --classes dog --copy-to dogs
      detpost select runs/1 --empty -0
    """
    from detpost.data.coverage import Gap
    from detpost.jobs.select import SelectOptions, Selector

    selector = Selector(run, cast(SelectOptions, keywords))
    for path in selector:
        try:
            _write_path(path, b"\0" if null else b"\n")
        except ValueError as error:
            selector.scan.report(Notice(Gap.FAILED, str(error)), f"{path!r} is left out")
        except BrokenPipeError:
            if keywords["copy_to"] is None:  # otherwise the copies are still wanted
                raise
    return 0 if selector.scan.complete else 1


def _write_path(path: str, end: bytes) -> None:
    """Raise ValueError for a path that a reader of the list would get wrong."""
    try:
        line = os.fsencode(f"./{path}" if path.startswith("-") else path)
    except UnicodeError:
        line = None
    if line is None or b"\0" in line:
        raise ValueError("no file can have this name")
    if end == b"\n" and (b"\n" in line or b"\r" in line):
        raise ValueError("it has a line break; pass -0")
    sys.stdout.buffer.write(line + end)
