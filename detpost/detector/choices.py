"""The devices, threads and batch size to start with, and which fallbacks the settings allow."""

import logging

from detpost.core.signature import Signature
from detpost.errors import DeviceError
from detpost.gpu import driver
from detpost.graph.scan import BATCH_WIDE, GraphFile
from detpost.model.identify.identify import Identity
from detpost.runtime.plan import Plan
from detpost.settings import Settings, parse_bytes, parse_device, usable_cores

GPU_BATCH = 8
_GPU_LANES = 2  # one uploads while the other infers


def first_plan(settings: Settings) -> Plan:
    card = _card_for(settings.device, "--device")
    post_card = card if may_leave_kernels(settings) else _card_for(settings.post_device or 0, "--post-device")
    if card is not None and str(settings.post_device).lower() == "cuda":  # without a number: the model's own card
        post_card = card
    workers = settings.workers or 1
    return Plan(
        card,
        post_card,
        threads=max(1, usable_cores() // workers),
        lanes=workers if card is None else _GPU_LANES,
        tf32=settings.tf32,
        limit=None if settings.memory_limit is None else parse_bytes(settings.memory_limit),
    )


def may_leave_card(settings: Settings, plan: Plan) -> bool:
    return plan.card is not None and parse_device(settings.device).kind == "auto"


def may_leave_kernels(settings: Settings) -> bool:
    """Post-processing follows the model, and may fall back, unless it was placed by name."""
    return settings.post_device is None or parse_device(settings.post_device).kind == "auto"


def _card_for(value: str | int, flag: str) -> int | None:
    device = parse_device(value)
    if device.kind != "cpu" and driver.present():
        return device.index
    if device.kind == "cuda":
        raise DeviceError(
            f"{flag} {value}: no NVIDIA card or driver was found; see `detpost doctor`, or use {flag} cpu"
        )
    return None


def batch_for(settings: Settings, plan: Plan, signature: Signature, file: GraphFile, identity: Identity) -> int:
    asked = settings.batch
    if file.operators & BATCH_WIDE:
        most, why = 1, "this model's dynamic quantisation would make a picture's result depend on its batch mates"
    elif signature.image.batch:
        most, why = signature.image.batch, "this model's batch size is fixed"
    elif "NonMaxSuppression" in file.operators or any(port.shape[:1] == (1,) for port in signature.other_inputs):
        most, why = 1, "this model's graph is only dependable for one picture at a time"
    elif any("B" not in tensor.axes for tensor in identity.card.output.tensors):
        most, why = 1, "this model's outputs have no batch axis"
    else:
        return asked or (1 if plan.card is None else GPU_BATCH)
    if asked and asked > most:
        logging.getLogger("detpost").warning("using batch %d instead of %d: %s", most, asked, why)
    return min(asked or most, most)
