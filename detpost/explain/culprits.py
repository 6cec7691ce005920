"""Bisect for the few quantisers that do the harm."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from itertools import pairwise
from typing import TypeVar

_Item = TypeVar("_Item")

_HARMFUL = 0.05  # the least loss of agreement that is followed up
_SLACK = 0.02  # agreement that is not worth more tensors in float
_FOR_PRUNING, _PARTS = 5, 5
FOR_ACCOMPLICES = 2 + _PARTS  # trials


def find_culprits(
    suspects: Sequence[_Item], agreement_without: Callable[[Collection[_Item]], float], trials: int
) -> dict[_Item, float]:
    """Return the culprits, worst first, each with the agreement that it leaves on its own.

    The likeliest suspects come first. `agreement_without` bypasses some of them, and is called `trials` times at most.
    """

    tried: dict[tuple[_Item, ...], float] = {}

    def harm_of(group: tuple[_Item, ...]) -> float:
        # With all others in float, no culprit can hide behind another.
        tried[group] = agreement_without(set(suspects) - set(group))
        return 1 - tried[group]

    edges = [0, *(2**power for power in range(len(suspects).bit_length() + 1))]
    groups = (tuple(suspects[start:end]) for start, end in pairwise(edges) if start < len(suspects))
    harms = {group: harm_of(group) for group in groups}
    while len(tried) + 2 <= trials - _FOR_PRUNING:
        if not (open_groups := [group for group, harm in harms.items() if len(group) > 1 and harm > _HARMFUL]):
            break
        # The most harm for the trials that it takes to get down to one.
        worst = max(open_groups, key=lambda group: harms[group] / len(group).bit_length())
        whole, first, second = harms.pop(worst), worst[: len(worst) // 2], worst[len(worst) // 2 :]
        harms[first] = harm_of(first)
        harms[second] = whole - harms[first] if harms[first] < whole / 4 and second[1:] else harm_of(second)
    groups_by_harm = sorted((group for group in harms if harms[group] > _HARMFUL), key=lambda group: -harms[group])
    if not (singles := [group[0] for group in groups_by_harm if len(group) == 1][: 2 ** (_FOR_PRUNING - 1) - 1]):
        return {}
    enough = agreement_without(singles) - _SLACK
    needed = bisect_left(range(len(singles)), True, key=lambda count: agreement_without(singles[:count]) >= enough)
    return {single: round(tried[single,], 3) for single in singles[:needed]}


def find_accomplices(
    group: Sequence[_Item], culprits: Collection[_Item], agreement_without: Callable[[Collection[_Item]], float]
) -> list[_Item]:
    """Return those of a group that do little harm each, but a clear one together."""
    kept = [item for item in group if item not in culprits]
    if not kept or (best := agreement_without([*culprits, *kept])) < agreement_without(culprits) + _SLACK:
        return []
    size = -(-len(kept) // _PARTS)
    for part in [kept[start : start + size] for start in range(0, len(kept), size)]:
        fewer = [item for item in kept if item not in part]
        if agreement_without([*culprits, *fewer]) >= best - _SLACK / 2:
            kept = fewer
    return kept
