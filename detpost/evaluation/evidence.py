"""Whether an AP is evidence enough to pass a gate.

What can only lower AP, such as a high threshold or a class that the model lacks, is left to the figure itself. The
gaps listed here could raise it.
"""

import filecmp
import os
import re
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path, PurePath

import numpy as np

from detpost.core.keys import key_problem
from detpost.core.text import counted, some_images
from detpost.data.align import Alignment
from detpost.data.coverage import Gap
from detpost.data.image_pairs import Mismatch
from detpost.errors import Notice, UsageError
from detpost.evaluation.coco import IOU_THRESHOLDS, RECALLS, within_cap
from detpost.evaluation.match import detection_rows, matches_at
from detpost.runs.layout import DRAWN, run_files

# A table of boxes cannot list a background image, and does not lose a few rows by accident.
_MOST_UNLISTED = 0.2
_MOST_COMPARED = 50  # pairs of files; another split differs in nearly all
_SPLIT = re.compile(r"(?:^|[-_.])(train|val|test)(?:id|idation|ing)?[-_]?[0-9]*$", re.I)


class EvidenceGap(StrEnum):
    """The codes of the gaps that only show beside ground truth. The others are those of `Gap`."""

    IMAGES_NOT_RUN = "images-not-run"
    IMAGES_AMBIGUOUS = "images-ambiguous"
    IMAGES_UNLABELLED = "images-unlabelled"
    INCOMPLETE_TRUTH = "incomplete-truth"
    OTHER_SPLIT = "other-split"


def missing_images(alignment: Alignment, subset: bool) -> list[Notice]:
    """List the images that the figures lack. With `subset`, those that the user may have left out are accepted."""
    results = alignment.sides[0]
    gaps = []
    if not results.coverage.finished:
        gaps.append(Notice(Gap.UNFINISHED, "the run is unfinished; repeat its command to finish it"))
    failed = alignment.titles(Mismatch.FAILED)
    if failed:
        gaps.append(Notice(Gap.FAILED, f"{some_images(failed)} failed in the run"))
    ambiguous = alignment.titles(Mismatch.AMBIGUOUS)
    if ambiguous:
        message = f"{some_images(ambiguous)} cannot be scored, since several images of the ground truth have that name"
        gaps.append(Notice(EvidenceGap.IMAGES_AMBIGUOUS, message))
    if subset:
        return gaps
    not_run = alignment.titles(Mismatch.ONLY_IN_B)
    if not_run and results.coverage.finished:
        message = f"the run lacks {some_images(not_run)} of the ground truth; pass --subset if that is intended"
        gaps.append(Notice(EvidenceGap.IMAGES_NOT_RUN, message))
    unlabelled = _count_unlabelled(alignment)
    if unlabelled:
        message = (
            f"the ground truth has no labels for {counted(unlabelled, 'image')}; "
            "if they hold no objects, give each an empty label file, or pass --subset"
        )
        gaps.append(Notice(EvidenceGap.IMAGES_UNLABELLED, message))
    return gaps


def _count_unlabelled(alignment: Alignment) -> int:
    """Count the images whose labels may be lost. A single file of annotations lists its images, and loses none.

    A lost label file cannot be told from a background image's, and AP rises if it held objects that were missed.
    """
    truth = alignment.sides[1]
    left_out = alignment.titles(Mismatch.ONLY_IN_A)
    # A run lacks the images that failed or that it was not given, and so may an export of one.
    if truth.header or truth.coverage.drops_failed or truth.coverage.every > 1:
        return len(left_out) + int(alignment.absent[:, 1].sum())
    count = int(alignment.absent[:, 1].sum()) + truth.coverage.unlabelled
    if truth.path.is_dir():
        # Images of other folders belong to other splits.
        folders = {record.image.rpartition("/")[0] for record in alignment.records(0)}
        count += sum(title.rpartition("/")[0] in folders for title in left_out)
    if truth.path.is_dir() or truth.coverage.unlabelled:
        return count
    labelled = int((~alignment.absent[:, 1]).sum()) + len(alignment.titles(Mismatch.ONLY_IN_B))
    return count if count > max(1, _MOST_UNLISTED * (count + labelled)) else 0


def unreliable_records(alignment: Alignment, subset: bool) -> list[Notice]:
    """List why the records of either side may not describe the images. Refuse a run on another split."""
    results = alignment.sides[0]
    gaps = _check_split(alignment) or _other_files(alignment)
    invalid = [record.title for record in alignment.records(0) if record.detections.invalid]
    if invalid:
        gaps.append(Notice(Gap.INVALID_OUTPUT, f"the model's output held NaN or infinity in {some_images(invalid)}"))
    changed = _changed_images(alignment, 0)
    if changed:
        message = f"{some_images(changed)} changed after {results.path} was made; repeat its command"
        gaps.append(Notice(Gap.SOURCE_CHANGED, message))
    if results.coverage.region not in ("", alignment.sides[1].coverage.region) and not subset:
        message = (
            "the results were exported with --region, which may hide false boxes; pass --subset if that is intended"
        )
        gaps.append(Notice(Gap.NOT_SEARCHED, message))
    for reason in _why_truth_is_incomplete(alignment, subset):
        gaps.append(Notice(EvidenceGap.INCOMPLETE_TRUTH, f"the run that serves as ground truth {reason}"))
    return gaps


