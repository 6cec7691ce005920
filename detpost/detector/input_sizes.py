"""The input shapes that a job can meet, stated to the providers that compile for them."""

from dataclasses import replace

from detpost.core.candidates import Selection
from detpost.core.placement import Placement
from detpost.core.signature import Signature
from detpost.model.card import Input
from detpost.model.preprocess import extra_input, place
from detpost.runtime.plan import Plan
from detpost.runtime.session import Session

_SMALLEST_SIDE = 32  # below the usual stride, a network cannot be compiled
_STRIP = 1_000_000

_Shapes = dict[str, tuple[int, ...]]


def sizes_vary(signature: Signature, spec: Input) -> bool:
    """Return whether the input's size follows the image's."""
    is_fixed = signature.image.width and signature.image.height
    return spec.resize in ("shortest-edge", "rectangular", "none") and not is_fixed


def with_input_shapes(plan: Plan, session: Session, spec: Input) -> Plan:
    """Add what the plan's provider needs to know of the free axes. `session` holds the model as it is declared."""
    provider = plan.provider
    signature = session.signature
    if provider is None or provider.shapes == "any" or all(None not in port.shape for port in signature.inputs):
        return plan
    usual = _input_shapes(signature, spec, plan.batch, place(spec, spec.size_wh).input_wh)
    if provider.shapes == "fixed":
        return plan if sizes_vary(signature, spec) else replace(plan, fixed_axes=session.named_axes(usual))
    smallest_wh, largest_wh = _size_range(spec)
    smallest = _input_shapes(signature, spec, 1, smallest_wh)
    largest = _input_shapes(signature, spec, plan.batch, largest_wh)
    ranges = dict(zip(provider.range_options, map(_profile_text, (smallest, usual, largest)), strict=True))
    return replace(plan, provider_options={**ranges, **plan.provider_options})


def _size_range(spec: Input) -> tuple[tuple[int, int], tuple[int, int]]:
    """Return the smallest and the largest width and height of the input, which thin strips bring about."""
    sizes = [place(spec, image_wh).input_wh for image_wh in ((_STRIP, 1), (1, _STRIP), spec.size_wh)]
    widths, heights = zip(*sizes, strict=True)
    usual_width, usual_height = sizes[-1]
    smallest_width = min(max(min(widths), _SMALLEST_SIDE), usual_width)
    smallest_height = min(max(min(heights), _SMALLEST_SIDE), usual_height)
    return (smallest_width, smallest_height), (max(widths), max(heights))


def _input_shapes(signature: Signature, spec: Input, batch: int, size_wh: tuple[int, int]) -> _Shapes:
    """Return the shapes of the inputs that have a free axis."""
    image = signature.image
    batch = image.batch or batch
    placements = [Placement(size_wh, size_wh, size_wh)] * batch
    shapes = {image.name: image.shape(batch, size_wh)}
    for port in signature.other_inputs:
        shapes[port.name] = extra_input(port, spec.extra[port.name], placements, Selection()).shape
    return {port.name: shapes[port.name] for port in signature.inputs if None in port.shape}


def _profile_text(shapes: _Shapes) -> str:
    return ",".join(f"{name}:{'x'.join(map(str, shape))}" for name, shape in shapes.items())
