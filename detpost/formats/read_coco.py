"""Reading detections from COCO's JSON."""

import json
import re
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from detpost.core.text import read_text
from detpost.errors import FormatError
from detpost.formats.coco import MAX_BYTES, Category, Id, Image, Index
from detpost.runs.results import Results
from detpost.runs.rows import ClassId, Finite, filled, numbered, reason_of, step_of, titled


class _Entry(msgspec.Struct, gc=False):
    image_id: Id
    category_id: ClassId | str
    bbox: tuple[Finite, Finite, Finite, Finite]
    score: Finite | None = None
    file_name: str | None = None


class _DataSet(msgspec.Struct):
    annotations: list[_Entry]
    images: list[Image] = []
    categories: list[Category] = []


def read_coco(path: Path, index: Index | None = None) -> Results:
    """`index` supplies the file names, sizes and category names that the file lacks."""
    document = _decoded(path)
    own = document if isinstance(document, _DataSet) else _DataSet(document)
    entries = own.annotations
    images = own.images or (index.images if index else [])
    categories = own.categories or (index.categories if index else [])

    known = {plain_id(image.id): image for image in images}
    if len(known) < len(images):
        twice = next(image for image in images if known[plain_id(image.id)] is not image)
        raise FormatError(f'{path}: two "images" have the id {twice.id}, so there is no telling whose boxes are whose')
    places: dict[tuple[Id, str | None], int] = {}
    owners = np.array([places.setdefault((one.image_id, one.file_name), len(places)) for one in entries], int)
    file_names = {plain_id(image_id): name for image_id, name in places if name}
    # The same id may stand for another picture in another file, so a file name of the entry's own comes first.
    pictures = [(plain_id(image_id), name or file_names.get(plain_id(image_id))) for image_id, name in places]
    listed = [(image_id, file_names.get(image_id)) for image_id in known] if own.images else []
    positions = {picture: position for position, picture in enumerate(dict.fromkeys([*listed, *pictures]))}
    blanks = []
    for image_id, name in positions:
        image = known.get(image_id)
        if image is None and images and not name:
            number = next(n for n, one in enumerate(entries, 1) if plain_id(one.image_id) == image_id)
            source = 'its "images"' if own.images else "the file given as --images"
            raise FormatError(f"{path}, entry {number}: image_id {image_id} is not in {source}")
        if image is None or (name and not own.images):
            blanks.append(titled(name or str(image_id)))
        else:
            title = name or image.file_name or image.coco_url or str(image_id)
            blanks.append(titled(title.replace("\\", "/"), *image.size))
    owners = np.array([positions[picture] for picture in pictures], int)[owners]

    boxes = np.fromiter(chain.from_iterable([one.bbox for one in entries]), float, 4 * len(entries)).reshape(-1, 4)
    scores = np.array([one.score for one in entries], float)  # None becomes NaN
    unscored = np.isnan(scores)
    for faulty, reason in (
        (unscored & ~unscored.all(), 'it has no "score", as other entries do'),
        ((boxes[:, 2:] < 0).any(1), 'its width or height is negative; "bbox" is [left, top, width, height]'),
    ):
        if faulty.any():
            raise FormatError(f"{path}, entry {faulty.argmax() + 1}: {reason}")
    # A right edge is the sum of two rounded numbers.
    box_step = 2 * step_of(boxes, (1, 0.1), 0.01)
    boxes[:, 2:] += boxes[:, :2]
    sizes = np.array([(one.width or np.inf, one.height or np.inf) for one in blanks]).reshape(-1, 2)
    class_ids, names, has_ids = classes_of([one.category_id for one in entries], categories)
    return Results(
        path,
        "COCO data set" if own is document else "COCO results",
        filled(blanks, owners, boxes, np.where(unscored, 1.0, scores), class_ids, names),
        names,
        has_ids=has_ids,
        has_scores=not unscored.any(),
        box_step=box_step,
        score_step=step_of(scores, (0.01, 0.001), 0.0001),
        clipped=bool((boxes >= -box_step).all() and (boxes[:, 2:] <= sizes[owners] + box_step).all()),
        lists_empty=bool(own.images),
        flat_labels=True,
        further_are_detections=True,
    )


def _decoded(path: Path) -> list[_Entry] | _DataSet:
    text = read_text(path, MAX_BYTES)
    kind: Any = list[_Entry] | _DataSet
    document: list[_Entry] | _DataSet
    try:
        try:
            document = msgspec.json.decode(text, type=kind)
        except msgspec.DecodeError:  # Python's own parser tells the line, and takes lone surrogates
            document = msgspec.convert(json.loads(text), kind, strict=False)
    except json.JSONDecodeError as error:
        raise FormatError(f"{path}, line {error.lineno}: this is not valid JSON ({error.msg})") from error
    except msgspec.ValidationError as error:
        reason = reason_of(error)
        entry = re.search(r"\$(?:\.annotations)?\[(\d+)\]", reason)
        place = f"{path}, entry {int(entry[1]) + 1}" if entry else path
        raise FormatError(f"{place}: not COCO results or a COCO data set: {reason}") from error
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path}: the JSON is nested too deeply, or holds too long a number") from error
    return document


def classes_of(used: Sequence[Id], categories: Sequence[Category]) -> tuple[Any, dict[int, str], bool]:
    labels = {one: str(plain_id(one)) for one in {*used, *(category.id for category in categories)}}
    ids, made_up = numbered(list(labels.values()))
    of_label = {one: ids[label] for one, label in labels.items()}
    # A class without a name is exported with its id for one.
    names = {of_label[one.id]: one.name for one in categories}
    if not made_up and all(name == str(class_id) for class_id, name in names.items()):
        names = {}
    return np.array([of_label[one] for one in used], int), made_up | names, not made_up


def plain_id(value: Id) -> Id:
    """Tools write the same id as 7 and as "7"."""
    return int(value) if isinstance(value, str) and re.fullmatch("0|[1-9][0-9]{0,17}", value) else value
