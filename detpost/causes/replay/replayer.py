"""Run a model on some images under any hypothesis. Hypotheses that differ only after the model share one inference."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import lru_cache
from typing import TypeAlias

import msgspec
import numpy as np

from detpost.arrays import Pixels
from detpost.causes.replay.canvases import Canvas, feeding_of
from detpost.causes.replay.hypothesis import Hypothesis, RawRows
from detpost.causes.table import replayed_causes
from detpost.core.candidates import WITH_SIGMOID, Candidates, Selection
from detpost.core.detections import Detections
from detpost.detector.api import Detector
from detpost.detector.runner import Inference, InferenceBudget, Runner
from detpost.model.card import Card
from detpost.postprocessing.cpu.decode import decode, extras_of, sigmoid
from detpost.postprocessing.cpu.scores import score
from detpost.postprocessing.cpu.select import select_on_cpu
from detpost.postprocessing.finish import in_model_units, merge_repeats

_Source: TypeAlias = tuple[int, Canvas | None]  # an image, and what a script makes of its pixels
_IMAGES_KEPT = 4
_MOST_RESULTS = 5000


class Replayer:
    """`read` gives an image by its number. Every hypothesis stays within the floor and classes of `selection`."""

    def __init__(
        self,
        detector: Detector,
        card: Card,
        selection: Selection,
        read: Callable[[int], Pixels],
        budget: InferenceBudget,
    ) -> None:
        session = detector.deployment.engine.session
        self.budget = budget
        self._read = lru_cache(_IMAGES_KEPT)(read)
        self._runner = Runner(session, self._pixels, self._raw_rows, selection, budget)
        self._results: dict[Hashable, Detections] = {}
        self.port = session.signature.image
        self.has_objectness = "objectness" in card.output.roles
        self._card = card
        self._selection = selection
        self._names = detector.names

    def size_wh(self, image: int) -> tuple[int, int]:
        return self._runner.size_wh((image, None))

    def input_key(self, image: int, hypothesis: Hypothesis) -> Hashable:
        """Return a key that is equal for hypotheses that feed this image alike, and scale its boxes back alike."""
        feeding = feeding_of(hypothesis, self.size_wh(image))
        return self._runner.input_key((image, feeding.canvas), hypothesis.input, feeding.fed), feeding.undone

    def row_count(self, image: int, hypothesis: Hypothesis) -> int:
        return len(self._rows(image, hypothesis).boxes)

    def detections(self, image: int, hypothesis: Hypothesis) -> Detections:
        """Return the boxes down to the floor, in the image's pixels."""
        key = image, msgspec.json.encode(hypothesis.input), hypothesis.after_model
        if key not in self._results:
            if len(self._results) >= _MOST_RESULTS:
                self._results.clear()
            self._results[key] = self._detect(self._rows(image, hypothesis), hypothesis)
        return self._results[key]

    def _pixels(self, source: _Source) -> Pixels:
        image, canvas = source
        return self._read(image) if canvas is None else canvas(self._read(image))

    def _rows(self, image: int, hypothesis: Hypothesis) -> RawRows:
        feeding = feeding_of(hypothesis, self.size_wh(image))
        rows = self._runner.run((image, feeding.canvas), hypothesis.input, feeding.fed)
        return replace(rows, placement=feeding.undone)

    def _detect(self, rows: RawRows, hypothesis: Hypothesis) -> Detections:
        if not len(rows.boxes):
            return Detections.empty()
        for cause in replayed_causes():
            if cause.edit is not None:
                rows = cause.edit(rows, hypothesis)
        found = self._after_nms(rows, hypothesis)
        boxes = rows.placement.to_image(found.boxes, "input")
        return found.with_boxes(boxes)[np.all(boxes[:, 2:] > boxes[:, :2], axis=1)]

    def _after_nms(self, rows: RawRows, hypothesis: Hypothesis) -> Detections:
        class_ids = None if rows.class_ids is None else rows.class_ids[None]
        scores = rows.scores
        if rows.kept is not None:
            scores = np.zeros_like(scores)
            scores[rows.kept] = rows.scores[rows.kept]
        candidates = Candidates(rows.boxes[None], scores[None], None, class_ids, coding="xyxy")
        # With extras, the selection tells which rows it kept.
        if rows.boxes_for_nms is not None:
            candidates = replace(candidates, boxes=rows.boxes_for_nms[None], extras=rows.boxes[None])
        elif rows.rotated is not None:
            rotated = rows.rotated[None]
            candidates = replace(candidates, boxes=rotated[..., :4], extras=rotated[..., 4:], coding="rotated")
        nms = hypothesis.get("nms") and rows.kept is None
        (kept,) = select_on_cpu(replace(candidates, nms=nms), hypothesis.selection)
        if kept.rows is not None:
            kept = replace(kept, boxes=rows.boxes[kept.rows].astype(np.float32))
        if "class_ids" in self._card.output.roles:
            kept = merge_repeats(kept, hypothesis.selection)
        return in_model_units(kept, self._names)

    def _raw_rows(self, inference: Inference) -> RawRows:
        candidates = inference.candidates(self._card)
        with np.errstate(all="ignore"):
            scored = score(candidates, 0, replace(self._selection, merged=()))
            corners = decode(candidates, 0, scored.rows).reshape(-1, 2, 2)
            boxes = inference.placement.to_input(corners, self._card.output.units).reshape(-1, 4)
        keep = np.isfinite(boxes).all(axis=1)

        objectness = None
        if candidates.objectness is not None and candidates.activation in ("none", *WITH_SIGMOID):
            objectness = candidates.objectness[0][scored.rows][keep].astype(np.float32)[:, None]
            if candidates.activation in WITH_SIGMOID:
                objectness = sigmoid(objectness)
        else:
            keep &= (scored.table > self._selection.floor32).any(axis=1)
        rotated = None
        if candidates.coding == "rotated":
            scale = np.tile(inference.placement.input_scale(self._card.output.units), 2)
            cxcywh = candidates.boxes[0][scored.rows] * scale
            rotated = np.hstack([cxcywh, extras_of(candidates, 0, scored.rows)])[keep]
        class_ids = None if scored.class_ids is None else scored.class_ids[keep].astype(np.float32)
        scores = np.ascontiguousarray(scored.table[keep])
        return RawRows(boxes[keep], scores, class_ids, objectness, inference.placement, rotated)