def _why_truth_is_incomplete(alignment: Alignment, subset: bool) -> Iterator[str]:
    truth = alignment.sides[1]
    coverage = truth.coverage
    if not coverage.finished:
        yield "is unfinished"
    incomplete = [record.title for record in alignment.records(1) if coverage.record_gap(record) is not None]
    if incomplete:
        yield f"may lack boxes in {some_images(incomplete)}, which were cut off or not finite"
    changed = _changed_images(alignment, 1)
    if changed:
        yield f"is older than {some_images(changed)}"
    if coverage.searched is not None and not subset:
        yield "was made with --classes; pass --subset if that is intended"
    limits = coverage.limits_gap()
    if limits is not None and not subset:
        yield f"may lack objects: {limits}; pass --subset if that is intended"


def _changed_images(alignment: Alignment, side: int) -> list[str]:
    dataset = alignment.sides[side]
    if dataset.source_root is None or dataset.coverage.sources is None:
        return []
    changed = []
    for key in dict.fromkeys(record.image for record in alignment.records(side) if record.error is None):
        gap = dataset.coverage.known_source_gap(key, dataset.source_path(key))
        if gap is not None and gap.code == Gap.SOURCE_CHANGED:
            changed.append(key)
    return changed


def _check_split(alignment: Alignment) -> list[Notice]:
    """Find images that share a name but lie in different splits, as test/0001.jpg and val/0001.jpg do.

    If both files are there, they settle it. If not, only the folders' names speak against the pair.
    """
    results, truth = alignment.sides
    if results.source_root is None:
        root = PurePath((results.info.sources.root or "").replace("\\", "/"))
    else:
        root = results.source_root.absolute()
    true_root = truth.stated_root or truth.source_root  # --images must not hide where a data.yaml has its images
    true_root = true_root and true_root.absolute()
    for record, labelled in alignment.pairs:
        image = root / record.image
        split = _split_in(image.parent.parts)
        if split is None:
            continue
        true_image = PurePath(true_root or "", labelled.image)
        true_split = _split_in(true_image.parent.parts) or _split_in(
            (truth.path.absolute().parent.name, truth.path.stem)
        )
        if true_split in (None, split):
            continue
        message = f"{results.path} was made on the {split} split, and {truth.path} labels the {true_split} split"
        advice = f"give --truth the labels of the {split} split"
        if not (_has_file(results.source_root, record.image) and _has_file(true_root, labelled.image)):
            return [Notice(EvidenceGap.OTHER_SPLIT, f"{message}; {advice}, or name their images with --images")]
        if not filecmp.cmp(image, true_image, shallow=False):
            raise UsageError(f"{message}: {image} is not {true_image}; {advice}", code=EvidenceGap.OTHER_SPLIT)
    return []


def _other_files(alignment: Alignment) -> list[Notice]:
    """Find labelled images that are not the run's, whatever their folders are called.

    Such labels lower AP. But they lower it for both sides of a diff, which then shows no drop.
    """
    results, truth = alignment.sides
    root, true_root = results.source_root, truth.stated_root or truth.source_root
    if root is None or true_root is None or root.resolve() == true_root.resolve():
        return []
    parent = true_root.absolute().parent
    if true_root.name in run_files(str(parent)) or (parent / DRAWN).is_file():  # these have boxes drawn on them
        return []
    for record, labelled in alignment.pairs[:: len(alignment.pairs) // _MOST_COMPARED + 1]:
        if record.frame == labelled.frame and _has_file(root, record.image) and _has_file(true_root, labelled.image):
            image, true_image = root / record.image, true_root / labelled.image
            if not filecmp.cmp(image, true_image, shallow=False):
                message = (
                    f"{results.path} was made on {image}, and {truth.path} labels another file, {true_image}; "
                    "if the labels fit both, put a copy of them beside the run's images"
                )
                return [Notice(EvidenceGap.OTHER_SPLIT, message)]
    return []


def _has_file(folder: Path | None, key: str) -> bool:
    # A key may be too long for a file name, for which Path.is_file raises.
    return folder is not None and key_problem(folder, key) is None and os.path.isfile(folder / key)  # noqa: PTH113


def _split_in(parts: tuple[str, ...]) -> str | None:
    """Return the split that one of the last two names stands for, as in images/val, valid/images or val2017."""
    for name in reversed(parts[-2:]):
        found = _SPLIT.search(name)
        if found:
            return found[1].lower()
    return None


def is_ranked(alignment: Alignment) -> bool:
    """Tell whether the scores order the boxes. A script that has none often writes one number for all."""
    return alignment.sides[0].coverage.has_scores and len(np.unique(alignment.labels.scores)) > 1


def worst_case_ap(alignment: Alignment) -> float:
    """Return AP with every false box ranked above every hit. Without scores, only the file's order ranks them."""
    labels, objects = alignment.labels, alignment.objects
    class_count = len(alignment.class_names)
    totals = np.bincount(objects.classes[objects.regular], minlength=class_count)
    aps = []
    for matches in matches_at(alignment, within_cap(alignment, detection_rows(alignment)), IOU_THRESHOLDS.tolist()):
        boxes = np.bincount(labels.classes[matches.counted], minlength=class_count)[totals > 0]
        hits = np.bincount(labels.classes[matches.hit >= 0], minlength=class_count)[totals > 0]
        recalls_reached = np.searchsorted(RECALLS, hits / totals[totals > 0], "right")
        aps.append(hits / np.maximum(boxes, 1) * recalls_reached / len(RECALLS))
    return float(np.mean(aps))
