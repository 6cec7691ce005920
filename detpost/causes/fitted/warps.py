"""Wrong ways of mapping boxes back to the image, each with its inverse.

Each public function yields the warps of one cause, fitted to pairs of boxes where they have parameters.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import permutations, product
from typing import Any, TypeAlias

import numpy as np

from detpost.arrays import Floats
from detpost.causes.fitted.scene import LikelyPairs

# Takes (n, 4) boxes and the (n, 2) width and height of each box's image.
_BoxMap: TypeAlias = Callable[[Floats, Floats], Floats]
# A number, x and y, or a function that gives them for each of the (n, 2) image sizes.
_PerImage: TypeAlias = float | tuple[float, float] | Callable[[Floats], Any]

UNSCALED = "the model's output was not scaled back to the image"
_USUAL_SIDES = (1, 224, 256, 300, 320, 384, 416, 480, 512, 608, 640, 800, 960, 1024, 1280)


@dataclass(frozen=True)
class Warp:
    what: str  # completes "B's boxes ..."
    apply: _BoxMap
    undo: _BoxMap
    parameters: dict[str, float] = field(default_factory=dict)  # fitted to the data
    bug: str | None = None  # where it is not the cause's usual one

    @property
    def is_usual(self) -> bool:
        """Whether nothing was fitted, other than an input size that models often have."""
        return all(name == "side" and value in _USUAL_SIDES for name, value in self.parameters.items())


WarpFinder: TypeAlias = Callable[[LikelyPairs], Iterable[Warp]]


def _affine(what: str, scale: _PerImage = 1, shift: _PerImage = 0, bug: str | None = None, **parameters: float) -> Warp:
    def for_edges(value: _PerImage, sizes: Floats) -> Floats:
        return np.tile(np.broadcast_to(value(sizes) if callable(value) else value, sizes.shape), 2)

    def apply(boxes: Floats, sizes: Floats) -> Floats:
        return boxes * for_edges(scale, sizes) + for_edges(shift, sizes)

    def undo(boxes: Floats, sizes: Floats) -> Floats:
        return (boxes - for_edges(shift, sizes)) / for_edges(scale, sizes)

    return Warp(what, apply, undo, parameters, bug)


def _linear(what: str, matrix: Floats, bug: str | None = None, **parameters: float) -> Warp:
    inverse = np.linalg.inv(matrix)
    return Warp(what, lambda boxes, _: boxes @ matrix.T, lambda boxes, _: boxes @ inverse.T, parameters, bug)


def _median(values: Floats) -> float:
    """Return the median of the finite values, or NaN if there are none."""
    values = values[np.isfinite(values)]
    return float(np.median(values)) if len(values) else np.nan


def _medians_xy(edges: Floats) -> tuple[float, float]:
    return _median(edges[:, 0::2]), _median(edges[:, 1::2])


def _divisors(values: Floats) -> Floats:
    """Replace small values, which give only noise as divisors, with NaN."""
    return np.where(np.abs(values) >= 15, values, np.nan)


def _input_side(estimate: float) -> float | None:
    """Round an estimate to a usual side of a model's input, if one is near. Return None unless it is positive."""
    if not estimate > 0:
        return None
    return next((float(side) for side in _USUAL_SIDES if abs(estimate / side - 1) < 0.01), estimate)


def swapped_axes(_: LikelyPairs) -> Iterator[Warp]:
    def transposed(boxes: Floats, sizes: Floats) -> Floats:
        return boxes[:, [1, 0, 3, 2]] * np.tile(sizes / sizes[:, ::-1], 2)

    yield _linear("have x and y swapped", np.eye(4)[[1, 0, 3, 2]])
    yield Warp("have x and y swapped, as fractions of the image", transposed, transposed)


def _turn(what: str, flip_x: bool = False, flip_y: bool = False, transpose: bool = False) -> Warp:
    order = [1, 0, 3, 2] if transpose else [0, 1, 2, 3]

    def flipped(boxes: Floats, sizes: Floats) -> Floats:
        return np.where([flip_x, flip_y, flip_x, flip_y], np.tile(sizes, 2) - boxes[:, [2, 3, 0, 1]], boxes)

    def apply(boxes: Floats, sizes: Floats) -> Floats:
        return flipped(boxes, sizes)[:, order]

    def undo(boxes: Floats, sizes: Floats) -> Floats:
        return flipped(boxes[:, order], sizes)

    return Warp(what, apply, undo)


TURNS = (
    _turn("are turned a quarter clockwise", flip_y=True, transpose=True),
    _turn("are turned a quarter anticlockwise", flip_x=True, transpose=True),
    _turn("are turned upside down", flip_x=True, flip_y=True),
    _turn("are mirrored left to right", flip_x=True),
    _turn("are mirrored top to bottom", flip_y=True),
    _turn("are turned a quarter and mirrored", flip_x=True, flip_y=True, transpose=True),
)


