"""Bring an old export up to date, so that nodes can be added to it. This module imports `onnx`."""

from onnx import GraphProto, ModelProto, helper, version_converter

from detpost.errors import ModelError
from detpost.graph.shapes import in_order, nested, subgraphs

_LOWEST_IR_VERSION = 7  # the one that came with operator sets 12 and 13


def opset_of(model: ModelProto) -> int:
    return max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)


def modernised(model: ModelProto, lowest_opset: int) -> ModelProto:
    """Return the model with at least this operator set, its nodes in order, and no weights among its inputs.

    The argument is changed. If the operator set is raised, the outputs lose their declared shapes.
    """
    graph = model.graph
    sort_nodes(graph)
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [port for port in graph.input if port.name not in weights]
    graph.ClearField("input")
    graph.input.extend(inputs)
    graph.ClearField("value_info")  # it often holds only for the input that the exporter traced
    model.ir_version = max(model.ir_version, _LOWEST_IR_VERSION)
    return model if opset_of(model) >= lowest_opset else _converted(model, lowest_opset)


def sort_nodes(graph: GraphProto) -> None:
    for node in graph.node:
        for inner in subgraphs(node):
            sort_nodes(inner)
    nodes = in_order(graph)
    graph.ClearField("node")
    graph.node.extend(nodes)


def _converted(model: ModelProto, opset: int) -> ModelProto:
    # The converter stops at a declared shape that it finds wrong, which ONNX Runtime only warns of.
    for port in model.graph.output:
        port.type.tensor_type.ClearField("shape")
    try:
        converted = version_converter.convert_version(model, opset)
    except Exception as error:  # the converter's errors share no base class
        raise ModelError(
            f"its operator set {opset_of(model)} cannot be converted to {opset} ({error}); export it with a newer one"
        ) from error
    converted.graph.ClearField("value_info")
    if opset_of(model) < 11:
        # The converter leaves Resize with its new defaults, which sample half a pixel away from where the old one did.
        old_ways = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        for node in nested(converted.graph.node):
            if node.op_type == "Resize":
                stated = {attribute.name for attribute in node.attribute}
                node.attribute.extend(
                    helper.make_attribute(key, old_ways[key]) for key in old_ways if key not in stated
                )
    return converted
