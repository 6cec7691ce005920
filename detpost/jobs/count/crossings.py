"""When a track crosses a line.

A box's centre may pass over a line many times while the box jitters on it. So a side counts as reached only once the
whole box is on it, or the track ends there, and a crossing is the way from one side that was reached to the other.
"""

import math
from typing import Generic, NamedTuple, TypeVar

from detpost.core.region import Line

_Moment = TypeVar("_Moment")


class Crossing(NamedTuple, Generic[_Moment]):
    is_forward: bool
    point: tuple[float, float]  # where the centre passed over the line
    moment: _Moment  # the first at which it was beyond


class LineWatch(Generic[_Moment]):
    """Follows one track past one line. Give it the boxes in order, and then call `finish`."""

    __slots__ = ("_crossings", "_last", "_latest_pass", "_line", "_net_passes", "_normal", "_settled")

    def __init__(self, line: Line) -> None:
        self._line = line
        self._normal = line.forward
        self._crossings: list[Crossing[_Moment]] = []
        # The centre, its distance from the line (positive on the forward side), and the box's reach across it.
        self._last: tuple[float, float, float, float] | None = None
        self._settled = 0.0, 0.0  # the distance and the reach where the track last reached a side, or began
        self._net_passes = 0  # since then, between the line's ends: forward less backward
        self._latest_pass: dict[bool, Crossing[_Moment]] = {}  # in each direction

    def step(self, box: tuple[float, float, float, float], moment: _Moment) -> None:
        left, top, right, bottom = box
        normal_x, normal_y = self._normal
        start_x, start_y = self._line.start
        x, y = (left + right) / 2, (top + bottom) / 2
        distance = (x - start_x) * normal_x + (y - start_y) * normal_y
        reach = (abs((right - left) * normal_x) + abs((bottom - top) * normal_y)) / 2
        last, self._last = self._last, (x, y, distance, reach)
        if last is not None and (last[2] > 0) != (distance > 0):
            share = last[2] / (last[2] - distance)
            point = last[0] + share * (x - last[0]), last[1] + share * (y - last[1])
            self._note_pass(Crossing(distance > 0, point, moment))
        if last is None or abs(distance) > reach:
            if self._net_passes:
                self._settle(distance, reach)
            self._settled = distance, reach

    def finish(self) -> list[Crossing[_Moment]]:
        if self._last is not None and self._net_passes:
            self._settle(*self._last[2:])
        return self._crossings

    def _note_pass(self, passing: Crossing[_Moment]) -> None:
        ends = self._line.start, self._line.end
        if max(math.dist(passing.point, end) for end in ends) <= math.dist(*ends):
            self._net_passes += 1 if passing.is_forward else -1
            self._latest_pass[passing.is_forward] = passing

    def _settle(self, distance: float, reach: float) -> None:
        earlier_distance, earlier_reach = self._settled
        is_forward = self._net_passes > 0
        has_changed_side = (earlier_distance > 0) != is_forward and (distance > 0) == is_forward
        # An object that stands on the line from its first frame to its last has not crossed it.
        has_moved = abs(distance - earlier_distance) >= min(reach, earlier_reach)
        if has_changed_side and has_moved:
            self._crossings.append(self._latest_pass[is_forward])
        self._net_passes = 0
