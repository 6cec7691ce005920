"""Run a bundle with plain ONNX Runtime, and compare its results with detpost's own for the original model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from detpost.arrays import Floats, Pixels
from detpost.core.boxes import areas, box_iou, touching_pairs
from detpost.core.candidates import Selection
from detpost.core.detections import Detections
from detpost.core.ort import onnxruntime
from detpost.data.match import best_pairs
from detpost.detector.api import Detector
from detpost.errors import ImageError, ModelError
from detpost.settings import MAX_CONFIDENT, usable_cores
from detpost.shapes.masks import Patch
from detpost.shapes.rotated import rotated_iou

LEAST_IOU = 0.9
SCORE_TOLERANCE = 0.03
_LEAST_SHAPE_IOU = 0.8
_POINT_TOLERANCE = 0.05  # as a share of the box's size

Ports: TypeAlias = Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class CheckCounts:
    """Of the boxes that either side gives, how many both give."""

    agreeing: int = 0
    total: int = 0

    def __add__(self, other: "CheckCounts") -> "CheckCounts":
        return CheckCounts(self.agreeing + other.agreeing, self.total + other.total)


class PlainSession:
    """A bundle as another program would run it: with ONNX Runtime's defaults, and no code of detpost's."""

    def __init__(self, content: bytes) -> None:
        ort = onnxruntime()
        options = ort.SessionOptions()
        options.log_severity_level = 4  # errors are raised
        options.intra_op_num_threads = usable_cores()
        options.add_session_config_entry("session.force_spinning_stop", "1")  # the original model runs in between
        try:
            self._session = ort.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise ModelError(f"ONNX Runtime cannot load the bundle: {error}") from error

    def __call__(self, pixels: Pixels) -> Ports:
        """Run an image that is BGR, as detpost's are."""
        try:
            values = self._session.run(None, {"image": np.ascontiguousarray(pixels[:, :, ::-1])})
        except Exception as error:
            raise ModelError(f"ONNX Runtime cannot run the bundle: {error}") from error
        return {port.name: value for port, value in zip(self._session.get_outputs(), values, strict=True)}


def expected_boxes(detector: Detector, pixels: Pixels, selection: Selection) -> Detections:
    """Return detpost's own boxes down to the floor, with room for those that a bundle's cap lets through."""
    most = min(selection.max_det, MAX_CONFIDENT // 2) + selection.max_det
    uncapped = replace(selection, max_det=most, keeps_confident=False)
    image = detector.prepare(pixels)
    (kept,) = detector.deployment.run([image], uncapped)
    found = replace(detector.finisher, selection=uncapped)(kept, image.placement)
    if isinstance(found, ImageError):
        raise found
    return replace(found, image_wh=image.placement.image_wh)


def count_agreeing(expected: Detections, ports: Ports, selection: Selection) -> CheckCounts:
    """Pair the boxes one to one. An expected box that lies on the threshold, or under it, may be missing."""
    boxes, scores = ports["boxes"], ports["scores"]
    pairs = list(touching_pairs(np.zeros(len(expected), int), expected.boxes, np.zeros(len(boxes), int), boxes))
    rows, partners = np.concatenate([np.empty((2, 0), int), *pairs], axis=1)
    iou = box_iou(expected.boxes[rows], boxes[partners])
    close = (
        (iou >= LEAST_IOU)
        & (expected.class_ids[rows] == ports["class_ids"][partners])
        & (np.abs(expected.scores[rows] - scores[partners]) <= SCORE_TOLERANCE)
    )
    rows, partners = rows[close], partners[close]
    matched = best_pairs(rows, partners, iou[close].astype(float))
    rows, partners = rows[matched], partners[matched]

    threshold = scores.min() if len(scores) == selection.max_det else selection.conf
    required = expected.scores > threshold + min(SCORE_TOLERANCE, threshold / 10)
    required[rows] = False
    agreeing = sum(_same_shape(expected, row, ports, partner) for row, partner in zip(rows, partners, strict=True))
    return CheckCounts(agreeing, len(boxes) + int(required.sum()))


def _same_shape(expected: Detections, row: int, ports: Ports, partner: int) -> bool:
    if expected.masks is not None:
        return _mask_iou(expected.masks.patch(row), expected.masks.size_wh, ports["masks"][partner]) >= _LEAST_SHAPE_IOU
    if expected.keypoints is not None:
        size = float(np.sqrt(areas(expected.boxes[row])))
        return _same_points(expected.keypoints[row], ports["keypoints"][partner], 1 + _POINT_TOLERANCE * size)
    if expected.rotated is not None:
        return bool(rotated_iou(expected.rotated[[row]], ports["rotated"][[partner]])[0] >= _LEAST_SHAPE_IOU)
    return True


def _same_points(expected: Floats, found: Floats, tolerance: float) -> bool:
    differences = np.abs(expected - found)
    return bool((differences[:, :2] <= tolerance).all() and (differences[:, 2] <= 2 * SCORE_TOLERANCE).all())


def _mask_iou(patch: Patch, image_wh: tuple[int, int], mask: NDArray[np.uint8]) -> float:
    """Compare at the centres of the bundle's pixels. Those just outside the expected patch are left out."""
    sampled = np.zeros(mask.shape, bool)
    height, width = patch.bits.shape
    y = ((np.arange(mask.shape[0]) + 0.5) * image_wh[1] / mask.shape[0]).astype(int) - patch.top
    x = ((np.arange(mask.shape[1]) + 0.5) * image_wh[0] / mask.shape[1]).astype(int) - patch.left
    within_y, within_x = (y >= 0) & (y < height), (x >= 0) & (x < width)
    sampled[np.ix_(within_y, within_x)] = patch.bits[np.ix_(y[within_y], x[within_x])]
    found = mask.astype(bool)
    # A reduced mask also fills the pixels that the box only cuts.
    for within, lines in ((within_y, found), (within_x, found.T)):
        lines[~within & (np.roll(within, 1) | np.roll(within, -1))] = False
    union = np.count_nonzero(sampled | found)
    return np.count_nonzero(sampled & found) / union if union else 1.0
