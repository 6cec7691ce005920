"""A tiny convolutional detector. Each cell on a blob of `blobs.photo` gives its distances to the blob's edges."""

import numpy as np
from onnx import helper

from tests import graphs
from tests.model.blobs import SIDE

STRIDE = 8
CELLS = SIDE // STRIDE


def node(operator, inputs, output, **attributes):
    return helper.make_node(operator, inputs.split(), output.split(), **attributes)


def save(path, tail=(), outputs=("heat", "edges"), unit=STRIDE, order=(0, 1, 2, 3), **more):
    """Without a tail, the outputs are maps: logits, and left, top, right and bottom distances in `unit` pixels."""
    behind = (np.arange(2 * SIDE + 1) < SIDE) / unit
    sums = np.stack([behind, 1 / unit - behind])
    constants = {
        "magenta": np.reshape([0.75, 0, 0.75], (1, 3, 1, 1)),
        "tint": np.full((1, 3, 1, 1), -8),
        "bias": [2],
        "zero": 0,
        "one": 1,
        "same": np.ones((1, 1, 1, 1)),
        "gain": np.full((1, 1, 1, 1), 10),
        "floor": [-8],
        "across": sums[:, None, None, :],
        "down": sums[:, None, :, None],
    }
    constants = {name: np.float32(value) for name, value in constants.items()}
    constants["order"] = np.array([0, 2, 1, 3])[list(order)]
    strides = [STRIDE, STRIDE]
    nodes = [
        node("Sub", "images magenta", "offset"),
        node("Abs", "offset", "distance"),
        node("Conv", "distance tint bias", "tinted"),
        node("Clip", "tinted zero one", "layer0"),
        *(node("Conv", f"layer{index} same", f"layer{index + 1}") for index in range(6)),
        node("Conv", "layer6 gain floor", "heat", strides=strides),
        node("Conv", "layer6 across", "sideways", strides=strides, pads=[0, SIDE, 0, SIDE]),
        node("Conv", "layer6 down", "upright", strides=strides, pads=[SIDE, 0, SIDE, 0]),
        node("Concat", "sideways upright", "unsorted", axis=1),
        node("Gather", "unsorted order", "edges", axis=1),
        *tail,
    ]
    ports = [graphs.port(name, "float32", None) for name in outputs]
    return graphs.save(path, nodes, [graphs.port("images", "float32", [1, 3, SIDE, SIDE])], ports, constants | more)


def as_rows(path, decoded, scale=1):
    """One output of rows: four box values, then a probability. Decoded boxes are corners in pixels, times `scale`."""
    grid = np.indices((CELLS, CELLS))[[1, 0, 1, 0]][None] * STRIDE * scale
    tail = [
        node("Sigmoid", "heat", "score"),
        node("Mul", "edges signs", "signed"),
        node("Add", "signed grid", "corners"),
        node("Concat", f"{'corners' if decoded else 'edges'} score", "map", axis=1),
        node("Reshape", "map flat", "columns"),
        node("Transpose", "columns", "rows", perm=[0, 2, 1]),
    ]
    signs = np.float32([-1, -1, 1, 1]).reshape(1, 4, 1, 1) * np.float32(STRIDE * scale)
    return save(path, tail, ["rows"], signs=signs, grid=np.float32(grid), flat=np.array([1, 5, -1]))
