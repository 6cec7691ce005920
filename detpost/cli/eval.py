"""detpost eval"""

import json
from pathlib import Path
from typing import Any

import click

from detpost.cli import console, options
from detpost.cli.command import command
from detpost.cli.options import PATH, option


@command(
    "Score a run against ground truth.",
    everyday="--truth --conf --min-ap --mistakes --html --gallery --images --json",
    name="eval",
)
@click.argument("runs", metavar="RUN...", nargs=-1, required=True, type=PATH)
@options.truth("Ground truth", "Ground truth: COCO, YOLO, VOC, CVAT and others.", required=True)
@option("Ground truth", "--ignore-difficult", None, "Leave out VOC's difficult objects.")
@options.setting("conf", "Scoring", "Count precision and recall above this.  [default: the run's]")
@option("Scoring", "--min-ap", "X", "Exit with 1 if the boxes' AP is below this, or if images are missing.", type=float)
@option("Scoring", "--subset", None, "The run covers only some images or --classes on purpose: judge those.")
@option("Scoring", "--sigmas", "X,Y", "The OKS sigmas of keypoints: one for all, or one for each.")
@options.foreign_formats
@options.as_json
@options.pages
@option("Output", "--mistakes", "FILE", "Also write every false box and missed object as CSV.", type=PATH)
@option("Output", "--bands", None, "Also show how well error bands would hold.")
@option("Output", "--save-bands", "FILE", "Store the error bands, for `detect --bands`.", type=PATH)
@options.debug
def evaluate(runs: tuple[Path, ...], as_json: bool, **keywords: Any) -> int:
    """Give COCO's figures, precision and recall, the best thresholds and confusions. Several runs make one table.

    RUN is a run folder or a results file. For a mAP that compares with published ones, make it with --conf 0.001.

    \b
    Examples:
      detpost eval runs/1 --truth instances.json
      detpost eval runs/1 --truth data.yaml --html eval.html --min-ap 0.35
      detpost eval fp32 fp16 int8 --truth instances.json
    """
    from detpost.jobs import evaluate as job

    result = job.evaluate(runs[0], **keywords) if len(runs) == 1 else job.evaluate(runs, **keywords)
    text = json.dumps(result.to_dict()) if as_json else str(result)
    console.result(text + "\n")
    if as_json:  # a script may pick out the figure alone
        for caveat in result.caveats:
            console.note(f"warning: {caveat}")
    all_scores = result.runs if isinstance(result, job.ScoreTable) else [result]
    for scores in all_scores:
        where = f" (in {scores.path})" if len(all_scores) > 1 else ""
        for failure in scores.gate_failures:
            console.note(failure + where)
    return int(not result.passed or any(scores.failed_images for scores in all_scores))
