"""One model on one pair of devices: pictures in, kept rows out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detpost.core.candidates import Candidates, Kept, Selection
from detpost.core.placement import Placement
from detpost.core.signature import Signature
from detpost.errors import ModelError
from detpost.model.card import Card, Input
from detpost.model.identify.plausible import is_whole
from detpost.model.layouts import read_candidates
from detpost.model.preprocess import extra_input, place, resized, write_input
from detpost.post.cpu.select import select_on_cpu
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
        """Run pictures that share one input size."""
        return select_on_cpu(self.host_candidates(self.run_on_host(batch), batch), selection)

    def run_on_host(self, batch: Sequence[Prepared]) -> dict[str, NDArray[Any]]:
        return self.session.run(self.names, host_feeds(self.session.signature, self.card.input, batch))

    def host_candidates(self, arrays: Mapping[str, NDArray[Any]], batch: Sequence[Prepared]) -> Candidates:
        candidates = read_candidates(self.card.output, arrays, batch[0].placement.input_wh, len(batch))
        if not all(is_whole(column) for column in (candidates.class_ids, candidates.owners) if column is not None):
            raise ModelError(
                f"read as {self.card.layout}, this model's class ids are not whole numbers, so score and class may be "
                "swapped; choose another --layout, or set the order under output.tensors in a card"
            )
        return candidates
