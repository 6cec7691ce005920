"""The engine whose pictures are prepared and post-processed on a card."""

from collections.abc import Sequence

from detpost.core.candidates import Array, Candidates, Kept, Selection
from detpost.detector.engine import Engine, Prepared, host_feeds
from detpost.gpu.device import Gpu
from detpost.model.card import Card
from detpost.model.layouts import read_candidates
from detpost.runtime.binding import BoundRunner, Buffers
from detpost.runtime.session import Session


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
