"""Run edited copies of a model on a few images, fed and read as the detector's own model is."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from onnx import ModelProto

from detpost.core.candidates import Selection
from detpost.core.detections import Detections
from detpost.data.agreement import best_label_table
from detpost.data.box_table import BoxTable
from detpost.detector.api import Detector
from detpost.detector.engine import Prepared
from detpost.detector.runner import Inference, InferenceBudget, Runner, open_edited_model
from detpost.errors import ImageError, ModelError
from detpost.model.card import Card

_Result = TypeVar("_Result")


class VariantRunner:
    def __init__(self, detector: Detector, card: Card, selection: Selection, budget: InferenceBudget) -> None:
        self.threshold = selection.conf
        self.floor = selection.conf / 2
        self._card = card
        self._budget = budget
        self._selection = replace(selection, conf=self.floor, floor=self.floor)
        self._finisher = replace(detector.finisher, units=card.output.units, selection=self._selection)
        plan = detector.deployment.plan
        self._plan = plan.with_one_lane()  # images run one at a time

    def run(
        self,
        model: ModelProto,
        images: Sequence[Prepared],
        summarise: Callable[[Inference], _Result],
        as_deployed: bool = False,
    ) -> list[_Result]:
        """Unless `as_deployed`, ONNX Runtime is kept from quantising float weights that lie between two quantisers."""
        plan = self._plan if as_deployed else replace(self._plan, disabled_optimizers=("WeightBiasQuantization",))
        try:
            session = open_edited_model(model.SerializeToString(), plan)
            pixels = [image.pixels for image in images]
            runner: Runner[int, _Result] = Runner(session, pixels.__getitem__, summarise, self._selection, self._budget)
            return [runner.run(index, self._card.input, image.placement) for index, image in enumerate(images)]
        except ModelError as error:
            raise ModelError(f"cannot run a variant of the quantised model: {error}") from error

    def boxes(self, model: ModelProto, images: Sequence[Prepared], as_deployed: bool = False) -> BoxTable:
        """Return the boxes down to the floor. An image's index is its place in `images`."""
        return best_label_table(self.run(model, images, self._detections, as_deployed), self.threshold)

    def _detections(self, inference: Inference) -> Detections:
        """Take an unreadable output for no boxes: a quantiser may turn class ids into fractions, or scores into 2."""
        try:
            found = inference.detections(self._card, self._finisher)
        except ModelError:
            return Detections.empty()
        return Detections.empty() if isinstance(found, ImageError) else found
