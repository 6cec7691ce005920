"""Load results or ground truth of any format."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from enum import Enum, auto
from pathlib import Path
from typing import TypeAlias, TypedDict

from detpost.core.detections import Detections
from detpost.core.labels import names_from_value
from detpost.core.record import Record
from detpost.core.suffixes import is_image, is_video
from detpost.core.text import counted
from detpost.data.class_names import with_ids_from_zero, with_names
from detpost.data.dataset import Dataset
from detpost.data.result_files import ResultFiles
from detpost.data.shape_columns import as_labelled_geometry, with_shape_columns
from detpost.errors import FormatError, UsageError, log, warn
from detpost.formats import memory
from detpost.formats.reading import NEEDS_HEADER, ReadRequest, several_sets
from detpost.formats.run import has_gaps_beyond_report, in_memory, is_report_of_run
from detpost.formats.stated_gaps import note_place, with_stated_gaps
from detpost.formats.table import FORMATS, Format, one_of
from detpost.runs.layout import EXPORTED
from detpost.runs.run import Run, path_of
from detpost.settings import BOX_FORMATS, PathLike, optional_path
from detpost.shapes.table import SHAPES

Names: TypeAlias = PathLike | Sequence[str] | None  # a file, the name of a shipped list, or the names


Source: TypeAlias = Run | PathLike | memory.InMemory


class LoadOptions(TypedDict, total=False):
    images: PathLike | None
    names: Names
    box_format: str | None


class Role(Enum):
    """What a dataset is loaded for. Every format works in every role."""

    # To be listed, counted, drawn or exported: in pixels, and keyed by the images' files.
    # A run stays a stream, and so does any other stream whose records need no change.
    SOURCE = auto()
    # To be compared or scored: in memory and sorted by key. The other side may supply the sizes that it lacks.
    # Here and in ground truth, a model's results are taken as it gave them, before any tracking.
    RESULTS = auto()
    # In memory and in the file's order, which decides between equal scores. Of a run, the listed boxes count.
    GROUND_TRUTH = auto()


def source_name(source: Source) -> Path:
    """Return the path by which messages name a source."""
    return memory.PATH if isinstance(source, Mapping) else path_of(source)


def load(
    source: Source,
    role: Role = Role.SOURCE,
    *,
    images: Path | None = None,
    names: Names = None,
    box_format: str | None = None,
    shapes: Collection[str] = tuple(SHAPES),
    needs_pixels: bool = True,
) -> Dataset:
    """Recognise a file or folder by its content, and read it.

    `images` is the images' folder or a COCO annotation file. Kinds of shape that are not in `shapes` may be left out.
    Without `needs_pixels`, a source that names its images' files may keep boxes that are fractions of them.
    """
    if box_format is not None and box_format not in BOX_FORMATS:
        raise UsageError(f"--box-format must be one of {', '.join(BOX_FORMATS)}, not {box_format!r}")
    if images is not None and not images.exists():
        raise UsageError(f"--images: there is no folder or file {images}")
    folder = images if images is not None and images.is_dir() else None
    annotation_file = None if folder else images
    path = source_name(source)
    is_report = is_report_of_run(path)
    if is_report and (role is Role.SOURCE or has_gaps_beyond_report(path.parent)):
        path = path.parent  # the text alone does not tell where detpost looked
    if isinstance(source, Mapping):
        dataset = replace(memory.read(source), is_ground_truth=role is Role.GROUND_TRUTH)
    else:
        dataset = _read(ReadRequest(path, role is Role.GROUND_TRUTH, shapes, box_format, annotation_file))
    if is_report:
        dataset = replace(dataset, coverage=replace(dataset.coverage, hides_limits=False))
    if folder is None:
        folder = dataset.source_root if dataset.run is None else dataset.run.source_root
    dataset = replace(dataset, source_root=folder, stated_root=dataset.source_root)

    if role is Role.SOURCE and dataset.run is not None:
        _check_streamed_run(dataset, images, None if is_report else names)
        warn_of_unused_options([dataset], names, box_format)
        return dataset
    if not needs_pixels and _has_fractions_of_named_files(dataset):
        dataset, images = replace(dataset, fractions=False), None
    return _for_role(dataset, role, images, names, box_format)


def _has_fractions_of_named_files(dataset: Dataset) -> bool:
    return dataset.fractions and all(is_image(record.image) or is_video(record.image) for record in dataset)


def _for_role(dataset: Dataset, role: Role, images: Path | None, names: Names, box_format: str | None) -> Dataset:
    """Bring a dataset into the form that its role needs."""
    dataset = _as_ground_truth(dataset, images) if role is Role.GROUND_TRUTH else _as_results(dataset, images)
    if role is Role.RESULTS:
        records = map(Record.as_detected, dataset) if dataset.coverage.has_scores else dataset
        dataset = replace(dataset, records=list(records))
    if names is not None:
        named = with_names(dataset, _class_names(names))
        if named is not dataset:
            dataset = replace(named, used_options=named.used_options | {"--names"})
    if role is Role.SOURCE:
        warn_of_unused_options([dataset], names, box_format)
        dataset = _as_source(dataset)
    return with_stated_gaps(dataset)


def warn_of_unused_options(datasets: Sequence[Dataset], names: Names, box_format: str | None) -> None:
    """Warn of an option that none of a command's datasets needed. `load` does so itself for a lone source."""
    paths = " and ".join(str(dataset.path) for dataset in datasets)
    used = {option for dataset in datasets for option in dataset.used_options}
    if names is not None and "--names" not in used:
        log.warning("--names is not used, since the classes of %s have their own names and ids", paths)
    if box_format is not None and "--box-format" not in used:
        log.warning("--box-format is not used, since the format of %s fixes what the numbers mean", paths)


