"""The devices, threads and batch size to start with."""

from detpost.core.signature import Signature
from detpost.errors import DeviceError, log
from detpost.gpu import driver
from detpost.graph.scan import BATCH_WIDE, GraphFile
from detpost.model.identity import Identity
from detpost.runtime.plan import Plan
from detpost.runtime.providers import ensure_installed, options_for, provider_named
from detpost.settings import AUTO, CPU, CUDA, Device, Settings, device_of, parse_bytes, usable_cores

GPU_BATCH = 8
MOST_WORKERS = 16  # past this, Python's own share of the work is the limit
_GPU_LANES = 2  # one uploads while the other infers


def inferences_at_once(images: int | None, memory_is_limited: bool) -> int:
    """Choose how many inferences share the CPU: several beat one, but each needs its own memory."""
    if memory_is_limited:
        return 1
    cores = usable_cores()
    worthwhile = cores if cores <= 4 else cores // 2
    return min(images or cores, worthwhile, MOST_WORKERS)


def first_plan(settings: Settings, asked: Device) -> Plan:
    provider = None
    provider_options = {}
    if settings.provider is not None:
        provider = provider_named(settings.provider)
        provider_options = options_for(provider, settings)
        ensure_installed(provider)
        if provider.on_cuda and not driver.present():
            raise DeviceError(f"--provider {provider.name}: no NVIDIA GPU or driver was found; see `detpost doctor`")
    device = _available(asked, "--device")
    follows = settings.post == AUTO or (settings.post == CUDA and device != CPU)
    if device != CPU:
        lanes = _GPU_LANES
    else:
        # Without a number of workers, one call may use every core, and calls that overlap share them.
        shared = 1 if provider else inferences_at_once(None, settings.memory_limit is not None)
        lanes = settings.workers or shared
    return Plan(
        device,
        device if follows else _available(settings.post, "--post-device"),
        threads=max(1, usable_cores() // (settings.workers or 1)),
        lanes=lanes,
        tf32=settings.tf32,
        limit=None if settings.memory_limit is None else parse_bytes(settings.memory_limit),
        provider=provider,
        provider_options=provider_options,
    )


def _available(device: Device, flag: str) -> Device:
    if device != CPU and driver.present():
        return device_of(device.number or 0)
    if device.kind == "cuda":
        raise DeviceError(
            f"{flag} {device}: no NVIDIA GPU or driver was found; see `detpost doctor`, or use {flag} cpu"
        )
    return CPU


def batch_for(settings: Settings, plan: Plan, signature: Signature, file: GraphFile, identity: Identity) -> int:
    asked = settings.batch
    limit = _batch_limit(signature, file, identity)
    if limit is None:
        return asked or (1 if plan.device == CPU else GPU_BATCH)
    most, reason = limit
    if asked and asked > most:
        log.warning("using batch %d instead of %d: %s", most, asked, reason)
    return min(asked or most, most)


def _batch_limit(signature: Signature, file: GraphFile, identity: Identity) -> tuple[int, str] | None:
    """Return the largest batch that the model allows and the reason, or None if any will do."""
    if file.operators & BATCH_WIDE:
        return 1, "this model's dynamic quantisation would make an image's result depend on its batch mates"
    if signature.image.batch:
        return signature.image.batch, "this model's batch size is fixed"
    if "NonMaxSuppression" in file.operators or any(port.shape[:1] == (1,) for port in signature.other_inputs):
        return 1, "this model's graph is only dependable for one image at a time"
    if any("B" not in tensor.axes for tensor in identity.card.output.tensors):
        return 1, "this model's outputs have no batch axis"
    return None
