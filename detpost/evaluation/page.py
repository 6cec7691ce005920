"""An evaluation as one HTML page. Each part has a budget in bytes, and together they stay under 3 MB."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from detpost.arrays import Floats, Ints
from detpost.core.local_paths import hide_local_paths
from detpost.data.align import NOMINAL_SIDE, Alignment
from detpost.errors import ImageError
from detpost.evaluation.coco import AT_50, AT_75
from detpost.evaluation.evaluate import Evaluation, commonest_confusions
from detpost.evaluation.shape_scores import SHAPE_TITLES
from detpost.evaluation.thumbnails import pair_thumbnail
from detpost.pages.build import build_page, shorten, take_bytes

MOST_IMAGES = 36
MOST_BOXES = 300
MOST_IN_MATRIX = 100
_IMAGE_BYTES = 42_000
_IMAGE_BOXES_BYTES = 60_000
_BOXES_BYTES = 400_000
_CLASSES_BYTES = 250_000
_CURVES_BYTES = 450_000
_LIST_BYTES = 25_000
_LABEL_LENGTH = 80
_SENTENCE_LENGTH = 600


def page(
    evaluation: Evaluation, images: Path | None, band_lines: Sequence[str] = (), gate_lines: Sequence[str] = ()
) -> str:
    """Build the page. `images` is the folder that the user named with --images."""
    results, truth, classes = evaluation.results, evaluation.truth, evaluation.classes
    paths = [results.path, truth.path]
    with_boxes = set(evaluation.alignment.labels.classes[evaluation.matches.counted].tolist())
    order = [index for index, of_class in enumerate(classes) if of_class.objects or index in with_boxes]
    order.sort(key=lambda index: (-classes[index].objects, -classes[index].working_counts.fp, classes[index].label))
    class_rows = take_bytes((_class_row(evaluation, index) for index in order), _CLASSES_BYTES)
    thresholds = _thresholds(evaluation.alignment)
    class_curves = (_curves(evaluation, index, thresholds) for index in order[: len(class_rows)])
    worst = _images_by_mistakes(evaluation)
    shown = take_bytes((_image(evaluation, index) for index in worst[:MOST_IMAGES]), _BOXES_BYTES)
    for image, index in zip(shown, worst, strict=False):
        _add_thumbnail(image, evaluation.alignment, index, images)

    caveats = [caveat.text for caveat in evaluation.caveats]
    lists = {
        "gate": gate_lines,
        "caveats": caveats,
        "warnings": evaluation.warnings,
        "notes": evaluation.notes,
        "extra": band_lines,
    }
    data: dict[str, Any] = {
        name: take_bytes((shorten(hide_local_paths(line, paths), _SENTENCE_LENGTH) for line in lines), _LIST_BYTES)
        for name, lines in lists.items()
    }
    totals = {name: len(lines) for name, lines in lists.items()}
    data |= {
        "sides": [[shorten(hide_local_paths(str(side.path), paths)), side.format] for side in (results, truth)],
        "scope": {"images": len(evaluation.alignment.pairs), "objects": evaluation.objects},
        "coco": evaluation.coco.figures,
        "shapes": {SHAPE_TITLES[name]: scores.figures for name, scores in evaluation.shapes.scores.items()},
        "counts": asdict(evaluation.counts),
        "conf": evaluation.conf,
        "best": evaluation.best_f1 and asdict(evaluation.best_f1) | {"conf": evaluation.suggested_conf},
        "top_k": evaluation.top_k,
        "conf_is_too_low": evaluation.conf_is_too_low,
        "working_conf": evaluation.working_conf,
        "thresholds": thresholds.round(4).tolist(),
        "overall": _curves(evaluation, None, thresholds),
        "classes": class_rows,
        "curves": take_bytes(class_curves, _CURVES_BYTES),
        "matrix": _matrix(evaluation, order[: min(MOST_IN_MATRIX, len(class_rows))], len(order)),
        "confusions": [
            [shorten(row["truth"], _LABEL_LENGTH), shorten(row["predicted"], _LABEL_LENGTH), row["count"]]
            for row in commonest_confusions(evaluation, 8)
        ],
        "images": shown,
        "totals": totals | {"classes": len(order), "curves": len(order), "images": len(worst)},
    }
    return build_page(__package__, "page", f"detpost eval: {hide_local_paths(str(results.path), paths)}", data)


def _class_row(evaluation: Evaluation, index: int) -> list[Any]:
    of_class = evaluation.classes[index]
    counts, best = of_class.working_counts, of_class.best_f1
    shares = of_class.AP, of_class.AP50, counts.precision, counts.recall, best.f1 if best else None
    rounded = [None if share is None else round(share, 3) for share in shares]
    label = shorten(of_class.label, _LABEL_LENGTH)
    return [index, label, of_class.objects, counts.fp, counts.fn, *rounded, of_class.suggested_conf]


def _thresholds(alignment: Alignment) -> Floats:
    """Return the curves' thresholds, from the run's floor up."""
    scores, coverage = alignment.labels.scores, alignment.sides[0].coverage
    if not coverage.has_scores or not len(scores):
        return np.zeros(0)
    lowest = float(np.nextafter(scores.min(), -np.inf)) if coverage.floor is None else coverage.floor
    steps = np.linspace(min(0, np.floor(lowest)), max(1, np.ceil(scores.max())), 101).round(6)
    return np.append(lowest, steps[steps > lowest])


def _curves(evaluation: Evaluation, index: int | None, thresholds: Floats) -> dict[str, Any]:
    """Return precision by recall in thousandths, and the right and false boxes above each threshold.

    `index` is that of a class, or None for all.
    """
    labels, matches = evaluation.alignment.labels, evaluation.matches
    rows, precision = matches.counted, evaluation.coco.precision
    if index is not None:
        rows = rows & (labels.classes == index)
        precision = precision[:, :, [index]]
    precision = precision[:, :, ~np.isnan(precision[0, 0])]
    parts = (precision[[AT_50]], precision[[AT_75]], precision) if precision.size else ()

    def count_above(scores: Floats) -> Any:
        return (len(scores) - np.searchsorted(np.sort(scores), thresholds, "right")).tolist()

    return {
        "precision": [(part.mean((0, 2)) * 1000).round().astype(int).tolist() for part in parts],
        "right": count_above(labels.scores[rows & (matches.hit >= 0)]),
        "false": count_above(labels.scores[rows & (matches.hit < 0)]),
    }


def _matrix(evaluation: Evaluation, listed: list[int], total: int) -> dict[str, Any]:
    """Return the confusion matrix: the listed classes, all others as one, then background or misses."""
    side = len(listed) + (2 if total > len(listed) else 1)
    positions = np.full(len(evaluation.classes) + 1, len(listed))
    positions[listed] = np.arange(len(listed))
    positions[-1] = side - 1
    true, predicted, counts = evaluation.confusions
    cells = np.zeros((side, side), int)
    np.add.at(cells, (positions[true], positions[predicted]), counts)
    return {"listed": len(listed), "cells": cells.tolist()}


def _images_by_mistakes(evaluation: Evaluation) -> list[int]:
    """Return the images that have false boxes or missed objects, the one with the most first."""
    alignment, hit = evaluation.alignment, evaluation.matches.hit
    kept = evaluation.working & evaluation.matches.counted
    missed = alignment.objects.regular
    missed[hit[kept & (hit >= 0)]] = False
    images = np.concatenate([alignment.labels.image[kept & (hit < 0)], alignment.objects.image[missed]])
    mistakes = np.bincount(images, minlength=len(alignment.pairs))
    return list(np.argsort(-mistakes, kind="stable")[: np.count_nonzero(mistakes)].tolist())


def _image(evaluation: Evaluation, index: int) -> dict[str, Any]:
    alignment, matches = evaluation.alignment, evaluation.matches
    labels, objects = alignment.labels, alignment.objects
    rows = np.flatnonzero((labels.image == index) & evaluation.working & matches.counted)
    rows = rows[np.argsort(-labels.scores[rows], kind="stable")]
    not_found = np.setdiff1d(np.flatnonzero(objects.image == index), matches.hit[rows])
    is_hit = matches.hit[rows] >= 0
    is_regular = objects.regular[not_found]
    rows_by_kind = {
        "false": rows[~is_hit],
        "missed": not_found[is_regular],
        "right": rows[is_hit],
        "ignored": not_found[~is_regular],
    }
    return {
        "title": shorten(hide_local_paths(alignment.pairs[index][0].title, [])),
        "counts": {kind: len(kind_rows) for kind, kind_rows in rows_by_kind.items()},
        "boxes": take_bytes(_boxes(alignment, rows_by_kind), _IMAGE_BOXES_BYTES),
    }


def _boxes(alignment: Alignment, rows_by_kind: dict[str, Ints]) -> Iterator[list[Any]]:
    # The kinds take turns, so that a flood of one leaves room for the others.
    turns = sorted(
        (turn, kind, row) for kind, rows in rows_by_kind.items() for turn, row in enumerate(rows[:MOST_BOXES])
    )
    for _, kind, row in turns[:MOST_BOXES]:
        is_detection = kind in ("false", "right")
        table = alignment.labels if is_detection else alignment.objects
        score = f"{table.scores[row]:.0%}" if is_detection and alignment.sides[0].coverage.has_scores else ""
        name = shorten(alignment.class_names[table.classes[row]], _LABEL_LENGTH)
        yield [kind, int(table.classes[row]), name, score, [round(edge, 1) for edge in table.boxes[row].tolist()]]


def _add_thumbnail(image: dict[str, Any], alignment: Alignment, index: int, images: Path | None) -> None:
    size = alignment.sizes[index]
    size_wh = None if np.isnan(size).any() else (int(size[0]), int(size[1]))
    is_nominal = size_wh is None and not alignment.sized
    try:
        found = pair_thumbnail(alignment, index, [size_wh] if size_wh else [], images, _IMAGE_BYTES)
    except ImageError as error:
        image["thumbnail"] = None
        image["size"] = (NOMINAL_SIDE, NOMINAL_SIDE) if is_nominal else size_wh
        image["blank"] = f"{shorten(str(error))}. Pass the images' folder with --images"
        return
    image["thumbnail"] = found.url
    image["size"] = found.size_wh
    if is_nominal:
        for box in image["boxes"]:
            box[-1] = (np.array(box[-1]) * np.tile(found.size_wh, 2) / NOMINAL_SIDE).round(1).tolist()
