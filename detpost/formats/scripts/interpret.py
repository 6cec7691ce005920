"""Turn a script's rows into a dataset. What a row leaves open, such as its units, is judged on all rows together."""

import re
from dataclasses import replace

import numpy as np

from detpost.arrays import Floats, Ints
from detpost.core.boxes import cxcywh_to_xyxy, xywh_to_xyxy
from detpost.core.detections import Detections
from detpost.core.documents import MAX_ID
from detpost.core.record import Record
from detpost.core.text import counted, first_few
from detpost.data.coverage import Coverage, Guess
from detpost.data.dataset import Dataset
from detpost.errors import FormatError, log
from detpost.formats.building import annotated, fill_records, number_labels, real_names, score_step_of, step_of
from detpost.formats.scripts.fields import role_of
from detpost.formats.scripts.rows import WHOLE_NUMBER, Rows

_ASK_FORMAT = "pass --box-format xyxy (corners), xywh (left, top and size) or cxcywh (centre and size)"
_LOWEST_BEST_PERCENT = 20  # scores that stay below this are more likely logits
_MOST_INVERTED = {"box": 0.1, "xyxy": 0.5}  # the share of boxes that may end before they start
_FROM_SIZES = {"xywh": xywh_to_xyxy, "ltwh": xywh_to_xyxy, "cxcywh": cxcywh_to_xyxy}


def dataset_of(rows: Rows, title: str, lists_empty: bool = False) -> Dataset:
    """Build the dataset. A file that lists one image without boxes is taken to list all, as with `lists_empty`."""
    rows.name_bare_rows()
    table = np.array(rows.numbers, float).reshape(-1, 8)
    owners, written, geometry = table[:, 0].astype(int), table[:, 1:5], rows.geometry
    if re.search("%|pct|percent", "".join(rows.fields.box), re.I):
        written = written / 100
        geometry = [shapes.scaled((0.01, 0.01)) for shapes in geometry]
    form = _box_form(rows, written)
    boxes = _corners(rows, written, form)
    scores = _scores(rows, table[:, 5])
    class_ids, names, has_ids = _classes(rows)
    blanks = _sized(rows.blanks, owners, boxes, table[:, 6:])
    fractions = not rows.exported and bool((written % 1).any() and np.abs(written).max() < 2)
    box_step = _box_step(written, fractions, rows.exported)
    if form in _FROM_SIZES:
        box_step *= 2  # an edge is the sum of two rounded numbers
    sizes = np.array([(blank.width, blank.height) * 2 for blank in blanks]).reshape(-1, 4)[owners]
    if fractions and sizes.all():
        boxes = boxes * sizes
        box_step *= int(sizes.max())
        geometry = [shapes.scaled(size) for shapes, size in zip(geometry, sizes[:, :2].tolist(), strict=True)]
        fractions = False
    elif fractions:
        blanks = [replace(blank, width=0, height=0) for blank in blanks]
    if rows.numbers:
        _report_gaps(rows, np.column_stack([table, class_ids]))
    lists_empty = lists_empty or rows.exported or len(set(owners.tolist())) < len(blanks)
    return Dataset(
        rows.path,
        title,
        fill_records(blanks, owners, annotated(Detections.of(boxes, scores, class_ids, names), geometry)),
        names,
        Coverage(has_scores=rows.layout.has_score, lists_empty=lists_empty),
        has_ids=has_ids,
        bare_ids=list(map(role_of, rows.layout.class_keys)) == ["id"],
        flat_labels=True,
        used_options=frozenset(["--box-format"] if _agrees(form, rows.request.box_format) else []),
        box_step=box_step,
        score_step=score_step_of(scores),
        fractions=fractions,
        clipped=rows.exported,
    )


def _agrees(form: str, box_format: str | None) -> bool:
    return box_format == {"ltwh": "xywh"}.get(form, form)


def _box_step(written: Floats, fractions: bool, exported: bool) -> float:
    if fractions:
        return step_of(written, (1e-2, 1e-3, 1e-4, 1e-5), 1e-6)
    if not exported and not (written % 1).any():
        return 2  # scripts cut decimals off as often as they round them
    return step_of(written, (1, 0.1), 0.01)


def _count_inverted(boxes: Floats) -> int:
    return int((boxes[:, 2:] < boxes[:, :2]).any(1).sum())


def _box_form(rows: Rows, written: Floats) -> str:
    """Return what the four numbers mean. --box-format settles only what the columns' names leave open."""
    form = "xyxy" if rows.fields.form in (None, "quad") else str(rows.fields.form)
    given = rows.request.box_format
    inverted = _count_inverted(written)
    is_doubtful = inverted > _MOST_INVERTED.get(form, 1) * len(written)
    if given and (is_doubtful or form in ("box", "bbox") or (form == "xywh" and given != "xyxy")):
        return given
    if form == "bbox":
        raise FormatError(f"{rows.first_place}: {rows.fields.box[0]!r} could hold corners or a size; {_ASK_FORMAT}")
    if is_doubtful:
        found = f"{inverted:,} of {counted(len(written), 'box', 'boxes')} end before they start"
        raise FormatError(f"{rows.path}: read as corners, {found}; {_ASK_FORMAT}")
    if form == "xywh":
        _check_top_left(rows, written)
    return form


