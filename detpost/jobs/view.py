"""`detpost view`"""

from pathlib import Path
from typing import Unpack

from detpost.core.keywords import public
from detpost.data.dataset import Dataset
from detpost.data.filter import FilterOptions, filter_for
from detpost.data.recorded_images import images_folder
from detpost.formats.load import LoadOptions, load_with
from detpost.jobs.progress import Progress
from detpost.runs.run import Run
from detpost.settings import MAX_PIXELS, PathLike, check_count, optional_path
from detpost.viewer.folder import INDEX, page_path
from detpost.viewer.run_view import results_file, run_page
from detpost.viewer.write import Gallery, write_gallery


class ViewOptions(FilterOptions, LoadOptions, total=False):
    out: PathLike | None
    portable: bool
    max_pixels: int | None
    progress: Progress | None


@public
def view(run: Run | PathLike, **options: Unpack[ViewOptions]) -> Gallery:
    """Write a run's gallery: the page `out`, by default RUN/index.html, and a folder of previews beside it."""
    check_count("max_pixels", options.get("max_pixels"))
    portable = options.get("portable", False)
    dataset = load_with(run, options)
    box_filter = filter_for(dataset, options, needs_classes=True)
    out = optional_path(options.get("out"))
    path = _default_page(dataset) if out is None else page_path(out, "--out")
    root = images_folder(dataset)
    page = run_page(dataset, box_filter, root, path.stem if portable else _title(dataset), portable)
    return write_gallery(page, path, portable, options.get("max_pixels") or MAX_PIXELS, options.get("progress"))


def _default_page(dataset: Dataset) -> Path:
    if dataset.header:
        return dataset.path / INDEX if dataset.path.is_dir() else dataset.path.with_name(INDEX)
    results = results_file(dataset).absolute()
    return results.with_name(f"{results.stem}.html")


def _title(dataset: Dataset) -> str:
    path = dataset.path.resolve()
    return f"{path.parent.name}/{path.name}" if path.name.isdigit() else path.name
