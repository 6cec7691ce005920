"""Track one video, in passes over a temporary file, so that memory does not grow with its length."""

import pickle
import tempfile
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise
from math import inf
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from detpost.arrays import Bools, Floats, Ints
from detpost.core.boxes import box_iou, touching_pairs
from detpost.core.iterators import in_batches
from detpost.core.record import Record
from detpost.errors import FormatError, UsageError
from detpost.tracking.filling import Filler
from detpost.tracking.joining import Joiner, Verdicts
from detpost.tracking.linking import NO_FRAGMENT, Linker, Sightings
from detpost.tracking.motion import places_of

DEFAULT_FPS = 30.0
LEAST_EVIDENCE = 0.3  # for a track, in seconds of sure boxes
# Seconds between sampled frames. Of walkers and cars, 6 in 10 links are right at this step, and under half at 1.5.
LONGEST_SAMPLING = 1.0

_BATCH = 64  # frames
_SURE_QUANTILE = 0.8  # of a video's scores; detectors differ in what a sure box scores
# A box's strength is its score as a share of that.
_WEAKEST = 0.1  # a weaker box is passed over
_EVIDENCE_POWER = 4
_TRUSTED_EVIDENCE = 0.4  # the least that a trusted box gives, so that a weak object is kept if it stays in view
_TRUSTED_IF_LISTED = 0.25  # the strength from which a box above the run's threshold is trusted
_TRUSTED = 0.6  # likewise, where nobody has chosen a threshold
_LEAST_SURE_BOXES = 0.5  # where frames lie far apart, one good box is no flicker
_LONGEST_STEP = 0.25  # seconds; frames that lie further apart are taken as a time-lapse, and played faster
_SAME_OBJECT_IOU = 0.8  # for boxes of different classes, both of which NMS leaves


def check_sampling(key: str, every: int, fps: float) -> None:
    """Refuse a video of which too few frames are taken. A time-lapse that is run whole has no more to give."""
    most = max(1, round(LONGEST_SAMPLING * fps))
    if every > most:
        raise UsageError(
            f"{key} cannot be tracked with --every {every}: its frames then lie {every / fps:.3g} seconds apart, "
            f"too far to tell which boxes are one object; detect with --every {most} or less",
            code="too-coarse",
        )


def track_video(
    records: Iterable[Record], scratch: Path | None = None, fps: float = DEFAULT_FPS, has_threshold: bool = True
) -> Generator[Record, None, None]:
    """Yield a video's records with tracks, once all have been read. Those that were tracked before are tracked anew.

    The temporary files go to `scratch`. `fps` gives the times of frames that have none. Without `has_threshold`, the
    listed boxes are all that the detector gave, however weak.
    """
    with tempfile.TemporaryFile(dir=scratch) as stored, tempfile.TemporaryFile(dir=scratch) as boxes:
        survey = _Survey(fps)
        for batch in in_batches(map(Record.as_detected, records), _BATCH):
            _dump(batch, stored)
            frames = [record for record in batch if record.error is None]
            if frames:
                _dump(survey.add(frames), boxes)
        with tempfile.TemporaryFile(dir=scratch) as fragments:
            verdicts = _associate(_loaded(boxes), survey, _TRUSTED_IF_LISTED if has_threshold else _TRUSTED, fragments)
            filler = Filler(survey.names, survey.interval)
            numbers = chain.from_iterable(_by_frame(verdicts, *part) for part in _loaded(fragments))
            for record in chain.from_iterable(_loaded(stored)):
                if record.error is None:
                    yield from filler.add(record, survey.time_of(record), *next(numbers))
                else:
                    filler.add_failed(record)
            yield from filler.finish()


def _dump(item: object, file: IO[bytes]) -> None:
    pickle.dump(item, file, pickle.HIGHEST_PROTOCOL)


def _loaded(file: IO[bytes]) -> Iterator[Any]:
    end = file.tell()
    file.seek(0)
    while file.tell() < end:
        yield pickle.load(file)


class _Boxes(NamedTuple):
    """The boxes of some frames, since arrays for each frame would take most of the time."""

    times: list[float]
    edges: Ints  # where each frame's rows start, and where the last one's end
    boxes: Floats
    scores: Floats
    class_ids: Ints
    is_listed: Bools


