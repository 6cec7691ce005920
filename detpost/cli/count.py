"""detpost count"""

import sys
from pathlib import Path
from typing import Any, cast

import click

from detpost.cli import options
from detpost.cli.command import command
from detpost.cli.options import PATH, option
from detpost.errors import UsageError
from detpost.settings import EVENT_GAP, GROUPINGS


@command(
    "Count boxes, individuals, line crossings or visits.",
    everyday="--classes --conf --region --tracks --line --events --by --depth --csv --json",
)
@click.argument("run", type=PATH)
@options.box_filter
@option("Count", "--tracks", None, "Count the individuals of a tracked run.")
@options.line("Count", "Count the tracks that cross this line; forward is left to right if it runs top to bottom.")
@option("Count", "--events", None, "Count the events in which each class appears.")
@option("Groups", "--by", "WHAT", f"{', '.join(GROUPINGS)}; repeat it to nest them.  [default: class]", multiple=True)
@option(
    "Groups",
    "--gap",
    "SECONDS",
    f"A pause of this many seconds starts a new event.  [default: {EVENT_GAP:g}]",
    type=float,
)
@option("Groups", "--depth", "N", "Cut folders to N levels.", type=int)
@option("Output", "--csv as_csv", None, "Print CSV instead of text.")
@options.as_json
@options.foreign_formats
@option("Options", "--as-recorded", None, "Count what the run saw, even in files that have changed since.")
@options.debug
def count(run: Path, by: tuple[str, ...], as_csv: bool, as_json: bool, **keywords: Any) -> int:
    """Count the boxes that pass the filter, or count tracks, line crossings or events.

    RUN is a run folder or a results file.

    \b
    Examples:
      detpost count tracked --classes car --line 0,300,640,300 --by hour
      detpost count runs/1 --events --by folder --depth 1 --csv
    """
    from detpost.jobs.count.job import CountJob
    from detpost.jobs.count.question import CountOptions

    if as_csv and as_json:
        raise UsageError("choose --csv or --json")
    job = CountJob(run, by or "class", cast(CountOptions, keywords))
    if as_json:
        sys.stdout.writelines(job.layout.json_text(job.groups()))
    elif as_csv:
        sys.stdout.writelines(job.layout.csv_text(job.groups()))
    else:
        sys.stdout.writelines(job.layout.table_text(job.groups()))
    return 0 if job.scan.complete else 1
