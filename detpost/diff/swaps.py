"""Suppressed candidates are not recorded, so a change is put down to NMS only where it looks like chance."""

import numpy as np

from detpost.core.detections import Floats, Ints
from detpost.diff.table import Mask, Table

_SHARE_AT_MOST = 0.15  # of the pairs; more are a drift
_FEWEST_OF_A_GROUP = 3
_SAME_SIZE = 0.05  # pixels


def slid(a: Floats, b: Floats) -> Mask:
    """Tell which boxes kept their very size. Another candidate would have a size of its own."""
    change = b - a
    kept: Mask = np.all(np.abs(change[:, 2:] - change[:, :2]) <= _SAME_SIZE, axis=1)
    return kept


def one_sided(ups: int, downs: int) -> bool:
    """The sign test, at three standard deviations: ten of ten are the fewest that fail it."""
    return (ups - downs) ** 2 > 9 * (ups + downs)


def systematic(a: Table, b: Table, suspects: Mask) -> Mask:
    """Of the suspected swaps among pairs of rows, tell those that are too many or too alike to be chance."""
    shifts = b.boxes[suspects] - a.boxes[suspects]
    too_many = len(shifts) > max(1, _SHARE_AT_MOST * len(suspects))
    if too_many or any(one_sided(int((edge > 0).sum()), int((edge < 0).sum())) for edge in shifts.T):
        return suspects
    return suspects & (_most_of_their(a.image, suspects) | _most_of_their(a.classes, suspects))


def _most_of_their(groups: Ints, suspects: Mask) -> Mask:
    _, places, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    counts = np.bincount(places[suspects], minlength=len(sizes))
    most: Mask = ((counts >= _FEWEST_OF_A_GROUP) & (counts * 2 > sizes))[places]
    return most
