"""detpost eval"""

import json
from pathlib import Path
from typing import Any

import click

from detpost.cli import console, options
from detpost.cli.options import PATH, option
from detpost.errors import UsageError
from detpost.settings import check_fraction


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
def evaluate(run: Path, truth: Path, as_json: bool, html: Path | None, save_bands: Path | None, **more: Any) -> int:
    """Give COCO's figures, precision and recall, the best thresholds, confusions and error bands.

    RUN is anything that `diff` reads. For a mAP that compares with published ones, make it with --conf 0.001.

    \b
    Examples:
      detpost eval runs/1 --truth instances.json
      detpost eval runs/1 --truth data.yaml --html eval.html --min-ap 0.35
    """
    from detpost.evaluation import bands, text
    from detpost.evaluation import evaluate as evaluation
    from detpost.formats.load import load_results, load_truth

    for name in ("conf", "min_ap"):
        check_fraction(name, more[name])
    images = more["images"]
    labels = load_truth(truth, images=images, names=more["truth_names"])
    results = load_results(run, images=images, names=more["names"])
    scored = evaluation.evaluate(results, labels, more["conf"], more["ignore_difficult"])
    study = bands.study(scored)
    for warning in scored.joined.warnings:
        console.note(f"warning: {warning}")
    if html is not None:
        from detpost.evaluation.page import page

        console.save(
            html, page(scored, images if images and images.is_dir() else None, study.lines()), inputs=(run, truth)
        )
    if save_bands is not None:
        if study.fit is None:
            raise UsageError(f"there are no bands to save: {study.reason}")
        console.save(save_bands, study.fit.to_json(), inputs=(run, truth))

    ap, least = scored.coco.figures["AP"], more["min_ap"]
    passed = least is None or (ap is not None and ap >= least)
    if as_json:
        figures = evaluation.as_json(scored) | {"bands": study.as_json(), "passed": passed}
        # JSON has no infinity, which is the q-risk of boxes without any error.
        console.result(json.dumps(json.loads(json.dumps(figures), parse_constant=lambda _: None)) + "\n")
    else:
        console.result("".join(line + "\n" for line in text.text_lines(scored, study.lines())))
    if not passed:
        console.note(f"MISSED: --min-ap {least:g}: AP is {ap if ap is None else round(ap, 4)}")
    return int(not passed or bool(scored.joined.unjoined["images_failed"]))
