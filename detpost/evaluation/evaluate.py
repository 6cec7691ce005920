"""The evaluation of one set of detections against ground truth."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from detpost.arrays import Bools, Ints
from detpost.core.labels import thresholds_for
from detpost.core.text import counted, first_few
from detpost.data.align import Alignment, align
from detpost.data.box_table import rows_by_group
from detpost.data.dataset import Dataset
from detpost.errors import Notice
from detpost.evaluation import figures, suspects
from detpost.evaluation.caveats import Caveat, Uncapped, find_caveats, without_cap
from detpost.evaluation.coco import CocoScores, coco_scores
from detpost.evaluation.evidence import missing_images, unreliable_records
from detpost.evaluation.figures import FEWEST_HITS, FEWEST_OBJECTS, BestF1, HitCounts
from detpost.evaluation.match import Matches, detection_rows, match
from detpost.evaluation.shape_scores import ShapeScores, shape_scores
from detpost.evaluation.unjoined import class_names_of, join_warnings, unjoined, unsearched_objects
from detpost.settings import Conf, parse_conf

COMPARABLE_FLOOR = 0.01  # published APs count boxes down to about this score, or lower
_LOWEST_USEFUL_CONF = 0.05  # a run with a lower threshold was made for AP, not for use


@dataclass(frozen=True)
class ClassFigures:
    label: str
    objects: int
    AP: float | None
    AP50: float | None
    counts: HitCounts
    best_f1: BestF1 | None
    working_counts: HitCounts  # at the evaluation's working_conf

    @property
    def suggested_conf(self) -> float | None:
        return figures.suggested_conf(self.best_f1, self.objects)


@dataclass(frozen=True, eq=False)
class Evaluation:
    results: Dataset
    truth: Dataset
    alignment: Alignment
    matches: Matches
    coco: CocoScores
    uncapped: Uncapped | None
    shapes: ShapeScores
    conf: float | None  # that the counts are taken at; None where every box of the file counts
    class_conf: dict[str, float]  # for these classes, in place of conf
    above: Bools  # the labels above those thresholds
    counts: HitCounts
    best_f1: BestF1 | None
    classes: list[ClassFigures]  # in the order of the alignment's class_names
    top_k: dict[str, float | None]
    top_k_note: str | None  # why a figure of top_k is missing; it is among the notes too
    conf_is_too_low: bool  # to use in practice, so that its precision says little
    working_conf: float | None  # for classes, confusions, bands and worst images: the best F1's if conf is too low
    working: Bools  # the labels above it
    confusions: tuple[Ints, Ints, Ints]
    caveats: list[Caveat]
    gaps: list[Notice]  # why AP cannot pass a gate
    unjoined: dict[str, list[str]]
    notes: list[str]
    warnings: list[str]

    @property
    def objects(self) -> int:
        return int(self.alignment.objects.regular.sum())

    @property
    def suggested_conf(self) -> float | None:
        return figures.suggested_conf(self.best_f1, self.objects)

    @cached_property
    def suspects(self) -> list[suspects.Suspect]:
        """Likely errors of the ground truth. Results with the wrong classes or images say nothing about it."""
        if any(caveat.kind in ("class-shift", "class-map", "other-images") for caveat in self.caveats):
            return []
        return suspects.suspect_labels(self.alignment, self.matches)


class _Threshold(NamedTuple):
    conf: float | None
    class_conf: dict[str, float]
    above: Bools  # by label


def lowest_score(alignment: Alignment) -> float:
    """Return how far down the results go: their floor, or else their lowest score."""
    return alignment.sides[0].coverage.answers_down_to(float(alignment.labels.scores.min(initial=1)))


def evaluate(
    results: Dataset,
    truth: Dataset,
    conf: Conf = None,
    ignore_difficult: bool = False,
    sigmas: Sequence[float] = (),
    subset: bool = False,
) -> Evaluation:
    """Score results. `subset` accepts that they cover only some of the ground truth's images or classes."""
    alignment, left_out_notes = _without_ignored(align(results, truth), ignore_difficult, subset)
    unreliable = unreliable_records(alignment, subset)
    threshold = _threshold(alignment, conf)
    detections = detection_rows(alignment)
    coco = coco_scores(alignment, detections)
    matches = match(alignment, detections)

    rows = np.flatnonzero(matches.counted)
    objects = int(alignment.objects.regular.sum())
    best = _best_f1(alignment, matches, rows, objects)
    applied_conf = lowest_score(alignment) if threshold.conf is None else threshold.conf
    conf_is_too_low = best is not None and not threshold.class_conf and applied_conf < _LOWEST_USEFUL_CONF
    working = threshold
    if conf_is_too_low and best is not None and best.conf >= _LOWEST_USEFUL_CONF:
        working = _Threshold(best.conf, {}, alignment.labels.scores > best.conf)

    classes = _class_figures(alignment, matches, coco, threshold.above, working.above)
    top_k, top_k_note = _top_k(alignment, matches, threshold.above)
    uncapped = without_cap(alignment)
    shapes = shape_scores(alignment, sigmas, is_crowded=uncapped is not None)
    notes = _notes(alignment, coco) + left_out_notes + _threshold_notes(threshold, classes)
    if top_k_note is not None:
        notes.append(top_k_note)
    warnings = join_warnings(alignment) + [gap.message for gap in unreliable] + _cut_off_warnings(alignment, threshold)
    if conf is not None and not results.coverage.has_scores:
        warnings.append(f"--conf has no effect, since {results.path} has no scores")
    return Evaluation(
        results=results,
        truth=truth,
        alignment=alignment,
        matches=matches,
        coco=coco,
        uncapped=uncapped,
        shapes=shapes,
        conf=threshold.conf,
        class_conf=threshold.class_conf,
        above=threshold.above,
        counts=figures.count_hits(threshold.above[rows], matches.hit[rows] >= 0, objects),
        best_f1=best,
        classes=classes,
        top_k=top_k,
        top_k_note=top_k_note,
        conf_is_too_low=conf_is_too_low,
        working_conf=working.conf,
        working=working.above,
        confusions=figures.confusions(alignment, matches, working.above),
        caveats=find_caveats(alignment, matches, uncapped, shapes.high_cap_aps),
        gaps=missing_images(alignment, subset) + unreliable,
        unjoined=unjoined(alignment),
        notes=notes + shapes.notes,
        warnings=warnings + shapes.warnings,
    )


