"""Tracing masks on a GPU: the prototypes stay there, and only the outlines' edges come back."""

import numpy as np

from detpost.core.candidates import Array, Candidates
from detpost.gpu.device import Gpu
from detpost.gpu.kernels import Program
from detpost.gpu.views import VIEW, view_of
from detpost.postprocessing.windows import Windows
from detpost.shapes.masks import Edges

PROGRAM = Program("postprocessing/cuda/masks.cu")
TRACING = np.dtype(
    [
        *((name, VIEW) for name in ("extras", "prototypes")),
        ("image_stride", "i8"),
        *((name, "u8") for name in ("windows", "logits", "edges")),
        ("room", "i8"),
        ("channels", "i4"),
    ],
    align=True,
)
THREADS = 256
PLACE_BITS = 40
_CELLS_AT_ONCE = 2**22  # 16 MiB of logits
_EDGES_A_COLUMN = 4  # the first guess; a launch that needs more is repeated


class CudaTracer:
    """Keeps the contract of `post.windows`. It owns its buffers, so it serves one call at a time."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._buffers: dict[str, Array] = {}

    def __call__(self, candidates: Candidates, windows: Windows) -> list[Edges]:
        cells = windows["cells_across"].astype(np.int64) * windows["cells_down"]
        rounds = np.split(windows, np.flatnonzero(np.diff(cells.cumsum() // _CELLS_AT_ONCE)) + 1)
        return [edges for part in rounds if len(part) for edges in self._trace(candidates, part.copy())]

    def _trace(self, candidates: Candidates, windows: Windows) -> list[Edges]:
        gpu = self._gpu
        prototypes = candidates.prototypes
        assert prototypes is not None
        cells = windows["cells_across"] * windows["cells_down"]
        windows["workspace"] = cells.cumsum() - cells
        table = self._buffer("windows", windows.nbytes)
        logits = self._buffer("logits", 4 * int(cells.sum()))
        gpu.upload(table[: windows.nbytes], windows.view(np.uint8))
        views = view_of(candidates.extras), view_of(prototypes[0]), prototypes.strides[0]
        count = _EDGES_A_COLUMN * int((windows["right"] - windows["left"]).sum())
        room = -1
        while count > room:
            found = self._buffer("edges", 8 + 8 * count)
            room = found.size // 8 - 1
            gpu.upload(found[:8], np.zeros(8, np.uint8))
            job = np.array([(*views, *map(gpu.pointer, (table, logits, found)), room, prototypes.shape[1])], TRACING)
            gpu.launch(PROGRAM, "trace", (len(windows),), THREADS, job)
            count = int(gpu.fetch(found[:8]).view(np.int64)[0])
        edges = np.sort(gpu.fetch(found[8 : 8 + 8 * count]).view(np.int64))
        return np.split(edges & (1 << PLACE_BITS) - 1, edges.searchsorted(np.arange(1, len(windows)) << PLACE_BITS))

    def _buffer(self, name: str, size: int) -> Array:
        if name not in self._buffers or self._buffers[name].size < size:
            self._buffers.pop(name, None)
            self._buffers[name] = self._gpu.empty(2 * size, np.uint8)  # with room for the next, larger batch
        return self._buffers[name]
