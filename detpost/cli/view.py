"""detpost view"""

from pathlib import Path
from typing import Any

import click

from detpost.cli import options, progress
from detpost.cli.command import command
from detpost.cli.options import PATH, option


@command("Make a gallery of a run, to open in a browser.", everyday="--conf --classes -o --portable --images")
@click.argument("run_path", metavar="RUN", type=PATH)
@options.box_filter
@option("Output", "-o --out", "PAGE", "The page, or its folder.  [default: RUN/index.html]", type=PATH)
@option("Output", "--portable", None, "Leave out local paths, metadata and transparent pixels, for sharing.")
@options.run_with_sources
@options.max_pixels
@options.debug
def view(run_path: Path, **keywords: Any) -> int:
    """Make a gallery that opens from the disk: filter by class and score, sort, look closely, and save the list.

    --conf is where the page's slider starts. RUN is a run folder or a results file; a file may need --images.

    \b
    Examples:
      detpost view runs/1
      detpost view runs/1 --portable -o share/all-photos.html
    """
    from detpost.jobs.view import view as make_gallery

    return int(make_gallery(run_path, progress=progress.with_bar, **keywords).missing > 0)
