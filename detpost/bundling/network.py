"""Make a model's own graph fit to be surrounded by other nodes."""

from collections.abc import Collection, Iterator
from pathlib import Path

from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, helper, version_converter

from detpost.bundling.builder import LOWEST_OPSET
from detpost.errors import ModelError
from detpost.graph.shapes import in_order, nested, subgraphs
from detpost.graph.weights import load_whole

_LOWEST_IR_VERSION = 6  # the one that came with operator set 11
_STANDARD_DOMAINS = ("", "ai.onnx")


def load_network(path: Path) -> ModelProto:
    """Return a model with its weights inside, its nodes in order, and an operator set that the builder can write."""
    try:
        model = load_whole(path)
    except DecodeError as error:
        raise ModelError(f"{path.name} is in ONNX Runtime's own format; bundle the .onnx file instead") from error
    graph = model.graph
    _sort_nodes(graph)
    # Old exporters list the weights among the inputs.
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [port for port in graph.input if port.name not in weights]
    graph.ClearField("input")
    graph.input.extend(inputs)
    graph.ClearField("value_info")  # it often holds only for the input that the exporter traced
    model.ir_version = max(model.ir_version, _LOWEST_IR_VERSION)
    if opset_of(model) < LOWEST_OPSET:
        model = _upgraded(model, path.name)
    _drop_notes(model)
    return model


def opset_of(model: ModelProto) -> int:
    return max((entry.version for entry in model.opset_import if entry.domain in _STANDARD_DOMAINS), default=0)


def _sort_nodes(graph: GraphProto) -> None:
    for node in graph.node:
        for inner in subgraphs(node):
            _sort_nodes(inner)
    nodes = in_order(graph)
    graph.ClearField("node")
    graph.node.extend(nodes)


def _upgraded(model: ModelProto, name: str) -> ModelProto:
    for port in model.graph.output:
        port.type.tensor_type.ClearField("shape")
    try:
        upgraded = version_converter.convert_version(model, LOWEST_OPSET)
    except Exception as error:  # the converter's errors share no base class
        raise ModelError(
            f"{name} uses operator set {opset_of(model)}, and cannot be converted to {LOWEST_OPSET}, which a bundle "
            f"needs ({error}); export it with a newer one"
        ) from error
    upgraded.graph.ClearField("value_info")
    # The converter leaves Resize with its new defaults, which sample half a pixel away from where the old one did.
    old_ways = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    for node in nested(upgraded.graph.node):
        if node.op_type == "Resize":
            stated = {attribute.name for attribute in node.attribute}
            node.attribute.extend(helper.make_attribute(key, way) for key, way in old_ways.items() if key not in stated)
    return upgraded


def _drop_notes(model: ModelProto) -> None:
    """Remove the exporter's notes. They hold stack traces with local paths, and a bundle is made to be shipped."""
    graphs = list(_graphs(model.graph))
    nodes = [*nested(model.graph.node), *(node for function in model.functions for node in nested(function.node))]
    values = [value for graph in graphs for value in (*graph.initializer, *graph.value_info)]
    for part in (*graphs, *model.functions, *nodes, *values):
        part.ClearField("doc_string")
        part.ClearField("metadata_props")
    model.ClearField("doc_string")


def _graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in nested(graph.node):
        yield from subgraphs(node)


def unused_prefix(graph: GraphProto) -> str:
    """Return a prefix with which no tensor's name starts."""
    names = {name for node in nested(graph.node) for name in (*node.input, *node.output)}
    names |= {tensor.name for part in _graphs(graph) for tensor in (*part.initializer, *part.input)}
    prefix = "detpost/"
    while any(name.startswith(prefix) for name in names):
        prefix = "_" + prefix
    return prefix


def free_names(graph: GraphProto, names: Collection[str], prefix: str) -> dict[str, str]:
    """Put a prefix before these names wherever the graph uses them. Return the new name of each."""
    renamed = {name: prefix + name for name in names}
    for part in _graphs(graph):
        sparse = (tensor.values for tensor in part.sparse_initializer)
        for value in (*part.input, *part.output, *part.value_info, *part.initializer, *sparse):
            value.name = renamed.get(value.name, value.name)
        for node in part.node:
            node.input[:] = [renamed.get(name, name) for name in node.input]
            node.output[:] = [renamed.get(name, name) for name in node.output]
    return renamed
