"""The memory that a plan needs, and what is available."""

from contextlib import suppress
from pathlib import Path

import numpy as np
from msgspec import Struct

from detpost.core.candidates import Selection
from detpost.core.signature import Signature
from detpost.errors import DeviceError
from detpost.graph.footprint import footprint
from detpost.model.card import Input
from detpost.model.identity import Identity
from detpost.runtime.plan import Plan
from detpost.settings import CPU


class Estimate(Struct, frozen=True):
    weights: int
    activations: int
    own: int  # detpost's inputs, outputs and kernel workspace
    complete: bool  # False if the sizes of some tensors stayed unknown

    @property
    def total(self) -> int:
        return self.weights + self.activations + self.own


def largest_input(spec: Input) -> tuple[int, int]:
    width, height = spec.size_wh
    if spec.resize == "shortest-edge":
        width = max(spec.longest or 2 * width, width)
    return width, height


def estimate(
    path: Path, sha256: str, signature: Signature, identity: Identity | None, plan: Plan, selection: Selection
) -> Estimate:
    """Estimate a plan's memory. An unidentified model is given the usual input size."""
    image = signature.image
    usual = largest_input(identity.card.input if identity else Input())
    size_wh = image.width or usual[0], image.height or usual[1]
    batch = image.batch or plan.batch
    shapes = {image.name: image.shape(batch, size_wh)}
    for port in signature.other_inputs:
        free = (batch, size_wh[1], size_wh[0]) if len(port.shape) == 3 else (batch, 2, 1, 1)
        shapes[port.name] = tuple(size or default for size, default in zip(port.shape, free, strict=False))
    graph = footprint(path, sha256, shapes)
    if plan.device == CPU:
        # The limit caps the arena, which holds neither the weights nor the input.
        return Estimate(0, graph.activations * plan.lanes, graph.outputs * plan.lanes, graph.complete)
    buffers = int(np.prod(shapes[image.name])) * np.dtype(image.dtype).itemsize
    if identity is not None and plan.device == plan.post_device:
        from detpost.detector.cuda.engine import buffer_bytes
        from detpost.detector.cuda.staging import SLOTS

        buffers = buffer_bytes(image, size_wh, batch, identity.rows, identity.classes, selection)
        if identity.card.shapes and identity.card.shapes.prototypes:
            buffers += SLOTS * graph.outputs  # each batch in work keeps what its masks are traced from
    return Estimate(graph.weights, graph.activations, buffers + graph.outputs, graph.complete)


def gpu_memory(index: int | None) -> tuple[int, int] | None:
    """Return a GPU's free and total bytes, or None where CuPy cannot tell."""
    if index is not None:
        from detpost.gpu.device import open_gpu

        with suppress(DeviceError, RuntimeError):
            return open_gpu(index).memory()
    return None
