"""What a diff reports about the bug behind its changes. The `causes` layer fills these in."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Cause:
    kind: str
    detail: str
    bug: str
    explains: int | None  # changes; with several causes, all of them together; None where nothing was measured
    of: int
    side: str | None = None  # None where the data cannot tell
    parameters: dict[str, Any] = field(default_factory=dict)
    left: dict[str, int] = field(default_factory=dict)  # the changes that remain once it is undone, by kind
    undone: bool = False  # it was undone or replayed, and what is left was counted
    proven: bool = False  # running the model again reproduced B, or fixed it
    likely: bool = False  # running the model again points to it, without proof
    flags: list[str] = field(default_factory=list)  # the options of `detect` that reproduce B, for all causes together
    shape: str | None = None  # the kind of shape that is at fault; None for the boxes


@dataclass(frozen=True)
class Replay:
    """What running the model again has shown."""

    lines: list[str]  # the answer first
    inferences: int = 0
    ruled_out: tuple[str, ...] = ()
