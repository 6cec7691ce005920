"""detpost export"""

from pathlib import Path
from typing import Any

import click

from detpost.cli import console, options
from detpost.cli.options import PATH, option

_FORMATS = click.Choice(["coco", "yolo", "voc", "csv", "darknet", "dota", "cvat"], case_sensitive=False)


@click.command(cls=options.GroupedCommand, short_help="Write a run as COCO, YOLO, VOC, CVAT, DOTA, CSV or darknet.")
@click.argument("run", type=PATH)
@option("Output", "--to", "FORMAT", "coco, yolo, voc, cvat, dota, csv or darknet.", type=_FORMATS, required=True)
@option("Output", "-o --out", "PATH", "A folder for yolo, voc and dota, else a file.", type=PATH, required=True)
@option("Output", "--overwrite", None, "Replace files that are in the way.")
@options.box_filter
@option("Formats", "--truth", "FILE", "coco: take image and category ids from this annotation file.", type=PATH)
@option("Formats", "--dataset", None, "coco: write a data set instead of a list of results.")
@option("Formats", "--scores", None, "yolo, voc: add each box's score. dota: write Task 1 results.")
@option("Formats", "--shapes", None, "coco, yolo, cvat: also write masks or keypoints.")
@options.foreign_formats
@options.debug
def export(run: Path, **choices: Any) -> int:
    """Write a run, or anything else that `diff` reads, in another tool's format.

    \b
    Examples:
      detpost export runs/1 --to yolo -o dataset --conf 0.5
      detpost export runs/1 --to coco -o results.json --truth instances_val2017.json
      detpost export runs/1 --to cvat -o annotations.xml --shapes
    """
    from detpost.jobs.export import job

    console.note(str(done := job.export(run, **choices)))
    return int(done.failed > 0)
