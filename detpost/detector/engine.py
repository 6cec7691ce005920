"""One model on one pair of devices: pictures in, kept rows out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detpost.core.candidates import Array, Candidates, Kept, Selection
from detpost.core.placement import Placement
from detpost.core.signature import Signature
from detpost.errors import ModelError
from detpost.gpu.device import Gpu
from detpost.model.card import Card, Input
from detpost.model.layouts import read_candidates
from detpost.model.plausible import is_whole
from detpost.model.preprocess import extra_input, place, resized, write_input
from detpost.post import cpu
from detpost.runtime.binding import BoundRunner, Buffers
from detpost.runtime.session import Session


@dataclass(frozen=True, eq=False)
class Prepared:
    """A picture and its place in the model's input. The pixels may have their final size already."""

    pixels: NDArray[np.uint8]
    placement: Placement


def prepare(pixels: NDArray[np.uint8], spec: Input) -> Prepared:
    placement = place(spec, (pixels.shape[1], pixels.shape[0]))
    return Prepared(resized(pixels, placement.resized_wh, spec.interpolation), placement)


def extra_feeds(signature: Signature, spec: Input, batch: Sequence[Prepared]) -> dict[str, NDArray[Any]]:
    placements = [one.placement for one in batch]
    return {port.name: extra_input(port, spec.extra[port.name], placements) for port in signature.other_inputs}


def host_feeds(signature: Signature, spec: Input, batch: Sequence[Prepared]) -> dict[str, NDArray[Any]]:
    port = signature.image
    tensor = np.empty(port.shape(len(batch), batch[0].placement.input_wh), port.dtype)
    for slot, one in zip(tensor if port.batched else [tensor], batch, strict=True):
        write_input(slot, one.pixels, one.placement, spec, port)
    return {port.name: tensor} | extra_feeds(signature, spec, batch)


class Engine:
    """Post-processes on the CPU. Several threads may use it at once."""

    def __init__(self, session: Session, card: Card) -> None:
        self.session, self.card = session, card
        self.names = [name for tensor in card.output.tensors for name in tensor.names]

    def prepare(self, pixels: NDArray[np.uint8]) -> Prepared:
        return prepare(pixels, self.card.input)

    def run(self, batch: Sequence[Prepared], selection: Selection) -> list[Kept]:
        return self.select(self.infer(batch), selection)

    def infer(self, batch: Sequence[Prepared]) -> Candidates:
        """Run pictures that share one input size."""
        return self.host_candidates(self.run_on_host(batch), batch)

    def select(self, candidates: Candidates, selection: Selection) -> list[Kept]:
        return cpu.select(candidates, selection)

    def run_on_host(self, batch: Sequence[Prepared]) -> dict[str, NDArray[Any]]:
        return self.session.run(self.names, host_feeds(self.session.signature, self.card.input, batch))

    def host_candidates(self, arrays: Mapping[str, NDArray[Any]], batch: Sequence[Prepared]) -> Candidates:
        candidates = read_candidates(self.card.output, arrays, batch[0].placement.input_wh, len(batch))
        if candidates.class_ids is not None and not is_whole(candidates.class_ids):
            raise ModelError(
                f"read as {self.card.layout}, this model's class ids are not whole numbers, so score and class may be "
                "swapped; choose another --layout, or set the order under output.tensors in a card"
            )
        return candidates


class CudaEngine(Engine):
    """Post-processes on a card. One thread at a time."""

    def __init__(self, session: Session, card: Card, gpu: Gpu, bound: bool, through_host: bool) -> None:
        """`bound`: the session shares the card and its stream. `through_host`: its few rows need a look on the host."""
        from detpost.post.cuda import CudaSelector

        super().__init__(session, card)
        self._buffers = Buffers(gpu)
        self._runner = BoundRunner(session, self._buffers, self.names) if bound else None
        self._through_host = through_host
        self._selector = CudaSelector(gpu)

    def infer(self, batch: Sequence[Prepared]) -> Candidates:
        if self._runner is not None and not self._through_host:
            arrays = self._runner.run(self._device_feeds(batch))
        else:
            on_host = self._runner.run_to_host(self._device_feeds(batch)) if self._runner else self.run_on_host(batch)
            if "class_ids" in self.card.output.roles:
                self.host_candidates(on_host, batch)
            arrays = {name: self._buffers.uploaded(name, array) for name, array in on_host.items()}
        return read_candidates(self.card.output, arrays, batch[0].placement.input_wh, len(batch), self._buffers.join)

    def select(self, candidates: Candidates, selection: Selection) -> list[Kept]:
        return self._selector.select(candidates, selection)

    def _device_feeds(self, batch: Sequence[Prepared]) -> dict[str, Array]:
        signature = self.session.signature
        feeds = host_feeds(signature, self.card.input, batch)
        return feeds | {signature.image.name: self._buffers.uploaded("input", feeds[signature.image.name])}
