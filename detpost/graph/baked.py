"""Thresholds that were fixed when a model was exported, and the options that they leave without effect."""

from collections.abc import Container, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from detpost.core import cache
from detpost.graph.scan import GraphFile, unchanged
from detpost.settings import Settings

_PASSED_ON = ("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze")


@dataclass(frozen=True)
class Baked:
    nms: bool = False
    conf: float | None = None
    iou: float | None = None


def baked_thresholds(path: Path, file: GraphFile) -> Baked:
    if "NonMaxSuppression" not in file.operators:
        return Baked()
    if (known := cache.recall("baked", file.sha256)) is None:
        with unchanged(path, file):
            known = asdict(_read(path))
        cache.remember("baked", file.sha256, known)
    return Baked(**known)


def idle_options(
    settings: Settings, conf: float, needs_nms: bool, baked: Baked, fed: Container[object]
) -> Iterator[str]:
    """Yield a notice for each option without effect. `fed` holds the thresholds that the graph takes as inputs."""
    if baked.conf is not None and conf < baked.conf - 1e-6:
        yield f"--conf {conf:g} has no effect below {baked.conf:g}, the threshold that is baked into the graph"
    elif (
        baked.nms
        and baked.conf is None
        and settings.conf is not None
        and conf < 0.25
        and not needs_nms
        and "floor" not in fed
    ):
        yield f"--conf {conf:g} may have no effect: NMS is baked into the graph, with a threshold that cannot be read"
    given = {"--iou": settings.iou is not None and "iou" not in fed, "--agnostic-nms": settings.agnostic_nms}
    for flag in (flag for flag in given if given[flag] and not needs_nms):
        at = f", at an overlap of {baked.iou:g}" if baked.iou is not None else ""
        yield f"{flag} has no effect: " + (
            f"NMS is baked into the graph{at}" if baked.nms else "this model needs no NMS"
        )


def _read(path: Path) -> Baked:
    import onnx
    from google.protobuf.message import DecodeError

    from detpost.graph.shapes import nested, subgraphs

    try:
        graph = onnx.load(path, format="protobuf", load_external_data=False).graph
    except DecodeError:  # ONNX Runtime's own format
        return Baked(nms=True)
    graphs = [graph, *(inner for node in nested(graph.node) for inner in subgraphs(node))]
    nodes = [node for graph in graphs for node in graph.node]
    makers = {name: node for node in nodes for name in node.output}
    tensors = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
    tensors |= {node.output[0]: node.attribute[0].t for node in nodes if node.op_type == "Constant"}

    def number(name: str) -> float | None:
        while name not in tensors and name in makers and makers[name].op_type in _PASSED_ON:
            name = makers[name].input[0]
        tensor = tensors.get(name)
        if tensor is None or not tensor.data_type or tensor.external_data or any(size != 1 for size in tensor.dims):
            return None
        return float(f"{onnx.numpy_helper.to_array(tensor).item():.6g}")

    # A two-stage detector suppresses its proposals first; the last NMS decides what comes out.
    last = next((node for node in reversed(nodes) if node.op_type == "NonMaxSuppression"), None)
    if last is None:
        return Baked()
    iou, conf = (number(name) for name in [*last.input, "", "", ""][3:5])
    if not conf or not 0 < conf < 1:
        # PyTorch's exporters compare the scores themselves, ahead of an NMS without a threshold.
        compared = (number(node.input[1]) for node in reversed(nodes) if node.op_type == "Greater")
        conf = next((value for value in compared if value is not None and 0 < value < 1), None)
    return Baked(True, conf, iou)