def turns(_: LikelyPairs) -> Iterable[Warp]:
    return TURNS


def box_formats(_: LikelyPairs) -> Iterator[Warp]:
    from_corners: dict[str, Floats] = {
        "corners": np.eye(4),
        "left, top, width, height": np.kron([[1, 0], [-1, 1]], np.eye(2)),
        "centre and size": np.kron(np.array([[0.5, 0.5], [-1, 1]]), np.eye(2)),
    }
    for written, read in permutations(from_corners, 2):
        yield _linear(f"are {written}, read as {read}", np.linalg.inv(from_corners[read]) @ from_corners[written])
    yield _linear("are left, right, top, bottom, read as corners", np.eye(4)[[0, 2, 1, 3]])


def swapped_size(_: LikelyPairs) -> Iterator[Warp]:
    yield _affine("are scaled with width and height swapped", scale=lambda sizes: sizes[:, ::-1] / sizes)


def usual_padding(pairs: LikelyPairs) -> Iterable[Warp]:
    return (warp for warp in _padding_warps(pairs) if warp.is_usual)


def unusual_padding(pairs: LikelyPairs) -> Iterable[Warp]:
    return (warp for warp in _padding_warps(pairs) if not warp.is_usual)


@dataclass(frozen=True)
class _Letterbox:
    """A centred letterbox. Its methods take the images' sizes, and answer in the images' pixels."""

    aspect: float  # the input's width over its height

    def height(self, sizes: Floats) -> Floats:
        height: Floats = np.max(sizes / (self.aspect, 1), axis=1, keepdims=True)
        return height

    def canvas(self, sizes: Floats) -> Floats:
        return self.height(sizes) * (self.aspect, 1)

    def padding(self, sizes: Floats) -> Floats:
        return (self.canvas(sizes) - sizes) / 2


def _padding_warps(pairs: LikelyPairs) -> Iterator[Warp]:
    for letterbox in _letterboxes(pairs):
        yield from _fixed_padding_warps(letterbox)
        yield from _fitted_padding_warps(letterbox, pairs)


def _fixed_padding_warps(letterbox: _Letterbox) -> Iterator[Warp]:
    canvas, padding = letterbox.canvas, letterbox.padding
    yield _affine("still include the letterbox padding", shift=padding)
    yield _affine("had padding subtracted that was not there", shift=lambda sizes: -padding(sizes))
    bug = "preprocessing and scaling back must agree on letterbox or stretch"
    what = "were letterboxed, but scaled back as if stretched"
    yield _affine(what, lambda sizes: sizes / canvas(sizes), lambda sizes: padding(sizes) * sizes / canvas(sizes), bug)
    yield _affine(f"{what} (padding at the right and bottom)", lambda sizes: sizes / canvas(sizes), bug=bug)
    what = "were stretched, but scaled back as if letterboxed"
    yield _affine(what, lambda sizes: canvas(sizes) / sizes, lambda sizes: -padding(sizes), bug)
    yield _affine(f"{what} (by one factor for both axes)", lambda sizes: canvas(sizes) / sizes, bug=bug)


def _fitted_padding_warps(letterbox: _Letterbox, pairs: LikelyPairs) -> Iterator[Warp]:
    height, padding = letterbox.height, letterbox.padding
    heights = height(pairs.sizes)
    paddings = np.tile(padding(pairs.sizes), 2)

    side = _input_side(_median(pairs.candidate * heights / _divisors(pairs.reference + paddings)))
    if side:
        yield _affine(
            f"are in pixels of the letterboxed input ({side * letterbox.aspect:.0f}x{side:.0f}), padding included",
            scale=lambda sizes: side / height(sizes),
            shift=lambda sizes: padding(sizes) * side / height(sizes),
            bug=UNSCALED,
            side=side,
        )
    shares = (pairs.candidate - pairs.reference) / _divisors(paddings)
    share = _median(shares)
    if np.isfinite(share):
        what = f"are shifted by {share:.2f} times the letterbox padding"
        yield _affine(what, shift=lambda sizes: share * padding(sizes), share=share)
    late_side = _input_side(_median((1 - shares) * heights))
    if late_side:
        yield _affine(
            f"keep part of the padding of a {late_side:.0f} px letterbox",
            shift=lambda sizes: padding(sizes) * (1 - late_side / height(sizes)),
            bug="the padding was subtracted after scaling, not before",
            side=late_side,
        )
    unscaled_side = _input_side(_median(shares * heights))
    if unscaled_side:
        what = f"are shifted by the padding of a {unscaled_side:.0f} px letterbox"
        yield _affine(what, shift=lambda sizes: padding(sizes) * unscaled_side / height(sizes), side=unscaled_side)


