"""Ground truth, whatever format it came in."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from detpost.core.detections import Floats, Ints


@dataclass(frozen=True, eq=False)
class Annotated:
    """One picture's objects, in the file's order."""

    key: str  # its path or name; the id as text where the format has neither
    width: int  # 0 where the format does not tell
    height: int
    boxes: Floats  # (n, 4) float64 corners
    class_ids: Ints
    crowd: NDArray[np.bool_]
    difficult: NDArray[np.bool_]
    areas: Floats  # as stated; NaN where the box's own area stands in
    image_id: str | None = None  # COCO's, as text


@dataclass(frozen=True, eq=False)
class Truth:
    path: Path
    format: str  # in words
    images: list[Annotated]  # for COCO by rising id, since that order decides between equal scores
    names: Mapping[int, str] = field(default_factory=dict)  # empty if the classes have only ids
    has_ids: bool = True  # False where the format has only names, so that the ids are made up
    fractions: bool = False  # boxes are fractions of the picture
    lists_empty: bool = True  # False where a picture without objects may simply have no file
    image_root: Path | None = None  # where the pictures lie, if that is known
    notes: tuple[str, ...] = ()  # what was mended or left out while reading
