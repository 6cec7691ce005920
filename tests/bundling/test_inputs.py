"""The tensors that a bundle feeds its model are those that detpost would."""

from typing import get_args

import numpy as np
import pytest
from onnx import helper

from detpost.bundling.builder import NodeBuilder, Symbol
from detpost.bundling.check import PlainSession
from detpost.bundling.inputs import model_inputs, place_image
from detpost.bundling.resize import FILTERS
from detpost.core.candidates import Selection
from detpost.core.signature import Port, Signature
from detpost.detector.engine import host_feeds, prepare
from detpost.model import preprocess
from detpost.model.card import Fill, Input

SIZES = (1, 1), (2, 3000), (3000, 2), (48, 64), (96, 128), (20, 31), (333, 251), (30, 200), (125, 500)
FREE = Port("x", "float32", (None, 3, None, None))


def differences(spec, *ports, opset=11):
    """Return the greatest difference in any input, over images of many sizes."""
    signature = Signature(ports or (FREE,), ())
    builder = NodeBuilder(opset, "n")
    image = Symbol(builder, "image", "uint8")
    feeds = model_inputs(image, place_image(image, spec), spec, signature, Selection())
    for name, value in feeds.items():
        builder.bind(value, name)
    outputs = [Symbol(builder, name, value.dtype).port() for name, value in feeds.items()]
    graph = helper.make_graph(builder.nodes, "inputs", [image.port(["H", "W", 3])], outputs, builder.constants.values())
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    session = PlainSession(model.SerializeToString())
    greatest = 0
    for size in SIZES:
        pixels = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
        found = session(pixels)
        for name, wanted in host_feeds(signature, spec, [prepare(pixels, spec)], Selection()).items():
            assert (found[name].dtype, found[name].shape) == (wanted.dtype, wanted.shape), (name, size)
            greatest = max(greatest, np.abs(found[name].astype(float) - wanted).max())
    return greatest


def across_then_down(pixels, size_wh, interpolation):
    """Pillow's order of the two passes depends on its version and on the sizes."""
    narrow = preprocess.resize(pixels, (size_wh[0], len(pixels)), interpolation)
    return preprocess.resize(narrow, size_wh, interpolation)


@pytest.mark.parametrize("resize", ["stretch", "letterbox"])
@pytest.mark.parametrize("interpolation", FILTERS)
def test_each_filter_gives_the_librarys_pixels(interpolation, resize, monkeypatch):
    if interpolation.startswith("antialias"):
        monkeypatch.setattr("detpost.detector.engine.resize", across_then_down)
    levels = 1 if interpolation in ("area", "cubic") else 0
    assert differences(Input("64x48", resize, interpolation=interpolation, divide=1)) <= levels


@pytest.mark.parametrize(
    "spec",
    [
        Input(64, place="top-left", rounding="floor", pad=0, color="bgr"),
        Input(64, longest=60, mean=(0.4, 0.5, 0.6), std=(0.2, 0.3, 0.4)),
        Input(96, "rectangular"),
        Input("160x96", "rectangular", multiple=64, place="top-left"),
        Input(40, "shortest-edge", longest=67, rounding="floor"),
        Input(40, "shortest-edge", multiple=32),
        Input(resize="none"),
    ],
    ids=lambda spec: spec.resize,
)
def test_each_placement_gives_the_same_tensor(spec):
    assert differences(spec, opset=21) == 0


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        ("float16", (1, 3, 64, 64)),
        ("float64", (3, 64, 64)),
        ("uint8", (1, 64, 64, 3)),
        ("int8", (4, 3, 64, 64)),
        ("float32", (None, 1, 64, 64)),
        ("uint8", (1, 64, 64, 1)),
    ],
)
def test_each_kind_of_input_gets_the_same_tensor(dtype, shape):
    assert differences(Input(64), Port("x", dtype, shape), opset=13) == 0


def test_every_other_input_is_filled_alike():
    shapes = {"ones": (None, None, None), "floor": (), "iou": (1,), "max-det": (), "image-hw": (2,)}
    fills = {fill: fill for fill in get_args(Fill)} | {"number": 0.5}
    types = {"ones": "int64", "max-det": "int64", "image-wh": "int64"}
    ports = [Port(name, types.get(name, "float32"), shapes.get(name, (None, 2))) for name in fills]
    assert differences(Input(64, "rectangular", extra=fills), Port("x", "float32", (2, 3, None, None)), *ports) == 0
