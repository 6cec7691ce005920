"""Run a bundle, whose boxes are final and so need no post-processing on a GPU."""

from collections.abc import Sequence
from dataclasses import replace

from detpost.core.candidates import Kept, Selection
from detpost.detector.engine import Engine, Prepared
from detpost.model.bundled import CUT_OFF_PORT
from detpost.model.card import Card
from detpost.postprocessing.cpu.select import select_on_cpu
from detpost.postprocessing.limits import select_within_limits
from detpost.runtime.session import Session


class BundleEngine(Engine):
    """Also reads whether the model inside ran out of room, which the number of final boxes no longer shows."""

    def __init__(self, session: Session, card: Card, limits: frozenset[int]) -> None:
        super().__init__(session, card, limits)
        self.names += [port.name for port in session.signature.outputs if port.name == CUT_OFF_PORT]

    def run(self, batch: Sequence[Prepared], selection: Selection) -> list[Kept]:
        arrays = self.run_on_host(batch, selection)
        with self.timed("post-process"):
            candidates = self.host_candidates(arrays, batch)
            (kept,) = select_within_limits(select_on_cpu, candidates, selection, self._limits)
            if CUT_OFF_PORT in arrays:
                cut_off_at = max(kept.cut_off_at, arrays[CUT_OFF_PORT].item())
                kept = replace(kept, capped=kept.capped or bool(cut_off_at > selection.conf32), cut_off_at=cut_off_at)
            return self._shaped(candidates, [kept], batch)
