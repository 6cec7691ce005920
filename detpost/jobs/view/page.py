"""The gallery's data. The page holds what the filters need; boxes and shapes lie in files that load when seen."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from detpost.core.detections import Detections
from detpost.core.record import Record
from detpost.core.text import escape
from detpost.drawing.colors import class_color
from detpost.jobs.view.previews import Preview
from detpost.pages.build import build_page, shorten
from detpost.pages.shapes import shape_paths
from detpost.runs.gallery import GalleryFolder, name_for

PER_FILE = 24  # images whose boxes share a file
_FORM = 1  # of those files; a new number makes builds write them again


class Page:
    def __init__(self, folder: GalleryFolder, root: Path, names: Mapping[int, str]) -> None:
        self._folder, self._root, self._names = folder, root, dict(names)
        self._images: list[tuple[tuple[str, float], dict[str, Any]]] = []
        self._files: list[str | None] = []

    def add(self, batch: Sequence[tuple[Record, Preview]]) -> None:
        """Add up to PER_FILE images, with all the boxes that the slider can reach."""
        parts = [(record.detections, record.below) for record, _ in batch]
        for place, ((record, preview), both) in enumerate(zip(batch, parts, strict=True)):
            for found in both:
                self._names |= {class_id: found.label(class_id) for class_id in found.names.keys() - self._names.keys()}
            row = {
                "title": escape(record.title),
                "frame": record.frame,
                "time": record.time,
                "error": record.error and shorten(record.error, 400),
                "size": all(preview.size_wh) and preview.size_wh,
                "preview": preview.name,
                "large": preview.large,
                "problem": preview.problem,
                "capped": record.detections.capped,
                "at": [len(self._files), place],
                "listed": len(record.detections),
                "ids": [class_id for found in both for class_id in found.class_ids.tolist()],
                "scores": [score for found in both for score in found.scores.tolist()],
            }
            if row["title"] != record.image:
                row["path"] = _quoted(record.image)
            kept = {key: value for key, value in row.items() if value is not None and value is not False}
            self._images.append((record.key, kept))
        self._files.append(self._saved_geometry(parts) if any(len(found) for both in parts for found in both) else None)

    def _saved_geometry(self, parts: Sequence[tuple[Detections, Detections]]) -> str:
        name = name_for(_FORM, [list(map(_facts, both)) for both in parts])
        if not self._folder.keep(f"{name}.js"):
            boxes = [[_box(found, row) for found in both for row in range(len(found))] for both in parts]
            self._folder.write(f"{name}.js", f'arrived("{name}",{json.dumps(boxes, separators=(",", ":"))})'.encode())
        return name

    def text(self, title: str, facts: Mapping[str, Any]) -> str:
        images = [row for _, row in sorted(self._images, key=lambda pair: pair[0])]
        used = sorted({class_id for row in images for class_id in row["ids"]})
        home, root = self._folder.page.parent.resolve(), self._root.resolve()
        places = [root.as_uri()]
        with suppress(ValueError):  # another drive
            places.insert(0, _quoted(Path(os.path.relpath(root, home)).as_posix()))
        data = {
            "title": shorten(title),
            "images": images,
            "classes": [
                [class_id, shorten(self._names.get(class_id, str(class_id)), 80), bytes(class_color(class_id)).hex()]
                for class_id in used
            ],
            "folder": _quoted(self._folder.path.name),
            "files": self._files,
            "places": [f"{place.removesuffix('/')}/" for place in places],
            "root": _quoted(f"{self._root.absolute().as_posix().removesuffix('/')}/"),
        }
        return build_page(__package__, "page", title, data | dict(facts), loads_files=True)


def _quoted(path: str) -> str:
    """Return a path's own bytes, as in an address."""
    try:
        return quote(os.fsencode(path))
    except UnicodeError:  # no file has this name
        return quote(escape(path))


def _facts(found: Detections) -> list[Any]:
    arrays = found.boxes, found.keypoints, found.rotated
    masks = found.masks and (found.masks.size_wh, found.masks.counts.tolist())
    return [masks or None, *(None if own is None else own.tolist() for own in arrays)]


def _box(found: Detections, row: int) -> list[Any]:
    masks = None if found.masks is None else found.masks[row : row + 1]
    points = (None if own is None else own[row] for own in (found.keypoints, found.rotated))
    return [np.round(found.boxes[row].astype(float), 1).tolist(), shape_paths(masks, *points)]
