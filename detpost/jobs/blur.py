"""Which boxes `draw --blur` hides, and when it cannot vouch for its output."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import groupby, islice
from math import inf
from pathlib import Path
from typing import Any

import numpy as np

from detpost.core.detections import Detections
from detpost.core.files import PARTIAL_SUFFIX
from detpost.core.local_paths import SharedNames
from detpost.core.record import Record, concatenate
from detpost.core.suffixes import is_image, is_video
from detpost.core.text import counted, first_few
from detpost.core.tracks import SAME_CLASS
from detpost.core.walk import walk
from detpost.data.coverage import Coverage, Gap, Guess
from detpost.data.dataset import Dataset
from detpost.data.filter import Filter, FilterOptions, filter_for, require_proof
from detpost.errors import ImageError, Notice, UsageError, log
from detpost.media.headers import read_header, starts_like_image
from detpost.media.images import file_errors
from detpost.runs.layout import BLURRED, CROPS, SCRATCH
from detpost.runs.output_file import PAGE, has_mark
from detpost.runs.output_folder import FileSet, OutputFolder
from detpost.runs.run import IMAGES
from detpost.runs.work import ASIDE_IMAGE_SUFFIX
from detpost.settings import flag_name

# These move no box.
_HARMLESS_GUESSES = Guess.NO_SCORE_COLUMN, Guess.NO_CLASS_COLUMN, Guess.POSE_LAYOUT, Guess.PERCENTAGES
_MOST_NAMED = 3  # of the files that would stay unblurred


def check_options(options: Mapping[str, Any]) -> None:
    if options.get("crops"):
        raise UsageError("--crops would save what --blur hides; use them in two commands, with two --out folders")
    for name in ("line", "line_width", "font_size", "font"):
        if options.get(name) is not None:
            raise UsageError(f"{flag_name(name)} does not go with --blur, which draws no lines or captions")


def blur_filter(dataset: Dataset, options: FilterOptions) -> Filter:
    """Return the filter for the boxes to hide: without --conf, every recorded one. Refuse results that fall short."""
    coverage = dataset.coverage
    if not coverage.finished:
        raise UsageError(f"{dataset.path} is unfinished; repeat its command, and then blur it", code=Gap.UNFINISHED)
    for guess in coverage.guesses:
        if guess.code not in _HARMLESS_GUESSES:
            raise UsageError(f"--blur does not act on a guess, as it might miss: {guess}", code=Gap.GUESSED)
    box_filter = filter_for(dataset, options, strict=True)
    require_proof(dataset, box_filter)
    if box_filter.conf is None:
        box_filter = replace(box_filter, conf=-inf)
    if dataset.omits_empty():
        log.warning("%s lists only images with boxes, so the others are not written", dataset.path)
    _warn_of_visible_boxes(dataset, box_filter)
    return box_filter


def shared_keys(root: Path, keys: Iterable[str]) -> dict[str, str]:
    """Return other keys for the blurred files if their folders would spell out local paths, and otherwise none."""
    names = SharedNames([root])
    if not names.keys_are_paths:
        return {}
    log.info("the sources lie far apart, so their folders are numbered in the output, in order of their paths")
    return {key: names.name_of(key) for key in keys}


def _warn_of_visible_boxes(dataset: Dataset, box_filter: Filter) -> None:
    any_score = replace(box_filter, conf=-inf, by_class={})
    hidden = 0
    recorded = 0
    for record in dataset:
        hidden += len(_with_any_label(record, box_filter))
        recorded += len(_with_any_label(record, any_score))
    if not hidden:
        log.warning("there is no box to blur, so the images are written as they are")
    if recorded > hidden:
        visible = counted(recorded - hidden, "box", "boxes")
        log.warning("not blurred: %s under the threshold; without --conf, all are", visible)


def merge_repeats(records: Iterable[Record]) -> Iterator[Record]:
    """Join the sorted records of an image that has several, so that the boxes of each are hidden."""
    for _, group in groupby(records, lambda record: record.key):
        repeats = list(group)
        failed = [record for record in repeats if record.error is not None]
        if failed:
            yield failed[0]
        elif len({(record.width, record.height) for record in repeats}) > 1:
            yield replace(repeats[0], error="it is recorded more than once, with different sizes")
        else:
            detections = concatenate([record.detections for record in repeats])
            yield replace(repeats[0], detections=detections, below=concatenate([record.below for record in repeats]))


def boxes_to_hide(record: Record, coverage: Coverage, box_filter: Filter) -> Detections:
    """Return the boxes to blur. Raise ImageError if the record may lack some."""
    # Without --conf, weak boxes are hidden too, but only confident ones that were cut off fail the image.
    asked = replace(box_filter, conf=None) if box_filter.conf == -inf else box_filter
    gap = coverage.record_gap(record, asked.lowest_applied)
    if gap is None:
        return _with_any_label(record, box_filter)
    problem = gap.message
    if record.frame is not None:
        problem += f" in frame {record.frame}"
    if gap.code == Gap.CUT_OFF:
        problem += ", and would stay visible; detect with a higher --max-det or with --tile, or pass a higher --conf"
    raise ImageError(problem)


def _with_any_label(record: Record, box_filter: Filter) -> Detections:
    """Return the boxes of which any label passes: a "dog" that may also be a person is hidden with the people."""
    found = concatenate([record.detections, record.below])
    listed = np.arange(len(found))[:, None] < len(record.detections)
    passing = box_filter.passes(found.boxes[:, None], found.top_scores, found.top_classes, listed)
    is_hidden = (passing & (found.top_classes >= 0)).any(axis=1)
    if found.tracks is not None:  # the model's own class counts too, where the track has another
        detected_as = found.tracks.detected_as[:, None]
        passing = box_filter.passes(found.boxes[:, None], found.top_scores[:, :1], detected_as, listed)
        is_hidden |= (passing & (detected_as != SAME_CLASS))[:, 0]
    return found[is_hidden]


def check_source(key: str, gap: Notice | None) -> None:
    """Raise ImageError unless the file is known to be the one that was run."""
    if gap is None:
        return
    if gap.code != Gap.MORE_PAGES:
        raise ImageError(f"{gap}, so the blur might miss; detect again")
    log.warning("%s: %s, and only that one is written", key, gap)


def check_orientation(path: Path) -> None:
    """Raise ImageError for an image that is stored turned: other tools differ in whether they turn it first."""
    with file_errors(path), path.open("rb") as file:
        if read_header(file).orientation != 1:
            raise ImageError(
                "it is stored turned (EXIF), and these results do not say whether their boxes are for the upright "
                "image, so the blur might miss; run detpost on it, or save it upright and detect again"
            )


def empty_for_sharing(folder: OutputFolder, files: FileSet, overwrite: bool) -> None:
    """Remove the earlier drawing, so that no failure or kill leaves a sharp image there. Refuse any other image."""
    with folder.writing():
        staying = (name for name in _media_in(folder.root) if not _will_be_removed(name, files, overwrite))
        named = sorted(islice(staying, _MOST_NAMED))
        if named:
            raise UsageError(
                f"{folder.path} holds files that would stay unblurred, as draw did not write them or they changed "
                f"since, such as {first_few(named)}; remove them, or choose another --out"
            )
    files.remove_earlier()
    folder.write(BLURRED, b"")


def _will_be_removed(name: str, files: FileSet, overwrite: bool) -> bool:
    return files.is_listed(name) if overwrite else files.is_unchanged(name)


def _media_in(folder: Path) -> Iterator[str]:
    """Yield all that lies in images/ and crops/, and other images, videos and pages, except in blurred folders."""

    def blurred_names(subfolder: str) -> tuple[str, ...]:
        is_blurred = Path(subfolder) != folder and os.path.lexists(Path(subfolder, BLURRED))
        return (IMAGES,) if is_blurred else ()

    for path, kind, _ in walk(str(folder), left_out=blurred_names, hidden_files=True, hidden_folders=True):
        name = Path(path).relative_to(folder).as_posix()
        is_drawing = name.startswith((f"{IMAGES}/", f"{CROPS}/")) and not name.endswith(("/.DS_Store", "/Thumbs.db"))
        is_page = name.endswith(".html") and Path(path).is_file() and has_mark(Path(path), PAGE)
        # What an interrupted command left, or a run set aside, is an image under another name.
        is_set_aside = SCRATCH in name.split("/") and name.endswith(ASIDE_IMAGE_SUFFIX)
        is_left_over = is_set_aside or name.endswith(PARTIAL_SUFFIX)
        if kind == "file" and (is_drawing or is_page or is_left_over or _shows_pixels(Path(path))):
            yield name


def _shows_pixels(path: Path) -> bool:
    """Tell an image or a video also under a backup's name, and a camera's raw file, which starts as a TIFF does."""
    if any(is_image(name) or is_video(name) for name in (path.name.rstrip("~"), path.name.removesuffix(".bak"))):
        return True
    if not path.is_file():
        return False
    with suppress(OSError), path.open("rb") as file:
        return starts_like_image(file)
    return False
