"""Give an export the gaps of the run that it was made from."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from detpost.core.joining import canonical_label, join_frames, join_images
from detpost.core.record import Record
from detpost.data.coverage import Coverage
from detpost.data.dataset import Dataset
from detpost.errors import log
from detpost.formats.building import blank_record
from detpost.formats.table import FORMATS
from detpost.runs.gaps_note import MARK, NOTE_FILE, GapsNote, read_note

_LEFT_OUT = "it was left out of the export"
_DOUBT = "this export may lack boxes of a class, or describe other files"


def note_place(path: Path) -> Path:
    """Return the file that may hold the note of an export with a file for each image, given any part of the export."""
    folder = path if path.is_dir() else path.parent
    if folder.absolute().name in {"images", *(row.folder for row in FORMATS)} and not (folder / NOTE_FILE).exists():
        folder = folder.absolute().parent
    return folder / NOTE_FILE


def with_stated_gaps(dataset: Dataset) -> Dataset:
    """Apply the note in `dataset.gaps_file`, if there is one."""
    note = None if dataset.gaps_file is None else read_note(dataset.gaps_file)
    if note is None:
        return dataset
    log.info(
        "%s says what its run lacked (%s...); remove that once the labels have been completed", dataset.gaps_file, MARK
    )
    coverage = _noted_coverage(dataset, note)
    titles = [record.title for record in dataset]
    cut_off, invalid = (_affected(stated, titles) for stated in (note.cut_off, note.invalid))
    left_out = _joined(note.left_out, titles)
    left_out_titles = set(left_out.values())
    records = []
    for record in dataset:
        found = record.detections
        if record.title in left_out_titles and not len(found):  # a data set takes it for a background image
            records.append(Record(record.image, error=record.error or _LEFT_OUT, frame=record.frame))
            continue
        if (record.frame or 0) % note.every and not len(found):
            continue  # it was not run, and only the reader filled it in
        flagged = replace(found, capped=record.title in cut_off, invalid=int(record.title in invalid))
        records.append(replace(record, detections=flagged))
    records += [blank_record(title, error=_LEFT_OUT) for title in note.left_out if title not in left_out]
    if dataset.is_ground_truth:
        kept = [record for record in records if record.error is None]
        coverage = replace(coverage, finished=coverage.finished and (coverage.lists_empty or kept == records))
        coverage = replace(coverage, drops_failed=coverage.drops_failed or bool(note.left_out))
        records = kept
    return replace(dataset, records=records, coverage=coverage)


def _noted_coverage(dataset: Dataset, note: GapsNote) -> Coverage:
    coverage = replace(
        dataset.coverage,
        finished=dataset.coverage.finished and not note.unfinished,
        every=max(dataset.coverage.every, note.every),
        region=note.region,
        hides_limits=dataset.coverage.hides_limits or note.from_report,
        tracks_only=dataset.coverage.tracks_only or note.tracks_only,
        doubt=_DOUBT if note.doubted else dataset.coverage.doubt,
    )
    if not note.classes:
        return coverage
    labels = {canonical_label(name) for name in note.classes}
    named = {class_id for class_id, name in dataset.names.items() if canonical_label(name) in labels}
    searched = frozenset(named | dataset.used_ids)  # a file may have only ids
    return replace(coverage, searched=searched, searched_names=frozenset(note.classes))


def _joined(stated: Collection[str], titles: list[str]) -> dict[str, str]:
    return join_frames(stated, titles)[0] | join_images(stated, titles) if stated else {}


def _affected(stated: Collection[str], titles: list[str]) -> set[str]:
    joined = _joined(stated, titles)
    return set(joined.values() if len(joined) == len(stated) else titles)