def load_with(source: Run | PathLike, options: LoadOptions, needs_pixels: bool = True) -> Dataset:
    """Load a source with the keywords that a command was given."""
    images = optional_path(options.get("images"))
    names, box_format = options.get("names"), options.get("box_format")
    return load(source, images=images, names=names, box_format=box_format, needs_pixels=needs_pixels)


def _read(request: ReadRequest) -> Dataset:
    for row in FORMATS:
        files = row.sniff(request)
        if files:
            break
    else:
        raise FormatError(_why_unknown(request))
    dataset = row.read(request, files)
    if row.is_document and request.is_folder:
        _check_other_documents(request, row, files)
    for guess in request.guesses:
        warn(guess)
    if dataset.run is None:
        has_many_files = row.folder is not None or row.per_video or row.is_index
        dataset = replace(dataset, gaps_file=note_place(request.path) if has_many_files else files[0])
    if row.images and dataset.source_root is None and (request.path / EXPORTED).is_file():
        copies = request.path / row.images  # where --copy-images puts them
        dataset = replace(dataset, source_root=copies if copies.is_dir() else None)
    coverage = replace(dataset.coverage, guesses=tuple(request.guesses))
    if coverage.sources is None:
        coverage = replace(coverage, files=ResultFiles(files if dataset.run is None else [dataset.run.path]))
    return replace(dataset, coverage=coverage, notes=request.notes.to_lines(), is_ground_truth=request.is_ground_truth)


def _check_other_documents(request: ReadRequest, chosen: Format, files: Sequence[Path]) -> None:
    """Note a folder's XML and JSON files that were not read, and refuse ground truth that is ambiguous."""
    unread = sorted(set(request.documents) - set(files))
    if unread and request.is_ground_truth:
        for row in FORMATS:
            rivals = row.sniff(request) if row.is_document and row is not chosen else []
            if rivals:
                raise several_sets(request.path, [f"{files[0]} ({chosen.title})", f"{rivals[0]} ({row.title})"])
    reason = "in no known format" if request.is_ground_truth else f"not {chosen.title}"
    for file in unread:
        request.notes.add("file", f"{reason}, left out", file)


