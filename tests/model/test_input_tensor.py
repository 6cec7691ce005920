import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from detpost.core.placement import Placement
from detpost.core.signature import ImagePort
from detpost.model.card import Input
from detpost.model.preprocess import write_input

sides, margins = st.integers(1, 40), st.sampled_from([0, 0, 1, 7])


@given(
    st.tuples(sides, sides),
    st.tuples(margins, margins, margins, margins),
    st.sampled_from(["float32", "float32", "float16", "uint8"]),
    st.booleans(),
    st.sampled_from([Input(), Input(divide=1, color="bgr"), Input(divide=127.5, pad=0), Input(mean=(0.4, 0.5, 0.6))]),
)
def test_the_tensor_has_the_bits_of_the_plain_formula(size_wh, around, dtype, channels_last, spec):
    pixels = np.random.default_rng(0).integers(0, 256, (*size_wh[::-1], 3), np.uint8)
    padded = np.pad(pixels, (around[:2], around[2:], (0, 0)), constant_values=spec.pad)
    wanted = padded[..., :: -1 if spec.color == "rgb" else 1]
    if dtype != "uint8":
        wanted = ((wanted / np.float32(spec.divide) - np.float32(spec.mean)) / np.float32(spec.std)).astype(dtype)
    wanted = wanted if channels_last else wanted.transpose(2, 0, 1)
    found, input_wh = np.empty(wanted.shape, dtype), padded.shape[1::-1]
    port = ImagePort("images", dtype, True, channels_last, None, 3, *input_wh)
    write_input(found, pixels, Placement(size_wh, input_wh, size_wh, (around[2], around[0])), spec, port)
    assert found.tobytes() == wanted.tobytes()
