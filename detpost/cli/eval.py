"""detpost eval"""

import json
from pathlib import Path
from typing import Any

import click

from detpost.cli import console, options
from detpost.cli.options import PATH, option


@click.command("eval", cls=options.GroupedCommand, short_help="Score a run against ground truth.")
@click.argument("run", type=PATH)
@option("Truth", "--truth", "PATH", "COCO JSON, YOLO, Pascal VOC, CVAT XML or LabelMe.", type=PATH, required=True)
@option("Truth", "--truth-names", "FILE", "Class names, for a truth that has only ids.")
@option("Truth", "--ignore-difficult", None, "Leave out VOC's difficult objects.")
@option("Scoring", "--conf", "X", "Count precision and recall above this.  [default: the run's]", type=float)
@option("Scoring", "--min-ap", "X", "Exit with 1 if AP is below this.", type=float)
@options.foreign_formats
@options.as_json
@option("Output", "--html", "FILE", "Also write one self-contained page.", type=PATH)
@option("Output", "--save-bands", "FILE", "Store the error bands, for `detect --bands`.", type=PATH)
@options.debug
def evaluate(run: Path, as_json: bool, **keywords: Any) -> int:
    """Give COCO's figures, precision and recall, the best thresholds, confusions and error bands.

    RUN is anything that `diff` reads. For a mAP that compares with published ones, make it with --conf 0.001.

    \b
    Examples:
      detpost eval runs/1 --truth instances.json
      detpost eval runs/1 --truth data.yaml --html eval.html --min-ap 0.35
    """
    from detpost.jobs import evaluate as job

    scores = job.evaluate(run, **keywords)
    console.result(f"{json.dumps(scores.to_dict()) if as_json else scores}\n")
    for caveat in scores.caveats if as_json else ():  # a script may pick out the figure alone
        console.note(f"caution: {caveat}")
    if not scores.passed:
        ap = scores.coco["AP"]
        console.note(f"MISSED: --min-ap {keywords['min_ap']:g}: AP is {ap if ap is None else round(ap, 4)}")
    return int(not scores.passed or bool(scores.failed_images))
