"""Build a run's gallery."""

import os
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Unpack

from detpost.core.iterators import in_batches
from detpost.core.keywords import public
from detpost.core.text import counted
from detpost.data.dataset import Dataset
from detpost.data.filter import Filter, FilterOptions, filter_for
from detpost.data.recorded_images import images_folder, require_some_source
from detpost.errors import UsageError, log
from detpost.formats.load import Names, load
from detpost.jobs.progress import Progress, unwatched
from detpost.jobs.view.folder import open_gallery
from detpost.jobs.view.page import PER_FILE, GalleryPage
from detpost.jobs.view.previews import Previews
from detpost.pages.build import shorten
from detpost.runs.layout import LEDGER
from detpost.runs.ledger import read_ledger
from detpost.runs.records import count_records
from detpost.runs.run import Run
from detpost.settings import MAX_PIXELS, PathLike, check_count, optional_path

_PAGE = "index.html"
_MOST_NAMED = 5  # of the sources that cannot be shown


@dataclass(frozen=True)
class Gallery:
    path: Path  # of the page
    images: int  # and frames
    missing: int  # those whose source has changed or could not be read; the run's own failures are not among them


class ViewOptions(FilterOptions, total=False):
    out: PathLike | None
    portable: bool
    images: PathLike | None
    names: Names
    box_format: str | None
    max_pixels: int | None
    progress: Progress | None


@public
def view(run: Run | PathLike, **options: Unpack[ViewOptions]) -> Gallery:
    """Write a run's gallery: the page `out`, by default RUN/index.html, and a folder of thumbnails beside it."""
    check_count("max_pixels", options.get("max_pixels"))
    max_pixels = options.get("max_pixels") or MAX_PIXELS
    portable = options.get("portable", False)
    images = optional_path(options.get("images"))
    dataset = load(run, images=images, names=options.get("names"), box_format=options.get("box_format"))
    box_filter = filter_for(dataset, options)
    dataset.coverage.require_searched(box_filter.classes or (), dataset.names)
    path = _page_path(dataset, optional_path(options.get("out")))
    root = images_folder(dataset)
    if portable and os.path.lexists(path):
        require_some_source(dataset)
    title = path.stem if portable else _title(dataset)
    progress = options.get("progress") or unwatched
    count = 0
    problems: dict[str, str] = {}
    with open_gallery(path) as folder:
        page = GalleryPage(folder, root, dataset, box_filter, portable)
        levels = dataset.info.levels
        previews = Previews(folder, root, dataset.coverage, _checksums(dataset), levels, max_pixels, portable)
        with closing(previews.of(dataset)) as results:
            for batch in in_batches(progress(results, total=_record_count(dataset)), PER_FILE):
                page.add(batch)
                count += len(batch)
                problems |= {record.title: preview.problem for record, preview in batch if preview.problem}
        folder.finish(page.text(title, _texts(dataset, box_filter, len(problems)) | _limits(dataset, box_filter)))
    _warn_of_problems(problems, root)
    log.info("saved %s with %s; open it in a browser", path, counted(count, "image"))
    return Gallery(folder.page, count, len(problems))


def _page_path(dataset: Dataset, out: Path | None) -> Path:
    if out is None:
        if dataset.header:
            return dataset.path / _PAGE if dataset.path.is_dir() else dataset.path.with_name(_PAGE)
        results = _results_file(dataset).absolute()
        return results.with_name(f"{results.stem}.html")
    if out.is_dir():
        return out / _PAGE
    if out.suffix != ".html":
        raise UsageError(f"--out must end in .html, or be a folder that exists; not {out}")
    return out


def _results_file(dataset: Dataset) -> Path:
    return dataset.path if dataset.run is None else dataset.run.path


def _record_count(dataset: Dataset) -> int:
    if dataset.run is None:
        return sum(1 for _ in dataset)
    return dataset.info.records or count_records(dataset.run.path)


def _checksums(dataset: Dataset) -> dict[str, str]:
    """Return the sources' checksums. They name the previews, which then outlive a move of the sources."""
    if not dataset.header:
        return {}
    latest = {entry.key: entry.digest for entry in read_ledger(_results_file(dataset).parent / LEDGER)}
    return {key: digest for key, digest in latest.items() if digest is not None}


def _title(dataset: Dataset) -> str:
    path = dataset.path.resolve()
    return f"{path.parent.name}/{path.name}" if path.name.isdigit() else path.name


def _warn_of_problems(problems: Mapping[str, str], root: Path) -> None:
    for title, problem in list(problems.items())[:_MOST_NAMED]:
        log.warning("%s: %s", title, problem)
    if len(problems) > _MOST_NAMED:
        log.warning("and %s, which the page marks", counted(len(problems) - _MOST_NAMED, "more", "more"))
    if problems:
        log.warning(
            "%s could not be shown from %s; --images names another folder", counted(len(problems), "image"), root
        )


def _texts(dataset: Dataset, box_filter: Filter, missing: int) -> dict[str, Any]:
    """Return the facts and the warnings at the top of the page."""
    coverage = dataset.coverage
    written = datetime.fromtimestamp(_results_file(dataset).stat().st_mtime).astimezone()
    facts = [dataset.info.model.name, f"results of {written:%Y-%m-%d %H:%M}"]
    class_ids = box_filter.classes or sorted(coverage.searched or ())
    if class_ids:
        facts.append(f"only {_labels(class_ids, dataset.names)}")
    if box_filter.region is not None:
        facts.append("only inside the dashed region")
    warnings = []
    if not coverage.finished:
        warnings.append("The run is unfinished, so some of its images are not here.")
    if not coverage.lists_empty:
        warnings.append("These results leave out the images without a box, so those are not here.")
    if missing:
        warnings.append(f"{counted(missing, 'image')} could not be shown; detpost view --images names their folder.")
    return {"facts": [shorten(fact) for fact in facts if fact], "warnings": warnings, "someClasses": bool(class_ids)}


def _labels(class_ids: Iterable[int], names: Mapping[int, str]) -> str:
    return ", ".join(names.get(class_id, str(class_id)) for class_id in class_ids)


def _limits(dataset: Dataset, box_filter: Filter) -> dict[str, Any]:
    """Return the thresholds that the page starts with and can reach, and what else its filters must heed."""
    coverage, recorded = dataset.coverage, box_filter.recorded
    floor = recorded.floor or 0
    if coverage.threshold_gap(floor) is not None:  # the model's own threshold is higher
        floor = min(coverage.model_floor or 0, recorded.conf or 1)
    start = next(conf for conf in (box_filter.conf, recorded.conf, floor) if conf is not None)
    by_class = dict(box_filter.by_class)
    if box_filter.conf is None:
        by_class = {**recorded.by_class, **by_class}
    polygons = () if box_filter.region is None else box_filter.region.polygons
    return {
        "wholeVideos": coverage.video_gap() is None,
        "conf": recorded.conf,
        "recorded": list(recorded.by_class.items()),
        "floor": floor,
        "start": max(start, floor),
        "byClass": [(class_id, max(conf, floor)) for class_id, conf in by_class.items()],
        "regions": [polygon.tolist() for polygon in polygons],
    }
