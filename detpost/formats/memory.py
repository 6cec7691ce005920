"""Results that the caller holds in memory, as {key: Detections}."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from detpost.core.box_json import as_stored
from detpost.core.detections import Detections
from detpost.core.files import FileState
from detpost.core.record import Record
from detpost.data.coverage import Coverage, searched_classes
from detpost.data.dataset import Dataset
from detpost.errors import ImageError, UsageError

InMemory: TypeAlias = Mapping[Any, Detections]  # by each image's name or path

PATH = Path("(in memory)")  # stands where messages name a file


def read(results: InMemory) -> Dataset:
    """Round the results as a run stores them, so that both give the same answers."""
    for key, found in results.items():
        if not isinstance(found, Detections):
            raise UsageError(f"expected Detections for each image, found {type(found).__name__} for {key!r}")
        if not (np.isfinite(found.boxes).all() and np.isfinite(found.top_scores).all()):
            raise UsageError(f"the boxes or scores of {key!r} hold NaN or infinity")
    if not results:
        raise UsageError("there are no results: the dictionary is empty")
    keys, root = _keys_and_root([_as_read(str(key), found) for key, found in results.items()])
    if len(set(keys)) < len(keys):
        raise UsageError("two keys of the results name the same image")
    records = [_record(key, found, root) for key, found in zip(keys, results.values(), strict=True)]
    parts = list(results.values())
    records.sort(key=lambda record: record.key)
    names = _names(parts)
    return Dataset(PATH, "Detections", records, names, _coverage(parts, names), source_root=root, bare_ids=True)


def _as_read(name: str, found: Detections) -> str:
    """Return the file that the detector read under a relative name, which may lead to another after a chdir."""
    file = found.search and found.search.file
    parts = Path(name).parts
    if file and os.path.isfile(name) and Path(file.path).parts[-len(parts) :] == parts:  # noqa: PTH113 (never raises)
        return file.path
    return name


def _record(key: str, found: Detections, root: Path | None) -> Record:
    """Fail an image whose file was written after the detector read it, unless the results are keyed by a copy."""
    file = found.search and found.search.file
    if file and (root is None or root / key == Path(file.path)) and FileState.of(file.path) not in (None, file):
        return Record(key, error="it has changed since the detector read it")
    return Record(key, *(found.image_wh or _file_size(root, key)), as_stored(found))


def _file_size(root: Path | None, key: str) -> tuple[int, int]:
    """Return the width and height of the image that a key names, or zeros. Another library's results lack them."""
    from detpost.media.images import image_size  # loads the image libraries, which a run does not need

    if root is not None:
        with suppress(ImageError):
            return image_size(root / key)
    return 0, 0


def _keys_and_root(names: Sequence[str]) -> tuple[list[str], Path | None]:
    """Key paths as a run would, relative to their common folder. Names of no file stay as they are."""
    if not all(os.path.isabs(name) or os.path.isfile(name) for name in names):  # noqa: PTH113, PTH117 (never raises)
        return [name.replace(os.sep, "/") for name in names], None
    paths = [Path(os.path.abspath(name)) for name in names]  # noqa: PTH100 (a link keeps its name)
    root = Path(os.path.commonpath([path.parent for path in paths]))
    return [path.relative_to(root).as_posix() for path in paths], root


def _names(parts: Sequence[Detections]) -> dict[int, str]:
    names: dict[int, str] = {}
    for of_part in {id(found.names): found.names for found in parts}.values():
        for class_id, name in of_part.items():
            if names.setdefault(class_id, name) != name:
                raise UsageError(f"class {class_id} is called both {names[class_id]!r} and {name!r} in the results")
    return names


def _coverage(parts: Sequence[Detections], names: Mapping[int, str]) -> Coverage:
    """Return what was looked for in all of the images."""
    searches = {found.search for found in parts if found.search is not None}
    if not searches:
        return Coverage()
    coverage = Coverage(conf=max(search.conf for search in searches), floor=max(search.floor for search in searches))
    limited = [frozenset(search.classes) for search in searches if search.classes is not None]
    if not limited:
        return coverage
    return replace(coverage, searched=searched_classes(frozenset.intersection(*limited), names))
