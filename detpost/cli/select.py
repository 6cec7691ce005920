"""detpost select"""

import os
import sys
from pathlib import Path
from typing import Any, cast

import click

from detpost.cli import console, options
from detpost.cli.options import PATH, option


@click.command(cls=options.GroupedCommand, short_help="List the images that have, or lack, certain boxes.")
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

    RUN is anything that `diff` reads. An image that failed is never listed, not even as empty.

    \b
    Examples:
      detpost select runs/1 --classes dog --copy-to dogs
      detpost select runs/1 --empty -0
    """
    from detpost.jobs.select import Search, SelectOptions

    search = Search(run, cast(SelectOptions, keywords))
    for path in search:
        try:
            line = os.fsencode(f"./{path}" if path.startswith("-") else path)
        except UnicodeError:
            line = b"\0"
        if b"\0" in line:
            search.fault(f"{path!r} is left out: no file can have this name")
        elif not null and (b"\n" in line or b"\r" in line):
            search.fault(f"{path!r} is left out, as it has a line break; pass -0")
        else:
            try:
                sys.stdout.buffer.write(line + (b"\0" if null else b"\n"))
            except BrokenPipeError:
                if keywords["copy_to"] is None:
                    raise
                console.silence_stdout()  # the copies are still wanted
    return int(search.failed > 0)
