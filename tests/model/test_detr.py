import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.transformers.float16 import convert_float_to_float16

from detpost.model.detr.build import build_detr
from tests.model.tiny_detr import COLUMNS, QUERIES, forward, tiny_weights


def assert_matches_plain_forward_pass(model, shape, tolerance, provider="CPUExecutionProvider"):
    images = np.random.default_rng(1).normal(size=shape).astype(np.float32)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=[provider])
    assert session.get_providers()[0] == provider
    logits, boxes = session.run(["logits", "pred_boxes"], {"pixel_values": images})
    expected_logits, expected_boxes = zip(
        *(forward(tiny_weights(), write_image) for write_image in images), strict=True
    )
    np.testing.assert_allclose(logits, expected_logits, atol=tolerance)
    np.testing.assert_allclose(boxes, expected_boxes, atol=tolerance)


@pytest.mark.parametrize("shape", [(1, 3, 64, 64), (3, 3, 45, 83), (2, 3, 97, 16), (1, 3, 1, 1)])
def test_graph_matches_a_plain_forward_pass_of_each_image(shape):
    assert_matches_plain_forward_pass(build_detr(tiny_weights()), shape, 5e-5)


def test_graph_works_in_float16():
    model = convert_float_to_float16(build_detr(tiny_weights()), keep_io_types=True)
    assert_matches_plain_forward_pass(model, (2, 3, 45, 83), 3e-2)


def test_graph_is_valid_and_names_its_card():
    model = build_detr(tiny_weights())
    onnx.checker.check_model(model, full_check=True)
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 17)]
    assert {entry.key: entry.value for entry in model.metadata_props} == {"detpost.card": "detr-resnet-50"}


@pytest.mark.parametrize("propagate", [False, True])
def test_a_fixed_input_shape_fixes_the_output_shapes(propagate):
    model = build_detr(tiny_weights())
    for dimension, size in zip(model.graph.input[0].type.tensor_type.shape.dim, (2, 3, 45, 83), strict=True):
        dimension.dim_value = size
    outputs = onnx.shape_inference.infer_shapes(model, strict_mode=True, data_prop=propagate).graph.output
    shapes = [[dimension.dim_value for dimension in output.type.tensor_type.shape.dim] for output in outputs]
    assert shapes == [[2, QUERIES, COLUMNS], [2, QUERIES, 4]]


def test_bytes_do_not_depend_on_the_order_of_the_weights():
    backwards = dict(reversed(tiny_weights().items()))
    assert build_detr(backwards).SerializeToString() == build_detr(tiny_weights()).SerializeToString()
