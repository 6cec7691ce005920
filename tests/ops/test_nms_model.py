"""`python -m tests.ops.test_nms_model` writes the shipped model again."""

from pathlib import Path

import onnx
from onnx import TensorProto, helper

from detpost import ops

SHIPPED = Path(ops.__file__).with_name("nms.onnx")


def nms_model():
    types = dict.fromkeys(("boxes", "scores", "most", "iou", "floor"), TensorProto.FLOAT) | {"most": TensorProto.INT64}
    inputs = [helper.make_tensor_value_info(name, kind, None) for name, kind in types.items()]
    output = helper.make_tensor_value_info("kept", TensorProto.INT64, None)
    graph = helper.make_graph([helper.make_node("NonMaxSuppression", types, ["kept"])], "nms", inputs, [output])
    return helper.make_model(graph, ir_version=7, opset_imports=[helper.make_opsetid("", 11)])


def test_the_shipped_model_is_the_one_operator():
    assert onnx.load(SHIPPED) == nms_model()


if __name__ == "__main__":
    onnx.save(nms_model(), SHIPPED)
