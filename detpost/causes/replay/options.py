"""The usual ways of preprocessing, and the options of `detect` that state a hypothesis."""

from collections.abc import Collection
from itertools import product

import numpy as np
from msgspec.structs import replace

from detpost.causes.replay.hypothesis import INPUT_KEYS, SELECTION_KEYS, Hypothesis
from detpost.causes.replay.inputs import USUAL_NORMALISATIONS, value_text
from detpost.causes.table import causes_between, replayed_causes
from detpost.core.signature import ImagePort
from detpost.model.card import Input
from detpost.model.preprocess import value_tables
from detpost.settings import flag_name

GRID_KEYS = ("color", "divide", "mean", "std", "resize")
_SWITCHES = {"agnostic": "--agnostic-nms", "multi_label": "--multi-label"}


def input_grid(spec: Input, port: ImagePort, held: Collection[str] = ()) -> list[Input]:
    """Return the usual ways that feed this model different numbers, `spec` first. The `held` keys are not varied."""
    colors = ("rgb", "bgr") if port.channels == 3 and "color" not in held else (spec.color,)
    normalisations = [(spec.divide, _reordered(spec.mean, spec.color), _reordered(spec.std, spec.color))]
    normalisations += USUAL_NORMALISATIONS
    grid = [spec]
    for color, (divide, mean, std), resize in product(colors, normalisations, (spec.resize, "letterbox", "stretch")):
        values = color, divide, _reordered(mean, color), _reordered(std, color), resize
        variant = replace(spec, **{key: value for key, value in zip(GRID_KEYS, values, strict=True) if key not in held})
        if not any(feed_alike(variant, other, port) for other in grid):
            grid.append(variant)
    return grid


def _reordered(per_channel: tuple[float, ...], color: str) -> tuple[float, ...]:
    """Convert between RGB order and that of `color`, so that each channel keeps its value."""
    return per_channel if color == "rgb" else per_channel[::-1]


def feed_alike(a: Input, b: Input, port: ImagePort) -> bool:
    same_values = np.allclose(value_tables(a, port), value_tables(b, port), atol=0.015, rtol=0)
    return (a.color, a.resize, a.place) == (b.color, b.resize, b.place) and same_values


def input_flags(spec: Input, keys: Collection[str] = ("color", "resize", "divide", "mean", "std")) -> list[str]:
    flags = []
    for key in keys:
        flags += ["--imgsz" if key == "size" else f"--{key}", value_text(getattr(spec, key))]
    return flags


def flags_of(found: Hypothesis, *others: Hypothesis) -> list[str]:
    """Return the options of `detect` for the settings in which `found` differs from any of the others."""
    input_keys = [
        key
        for cause in replayed_causes()
        for key in cause.keys
        if key in INPUT_KEYS and key != "longest" and any(found.get(key) != other.get(key) for other in others)
    ]
    flags = input_flags(found.input, input_keys)
    flags += [flag for key, flag in _SWITCHES.items() if found.get(key)]
    changed_keys = {key for other in others for cause in causes_between(found, other) for key in cause.keys}
    for key in sorted((changed_keys & SELECTION_KEYS) - _SWITCHES.keys()):
        flags += [flag_name(key), value_text(found.get(key))]
    return flags
