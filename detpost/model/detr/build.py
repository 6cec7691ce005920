"""The default model's ONNX graph, built from the published weights of DETR (Carion et al., 2020)."""

from collections.abc import Mapping

from onnx import ModelProto, TensorProto, helper

from detpost.model.detr.backbone import backbone
from detpost.model.detr.builder import Array, GraphBuilder
from detpost.model.detr.transformer import linear, transformer

_CARD = "detr-resnet-50"
_OPSET = 17
_IR_VERSION = 8  # The onnx package would write its newest, which ONNX Runtime often cannot read yet.


def build_detr(weights: Mapping[str, Array]) -> ModelProto:
    """Build the graph from weights named as in facebook/detr-resnet-50. Depths and widths follow the weights.

    Any change to the result needs a new `GRAPH_VERSION` in `default.py`, or users keep their cached graph.
    """
    graph = GraphBuilder(weights)
    state = transformer(graph, backbone(graph, "pixel_values"))
    linear(graph, state, "class_labels_classifier", output="logits")
    *hidden_layers, last_layer = graph.layers("bbox_predictor.layers.")
    for layer in hidden_layers:
        state = graph.op("Relu", linear(graph, state, layer))
    graph.op("Sigmoid", linear(graph, state, last_layer), output="pred_boxes")

    queries = len(weights["model.query_position_embeddings.weight"])
    columns = len(weights["class_labels_classifier.bias"])
    inputs = [helper.make_tensor_value_info("pixel_values", TensorProto.FLOAT, ["batch", 3, "height", "width"])]
    outputs = [
        helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", queries, columns]),
        helper.make_tensor_value_info("pred_boxes", TensorProto.FLOAT, ["batch", queries, 4]),
    ]
    model = helper.make_model(
        helper.make_graph(graph.nodes, _CARD, inputs, outputs, graph.constants),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="detpost",
    )
    helper.set_model_props(model, {"detpost.card": _CARD})
    return model
