"""The annotated MP4 of a tracked video. It takes a pass of its own, since tracks are known only at the end."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from detpost.core.files import atomic_writer
from detpost.core.record import Record
from detpost.data.recorded_images import check_size, frame_numbered
from detpost.drawing.overlays import Annotator, only_tracked
from detpost.drawing.style import Style
from detpost.errors import ImageError
from detpost.media.mp4 import Mp4
from detpost.media.video import Video
from detpost.settings import Levels


class FrameReading(NamedTuple):
    """How the run read the video."""

    levels: Levels
    every: int
    max_pixels: int


@dataclass
class TrackedVideo:
    source: Path
    target: Path
    scratch: Path
    reading: FrameReading
    style: Style
    problem: str | None = None  # why there is no MP4, once the records have passed

    def drawing(self, records: Iterable[Record]) -> Generator[Record, None, None]:
        """Pass all of a video's records on, and write the MP4 meanwhile."""
        waiting = iter(records)
        first = next(waiting, None)
        if first is None:
            return
        waiting = chain([first], waiting)
        try:
            if first.frame is not None:
                yield from self._drawn(waiting, first.image)
        except ImageError as error:
            self.problem = str(error)
        yield from waiting

    def _drawn(self, records: Iterator[Record], key: str) -> Iterator[Record]:
        annotate = Annotator(self.style)
        with ExitStack() as stack:
            video = stack.enter_context(Video(self.source, self.reading.max_pixels))
            partial = stack.enter_context(atomic_writer(self.target, self.scratch))
            mp4 = stack.enter_context(Mp4(Path(partial.name), video, key))
            frames = video.frames()
            for record in records:
                yield record
                if record.frame is not None:
                    frame = frame_numbered(record, frames, video)
                    pixels = frame.pixels(self.reading.levels)
                    check_size(pixels.shape[1::-1], record)
                    mp4.add(frame, annotate(pixels, replace(record, detections=only_tracked(record.detections))))
            # The last sampled frame stands for those that follow it.
            deque(islice(frames, self.reading.every), 0)
            mp4.finish()
