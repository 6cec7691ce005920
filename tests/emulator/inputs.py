"""Compares the preprocessing kernel with the CPU path."""

import numpy as np

from detpost.core.signature import ImagePort
from detpost.detector.cuda.staging import Stager
from detpost.detector.engine import Prepared
from detpost.gpu.buffers import Buffers
from detpost.model.card import Input
from detpost.model.preprocess import place, value_tables, write_input

SIZE_WH = (40, 24)
SIZES = [(40, 24), (1, 1), (7, 50), (53, 31), (13, 9), (90, 2), (48, 48), (300, 200)]
# type, channels, channels last, the GPU's input
FORMS = [
    ("float32", 3, False, {"mean": (0.4, 0.5, 0.6), "std": (0.2, 0.3, 0.25)}),
    ("float16", 3, True, {"color": "bgr", "place": "top-left", "pad": 0}),
    ("uint8", 3, True, {"resize": "stretch"}),
    ("uint8", 1, False, {}),
    ("float32", 1, True, {"resize": "stretch"}),
    ("float16", 3, False, {"interpolation": "antialias"}),
    ("float64", 3, False, {"interpolation": "nearest"}),
]


def check(gpu, dtype, channels, channels_last, how, sizes=SIZES):
    rng = np.random.default_rng(0)
    spec = Input(size="{}x{}".format(*SIZE_WH), **how)
    port = ImagePort("images", dtype, True, channels_last, None, channels, None, None)
    images = [rng.integers(0, 256, (height, width, 3), np.uint8)[:, ::-1] for width, height in sizes]
    batch = [Prepared(pixels, place(spec, size)) for pixels, size in zip(images, sizes, strict=True)]
    expected = np.empty(port.shape(len(batch), spec.size_wh), dtype)
    for target, one in zip(expected, batch, strict=True):
        write_input(target, np.ascontiguousarray(one.pixels), one.placement, spec, port)
    stager = Stager(Buffers(gpu), spec, port)
    with stager.staged(batch) as slot:
        found = gpu.fetch(stager.tensor(slot, len(batch), spec.size_wh))
    for channel, table in enumerate(value_tables(spec, port)):
        ours, theirs = (tensor.take(channel, 3 if channels_last else 1) for tensor in (found, expected))
        assert np.isin(ours, table).all(), "the kernel's values differ"
        apart = np.abs(table.searchsorted(ours) - table.searchsorted(theirs)).max()
        assert apart <= (spec.interpolation == "linear"), "the kernel's values differ"
