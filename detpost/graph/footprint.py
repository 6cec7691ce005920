"""How much memory a model wants for given input shapes, worked out from its graph without running it."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import astuple, dataclass
from pathlib import Path

from detpost.core.cache import file_digest, recall, remember
from detpost.errors import log

_VERSION = 1  # Raise it when the figures change, so that cached ones are dropped.


@dataclass(frozen=True)
class Footprint:
    """Bytes. `activations` is the peak of live tensors, without the graph's inputs and outputs.

    Where `complete` is False, much of the graph could not be sized and the figures are too low.
    """

    weights: int
    activations: int
    outputs: int
    complete: bool


def footprint(path: Path, sha256: str, input_shapes: Mapping[str, tuple[int, ...]]) -> Footprint:
    shapes = {name: tuple(map(int, shape)) for name, shape in input_shapes.items()}
    key = [_VERSION, sha256, shapes]
    with suppress(TypeError):
        return Footprint(*recall("footprint", key))
    try:
        found = _estimate(path, shapes)
    except Exception as error:  # ONNX Runtime loads files that `onnx` cannot, and an estimate must not stop a run.
        log.debug("cannot size %s: %s", path, error)
        return Footprint(Path(path).stat().st_size, 0, 0, complete=False)
    with suppress(OSError):
        if file_digest(path) == sha256:  # it may have been replaced since
            remember("footprint", key, astuple(found))
    return found


def _estimate(path: Path, shapes: Mapping[str, tuple[int, ...]]) -> Footprint:
    import onnx
    import onnx.inliner

    from detpost.graph.shapes import PRODUCTS, Trace, reads, stored_bytes

    model = onnx.load(path, format="protobuf", load_external_data=False)
    weights = stored_bytes(model.graph)
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    trace = Trace(model, shapes)
    outputs = {value.name for value in model.graph.output}
    nodes = [node for node in trace.nodes if node.op_type != "Constant"]
    sizes = {name: trace.size(name) for node in nodes for name in node.output if name and name not in outputs}
    last_use = {name: step for step, node in enumerate(nodes) for name in (*reads(node), *node.output)}

    live: dict[str, int] = {}
    peak = 0
    for step, node in enumerate(nodes):
        live.update({name: sizes.get(name) or 0 for name in node.output})
        peak = max(peak, sum(live.values()))
        live = {name: size for name, size in live.items() if last_use[name] > step}

    # What follows a selection (NMS, NonZero) has no size before the run, but is small unless the network goes on.
    telling = [node for node in nodes if node.op_type in PRODUCTS] or nodes
    unknown = sum(trace.size(node.output[0]) is None for node in telling)
    complete = unknown <= len(telling) // 20 and not trace.hides_products
    return Footprint(weights, peak, sum(trace.size(name) or 0 for name in outputs), complete)
