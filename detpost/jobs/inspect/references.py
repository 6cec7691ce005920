"""The results given as --like, brought onto the images and the classes of the model that is tried."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from detpost.core.joining import join_labels
from detpost.core.record import Record
from detpost.core.text import first_few
from detpost.data.coverage import Gap
from detpost.data.dataset import Dataset
from detpost.data.image_pairs import NOTHING_IN_COMMON, pair_images
from detpost.data.recorded_images import key_exists
from detpost.errors import ImageError, Notice, UsageError, log, warn
from detpost.media.images import image_size

_MOST_KEYS = 200  # to look for in each folder


def references_for(paths: Sequence[Path], results: Dataset) -> dict[Path, Record]:
    """Return the record of each image, paired as `diff` and `eval` pair them."""
    suffixes = ("", *{path.suffix for path in paths})  # the keys of label files have none
    root = results.source_root or _folder_of(paths, results, suffixes)
    tried = {path: Record(_key_of(path, root)) for path in paths}
    # An image that the results leave out as empty must not get the record of an untried one with its name.
    stems = {Path(record.image).stem for record in tried.values()}
    namesakes = (record.image for record in results if not stems.isdisjoint(_names_of(record.image)))
    untried = _files_of(namesakes, root, suffixes) - {record.image for record in tried.values()} if root else set()
    partners = _partners(results, [*tried.values(), *map(Record, sorted(untried))])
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


def _folder_of(paths: Sequence[Path], results: Dataset, suffixes: Sequence[str]) -> Path | None:
    """Return the folder above all the paths that holds most of the results' images, if any holds one."""
    keys = list(dict.fromkeys(record.image for record in results))
    sample = keys[:: len(keys) // _MOST_KEYS + 1]
    above = dict.fromkeys([*paths[0].absolute().parents, *paths[0].resolve().parents])
    held = {
        folder: len(_files_of(sample, folder, suffixes))
        for folder in above
        if not any(Path(_key_of(path, folder)).is_absolute() for path in paths)
    }
    return max(filter(held.__getitem__, held), key=held.__getitem__, default=None)


def _names_of(key: str) -> tuple[str, str]:
    return Path(key).name, Path(key).stem


def _files_of(keys: Iterable[str], folder: Path, suffixes: Sequence[str]) -> set[str]:
    """Return the paths from a folder of the files there that these keys name."""
    return {key + suffix for key in keys for suffix in suffixes if key_exists(folder, key + suffix)}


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
    if record.width and not results.fractions:
        width, height = _size_of(path)
        if (width, height) != (record.width, record.height):
            raise UsageError(
                f"{path} is {width}x{height}, but {record.title} is {record.width}x{record.height} in {results.path}; "
                "give --try the images of that run"
            )
    gap = results.coverage.record_gap(record)
    if gap is not None:
        warn(Notice(gap.code, f"agreement on {record.title} may be too low, since in {results.path} {gap}"))


def _size_of(path: Path) -> tuple[int, int]:
    try:
        return image_size(path)
    except ImageError as error:
        raise UsageError(f"{path}: {error}; leave it out of --try") from error


def _in_pixels(record: Record, path: Path) -> Record:
    size = _size_of(path)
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
