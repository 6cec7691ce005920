"""Bisect for the few quantisers that do the harm."""

import math
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TypeVar

_Item = TypeVar("_Item")

_HARMFUL = 0.05  # the least loss of agreement that is followed up
_SLACK = 0.02  # agreement that is not worth more tensors in float
_TRIALS_FOR_PRUNING = 5
_MOST_CULPRITS = 2 ** (_TRIALS_FOR_PRUNING - 1) - 1
_PARTS = 5
TRIALS_FOR_ACCOMPLICES = 2 + _PARTS


def find_culprits(
    suspects: Sequence[_Item], agreement_without: Callable[[Collection[_Item]], float], trials: int
) -> dict[_Item, float]:
    """Return the culprits, worst first, each with the agreement that it leaves on its own.

    The likeliest suspects come first. `agreement_without` bypasses some of them, and is called `trials` times at most.
    """

    def harm_of(group: tuple[_Item, ...]) -> float:
        # With all others in float, no culprit can hide behind another.
        return 1 - agreement_without(set(suspects) - set(group))

    harms = bisect_harm(list(_doubling_groups(suspects)), harm_of, trials - _TRIALS_FOR_PRUNING, _HARMFUL)
    harmful = [group[0] for group, harm in harms.items() if len(group) == 1 and harm > _HARMFUL]
    culprits = sorted(harmful, key=lambda suspect: -harms[suspect,])[:_MOST_CULPRITS]
    if not culprits:
        return {}
    enough = agreement_without(culprits) - _SLACK
    needed = bisect_left(range(len(culprits)), True, key=lambda count: agreement_without(culprits[:count]) >= enough)
    return {culprit: round(1 - harms[culprit,], 3) for culprit in culprits[:needed]}


def bisect_harm(
    groups: Sequence[tuple[_Item, ...]], harm_of: Callable[[tuple[_Item, ...]], float], trials: int, least: float
) -> dict[tuple[_Item, ...], float]:
    """Halve the groups that do more than the `least` harm, while trials are left. Return the final groups' harms."""
    harms = {group: harm_of(group) for group in groups}
    trials -= len(groups)
    while trials >= 2:
        divisible = [group for group, harm in harms.items() if len(group) > 1 and harm > least]
        if not divisible:
            break
        # The most harm for the trials that it takes to get down to one.
        worst = max(divisible, key=lambda group: harms[group] / len(group).bit_length())
        total = harms.pop(worst)
        first, second = worst[: len(worst) // 2], worst[len(worst) // 2 :]
        harms[first] = harm_of(first)
        trials -= 1
        if harms[first] < total / 4 and len(second) > 1:
            harms[second] = total - harms[first]  # saves a trial
        else:
            harms[second] = harm_of(second)
            trials -= 1
    return harms


def _doubling_groups(suspects: Sequence[_Item]) -> Iterator[tuple[_Item, ...]]:
    """Split into groups of 1, 1, 2, 4, and so on."""
    start = 0
    while start < len(suspects):
        end = max(1, 2 * start)
        yield tuple(suspects[start:end])
        start = end


def find_accomplices(
    group: Sequence[_Item], culprits: Collection[_Item], agreement_without: Callable[[Collection[_Item]], float]
) -> list[_Item]:
    """Return those of a group that do little harm each, but clear harm together."""
    kept = [item for item in group if item not in culprits]
    if not kept:
        return []
    best = agreement_without([*culprits, *kept])
    if best < agreement_without(culprits) + _SLACK:
        return []
    part_size = math.ceil(len(kept) / _PARTS)
    for part in [kept[start : start + part_size] for start in range(0, len(kept), part_size)]:
        fewer = [item for item in kept if item not in part]
        if agreement_without([*culprits, *fewer]) >= best - _SLACK / 2:
            kept = fewer
    return kept
