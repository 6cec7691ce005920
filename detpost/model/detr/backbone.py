"""DETR's ResNet, with each batch norm folded into the convolution before it."""

import numpy as np

from detpost.model.detr.builder import Array, GraphBuilder

_RESNET = "model.backbone.conv_encoder.model"
_BATCH_NORM_EPSILON = 1e-5


def backbone(graph: GraphBuilder, pixels: str) -> str:
    """Turn (batch, 3, height, width) into (batch, channels, rows, columns) at the transformer's width."""
    features = graph.op("Relu", _normed_conv(graph, pixels, f"{_RESNET}.conv1", f"{_RESNET}.bn1", stride=2))
    features = graph.op("MaxPool", features, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage_index, stage in enumerate(graph.layers(f"{_RESNET}.layer")):
        for block_index, block in enumerate(graph.layers(f"{stage}.")):
            features = _bottleneck(graph, features, block, stride=2 if stage_index and not block_index else 1)
    projection = "model.input_projection"
    return _conv(graph, features, graph.weight(f"{projection}.weight"), graph.weight(f"{projection}.bias"), stride=1)


def _bottleneck(graph: GraphBuilder, features: str, block: str, stride: int) -> str:
    shortcut = features
    if graph.has(f"{block}.downsample"):
        shortcut = _normed_conv(graph, features, f"{block}.downsample.0", f"{block}.downsample.1", stride)
    features = graph.op("Relu", _normed_conv(graph, features, f"{block}.conv1", f"{block}.bn1"))
    features = graph.op("Relu", _normed_conv(graph, features, f"{block}.conv2", f"{block}.bn2", stride))
    features = _normed_conv(graph, features, f"{block}.conv3", f"{block}.bn3")
    return graph.op("Relu", graph.op("Add", features, shortcut))


def _normed_conv(graph: GraphBuilder, features: str, conv: str, norm: str, stride: int = 1) -> str:
    gain = graph.weight(f"{norm}.weight") / np.sqrt(graph.weight(f"{norm}.running_var") + _BATCH_NORM_EPSILON)
    kernel = graph.weight(f"{conv}.weight") * gain[:, None, None, None]
    bias = graph.weight(f"{norm}.bias") - graph.weight(f"{norm}.running_mean") * gain
    return _conv(graph, features, kernel, bias, stride)


def _conv(graph: GraphBuilder, features: str, kernel: Array, bias: Array, stride: int) -> str:
    side = kernel.shape[-1]
    window = {"kernel_shape": [side] * 2, "strides": [stride] * 2, "pads": [side // 2] * 4}
    return graph.op("Conv", features, graph.floats(kernel), graph.floats(bias), output=None, **window)
