"""DETR's encoder and decoder. Sequences are (batch, length, width), and nothing is padded or masked."""

import numpy as np

from detpost.model.detr.builder import Array, GraphBuilder

_HEADS = 8
_LAYER_NORM_EPSILON = 1e-5
_TEMPERATURE = 10_000.0


def transformer(graph: GraphBuilder, features: str) -> str:
    """Turn (batch, width, rows, columns) into one state for each query: (batch, queries, width)."""
    positions = _position_encoding(graph, features, width=len(graph.weight("model.input_projection.bias")))
    memory = graph.op("Transpose", graph.reshape(features, 0, 0, -1), perm=[0, 2, 1])
    for layer in graph.layers("model.encoder.layers."):
        memory = _feed_forward(graph, _self_attention(graph, memory, positions, layer), layer)
    return _decoder(graph, memory, keys=graph.op("Add", memory, positions))


def linear(graph: GraphBuilder, values: str, layer: str, output: str | None = None) -> str:
    return _affine(graph, values, graph.weight(f"{layer}.weight"), graph.weight(f"{layer}.bias"), output)


def _position_encoding(graph: GraphBuilder, features: str, width: int) -> str:
    """Return (1, rows * columns, width): sine and cosine pairs of the row, then of the column."""
    half = width // 2
    frequencies = 2 * np.pi / _TEMPERATURE ** (np.arange(half) // 2 * 2 / half)
    angles = graph.floats(np.arange(width) % 2 * np.pi / 2)  # A quarter turn makes every other sine a cosine.
    # Summing ones counts the cells without a Cast, whose fixed type would trip a conversion to float16.
    ones = graph.op("Expand", graph.floats([[1]]), graph.op("Shape", features, start=2))
    for axis, padding in enumerate([(0, half), (half, 0)]):
        count = graph.op("CumSum", ones, graph.integers(axis))
        fraction = graph.op("Div", count, graph.op("ReduceSum", ones, graph.integers([axis])))
        turned = graph.op("Mul", graph.reshape(fraction, 1, -1, 1), graph.floats(np.pad(frequencies, padding)))
        angles = graph.op("Add", turned, angles)
    return graph.op("Sin", angles)


def _decoder(graph: GraphBuilder, memory: str, keys: str) -> str:
    first, *others = graph.layers("model.decoder.layers.")
    embeddings = graph.weight("model.query_position_embeddings.weight")

    def read_picture(state: str, queries: str, layer: str) -> str:
        attended = _attend(graph, queries, keys, memory, f"{layer}.encoder_attn")
        state = _layer_norm(graph, graph.op("Add", attended, state), f"{layer}.encoder_attn_layer_norm")
        return _feed_forward(graph, state, layer)

    # All before the first look at the picture is constant. It gains its batch axis there, by broadcasting.
    start = _starting_state(graph, first)
    weight, bias = _query_projection(graph, f"{first}.encoder_attn")
    by_head = ((start + embeddings) @ weight.T + bias).reshape(1, len(embeddings), _HEADS, -1).transpose(0, 2, 1, 3)
    state = read_picture(graph.floats(start), graph.floats(by_head), first)

    positions = graph.floats(embeddings)
    for layer in others:
        state = _self_attention(graph, state, positions, layer)
        queries = _queries(graph, graph.op("Add", state, positions), f"{layer}.encoder_attn")
        state = read_picture(state, queries, layer)
    return _layer_norm(graph, state, "model.decoder.layernorm")


def _starting_state(graph: GraphBuilder, layer: str) -> Array:
    """The decoder starts from zeros, so its first self-attention yields only its biases, for every query alike."""
    state = _output_bias(graph, f"{layer}.self_attn")
    normed = (state - state.mean()) / np.sqrt(state.var() + _LAYER_NORM_EPSILON)
    norm = f"{layer}.self_attn_layer_norm"
    start: Array = normed * graph.weight(f"{norm}.weight") + graph.weight(f"{norm}.bias")
    return start


def _self_attention(graph: GraphBuilder, state: str, positions: str, layer: str) -> str:
    placed = graph.op("Add", state, positions)
    attention = f"{layer}.self_attn"
    attended = _attend(graph, _queries(graph, placed, attention), placed, state, attention)
    return _layer_norm(graph, graph.op("Add", attended, state), f"{layer}.self_attn_layer_norm")


def _queries(graph: GraphBuilder, placed: str, attention: str) -> str:
    weight, bias = _query_projection(graph, attention)
    return _split_heads(graph, _affine(graph, placed, weight, bias), len(weight), order=[0, 2, 1, 3])


def _query_projection(graph: GraphBuilder, attention: str) -> tuple[Array, Array]:
    """Return weight and bias with the attention's scale folded in."""
    weight, bias = graph.weight(f"{attention}.q_proj.weight"), graph.weight(f"{attention}.q_proj.bias")
    scale = (len(bias) // _HEADS) ** -0.5
    return weight * scale, bias * scale


def _attend(graph: GraphBuilder, queries: str, keys: str, values: str, attention: str) -> str:
    """`queries` are projected and split into heads already. `keys` and `values` are plain sequences."""
    out_weight = graph.weight(f"{attention}.out_proj.weight")
    width = len(out_weight)
    # The keys' bias would add one number to a whole row of scores, which softmax ignores.
    keys = _product(graph, keys, graph.weight(f"{attention}.k_proj.weight"))
    values = _product(graph, values, graph.weight(f"{attention}.v_proj.weight"))
    scores = graph.op("MatMul", queries, _split_heads(graph, keys, width, order=[0, 2, 3, 1]))
    shares = graph.op("Softmax", scores, axis=-1)
    mixed = graph.op("MatMul", shares, _split_heads(graph, values, width, order=[0, 2, 1, 3]))
    merged = graph.reshape(graph.op("Transpose", mixed, perm=[0, 2, 1, 3]), 0, 0, width)
    return _affine(graph, merged, out_weight, _output_bias(graph, attention))


def _output_bias(graph: GraphBuilder, attention: str) -> Array:
    """Shares of attention sum to one, so the values' bias passes through them and joins the output's."""
    passed = graph.weight(f"{attention}.out_proj.weight") @ graph.weight(f"{attention}.v_proj.bias")
    return passed + graph.weight(f"{attention}.out_proj.bias")


def _split_heads(graph: GraphBuilder, sequence: str, width: int, order: list[int]) -> str:
    return graph.op("Transpose", graph.reshape(sequence, 0, 0, _HEADS, width // _HEADS), perm=order)


def _feed_forward(graph: GraphBuilder, state: str, layer: str) -> str:
    hidden = graph.op("Relu", linear(graph, state, f"{layer}.fc1"))
    summed = graph.op("Add", linear(graph, hidden, f"{layer}.fc2"), state)
    return _layer_norm(graph, summed, f"{layer}.final_layer_norm")


def _layer_norm(graph: GraphBuilder, state: str, norm: str) -> str:
    gain, bias = (graph.floats(graph.weight(f"{norm}.{part}")) for part in ("weight", "bias"))
    return graph.op("LayerNormalization", state, gain, bias, axis=-1, epsilon=_LAYER_NORM_EPSILON)


def _affine(graph: GraphBuilder, values: str, weight: Array, bias: Array, output: str | None = None) -> str:
    return graph.op("Add", _product(graph, values, weight), graph.floats(bias), output=output)


def _product(graph: GraphBuilder, values: str, weight: Array) -> str:
    return graph.op("MatMul", values, graph.floats(weight.T))
