"""Write a page: as a gallery with every image in a folder beside it, or as one file that embeds some of them."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from math import inf
from pathlib import Path
from typing import Any
from urllib.parse import quote

from detpost.core.files import real_path
from detpost.core.iterators import in_batches
from detpost.core.local_paths import SharedNames, hide_local_paths
from detpost.core.record import title_of
from detpost.core.text import counted, escape
from detpost.drawing.colors import class_color
from detpost.errors import log
from detpost.settings import MAX_PIXELS
from detpost.shapes.table import svg_paths
from detpost.viewer.document import packed, page_text
from detpost.viewer.folder import GalleryFolder, name_for, open_gallery
from detpost.viewer.model import ImageResults, Mark, Page, Panel, Report, shorten
from detpost.viewer.previews import EmbeddedStore, FolderStore, Preview, Previews
from detpost.viewer.sources import SourceFile

MOST_EMBEDDED = 90  # images of a single file
_EMBEDDED_BYTES = 2_600_000  # of all of them
_MOST_BYTES_AN_IMAGE = 120_000
_SHAPE_BYTES = 3_600_000  # of all their masks, keypoints and rotated boxes, before those are compressed
_PER_CHUNK = 32  # images whose boxes load together
_MOST_NAMED = 5  # of the sources that cannot be shown
_LONGEST_SENTENCE = 600
_LARGEST_PROBE = 200_000_000  # bytes; to learn that a file is there, the page has to read it
_UNQUOTED = "/!*'()"  # as in the page's encodeURIComponent, so that a file has one spelling


@dataclass(frozen=True)
class Gallery:
    """A gallery that was written.

    Attributes:
        path: The page.
        images: The number of images and frames on it.
        missing: How many have a source that has changed or could not be read, not counting the run's own failures.
    """

    path: Path
    images: int
    missing: int


def single_file(page: Page) -> str:
    """Return a page for sharing that lists every result, and embeds the images of the highest priority."""
    quotas = _quotas(page.panels)
    count = max(1, sum(quotas))
    store = EmbeddedStore(min(_MOST_BYTES_AN_IMAGE, _EMBEDDED_BYTES // count))
    writer = _Writer(page, None, is_shared=True, shape_bytes=_SHAPE_BYTES / count)
    embedded_keys = set()

    def is_wanted(quota: int, entry: ImageResults) -> bool:
        """An image that an earlier panel has embedded costs nothing more."""
        if entry.priority is not None and entry.priority < quota:
            embedded_keys.add(entry.named.key)
        return entry.named.key in embedded_keys

    for panel, quota in zip(page.panels, quotas, strict=True):
        previews = Previews(store, panel.finder, MAX_PIXELS, True, partial(is_wanted, quota))
        with closing(previews.of(panel.entries)) as results:
            writer.add_panel(panel, results)
    return writer.text({"embedded": dict(sorted(store.urls.items()))})


def write_gallery(
    page: Page,
    path: Path,
    portable: bool,
    max_pixels: int = MAX_PIXELS,
    progress: Callable[..., Iterable[Any]] | None = None,
) -> Gallery:
    """Write the page at `path`, and its folder. A portable gallery is meant for sharing."""
    with open_gallery(path) as folder:
        if portable and folder.has_images():  # which would all be removed, as when their disk is not mounted
            for panel in page.panels:
                panel.finder.require_some_source()
        writer = _Writer(page, folder, is_shared=portable)
        for panel in page.panels:
            with closing(Previews(FolderStore(folder), panel.finder, max_pixels, portable).of(panel.entries)) as made:
                writer.add_panel(panel, made if progress is None else progress(made, total=panel.count))
        folder.finish(writer.text({"folder": _quoted(folder.name)}))
    _warn_of_problems(writer.problems)
    count = len(writer.panels[0]["images"])
    log.info("saved %s with %s; open it in a browser", path, counted(count, "image"))
    return Gallery(folder.page, count, len(writer.problems))


def _quotas(panels: Sequence[Panel]) -> list[int]:
    """Share out the embedded images. What a small panel does not need goes to the others."""
    quotas = [0] * len(panels)
    waiting = sorted(range(len(panels)), key=lambda index: panels[index].count / panels[index].share)
    for place, index in enumerate(waiting):
        shares = sum(panels[other].share for other in waiting[place:])
        quotas[index] = min(panels[index].count, (MOST_EMBEDDED - sum(quotas)) * panels[index].share // shares)
    return quotas


def _warn_of_problems(problems: Mapping[str, str]) -> None:
    for title, problem in list(problems.items())[:_MOST_NAMED]:
        log.warning("%s: %s", title, problem)
    if len(problems) > _MOST_NAMED:
        log.warning("and %s, which the page marks", counted(len(problems) - _MOST_NAMED, "more", "more"))
    if problems:
        log.warning("%s could not be shown; --images names their folder", counted(len(problems), "image"))


class _Writer:
    """Collects a page's data. What the filters need is in the page; boxes and shapes are in chunks that load when seen.

    Without a `folder`, the chunks are in the page too.
    """

    def __init__(self, page: Page, folder: GalleryFolder | None, is_shared: bool, shape_bytes: float = inf) -> None:
        self.panels: list[dict[str, Any]] = []
        self.problems: dict[str, str] = {}
        self._page = page
        self._probes: dict[Path, str] = {}  # for each root, the key of a file by which the page can find it
        self._folder = folder
        self._is_shared = is_shared
        self._shape_bytes = shape_bytes  # of one image
        self._roots = list(dict.fromkeys(root for panel in page.panels for root in panel.finder.folders))
        self._shared_names = SharedNames(self._roots)

    def add_panel(self, panel: Panel, results: Iterable[tuple[ImageResults, Preview]]) -> None:
        columns: dict[str, list[float]] = {name: [] for name in ("kinds", "classes", "scores", *panel.columns)}
        rows, sort_keys, chunks = [], [], []
        drawn_classes: set[int] = set()
        for batch in in_batches(results, _PER_CHUNK):
            geometry = []
            for entry, preview in batch:
                for item in entry.items:
                    values = item.kind, item.class_id, item.score, *item.values
                    for column, value in zip(columns.values(), values, strict=True):
                        column.append(value)
                    drawn_classes.update(_classes_of(item.marks))
                drawn, lacks_shapes = self._geometry(entry, preview)
                geometry.append(drawn)
                rows.append(self._row(panel, entry, preview, lacks_shapes))
                self._consider_as_probe(preview.source)
                sort_keys.append((_natural_key(entry.named.image), entry.named.key))
            chunks.append(self._chunk(geometry) if any(geometry) else None)
        self.panels.append(
            {
                "view": panel.view,
                "title": panel.title,
                "run": panel.run,
                "kinds": panel.kinds,
                "classes": [_class_row(class_id, panel.names) for class_id in sorted(drawn_classes)],
                "images": rows,
                "perChunk": _PER_CHUNK,
                "chunks": chunks,
                "columns": packed(columns | {"byName": sorted(range(len(rows)), key=sort_keys.__getitem__)}),
                "settings": panel.settings,
            }
        )

    def text(self, places: Mapping[str, Any]) -> str:
        report = self._page.report.without_paths(self._roots) if self._is_shared else self._page.report
        data = {"report": _report_data(report), "panels": self.panels, "roots": self._root_data(), **places}
        title = shorten(f"{report.headline.text} · detpost {report.command}")
        return page_text(title, data, loads_files=self._folder is not None)

    def _row(self, panel: Panel, entry: ImageResults, preview: Preview, lacks_shapes: bool) -> dict[str, Any]:
        record, source = entry.named, preview.source
        name, key = record.image, record.image if source is None else source.key
        if self._is_shared:
            name, key = map(self._shared_names.name_of, (name, key))
        title = escape(title_of(name, record.frame))
        if preview.problem is not None:
            self.problems[record.title] = preview.problem
        root = panel.finder.folder_of(record.image) if source is None else source.folder
        row = {
            "title": title,
            "items": len(entry.items),
            "path": None if title == key else _quoted(key),
            "root": None if root is None or self._is_shared else self._roots.index(root) or None,
            "frame": record.frame,
            "time": record.time,
            "size": preview.size_wh,
            "preview": preview.name,
            "hasCopy": preview.has_copy or None,
            "hasSource": preview.browser_shows_source or None,
            "lacksShapes": lacks_shapes or None,
            "error": self._message(entry.error),
            "problem": self._message(preview.problem),
            **entry.fields,
        }
        if source is not None and source.gap is not None:
            row["doubt"] = source.gap.message
        return {key: value for key, value in row.items() if value is not None}

    def _consider_as_probe(self, source: SourceFile | None) -> None:
        if source is None or source.folder in self._probes:
            return
        with suppress(OSError):
            if source.path.stat().st_size <= _LARGEST_PROBE:
                self._probes[source.folder] = _quoted(source.key)

    def _message(self, text: str | None) -> str | None:
        if text is None:
            return None
        if self._is_shared:
            text = hide_local_paths(text, [*self._page.local_paths, *self._roots])
        return shorten(text, 400)

    def _geometry(self, entry: ImageResults, preview: Preview) -> tuple[list[Any], bool]:
        """Return each item's marks, and whether shapes were left out, as they are of an image that is not embedded."""
        room = self._shape_bytes
        digits: int | None = 1
        if self._folder is None and preview.name is None and preview.problem is None:
            room, digits = 0, None
        lacks_shapes = False
        items = []
        for item in entry.items:
            marks = []
            for mark in item.marks:
                details = mark.details
                if mark.shapes and room > 0:
                    details = {**details, "shapes": svg_paths(mark.shapes)}
                    room -= len(str(details["shapes"]))
                elif mark.shapes:
                    lacks_shapes = True
                score = None if mark.score is None else round(mark.score, 4)
                drawn = [mark.side, mark.class_id, score, *(round(edge, digits) for edge in mark.box)]
                marks.append([*drawn, details] if details else drawn)
            items.append(marks)
        return items, lacks_shapes

    def _chunk(self, geometry: list[Any]) -> str:
        """Return the packed boxes, or the name of their file. A page on the disk can load only a script."""
        content = packed(geometry)
        if self._folder is None:
            return content
        name = name_for(content)
        if not self._folder.keep(f"{name}.js"):
            self._folder.write(f"{name}.js", f'document.currentScript.dataset.chunk="{content}"\n'.encode())
        return name

    def _root_data(self) -> list[dict[str, str | None]]:
        """Return where the page looks for the sources: at their old place, and moved together with the page."""
        if self._folder is None or self._is_shared:
            return []
        page_folder = real_path(self._folder.page.parent)
        roots = []
        for root in self._roots:
            relative = None
            with suppress(ValueError):  # on another drive
                relative = _as_folder(_quoted(Path(os.path.relpath(root.resolve(), page_folder)).as_posix()))
            url, path = root.resolve().as_uri(), _quoted(root.as_posix())
            roots.append(
                {
                    "url": _as_folder(url),
                    "relative": relative,
                    "path": _as_folder(path),
                    "probe": self._probes.get(root),
                }
            )
        return roots


