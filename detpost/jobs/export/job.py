"""Write a run in another tool's format. The records are streamed: once for a survey, and again to write."""

import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

import numpy as np

from detpost.core.files import real_path
from detpost.core.keys import key_problem
from detpost.core.keywords import public
from detpost.core.record import Record
from detpost.core.region import RegionLike
from detpost.core.text import counted, first_few, html_table
from detpost.data.coverage import Gap
from detpost.data.dataset import Dataset
from detpost.data.filter import Filter, filter_for
from detpost.data.source_times import SourceTimes
from detpost.errors import UsageError, log, suggestion
from detpost.formats.load import Names, Source, load
from detpost.formats.table import Format, names_taking, writable
from detpost.formats.writing import PROPERTIES, UNTRACKED, WriteRequest
from detpost.jobs.export.image_copies import LabelledImages, files_to_copy, save_labels
from detpost.jobs.export.shape_choice import choose_shapes, keypoint_count
from detpost.jobs.export.survey import Survey, passing_boxes, take_survey
from detpost.runs.gaps_note import MARK, NOTE_FILE, GapsNote
from detpost.runs.output_file import save_output
from detpost.runs.run import HEADER, IMAGES, RECORDS, REPORT
from detpost.settings import Classes, Conf, PathLike, optional_path


@dataclass(frozen=True)
class Exported:
    """What `export` wrote.

    Attributes:
        path: The file or folder.
        images: The number of images in it.
        boxes: The number of boxes in it.
        failed: The number of images that failed in the run, or whose labels were left out or may lack boxes.
        complete: Whether there are none such, and the run is finished.
    """

    path: Path
    images: int
    boxes: int
    failed: int
    complete: bool = True
    _given_path: Path | None = field(default=None, repr=False, compare=False)  # for messages

    def __str__(self) -> str:
        path = self._given_path or self.path
        return f"exported {counted(self.boxes, 'box', 'boxes')} of {counted(self.images, 'image')} to {path}"

    def _repr_html_(self) -> str:
        return html_table([str(self)], [])


@public
def export(
    run: Source,
    to: str,
    out: PathLike,
    *,
    conf: Conf = None,
    classes: Classes = None,
    region: RegionLike | None = None,
    truth: PathLike | None = None,
    dataset: bool = False,
    scores: bool = False,
    overwrite: bool = False,
    images: PathLike | None = None,
    names: Names = None,
    box_format: str | None = None,
    shapes: bool = False,
    polygons: bool = False,
    copy_images: bool = False,
    image_url: str | None = None,
) -> Exported:
    """Write a run, or anything else that detpost reads, to a file or folder in the format that `to` names."""
    given = {"truth": truth, "dataset": dataset, "scores": scores, "shapes": shapes}
    given |= {"polygons": polygons, "copy-images": copy_images, "image-url": image_url is not None}
    options = [option for option, value in given.items() if value]
    target = _target_format(str(to).lower(), options)
    states_absence = target.states_absence(options)
    out, truth, images = Path(out), optional_path(truth), optional_path(images)

    source = load(run, images=images, names=names, box_format=box_format)
    if target.needs_ids and truth is None and not source.has_ids:
        log.warning(
            "%s has only class names, so ids follow the alphabet; pass --names for the model's own", source.path
        )
    box_filter = filter_for(
        source, {"conf": conf, "classes": classes, "region": region}, strict=states_absence, needs_classes=True
    )
    survey = take_survey(source, box_filter, states_absence, target.undoes_tracking(options))
    _protect_inputs(source, survey, out, target, [path for path in (truth, images) if path is not None])
    _explain_limits(source, box_filter)
    if target.needs_sizes or dataset:
        _require_sizes(source, survey)

    image_files = files_to_copy(source, survey) if copy_images else {}

    kinds = choose_shapes(source, survey, target, shapes, polygons)
    times = SourceTimes(source) if target.lists_times else None
    records = _RecordStream(source, survey, box_filter, kinds, target.lists_failed, times)
    gaps = survey.gaps_note(source, target, box_filter)
    request = WriteRequest(
        records,
        sorted(survey.positions, key=lambda key: (key[0], key[1] or 0)),
        survey.sizes,
        survey.names,
        box_filter.classes,
        survey.box_counts,
        scores,
        dataset,
        truth,
        kinds,
        keypoint_count(source, survey) if "keypoints" in kinds else 0,
        has_tracks=source.has_tracks,
        polygons=polygons,
        image_url=image_url,
        folder_name=source.source_root.resolve().name if source.source_root else "",
        has_scores=source.coverage.has_scores,
        skeletons=source.skeletons,
        properties=survey.properties,
        attribute_names=survey.attribute_names,
        gaps_note=gaps.to_text(),
    )
    labelled = None
    if target.images is not None:
        labelled = LabelledImages(source, target.images, request.stems, survey.sizes, image_files)
    _write(target, request, gaps, out, labelled, overwrite)
    survey.report(target.lists_failed)
    failed = len(survey.left_out) + (len(survey.partial) if states_absence else 0)
    complete = source.coverage.finished and not failed
    boxes = records.boxes - request.losses[UNTRACKED]
    return Exported(out.absolute(), records.images, boxes, failed, complete, out)


