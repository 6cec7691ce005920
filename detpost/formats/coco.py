"""COCO's JSON: a list of results, or a data set."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import msgspec

from detpost.core.detections import BOX_DECIMALS
from detpost.core.record import Record
from detpost.core.text import read_text
from detpost.errors import FormatError

MAX_BYTES = 2 * 2**30
Id: TypeAlias = int | str


class Image(msgspec.Struct, frozen=True):
    id: Id
    file_name: str = ""
    coco_url: str | None = None  # all that LVIS has
    width: Any = None
    height: Any = None

    @property
    def size(self) -> tuple[int, int]:
        """(0, 0) where the file does not tell. Tools write 640, 640.0 and "640"."""
        try:
            width, height = int(float(self.width)), int(float(self.height))
        except (TypeError, ValueError, OverflowError):
            return 0, 0
        return (width, height) if 0 < min(width, height) <= max(width, height) < 2**31 else (0, 0)


class Category(msgspec.Struct, frozen=True):
    id: Id
    name: str


class Index(msgspec.Struct, frozen=True):
    images: list[Image]
    categories: list[Category]


@dataclass(frozen=True)
class Ids:
    """What has no id is not written."""

    images: Mapping[str, Id]  # by the record's title
    classes: Mapping[int, Id]
    categories: Mapping[Id, str]
    with_file_names: bool = False


def read_index(path: Path) -> Index:
    """Read an annotation file's images and categories, and skip its boxes."""
    text = read_text(path, MAX_BYTES)
    try:
        try:
            return msgspec.json.decode(text, type=Index)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:  # Python's own parser also takes NaN and lone surrogates
            return msgspec.convert(json.loads(text), Index)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise FormatError(f'{path} is no COCO annotation file with "images" and "categories": {error}') from error


def results_text(records: Iterable[Record], ids: Ids) -> Iterator[str]:
    yield from _array(entry for record in records for entry in _results(record, ids, ids.with_file_names))
    yield "\n"


def dataset_text(records: Iterable[Record], sizes: Mapping[str, tuple[int, int]], ids: Ids) -> Iterator[str]:
    """`sizes` holds every picture's width and height by title."""
    yield '{"info": {"description": "model-labelled, exported by detpost"},\n"licenses": [],\n"categories": '
    yield from _array({"id": id_, "name": name, "supercategory": ""} for id_, name in ids.categories.items())
    yield ',\n"images": '
    yield from _array(
        {"id": ids.images[title], "file_name": title, "width": width, "height": height}
        for title, (width, height) in sizes.items()
        if title in ids.images
    )
    yield ',\n"annotations": '
    entries = (entry for record in records for entry in _results(record, ids, False))
    # From 1, since pycocotools takes a match with annotation 0 for no match.
    yield from _array(
        {"id": number, **entry, "area": round(entry["bbox"][2] * entry["bbox"][3], 4), "iscrowd": 0}
        for number, entry in enumerate(entries, 1)
    )
    yield "}\n"


def _results(record: Record, ids: Ids, with_file_name: bool) -> Iterator[dict[str, Any]]:
    if record.title not in ids.images:
        return
    found = record.detections
    image = {"image_id": ids.images[record.title]} | ({"file_name": record.title} if with_file_name else {})
    rows = zip(found.boxes.tolist(), found.class_ids.tolist(), found.scores.tolist(), strict=True)
    for (left, top, right, bottom), class_id, score in rows:
        if class_id in ids.classes:
            box = [round(value, BOX_DECIMALS) for value in (left, top, right - left, bottom - top)]
            yield image | {"category_id": ids.classes[class_id], "bbox": box, "score": score}


def _array(entries: Iterable[dict[str, Any]]) -> Iterator[str]:
    yield "["
    for number, entry in enumerate(entries):
        yield (",\n" if number else "\n") + json.dumps(entry)
    yield "\n]"