def _report_data(report: Report) -> dict[str, Any]:
    def short(text: str) -> str:
        return shorten(text, _LONGEST_SENTENCE)

    return {
        "command": report.command,
        "lines": [{"text": short(text), "tone": tone} for text, tone in (report.headline, *report.lines)],
        "facts": list(map(short, report.facts)),
        "sections": [
            {"title": title, "lines": list(map(short, lines)), "tone": tone, "isPreformatted": is_preformatted}
            for title, lines, tone, is_preformatted in report.sections
            if lines
        ],
        "table": [[{"text": short(text), "tone": tone} for text, tone in row] for row in report.table],
    }


def _classes_of(marks: Sequence[Mark]) -> Iterable[int]:
    for mark in marks:
        yield mark.class_id
        for class_id, _ in mark.details.get("also", ()):
            yield class_id
        if "detectedAs" in mark.details:
            yield mark.details["detectedAs"]


def _class_row(class_id: int, names: Mapping[int, str]) -> tuple[int, str, str]:
    return class_id, shorten(names.get(class_id) or str(class_id), 80), f"#{bytes(class_color(class_id)).hex()}"


def _natural_key(name: str) -> list[Any]:
    """Sort IMG_2 before IMG_10. A number compares by its length and then its digits, so it may be of any size."""
    parts: list[Any] = re.split(r"([0-9]+)", name.casefold())
    parts[1::2] = [(len(digits.lstrip("0")), digits.lstrip("0")) for digits in parts[1::2]]
    return parts


def _as_folder(address: str) -> str:
    return address.removesuffix("/") + "/"


def _quoted(path: str) -> str:
    """Percent-encode the bytes of a path."""
    try:
        return quote(os.fsencode(path), _UNQUOTED)
    except UnicodeError:  # no file has this name
        return quote(escape(path), _UNQUOTED)
