"""What a format's `sniff` and `read` are given, and the checks that readers share."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from detpost.arrays import MAX_NUMBER, Floats
from detpost.core.text import counted, decode_text, opened, read_text
from detpost.core.walk import files_under
from detpost.errors import FormatError, Notice
from detpost.shapes.table import SHAPES

HEAD_BYTES = 2**16
MAX_TEXT_BYTES = 2**30
MAX_LABEL_BYTES = 64 * 2**20  # of one image's text file
LABELS = "labels"  # the folder that trainers keep those in
NEEDS_HEADER = "start a table with a line such as image,x1,y1,x2,y2,score,class"
SUBSETS = "val|valid|validation|train|test|default"
NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?", re.I)
_IMAGE_LIST = re.compile(rf"({SUBSETS})[0-9]*\.txt", re.I)
_NO_LABELS = re.compile(r"(classes|names|readme.*|licen[cs]e)\.txt", re.I)


class Notes:
    """Gathers the places where the same thing happened, to report it once."""

    def __init__(self) -> None:
        self._places: dict[tuple[str, str], list[str]] = {}

    def add(self, noun: str, what: str, place: object) -> None:
        self._places.setdefault((noun, what), []).append(str(place))

    def to_lines(self) -> tuple[str, ...]:
        return tuple(
            f"{counted(len(places), noun)} {what} (first: {places[0]})" for (noun, what), places in self._places.items()
        )


@dataclass(frozen=True, eq=False)
class ReadRequest:
    """A file or folder to read. It remembers what has been seen of it, and gathers what the reader has to report."""

    path: Path
    # Ground truth needs no scores, and a faulty object is left out with a note where results would be refused.
    is_ground_truth: bool = False
    shapes: Collection[str] = tuple(SHAPES)  # other kinds may be left out
    box_format: str | None = None
    annotation_file: Path | None = None  # COCO's, which has the names that its results lack
    notes: Notes = field(default_factory=Notes)
    guesses: list[Notice] = field(default_factory=list)

    def guess(self, code: str, message: str) -> None:
        self.guesses.append(Notice(code, message))

    def relative(self, file: Path) -> Path:
        return Path(file.name) if file == self.path else file.relative_to(self.path)

    @cached_property
    def is_folder(self) -> bool:
        return self.path.is_dir()

    @cached_property
    def head(self) -> str:
        """The start of the file's text; empty for a folder."""
        return "" if self.is_folder else head_of(self.path)

    @cached_property
    def text_files(self) -> list[Path]:
        """A folder's text files, without those about the data set; or the file itself if it is one."""
        if self.is_folder:
            return label_files(self.path)
        return [self.path] if self.path.suffix.lower() == ".txt" else []

    @cached_property
    def documents(self) -> list[Path]:
        """A folder's XML and JSON files. In results, text files go first: a tool may have left others beside them."""
        if not self.is_ground_truth and any(map(_may_hold_boxes, self.text_files)):
            return []
        return sorted([*files_under(self.path, (".xml",), hidden_files=True), *files_under(self.path, (".json",))])

    def find_documents(self, suffix: str, recognises: Callable[[str], bool]) -> list[Path]:
        """Return the file, or a folder's files with this suffix, whose head is recognised."""
        if not self.is_folder:
            return [self.path] if recognises(self.head) else []
        return [file for file in self.documents if file.suffix.lower() == suffix and recognises(head_of(file))]

    def only_document(self, files: list[Path]) -> list[Path]:
        """Check the files that were found for a format that holds all images in one."""
        if len(files) > 1:
            raise several_sets(self.path, [str(file) for file in files[:5]])
        if self.is_folder and not self.is_ground_truth and files != self.documents:
            return []  # it may be the ground truth that lies beside a file of results
        return files


def several_sets(folder: Path, examples: list[str]) -> FormatError:
    return FormatError(f"{folder} holds several sets of labels, such as {', '.join(examples)}; name the one to use")


def head_of(path: Path) -> str:
    """Return the start of a file's text."""
    if not path.is_file():
        raise FormatError(f"{path} is no regular file" if path.exists() else f"there is no file or folder {path}")
    with opened(path) as file:
        return next(decode_text(file, "replace", HEAD_BYTES), "").replace("\r", "\n").lstrip()


def has_keys(head: str, *patterns: str) -> bool:
    """Tell whether a piece of JSON has a key for each of the regular expressions."""
    return all(re.search(rf'"({pattern})"\s*:', head) for pattern in patterns)


def has_list(head: str, pattern: str) -> bool:
    return re.search(rf'"({pattern})"\s*:\s*\[', head) is not None


def has_box_key(head: str) -> bool:
    return has_keys(head, "b?box(es)?|xyxy|x1")


def looks_like_coco(head: str) -> bool:
    """Tell COCO's JSON from a script's and from a run's, which share some of its keys."""
    if head.startswith("{"):
        return has_list(head, "annotations|categories") or (has_keys(head, "images", "id") and not has_box_key(head))
    if not head.startswith("["):
        return False
    if re.fullmatch(r"\[\s*\]?\s*", head):
        return True
    has_only_shapes = has_keys(head, "segmentation|keypoints|obb|rotated|poly") and not has_keys(head, "box|xyxy|x1")
    return has_keys(head, "image_id", "category_id") and (has_keys(head, "bbox") or has_only_shapes)


def label_files(folder: Path) -> list[Path]:
    start = folder / LABELS if (folder / LABELS).is_dir() else folder
    files = [file for file in files_under(start, (".txt",), hidden_files=True) if not _is_about_the_set(file)]
    return [file for file in files if LABELS in file.relative_to(folder).parts] or files


def _is_about_the_set(file: Path) -> bool:
    if _IMAGE_LIST.fullmatch(file.name):  # unless an image is called test.jpg
        return re.search("[A-Za-z]{3}", read_text(file, MAX_LABEL_BYTES)[:4096]) is not None
    if _NO_LABELS.fullmatch(file.name):  # unless an image is called licence.jpg
        return not re.match(r"[0-9]+( [0-9.]+){4}", read_text(file, MAX_LABEL_BYTES, "replace"))
    return False


def _may_hold_boxes(file: Path) -> bool:
    """Tell an image's text file from the lists of images and classes that lie in a VOC root."""
    if "ImageSets" in file.parts:
        return False
    head = head_of(file)
    return not head or any(len(NUMBER.findall(line)) >= 4 for line in head.split("\n"))


def key_of(file: Path) -> str:
    """Return the image that a label file, given relative to its folder, is named for."""
    return "/".join(part for part in (*file.parts[:-1], file.stem) if part != LABELS) or file.stem


def parse_number(text: str | None, name: str, place: str) -> float:
    try:
        value = float(text or "")
    except ValueError:
        value = np.nan
    if not abs(value) <= MAX_NUMBER:
        raise FormatError(f"{place}: {name} must be a finite number such as 12.5, found {(text or '')[:40]!r}")
    return value


def parse_points(values: Any, width: int, name: str, count: int | None = None) -> Floats:
    """Return numbers, flat or in rows, as rows of `width`."""
    try:
        numbers = np.array(values, float)
    except (ValueError, TypeError, OverflowError):
        numbers = np.array([np.nan])
    fits = numbers.size and numbers.size % width == 0 and numbers.shape[1:] in ((), (width,))
    if not (fits and (np.abs(numbers) <= MAX_NUMBER).all() and count in (None, numbers.size // width)):
        amount = f"{count * width} finite numbers" if count else f"finite numbers, {width} to a point"
        raise FormatError(f"{name} must hold {amount}, found {str(values)[:40]}")
    return numbers.reshape(-1, width)
