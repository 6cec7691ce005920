"""What tracking adds to the boxes of one frame."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from detpost.arrays import Bools, Ints

NO_TRACK = -1
SAME_CLASS = -1


@dataclass(frozen=True, eq=False)
class TrackColumns:
    """Parallel arrays, one row a box. They also hold all that is needed to undo the tracking."""

    ids: Ints  # unique within a video; NO_TRACK for a box that is in no track
    interpolated: Bools  # the box fills a gap, and the model did not give it
    from_below: Bools  # the box scored under the threshold, and is listed because it continues a track
    detected_as: Ints  # the class that the model gave, where the track has another; otherwise SAME_CLASS

    @classmethod
    def of(cls, ids: Any, interpolated: Any = None) -> "TrackColumns":
        """Build from array-likes, for boxes that tracking did not change."""
        ids = np.array(ids, np.int64)
        unmarked = np.zeros(len(ids), bool)
        flags = unmarked if interpolated is None else np.array(interpolated, bool)
        return cls(ids, flags, unmarked, np.full(len(ids), SAME_CLASS))

    @classmethod
    def untracked(cls, count: int) -> "TrackColumns":
        return cls.of(np.full(count, NO_TRACK))

    @classmethod
    def concat(cls, parts: Sequence["TrackColumns"]) -> "TrackColumns":
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: Any) -> "TrackColumns":
        return TrackColumns(self.ids[rows], self.interpolated[rows], self.from_below[rows], self.detected_as[rows])


def with_best_class(top_classes: Ints, class_ids: Ints) -> Ints:
    """Give each box (n, k) another best class (n,). If that was a further label, the two change places."""
    best, wanted = top_classes[:, :1], class_ids[:, None]
    changed = np.where(top_classes == wanted, best, top_classes)
    changed[:, 0] = class_ids
    return changed
