"""Measure the preprocessing that nothing states: the value range, the channel order, the size and the resizing.

Each alternative is compared with the current choice, image by image, on the squared scores of the best boxes. A
comparison ends early if the alternative can no longer reach a clear lead.

Confidence alone needs many images, since a wrong range can give confident noise. The first layer's weights alone may
date from pretraining in another order. Where the two agree, a few images will do.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Generic, TypeVar

import numpy as np
from msgspec import structs

from detpost.arrays import Floats
from detpost.core.boxes import box_iou
from detpost.errors import ModelError, Notice
from detpost.model.card import Input, Table, size_text
from detpost.model.catalog import CUSTOM, Family
from detpost.model.identify.inputs import in_other_order, suits_better
from detpost.model.identify.proposals import Subject
from detpost.model.identify.scored_boxes import ScoredBoxes
from detpost.model.identity import Alternative, Fact, Identity, InputComparison, describe_input
from detpost.model.preprocess import value_tables

_Image = TypeVar("_Image")

_ROUND = 4  # images between two decisions
_FREE_SIDES = (640, 416, 320)
# A lead is clear from this many standard errors on, if it is also this share of the current choice's confidence.
_CLEAR_ERRORS = 2.3
_CLEAR_GAIN = {"range": 0.2, "color": 0.04, "size": 0.15, "resize": 0.15}
_BACKED_GAIN = {"range": 0.15, "color": 0.0}  # is enough for an alternative with a backing
_HOPE_ERRORS = 1.5  # by which further images may still improve a result
# A smaller input loses the small objects, which are seldom among an image's best boxes.
_BOXES_COUNTED = {"range": 5, "color": 5, "size": 30, "resize": 30}
_SAME_SCALE = 10  # the factor within which the spans of 0..1, -1..1 and standardised values lie
_WEIGHTS_AGREE = "the first layer's weights agree"
_KEYS = {"range": ("divide", "mean", "std"), "color": ("color",), "size": ("size", "longest"), "resize": ("resize",)}


def alternatives_to(spec: Input, facts: Mapping[str, Fact], subject: Subject, family: Family) -> Iterator[Alternative]:
    """Yield the other ways of preprocessing that could be right, since nothing states that part of it."""
    assert subject.clues.signature is not None
    port = subject.clues.signature.image
    origins = subject.clues.origins
    is_open = {question: not any(facts[f"input.{key}"].known for key in keys) for question, keys in _KEYS.items()}
    if is_open["range"] and port.dtype.startswith("float"):
        current = value_tables(spec, port).astype(float)
        for values in subject.suitable_ranges():
            order = 1 if values["color"] == "rgb" else -1
            keys = {"divide": values["divide"], "mean": values["mean"][::order], "std": values["std"][::order]}
            other = value_tables(_changed(spec, keys), port).astype(float)
            # Values that are far too large give confident noise, so the scores cannot be left to choose the scale.
            if not _is_same_scale(current, other) and suits_better(origins.spread, spec, _changed(spec, keys)):
                continue
            if np.abs(current - other).max() > 0.02 * np.ptp(current):
                yield Alternative("range", keys, _backing_of_range(current, other, origins.expects_negatives, family))
    if is_open["color"] and port.channels == 3:
        color = "bgr" if spec.color == "rgb" else "rgb"
        yield Alternative("color", {"color": color}, _WEIGHTS_AGREE if color == origins.color else "")
    if is_open["size"] and is_open["resize"]:
        yield from (Alternative("size", _at_side(spec, side)) for side in _FREE_SIDES if side < max(spec.size_wh))
    if is_open["resize"] and spec.resize in ("letterbox", "stretch"):
        yield Alternative("resize", {"resize": "letterbox" if spec.resize == "stretch" else "stretch"})


def _is_same_scale(current: Floats, other: Floats) -> bool:
    return bool(1 / _SAME_SCALE < np.ptp(other) / np.ptp(current) < _SAME_SCALE)


def _backing_of_range(current: Floats, other: Floats, expects_negatives: bool | None, family: Family) -> str:
    """Return what speaks for another range, given the values of all grey levels in both."""
    is_opposed = expects_negatives not in (None, other.min() < 0)
    if is_opposed or not _is_same_scale(current, other):
        return ""
    if expects_negatives not in (None, current.min() < 0):
        return _WEIGHTS_AGREE
    return "no range is usual for this layout" if family.name == CUSTOM.name else ""


def _at_side(spec: Input, side: int) -> Table:
    """Return the keys for a smaller input. Small models are trained on squares that hold the whole image."""
    if spec.resize == "shortest-edge":
        return {"size": side, "resize": "letterbox", "place": "top-left", "longest": None}
    width, height = (max(32, round(length * side / max(spec.size_wh) / 32) * 32) for length in spec.size_wh)
    return {"size": size_text((width, height)), "longest": None}


def _changed(spec: Input, keys: Table) -> Input:
    if "color" in keys:
        return in_other_order(spec)
    if "mean" in keys:
        order = 1 if spec.color == "rgb" else -1
        keys = {key: tuple(map(float, keys[key][::order])) for key in ("mean", "std")} | {
            "divide": float(keys["divide"])
        }
    return structs.replace(spec, **keys)


class Measurement(Generic[_Image]):
    """Compares ways of preprocessing on some images. `find` returns an image's boxes, or those of its mirror image."""

    def __init__(self, find: Callable[[_Image, Input, bool], ScoredBoxes], images: Sequence[_Image]) -> None:
        self._find = find
        self._images = images

    def screened(self, identity: Identity) -> Identity:
        """Settle what the probe can: adopt a backed alternative that clearly leads, and drop those that fall short."""
        backed = [other for other in identity.alternatives if other.backing]
        identity = self._with_leaders(identity, backed, on_probe=True)
        spec = identity.card.input
        results = [(self._compare(spec, other, on_probe=True), other) for other in identity.alternatives]
        hopeful = tuple(other for result, other in results if not _falls_short(result, other, _HOPE_ERRORS))
        comparisons = dict.fromkeys(
            [*identity.comparisons, *(result for result, other in results if other not in hopeful)]
        )
        return structs.replace(identity, alternatives=hopeful, comparisons=tuple(comparisons))

    def applied_to(self, identity: Identity) -> Identity:
        """Return the identity with the alternatives that lead, and with all comparisons."""
        return self._with_leaders(identity, identity.alternatives, on_probe=False)

    def _with_leaders(self, identity: Identity, alternatives: Sequence[Alternative], on_probe: bool) -> Identity:
        for question in _KEYS:
            others = [other for other in alternatives if other.question == question]
            results = [(self._checked(identity.card.input, other, on_probe), other) for other in others]
            identity = structs.replace(identity, comparisons=(*identity.comparisons, *(pair[0] for pair in results)))
            leading = [(result, other) for result, other in results if _is_adopted(result, other, identity)]
            if leading:
                identity = _adopting(identity, *max(leading, key=lambda pair: pair[0].gain))
        return identity

    def _checked(self, current: Input, other: Alternative, on_probe: bool) -> InputComparison:
        """Compare an alternative. A wrong range often gives confident noise, so its lead must hold in a mirror too."""
        result = self._compare(current, other, on_probe)
        if other.backing:
            needs_check = not _falls_short(result, other, errors=0)
        else:
            needs_check = other.question == "range" and _leads(result)
        if needs_check:
            return self._compare(current, other, on_probe, mirrored=True)
        return result

    def _compare(
        self, current: Input, other: Alternative, on_probe: bool = False, mirrored: bool = False
    ) -> InputComparison:
        question = other.question
        specs = current, _changed(current, other.keys)
        result = InputComparison(
            question, describe_input(current, question), describe_input(specs[1], question), on_probe
        )
        # The second half of the probe's images mirrors the first.
        images = self._images[:_ROUND] if on_probe and other.backing else self._images
        # A wrong range adds false boxes, even in a mirror, but seldom improves on an image's best box.
        counted = 1 if question == "range" and not other.backing else _BOXES_COUNTED[question]
        pairs = []
        for count, image in enumerate(images, 1):
            try:
                pairs.append([self._confidence(image, spec, counted, mirrored) for spec in specs])
            except ModelError:  # the graph does not take this size
                return structs.replace(result, images=count, gain=-1.0, error=0.0)
            if count % _ROUND and count < len(images):
                continue
            before, after = np.array(pairs).T
            scale = max(float(before.mean()), 0.02)
            error = float(np.std(after - before, ddof=1)) / count**0.5 if count > 1 else np.inf
            gain = float(np.mean(after - before)) / scale
            result = structs.replace(result, images=count, gain=gain, error=min(error / scale, 1e6))
            # Without an object so far, the next round may be the first to show one.
            if count == _ROUND and max(before.sum(), after.sum()) < 0.25:
                continue
            hope = _HOPE_ERRORS if on_probe else _HOPE_ERRORS * (1 - count / len(images))
            if _falls_short(result, other, hope):
                break
        return result

    def _confidence(self, image: _Image, spec: Input, counted: int, mirrored: bool) -> float:
        found = self._find(image, spec, False)
        squares = found.scores.astype(float) ** 2
        if not mirrored or not len(squares):
            return float(squares[:counted].sum())
        in_mirror = self._find(image, spec, True)
        same = box_iou(found.boxes[:, None], in_mirror.boxes[None]) > 0.5
        same &= found.class_ids[:, None] == in_mirror.class_ids
        support = (same * in_mirror.scores).max(axis=1, initial=0) * found.scores
        # In a flood of boxes, some are confirmed by chance.
        share_confirmed = np.average(same.any(axis=1), weights=squares)
        return float(support[:counted].sum() * min(1, 2 * share_confirmed))


