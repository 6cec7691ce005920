"""A tiny convolutional detector of coloured squares, photos of those, and a stand-in for the clock."""

import json
from pathlib import Path

import cv2
import numpy as np
import onnx
from onnx import helper, numpy_helper

from detpost.optimizing.bench import Bench
from tests.graphs import NAMES, port

SIDE = 64
CELL = 8
WIDTH = 12  # channels; the first three hold the mean red, green and blue
MILLISECONDS = {"original": 10, "simplified": 9, "rectangular": 7, "int8": 6, "int8+rectangular": 4}


def fix_times(patch, **changed):
    times = MILLISECONDS | changed
    patch.setattr(Bench, "milliseconds", lambda _, variants, images: [times.get(one.name, 8) for one in variants])


class Builder:
    def __init__(self, dtype):
        self.nodes, self.constants, self.dtype = [], [], dtype
        self.random = np.random.default_rng(0)

    def add(self, operator, *inputs, **attributes):
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        self.nodes.append(helper.make_node(operator, names, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def constant(self, value):
        array = np.asarray(value)
        array = array.astype(self.dtype if array.dtype.kind == "f" else "int64")
        self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def layer(self, tensor, channels, kernel, gain=1.0, spare_bias=0.0):
        weights = self.random.normal(0, 0.003, (WIDTH, channels, kernel, kernel))
        weights[:3, 3:] *= not spare_bias
        weights[:3, :3] += gain * np.eye(3)[..., None, None] / kernel**2
        bias = np.r_[np.zeros(3), np.full(WIDTH - 3, spare_bias)]
        return self.add("Conv", tensor, weights, bias, strides=[kernel] * 2, kernel_shape=[kernel] * 2)


def squares_model(path, layers=True, outlier=0.0, opset=17, dtype="float32", channels_last=False, batch=1, cells=None):
    """Write the model, at a fixed size, and its card. Without `layers`, it has nothing to quantise.

    `outlier` is the size of the spare channels behind the second layer. `cells` are added to the boxes, row by row.
    """
    net = Builder(dtype)
    tensor = net.add("Transpose", "images", perm=[0, 3, 1, 2]) if channels_last else "images"
    if layers:
        tensor = net.layer(tensor, 3, 2, gain=4.0)
        tensor = net.add("Mul", tensor, net.add("Sigmoid", tensor))
        tensor = net.add("Relu", net.layer(tensor, WIDTH, 2, gain=0.25, spare_bias=outlier))
        tensor = net.add("Relu", net.layer(tensor, WIDTH, 1, spare_bias=-1e-6))
        for kernel in (2, 1, 1, 1):
            tensor = net.add("Relu", net.layer(tensor, WIDTH, kernel))
    channels, kernel = (WIDTH, 1) if layers else (3, CELL)
    head = np.zeros((7, channels, kernel, kernel))
    head[4:, :3] = (12 * np.eye(3) - 4)[..., None, None] / kernel**2
    tensor = net.add("Conv", tensor, head, [0.0] * 4 + [-5.0] * 3, strides=[kernel] * 2, kernel_shape=[kernel] * 2)
    count = (SIDE // CELL) ** 2
    tensor = net.add("Reshape", tensor, [1 if batch == 1 else -1, 7, count])
    if cells is None:
        rows, columns = np.indices((SIDE // CELL,) * 2).reshape(2, -1)
        cells = CELL * np.array([columns + 0.5, rows + 0.5, [1] * count, [1] * count])
    boxes = net.add("Add", net.add("Gather", tensor, range(4), axis=1), cells[None])
    scores = net.add("Sigmoid", net.add("Gather", tensor, range(4, 7), axis=1))
    net.nodes.append(helper.make_node("Concat", [boxes, scores], ["output0"], axis=1))

    shape = [batch, SIDE, SIDE, 3] if channels_last else [batch, 3, SIDE, SIDE]
    ports = [port("images", dtype, shape)], [port("output0", dtype, [batch, 7, count])]
    graph = helper.make_graph(net.nodes, "squares", *ports, net.constants)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8), path)
    Path(path).with_suffix(".toml").write_text(f'layout = "yolov8"\nnames = {json.dumps(NAMES)}\n')
    return Path(path)


def write_photos(folder, count=21, squares=3):
    """Write wide photos, and return their ground truth in COCO's form."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    images, objects = [], []
    for number in range(count):
        pixels = random.integers(0, 30, (SIDE // 2, SIDE, 3), np.uint8)
        for cell in random.choice(32, squares, replace=False).tolist():
            top, left = CELL * (cell // 8), CELL * (cell % 8)
            colour = int(random.integers(3))
            pixels[top : top + CELL, left : left + CELL, 2 - colour] = random.integers(200, 256)
            objects.append({"image_id": number, "category_id": colour, "bbox": [left, top, CELL, CELL]})
        cv2.imwrite(f"{folder}/{number}.png", pixels)
        images.append({"id": number, "file_name": f"{number}.png", "width": SIDE, "height": SIDE // 2})
    categories = [{"id": number, "name": name} for number, name in enumerate(NAMES)]
    return {"images": images, "annotations": objects, "categories": categories}
