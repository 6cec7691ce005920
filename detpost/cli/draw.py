"""detpost draw"""

from pathlib import Path
from typing import Any

import click

from detpost.cli import options, progress
from detpost.cli.command import command
from detpost.cli.options import PATH, option


@command(
    "Draw a run again, without the model.", everyday="--conf --classes --region --line --blur --crops -o --no-captions"
)
@click.argument("run_path", metavar="RUN", type=PATH)
@options.box_filter
@option("Boxes", "--no-shapes", None, "Leave out masks, keypoints and rotated boxes.")
@option("Boxes", "--blur", None, "Hide the contents of every recorded box, and draw nothing.")
@options.line("Boxes", "Draw a line as `count` takes it, with an arrow for forward; repeat it for several.")
@option("Output", "-o --out", "FOLDER", "The folder for images/ and crops/.  [default: RUN/drawn]", type=PATH)
@option("Output", "--crops", None, "Also save each box as an image, in a folder for its class.")
@option("Output", "--overwrite", None, "Replace files that are in the way, blurred images too.")
@options.run_with_sources
@options.max_pixels
@options.style
@options.debug
def draw(run_path: Path, **keywords: Any) -> int:
    """Draw a run's images again from its records, with another threshold, other classes or another style.

    RUN is a run folder or a results file; a file may need --images.

    \b
    Examples:
      detpost draw runs/1 --conf 0.5
      detpost draw runs/1 --classes person --crops -o people
      detpost draw runs/1 --classes person --blur -o to-share
    """
    from detpost.jobs import draw as job

    return int(job.draw(run_path, progress=progress.with_bar, **keywords).failed > 0)
