"""detpost track"""

from pathlib import Path
from typing import Any

import click

from detpost.cli import options, progress
from detpost.cli.command import command
from detpost.cli.options import PATH, option


@command("Follow objects through the videos of a run.", everyday="-o --no-images --fps --overwrite --json")
@click.argument("run_path", metavar="RUN", type=PATH)
@option("Output", "-o --out", "FOLDER", "The new run folder.  [default: runs/1, runs/2, ...]", type=PATH)
@option("Output", "--no-images", None, "Write no annotated videos.")
@option("Output", "--overwrite", None, "Replace another run in that folder.")
@option("Output", "--json as_json", None, "Print the records, one a line, instead of the report.")
@option("Options", "--fps", "X", "The frame rate, where RUN states no times.  [default: 30]", type=float)
@options.run_with_sources
@options.max_pixels
@options.style
@options.debug
def track(run_path: Path, as_json: bool, **keywords: Any) -> int:
    """Give each object in a run's videos a track number, and save the result as a new run. No model is loaded.

    RUN may also be a MOTChallenge sequence: a folder with det/det.txt and seqinfo.ini.

    \b
    Examples:
      detpost track runs/1 -o tracked
      detpost track MOT17/train/MOT17-09-SDP -o tracked
    """
    from detpost.jobs import track as job

    printer = progress.Printer(as_json)
    run = job.track(run_path, progress=printer, **keywords)
    return int(printer.failed > 0 or not run.finished)
