"""A model loaded on the best devices that work, with every fallback told."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from detpost.core.candidates import Selection
from detpost.detector.engine import CudaEngine, Engine, prepare
from detpost.detector.loading import identity_of
from detpost.errors import DeviceError
from detpost.gpu import device as cuda
from detpost.model.graph import BATCH_WIDE, RAGGED, describe_file
from detpost.model.sources import Layer, ModelSource
from detpost.runtime.plan import Plan
from detpost.runtime.session import Session
from detpost.settings import Device, Settings, parse_device, usable_cores

log = logging.getLogger("detpost")

_GPU_BATCH = 8
_NO_CARD = "no NVIDIA card or driver was found; check with nvidia-smi, or use {} cpu"


class Deployment:
    def __init__(self, source: ModelSource, layers: Sequence[Layer], settings: Settings) -> None:
        self._source, self._layers, self._settings = source, layers, settings
        self._asked = parse_device(settings.device)
        self._asked_post = None if settings.post_device is None else parse_device(settings.post_device)
        self.file = describe_file(source.path)
        self.steps: list[str] = []
        self.gpu: cuda.Gpu | None = None
        card = _card_for(self._asked, "--device")
        post_card = card if self._post_follows() else _card_for(self._asked_post or self._asked, "--post-device")
        self.plan = Plan(card, post_card, threads=max(1, usable_cores() // (settings.workers or 1)))
        while reason := self._attempt():
            self.steps.append(reason)
            log.warning(reason)

    def _post_follows(self) -> bool:
        return self._asked_post is None or self._asked_post.kind == "auto"

    def _attempt(self) -> str | None:
        """Load under the plan. If a device fails and may be given up, change the plan and say why."""
        plan = self.plan
        try:
            self.gpu = None if plan.post_card is None else cuda.Gpu(plan.post_card)
        except DeviceError as error:
            return self._without_kernels(error)
        try:
            session = Session(self._source.path, plan, self.gpu.stream_ptr if self.gpu and self._bound() else None)
            self.identity = identity_of(self._source, self.file, self._layers, session)
            self.engine = self._engine(session)
            self.plan = replace(plan, batch=self._batch())
            if plan.card is None and self.gpu is None:
                return None
            # Only a run proves that cuDNN is there and that the kernels suit the card.
            width, height = self.identity.card.input.size_wh
            blank = prepare(np.zeros((height, width, 3), np.uint8), self.identity.card.input)
            candidates = self.engine.infer([blank] * (session.signature.image.batch or 1))
        except DeviceError as error:
            if self._asked.kind != "auto" or plan.card is None:
                raise
            self.plan = replace(plan, card=None, post_card=None if self._post_follows() else plan.post_card)
            return f"running on the CPU: {error}"
        try:
            self.engine.select(candidates, Selection())
        except DeviceError as error:
            return self._without_kernels(error)
        return None

    def _without_kernels(self, error: DeviceError) -> str:
        if not self._post_follows():
            raise error
        self.plan = replace(self.plan, post_card=None)
        return f"post-processing on the CPU: {error}"

    def _bound(self) -> bool:
        return self.plan.card is not None and self.plan.card == self.plan.post_card

    def _engine(self, session: Session) -> Engine:
        card = self.identity.card
        if self.gpu is None:
            return Engine(session, card)
        ragged = bool(self.file.operators & RAGGED) and "class_ids" in card.output.roles
        return CudaEngine(session, card, self.gpu, self._bound(), ragged or self.identity.blind)

    def _batch(self) -> int:
        signature, asked = self.engine.session.signature, self._settings.batch
        if self.file.operators & BATCH_WIDE:
            most, why = 1, "this model's dynamic quantisation would make a picture's result depend on its batch mates"
        elif signature.image.batch:
            most, why = signature.image.batch, "this model's batch size is fixed"
        elif "NonMaxSuppression" in self.file.operators or any(p.shape[:1] == (1,) for p in signature.other_inputs):
            most, why = 1, "this model's graph is only dependable for one picture at a time"
        elif any("B" not in tensor.axes for tensor in self.identity.card.output.tensors):
            most, why = 1, "this model's outputs have no batch axis"
        else:
            return asked or (1 if self.plan.card is None else _GPU_BATCH)
        if asked and asked > most:
            log.warning("using batch %d instead of %d: %s", most, asked, why)
        return min(asked or most, most)


def _card_for(device: Device, flag: str) -> int | None:
    if device.kind == "cpu":
        return None
    if cuda.present():
        return device.index
    if device.kind == "cuda":
        raise DeviceError(f"{flag} {device}: {_NO_CARD.format(flag)}")
    return None
