"""Notices that the model's files were replaced during a run, which then no longer describes the model at that path."""

from contextlib import suppress

from detpost.core.cache import file_digest
from detpost.detector.api import Detector
from detpost.errors import ModelError
from detpost.runs.ledger import stamp_of


class WeightsWatch:
    def __init__(self, detector: Detector) -> None:
        path, file = detector.source.path, detector.deployment.original
        self._digests = {path: file.sha256} | {path.parent / name: digest for name, digest in file.external.items()}
        self._stamps = dict.fromkeys(self._digests, "")

    def check(self) -> None:
        """Raise ModelError if a file has other content. One that was only touched, or removed, does no harm."""
        for path, digest in self._digests.items():
            if (stamp := stamp_of(path)) is None or stamp == self._stamps[path]:
                continue
            self._stamps[path] = stamp
            with suppress(OSError):
                if file_digest(path) != digest:
                    raise ModelError(
                        f"{path} was replaced during the run; what was finished is kept, and is all from the earlier "
                        "weights. Restore them to continue, or start a new run"
                    )
