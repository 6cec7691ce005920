"""Mistakes in feeding a model: the values to replay, and their description. `b` is the port, and `a` the reference."""

from collections.abc import Iterator
from typing import Any, get_args

import numpy as np

from detpost.causes.replay.hypothesis import Hypothesis, Values, each
from detpost.core.signature import ImagePort
from detpost.model.card import Input

_ZEROS = (0.0, 0.0, 0.0)
_ONES = (1.0, 1.0, 1.0)
_HALVES = (0.5, 0.5, 0.5)
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# Each is a divisor, a mean and a standard deviation.
USUAL_NORMALISATIONS = ((255.0, _ZEROS, _ONES), (1.0, _ZEROS, _ONES), (255.0, *_IMAGENET), (255.0, _HALVES, _HALVES))
_USUAL_SIDES = (320, 416, 512, 640, 800, 1024, 1280)


def value_text(value: Any) -> str:
    """Write a setting's value as its option takes it."""
    if isinstance(value, tuple):
        distinct = value if len(set(value)) > 1 else value[:1]
        return ",".join(map(value_text, distinct))
    return f"{value:g}" if isinstance(value, float) else str(value)


def every_value_of(key: str) -> Values:
    return each(key, get_args(Input.__annotations__[key]))


def colors(_: Hypothesis, port: ImagePort) -> list[dict[str, Any]]:
    return [{"color": "rgb"}, {"color": "bgr"}] if port.channels == 3 else []


def describe_color(b: Hypothesis, a: Hypothesis) -> str:
    return f"feeds {b.input.color.upper()} where A feeds {a.input.color.upper()}"


def normalisations(start: Hypothesis, port: ImagePort) -> list[dict[str, Any]]:
    if np.dtype(port.dtype).itemsize == 1:  # the model takes the pixels as they are
        return []
    distinct = dict.fromkeys(_wrong_normalisations(start.input))
    return [{"divide": divide, "mean": mean, "std": std} for divide, mean, std in distinct]


def _wrong_normalisations(spec: Input) -> Iterator[tuple[Any, ...]]:
    yield 1.0 if spec.divide > 1 else 255.0, spec.mean, spec.std
    yield from USUAL_NORMALISATIONS
    yield spec.divide, spec.mean[::-1], spec.std[::-1]
    yield spec.divide, spec.mean, _ONES
    yield spec.divide, _ZEROS, spec.std
    if spec.divide == 255:
        yield 255.0**2, spec.mean, spec.std
    # A script may state mean and deviation for 0..1 where the card does for 0..255, and then forget to divide.
    if min(spec.std) > 10:
        yield 1.0, tuple(round(mean / 255, 4) for mean in spec.mean), tuple(round(std / 255, 4) for std in spec.std)
    else:
        yield 1.0, *_IMAGENET


def describe_normalisation(b: Hypothesis, a: Hypothesis) -> str:
    return f"feeds {_formula(b.input)} where A feeds {_formula(a.input)}"


def normalisation_bug(b: Hypothesis, a: Hypothesis) -> str:
    if (b.input.mean, b.input.std) == (a.input.mean, a.input.std):
        return "image / 255 is missing or one too many"
    return "(image - mean) / std has other numbers"


def _formula(spec: Input) -> str:
    def numbers(values: tuple[float, ...]) -> str:
        return f"[{value_text(values)}]" if len(set(values)) > 1 else value_text(values)

    formula = "pixel"
    if spec.divide != 1:
        formula += f" / {value_text(spec.divide)}"
    if spec.mean != _ZEROS:
        formula += f" - {numbers(spec.mean)}"
    if spec.std != _ONES:
        formula = f"({formula}) / {numbers(spec.std)}"
    return formula


def _has_free_size(port: ImagePort) -> bool:
    return not (port.width or port.height)


def resizings(start: Hypothesis, port: ImagePort) -> list[dict[str, Any]]:
    spec = start.input
    ways = [("stretch", spec.place), ("letterbox", "center"), ("letterbox", "top-left")]
    if _has_free_size(port):
        ways += [("rectangular", "center"), ("rectangular", "top-left")]
    return [
        {"resize": resize, "place": place, "longest": spec.longest if resize == spec.resize else None}
        for resize, place in ways
    ]


def describe_resizing(b: Hypothesis, a: Hypothesis) -> str:
    return f"uses {_resizing(b.input)} where A uses {_resizing(a.input)}"


def resizing_bug(b: Hypothesis, a: Hypothesis) -> str:
    if "stretch" in (a.input.resize, b.input.resize):
        return "cv2.resize(image, (width, height)) alone stretches; a letterbox keeps the shape and pads"
    return "the margins of cv2.copyMakeBorder, or canvas[:h, :w] = image, which pads at the right and bottom"


def _resizing(spec: Input) -> str:
    place = "centred" if spec.place == "center" else "top-left"
    words = {
        "letterbox": f"a {place} letterbox",
        "rectangular": f"a {place} rectangular letterbox",
        "stretch": "a stretch",
        "shortest-edge": "the shortest edge",
    }
    return words[spec.resize]


def describe_crop(b: Hypothesis, _: Hypothesis) -> str:
    what = "feeds only the middle of the image"
    if b.get("crop") == "undone":
        return what
    return f"{what}, and scales the boxes back as if it had fed all of it"


def sizes(_: Hypothesis, port: ImagePort) -> list[dict[str, Any]]:
    return [{"size": f"{side}x{side}"} for side in _USUAL_SIDES] if _has_free_size(port) else []
