"""Pair the images of two datasets, and say what becomes of those that only one has."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import TypeAlias

from detpost.core.joining import join_frames, join_images
from detpost.core.record import Record
from detpost.core.suffixes import videos_by_stem
from detpost.data.dataset import Dataset
from detpost.errors import UsageError

NOTHING_IN_COMMON = "nothing-in-common"  # the code of the error for two sides without a common image
_MOST_WARNINGS = 5
_Candidate: TypeAlias = tuple[Record | None, Record | None]


class Mismatch(Enum):
    ONLY_IN_A = auto()
    ONLY_IN_B = auto()
    AMBIGUOUS = auto()  # several images of the ground truth have its name
    FAILED = auto()
    OTHER_SIZE = auto()


@dataclass(frozen=True)
class Problem:
    """An image that cannot be compared."""

    title: str
    code: Mismatch
    what: str
    differs: bool = True  # False if it failed on both sides
    records: tuple[Record, Record] | None = None  # of an image that failed


@dataclass
class ImagePairs:
    pairs: list[tuple[Record, Record]] = field(default_factory=list)
    # For each pair and side: the side's format omits empty images, and this one is not there.
    absent: list[tuple[bool, bool]] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def pair_images(a: Dataset, b: Dataset) -> ImagePairs:
    """Return the pairs by key or, if `b` is ground truth, in its order. Then an image that failed in `a` counts too."""
    result = ImagePairs()
    for first, second in _candidates(a, b, result):
        present = first or second
        assert present is not None
        if first is None and a.coverage.lists_empty:
            result.problems.append(Problem(present.title, Mismatch.ONLY_IN_B, _why_absent(a, "A")))
            continue
        if second is None and b.coverage.lists_empty:
            result.problems.append(Problem(present.title, Mismatch.ONLY_IN_A, _why_absent(b, "B")))
            continue
        blank = Record(present.image, frame=present.frame)
        pair = first or blank, second or blank
        errors = [
            f"{side}: {record.error}" for side, record in zip("AB", pair, strict=True) if record.error is not None
        ]
        if errors:
            what = "failed in " + "; and in ".join(errors)
            result.problems.append(
                Problem(present.title, Mismatch.FAILED, what, differs=len(errors) == 1, records=pair)
            )
        if b.is_ground_truth or not errors:
            result.pairs.append(pair)
            result.absent.append((first is None, second is None))
    return result


def _why_absent(dataset: Dataset, side: str) -> str:
    return f"missing in {side}" if dataset.info.finished else f"not run in {side}"


def _candidates(a: Dataset, b: Dataset, result: ImagePairs) -> list[_Candidate]:
    """Return every image with its record on each side, or None."""
    videos = _join_bare_videos(a, b, result.notes)
    a = _with_last_frames(a, b, videos)
    if not b.is_ground_truth:  # which may label only the start of a video
        b = _with_last_frames(b, a, {b_key: a_key for a_key, b_key in videos.items()})
    a_records, b_records = list(a), list(b)
    _refuse_repeats(a, a_records)
    if not b.is_ground_truth:
        _refuse_repeats(b, b_records)
    partners = _by_image_id(a_records, b_records) if a.has_coco_ids else {}
    if not partners:
        partners = _by_name(a, b, videos, result.notes)
        ambiguous = _ambiguous(b, partners)
        result.problems += [Problem(record.title, Mismatch.AMBIGUOUS, "ambiguous") for record in ambiguous.values()]
        b_records = [record for record in b_records if record.key not in ambiguous]
    if not partners:
        _refuse_unrelated(a, b)
    paired = set(partners.values())
    candidates: list[_Candidate] = [(partners.get(record), record) for record in b_records]
    candidates += [(record, None) for record in a_records if record not in paired]
    if not b.is_ground_truth:
        candidates.sort(key=lambda pair: next(filter(None, pair)).key)
    return candidates


def _join_bare_videos(a: Dataset, b: Dataset, notes: list[str]) -> dict[str, str]:
    """Pair the videos, if a file does not name its own. If each side has only one, their names do not matter."""
    if not a.bare_videos and not b.bare_videos:
        return {}
    a_videos, b_videos = (sorted({record.image for record in side if record.frame is not None}) for side in (a, b))
    a_stems, b_stems = videos_by_stem(a_videos), videos_by_stem(b_videos)
    videos = {a_stems[a_stem]: b_stems[b_stem] for a_stem, b_stem in join_images(a_stems, b_stems).items()}
    if not videos and len(a_videos) == len(b_videos) == 1:
        videos = {a_videos[0]: b_videos[0]}
        notes.append(f"{a_videos[0]} and {b_videos[0]} are taken for the same video")
    return videos


def _with_last_frames(side: Dataset, other: Dataset, videos: dict[str, str]) -> Dataset:
    """Add the other side's frames, as empty ones, to each video that is known only as far as its last box."""
    own_keys = {partner: key for key, partner in videos.items() if key in side.bare_videos}
    if not own_keys:
        return side
    known = {record.key for record in side}
    frames = (record for record in other if record.image in own_keys and record.frame is not None)
    blanks = (Record(own_keys[record.image], frame=record.frame) for record in frames)
    return replace(side, records=[*side, *(blank for blank in blanks if blank.key not in known)])


