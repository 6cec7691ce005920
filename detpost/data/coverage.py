"""What a set of results cannot answer.

"No dog was recorded" means "there is no dog" only where detpost looked: at that file as it is now, all of it, for
dogs, down to that score, with no cap cutting boxes off. Commands ask `Coverage`; none works this out alone.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Protocol

from detpost.core.joining import canonical_label
from detpost.core.record import Record
from detpost.core.region import Region
from detpost.core.text import first_few
from detpost.data.result_files import ResultFiles
from detpost.data.source_check import Fingerprint, SourceCheck, SourceState, is_another_photo
from detpost.errors import Notice, UsageError, warn
from detpost.media.pages import has_more_frames, has_more_pages, has_more_tracks
from detpost.runs.layout import LEDGER
from detpost.runs.run import Run
from detpost.settings import PathLike


class Gap(StrEnum):
    """The codes of the notices and refusals that `Coverage` gives."""

    UNFINISHED = "unfinished"
    OMITS_EMPTY = "omits-empty"
    NOT_SEARCHED = "not-searched"
    UNDER_FLOOR = "under-floor"
    NOTHING_PASSES = "nothing-passes"
    NO_SCORES = "no-scores"
    GUESSED = "guessed"
    FAILED = "failed"
    CUT_OFF = "cut-off"
    INVALID_OUTPUT = "invalid-output"
    SOURCE_MISSING = "source-missing"
    SOURCE_CHANGED = "source-changed"
    SOURCE_UNVERIFIED = "source-unverified"
    MORE_PAGES = "more-pages"
    SKIPPED_FRAMES = "skipped-frames"
    OTHER_SOURCES = "other-sources"
    NO_BOXES = "no-boxes"
    JOINED_BY_ID = "joined-by-id"
    REPORT_ONLY = "report-only"
    TRACKS_ONLY = "tracks-only"


class Guess(StrEnum):
    """The codes of `Coverage.guesses`: what a file leaves open, and its reader assumed."""

    CORNER_OR_CENTRE = "corner-or-centre"
    COLUMN_ORDER = "column-order"
    PERCENTAGES = "percentages"
    NO_SCORE_COLUMN = "no-score-column"
    NO_CLASS_COLUMN = "no-class-column"
    POSE_LAYOUT = "pose-layout"


class OutputFlags(Protocol):
    """What `Detections` and a parsed line tell of boxes that may be missing."""

    @property
    def capped(self) -> bool: ...
    @property
    def cut_off_at(self) -> float: ...
    @property
    def invalid(self) -> int: ...


_SOURCE_GAPS = {
    SourceState.MISSING: Notice(
        Gap.SOURCE_MISSING,
        "the file is not there; if it has moved, pass --images, and if you deleted it, repeat the run's command",
    ),
    SourceState.CHANGED: Notice(Gap.SOURCE_CHANGED, "it has changed since the run"),
    SourceState.UNVERIFIED: Notice(Gap.SOURCE_UNVERIFIED, "the run does not show that this is the file it looked at"),
}
_MORE_PAGES = Notice(Gap.MORE_PAGES, "only the first of its pages, frames or bands was run")
_MORE_TRACKS = Notice(Gap.MORE_PAGES, "only the first of its video tracks was run")
_TRACKS_ONLY = Notice(Gap.TRACKS_ONLY, "a file of tracks lacks the boxes that were in none")
_SCORE_MARGIN = 0.01  # a recorded score this close to a threshold shows that the results reach down to it
_CHANCE = 0.01  # that results without a higher threshold have no weaker box


def searched_classes(class_ids: Collection[int] | None, names: Mapping[int, str]) -> frozenset[int] | None:
    """Return `Coverage.searched` for a model that has these `names`, if they are known."""
    if class_ids is None or (names and names.keys() <= set(class_ids)):
        return None
    return frozenset(class_ids)


@dataclass(frozen=True, eq=False)
class Coverage:
    """The defaults describe results that cover everything. A reader states where its file falls short."""

    finished: bool = True  # every source was run
    lists_empty: bool = True  # an image without boxes has a record too
    has_scores: bool = True  # if not, every score is 1
    has_classes: bool = True  # if not, every box has class 0, whichever were looked for
    conf: float | None = None  # the run's own threshold, for which a record's `capped` flag answers
    floor: float | None = None  # no box with a lower score was recorded
    model_floor: float | None = None  # a threshold inside the model, which may lie above the floor
    searched: frozenset[int] | None = None  # the class ids that were looked for; None for all
    searched_names: frozenset[str] = frozenset()  # the same in an export, which may name only the classes of its boxes
    max_boxes: int | None = None  # an image with this many recorded boxes may have had more
    every: int = 1  # only one in so many of a video's frames was run
    region: str = ""  # of an export that was cut down to one; equal regions have equal texts
    unlabelled: int = 0  # images of ground truth that have no label file, and are taken to hold no objects
    drops_failed: bool = False  # ground truth that is made of results leaves out the images that failed
    guesses: tuple[Notice, ...] = ()  # each with a code from `Guess`
    hides_limits: bool = False  # a report on its own shows neither --classes, nor a cap, nor the boxes under conf
    tracks_only: bool = False  # the boxes that were in no track are left out
    second_hand: bool = False  # a run that `track` made of results which were no run
    doubt: str | None = None  # why the results, or what they were made of, cannot prove an absence
    sources: SourceCheck | None = field(default=None, repr=False)  # None where the format records nothing of the files
    files: ResultFiles | None = field(default=None, repr=False)  # what was read, where there are no `sources`

    @classmethod
    def of_run(cls, run: Run) -> "Coverage":
        settings = run.info.settings
        # Tracks that were made of another tool's results, without their videos, know no more of the files than those.
        has_ledger = bool(run.header) and not (run.info.tracked_from and run.info.sources.root is None)
        searched: Collection[int] | None = settings.classes
        if not run.header:
            searched = next((record.searched for record in run if record.error is None), None)
        return cls(
            finished=run.finished,
            conf=settings.conf,
            floor=settings.floor,
            model_floor=run.info.baked.conf,
            searched=searched_classes(searched, run.names),
            max_boxes=settings.max_det,
            every=settings.every,
            second_hand=bool(run.info.tracked_from) and run.info.model.sha256 is None,
            doubt=run.info.doubt,
            sources=SourceCheck(run.path.parent / LEDGER) if has_ledger else None,
        )

    @property
    def _is_first_hand(self) -> bool:
        """Whether this is a run whose ledger was made together with its boxes."""
        return self.sources is not None and not self.second_hand

    def unsearched(self, class_ids: Collection[int]) -> list[int]:
        """Return those of the classes that were not looked for."""
        if self.searched is None:
            return []
        return sorted(set(class_ids) - self.searched)

    def searched_indices(self, index_of_id: Mapping[int, int], class_names: Sequence[str]) -> set[int]:
        """Return which of an alignment's classes are known to have been looked for, by their id or their name."""
        labels = set(map(canonical_label, self.searched_names))
        named = {index for index, name in enumerate(class_names) if canonical_label(name) in labels}
        unsearched = set(self.unsearched(index_of_id))
        return named | {index for class_id, index in index_of_id.items() if class_id not in unsearched}

    def searched_labels(self, names: Mapping[int, str]) -> list[str]:
        """Return the names of the classes that the results are limited to, or none if they cover all."""
        return sorted(self.searched_names) or [names.get(index, str(index)) for index in sorted(self.searched or ())]

    def class_gap(self, class_ids: Collection[int], names: Mapping[int, str]) -> Notice | None:
        """Return which of the classes were not looked for, or None if all were."""
        missing = [names.get(class_id, str(class_id)) for class_id in self.unsearched(class_ids)]
        if not missing:
            return None
        return Notice(
            Gap.NOT_SEARCHED, f"the run was made with other --classes, and did not look for {first_few(missing)}"
        )

    def threshold_gap(self, conf: float | None) -> Notice | None:
        """Return why boxes just above a threshold may not have been recorded. None stands for the results' own."""
        if conf is None:
            return None
        if self.floor is not None and conf < self.floor:
            return Notice(
                Gap.UNDER_FLOOR,
                f"--conf {conf:g} is under the run's floor: no box below {self.floor:g} was recorded. "
                f"Pass --conf {self.floor:g} for all recorded boxes, or detect again with a lower --floor",
            )
        # Models store their threshold in float32.
        if self.model_floor is not None and conf < self.model_floor - 1e-6:
            return Notice(
                Gap.UNDER_FLOOR,
                f"--conf {conf:g} is under the model's own threshold: it gives no box below {self.model_floor:g}",
            )
        return None

    def answers_down_to(self, lowest_score: float) -> float:
        """Return the lowest threshold that the results can apply. `lowest_score` stands in for an unstated floor."""
        return max(lowest_score if self.floor is None else self.floor, self.model_floor or -math.inf)

    def reaches(self, conf: float, records: Iterable[Record]) -> bool:
        """Tell whether the results can answer for a threshold under their own, as a run does down to its floor."""
        if self.floor is None:  # MegaDetector states its threshold, but not how far below it lists boxes
            return self.conf is not None and any(len(record.below) for record in records)
        return self.threshold_gap(conf) is None

    def unstated_floor_gap(self, conf: float | None, records: Iterable[Record]) -> tuple[Notice | None, bool]:
        """Return why results that state no floor may not reach down to `conf`, and whether that is evident.

        Weak boxes are at least as common as strong ones, so many scores without a weak one among them were cut off.
        """
        if conf is None or self.floor is not None or not self.has_scores or (self.conf or math.inf) <= conf:
            return None, False
        scores: set[float] = set()
        for record in records:
            recorded = record.detections.scores.tolist() + record.below.scores.tolist()
            if min(recorded, default=math.inf) <= conf + _SCORE_MARGIN:
                return None, False
            scores.update(recorded)
        problem = f"these results state no floor and have no score near --conf {conf:g}, so such boxes may be left out"
        if not scores:
            return Notice(Gap.UNDER_FLOOR, f"{problem}; leave out --conf"), False
        lowest = min(scores)
        advice = f"pass --conf {math.ceil(lowest * 100 - 1.000001) / 100:g} for all recorded boxes"
        is_evident = lowest < 1 and ((1 - lowest) / (1 - conf)) ** len(scores) < _CHANCE
        return Notice(Gap.UNDER_FLOOR, f"{problem}; {advice}"), is_evident

    def limits_gap(self) -> Notice | None:
        """Return why the results are known to hide what their run left out, or None."""
        if self.hides_limits:
            message = "a report, or an export of one, does not show which classes were looked for or what was cut off"
            return Notice(Gap.REPORT_ONLY, message)
        if self.region:
            return Notice(Gap.NOT_SEARCHED, "an export with --region lacks the boxes outside it")
        if self.tracks_only:
            return _TRACKS_ONLY
        if self.doubt:
            return Notice(Gap.SOURCE_UNVERIFIED, self.doubt)
        return None

    def require_stated_limits(self) -> None:
        gap = self.limits_gap()
        if gap is not None:
            advice = "" if self._is_first_hand else "; name a folder that `detect` wrote"  # a run's doubt has its own
            raise UsageError(f"these results cannot show that nothing else is there: {gap}{advice}", code=gap.code)

    def require_searched(self, class_ids: Collection[int], names: Mapping[int, str]) -> None:
        """Refuse a question about classes that were not looked for."""
        gap = self.class_gap(class_ids, names)
        if gap is not None:
            raise UsageError(f"{gap}; detect again", code=gap.code)

    def require_region(self, region: Region | None) -> None:
        """Refuse a question about another region than the one that an export was cut down to."""
        if self.region and (region is None or region.outline != self.region):
            raise UsageError(
                "an export with --region lacks the boxes outside it; pass the same --region, or name the run's folder",
                code=Gap.NOT_SEARCHED,
            )

    def require_threshold(self, conf: float | None) -> None:
        """Refuse a threshold that the recorded scores cannot apply. None stands for the results' own."""
        gap = self.threshold_gap(conf)
        if gap is not None:
            raise UsageError(gap.message, code=gap.code)

    def is_cut_off(self, capped: bool, scores: Sequence[float], conf: float | None, cut_off_at: float = 0.0) -> bool:
        """Tell whether a cap may have dropped boxes above `conf`, given a record's flag and all its scores.

        The flag answers for the run's own threshold, which None stands for, and for any higher one. The boxes that
        were dropped scored no more than the weakest box that was kept, or than `cut_off_at` if a model dropped them.
        """
        if conf is None or (capped and conf == self.conf):
            return capped
        reaches_lower = self.conf is None or conf < self.conf
        if reaches_lower and cut_off_at > max(conf, 0):
            return True
        is_full = reaches_lower and self.max_boxes is not None and len(scores) >= self.max_boxes
        return (capped or is_full) and min(scores, default=1.0) >= conf

    def output_gap(self, flags: OutputFlags, scores: Sequence[float], conf: float | None) -> Notice | None:
        """As `record_gap`, from the flags and all scores of a record that did not fail."""
        if self.is_cut_off(flags.capped, scores, conf, flags.cut_off_at):
            return Notice(Gap.CUT_OFF, "boxes were cut off by --max-det or by the model's own limit")
        if flags.invalid:
            return Notice(Gap.INVALID_OUTPUT, "the model's output held NaN or infinity, so boxes may be missing")
        return None

    def record_gap(self, record: Record, conf: float | None = None) -> Notice | None:
        """Return why a record may lack boxes above `conf`, or None if it has them all."""
        if record.error is not None:
            return Notice(Gap.FAILED, record.error)
        found = record.detections
        scores = found.scores if found.tracks is None else found.scores[~found.interpolated]
        return self.output_gap(found, scores.tolist() + record.below.scores.tolist(), conf)

    def video_gap(self, frames: Collection[int] = (), path: PathLike | None = None) -> Notice | None:
        """Return why the records of a video that did not fail may not cover all its frames, or None if they do.

        Only a run is sure to state its --every and whether it is finished. In other results, the recorded `frames`
        must follow one another, and be as many as the video at `path` has.
        """
        if not self.finished:
            return Notice(Gap.UNFINISHED, "the run is unfinished, and may lack some of its frames")
        if self.every > 1:
            return Notice(Gap.SKIPPED_FRAMES, f"the run looked at only one frame in {self.every} (--every)")
        if not frames or self._is_first_hand:
            return None
        is_unbroken = min(frames) <= 1 and 0 < max(frames) - min(frames) < len(frames)
        if not is_unbroken or (path is not None and has_more_frames(path, len(set(frames)))):
            return Notice(Gap.SKIPPED_FRAMES, "the results hold only some of its frames")
        return None

    def unseen_boxes_gap(self) -> Notice | None:
        """Return why a video may hold objects of which no box was recorded, or None."""
        return self.video_gap() or (_TRACKS_ONLY if self.tracks_only else None)

    def source_gap(self, key: str, path: PathLike) -> Notice | None:
        """Return why the record of `key` may not describe all of the file at `path` as it is now, or None if it does.

        Another tool's results record nothing of their files, so the user's pairing of the two is trusted.
        """
        gap = self.identity_gap(key, path) or self.pages_gap(key, path)
        if gap is None and self.doubt and self._is_first_hand:
            return Notice(Gap.SOURCE_UNVERIFIED, self.doubt)  # its ledger has the files as `post` found them
        return gap

    def proof_gap(
        self, key: str, path: PathLike, size_wh: tuple[int, int] = (0, 0), taken: str | None = None
    ) -> Notice | None:
        """As `source_gap`, before a file is deleted or shared.

        Without a ledger, a file is not trusted if it is newer than its results. Copying those makes them newer in turn,
        so a photo must also have the size and the time of capture that its record states.
        """
        gap = self.photo_gap(path, size_wh, taken)
        if gap is not None:
            return gap
        if self.files is not None and self.files.are_older_than(path):
            message = f"it is newer than the results (if it was only copied, touch {self.files.describing(path)})"
            return Notice(Gap.SOURCE_UNVERIFIED, message)
        return self.source_gap(key, path)

    def photo_gap(self, path: PathLike | None, size_wh: tuple[int, int], taken: str | None) -> Notice | None:
        """Return why a photo is evidently not the one that results without a ledger describe, or None."""
        if self.sources is None and path is not None and is_another_photo(path, size_wh, taken):
            return Notice(Gap.SOURCE_CHANGED, "its size or time of capture is not the one in the results")
        return None

    def identity_gap(self, key: str, path: PathLike) -> Notice | None:
        """Return why the file at `path` may not be the one that was run, or None if it is."""
        if self.sources is None:
            return None
        state = self.sources.state_of(key, path)
        return None if state is SourceState.SAME else _SOURCE_GAPS[state]

    def pages_gap(self, key: str, path: PathLike | None) -> Notice | None:
        """Return what a file holds beyond the part that was run. It is opened only if the ledger does not say."""
        entry = None if self.sources is None else self.sources.entry(key)
        if entry is not None and entry.has_more_pages is not None:
            return _MORE_PAGES if entry.has_more_pages else None
        if path is None:
            return None
        if has_more_pages(path):
            return _MORE_PAGES
        return _MORE_TRACKS if has_more_tracks(path) else None

    def fingerprints(self) -> dict[str, Fingerprint]:
        """Return, by key, what the results remember of each source's content."""
        return {} if self.sources is None else self.sources.fingerprints()

    def known_source_gap(self, key: str, path: PathLike | None) -> Notice | None:
        """As `source_gap`, for a command that works without the images: only what the file itself shows counts.

        A file that is there but cannot be verified gets one warning.
        """
        if path is None:
            return None
        if self.sources is not None:
            state = self.sources.state_of(key, path)
            if state is SourceState.CHANGED:
                return _SOURCE_GAPS[state]
            if state is SourceState.UNVERIFIED and not self.sources.has_warned:
                self.sources.has_warned = True
                message = f"{key}, and perhaps other files, cannot be verified to be those that the run looked at"
                warn(Notice(Gap.SOURCE_UNVERIFIED, message))
        return self.pages_gap(key, path)
