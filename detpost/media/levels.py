"""Convert an instrument's bands and values to 8-bit BGR."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from detpost.arrays import Pixels
from detpost.errors import ImageError, log
from detpost.settings import Levels

# Sensors of up to 14 bits store their values in 16. The top byte of those is a nearly black image.
_LOW_RANGE = 1 << 14
_NARROW = 1 / 8  # of a range: it would leave 32 grey levels
_RANGE_HINT = "--value-range LOW,HIGH sets another"


def chosen_bands(samples: NDArray[Any], levels: Levels, is_colour: bool) -> NDArray[Any]:
    """Take grey or BGR from (height, width, bands), whose first three are red, green and blue if `is_colour`."""
    count = samples.shape[2]
    numbers = levels.bands or ((1, 2, 3) if count >= 3 else (1,))
    if max(numbers) > count:
        raise ImageError(f"--image-bands asks for band {max(numbers)}, and the image has {count}")
    if not (levels.bands or is_colour or count == 1):
        taken = "the first three were taken for red, green and blue" if count >= 3 else "the first was taken"
        log.warning("of images with %d bands, %s; --image-bands R,G,B chooses others", count, taken)
    if len(numbers) == 1:
        return np.ascontiguousarray(samples[..., numbers[0] - 1])
    return np.stack([samples[..., number - 1] for number in reversed(numbers)], axis=2)


def to_bgr(samples: NDArray[Any], levels: Levels, no_data: float | None = None) -> Pixels:
    """Convert grey or BGR samples. Those that equal `no_data` are ignored in scaling, and become black."""
    if samples.dtype != np.uint8 or levels.range:
        samples = _to_8_bits(samples, levels, no_data)
    pixels: NDArray[Any] = cv2.cvtColor(samples, cv2.COLOR_GRAY2BGR) if samples.ndim == 2 else samples
    return pixels


def with_levels(decoded: NDArray[Any], levels: Levels) -> Pixels:
    """Convert what an ordinary decoder gives: grey or BGR, of any depth."""
    if levels.bands:
        decoded = chosen_bands(np.atleast_3d(decoded)[..., ::-1], levels, True)
    return to_bgr(decoded, levels)


def _to_8_bits(samples: NDArray[Any], levels: Levels, no_data: float | None) -> Pixels:
    missing = None
    if no_data is not None:
        with np.errstate(over="ignore"):
            missing = samples == no_data
    if levels.range:
        pixels = _stretch(samples, *levels.range)
    else:
        pixels = _scale_automatically(samples, missing)
    if missing is not None:
        pixels[missing] = 0
    return pixels


def _scale_automatically(samples: NDArray[Any], missing: NDArray[np.bool_] | None) -> Pixels:
    """Scale samples that use their type's usual range; stretch the others from darkest to brightest."""
    is_float = samples.dtype.kind == "f"
    kind = "floating-point" if is_float else f"{8 * samples.itemsize}-bit"
    known = samples if missing is None else samples[~missing]
    if is_float:
        known = known[np.isfinite(known)]
    low, high = _extent(known)
    if not _uses_usual_range(low, high, is_float):
        stretched = "were stretched from each image's darkest to its brightest"
        log.warning("%s values %s; --value-range LOW,HIGH gives all the same scale", kind, stretched)
        if low == high:
            return _stretch(samples, 0, 1)
        return _stretch(samples, low, high)
    if is_float:
        log.info("%s values from 0 to 1 were scaled to 8 bits; %s", kind, _RANGE_HINT)
        return _stretch(samples, 0, 1)
    log.info("%s values from 0 to 65,535 were scaled to 8 bits; %s", kind, _RANGE_HINT)
    return np.asarray(samples.astype(np.uint16, copy=False) >> 8, np.uint8)


def _uses_usual_range(low: float, high: float, is_float: bool) -> bool:
    full_scale = 1 if is_float else 0xFFFF
    is_wide = high - low >= full_scale * _NARROW and (is_float or high >= _LOW_RANGE)
    return low >= 0 and high <= full_scale and (is_wide or low == high)


def _stretch(samples: NDArray[Any], low: float, high: float) -> Pixels:
    """Map `low` to 0 and `high` to 255. NaN becomes 0."""
    scaled: NDArray[Any] = samples.astype(np.float64 if samples.itemsize > 2 else np.float32)
    np.nan_to_num(scaled, copy=False, nan=low).clip(low, high, out=scaled)
    scaled -= low
    scaled *= 255 / (high - low)
    pixels: Pixels = np.rint(scaled, out=scaled).astype(np.uint8)
    return pixels


def _extent(values: NDArray[Any]) -> tuple[float, float]:
    """Return the darkest and brightest value, ignoring a lone outlier such as a dead pixel or a border's fill."""
    if not values.size:
        return 0.0, 0.0
    low, high = float(values.min()), float(values.max())
    inner = values[(values != low) & (values != high)]
    if not inner.size:
        return low, high
    inner_low, inner_high = float(inner.min()), float(inner.max())
    span = inner_high - inner_low
    if 0 < span < (high - low) * _NARROW:
        if inner_low - low > span:
            low = inner_low
        if high - inner_high > span:
            high = inner_high
    return low, high
