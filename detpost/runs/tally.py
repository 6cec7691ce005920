"""A run's totals, summary and warnings."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from detpost.core.record import Record
from detpost.core.suffixes import is_video
from detpost.core.text import counted
from detpost.core.tracks import NO_TRACK
from detpost.errors import log

_MOST_FAILURES_LOGGED = 20
_STAGES = {
    "read": "reading",
    "infer": "inference",
    "post-process": "post-processing",
    "draw": "drawing",
    "write": "writing",
}


@dataclass
class Tally:
    images: int = 0  # records, frames among them
    frames: int = 0
    failed: int = 0
    failed_videos: int = 0
    empty: int = 0
    reused: int = 0
    boxes: Counter[str] = field(default_factory=Counter)
    tracks: Counter[str] = field(default_factory=Counter)
    capped: int = 0
    most_boxes: int = 0  # of one record
    has_model_limit: bool = False
    invalid_rows: int = 0
    invalid_images: int = 0
    folder: Path | None = None
    best_below: float = 0.0
    seconds: Counter[str] = field(default_factory=Counter)  # by stage, summed over the workers
    at_once: dict[str, int] = field(default_factory=dict)  # by stage; the others share "cores"
    _video: str = ""  # the latest with tracks
    _video_tracks: set[int] = field(default_factory=set)

    def add(self, record: Record) -> None:
        self.images += 1
        self.frames += record.frame is not None
        if record.error is not None:
            self.failed += 1
            self.failed_videos += record.frame is None and is_video(record.image)
            if self.failed <= _MOST_FAILURES_LOGGED:
                log.warning("%s: %s", record.title, record.error)
            return
        found = record.detections
        self.boxes.update(found.labels)
        if found.tracks is not None:
            self._add_tracks(record)
        self.empty += not len(found)
        self.capped += found.capped
        self.most_boxes = max(self.most_boxes, len(found))
        self.has_model_limit |= found.cut_off_at > 0
        self.invalid_rows += found.invalid
        self.invalid_images += found.invalid > 0
        if not self.boxes:
            self.best_below = max(self.best_below, float(record.below.scores.max(initial=0)))

    def _add_tracks(self, record: Record) -> None:
        if record.image != self._video:
            self._video, self._video_tracks = record.image, set()
        found = record.detections
        for track, class_id in zip(found.track_ids.tolist(), found.class_ids.tolist(), strict=True):
            if track not in self._video_tracks and track != NO_TRACK:
                self._video_tracks.add(track)
                self.tracks[found.label(class_id)] += 1

    @property
    def found_nothing(self) -> bool:
        return self.empty > 0 and not self.boxes

    def warn_of_losses(self, max_det: int) -> None:
        capped = counted(self.capped, "image")
        if self.capped and self.has_model_limit and self.most_boxes < max_det:
            log.warning("the model's own limit cut boxes off in %s; raise it, or use a small --tile", capped)
        elif self.capped:
            log.warning("--max-det cut boxes off in %s; raise it above %d", capped, max(max_det, self.most_boxes))
        if self.invalid_rows:
            rows = counted(self.invalid_rows, "row")
            images = counted(self.invalid_images, "image")
            log.warning("%s of the model's output held NaN or infinity, in %s; boxes may be missing", rows, images)

    def slowest_stage(self) -> str:
        """Name the stage that took longest, allowing for how much of it runs at once."""
        loads = {stage: self.seconds[stage] / lanes for stage, lanes in self.at_once.items()}
        sharing = {stage: seconds for stage, seconds in self.seconds.items() if stage not in loads}
        if sharing:
            loads[max(sharing, key=sharing.__getitem__)] = sum(sharing.values()) / self.at_once.get("cores", 1)
        return max(loads, key=loads.__getitem__)

    def log_summary(self) -> None:
        log.info("%s, %s", self._sources_text(), _by_class(self.boxes, "box", "boxes"))
        if self.tracks:
            log.info("%s", _by_class(self.tracks, "track", "tracks"))
        if self.seconds:
            spent = ", ".join(f"{stage} {self.seconds[stage]:.2f} s" for stage in _STAGES if stage in self.seconds)
            log.info("time: %s; slowest stage: %s", spent, _STAGES[self.slowest_stage()])
        log.info("saved in %s", self.folder)

    def _sources_text(self) -> str:
        kinds = {"image": self.images - self.frames - self.failed_videos, "video frame": self.frames}
        text = " and ".join(counted(count, kind) for kind, count in kinds.items() if count) or "0 images"
        notes = {"with nothing found": self.empty, "failed": self.failed, "kept from before": self.reused}
        details = ", ".join(f"{count:,} {what}" for what, count in notes.items() if count)
        return f"{text} ({details})" if details else text


def _by_class(counts: Counter[str], noun: str, plural: str) -> str:
    text = counted(counts.total(), noun, plural)
    ranked = sorted(counts.items(), key=lambda item: (-item[1], item[0]))
    classes = ", ".join(f"{label} {count:,}" for label, count in ranked)
    return f"{text}: {classes}" if classes else text