def _why_unknown(request: ReadRequest) -> str:
    path, head = request.path, request.head
    expected = one_of([row.title for row in FORMATS])
    if request.is_folder:
        return f"{path} is no run folder and holds no labels or results; name the file itself. Expected {expected}"
    if not head:
        return f"{path} is empty; expected {expected}"
    if path.suffix.lower() in (".csv", ".tsv"):
        first_line = head.partition("\n")[0][:80]
        return f"{path}: found no columns of a box in {first_line!r}; {NEEDS_HEADER}"
    if re.match(r"\d+(\s+[-.\de]+){4}", head):
        return f"{path} looks like one image's YOLO labels; name the folder that holds them"
    if re.match(r".+([ ,;\t]+-?[.\d]+){4}", head[:500]):
        return f"{path} has no header: {NEEDS_HEADER}; for a file an image, name their folder"
    return f"{path} is in no known format; expected {expected}"


def _class_names(names: PathLike | Sequence[str]) -> dict[int, str]:
    if not isinstance(names, str | os.PathLike):
        return dict(enumerate(names_from_value(names)))
    from detpost.model.catalog import find_names

    return dict(enumerate(find_names(names)))


def _check_streamed_run(dataset: Dataset, images: Path | None, names: Names) -> None:
    if names is not None:
        raise UsageError(f"--names is for other tools' files, and {dataset.path} is a run; detect with --names")
    if images is not None and dataset.header and not dataset.info.sources.root:
        first = next(iter(dataset), None)
        if first is not None and first.frame is None and not Path(first.image).suffix:
            log.warning("%s is keyed by its tensor files, not by images; repeat `post` with --images", dataset.path)


def _as_results(dataset: Dataset, images: Path | None) -> Dataset:
    for note in dataset.notes:
        log.warning("%s", note)
    if dataset.run is not None:
        dataset = in_memory(dataset)
    elif not dataset.is_sorted_stream:
        dataset = with_shape_columns(replace(dataset, records=sorted(dataset, key=lambda record: record.key)))
    if images is None and dataset.fractions:
        images = dataset.source_root
    if images is None or all(record.width or record.error is not None for record in dataset):
        return dataset
    from detpost.formats.image_files import with_sizes  # loads the image libraries, which a run does not need

    return with_sizes(dataset, images)


def _as_source(dataset: Dataset) -> Dataset:
    from detpost.formats.image_files import keyed_by_files

    if dataset.fractions:
        raise UsageError(f"{dataset.path} holds fractions of each image; pass --images FOLDER")
    if dataset.has_outlines:
        log.warning(
            "%s has polygons, which are left out since its images' sizes are unknown; see --images", dataset.path
        )
    if dataset.source_root is not None:
        dataset = keyed_by_files(dataset, dataset.source_root)
    return with_ids_from_zero(dataset)


def _as_ground_truth(dataset: Dataset, images: Path | None) -> Dataset:
    from detpost.formats.image_files import find_image_folder, ground_truth_in_pixels

    if dataset.run is not None:
        dataset = in_memory(dataset)
    notes = list(dataset.notes)
    recorded = list(dataset)
    records = [record for record in recorded if record.error is None]
    failed = len(recorded) - len(records)
    if failed:
        notes.append(f"{dataset.path} has no boxes for {counted(failed, 'image')} that failed, left out")
    if dataset.coverage.has_scores:
        notes.append(f"{dataset.path} holds a model's results; its listed boxes are taken for the ground truth")
        records = [_listed_boxes(record.as_detected(), dataset.further_are_detections) for record in records]
    coverage = replace(dataset.coverage, drops_failed=failed > 0)
    dataset = replace(dataset, records=records, coverage=coverage, notes=tuple(notes))
    dataset = replace(dataset, source_root=dataset.source_root or find_image_folder(dataset))
    images = images or dataset.source_root
    return ground_truth_in_pixels(dataset, images) if images and dataset.fractions else dataset


def _listed_boxes(record: Record, further_are_detections: bool) -> Record:
    found = record.detections.flattened() if further_are_detections else record.detections
    found = replace(found, top_classes=found.top_classes[:, :1], top_scores=found.top_scores[:, :1])
    return replace(record, detections=as_labelled_geometry(found), below=Detections.empty())
