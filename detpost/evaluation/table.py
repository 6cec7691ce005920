"""Several runs against the same ground truth, a row each."""

from collections.abc import Sequence

from detpost.core.text import aligned_table, counted, escape
from detpost.evaluation.evaluate import COMPARABLE_FLOOR, Evaluation, lowest_score
from detpost.evaluation.shape_scores import SHAPE_TITLES
from detpost.evaluation.text import format_conf, format_figure

_FIGURES = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR100")


def heading(evaluations: Sequence[Evaluation]) -> str:
    truth = evaluations[0].truth
    return f"ground truth: {truth.path} ({truth.format}); precision and recall are at IoU 0.5 and each run's best F1"


def rows(evaluations: Sequence[Evaluation]) -> list[list[str]]:
    shapes = [name for name in SHAPE_TITLES if any(name in evaluation.shapes.scores for evaluation in evaluations)]
    ap_titles = [*(f"{SHAPE_TITLES[name]} AP" for name in shapes), "box AP" if shapes else "AP", *_FIGURES[1:]]
    titles = ["run", "images", *ap_titles, "best F1", "at conf", "precision", "recall"]
    return [titles, *(_row(evaluation, shapes) for evaluation in evaluations)]


def _row(evaluation: Evaluation, shapes: list[str]) -> list[str]:
    shape_scores, best = evaluation.shapes.scores, evaluation.best_f1
    aps = [shape_scores[name].figures["AP"] if name in shape_scores else None for name in shapes]
    aps += [evaluation.coco.figures[key] for key in _FIGURES]
    cells = [escape(str(evaluation.results.path)), f"{len(evaluation.alignment.pairs):,}", *map(format_figure, aps)]
    if best is None:
        return [*cells, "-", "-", "-", "-"]
    rates = map(format_figure, (best.precision, best.recall))
    return [*cells, format_figure(best.f1), format_conf(evaluation.suggested_conf), *rates]


def caveats(evaluations: Sequence[Evaluation]) -> list[str]:
    """Say why the rows may not compare, then why a row may mislead."""
    found = []
    image_sets = [{record.title for record in evaluation.alignment.records(1)} for evaluation in evaluations]
    if any(images != image_sets[0] for images in image_sets):
        shared = counted(len(set.intersection(*image_sets)), "image")
        found.append(f"the runs cover different images, {shared} in common; `diff A B --truth` scores only those")
    floors = sorted(
        (lowest_score(evaluation.alignment), str(evaluation.results.path))
        for evaluation in evaluations
        if evaluation.results.coverage.has_scores and len(evaluation.alignment.labels)
    )
    if floors and floors[-1][0] > max(1.5 * floors[0][0], COMPARABLE_FLOOR):
        low, high = (f"{score:.3g} in {path}" for score, path in (floors[0], floors[-1]))
        found.append(f"scores go down to {low} but only to {high}, and weak boxes add AP")
    for evaluation in evaluations:
        found += [f"in {evaluation.results.path}, {caveat.text}" for caveat in evaluation.caveats]
    return found


def notes(evaluations: Sequence[Evaluation]) -> list[str]:
    """Return the runs' notes, and one that all share only once. The table has no class accuracy to remark on."""
    by_run = [[note for note in evaluation.notes if note != evaluation.top_k_note] for evaluation in evaluations]
    common = [note for note in by_run[0] if all(note in run_notes for run_notes in by_run)]
    lines = list(common)
    for evaluation, run_notes in zip(evaluations, by_run, strict=True):
        lines += [f"in {evaluation.results.path}, {note}" for note in run_notes if note not in common]
    return lines


def text_lines(evaluations: Sequence[Evaluation]) -> list[str]:
    lines = [heading(evaluations), "", *aligned_table(rows(evaluations))]
    remarks = [f"warning: {line}" for line in caveats(evaluations)] + [f"note: {line}" for line in notes(evaluations)]
    if remarks:
        lines += ["", *remarks]
    return list(map(escape, lines))
