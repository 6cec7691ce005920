"""detpost diff"""

import json
from pathlib import Path
from typing import Any

import click

from detpost.cli import console, options
from detpost.cli.options import PATH, option
from detpost.errors import UsageError
from detpost.settings import check_fraction

_GATES = "Gates (LIMIT is N, N% of A's boxes, CLASS=..., or *=... for each class)"
_GATED = {
    "lost": "Boxes that only A has.",
    "gained": "Boxes that only B has.",
    "relabelled": "Boxes whose class changed.",
    "moved": "Boxes that moved by more than --box-tol.",
    "rescored": "Scores that drifted by more than --score-tol.",
    "changed": "All of these together.",
}
_LISTED_IMAGES = 10
_COLOURS = {"- ": "red", "+ ": "green", "~ ": "yellow", "! ": "red", "cause": "magenta", "MISSED": "red"}


@click.command(cls=options.GroupedCommand, short_help="Say what changed between two runs, and why.")
@click.argument("sides", nargs=-1, metavar="[A B]", type=PATH)
@option("Tolerances", "--match-iou", "X", "The overlap that makes two boxes one.  [default: 0.5]", default=0.5)
@option("Tolerances", "--box-tol", "PX|N%", "How far an edge may move.  [default: 2,2%: the larger]", default="2,2%")
@option("Tolerances", "--score-tol", "X", "How far a score may drift.  [default: 0.05]", default=0.05)
@option("Tolerances", "--conf", "X", "Compare only above this.  [default: the higher threshold]", type=float)
@option("Tolerances", "--strict", None, "Count flicker and swapped boxes as differences.")
@options.together(*(option(_GATES, f"--max-{kind}", "LIMIT", what, multiple=True) for kind, what in _GATED.items()))
@option("Truth", "--truth", "PATH", "Ground truth, to tell fixes from regressions.", type=PATH)
@option("Truth", "--truth-names", "FILE", "Class names, for a truth that has only ids.")
@options.foreign_formats
@options.as_json
@option("Output", "--markdown", "FILE", "Also write a summary for a pull request; - prints it instead.", type=PATH)
@option("Output", "--html", "FILE", "Also write one self-contained page.", type=PATH)
@option("Output", "--all list_all", None, f"List every changed image, not the worst {_LISTED_IMAGES}.")
@options.debug
def diff(sides: tuple[Path, ...], as_json: bool, markdown: Path | None, html: Path | None, **more: Any) -> int:
    """Compare two sets of detections: run folders, records, reports, COCO results, YOLO or darknet files.

    Without A and B, the last two of runs/1, runs/2, ... are compared. Exits with 1 if they differ or, where gates are
    given, if one is missed.

    \b
    Examples:
      detpost diff fp32/ int8/ --html diff.html
      detpost diff fp32/ int8/ --max-lost 2% --max-lost person=0
    """
    from detpost.diff import summary, text
    from detpost.diff.classify import Rules
    from detpost.diff.compare import compare
    from detpost.diff.gates import check_gates, parse_gates, passes
    from detpost.formats.load import load_results, load_truth

    for name in ("match_iou", "score_tol", "conf"):
        check_fraction(name, more[name])
    rules = Rules(more["match_iou"], *_box_tolerance(more["box_tol"]), more["score_tol"], more["conf"])
    gates = parse_gates({kind: more[f"max_{kind}"] for kind in _GATED})
    paths = _two_paths(sides)
    a, b = (load_results(path, images=more["images"], names=more["names"]) for path in paths)
    comparison = compare(a, b, rules, more["strict"])
    checks, most = check_gates(comparison, gates), None if more["list_all"] else _LISTED_IMAGES
    warnings, judged, against_truth = comparison.warnings, {}, []
    if more["truth"] is not None:
        from detpost.diff import fixes

        truth = load_truth(more["truth"], images=more["images"], names=more["truth_names"])
        changes, joining = fixes.judge_changes(comparison, truth)
        warnings, judged, against_truth = [*warnings, *joining], fixes.as_json(changes), fixes.lines(changes, most)
    for warning in warnings:
        console.note(f"warning: {warning}")
    if html is not None:
        from detpost.diff.page import page

        folder = more["images"] if more["images"] and more["images"].is_dir() else None
        console.save(html, page(comparison, summary.verdict(comparison), folder), inputs=paths)
    if markdown is not None and str(markdown) != "-":
        console.save(markdown, text.markdown(comparison, checks, most, against_truth), inputs=paths)
    if as_json:
        console.result(json.dumps(summary.as_json(comparison, checks) | judged) + "\n")
    elif str(markdown) == "-":
        console.result(text.markdown(comparison, checks, most, against_truth))
    else:
        console.result(
            "".join(_coloured(line) + "\n" for line in text.text_lines(comparison, checks, most, against_truth))
        )
    return int(not passes(comparison, checks))


def _two_paths(sides: tuple[Path, ...]) -> tuple[Path, ...]:
    from detpost.runs.run import RECORDS, numbered_runs

    paths = sides or tuple(run for run in numbered_runs() if (run / RECORDS).exists())[-2:]
    if len(paths) != 2:
        found = f"{len(sides)} were given" if sides else f"runs/ holds {len(paths)}"
        raise UsageError(f"two runs are needed, and {found}; use: detpost diff A B")
    return paths


def _box_tolerance(text: str) -> tuple[float, float]:
    """Return pixels and share. The one that is left out stays at 2, or follows the other down, so 0 means exact."""
    try:
        given = {
            word.strip().endswith("%"): float(word.strip().removesuffix("%").removesuffix("px"))
            for word in text.split(",")
        }
    except ValueError:
        given = {}
    if not given or not all(0 <= value < 1e6 for value in given.values()):
        raise UsageError(f"--box-tol takes pixels, a percentage or both, as in 3, 5% or 3,5%, not {text!r}")
    pixels = given.get(False, min(2, given.get(True, 0)))
    return pixels, given.get(True, min(2, pixels)) / 100


def _coloured(line: str) -> str:
    if not console.wants_colour():
        return line
    if line.startswith(("same", "different", "== ")):
        return click.style(line, bold=True)
    colour = next((colour for start, colour in _COLOURS.items() if line.startswith(start)), None)
    return click.style(line, fg=colour) if colour else line
