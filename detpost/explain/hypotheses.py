"""The ways in which a script may run a model, and the options of `detect` that state them."""

import dataclasses
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any, Literal, TypeAlias, get_args

import numpy as np
from msgspec.structs import replace

from detpost.core.candidates import Selection
from detpost.core.signature import ImagePort
from detpost.model.card import Input
from detpost.model.preprocess import BYTE_TYPES, value_tables

# What an NMS that wants x, y, width, height was handed. Corners depend on the origin, and on clipping.
NmsBoxes: TypeAlias = Literal["right", "corners", "clipped corners", "input corners", "centres"]
Scoring: TypeAlias = Literal["product", "class", "objectness"]

_ZEROS, _ONES = (0.0, 0.0, 0.0), (1.0, 1.0, 1.0)
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_USUAL_VALUES = ((255.0, _ZEROS, _ONES), (1.0, _ZEROS, _ONES), (255.0, *_IMAGENET), (255.0, (0.5,) * 3, (0.5,) * 3))
RANKED_FACTS = ("color", "divide", "mean", "std", "resize")

# A mistake is one group of facts. Each of the input's needs a new inference.
INPUT_FACTS = {
    "color": ("color",),
    "values": ("divide", "mean", "std"),
    "resize": ("resize", "place", "longest"),
    "size": ("size",),
    "interpolation": ("interpolation",),
    "pad": ("pad",),
    "rounding": ("rounding",),
}
SELECTION_FACTS = ("agnostic", "iou", "multi_label", "max_det")
POST_FACTS = (*SELECTION_FACTS, "nms", "nms_boxes", "scoring")
# Scripts that round boxes before NMS decide close calls either way, as a threshold this near would.
_SAME_IOU = 0.025


@dataclass(frozen=True)
class Hypothesis:
    input: Input
    selection: Selection
    nms: bool
    nms_boxes: NmsBoxes = "right"
    scoring: Scoring = "product"
    truncated: Literal["no", "corners", "sizes"] = "no"  # to whole pixels before NMS, which is no mistake
    least_objectness: float = 0.0  # under another scoring; 0 for the selection's conf

    def fact(self, name: str) -> Any:
        if name in INPUT_FACTS:
            return tuple(getattr(self.input, key) for key in INPUT_FACTS[name])
        return getattr(self.selection if name in SELECTION_FACTS else self, name)

    def with_fact(self, name: str, value: Any) -> "Hypothesis":
        if name in INPUT_FACTS:
            spec = replace(self.input, **dict(zip(INPUT_FACTS[name], value, strict=True)))
            return dataclasses.replace(self, input=spec)
        if name in SELECTION_FACTS:
            return dataclasses.replace(self, selection=dataclasses.replace(self.selection, **{name: value}))
        return dataclasses.replace(self, **{name: value})

    def differs(self, other: "Hypothesis") -> list[str]:
        """Return the names of the facts that differ."""
        names = [name for name in (*INPUT_FACTS, *POST_FACTS) if self.fact(name) != other.fact(name)]
        return [name for name in names if name != "iou" or abs(self.fact(name) - other.fact(name)) > _SAME_IOU]


def choices(name: str, spec: Input, port: ImagePort) -> list[tuple[Any, ...]]:
    """Return the values that one of INPUT_FACTS may have in a script, the likeliest first."""
    free = not (port.width or port.height)
    match name:
        case "color":
            return [("rgb",), ("bgr",)] * (port.channels == 3)
        case "values":
            return [] if port.dtype in BYTE_TYPES else list(dict.fromkeys(_values(spec)))
        case "resize":
            ways = [("stretch", spec.place), ("letterbox", "center"), ("letterbox", "top-left")]
            ways += [("rectangular", "center"), ("rectangular", "top-left")] * free
            return [(way, place, spec.longest if way == spec.resize else None) for way, place in ways]
        case "size":
            return [(f"{side}x{side}",) for side in (320, 416, 512, 640, 800, 1024, 1280) if free]
        case "pad":
            return [(level,) for level in (0, 114, 128, 255)]
        case _:
            return [(value,) for value in get_args(Input.__annotations__[name])]


def _values(spec: Input) -> Iterator[tuple[Any, ...]]:
    yield 1.0 if spec.divide > 1 else 255.0, spec.mean, spec.std
    yield from _USUAL_VALUES
    yield spec.divide, spec.mean[::-1], spec.std[::-1]
    yield spec.divide, spec.mean, _ONES
    yield spec.divide, _ZEROS, spec.std
    if spec.divide == 255:
        yield 255.0**2, spec.mean, spec.std
    # A script may state mean and deviation for 0..1 where the card does for 0..255, and then forget to divide.
    small = tuple(tuple(round(value / 255, 4) for value in values) for values in (spec.mean, spec.std))
    yield 1.0, *(small if min(spec.std) > 10 else _IMAGENET)


def nms_boxes_choices() -> tuple[NmsBoxes, ...]:
    return get_args(NmsBoxes)


def input_grid(spec: Input, port: ImagePort, held: Collection[str] = ()) -> list[Input]:
    """Return the usual ways that feed this model different numbers, `spec` first. The `held` facts are not varied."""
    found = [spec]
    own = (spec.divide, *((spec.mean, spec.std) if spec.color == "rgb" else (spec.mean[::-1], spec.std[::-1])))
    colors = ("rgb", "bgr") if port.channels == 3 and "color" not in held else (spec.color,)
    for color, values, resize in product(colors, (own, *_USUAL_VALUES), (spec.resize, "letterbox", "stretch")):
        (divide, mean, std), order = values, 1 if color == "rgb" else -1  # a channel keeps its own mean
        facts = zip(RANKED_FACTS, (color, divide, mean[::order], std[::order], resize), strict=True)
        variant = replace(spec, **{key: value for key, value in facts if key not in held})
        if not any(feed_alike(variant, other, port) for other in found):
            found.append(variant)
    return found


def feed_alike(a: Input, b: Input, port: ImagePort) -> bool:
    same_values = np.allclose(value_tables(a, port), value_tables(b, port), atol=0.015, rtol=0)
    return (a.color, a.resize, a.place) == (b.color, b.resize, b.place) and same_values


def input_flags(spec: Input, keys: Collection[str] = ("color", "resize", "divide", "mean", "std")) -> list[str]:
    return [word for key in keys for word in ("--imgsz" if key == "size" else f"--{key}", _text(getattr(spec, key)))]


def _text(value: Any) -> str:
    if isinstance(value, tuple):
        return ",".join(map(_text, value if len(set(value)) > 1 else value[:1]))
    return f"{value:g}" if isinstance(value, float) else str(value)


def flags_of(found: Hypothesis, *others: Hypothesis) -> list[str]:
    """Return the options of `detect` for the facts in which `found` differs from any of the others."""
    keys = [key for keys in INPUT_FACTS.values() for key in keys if key != "longest"]
    flags = input_flags(
        found.input, [key for key in keys if any(getattr(found.input, key) != getattr(o.input, key) for o in others)]
    )
    selection, names = found.selection, {name for other in others for name in found.differs(other)}
    flags += ["--agnostic-nms"] * selection.agnostic + ["--multi-label"] * selection.multi_label
    flags += ["--iou", _text(selection.iou)] * ("iou" in names)
    return flags + ["--max-det", str(selection.max_det)] * ("max_det" in names)
