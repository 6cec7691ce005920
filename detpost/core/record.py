"""One picture's result, as it is stored."""

from dataclasses import dataclass, field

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