@dataclass
class _Survey:
    """What has to be known of the whole video before its boxes can be linked."""

    fps: float
    frames: int = 0
    names: dict[int, str] = field(default_factory=dict)
    _scores: Counter[float] = field(default_factory=Counter)
    _intervals: Counter[float] = field(default_factory=Counter)
    _last_time: float = -inf

    def time_of(self, record: Record) -> float:
        return (record.frame or 0) / self.fps if record.time is None else record.time

    def add(self, frames: Sequence[Record]) -> _Boxes:
        times = list(map(self.time_of, frames))
        for record, time in zip(frames, times, strict=True):
            if not self._last_time < time < inf:
                raise FormatError(f"{record.title} is not later than the frame before it, so it cannot be tracked")
            if self.frames:
                self._intervals[float(f"{time - self._last_time:.3g}")] += 1
            self.frames += 1
            self._last_time = time
        parts = [part for record in frames for part in (record.detections, record.below)]
        for part in parts:
            self.names.update(part.names)
        sizes = list(map(len, parts))
        is_listed = np.tile([True, False], len(frames)).repeat(sizes)
        boxes = np.concatenate([part.boxes for part in parts])
        scores = np.concatenate([part.scores for part in parts])
        class_ids = np.concatenate([part.class_ids for part in parts], dtype=np.int64)
        self._scores.update(scores[is_listed].round(4).tolist())
        return _Boxes(times, np.cumsum([0, *sizes])[::2], boxes, scores, class_ids, is_listed)

    @property
    def sure_score(self) -> float:
        """Strong boxes weigh more, or the many weak ones of a low threshold would set the standard."""
        weights = {score: count * score**2 for score, count in self._scores.items() if score > 0}
        return _quantile(weights, _SURE_QUANTILE, 1.0)

    @property
    def interval(self) -> float:
        """The usual time from one frame to the next."""
        return _quantile(self._intervals, 0.5, 1 / self.fps)


def _quantile(counts: Mapping[float, float], share: float, default: float) -> float:
    if not counts:
        return default
    values, weights = zip(*sorted(counts.items()), strict=True)
    return float(np.quantile(values, share, weights=weights, method="inverted_cdf"))


def _associate(batches: Iterable[_Boxes], survey: _Survey, trusted: float, fragments: IO[bytes]) -> Verdicts:
    """Store the fragment of each box, and return what became of the fragments."""
    interval, sure_score = survey.interval, survey.sure_score
    pace = min(1, _LONGEST_STEP / interval)
    # Evidence is counted in sure boxes. An object cannot be asked to outlast a very short video.
    least_evidence = min(max(LEAST_EVIDENCE / interval, _LEAST_SURE_BOXES), survey.frames / 3)
    linker = Linker()
    joiner = Joiner(linker, least_evidence)
    for batch in batches:
        strengths = np.minimum(batch.scores / sure_score, 1)
        evidence = np.maximum(strengths**_EVIDENCE_POWER, np.where(strengths >= trusted, _TRUSTED_EVIDENCE, 0))
        evidence[~batch.is_listed] = 0
        used = np.flatnonzero((strengths > _WEAKEST) & ~_is_duplicate(batch))
        places, class_ids = places_of(batch.boxes[used]), batch.class_ids[used]
        strengths, evidence = strengths[used], evidence[used]
        numbers = np.full(len(batch.boxes), NO_FRAGMENT)
        for time, (start, end) in zip(batch.times, pairwise(used.searchsorted(batch.edges).tolist()), strict=True):
            rows = slice(start, end)
            frame = Sightings(time * pace, places[rows], class_ids[rows], strengths[rows], evidence[rows])
            numbers[used[rows]], ended = linker.link(frame)
            joiner.add(ended, frame.time)
        _dump((numbers, batch.edges), fragments)
    return joiner.finish()


def _is_duplicate(batch: _Boxes) -> Bools:
    """Mark the boxes that give another class to the object of a stronger box."""
    boxes, scores, class_ids = batch.boxes, batch.scores, batch.class_ids
    is_duplicate = np.zeros(len(boxes), bool)
    if (class_ids == class_ids[:1]).all():
        return is_duplicate
    frames = np.arange(len(batch.times)).repeat(np.diff(batch.edges))
    for first, second in touching_pairs(frames, boxes, frames, boxes):
        is_same = (class_ids[first] < class_ids[second]) & (box_iou(boxes[first], boxes[second]) > _SAME_OBJECT_IOU)
        is_duplicate[np.where(scores[first] < scores[second], first, second)[is_same]] = True
    return is_duplicate


def _by_frame(verdicts: Verdicts, numbers: Ints, edges: Ints) -> Iterator[tuple[list[int], list[int]]]:
    """Yield each frame's track numbers, and the classes of those tracks."""
    track_ids, class_ids = verdicts.track_ids[numbers].tolist(), verdicts.class_ids[numbers].tolist()
    for start, end in pairwise(edges.tolist()):
        yield track_ids[start:end], class_ids[start:end]
