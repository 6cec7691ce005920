"""The results given as --like, brought onto the images and the classes of the model that is tried."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from detpost.core.joining import join_labels
from detpost.core.record import Record
from detpost.core.text import first_few
from detpost.data.coverage import Gap
from detpost.data.dataset import Dataset
from detpost.data.image_pairs import NOTHING_IN_COMMON, pair_images
from detpost.errors import ImageError, Notice, UsageError, log, warn
from detpost.media.images import image_size


def references_for(paths: Sequence[Path], results: Dataset) -> dict[Path, Record]:
    """Return the record of each image, paired as `diff` and `eval` pair them."""
    root = results.source_root or _folder_of(paths, results)
    tried = {path: Record(_key_of(path, root)) for path in paths}
    partners = _partners(results, list(tried.values()))
    paired = {}
    for path in paths:
        record = partners.get(tried[path])
        if record is None:
            raise UsageError(f"{results.path} has no result for {path}; give --try the images of that run")
        _check_record(results, record, path)
        paired[path] = _in_pixels(record, path) if results.fractions else record
    if not any(len(record.detections) for record in paired.values()):
        raise UsageError(f"{results.path} has no boxes in these images, so there is nothing to agree with")
    if results.coverage.searched is not None:
        message = f"{results.path} was made with --classes, so boxes of other classes count as disagreement"
        warn(Notice(Gap.NOT_SEARCHED, message))
    return paired


def _folder_of(paths: Sequence[Path], results: Dataset) -> Path | None:
    """Return the outermost folder from which each image's path is a key of the results, if there is one."""
    keys = {record.image for record in results}
    folders = reversed(paths[0].absolute().parents) if paths else ()
    return next((folder for folder in folders if all(_key_of(path, folder) in keys for path in paths)), None)


def _key_of(path: Path, root: Path | None) -> str:
    """Return the path from the results' folder of images, if the file lies there, or else its whole path."""
    if root is not None:
        for file, folder in ((path.absolute(), root.absolute()), (path.resolve(), root.resolve())):
            if file.is_relative_to(folder):
                return file.relative_to(folder).as_posix()
    return path.absolute().as_posix()


def _partners(results: Dataset, tried: Sequence[Record]) -> dict[Record, Record]:
    """Return the result for each tried image that has one. An image that failed has none."""
    try:
        images = pair_images(results, Dataset(Path("--try"), "images", tried))
    except UsageError as error:
        if error.code != NOTHING_IN_COMMON:
            raise
        return {}
    for note in images.notes:
        log.warning("%s", note)
    return {image: record for record, image in images.pairs}


def _check_record(results: Dataset, record: Record, path: Path) -> None:
    """Refuse a record of another version of the file, and warn of one that may lack boxes."""
    if record.frame is None:  # a saved frame is not the video that was run
        gap = results.coverage.known_source_gap(record.image, path)
        if gap is not None and gap.code == Gap.SOURCE_CHANGED:
            raise UsageError(f"{path}: {gap}; leave it out of --try", code=gap.code)
    gap = results.coverage.record_gap(record)
    if gap is not None:
        warn(Notice(gap.code, f"agreement on {record.title} may be too low, since in {results.path} {gap}"))


def _in_pixels(record: Record, path: Path) -> Record:
    try:
        size = image_size(path)
    except ImageError as error:
        raise UsageError(f"{path}: {error}; leave it out of --try") from error
    return replace(record, detections=record.detections.with_boxes(record.detections.boxes * (size * 2)))


def threshold_of(results: Dataset) -> float | None:
    """Return a run's threshold. Other files do not tell theirs, so their lowest score stands in."""
    if results.conf is not None or not results.coverage.has_scores:
        return results.conf
    scores = np.concatenate([record.detections.scores for record in results])
    return float(np.clip(scores.min() - results.score_step, 0.001, 0.5))


def with_model_classes(
    references: dict[Path, Record], results: Dataset, names: Mapping[int, str]
) -> dict[Path, Record]:
    """Number and spell classes as the model does. They are joined by name where both have one in common, else by id."""
    ids = join_labels(results.names, names)
    if not ids and not results.has_ids:
        classes = first_few(results.names.values())
        raise UsageError(f"the model has no class of {results.path} ({classes}); see --names")
    ids = ids or {class_id: class_id - results.first_id for class_id in results.used_ids}
    renamed = {}
    for path, record in references.items():
        found = record.detections
        class_ids = np.array([ids.get(class_id, -1) for class_id in found.class_ids.tolist()], int)
        renamed[path] = replace(record, detections=found.of(found.boxes, found.scores, class_ids, names))
    return renamed
