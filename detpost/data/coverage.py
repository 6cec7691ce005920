"""What a set of results cannot answer.

"No dog was recorded" means "there is no dog" only where detpost looked: at that file as it is now, all of it, for
dogs, down to that score, with no cap cutting boxes off. Commands ask `Coverage`; none works this out alone.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Protocol

from detpost.core.record import Record
from detpost.core.text import first_few
from detpost.data.source_check import Fingerprint, SourceCheck, SourceState
from detpost.errors import Notice, UsageError, warn
from detpost.media.pages import has_more_pages, has_more_tracks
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
    SourceState.MISSING: Notice(Gap.SOURCE_MISSING, "the file is not there; --images names the images' folder"),
    SourceState.CHANGED: Notice(Gap.SOURCE_CHANGED, "it has changed since the run"),
    SourceState.UNVERIFIED: Notice(Gap.SOURCE_UNVERIFIED, "the run does not show that this is the file it looked at"),
}
_MORE_PAGES = Notice(Gap.MORE_PAGES, "only the first of its pages or frames was run")
_MORE_TRACKS = Notice(Gap.MORE_PAGES, "only the first of its video tracks was run")


@dataclass(frozen=True, eq=False)
class Coverage:
    """The defaults describe results that cover everything. A reader states where its file falls short."""

    finished: bool = True  # every source was run
    lists_empty: bool = True  # an image without boxes has a record too
    has_scores: bool = True  # if not, every score is 1
    conf: float | None = None  # the run's own threshold, for which a record's `capped` flag answers
    floor: float | None = None  # no box with a lower score was recorded
    model_floor: float | None = None  # a threshold inside the model, which may lie above the floor
    searched: frozenset[int] | None = None  # the class ids that were looked for; None for all
    searched_names: frozenset[str] = frozenset()  # the same in an export, which may name only the classes of its boxes
    max_boxes: int | None = None  # an image with this many recorded boxes may have had more
    every: int = 1  # only one in so many of a video's frames was run
    unlabelled: int = 0  # images of ground truth that have no label file, and are taken to hold no objects
    guesses: tuple[Notice, ...] = ()  # each with a code from `Guess`
    sources: SourceCheck | None = field(default=None, repr=False)  # None where the format records nothing of the files

    @classmethod
    def of_run(cls, run: Run) -> "Coverage":
        settings = run.info.settings
        # Tracks that were made of another tool's results, without their videos, know no more of the files than those.
        has_ledger = bool(run.header) and not (run.info.tracked_from and run.info.sources.root is None)
        return cls(
            finished=run.finished,
            conf=settings.conf,
            floor=settings.floor,
            model_floor=run.info.baked.conf,
            searched=None if settings.classes is None else frozenset(settings.classes),
            max_boxes=settings.max_det,
            every=settings.every,
            sources=SourceCheck(run.path.parent / LEDGER) if has_ledger else None,
        )

    def unsearched(self, class_ids: Collection[int]) -> list[int]:
        """Return those of the classes that were not looked for."""
        if self.searched is None:
            return []
        return sorted(set(class_ids) - self.searched)

    def is_limited_to_some(self, names: Mapping[int, str]) -> bool:
        """Tell whether the run left out some of the model's classes, which are these if they have names."""
        return self.searched is not None and bool(self.searched_names or not names or self.unsearched(names))

    def searched_labels(self, names: Mapping[int, str]) -> list[str]:
        """Return the names of the classes that the results are limited to, or none if they cover all."""
        if not self.is_limited_to_some(names):
            return []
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
        if self.model_floor is not None and conf < min(self.model_floor - 1e-6, self.conf or 1):
            return Notice(
                Gap.UNDER_FLOOR,
                f"--conf {conf:g} is under the model's own threshold: it gives no box below {self.model_floor:g}",
            )
        return None

    def require_searched(self, class_ids: Collection[int], names: Mapping[int, str]) -> None:
        """Refuse a question about classes that were not looked for."""
        gap = self.class_gap(class_ids, names)
        if gap is not None:
            raise UsageError(f"{gap}; detect again", code=gap.code)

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

    def video_gap(self, frames: Collection[int] = ()) -> Notice | None:
        """Return why the records of a video that did not fail may not cover all its frames, or None if they do.

        Only a run is sure to state its --every, so in other results the recorded `frames` must follow one another.
        """
        if not self.finished:
            return Notice(Gap.UNFINISHED, "the run is unfinished, and may lack some of its frames")
        if self.every > 1:
            return Notice(Gap.SKIPPED_FRAMES, f"the run looked at only one frame in {self.every} (--every)")
        if frames and self.sources is None and not (min(frames) <= 1 and 0 < max(frames) - min(frames) < len(frames)):
            return Notice(Gap.SKIPPED_FRAMES, "the results hold only some of its frames")
        return None

    def source_gap(self, key: str, path: PathLike) -> Notice | None:
        """Return why the record of `key` may not describe all of the file at `path` as it is now, or None if it does.

        Another tool's results record nothing of their files, so the user's pairing of the two is trusted.
        """
        return self.identity_gap(key, path) or self.pages_gap(key, path)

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
