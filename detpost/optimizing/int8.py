"""Quantise chosen layers of a simplified model with ONNX Runtime's quantiser, in the QDQ form.

Activations are uint8. Weights are int8 with a scale for each channel, and stay within ±64. An x86 CPU without VNNI adds
two products in 16 bits, and 2 * 255 * 64 is the most that fits.
"""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from math import prod
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper, shape_inference

from detpost.core.ort import quantization
from detpost.detector.runner import open_edited_model
from detpost.errors import ModelError, muted
from detpost.graph.opset import sort_nodes
from detpost.graph.shapes import FLOAT_PRODUCTS, needed_for, reads
from detpost.optimizing.simplify import copy_of, prune
from detpost.runtime.plan import Plan
from detpost.settings import usable_cores

Feeds: TypeAlias = Mapping[str, NDArray[Any]]

_FEW_WEIGHTS = 64  # a product with no more than these decodes boxes, as the mean of a distribution does
_LARGEST_WEIGHT = 64  # of the quantiser's reduced range
_LAYERS = {"Conv", "MatMul", "Gemm"}
_CLAMPS = {"Relu", "Clip"}  # a quantiser's range does their work
_MOVERS = {"MaxPool", "Resize", "Split", "Slice", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten"}
# These have integer kernels, so that they need no conversions between two quantised layers.
_FOLLOWERS = _CLAMPS | _MOVERS | {"Add", "Mul", "Sigmoid", "LeakyRelu", "Concat", "AveragePool", "GlobalAveragePool"}
_SIGMOID_VANISHES = -6.5  # below this, a sigmoid is 0 in 8 bits


class Network:
    """A simplified model, indexed by the nodes around each tensor."""

    def __init__(self, model: ModelProto) -> None:
        self.model = shape_inference.infer_shapes(model)
        graph = self.model.graph
        self.nodes = list(graph.node)
        self.weights = {tensor.name: tensor for tensor in graph.initializer}
        self.consumers = _consumers(self.nodes)
        typed = (*graph.input, *graph.value_info)
        self._floats = {port.name for port in typed if port.type.tensor_type.elem_type == TensorProto.FLOAT}

    def layers(self) -> list[NodeProto]:
        """Return the layers that may be quantised, in running order.

        The last ones stay in float, since their results are the scores and the boxes. So does the decoding behind them.
        """
        learned = [node for node in self.nodes if self._is_learned(node)]
        _, feeding_layers = needed_for(self.nodes, [node.input[0] for node in learned])
        return [
            node
            for node in learned
            if node.op_type in _LAYERS
            and node.output[0] in feeding_layers
            and self._floats.issuperset([node.input[0], node.output[0]])
            and all(name in self.weights for name in node.input[1:] if name)
            and (node.op_type == "Conv" or len(self.weights[node.input[1]].dims) == 2)
        ]

    def _is_learned(self, node: NodeProto) -> bool:
        if node.op_type not in FLOAT_PRODUCTS or node.input[1] not in self.weights:
            return False
        return prod(self.weights[node.input[1]].dims) > _FEW_WEIGHTS

    def region(self, layers: Collection[str]) -> list[NodeProto]:
        """Return the layers of these names, and the nodes between them that can run in integers."""
        behind: set[str] = set()
        for node in self.nodes:
            if node.name in layers or (self._can_follow(node) and behind.intersection(node.input)):
                behind.update(node.output)
        ahead: set[str] = set()
        results = {node.output[0] for node in self.nodes if node.name in layers}
        region = []
        for node in reversed(self.nodes):
            is_between = node.output[0] in behind and self._can_follow(node) and ahead.intersection(node.output)
            is_clamp = node.op_type in _CLAMPS and node.input[0] in results and self._can_follow(node)
            if node.name in layers or is_between or is_clamp:
                ahead.update(node.input)
                region.append(node)
        return region[::-1]

    def _can_follow(self, node: NodeProto) -> bool:
        return node.op_type in _FOLLOWERS and self._floats.issuperset(node.output)

    def activations(self, nodes: Iterable[NodeProto]) -> list[str]:
        names = (name for node in nodes for name in (*node.input, *node.output))
        return [name for name in dict.fromkeys(names) if name in self._floats and name not in self.weights]


class Calibration:
    """What the activations hold on some images. Only running sums are kept, so memory does not grow with them."""

    def __init__(self, network: Network, batches: Iterable[Feeds]) -> None:
        layers = network.layers()
        tensors = network.activations(network.region({node.name for node in layers}))
        filtered = list(dict.fromkeys(node.input[0] for node in layers if node.op_type == "Conv"))
        figures = {"ReduceMin": tensors, "ReduceMax": tensors, "Size": [node.output[0] for node in layers]}
        means = _mean_figures(network.model, figures | {"GlobalAveragePool": filtered}, batches)

        # The mean of each image's extremes cuts off the rarest values, and gives all others finer steps.
        self.ranges: dict[str, tuple[float, float]] = {}
        for name in tensors:
            low, high = means["ReduceMin", name].item(), means["ReduceMax", name].item()
            if np.isfinite([low, high]).all():
                self.ranges[name] = (max(low, _SIGMOID_VANISHES) if _feeds_only_silu(network, name) else low), high
        self.channel_means = {name: means["GlobalAveragePool", name].ravel() for name in filtered}
        # The number of multiplications, by the name of each layer that can be quantised.
        self.work = {
            node.name: means["Size", node.output[0]].item() * _weights_per_result(network, node)
            for node in layers
            if self.ranges.keys() >= set(network.activations([node]))
        }
        if not self.work:
            raise ModelError("every layer gives NaN or infinity on these images")


def _mean_figures(
    model: ModelProto, wanted: Mapping[str, list[str]], batches: Iterable[Feeds]
) -> dict[tuple[str, str], NDArray[Any]]:
    """Apply operators to tensors inside the graph, and return the mean result of each pair over the batches."""
    outputs = {f"{operator}/{name}": (operator, name) for operator, names in wanted.items() for name in names}
    measuring = copy_of(model)
    graph = measuring.graph
    graph.ClearField("output")
    graph.ClearField("value_info")
    for output, (operator, name) in outputs.items():
        graph.node.append(helper.make_node(operator, [name], [output]))
        graph.output.append(helper.make_empty_tensor_value_info(output))
    prune(graph)
    session = open_edited_model(measuring.SerializeToString(), Plan(threads=usable_cores()))
    sums: dict[str, Any] = dict.fromkeys(outputs, 0.0)
    count = 0
    for feeds in batches:
        count += 1
        for output, figure in session.run(list(outputs), feeds).items():
            rows = np.atleast_1d(figure)  # the second stage of a detector has a row for each proposal
            sums[output] += rows.sum(axis=0) / max(len(rows), 1)
    return {pair: np.asarray(sums[output] / count) for output, pair in outputs.items()}


def _feeds_only_silu(network: Network, name: str) -> bool:
    """Return whether a tensor only becomes x * sigmoid(x). Its large negative values then need no part of the range."""
    users = {node.op_type: node for node in network.consumers[name]}
    if len(network.consumers[name]) != 2 or users.keys() != {"Sigmoid", "Mul"}:
        return False
    return users["Sigmoid"].output[0] in users["Mul"].input


def _weights_per_result(network: Network, layer: NodeProto) -> int:
    dims = network.weights[layer.input[1]].dims
    is_transposed = any(field.name == "transB" and field.i for field in layer.attribute)
    return int(prod(dims[1:]) if layer.op_type == "Conv" or is_transposed else dims[0])


def quantised(network: Network, calibration: Calibration, layers: Collection[str]) -> ModelProto:
    """Return a copy of the model in which the layers of these names run in 8 bits."""
    nodes = [node for node in network.region(layers) if calibration.ranges.keys() >= set(network.activations([node]))]
    ranges = {name: calibration.ranges[name] for name in network.activations(nodes)}
    model = copy_of(network.model)
    for node in model.graph.node:
        if node.name in layers and node.op_type == "Conv":
            bias = _corrected_bias(network, node, calibration.channel_means[node.input[0]])
            node.input[2:] = [f"{node.name}/bias"]
            model.graph.initializer.append(numpy_helper.from_array(bias, node.input[2]))
    result = _run_quantiser(model, [node.name for node in nodes], ranges)
    _shield_float_layers(result.graph)
    sort_nodes(result.graph)
    result.graph.ClearField("value_info")
    prune(result.graph)
    result.ClearField("metadata_props")
    result.metadata_props.extend(network.model.metadata_props)
    return result


def _run_quantiser(model: ModelProto, nodes: list[str], ranges: Mapping[str, tuple[float, float]]) -> ModelProto:
    """Call the class behind `quantize_static`, which would calibrate again for each choice of nodes."""
    tools = quantization()
    tools.quant_utils.add_infer_metadata(model)  # or it would infer the shapes again, by way of a file
    bounds = {name: tuple(np.array(bound, np.float32) for bound in pair) for name, pair in ranges.items()}
    try:
        with muted(logging.root):
            result: ModelProto = tools.QDQQuantizer(
                model,
                per_channel=True,
                reduce_range=True,
                weight_qType=tools.QuantType.QInt8,
                activation_qType=tools.QuantType.QUInt8,
                tensors_range=tools.calibrate.TensorsData(tools.CalibrationMethod.MinMax, bounds),
                nodes_to_quantize=nodes,
                nodes_to_exclude=[],
                op_types_to_quantize=sorted(_LAYERS | _FOLLOWERS),
                extra_options={},
            ).quantize_model()
    except Exception as error:  # it raises built-in errors of many kinds
        raise ModelError(f"ONNX Runtime's quantiser failed: {error}") from error
    return result


def _corrected_bias(network: Network, layer: NodeProto, input_means: NDArray[Any]) -> NDArray[np.float32]:
    """Return a convolution's bias, less the mean change that rounding its weights makes to each channel."""
    weights = numpy_helper.to_array(network.weights[layer.input[1]])
    weights = weights.reshape(*weights.shape[:2], -1)
    step = np.abs(weights).max(axis=(1, 2), keepdims=True).clip(1e-30) / _LARGEST_WEIGHT
    errors = (np.round(weights / step) * step - weights).sum(axis=2)
    by_group = input_means.reshape(-1, 1, errors.shape[1])
    change = (errors.reshape(len(by_group), -1, errors.shape[1]) * by_group).sum(axis=2).ravel()
    bias = sum(numpy_helper.to_array(network.weights[name]) for name in layer.input[2:] if name)
    return np.asarray(bias - change, np.float32)


def _shield_float_layers(graph: GraphProto) -> None:
    """Put a copy before each float layer that lies between two quantisers.

    As it loads the model, ONNX Runtime would quantise such a layer by itself, with weights that saturate.
    """
    producers = {name: node for node in graph.node for name in node.output}
    consumers = _consumers(graph.node)

    def is_dequantised(name: str) -> bool:
        while name in producers and producers[name].op_type in _MOVERS:
            name = producers[name].input[0]
        return name in producers and producers[name].op_type == "DequantizeLinear"

    def gets_quantised(name: str) -> bool:
        passing = (node for node in consumers[name] if node.op_type in _MOVERS | _CLAMPS)
        is_direct = any(node.op_type == "QuantizeLinear" for node in consumers[name])
        return is_direct or any(gets_quantised(output) for node in passing for output in node.output)

    for node in list(graph.node):
        is_float_layer = node.op_type in FLOAT_PRODUCTS and not is_dequantised(node.input[1])
        if is_float_layer and is_dequantised(node.input[0]) and gets_quantised(node.output[0]):
            copy = f"{node.name}/input"
            graph.node.append(helper.make_node("Sum", node.input[:1], [copy], copy))  # an Identity would be removed
            node.input[0] = copy


def _consumers(nodes: Iterable[NodeProto]) -> dict[str, list[NodeProto]]:
    consumers = defaultdict(list)
    for node in nodes:
        for name in reads(node):
            consumers[name].append(node)
    return consumers
