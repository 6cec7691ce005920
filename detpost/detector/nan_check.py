"""Tells NaN that a device or float16 has caused from NaN that the model gives anywhere."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from threading import Lock

from detpost.core.candidates import Kept, Selection
from detpost.detector.engine import Engine, Prepared
from detpost.graph.scan import RAGGED, GraphFile
from detpost.model import bundled
from detpost.model.card import Card
from detpost.runtime.plan import Plan
from detpost.runtime.session import Session
from detpost.settings import usable_cores


def hides_nan(session: Session, is_converted: bool) -> bool:
    """Return whether a model is float16 and selects its own boxes, so that NaN only shows as no boxes."""
    ports = *session.signature.inputs, *session.signature.outputs
    is_half = is_converted or any(port.dtype == "float16" for port in ports)
    may_be_half = is_half or bundled.KEY in session.signature.metadata  # a bundle's ports do not tell
    return may_be_half and bool(session.file.operators & RAGGED)


class NanCheck:
    """Compares suspect results with those of the unconverted model on the CPU, which is loaded only for that.

    Any thread may call it.
    """

    def __init__(self, path: Path, file: GraphFile, card: Card) -> None:
        self._path = path.absolute()
        self._file = file
        self._card = card
        self._reference: Engine | None = None
        self._lock = Lock()
        self._usual_rows = 0  # some models fill their unused rows with NaN

    def gave_nan(self, batch: Sequence[Prepared], results: Sequence[Kept], selection: Selection) -> bool:
        """Return whether an image has rows with NaN or infinity that it does not have on the CPU."""
        for image, kept in zip(batch, results, strict=True):
            if kept.invalid <= self._usual_rows:
                continue
            # Rows near a threshold may count on one device and not on the other, so only a clear excess is a fault.
            if kept.invalid > 2 * self._on_cpu(image, selection).invalid:
                return True
            self._usual_rows = kept.invalid
        return False

    def loses_all_boxes(self, engine: Engine, selection: Selection) -> bool:
        """Return whether only the CPU finds a confident box in the probe image."""
        from detpost.detector.probe import PROBE_IMAGE
        from detpost.media.images import read_image

        image = engine.prepare(read_image(PROBE_IMAGE))
        every_class = replace(selection, classes=None)
        if len(engine.run([image], every_class)[0].boxes):
            return False
        best = self._on_cpu(image, every_class).scores.max(initial=0)
        return bool(best > selection.floor + 0.1)

    def _on_cpu(self, image: Prepared, selection: Selection) -> Kept:
        with self._lock:
            if self._reference is None:
                session = Session(self._path, Plan(threads=usable_cores()), file=self._file)
                self._reference = Engine(session, self._card)
            return self._reference.run([image], selection)[0]
