"""An evaluation as text for a terminal."""

import shlex

from detpost.core.text import aligned_table, counted, escape
from detpost.evaluation import suspects
from detpost.evaluation.evaluate import Evaluation, best_conf, commonest_confusions
from detpost.evaluation.shape_scores import SHAPE_TITLES

_CONFUSIONS = 8
_SUSPECTS = 5


def format_figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def format_conf(conf: float | None) -> str:
    return "-" if conf is None else f"{conf:g}"


def text_lines(evaluation: Evaluation, band_lines: list[str]) -> list[str]:
    results, truth = evaluation.results, evaluation.truth
    scope = f"{counted(len(evaluation.alignment.pairs), 'image')}, {counted(evaluation.objects, 'object')}"
    blocks = [
        [f"run: {results.path} ({results.format})", f"ground truth: {truth.path} ({truth.format}); {scope}"],
        [line for table in coco_tables(evaluation) for line in aligned_table(table)] + caveat_lines(evaluation),
        operating_points(evaluation),
        class_heading(evaluation) + aligned_table(class_rows(evaluation)),
        _best_thresholds(evaluation),
        _confusions(evaluation),
        _suspect_labels(evaluation),
        band_lines,
        [f"note: {note}" for note in evaluation.notes],
    ]
    return [escape(line) for block in blocks if block for line in ("", *block)][1:]


def coco_tables(evaluation: Evaluation) -> list[list[list[str]]]:
    """Return the boxes' figures, and under them each shape's. Keypoints have other columns, and so their own table."""
    box_figures = evaluation.coco.figures
    if not evaluation.shapes.scores:
        return [[list(box_figures), list(map(format_figure, box_figures.values()))]]
    by_title = {"box": box_figures}
    by_title |= {SHAPE_TITLES[name]: scores.figures for name, scores in evaluation.shapes.scores.items()}
    width = max(map(len, by_title))
    tables: dict[tuple[str, ...], list[list[str]]] = {}
    for title, figures in by_title.items():
        rows = tables.setdefault(tuple(figures), [["", *figures]])
        rows.append([title.ljust(width), *map(format_figure, figures.values())])
    return list(tables.values())


def caveat_lines(evaluation: Evaluation) -> list[str]:
    return [f"warning: {caveat.text}" for caveat in evaluation.caveats]


def counts_line(evaluation: Evaluation) -> str:
    counts = evaluation.counts
    scope = "all boxes" if evaluation.conf is None else f"above {evaluation.conf:g}"
    if evaluation.class_conf:
        scope += " or the class's own"
    overlap = "box IoU" if evaluation.shapes.scores else "IoU"
    rates = f"precision {format_figure(counts.precision)}, recall {format_figure(counts.recall)}"
    return f"{scope}, at {overlap} 0.5: {rates} ({counts.tp:,} right, {counts.fp:,} false, {counts.fn:,} missed)"


def operating_points(evaluation: Evaluation) -> list[str]:
    best = evaluation.best_f1
    lines = [counts_line(evaluation)]
    if best is not None:
        where = f"with --conf {best.conf:g}"
        if evaluation.suggested_conf is None:
            where = "(on too few objects to suggest a threshold)"
        best_line = f"best F1 {best.f1:.3f} {where}: precision {best.precision:.3f}, recall {best.recall:.3f}"
        lines.insert(0 if evaluation.conf_is_too_low else 1, best_line)
    top_1, top_5 = (format_figure(evaluation.top_k[k]) for k in ("1", "5"))
    return [*lines, f"class accuracy of the boxes on an object: top-1 {top_1}, top-5 {top_5}"]


def class_heading(evaluation: Evaluation) -> list[str]:
    if evaluation.working_conf == evaluation.conf:
        return []
    return [f"by class, with precision and recall above {evaluation.working_conf:g}:"]


def class_rows(evaluation: Evaluation) -> list[list[str]]:
    shapes = evaluation.shapes.scores
    ap_titles = [*(f"{SHAPE_TITLES[name]} AP" for name in shapes), "box AP" if shapes else "AP", "AP50"]
    rows = [["class", "objects", *ap_titles, "precision", "recall", "best F1", "at conf"]]
    for index, of_class in sorted(enumerate(evaluation.classes), key=lambda pair: (-pair[1].objects, pair[1].label)):
        counts = of_class.working_counts
        if not of_class.objects and not counts.fp:
            continue
        values = [scores.of_class(index)["AP"] for scores in shapes.values()]
        values += [of_class.AP, of_class.AP50, counts.precision, counts.recall]
        values.append(of_class.best_f1.f1 if of_class.best_f1 else None)
        cells = [*map(format_figure, values), format_conf(of_class.suggested_conf)]
        rows.append([escape(of_class.label), f"{of_class.objects:,}", *cells])
    return rows


def _best_thresholds(evaluation: Evaluation) -> list[str]:
    options = " ".join(f"--conf {shlex.quote(word)}" for word in best_conf(evaluation))
    return ["best thresholds for each class, to paste:", f"  {options}"] if options else []


def _confusions(evaluation: Evaluation) -> list[str]:
    scope = "" if evaluation.working_conf is None else f" above {evaluation.working_conf:g}"
    lines = [
        "  {truth} taken for {predicted}: {count:,}".format(**confusion)
        for confusion in commonest_confusions(evaluation, _CONFUSIONS)
    ]
    return [f"commonest confusions{scope}:", *lines] if lines else []


def _suspect_labels(evaluation: Evaluation) -> list[str]:
    lines = []
    for suspect in evaluation.suspects[:_SUSPECTS]:
        found = suspects.as_json(suspect, evaluation.alignment)
        title = evaluation.alignment.pairs[suspect.image][1].title
        place = ", ".join(f"{edge:g}" for edge in found["box"])
        line = f"  {title}: {suspect.kind} {found['label']} at ({place})"
        if suspect.kind == "wrong-class":
            line += f", seen as {found['detection']['label']}"
        lines.append(line)
    if not lines:
        return []
    total = len(evaluation.suspects)
    scope = f" ({len(lines)} of {total:,}; --html and --json have all)" if total > len(lines) else ""
    return [f"labels to check, the most suspect first{scope}:", *lines]
