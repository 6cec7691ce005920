"""One deployment on each of the devices asked for."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from detpost.core.candidates import Kept, Selection
from detpost.detector.deployment import Deployment
from detpost.detector.engine import Prepared
from detpost.errors import UsageError
from detpost.model.sources import Layer, ModelSource
from detpost.settings import Settings


class Fleet:
    def __init__(self, source: ModelSource, layers: Sequence[Layer], settings: Settings) -> None:
        self._deployments: list[Deployment] = []
        self._lock = threading.Lock()
        try:
            for device in settings.devices:
                self._deployments.append(Deployment(source, layers, replace(settings, device=device)))
        except BaseException:
            self.close()
            raise
        self._busy = [0] * len(self._deployments)

    @property
    def deployments(self) -> list[Deployment]:
        if not self._deployments:
            raise UsageError("this detector is closed")
        return self._deployments

    @property
    def batch(self) -> int:
        return max(one.plan.batch for one in self.deployments)

    @property
    def lanes(self) -> int:
        return sum(one.plan.lanes for one in self.deployments)

    def run(self, pictures: Sequence[Prepared], selection: Selection) -> list[Kept]:
        """Run a batch of the first pictures on the device with the least to do."""
        with self._lock:
            index = self._busy.index(min(self._busy))
            self._busy[index] += 1
        try:
            return self.deployments[index].run(pictures, selection)
        finally:
            with self._lock:
                self._busy[index] -= 1

    def close(self) -> None:
        while self._deployments:
            self._deployments.pop().close()

    def describe(self) -> dict[str, Any]:
        deployments = self.deployments
        return {
            "device": ",".join(one.plan.device for one in deployments),
            "post_device": ",".join(one.plan.post_device for one in deployments),
            "providers": deployments[0].engine.session.providers,
            "gpu": ", ".join(one.gpu.name for one in deployments if one.gpu) or None,
            "batch": self.batch,
            "memory_limit": deployments[0].plan.limit,
            "steps": [step.to_dict() | {"device": one.plan.device} for one in deployments for step in one.steps],
        }