def _target_format(name: str, options: Collection[str]) -> Format:
    formats = writable()
    if name not in formats:
        raise UsageError(f"--to must be one of {', '.join(formats)}, not {name!r}{suggestion(name, formats)}")
    for option in options:
        if name not in names_taking(option):
            raise UsageError(f"--{option} goes with --to {' or '.join(names_taking(option))}, and not with {name}")
    return formats[name]


def _write(
    target: Format, request: WriteRequest, gaps: GapsNote, out: Path, images: LabelledImages | None, overwrite: bool
) -> None:
    assert target.write is not None
    content = target.write(request)
    is_folder = target.folder is not None
    if target.per_video:
        is_folder = _is_folder_of_videos(request, out)
        if is_folder:
            content = ((name, "".join(pieces)) for name, pieces in content)
        else:
            content = (piece for _, pieces in content for piece in pieces)
    if not is_folder:
        if target.drops_untracked and request.has_tracks:  # for its track numbers, it proves no absence anyway
            gaps = replace(gaps, tracks_only=False, doubted=False)
        save_output(out, _checked_for_note(content, gaps, target), overwrite=overwrite)
    else:
        note = [(NOTE_FILE, f"{request.gaps_note}\n")] if request.gaps_note else []
        save_labels(out, chain(note, content), images, overwrite)
    kept = set(PROPERTIES if request.dataset else target.keeps)
    if "keypoints" not in request.shapes:  # they are reported as left out
        kept.add("hidden")
    request.losses.update({loss: request.properties[name] for name, loss in PROPERTIES.items() if name not in kept})
    for loss, count in request.losses.items():
        if count:
            log.warning("%s %s", counted(count, "object"), loss)


def _is_folder_of_videos(request: WriteRequest, out: Path) -> bool:
    videos = len({image for image, frame in request.keys if frame is not None})
    if videos > 1 and out.suffix.lower() == ".txt":
        raise UsageError(f"there are {videos:,} videos, and each needs a file of its own; give --out a folder")
    return videos > 1 or out.is_dir()


def _checked_for_note(pieces: Iterable[str], gaps: GapsNote, target: Format) -> Iterator[str]:
    """Pass a file's text on, and refuse it if it hides that the run lacks boxes: it could pass a gate as if whole."""
    has_note = False
    for piece in pieces:
        has_note = has_note or MARK in piece
        yield piece
    if has_note:
        return
    if gaps.unfinished:
        problem = f"the run is unfinished, and this {target.title} file has no place to say so"
        raise UsageError(f"{problem}; repeat its command to finish it", code=Gap.UNFINISHED)
    if gaps.cut_off or gaps.invalid:
        titles = first_few([*gaps.cut_off, *gaps.invalid])
        problem = f"boxes of {titles} were cut off or not finite, and this {target.title} file has no place to say so"
        raise UsageError(f"{problem}; detect with a higher --max-det, or raise --conf", code=Gap.CUT_OFF)
    if target.per_video and gaps.to_text():  # read back, it would have a record of every frame
        problem = f"one {target.title} file has no place to say what these results lack ({gaps.to_text()[:80]})"
        raise UsageError(f"{problem}; give --out a folder that exists", code=Gap.NOT_SEARCHED)


