"""One picture's result, as it is stored."""

from dataclasses import dataclass, field
from math import inf

from detpost.core.detections import Detections


@dataclass(frozen=True, eq=False)
class Record:
    """Either a size with detections, or an error. "Nothing found" is an empty `detections` without an error."""

    image: str  # the key: a relative path with forward slashes
    width: int = 0  # of the upright picture; 0 where a format does not tell
    height: int = 0
    detections: Detections = field(default_factory=Detections.empty)
    below: Detections = field(default_factory=Detections.empty)  # between the floor and conf
    error: str | None = None
    frame: int | None = None  # of a video, from 0
    time: float | None = None  # of that frame, in seconds

    @property
    def key(self) -> tuple[str, float]:
        """Unique within a run, and in the report's order: what went wrong with a video follows its frames."""
        return self.image, inf if self.frame is None else self.frame

    @property
    def title(self) -> str:
        return self.image if self.frame is None else f"{self.image}#{self.frame}"