def _without_ignored(alignment: Alignment, ignore_difficult: bool, subset: bool) -> tuple[Alignment, list[str]]:
    """Mark the objects that the options leave out, and return notes that say so."""
    notes = []
    annotations = alignment.objects.annotations
    if ignore_difficult and annotations is not None and annotations.difficult.any():
        alignment = alignment.ignoring(annotations.difficult)
        notes.append(f"--ignore-difficult leaves out {counted(int(annotations.difficult.sum()), 'difficult object')}")
    elif ignore_difficult:
        notes.append("--ignore-difficult has no effect, since the ground truth marks no object as difficult")
    unsearched = unsearched_objects(alignment)
    if subset and unsearched.any():
        names = first_few(class_names_of(alignment, unsearched))
        notes.append(f"--subset leaves out the classes that the run did not look for: {names}")
        alignment = alignment.ignoring(unsearched)
    return alignment, notes


def _threshold(alignment: Alignment, asked: Conf) -> _Threshold:
    """Resolve --conf, and refuse one that reaches under the recorded scores."""
    results, labels = alignment.sides[0], alignment.labels
    names = dict(results.names)
    if not names:
        names = {class_id: alignment.class_names[index] for class_id, index in alignment.class_of_id[0].items()}
    conf, named = parse_conf(asked)
    by_class = thresholds_for(named, names, results.class_count)
    for value in (conf, *by_class.values()):
        results.coverage.require_threshold(value)
    recorded = results.thresholds
    above = recorded.above_by_class(labels.scores, labels.file_ids, labels.listed, conf, by_class)
    if conf is None:
        conf = results.conf
        by_class = {**recorded.by_class, **by_class}
    class_conf = {names.get(class_id, str(class_id)): value for class_id, value in by_class.items()}
    return _Threshold(conf, class_conf, above)


def _best_f1(alignment: Alignment, matches: Matches, rows: Ints, objects: int) -> BestF1 | None:
    coverage = alignment.sides[0].coverage
    if not coverage.has_scores or not len(rows):
        return None
    lowest = lowest_score(alignment)
    best = figures.best_f1(alignment.labels.scores[rows], matches.hit[rows] >= 0, objects, lowest)
    if best is not None and coverage.threshold_gap(best.conf) is not None:  # a score was rounded onto the floor
        return replace(best, conf=lowest)
    return best


def _class_figures(
    alignment: Alignment, matches: Matches, coco: CocoScores, above: Bools, working: Bools
) -> list[ClassFigures]:
    labels, objects = alignment.labels, alignment.objects
    totals = np.bincount(objects.classes[objects.regular], minlength=len(alignment.class_names)).tolist()
    class_rows = rows_by_group(np.where(matches.counted, labels.classes, -1), len(totals))
    classes = []
    for index, (name, rows, total) in enumerate(zip(alignment.class_names, class_rows, totals, strict=True)):
        aps = coco.of_class(index)
        hit = matches.hit[rows] >= 0
        counts = figures.count_hits(above[rows], hit, total)
        best = _best_f1(alignment, matches, rows, total)
        working_counts = figures.count_hits(working[rows], hit, total)
        classes.append(ClassFigures(name, total, aps["AP"], aps["AP50"], counts, best, working_counts))
    return classes


