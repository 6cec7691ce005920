"""Ways of filling the model's input that scripts have, and that no option of `detect` states."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import cv2
import numpy as np

from detpost.arrays import Pixels
from detpost.causes.replay.hypothesis import Hypothesis
from detpost.core.placement import Placement
from detpost.model.preprocess import place, resize


def _lanczos(pixels: Pixels, size_wh: tuple[int, int]) -> Pixels:
    from PIL import Image

    return np.asarray(Image.fromarray(pixels).resize(size_wh, Image.Resampling.LANCZOS))


def _nearest_centre(pixels: Pixels, size_wh: tuple[int, int]) -> Pixels:
    return np.asarray(cv2.resize(pixels, size_wh, interpolation=cv2.INTER_NEAREST_EXACT))


def _linear_from_corner(pixels: Pixels, size_wh: tuple[int, int]) -> Pixels:
    height, width = pixels.shape[:2]
    to_source = np.array([[width / size_wh[0], 0, 0], [0, height / size_wh[1], 0]])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return np.asarray(cv2.warpAffine(pixels, to_source, size_wh, flags=flags, borderMode=cv2.BORDER_REPLICATE))


RESAMPLERS: dict[str, Callable[[Pixels, tuple[int, int]], Pixels]] = {
    "Lanczos": _lanczos,
    "the nearest pixel centre": _nearest_centre,
    "linear without the half-pixel offset": _linear_from_corner,
}


@dataclass(frozen=True)
class Canvas:
    """Makes the resized pixels that a script feeds. Equal canvases give equal pixels."""

    size_wh: tuple[int, int]
    method: str  # one of `RESAMPLERS`, or an interpolation of a card
    margins: tuple[int, int, int, int] = (0, 0, 0, 0)  # top, bottom, left, right, before resizing; negative ones crop
    grey: int = 0

    def __call__(self, pixels: Pixels) -> Pixels:
        height, width = pixels.shape[:2]
        top, bottom, left, right = self.margins
        if min(self.margins) < 0:
            pixels = np.ascontiguousarray(pixels[-top : height + bottom, -left : width + right])
        elif any(self.margins):
            pixels = np.pad(pixels, ((top, bottom), (left, right), (0, 0)), constant_values=self.grey)
        resample = RESAMPLERS.get(self.method, partial(resize, interpolation=self.method))
        return resample(pixels, self.size_wh)


@dataclass(frozen=True)
class Feeding:
    canvas: Canvas | None  # None where the card's preprocessing is enough
    fed: Placement  # where those pixels go in the input
    undone: Placement  # what the script undoes to bring its boxes back


def feeding_of(hypothesis: Hypothesis, image_wh: tuple[int, int]) -> Feeding:
    spec = hypothesis.input
    method = hypothesis.get("resampler") or spec.interpolation
    placement = place(spec, image_wh)
    if hypothesis.get("crop"):
        return _cropped(image_wh, spec.size_wh, method, is_undone=hypothesis.get("crop") == "undone")
    if hypothesis.get("loses_a_pixel") and spec.resize == "letterbox" and spec.place == "top-left":
        scale = min(size / side for size, side in zip(spec.size_wh, image_wh, strict=True))
        width, height = (max(1, int(side * scale)) for side in image_wh)  # 773 * (416 / 773) is just under 416
        placement = replace(placement, resized_wh=(width, height))
    if hypothesis.get("never_enlarges") and spec.resize == "letterbox" and min(placement.scale_xy) > 1:
        spare_x, spare_y = np.subtract(spec.size_wh, image_wh).tolist()
        offset = (spare_x // 2, spare_y // 2) if spec.place == "center" else (0, 0)
        placement = Placement(image_wh, spec.size_wh, image_wh, offset)
    if placement.resized_wh == image_wh:
        return Feeding(None, placement, placement)
    if hypothesis.get("pads_first") and spec.resize == "letterbox":
        spare_x, spare_y = np.subtract(placement.canvas_wh, image_wh).clip(0).tolist()
        left, top = (spare_x // 2, spare_y // 2) if spec.place == "center" else (0, 0)
        canvas = Canvas(spec.size_wh, method, (top, spare_y - top, left, spare_x - left), spec.pad)
        return Feeding(canvas, Placement(image_wh, spec.size_wh, spec.size_wh), placement)
    if method in RESAMPLERS:
        return Feeding(Canvas(placement.resized_wh, method), placement, placement)
    return Feeding(None, placement, placement)


def _cropped(image_wh: tuple[int, int], input_wh: tuple[int, int], method: str, is_undone: bool) -> Feeding:
    """Cover the input with the middle of the image. Unless that `is_undone`, boxes are scaled back as if stretched."""
    scale = float(np.divide(input_wh, image_wh).max())
    cut_x, cut_y = (max(0, side - max(1, round(size / scale))) for side, size in zip(image_wh, input_wh, strict=True))
    left, top = cut_x // 2, cut_y // 2
    canvas = Canvas(input_wh, method, (-top, top - cut_y, -left, left - cut_x))
    stretched = Placement(image_wh, input_wh, input_wh)
    if not is_undone:
        return Feeding(canvas, stretched, stretched)
    resized_wh = round(image_wh[0] * scale), round(image_wh[1] * scale)
    offset_xy = -round(left * scale), -round(top * scale)
    return Feeding(canvas, stretched, replace(stretched, resized_wh=resized_wh, offset_xy=offset_xy))
