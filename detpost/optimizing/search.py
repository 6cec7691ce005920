"""Find the layers that suffer most from 8 bits, for the work that they do."""

import math
from collections.abc import Callable, Collection, Mapping

from detpost.causes.quantisation.culprits import bisect_harm

_FIRST_GROUPS = 8
_TRIALS = 24
_WORTH_HALVING = 1 / 12  # of the harm of all layers together


class LayerHarms:
    """The harm that runs of neighbouring layers do when only they are quantised.

    A layer in float between two quantised ones still gets a rounded input, so runs gain more than single layers.
    """

    def __init__(self, work: Mapping[str, float], agreement_with: Callable[[Collection[str]], float]) -> None:
        """`work` lists the layers in running order. `agreement_with` quantises some of them."""

        def harm_of(layers: Collection[str]) -> float:
            return (1 - agreement_with(layers)) ** 2  # independent errors add up as squares

        self._work = work
        layers = tuple(work)
        size = math.ceil(len(layers) / _FIRST_GROUPS)
        groups = [layers[start : start + size] for start in range(0, len(layers), size)]
        self._harms = bisect_harm(groups, harm_of, _TRIALS, harm_of(layers) * _WORTH_HALVING)

    def worst(self, share: float) -> set[str]:
        """Return the layers to keep in float, if they may do this share of the work."""
        work = {group: sum(self._work[layer] for layer in group) for group in self._harms}
        left = share * sum(work.values())
        chosen: set[str] = set()
        for group in sorted(work, key=lambda group: -self._harms[group] / work[group]):
            if self._harms[group] and work[group] <= left:
                left -= work[group]
                chosen.update(group)
        return chosen