def _top_k(alignment: Alignment, matches: Matches, shown: Bools) -> tuple[dict[str, float | None], str | None]:
    """Return top-1 and top-5 accuracy, and why one is missing."""
    accuracy = figures.top_k_accuracy(alignment, matches, shown, (1, 5))
    if accuracy is None:
        return {"1": None, "5": None}, "there is no class accuracy, since no box lies on an object"
    recorded = alignment.sides[0].info.settings.top_k
    has_five_labels = alignment.labels.rank.any() if recorded is None else recorded >= 5
    if not has_five_labels:
        note = "there is no top-5 accuracy, since the file does not hold five labels a box"
        return {"1": accuracy[1], "5": None}, note
    return {"1": accuracy[1], "5": accuracy[5]}, None


def _cut_off_warnings(alignment: Alignment, threshold: _Threshold) -> list[str]:
    coverage = alignment.sides[0].coverage
    lowest = min((conf for conf in (threshold.conf, *threshold.class_conf.values()) if conf is not None), default=None)
    count = 0
    for record in alignment.records(0):
        scores = record.detections.scores.tolist() + record.below.scores.tolist()
        count += record.detections.capped or coverage.is_cut_off(False, scores, lowest)
    if not count:
        return []
    return [f"--max-det or the model's own limit cut boxes off in {counted(count, 'image')}, which may lower recall"]


def _notes(alignment: Alignment, coco: CocoScores) -> list[str]:
    notes = []
    lowest = lowest_score(alignment)
    if not alignment.sides[0].coverage.has_scores:
        notes.append("the file has no scores, so AP is that of one operating point, and there is no best threshold")
    elif not len(alignment.labels):
        notes.append("the file holds no boxes at all")
    elif lowest > COMPARABLE_FLOOR:
        notes.append(f"boxes end at a threshold of {lowest:.3g}, too high for a comparable mAP; run with --conf 0.001")
    missing = ", ".join(key for key, value in coco.figures.items() if value is None)
    if missing and alignment.sized:
        notes.append(f"there is no {missing}, since the ground truth has no objects of those sizes")
    elif missing:
        notes.append(f"there is no {missing}, since the images' sizes are unknown (see --images)")
    return notes


def _threshold_notes(threshold: _Threshold, classes: list[ClassFigures]) -> list[str]:
    notes = []
    if threshold.class_conf:
        words = [f"{name} {conf:g}" for name, conf in threshold.class_conf.items()]
        notes.append(f"counted above a threshold of their own: {first_few(words, 20)}")
    rare = [of_class.label for of_class in classes if of_class.best_f1 and of_class.suggested_conf is None]
    if rare:
        need = f"{FEWEST_OBJECTS} objects, {FEWEST_HITS} of them found"
        notes.append(f"no threshold is suggested for {first_few(rare)}, since that takes {need}")
    return notes


def best_conf(evaluation: Evaluation) -> list[str]:
    """Return the suggested values for --conf, with the classes as the results call them."""
    if evaluation.suggested_conf is None:
        return []
    by_class = {}
    for class_id, index in sorted(evaluation.alignment.class_of_id[0].items()):
        conf = evaluation.classes[index].suggested_conf if index >= 0 else None
        if conf is not None:
            name = evaluation.results.names.get(class_id, "")
            can_be_typed = name.strip() and name.isprintable()
            by_class[name if can_be_typed else str(class_id)] = conf
    return [f"{evaluation.suggested_conf:.8g}", *(f"{name}={conf:.8g}" for name, conf in by_class.items())]


def commonest_confusions(evaluation: Evaluation, most: int) -> list[dict[str, Any]]:
    names = evaluation.alignment.class_names
    found = []
    for true, predicted, count in zip(*(column.tolist() for column in evaluation.confusions), strict=True):
        if true != predicted and min(true, predicted) >= 0:
            found.append({"truth": names[true], "predicted": names[predicted], "count": count})
    return found[:most]


def as_json(evaluation: Evaluation) -> dict[str, Any]:
    shapes = evaluation.shapes.scores
    return {
        "run": str(evaluation.results.path),
        "coco": evaluation.coco.figures,
        **{name: scores.figures for name, scores in shapes.items()},
        "uncapped": evaluation.uncapped and asdict(evaluation.uncapped),
        "caveats": [asdict(caveat) for caveat in evaluation.caveats],
        "counts": asdict(evaluation.counts),
        "top_k": evaluation.top_k,
        "classes": [
            asdict(of_class) | {name: scores.of_class(index) for name, scores in shapes.items()}
            for index, of_class in enumerate(evaluation.classes)
        ],
        "conf": evaluation.conf,
        **({"class_conf": evaluation.class_conf} if evaluation.class_conf else {}),
        "best_conf": best_conf(evaluation),
        "working_conf": evaluation.working_conf,
        "best_f1": evaluation.best_f1 and asdict(evaluation.best_f1),
        "confusions": commonest_confusions(evaluation, 20),
        "suspect_labels": [suspects.as_json(suspect, evaluation.alignment) for suspect in evaluation.suspects],
        "images": len(evaluation.alignment.pairs),
        "unjoined": {
            what: {"count": len(keys), "first": keys[:100]} for what, keys in evaluation.unjoined.items() if keys
        },
        "gaps": [gap._asdict() for gap in evaluation.gaps],
        "notes": evaluation.notes,
        "warnings": evaluation.warnings,
    }
