"""detpost detect"""

from pathlib import Path
from typing import Any

import click

from detpost.cli import console, options


@click.command(cls=options.GroupedCommand, short_help="Find objects in pictures.")
@click.argument("sources", nargs=-1, required=True, metavar="SOURCE...", type=click.Path(readable=False))
@options.model
@options.card
@options.card_facts
@options.selection
@options.run_folder
@options.style
@options.hardware
@options.debug
def detect(
    sources: tuple[str, ...],
    model: str | None,
    out: Path | None,
    no_images: bool,
    overwrite: bool,
    as_json: bool,
    **settings: Any,
) -> int:
    """Find objects, print the report, and save it with the annotated pictures in a run folder.

    \b
    Examples:
      detpost photo.jpg
      detpost a.jpg b.png -m model.onnx -o out --conf 0.5
    """
    from detpost.detector.api import Detector
    from detpost.formats.records import record_line
    from detpost.formats.report import report_block
    from detpost.jobs.annotate import Job, annotate
    from detpost.jobs.sources import collect
    from detpost.jobs.tally import Tally

    style = options.take_style(settings)
    job, tally = Job(collect(sources), out, None if no_images else style, overwrite), Tally()
    with Detector(model, **settings) as detector:
        for record in annotate(job, detector, tally):
            console.result(record_line(record) + "\n" if as_json else report_block(record))
    console.note("\n".join(tally.summary()))
    return int(tally.failed > 0)
