"""The driver's side of `--ray`."""

import logging
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from detpost.detector.api import Detector
from detpost.errors import UsageError
from detpost.jobs.detect.job import Job
from detpost.jobs.ray.nodes import check_nodes, seats_in
from detpost.jobs.ray.pool import Pool
from detpost.jobs.ray.start import connected, require_ray
from detpost.jobs.ray.worker import pack
from detpost.media.video import is_video
from detpost.settings import PathLike, Settings, parse_device

log = logging.getLogger("detpost")


class RayDetector(Detector):
    """Works out the model on this machine's CPU, and has a job's pictures done by Ray's workers."""

    def __init__(self, address: str | None, model: PathLike | None, per_worker: int | None, **options: Any) -> None:
        require_ray()
        self._address, self._asked = address, Settings.from_options(options)
        self._options = options | {"workers": per_worker}
        devices = [*self._asked.devices, self._asked.post_device or "auto"]
        if len(devices) > 2 or any(parse_device(one).index for one in devices):
            raise UsageError(
                "with --ray, Ray hands out the cards; use --device cuda, and choose among a node's cards with "
                "CUDA_VISIBLE_DEVICES where its Ray is started"
            )
        self._running = ExitStack()
        self._pool: Pool | None = None
        log.addFilter(_not_of_half)
        try:
            super().__init__(model, **options | dict.fromkeys(("post_device", "batch")) | {"device": "cpu"})
        finally:
            log.removeFilter(_not_of_half)

    def enlist(self, job: Job) -> Job:
        """Start the workers, and return the job with them as its crew."""
        if any(map(is_video, job.sources.keys)):
            log.warning("--ray spreads pictures only; videos are done on this machine's CPU")
        scratch = self._running.enter_context(connected(self._address))
        import ray

        seats = seats_in(ray.nodes(), self._asked)  # type: ignore[no-untyped-call, unused-ignore]
        check_nodes(seats, job.sources)
        self._pool = pool = Pool(pack(job, self, self._options), seats, str(self._asked.device), scratch)
        self._running.callback(pool.close)
        return replace(job, crew=lambda _job, _detector, tasks: pool.results(tasks))

    def describe(self) -> dict[str, Any]:
        header = super().describe()
        if self._pool is None:
            return header
        workers = [status.devices for status in self._pool.statuses.values()]

        def named(part: str, separator: str) -> str | None:
            return separator.join(sorted({one[part] for one in workers if one[part]})) or None

        devices = workers[0] | {
            "device": named("device", ","),
            "post_device": named("post_device", ","),
            "gpu": named("gpu", ", "),
            "batch": max(one["batch"] for one in workers),
            "steps": [step for one in workers for step in one["steps"]],
            "ray_workers": workers,
        }
        return header | {"devices": devices}

    def close(self) -> None:
        try:
            self._running.close()
        finally:
            super().close()


def _not_of_half(record: logging.LogRecord) -> bool:
    """The driver is on the CPU whatever the workers have. Those that are too will say this themselves."""
    return not record.getMessage().startswith("--half is no faster")
