"""What a plan needs, and what there is."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from detpost.core.candidates import Selection
from detpost.core.signature import Signature
from detpost.errors import DeviceError
from detpost.gpu import device as cuda
from detpost.model.card import Input
from detpost.model.footprint import footprint
from detpost.model.identify import Identity
from detpost.runtime.plan import Plan


@dataclass(frozen=True)
class Estimate:
    weights: int
    activations: int
    own: int  # inputs, outputs and kernel workspace
    complete: bool  # False if the sizes of some tensors stayed unknown

    @property
    def total(self) -> int:
        return self.weights + self.activations + self.own


def largest_input(spec: Input) -> tuple[int, int]:
    width, height = spec.size_wh
    return (max(spec.longest or 2 * width, width), height) if spec.resize == "shortest-edge" else (width, height)


def estimate(
    path: Path, sha256: str, signature: Signature, identity: Identity | None, plan: Plan, selection: Selection
) -> Estimate:
    """Before the model is identified, its input is taken to have the usual size."""
    image = signature.image
    usual = largest_input(identity.card.input if identity else Input())
    size_wh, batch = (image.width or usual[0], image.height or usual[1]), image.batch or plan.batch
    shapes = {image.name: image.shape(batch, size_wh)}
    for port in signature.other_inputs:
        free = (batch, size_wh[1], size_wh[0]) if len(port.shape) == 3 else (batch, 2, 1, 1)
        shapes[port.name] = tuple(size or default for size, default in zip(port.shape, free, strict=False))
    graph = footprint(path, sha256, shapes)
    if plan.card is None:
        # The limit caps the arena, which holds neither the weights nor the input.
        return Estimate(0, graph.activations * plan.lanes, graph.outputs * plan.lanes, graph.complete)
    own = int(np.prod(shapes[image.name])) * np.dtype(image.dtype).itemsize
    if identity is not None and plan.post_card == plan.card:
        from detpost.detector.cuda_engine import own_bytes

        own = own_bytes(image, size_wh, batch, identity.rows, identity.classes, selection)
    return Estimate(graph.weights, graph.activations, own + graph.outputs, graph.complete)


def available_on_card(card: int, limit: int | None, share: float = 0.5) -> int | None:
    """Return the smaller of the free memory and the limit; without a limit, a share of the card stands in."""
    with suppress(DeviceError):  # without CuPy, only the limit is known
        free, total = cuda.Gpu(card).memory()
        return min(free, limit or int(total * share))
    return limit
