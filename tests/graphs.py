"""Tiny ONNX graphs that answer every image with planted boxes."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

NAMES = ["cat", "dog", "fox"]
# (left, top, right, bottom) in the pixels of a 64x64 input, class id, score
PLANTED = [((8, 20, 24, 40), 1, 0.9), ((36, 18, 60, 44), 2, 0.6)]


def port(name, dtype, shape):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def save(path, nodes, inputs, outputs, constants, metadata=None):
    initializers = [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "tiny", inputs, outputs, initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    helper.set_model_props(model, metadata or {})
    onnx.save(model, path)
    return path


def constant_model(path, outputs, shape=(1, 3, 64, 64), dtype="float32", metadata=None, name="images", extra=()):
    """With a free batch size, each output's first axis follows it. `extra` lists (name, dtype, shape) of inputs."""
    nodes, constants, ports = [], {}, []
    free = isinstance(shape[0], str) and len(shape) == 4
    nodes.append(helper.make_node("Shape", [name], ["batch size"], end=1))
    for index, (key, value) in enumerate(outputs.items()):
        constants[f"value{index}"] = value
        if free and value.shape[:1] == (1,):
            constants[f"rest{index}"] = np.array(value.shape[1:], np.int64)
            nodes.append(helper.make_node("Concat", ["batch size", f"rest{index}"], [f"shape{index}"], axis=0))
            nodes.append(helper.make_node("Expand", [f"value{index}", f"shape{index}"], [key]))
            ports.append(port(key, value.dtype, [shape[0], *value.shape[1:]]))
        else:
            nodes.append(helper.make_node("Identity", [f"value{index}"], [key]))
            ports.append(port(key, value.dtype, value.shape))
    return save(path, nodes, [port(name, dtype, shape), *(port(*one) for one in extra)], ports, constants, metadata)


def cxcywh(box):
    left, top, right, bottom = box
    return [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]


def yolov8_output(planted=PLANTED, classes=3, rows=84, dtype="float32"):
    output = np.zeros((1, 4 + classes, rows), dtype)
    for row, (box, class_id, score) in enumerate(planted):
        output[0, :4, row], output[0, 4 + class_id, row] = cxcywh(box), score
    return output


def yolov5_output(planted=PLANTED, classes=3, rows=252, dtype="float32"):
    output = np.zeros((1, rows, 5 + classes), dtype)
    for row, (box, class_id, score) in enumerate(planted):
        output[0, row, :5], output[0, row, 5 + class_id] = [*cxcywh(box), 0.95], score / 0.95
    return output


def detr_outputs(planted=PLANTED, classes=3, rows=30, side=64):
    logits, boxes = np.full((1, rows, classes + 1), -20, "float32"), np.full((1, rows, 4), 0.5, "float32")
    logits[:, :, -1] = 3
    for row, (box, class_id, score) in enumerate(planted):
        logits[0, row, class_id], boxes[0, row] = 3 + np.log(score / (1 - score)), np.divide(cxcywh(box), side)
    return {"logits": logits, "pred_boxes": boxes}


def yolov8_model(path, planted=PLANTED, names=NAMES, **how):
    metadata = {"author": "Ultralytics", "imgsz": "[64, 64]", "names": repr(dict(enumerate(names)))}
    return constant_model(path, {"output0": yolov8_output(planted, len(names))}, metadata=metadata, **how)


def brightness_model(path, batch="batch", names=NAMES):
    """A YOLOv8 head whose scores are the planted ones times the input's mean, so that each image has its own."""
    output = yolov8_output(PLANTED, len(names))
    boxes, scores = output.copy(), output.copy()
    boxes[:, 4:], scores[:, :4] = 0, 0
    nodes = [
        helper.make_node("ReduceMean", ["images"], ["mean"], axes=[1, 2, 3]),
        helper.make_node("Squeeze", ["mean", "last"], ["level"]),
        helper.make_node("Mul", ["level", "scores"], ["scaled"]),
        helper.make_node("Add", ["scaled", "boxes"], ["output0"]),
    ]
    inputs, outputs = [port("images", "float32", [batch, 3, 64, 64])], [port("output0", "float32", [batch, 7, 84])]
    constants = {"boxes": boxes, "scores": scores, "last": np.array([3])}
    return save(path, nodes, inputs, outputs, constants, {"author": "Ultralytics", "names": repr(names)})