def _refuse_repeats(dataset: Dataset, records: Sequence[Record]) -> None:
    keys = set()
    for record in records:
        if record.key in keys:
            raise UsageError(f"{dataset.path} holds {record.title} more than once, so there is no telling which counts")
        keys.add(record.key)


def _by_image_id(a_records: Sequence[Record], b_records: Sequence[Record]) -> dict[Record, Record]:
    """Pair a list of COCO results, which knows its images only by the ground truth's ids."""
    by_title: dict[str | None, Record] = {record.title: record for record in a_records}
    return {record: by_title[record.image_id] for record in b_records if record.image_id in by_title}


def _by_name(a: Dataset, b: Dataset, videos: dict[str, str], notes: list[str]) -> dict[Record, Record]:
    """Return the partner of each record of `b`. Either side may have a video's frames where the other has images."""
    free = {record.key: record for record in b}
    names = join_images(dict.fromkeys(record.image for record in a), dict.fromkeys(image for image, _ in free))
    names |= videos
    partners, a_single = {}, {}
    for record in a:
        partner = free.pop((names[record.image], record.key[1]), None) if record.image in names else None
        if partner is None:
            a_single[record.title] = record
        else:
            partners[partner] = record
    b_single = {record.title: record for record in free.values()}
    # A format without frames keeps those of a sequence by their titles, which then read as the names of images.
    frames = {title: title for title in a_single if title in b_single}
    videos_of_a, videos_of_b = ({record.image for record in side if record.frame is not None} for side in (a, b))
    warnings: list[str] = []
    if not frames:
        frames, warnings = join_frames(a_single, b_single, a.info.settings.every, videos_of_a)
    if not frames:
        reverse, warnings = join_frames(b_single, a_single, b.info.settings.every, videos_of_b)
        frames = {a_title: b_title for b_title, a_title in reverse.items()}
    notes += warnings[:_MOST_WARNINGS]
    return partners | {b_single[b_title]: a_single[a_title] for a_title, b_title in frames.items()}


def _ambiguous(b: Dataset, partners: dict[Record, Record]) -> dict[tuple[str, float], Record]:
    """Return, by the name that several images of `b` have, the record of the other side that was given it."""
    uses = Counter(record.key for record in b)
    ambiguous = {record.key: partner for record, partner in partners.items() if uses[record.key] > 1}
    if ambiguous and len(ambiguous) == len(partners):
        raise UsageError(f"{b.path} has more than one image named {min(ambiguous)[0]}; give each a name of its own")
    return ambiguous


def _refuse_unrelated(a: Dataset, b: Dataset) -> None:
    a_title, b_title = (next((record.title for record in side), None) for side in (a, b))
    # A format that leaves out empty images may rightly list none at all.
    if (a_title is None) != (b_title is None) and not (a if a_title is None else b).coverage.lists_empty:
        return
    examples = f"{a.path} has {a_title or 'none'}, and {b.path} has {b_title or 'none'}"
    if not b.is_ground_truth:
        raise UsageError(f"the two sides have no image in common: {examples}", code=NOTHING_IN_COMMON)
    if any(record.frame is not None for record in a):
        examples += "; the ground truth for frame 12 of clip.mp4 is named clip_000012 or clip/frame_000012"
    raise UsageError(f"no image is in common: {examples}", code=NOTHING_IN_COMMON)