def _check_top_left(rows: Rows, written: Floats) -> None:
    """Doubt that x and y are the top left corner, unless as centres they would put boxes outside the image."""
    margins = written[:, :2] - written[:, 2:] / 2
    if (margins < -0.1 * written[:, 2:]).any():
        return
    if (np.abs(margins) < 0.005 * written[:, 2:]).any(1).sum() > max(1, 0.02 * len(written)):
        raise FormatError(f"{rows.path}: x and y look like centres, since boxes then end at the edge; {_ASK_FORMAT}")
    message = f"{rows.path}: x and y are taken for the top left corner; for centres, pass --box-format cxcywh"
    rows.request.guess(Guess.CORNER_OR_CENTRE, message)


def _corners(rows: Rows, written: Floats, form: str) -> Floats:
    boxes = _FROM_SIZES[form](written) if form in _FROM_SIZES else written.copy()
    inverted = _count_inverted(boxes)
    if inverted:
        log.warning("%s: %s with a negative size, read as empty", rows.path, counted(inverted, "box", "boxes"))
        boxes[:, 2:] = np.maximum(boxes[:, 2:], boxes[:, :2])
    return boxes


def _scores(rows: Rows, scores: Floats) -> Floats:
    low, high = scores.min(initial=1), scores.max(initial=0)
    if low >= 0 and _LOWEST_BEST_PERCENT <= high <= 100:
        message = f"{rows.path}: scores go up to {high:g}, so they are taken for percentages"
        rows.request.guess(Guess.PERCENTAGES, message)
        return scores / 100
    if low < 0 or high > 1.001:
        log.warning("%s: scores go from %g to %g, not from 0 to 1; are they logits?", rows.path, low, high)
    return scores


def _classes(rows: Rows) -> tuple[list[int], dict[int, str], bool]:
    """Return each box's id, the names, and whether the ids are the file's own."""
    columns = list(zip(*rows.classes, strict=True))
    if not columns:
        return [0] * len(rows.classes), {}, True
    numeric: list[tuple[str, ...]] = []
    named: list[tuple[str, ...]] = []
    for column in columns:
        (numeric if all(map(WHOLE_NUMBER.fullmatch, set(column))) else named).append(column)
    if numeric and len(columns) > 1:
        class_ids = [int(re.split("[.,]", text)[0]) for text in numeric[0]]
        return class_ids, _names_by_id(rows, class_ids, (named or numeric)[-1]), True
    for label in set(columns[0]):
        if re.fullmatch(r"0\.[0-9]{2,}", label):
            raise FormatError(f"{rows.path}: {label} is no class; is the header in the order of the columns?")
    ids, names = number_labels(columns[0])
    return [ids[label] for label in columns[0]], names, not names


def _names_by_id(rows: Rows, class_ids: list[int], labels: tuple[str, ...]) -> dict[int, str]:
    names: dict[int, str] = {}
    for class_id, label in dict.fromkeys(zip(class_ids, labels, strict=True)):
        if label and names.setdefault(class_id, label) != label:
            both = f"{names[class_id][:40]!r} and {label[:40]!r}"
            raise FormatError(f"{rows.path}: class {class_id} is called both {both}")
    return real_names(names)


def _report_gaps(rows: Rows, table: Floats) -> None:
    unread = f" (not read: {first_few(rows.fields.unknown, 8)})" if rows.fields.unknown else ""
    if not rows.layout.has_score and not rows.request.is_ground_truth:
        rows.request.guess(Guess.NO_SCORE_COLUMN, f'{rows.path} has no "score"{unread}, so all boxes count alike')
    if not rows.layout.class_keys:
        rows.request.guess(Guess.NO_CLASS_COLUMN, f'{rows.path} has no "class"{unread}, so all boxes are of class 0')
    repeats = len(table) - len(np.unique(table, axis=0))
    if 4 * repeats >= len(table):
        log.warning("%s repeats %s; did the script append to an earlier file?", rows.path, counted(repeats, "row"))


def _sized(blanks: list[Record], owners: Ints, boxes: Floats, sizes: Floats) -> list[Record]:
    """Take "width" and "height" beside a box for its image's, if an image has one value and it is not the box's."""
    by_image = np.zeros((len(blanks), 2))
    by_image[owners] = sizes
    are_the_boxes = (np.abs(boxes[:, 2:] - boxes[:, :2] - sizes) <= 2).all()
    are_pixel_counts = ((sizes > 0) & (sizes <= MAX_ID) & (sizes % 1 == 0)).all()
    if are_the_boxes or not are_pixel_counts or (by_image[owners] != sizes).any():
        return blanks
    pairs = zip(blanks, by_image.astype(int).tolist(), strict=True)
    return [blank if blank.width else replace(blank, width=width, height=height) for blank, (width, height) in pairs]
