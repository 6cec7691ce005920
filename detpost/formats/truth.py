"""Ground truth, whatever format it came in, and what its readers share."""

import json
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeAlias, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from detpost.core.detections import Floats, Ints
from detpost.core.text import counted
from detpost.errors import FormatError
from detpost.runs.rows import MAX_NUMBER, numbered, reason_of

Box: TypeAlias = tuple[float, float, float, float]
_Document = TypeVar("_Document")


@dataclass(frozen=True, eq=False)
class Annotated:
    """One picture's objects, in the file's order."""

    key: str  # its path or name; the id as text where the format has neither
    width: int  # 0 where the format does not tell
    height: int
    boxes: Floats  # (n, 4) float64 corners
    class_ids: Ints
    crowd: NDArray[np.bool_]
    difficult: NDArray[np.bool_]
    areas: Floats  # as stated; NaN where the box's own area stands in
    image_id: str | None = None  # COCO's, as text


@dataclass(frozen=True, eq=False)
class Truth:
    path: Path
    format: str  # in words
    images: list[Annotated]  # for COCO by rising id, since that order decides between equal scores
    names: Mapping[int, str] = field(default_factory=dict)  # empty if the classes have only ids
    has_ids: bool = True  # False where the format has only names, so that the ids are made up
    fractions: bool = False  # boxes are fractions of the picture
    lists_empty: bool = True  # False where a picture without objects may simply have no file
    image_root: Path | None = None  # where the pictures lie, if that is known
    notes: tuple[str, ...] = ()  # what was mended or left out while reading


class Shape(NamedTuple):
    label: str
    box: Box
    difficult: bool = False


class Picture(NamedTuple):
    key: str
    width: int
    height: int
    shapes: list[Shape]


class Notes:
    """Gathers the places where the same thing happened, to tell of it once."""

    def __init__(self) -> None:
        self._places: dict[tuple[str, str], list[str]] = {}

    def add(self, noun: str, what: str, place: object) -> None:
        self._places.setdefault((noun, what), []).append(str(place))

    def told(self) -> tuple[str, ...]:
        return tuple(f"{counted(len(at), noun)} {what} (first: {at[0]})" for (noun, what), at in self._places.items())


def bounds(xs: Sequence[float], ys: Sequence[float]) -> Box:
    return min(xs), min(ys), max(xs), max(ys)


def number(text: str | None, name: str, place: str) -> float:
    try:
        value = float(text or "")
    except ValueError:
        value = np.nan
    if not abs(value) <= MAX_NUMBER:
        raise FormatError(f"{place}: {name} must be a finite number such as 12.5, found {(text or '')[:40]!r}")
    return value


def decoded(path: Path, text: str, kind: type[_Document], what: str) -> _Document:
    """Fields that `kind` lacks are passed over without being built, which keeps large files quick."""
    try:
        try:
            return msgspec.json.decode(text, type=kind, strict=False)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:  # Python's own parser tells the line, and takes NaN
            return msgspec.convert(json.loads(text), kind, strict=False)
    except json.JSONDecodeError as error:
        raise FormatError(f"{path}, line {error.lineno}: this is not valid JSON ({error.msg})") from error
    except msgspec.ValidationError as error:
        raise FormatError(f"{path} is not {what}: {reason_of(error)}") from error
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path}: the JSON is nested too deeply, or holds too long a number") from error


def files_under(root: Path, suffixes: Collection[str]) -> list[Path]:
    """Hidden files and folders are left out; links to folders are followed once."""

    def refuse(error: OSError) -> None:
        raise FormatError(f"cannot read {error.filename}: {error.strerror}") from error

    files, seen = [], set()
    for folder, folders, names in os.walk(root, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        wanted = (name for name in names if Path(name).suffix.lower() in suffixes)
        files += [Path(folder, name) for name in wanted if not name.startswith(".")]
    return sorted(files)


def key_for(relative: Path, stated: str, notes: Notes) -> str:
    """The annotation file's own name decides, as it does for trainers: the name inside goes stale on renaming."""
    name = stated.replace("\\", "/").rpartition("/")[2]
    if relative.stem not in (name, name.rpartition(".")[0]):
        notes.add("file", "naming another picture or none, joined by the file's own name", relative)
        name = relative.stem
    return "/".join([*(part for part in relative.parts[:-1] if part.lower() != "annotations"), name])


def named_truth(path: Path, form: str, pictures: list[Picture], notes: Notes, declared: Iterable[str] = ()) -> Truth:
    ids, names = numbered([*declared, *(shape.label for one in pictures for shape in one.shapes)])
    images: dict[str, Annotated] = {}
    for key, width, height, shapes in sorted(pictures, key=lambda one: one.key):
        if key in images:
            raise FormatError(f"{path} describes {key} twice; keep one of the two")
        images[key] = Annotated(
            key,
            *((width, height) if min(width, height) > 0 else (0, 0)),
            np.array([shape.box for shape in shapes], float).reshape(-1, 4),
            np.array([ids[shape.label] for shape in shapes], int),
            np.zeros(len(shapes), bool),
            np.array([shape.difficult for shape in shapes], bool),
            np.full(len(shapes), np.nan),
        )
    return Truth(path, form, list(images.values()), names, has_ids=not names, notes=notes.told())
