"""Telling a box with keypoints from a polygon, which YOLO's lines leave open."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from detpost.arrays import Floats
from detpost.data.coverage import Guess
from detpost.errors import FormatError
from detpost.formats.reading import ReadRequest, parse_points
from detpost.shapes.keypoints import VISIBLE

BOX_ADVICE = 'write "class x y width height [score]", with the centre and size as fractions'


def split_pose(words: list[str], shape: tuple[int, int] | None) -> tuple[Floats | None, list[str]]:
    """Split what follows a box into keypoints, and the score if there is one. A point at 0, 0 is not labelled."""
    count = shape[0] * shape[1] if shape else 0
    if shape is None or len(words) - count not in (0, 1):
        return None, words
    try:
        points = parse_points(words[:count], shape[1], "keypoints")
    except FormatError:
        return None, words
    return points if shape[1] == 3 else np.column_stack([points, VISIBLE * (points > 0).any(1)]), words[count:]


def find_pose(
    request: ReadRequest, lines: Sequence[tuple[str, list[str]]], stated: tuple[int, int] | None
) -> tuple[int, int] | None:
    """Return the shape of the lines' keypoints, if they have some. `stated` is from a data.yaml that lies near."""
    long_rows = _long_rows(lines)
    if not long_rows:
        return None
    place, rows = next(iter(long_rows)), list(long_rows.values())
    lengths = {len(row) - 4 for row in rows}
    if stated and len(lengths) == 1 and min(lengths) - stated[0] * stated[1] in (0, 1):
        return stated
    if all(map(_is_outline, rows)):
        return None
    values = _values_per_point(rows, lengths)
    if values is not None:
        points, rest = divmod(min(lengths), values)
        if rest > 1 or len(lengths) > 1:
            raise FormatError(f"{place}: a track id seems to follow the keypoints; write the lines without it")
        message = f"{place}: read as a box and keypoints, not a polygon; kpt_shape is taken for [{points}, {values}]"
        request.guess(Guess.POSE_LAYOUT, message)
        return points, values
    if all(row[-1] == 1 and len(row) % 2 == 0 for row in rows):
        raise FormatError(f"{place}: the last column looks like a track id; {BOX_ADVICE}")
    return None


def _long_rows(lines: Sequence[tuple[str, list[str]]]) -> dict[str, list[float]]:
    """Return, by place, the numbers after the class of each line that holds more than a box and a score."""
    rows = {}
    for place, words in lines:
        with suppress(ValueError):  # reported when the line is read
            if len(words) > 6 and all(abs(value) < 1e9 for value in map(float, words)):
                rows[place] = [*map(float, words[1:])]
    return rows


def _values_per_point(rows: list[list[float]], lengths: set[int]) -> int | None:
    """Return 2 or 3 if most rows are poses when read so."""
    if max(lengths) - min(lengths) > 1:  # every pose has the same number of points, give or take a track id
        return None
    trials = (2, 3) if min(lengths) > 7 else (3, 2)  # many scores seldom pass for coordinates
    return next((values for values in trials if 2 * sum(_is_pose(row, values) for row in rows) > len(rows)), None)


def _is_outline(values: list[float]) -> bool:
    """Tell whether four or more points go once around their centre, which a box and its keypoints seldom do."""
    points = np.reshape(values[: len(values) // 2 * 2], (-1, 2))
    angles = np.arctan2(*(points - points.mean(0)).T)
    turns = (np.diff(angles, append=angles[0]) + np.pi) % (2 * np.pi) - np.pi
    return len(points) >= 4 and bool(np.allclose([abs(turns.sum()), abs(turns).sum()], 2 * np.pi))


def _is_pose(row: list[float], values: int) -> bool:
    """Tell whether the first four numbers are a box in the image that holds most of the further points."""
    x, y, width, height, *rest = row
    if len(rest) in (4, 5, 6, 7) and abs(x + rest[0] - width - rest[2]) + abs(y + rest[1] - height - rest[3]) < 1e-3:
        return False  # the corners of a rectangle, upright or not
    if max(abs(x - 0.5) + width / 2, abs(y - 0.5) + height / 2) > 0.52:
        return False
    points = np.reshape(rest[: len(rest) // values * values], (-1, values))[:, :2]
    points = points[points.any(1)]
    # A traced polygon starts with its topmost point, and its steps are short.
    path = np.reshape(row[: len(row) // 2 * 2], (-1, 2))
    if len(path) > 4 and y == path[:, 1].min() and np.abs(path[1] - path[0]).max() <= np.ptp(path[1:], axis=0).max():
        return False
    inside = (np.abs(points - (x, y)) <= (0.6 * width, 0.6 * height)).all(1)
    return len(rest) >= values and bool(inside.sum() >= 0.7 * len(inside))
