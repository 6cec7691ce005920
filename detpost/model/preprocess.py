"""Resize, pad and normalise an image, and fill a model's other inputs."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from detpost.arrays import Pixels
from detpost.core.candidates import Selection
from detpost.core.placement import Placement
from detpost.core.signature import ImagePort, Port
from detpost.model.card import Fill, Input

BYTE_TYPES = ("uint8", "int8")
_USUAL_STRIDE = 32
_FILTERS = {"linear": cv2.INTER_LINEAR, "area": cv2.INTER_AREA, "cubic": cv2.INTER_CUBIC, "nearest": cv2.INTER_NEAREST}


def place(spec: Input, image_wh: tuple[int, int]) -> Placement:
    """Return the input's size for an image, and where the resized image lies in it."""
    size = spec.size_wh
    if spec.resize == "none":
        return Placement(image_wh, image_wh, image_wh)
    if spec.resize == "stretch":
        return Placement(image_wh, size, size)
    if spec.resize == "shortest-edge":
        scale = min(size) / min(image_wh)
        longest = spec.longest or 4 * min(size)  # without a limit, a thin strip would take all memory
    else:
        scale = min(size[0] / image_wh[0], size[1] / image_wh[1])
        longest = spec.longest or max(size)
    capped = scale > longest / max(image_wh)
    scale = min(scale, longest / max(image_wh))
    # transformers rounds the short side when the long one is at its limit, whatever it does otherwise.
    nearest = spec.rounding == "round" or (capped and spec.resize == "shortest-edge")
    # The small term keeps 415.99999 from becoming 415.
    width, height = (max(1, round(side * scale) if nearest else int(side * scale + 1e-9)) for side in image_wh)
    if spec.resize == "shortest-edge":
        padded = width + -width % spec.multiple, height + -height % spec.multiple
        return Placement(image_wh, padded, (width, height))
    if spec.resize == "rectangular":
        step = max(spec.multiple, _USUAL_STRIDE)
        size = width + (size[0] - width) % step, height + (size[1] - height) % step
    offset = ((size[0] - width) // 2, (size[1] - height) // 2) if spec.place == "center" else (0, 0)
    return Placement(image_wh, size, (width, height), offset)


def resize(pixels: Pixels, size_wh: tuple[int, int], interpolation: str) -> Pixels:
    height, width = pixels.shape[:2]
    if (width, height) == size_wh:
        return pixels
    if interpolation.startswith("antialias"):
        from PIL import Image

        kernel = Image.Resampling.BILINEAR if interpolation == "antialias" else Image.Resampling.BICUBIC
        return np.asarray(Image.fromarray(pixels).resize(size_wh, kernel))
    return np.asarray(cv2.resize(pixels, size_wh, interpolation=_FILTERS.get(interpolation, cv2.INTER_LINEAR)))


def value_tables(spec: Input, port: ImagePort) -> NDArray[Any]:
    """Return (channels, 256): the input value of each grey level, in the model's channel order and type."""
    return _conversion(spec.divide, spec.mean, spec.std, port.dtype, port.channels)[0]


@lru_cache(maxsize=64)
def _conversion(
    divide: float, mean: tuple[float, ...], std: tuple[float, ...], dtype: str, channels: int
) -> tuple[NDArray[Any], bool]:
    """Return the tables, and whether OpenCV's division, which takes a quarter of the time, gives the same bits."""
    levels = np.arange(256, dtype=np.float32)
    if dtype in BYTE_TYPES:  # a quantised input spans the pixels' whole range
        return np.tile((levels + np.iinfo(dtype).min).astype(dtype), (channels, 1)), False
    shift, scale = (np.array(values[:channels], np.float32)[:, None] for values in (mean, std))
    tables = ((levels / np.float32(divide) - shift) / scale).astype(dtype)
    divided = _divided(levels.astype(np.uint8)[None], divide, None)
    return tables, dtype == "float32" and bool((tables == divided).all())


def _divided(plane: Any, divisor: Any, target: Any) -> Any:
    return cv2.divide(plane, divisor, dst=target, dtype=cv2.CV_32F)


def write_input(target: NDArray[Any], pixels: Pixels, placement: Placement, spec: Input, port: ImagePort) -> None:
    """Fill one image's slot of the input tensor from BGR pixels, which may be resized already."""
    pixels = resize(pixels, placement.resized_wh, spec.interpolation)
    if port.channels == 1:
        planes = [cv2.cvtColor(pixels, cv2.COLOR_BGR2GRAY)]
    else:
        planes = list(cv2.split(pixels))
        if spec.color == "rgb":
            planes.reverse()
    tables, divides = _conversion(spec.divide, spec.mean, spec.std, port.dtype, port.channels)
    whole = target.transpose(2, 0, 1) if port.channels_last else target
    left, top = placement.offset_xy
    width, height = placement.resized_wh
    rows = whole[:, top : top + height]
    margins = whole[:, :top], whole[:, top + height :], rows[:, :, :left], rows[:, :, left + width :]
    for margin in margins:
        if margin.size:
            for channel in range(len(tables)):
                margin[channel].fill(tables[channel, spec.pad])
    for plane, table, inner in zip(planes, tables, rows[:, :, left : left + width], strict=True):
        if port.channels_last or min(width, height) <= 4:  # OpenCV mistakes such a small array for a scalar
            inner[...] = cv2.LUT(plane, _as_bits(table)).view(table.dtype).reshape(height, width)
        elif divides:
            _divided(plane, spec.divide, inner)
        else:
            cv2.LUT(plane, _as_bits(table), dst=_as_bits(inner))


def _as_bits(array: NDArray[Any]) -> NDArray[Any]:
    """View float16 as int16. Some versions of OpenCV's look-up refuse float16, and it only copies bits."""
    return array.view(np.int16) if array.dtype.char == "e" else array


def extra_input(port: Port, fill: Fill | float, placements: Sequence[Placement], selection: Selection) -> NDArray[Any]:
    """Return the value of an input beside the image, for a batch."""
    # One box more than --max-det shows whether that cut any off.
    limits = {"floor": selection.floor, "iou": selection.iou, "max-det": selection.max_det + 1}
    if not isinstance(fill, str) or fill in limits:
        return np.full([size or 1 for size in port.shape], limits[fill] if isinstance(fill, str) else fill, port.dtype)
    if fill == "ones":
        width, height = placements[0].input_wh
        free = (len(placements), *[1] * (len(port.shape) - 3), height, width)
        return np.ones([size or default for size, default in zip(port.shape, free, strict=False)], port.dtype)
    what, order = fill.split("-")
    if what == "image":
        pairs = np.array([placement.canvas_wh for placement in placements])
    elif what == "input":
        pairs = np.array([placement.input_wh for placement in placements])
    else:
        pairs = np.array([placement.scale_xy for placement in placements])
    if order in ("hw", "yx"):
        pairs = pairs[:, ::-1]
    values = pairs.astype(port.dtype)
    return values[0] if len(port.shape) == 1 else values
