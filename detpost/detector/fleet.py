"""One deployment on each of the devices asked for."""

import threading
from collections.abc import Sequence
from pathlib import Path

from detpost.core.candidates import Kept, Selection
from detpost.detector.deployment import Deployment
from detpost.detector.engine import Prepared
from detpost.errors import UsageError
from detpost.model.sources import Layer, ModelSource
from detpost.runs.header import DevicesInfo
from detpost.settings import Settings


class Fleet:
    def __init__(
        self, source: ModelSource, layers: Sequence[Layer], settings: Settings, examples: Sequence[Path]
    ) -> None:
        self._deployments: list[Deployment] = []
        self._lock = threading.Lock()
        try:
            for device in settings.devices:
                self._deployments.append(Deployment(source, layers, settings, device, examples))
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
        return max(deployment.plan.batch for deployment in self.deployments)

    @property
    def lanes(self) -> int:
        return sum(deployment.plan.lanes for deployment in self.deployments)

    def run(self, images: Sequence[Prepared], selection: Selection) -> list[Kept]:
        """Run a batch of the first images on the device with the least to do."""
        with self._lock:
            index = self._busy.index(min(self._busy))
            self._busy[index] += 1
        try:
            return self.deployments[index].run(images, selection)
        finally:
            with self._lock:
                self._busy[index] -= 1

    def close(self) -> None:
        while self._deployments:
            self._deployments.pop().close()

    def describe(self) -> DevicesInfo:
        loaded = self.deployments
        return DevicesInfo(
            ",".join(str(deployment.plan.device) for deployment in loaded),
            ",".join(str(deployment.plan.post_device) for deployment in loaded),
            loaded[0].engine.session.providers,
            ", ".join(deployment.gpu.name for deployment in loaded if deployment.gpu) or None,
            self.batch,
            loaded[0].plan.limit,
            [
                step.to_dict() | {"device": str(deployment.plan.device)}
                for deployment in loaded
                for step in deployment.steps
            ],
        )
