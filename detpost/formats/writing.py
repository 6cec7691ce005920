"""What a format's `write` is given."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, TypeAlias

from detpost.core.record import Record
from detpost.formats.label_paths import label_paths

ImageKey: TypeAlias = tuple[str, int | None]  # an image, or a video and a frame


class RecordStream(Protocol):
    def __call__(
        self, titles: Collection[str] | None = None, class_ids: Collection[int] | None = None
    ) -> Iterator[Record]:
        """Yield the records with the boxes to write, perhaps only of some images and classes. Call it once."""


@dataclass(frozen=True, eq=False)
class WriteRequest:
    records: RecordStream
    keys: Sequence[ImageKey]  # sorted; those that failed too, so that ids and file names do not depend on them
    sizes: Mapping[str, tuple[int, int]]  # by title, of the images to write
    names: Mapping[int, str]  # of all classes
    class_ids: Collection[int] | None  # those that --classes chose
    box_counts: Mapping[int, int]  # by class id, of the chosen classes
    scores: bool = False
    dataset: bool = False
    truth: Path | None = None
    shapes: Sequence[str] = ()  # the kinds to write
    point_count: int = 0  # of a box's keypoints, if those are written
    has_tracks: bool = False  # the source has, so a box without a track number is a flicker
    gaps_note: str = ""  # what the run lacks; the writer of a single file puts it where its consumer passes over it
    losses: Counter[str] = field(default_factory=Counter)  # the writer counts objects here by what they lose

    def label_files(self, folder: str, suffix: str, text_of: Callable[[Record], str]) -> Iterator[tuple[str, str]]:
        """Yield a path and a text for each image."""
        paths = dict(zip(self.keys, label_paths(self.keys, suffix), strict=True))
        for record in self.records():
            yield f"{folder}/{paths[record.image, record.frame]}", text_of(record)
