"""The images and categories of a COCO annotation file."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import msgspec

from detpost.core.documents import parse_json
from detpost.core.text import read_text
from detpost.shapes.keypoints import Skeleton

MAX_BYTES = 2 * 2**30
OFFSET_KEY = "category_id_offset"  # in "info": what was added to the model's class ids
Id: TypeAlias = int | str


class CocoImage(msgspec.Struct, frozen=True):
    id: Id
    file_name: str = ""
    coco_url: str | None = None  # all that LVIS has
    width: Any = None
    height: Any = None

    @property
    def key(self) -> str:
        return self.file_name or self.coco_url or str(self.id)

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
    supercategory: Any = None
    keypoints: Any = None
    skeleton: Any = None
    sigmas: Any = None

    def to_skeleton(self) -> Skeleton:
        """Links count from 1, as in COCO, unless one of them has a 0."""
        names = tuple(map(str, self.keypoints)) if isinstance(self.keypoints, list) else ()
        try:
            links = msgspec.convert(self.skeleton, list[tuple[int, int]])
        except msgspec.ValidationError:
            links = []
        first = int(all(map(all, links)))
        return Skeleton(names, tuple((start - first, end - first) for start, end in links))


class CocoIndex(msgspec.Struct, frozen=True):
    images: list[CocoImage]
    categories: list[Category]


def root_category(categories: Sequence[Category], used_ids: Collection[Id]) -> Category | None:
    """Return the parent of all classes that Roboflow lists first. It is no class, and often has the name of one."""
    if len(categories) < 2 or plain_id(categories[0].id) in used_ids:
        return None
    first, *others = categories
    is_parent = first.supercategory == "none" and all(other.supercategory == first.name for other in others)
    return first if is_parent or any(other.name == first.name for other in others) else None


def read_index(path: Path) -> CocoIndex:
    """Read an annotation file's images and categories, and skip its boxes."""
    used_ids: set[Id] = set()

    def without_annotations(entry: dict[str, Any]) -> dict[str, Any] | None:
        if "category_id" not in entry or "image_id" not in entry:
            return entry
        if isinstance(entry["category_id"], int | str):
            used_ids.add(entry["category_id"])
        return None

    what = 'a COCO annotation file with "images" and "categories"'
    index: CocoIndex = parse_json(path, read_text(path, MAX_BYTES), CocoIndex, what, without_annotations)
    root = root_category(index.categories, set(map(plain_id, used_ids)))
    return CocoIndex(index.images, [category for category in index.categories if category is not root])


def plain_id(value: Id) -> Id:
    """Make 7 and "7" the same id."""
    return int(value) if isinstance(value, str) and re.fullmatch("0|[1-9][0-9]{0,17}", value) else value