@dataclass
class _RecordStream:
    """Gives a writer the records with the boxes and shapes that were chosen, and counts them."""

    source: Dataset
    survey: Survey
    box_filter: Filter
    shapes: Collection[str]
    with_failed: bool
    times: SourceTimes | None  # for records that lack theirs
    images: int = 0
    boxes: int = 0

    def __call__(
        self, titles: Collection[str] | None = None, class_ids: Collection[int] | None = None
    ) -> Iterator[Record]:
        for position, record in enumerate(self.source):
            is_last_of_image = self.survey.positions.get((record.image, record.frame)) == position
            if not is_last_of_image or (titles is not None and record.title not in titles):
                continue
            if record.title in self.survey.left_out:
                if self.with_failed:
                    yield Record(record.image, error=self.survey.left_out[record.title].message, frame=record.frame)
                continue
            found = passing_boxes(self.source, record, self.box_filter, self.survey.undoes_tracking)
            if class_ids is not None:
                found = found[np.isin(found.class_ids, list(class_ids))]
            if self.times is not None and record.taken is None:
                record = replace(record, taken=self.times.taken(record.image, record.time))
            self.images += 1
            self.boxes += len(found)
            yield replace(record, detections=found.without_shapes(keep=self.shapes))


def _explain_limits(source: Dataset, box_filter: Filter) -> None:
    """Say what a lowered threshold cannot bring back."""
    if box_filter.lowest is None:
        return
    recorded = box_filter.recorded
    lowered = []
    for class_id in (-1, *box_filter.by_class, *recorded.by_class):  # -1 stands for any other class
        asked = box_filter.by_class.get(class_id, box_filter.conf)
        original = recorded.by_class.get(class_id, recorded.conf)
        if asked is not None and original is not None and asked < original:
            lowered.append(original)
    if lowered and source.further_are_detections:
        log.warning(
            "a box's further labels were recorded only above %g; detect with a lower --conf for more", max(lowered)
        )
    if recorded.floor is None:
        log.info("these records do not tell their floor, so boxes just above --conf may not have been recorded")


def _require_sizes(source: Dataset, survey: Survey) -> None:
    unsized = [title for title, size in survey.sizes.items() if not all(size)]
    if unsized:
        raise UsageError(f"{source.path} does not tell the size of {first_few(unsized)}; pass their folder as --images")


def _protect_inputs(source: Dataset, survey: Survey, out: Path, target: Format, other_inputs: list[Path]) -> None:
    """Refuse to replace the run, its images or the ground truth."""
    path = source.path if source.run is None else source.run.path
    files = [path, *filter(os.path.isfile, other_inputs)]
    if source.header:
        files += [path.parent / name for name in (HEADER, RECORDS, REPORT)]
    resolved = real_path(out)
    is_input = any(resolved == file.resolve() for file in files)
    if source.header:
        is_input |= resolved.is_relative_to((path.parent / IMAGES).resolve())
    if path.is_dir():  # it has a file for each image
        is_input |= out.is_file() and resolved.is_relative_to(path.resolve())
        is_input |= target.folder is not None and path.resolve().is_relative_to(resolved / target.folder)
    if out.is_file() and not is_input:
        root = source.source_root or path.parent
        files += [root / image for image, _ in survey.positions if key_problem(root, image) is None]
        if source.source_root is None:  # another tool's keys may be paths of their own
            files += [Path(image) for image, _ in survey.positions if image.startswith("/")]
        is_input = any(os.path.exists(file) and out.samefile(file) for file in files)  # noqa: PTH110 (never raises)
    if is_input:
        raise UsageError(f"{out} belongs to the run, its images or --truth; choose another --out")
