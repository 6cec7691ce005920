"""To and from the `Detections` of the supervision library, without importing it."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from detpost.shapes.masks import Masks, Patch, counts_from_patch

if TYPE_CHECKING:
    from detpost.core.detections import Detections

_LABELS = "class_name"
_CORNERS = "xyxyxyxy"


def to_arguments(found: "Detections") -> dict[str, Any]:
    data: dict[str, Any] = {_LABELS: np.array(found.labels, str)}
    if found.rotated is not None:
        data[_CORNERS] = found.rotated.copy()
    return {
        "xyxy": found.boxes.astype(np.float32),
        "confidence": found.scores.astype(np.float32),
        "class_id": found.class_ids.astype(int),
        "mask": None if found.masks is None else np.asarray(found.masks),
        "tracker_id": None if found.tracks is None else found.track_ids.copy(),
        "data": data,
    }


def plain_columns(source: Any) -> tuple[Any, Any, Any, dict[int, str]]:
    """Return the boxes, scores and class ids, and the names. supervision may lack all but the boxes."""
    count = len(source.xyxy)
    scores = np.ones(count) if source.confidence is None else source.confidence
    labels = list(map(str, source.data.get(_LABELS, ())))
    if source.class_id is None:
        class_ids = np.unique(labels or [""] * count, return_inverse=True)[1]
    else:
        class_ids = np.array(source.class_id)
    return source.xyxy, scores, class_ids, dict(zip(class_ids.tolist(), labels, strict=False))


def with_further_columns(found: "Detections", source: Any) -> "Detections":
    """Add the rotated boxes, masks and track numbers."""
    if _CORNERS in source.data:
        found = found.with_shapes(rotated=np.array(source.data[_CORNERS], float).reshape(-1, 4, 2))
    if source.mask is not None:
        size_wh = source.mask.shape[2], source.mask.shape[1]
        counts = (counts_from_patch(Patch(0, 0, np.asarray(mask, bool)), size_wh) for mask in source.mask)
        found = replace(found.with_shapes(masks=Masks.of(size_wh, counts)), image_wh=size_wh)
    if source.tracker_id is not None:
        found = found.with_tracks(source.tracker_id)
    return found
