"""Bisect for the few quantisers that do the harm."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from functools import cache
from itertools import pairwise
from typing import TypeVar

_Item = TypeVar("_Item")

_HARMFUL = 0.05  # the least loss of agreement that is followed up
_SLACK = 0.02  # agreement that is not worth more tensors in float
_FOR_PRUNING = 5


def find_culprits(
    suspects: Sequence[_Item], agreement_without: Callable[[Collection[_Item]], float], trials: int
) -> dict[_Item, float]:
    """Return the culprits, worst first, each with the agreement that it leaves on its own.

    The likeliest suspects come first. `agreement_without` bypasses some of them, and is called `trials` times at most.
    """

    @cache
    def alone(group: tuple[_Item, ...]) -> float:
        # With all others in float, no culprit can hide behind another.
        return agreement_without(set(suspects) - set(group))

    edges = [0, *(2**power for power in range(len(suspects).bit_length() + 1))]
    groups = [tuple(suspects[start:end]) for start, end in pairwise(edges) if start < len(suspects)]
    while True:
        groups = sorted((group for group in groups if alone(group) < 1 - _HARMFUL), key=alone)
        worst = next((group for group in groups if len(group) > 1), None)
        if worst is None or alone.cache_info().misses + 2 > trials - _FOR_PRUNING:
            break
        groups.remove(worst)
        groups += [worst[: len(worst) // 2], worst[len(worst) // 2 :]]
    if not (singles := [group[0] for group in groups if len(group) == 1][: 2 ** (_FOR_PRUNING - 1) - 1]):
        return {}
    enough = agreement_without(singles) - _SLACK
    needed = bisect_left(range(len(singles)), True, key=lambda count: agreement_without(singles[:count]) >= enough)
    return {single: alone((single,)) for single in singles[:needed]}
