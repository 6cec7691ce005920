"""Why two sides that show no change may still differ. With any such gap, a diff is never "same" and passes no gate."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from detpost.core.joining import canonical_label
from detpost.core.text import first_few, some_images
from detpost.data.align import Alignment
from detpost.data.coverage import Gap
from detpost.data.dataset import Dataset
from detpost.data.image_pairs import Problem
from detpost.data.source_check import Fingerprint
from detpost.diff.classify import Kind, Outcome, Rules
from detpost.errors import Notice
from detpost.runs.ledger import stamp_of

# A few images lose all their boxes by chance.
_MOST_OMITTED = 0.2
_ROUND_CAP = 10  # most caps are multiples of this
# A port or a quantised model may find an odd box of a class that its reference never does.
_FEWEST_UNMATCHED, _SHARE_UNMATCHED = 2, 0.03


def find_gaps(aligned: Alignment, rules: Rules, outcome: Outcome) -> Iterator[Notice]:
    for side_index, name in enumerate("AB"):
        if not aligned.sides[side_index].coverage.finished:
            yield Notice(Gap.UNFINISHED, f"{name} is an unfinished run; repeat its command to finish it")
        yield from _incomplete_records(aligned, side_index, rules)
        yield from _unsearched_classes(aligned, side_index, rules)
        yield from _omitted_images(aligned, side_index, outcome)
    if aligned.sides[0].coverage.region != aligned.sides[1].coverage.region:
        yield Notice(Gap.NOT_SEARCHED, "a side was exported with a --region that the other lacks; give both the same")
    if aligned.sides[0].coverage.tracks_only and not aligned.sides[1].coverage.tracks_only:
        yield Notice(Gap.TRACKS_ONLY, "A lacks the boxes that were in no track, so B may have lost those; name A's run")
    yield from _unstated_cap(aligned, outcome)
    yield from _unstated_classes(aligned, rules, outcome)
    yield from _failed_on_both_sides(aligned)
    yield from _other_sources(aligned)
    yield from _other_class_names(aligned, outcome)
    yield from _unfiltered_candidate(aligned, outcome)
    if aligned.pairs and not len(outcome.kinds):
        yield Notice(Gap.NO_BOXES, "neither side has any box, so this comparison shows nothing")


def _incomplete_records(aligned: Alignment, side_index: int, rules: Rules) -> Iterator[Notice]:
    coverage = aligned.sides[side_index].coverage
    conf = None if rules.threshold is None else rules.lowest_threshold
    titles = defaultdict(list)
    for record in aligned.records(side_index):
        gap = coverage.record_gap(record, conf)
        if gap is not None:
            titles[gap].append(record.title)
    for gap, affected in titles.items():
        advice = "; raise --max-det, or compare at a higher --conf" if gap.code == Gap.CUT_OFF else ""
        yield Notice(gap.code, f"in {some_images(affected)} of {'AB'[side_index]}, {gap.message}{advice}")


def _omitted_images(aligned: Alignment, side_index: int, outcome: Outcome) -> Iterator[Notice]:
    """A file that leaves out empty images looks the same if its script stopped early, or never saw them."""
    images = outcome.column("image", *aligned.tables)
    with_boxes = np.unique(images)
    omitted = with_boxes[aligned.absent[with_boxes, side_index]]
    if len(omitted) > max(1, _MOST_OMITTED * len(with_boxes)):
        name, other = ("A", "B") if side_index == 0 else ("B", "A")
        titles = [aligned.pairs[index][side_index].title for index in omitted.tolist()]
        message = f"{name} does not mention {some_images(titles)} in which {other} has boxes, and may not have run them"
        yield Notice(Gap.OMITS_EMPTY, message)


def _unstated_cap(aligned: Alignment, outcome: Outcome) -> Iterator[Notice]:
    """A copied report or another tool's file has no flag for a cap, which hides what B has lost beyond it.

    The cap shows where A stops at a round number of boxes, or at one number in several images, and B goes on with
    weaker ones.
    """
    reference, candidate = aligned.tables
    counts = np.bincount(reference.image[~reference.further], minlength=len(aligned.pairs))
    most = int(counts.max(initial=0))
    if aligned.sides[0].header or not most:
        return
    weakest = np.full(len(counts), np.inf)
    np.minimum.at(weakest, reference.image[~reference.further], reference.scores[~reference.further])
    gained = candidate[outcome.b[outcome.kinds == Kind.GAINED]]
    is_beyond_cap = (counts[gained.image] == most) & (gained.scores <= weakest[gained.image] + Rules.score_tol)
    titles = [aligned.pairs[index][0].title for index in np.unique(gained.image[is_beyond_cap]).tolist()]
    if is_beyond_cap.sum() > max(2, len(gained) / 2) and (len(titles) > 1 or most % _ROUND_CAP == 0):
        message = (
            f"A stops at {most:,} boxes in {some_images(titles)} where B has more, so a limit seems to have cut it off"
        )
        yield Notice(Gap.CUT_OFF, f"{message}; compare at a higher --conf")


def _unstated_classes(aligned: Alignment, rules: Rules, outcome: Outcome) -> Iterator[Notice]:
    """Nor does such a file say that it was limited to some classes, which hides what B has lost of the others.

    The limit shows where B is sure of several boxes in classes of which A has none at all.
    """
    side, (reference, candidate) = aligned.sides[0], aligned.tables
    if side.header or side.coverage.searched is not None or not side.coverage.has_scores:
        return
    gained = candidate[outcome.b[outcome.kinds == Kind.GAINED]]
    is_sure = gained.scores > (rules.threshold or 0) + 2 * Rules.score_tol
    classes = gained.classes[is_sure & ~np.isin(gained.classes, reference.classes)]
    if len(classes) >= max(_FEWEST_UNMATCHED, _SHARE_UNMATCHED * len(outcome.kinds)):
        names = first_few([aligned.class_names[index] for index in np.unique(classes).tolist()])
        message = f"A has no {names}, of which B has {len(classes):,} boxes, so it seems not to have looked for them"
        yield Notice(Gap.NOT_SEARCHED, f"{message}; give both sides the same classes")


def _failed_on_both_sides(aligned: Alignment) -> Iterator[Notice]:
    """A few damaged files hide no difference, since no model can see them. A file that was out of reach may."""
    failed = [problem for problem in aligned.problems if not problem.differs]
    if 0 < len(failed) < len(aligned.pairs):
        ledgers = [side.coverage.fingerprints() for side in aligned.sides]
        failed = [problem for problem in failed if not _is_one_damaged_file(problem, aligned, ledgers)]
    if failed:
        titles = [problem.title for problem in failed]
        yield Notice(Gap.FAILED, f"{some_images(titles)} failed on both sides and could not be compared")


def _is_one_damaged_file(problem: Problem, aligned: Alignment, ledgers: list[dict[str, Fingerprint]]) -> bool:
    assert problem.records is not None
    a, b = problem.records
    if a.error != b.error:
        return False
    known = [ledger[record.image] for ledger, record in zip(ledgers, (a, b), strict=True) if record.image in ledger]
    if not known:
        return _has_source(aligned.sides[0], a.image) or _has_source(aligned.sides[1], b.image)
    was_there = all(fingerprint.size or fingerprint.checksum for fingerprint in known)
    return was_there and not known[0].differs_from(known[-1])


def _has_source(side: Dataset, key: str) -> bool:
    path = None if side.source_root is None else side.source_path(key)
    return path is not None and stamp_of(path) is not None


def _searched_classes(aligned: Alignment, side_index: int) -> set[int]:
    return aligned.sides[side_index].coverage.searched_indices(aligned.class_of_id[side_index], aligned.class_names)


def _unsearched_classes(aligned: Alignment, side_index: int, rules: Rules) -> Iterator[Notice]:
    """Report the classes that only the other side looked for. Another tool's file shows that only by its boxes."""
    if aligned.sides[side_index].coverage.searched is None:
        return
    other_index = 1 - side_index
    other_table = aligned.tables[other_index]
    covered = set(other_table.classes[rules.above(other_table, other_index)].tolist())
    if aligned.sides[other_index].header:
        covered |= _searched_classes(aligned, other_index)
    missing = [aligned.class_names[index] for index in sorted(covered - _searched_classes(aligned, side_index))]
    if missing:
        message = f"{'AB'[side_index]} was made with other --classes, and did not look for {first_few(missing)}"
        yield Notice(Gap.NOT_SEARCHED, message)


