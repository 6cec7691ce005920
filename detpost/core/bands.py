"""Error bands: where a box's true edges probably lie, given its score and size."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import msgspec
import numpy as np
from msgspec import UNSET, Meta, Struct, UnsetType

from detpost.arrays import Floats
from detpost.core.detections import Detections
from detpost.core.documents import Finite
from detpost.core.text import read_text
from detpost.errors import FormatError

FORMAT = 1
QUANTILES = (0.1, 0.5, 0.9)
OUTWARDS = np.array([-1.0, -1.0, 1.0, 1.0])  # of left, top, right and bottom
MAX_WEIGHT = 100.0
_MAX_BYTES = 2**20

_Weight: TypeAlias = Annotated[float, Meta(ge=-MAX_WEIGHT, le=MAX_WEIGHT)]
_Weights: TypeAlias = tuple[_Weight, _Weight, _Weight]
_Share: TypeAlias = Annotated[float, Meta(gt=0, le=1e15)]


class Bands(Struct, frozen=True):
    """Each triple of weights feeds the median, and the logarithms of the band's inner and outer half."""

    score_range: tuple[Finite, Finite]  # that the fit has seen; beyond it, the nearer end counts
    size_range: tuple[_Share, _Share]  # likewise; a box's width or height over the image's longer side
    weights: tuple[_Weights, _Weights, _Weights, _Weights, _Weights, _Weights]  # the four edges, score, size
    model: str | None = None
    model_sha256: str | None = None
    input: dict[str, Any] | UnsetType = UNSET  # the card's preprocessing; earlier releases kept none

    def __post_init__(self) -> None:
        if any(low > high for low, high in (self.score_range, self.size_range)):
            raise ValueError("a range ends before it starts")

    def features(self, scores: Floats, sizes: Floats) -> Floats:
        """Return (n, 4, 6) from scores (n) and sizes (n, 4): which edge it is, then score and size in -1..1."""
        features = np.empty((len(scores), 4, 6))
        features[..., :4] = np.eye(4)
        features[..., 4] = _scaled_to_range(scores, *self.score_range)[:, None]
        features[..., 5] = _scaled_to_range(np.log(np.clip(sizes, *self.size_range)), *np.log(self.size_range))
        return features

    def errors(self, scores: Floats, sizes: Floats) -> Floats:
        """Return (n, 4, 3): the quantiles of the true edge minus the box's, in units of the box's width or height."""
        outwards = quantiles_of(self.features(scores, sizes) @ np.array(self.weights))
        return np.sort(outwards * OUTWARDS[:, None])

    def predict(self, found: Detections, size_wh: tuple[int, int]) -> Detections:
        """Return the boxes with their `bands`, in pixels inside the image."""
        boxes = found.boxes.astype(np.float64)
        lengths = edge_scales(boxes)
        edges = boxes[..., None] + self.errors(found.scores, lengths / max(size_wh)) * lengths[..., None]
        return replace(found, bands=edges.clip(0, np.array(size_wh * 2)[:, None]))

    def mismatch(self, model_sha256: str | None, preprocessing: Mapping[str, Any]) -> str | None:
        """Return why the bands do not hold for a model with this `[input]` table, or None if they may."""
        if self.model_sha256 not in (None, model_sha256):
            return f"the bands were fitted for {self.model} (sha256 {self.model_sha256:.12}), which is another model"
        for key, fitted in (self.input or {}).items():
            now = json.dumps(preprocessing.get(key, fitted))
            if now != json.dumps(fitted):
                return f"the bands were fitted with input.{key} {json.dumps(fitted)}, which is now {now}"
        return None

    def to_json(self) -> str:
        return json.dumps({"bands_format": FORMAT, **msgspec.to_builtins(self)}, indent=1) + "\n"

    @property
    def sha256(self) -> str:
        """The checksum of the content, however the file was laid out."""
        return hashlib.sha256(self.to_json().encode()).hexdigest()


def edge_scales(boxes: Floats) -> Floats:
    """Return (n, 4): the width for the left and right edge, the height for the others."""
    return np.tile(boxes[:, 2:] - boxes[:, :2], 2)


def quantiles_of(terms: Floats) -> Floats:
    """Return three quantiles. The halves of the band are exponentials, so they cannot cross."""
    median = terms[..., 0]
    return np.stack([median - np.exp(terms[..., 1]), median, median + np.exp(terms[..., 2])], -1)


def _scaled_to_range(values: Floats, low: float, high: float) -> Floats:
    scaled: Floats = (2 * values.astype(np.float64).clip(low, high) - low - high) / max(high - low, 1e-6)
    return scaled


def read_bands(path: Path) -> Bands:
    advice = "make one with `detpost eval RUN --truth PATH --save-bands FILE`"
    text = read_text(path, _MAX_BYTES)
    try:
        fields: Any = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path} is no file of error bands, since it is not JSON; {advice}") from error
    if not isinstance(fields, dict) or "bands_format" not in fields:
        raise FormatError(f'{path} is no file of error bands: it has no "bands_format"; {advice}')
    if fields["bands_format"] != FORMAT:
        found = repr(fields["bands_format"])[:20]
        raise FormatError(f"{path} has format {found}, and this detpost reads {FORMAT}; upgrade detpost, or {advice}")
    try:
        return msgspec.convert(fields, Bands)
    except (msgspec.ValidationError, ValueError) as error:
        raise FormatError(f"{path} is damaged ({error}); {advice}") from error