def _letterboxes(pairs: LikelyPairs) -> list[_Letterbox]:
    aspects = dict.fromkeys([1.0, *(width / height for width, height in pairs.input_sizes)])
    return list(map(_Letterbox, aspects))


def swapped_padding(pairs: LikelyPairs) -> Iterator[Warp]:
    def shift(letterbox: _Letterbox, sizes: Floats) -> Floats:
        return letterbox.padding(sizes) - letterbox.padding(sizes)[:, ::-1]

    for letterbox in _letterboxes(pairs):
        yield _affine("had the other axis's padding subtracted", shift=partial(shift, letterbox))


def padding_in_sizes(pairs: LikelyPairs) -> Iterator[Warp]:
    def warp(what: str, letterbox: _Letterbox, start: float, end: float) -> Warp:
        def shifts(sizes: Floats) -> Floats:
            return np.hstack([start * letterbox.padding(sizes), end * letterbox.padding(sizes)])

        return Warp(what, lambda boxes, sizes: boxes + shifts(sizes), lambda boxes, sizes: boxes - shifts(sizes))

    for letterbox in _letterboxes(pairs):
        yield warp("had the padding subtracted from their centre and from their size", letterbox, 0.5, -0.5)
        yield warp("had the padding subtracted from their corner and from their size", letterbox, 0, -1)
        yield warp("had the padding subtracted from their top left corner only", letterbox, 0, 1)


def one_factor(_: LikelyPairs) -> Iterator[Warp]:
    def stretched(side: Callable[[Floats], Floats], sizes: Floats) -> Floats:
        return side(sizes)[:, None] / sizes

    def letterboxed(side: Callable[[Floats], Floats], sizes: Floats) -> Floats:
        factors: Floats = (side(sizes) / sizes.max(axis=1))[:, None]
        return factors

    sides: dict[str, Callable[[Floats], Floats]] = {
        "shorter side": lambda sizes: sizes.min(axis=1),
        "width": lambda sizes: sizes[:, 0],
        "height": lambda sizes: sizes[:, 1],
    }
    for name, side in sides.items():
        yield _affine(f"were stretched, but scaled back by the {name}'s factor in both axes", partial(stretched, side))
        yield _affine(f"were letterboxed, but scaled back by the {name}'s factor", partial(letterboxed, side))


def inverted_factor(pairs: LikelyPairs) -> Iterator[Warp]:
    def stretched(input_wh: tuple[int, int], sizes: Floats) -> Floats:
        return (input_wh / sizes) ** 2

    def letterboxed(input_wh: tuple[int, int], sizes: Floats) -> Floats:
        factors: Floats = stretched(input_wh, sizes).min(axis=1, keepdims=True)
        return factors

    for input_wh, factor in product(dict.fromkeys(pairs.input_sizes), (letterboxed, stretched)):
        yield _affine("were multiplied by the resize's factor, and not divided by it", partial(factor, input_wh))


def offsets(pairs: LikelyPairs) -> Iterator[Warp]:
    x, y = _medians_xy(pairs.candidate - pairs.reference)
    if np.isfinite([x, y]).all():
        yield _affine(f"are shifted by {x:+.1f} px in x and {y:+.1f} px in y", shift=(x, y), x=x, y=y)


def scales(pairs: LikelyPairs) -> Iterator[Warp]:
    ratios = pairs.candidate / _divisors(pairs.reference)
    width, height = map(_input_side, _medians_xy(ratios * np.tile(pairs.sizes, 2)))
    if width == height == 1:
        yield _affine("are fractions of the image", scale=lambda sizes: 1 / sizes)
    x, y = _medians_xy(ratios)
    if x > 0 and y > 0:
        what = f"are scaled by {x:.3g} in x and {y:.3g} in y"
        yield _affine(what, scale=(x, y), bug="they were scaled back with the wrong size", x=x, y=y)
    if width and height:
        what = f"are in pixels of a {width:.0f}x{height:.0f} input"
        yield _affine(what, scale=lambda sizes: (width, height) / sizes, width=width, height=height)
    side = _input_side(_median(ratios * pairs.sizes.max(axis=1, keepdims=True)))
    if side:
        what = f"are in pixels of the image as resized to a longer side of {side:.0f}"
        yield _affine(what, scale=lambda sizes: side / sizes.max(axis=1, keepdims=True), side=side)


def growths(pairs: LikelyPairs) -> Iterator[Warp]:
    reference_wh = pairs.reference[:, 2:] - pairs.reference[:, :2]
    candidate_wh = pairs.candidate[:, 2:] - pairs.candidate[:, :2]
    factor = _median(candidate_wh / _divisors(reference_wh))
    if factor > 0:
        matrix = np.kron(np.array([[1 + factor, 1 - factor], [1 - factor, 1 + factor]]) / 2, np.eye(2))
        yield _linear(f"are {factor:.3g} times as large, about their centres", matrix, factor=factor)