def _adopting(identity: Identity, result: InputComparison, other: Alternative) -> Identity:
    """Return the identity with an alternative in its card, and without the others to the same question."""
    images = "the probe image" if result.on_probe else "the images"
    reason = f"{result.gain:+.0%} in confidence"
    if other.backing:
        reason += f", and {other.backing}"
    change = f"{result.alternative} instead of {result.current} ({reason})"
    keys = [f"input.{key}" for key in other.keys if key != "longest"]
    return structs.replace(
        identity,
        card=structs.replace(identity.card, input=_changed(identity.card.input, other.keys)),
        facts=identity.facts | dict.fromkeys(keys, Fact(False, f"measured on {images}: {change}")),
        notices=(*identity.notices, Notice("measured-input", f"measured on {images}: using {change}")),
        measured=(*identity.measured, *keys),
        alternatives=tuple(rest for rest in identity.alternatives if rest.question != other.question),
    )


def _is_adopted(result: InputComparison, other: Alternative, identity: Identity) -> bool:
    if not other.backing:
        return _leads(result)
    if result.on_probe:  # the probe's objects may be false ones, so an unclear lead waits for the user's images
        return result.gain - result.error > _BACKED_GAIN[result.question]
    results = [earlier for earlier in identity.comparisons if earlier.alternative == result.alternative]
    if result.question == "range" and all(each.errors < 1 for each in results):  # one image may favour any range
        return False
    if sum(each.images for each in results) < 2 and identity.card.layout != CUSTOM.name:
        return False  # one image is too little against a family's usual order
    gain = np.average([each.gain for each in results], weights=[each.images for each in results])
    return bool(gain > _BACKED_GAIN[result.question])


def _falls_short(result: InputComparison, other: Alternative, errors: float) -> bool:
    """Return whether the alternative would not be adopted even if it did better by this many standard errors."""
    needed = _BACKED_GAIN if other.backing else _CLEAR_GAIN
    return result.gain + errors * result.error < needed[result.question]


def _leads(result: InputComparison) -> bool:
    return result.errors >= _CLEAR_ERRORS and result.gain >= _CLEAR_GAIN[result.question]
