"""One model on one pair of devices: images in, kept rows out."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from detpost.arrays import Pixels
from detpost.core.candidates import Candidates, Kept, Selection, is_whole
from detpost.core.placement import Placement
from detpost.core.signature import Signature
from detpost.core.stopwatch import Stopwatch
from detpost.errors import ModelError
from detpost.model.card import Card, Input
from detpost.model.layouts import read_candidates
from detpost.model.preprocess import extra_input, place, resize, write_input
from detpost.postprocessing.cpu.masks import trace_on_cpu
from detpost.postprocessing.cpu.select import select_on_cpu
from detpost.postprocessing.limits import select_within_limits
from detpost.postprocessing.shapes import with_shapes
from detpost.postprocessing.windows import Tracer
from detpost.runtime.session import Session

# Copying grows with an image's area and resizing does not. At this many input areas, an image's bytes near those of
# the float32 tensor that it stands in for.
LARGEST_UPLOAD = 3


class Prepared(Struct, frozen=True, eq=False):
    """An image and its place in the model's input. The pixels may have their final size already."""

    pixels: Pixels
    placement: Placement


def prepare(pixels: Pixels, spec: Input) -> Prepared:
    placement = place(spec, (pixels.shape[1], pixels.shape[0]))
    return Prepared(resize(pixels, placement.resized_wh, spec.interpolation), placement)


def prepare_for_upload(pixels: Pixels, spec: Input) -> Prepared:
    """Leave the resizing to the GPU, where it can do it."""
    placement = place(spec, (pixels.shape[1], pixels.shape[0]))
    return Prepared(for_upload(pixels, placement, spec), placement)


def for_upload(pixels: Pixels, placement: Placement, spec: Input) -> Pixels:
    """Return the pixels as they are if the GPU's kernel is to resize them, and resized otherwise."""
    if spec.interpolation == "linear" and prod(pixels.shape[:2]) <= LARGEST_UPLOAD * prod(placement.input_wh):
        return pixels
    return resize(pixels, placement.resized_wh, spec.interpolation)


def fill_batch(batch: Sequence[Prepared], size: int | None) -> list[Prepared]:
    """Repeat the last image up to a batch size, if there is one."""
    missing = (size or 0) - len(batch)
    return list(batch) + [batch[-1]] * missing


def extra_feeds(
    signature: Signature, spec: Input, batch: Sequence[Prepared], selection: Selection
) -> dict[str, NDArray[Any]]:
    placements = [image.placement for image in batch]
    return {
        port.name: extra_input(port, spec.extra[port.name], placements, selection) for port in signature.other_inputs
    }


def host_feeds(
    signature: Signature,
    spec: Input,
    batch: Sequence[Prepared],
    selection: Selection,
    spare: NDArray[Any] | None = None,
) -> dict[str, NDArray[Any]]:
    """`spare` is an earlier input tensor, which is filled again if its shape fits."""
    port = signature.image
    batch = fill_batch(batch, port.batch)
    shape = port.shape(len(batch), batch[0].placement.input_wh)
    tensor = spare if spare is not None and spare.shape == shape else np.empty(shape, port.dtype)
    for slot, image in zip(tensor if port.batched else [tensor], batch, strict=True):
        write_input(slot, image.pixels, image.placement, spec, port)
    return {port.name: tensor} | extra_feeds(signature, spec, batch, selection)


def all_outputs(session: Session, spec: Input, image: Prepared) -> dict[str, NDArray[Any]]:
    """Run one image, with a low threshold where the graph takes one."""
    feeds = host_feeds(session.signature, spec, [image], Selection(floor=0.05))
    return session.run([port.name for port in session.signature.outputs], feeds)


class Engine:
    """Post-processes on the CPU. Several threads may use it at once."""

    def __init__(self, session: Session, card: Card, limits: frozenset[int] = frozenset()) -> None:
        """`limits` are the numbers of boxes at which the model has no room for more."""
        self._limits = limits
        self.session = session
        self.card = card
        self.names = card.output_names
        self.timed = Stopwatch()  # a deployment puts its own here
        self._tensors: list[NDArray[Any]] = []  # idle ones; fresh memory would cost a page fault every 4 KiB

    def prepare(self, pixels: Pixels) -> Prepared:
        return prepare(pixels, self.card.input)

    def run(self, batch: Sequence[Prepared], selection: Selection) -> list[Kept]:
        """Run images that share one input size."""
        filled = fill_batch(batch, self.session.signature.image.batch)
        arrays = self.run_on_host(filled, selection)
        with self.timed("post-process"):
            candidates = self.host_candidates(arrays, filled)
            kept = select_within_limits(select_on_cpu, candidates, selection, self._limits)
            return self._shaped(candidates, kept, batch)

    def _shaped(
        self, candidates: Candidates, kept: list[Kept], batch: Sequence[Prepared], trace: Tracer = trace_on_cpu
    ) -> list[Kept]:
        return with_shapes(candidates, kept, [image.placement for image in batch], self.card.output.units, trace)

    def run_on_host(self, batch: Sequence[Prepared], selection: Selection) -> dict[str, NDArray[Any]]:
        with self.timed("read"):
            signature = self.session.signature
            spare = None
            with suppress(IndexError):
                spare = self._tensors.pop()
            feeds = host_feeds(signature, self.card.input, batch, selection, spare)
        with self.timed("infer"):
            arrays = self.session.run(self.names, feeds)
        self._tensors.append(feeds[signature.image.name])
        return arrays

    def host_candidates(self, arrays: Mapping[str, NDArray[Any]], batch: Sequence[Prepared]) -> Candidates:
        card = self.card
        candidates = read_candidates(card.output, arrays, batch[0].placement.input_wh, len(batch), shape=card.shapes)
        if not all(is_whole(column) for column in (candidates.class_ids, candidates.owners) if column is not None):
            raise ModelError(
                f"read as {self.card.layout}, this model's class ids are not whole numbers, so score and class may be "
                "swapped; choose another --layout, or set the order under output.tensors in a card"
            )
        return candidates
