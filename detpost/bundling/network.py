"""Make a model's own graph fit to be surrounded by other nodes."""

from collections.abc import Collection, Iterator
from pathlib import Path

from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto

from detpost.bundling.builder import LOWEST_OPSET
from detpost.errors import ModelError
from detpost.graph.opset import modernised
from detpost.graph.shapes import nested, subgraphs
from detpost.graph.weights import load_whole


def load_network(path: Path) -> ModelProto:
    """Return a model with its weights inside, its nodes in order, and an operator set that the builder can write."""
    try:
        model = load_whole(path)
    except DecodeError as error:
        raise ModelError(f"{path.name} is in ONNX Runtime's own format; bundle the .onnx file instead") from error
    try:
        model = modernised(model, LOWEST_OPSET)
    except ModelError as error:
        raise ModelError(f"{path.name} cannot be bundled: {error}") from error
    _drop_notes(model)
    return model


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