def _other_sources(aligned: Alignment) -> Iterator[Notice]:
    if any(side.coverage.sources is None for side in aligned.sides):
        return
    a_files, b_files = (side.coverage.fingerprints() for side in aligned.sides)
    keys = dict.fromkeys(
        a.image
        for a, b in aligned.pairs
        if a.frame == b.frame  # a video and the images that were taken from it are not one file
        and a.image in a_files
        and b.image in b_files
        and a_files[a.image].differs_from(b_files[b.image])
    )
    if keys:
        yield Notice(Gap.OTHER_SOURCES, f"A and B ran on different files for {some_images(list(keys))}")


def _other_class_names(aligned: Alignment, outcome: Outcome) -> Iterator[Notice]:
    """Classes are joined by id where the sides share no name, so equal boxes may then have different labels."""
    a_names, b_names = (
        {indices[class_id]: name for class_id, name in side.names.items() if class_id in indices}
        for side, indices in zip(aligned.sides, aligned.class_of_id, strict=True)
    )
    for index in np.unique(outcome.column("classes", *aligned.tables)).tolist():
        if index in a_names and index in b_names and canonical_label(a_names[index]) != canonical_label(b_names[index]):
            example = f"A's {a_names[index]!r} was taken for B's {b_names[index]!r}"
            yield Notice(Gap.JOINED_BY_ID, f"{example}, by its id alone; detect with the same --names on both sides")
            return


def _unfiltered_candidate(aligned: Alignment, outcome: Outcome) -> Iterator[Notice]:
    """--conf cannot thin out a candidate without scores, whose weak boxes would then hide the loss of strong ones."""
    if aligned.sides[1].coverage.has_scores:
        return
    partners = outcome.a[(outcome.kinds == Kind.GAINED) & (outcome.a >= 0)]
    weak = int(aligned.tables[0].listed[partners].sum())
    if weak:
        message = f"--conf cannot be applied to B, which has no scores, and A scores {weak:,} of its boxes lower"
        yield Notice(Gap.NO_SCORES, message)
