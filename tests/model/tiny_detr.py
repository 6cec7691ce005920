"""Small random weights with DETR's structure, and a plain forward pass that folds nothing."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

RESNET = "model.backbone.conv_encoder.model"
WIDTH, HEADS, QUERIES, COLUMNS, DEPTH = 32, 8, 5, 7, 2
BLOCKS = [(f"{RESNET}.layer{stage}.{block}", stage, block) for stage in (1, 2, 3) for block in (0, 1)]


def tiny_weights():
    rng = np.random.default_rng(0)
    weights = {"model.query_position_embeddings.weight": rng.normal(size=(QUERIES, WIDTH))}

    def dense(name, *shape, bias=True):
        weights[f"{name}.weight"] = rng.normal(size=shape) / np.sqrt(np.prod(shape[1:]))
        if bias:
            weights[f"{name}.bias"] = rng.normal(size=shape[0]) / 3

    def norm(name, size):
        weights.update({f"{name}.weight": rng.uniform(0.5, 1.5, size), f"{name}.bias": rng.normal(size=size) / 3})

    def conv(name, norm_name, inputs, side):
        dense(name, 8, inputs, side, side, bias=False)
        norm(norm_name, 8)
        weights[f"{norm_name}.running_mean"] = rng.normal(size=8) / 3
        weights[f"{norm_name}.running_var"] = rng.uniform(1, 3, 8)

    conv(f"{RESNET}.conv1", f"{RESNET}.bn1", 3, 7)
    for name, _, block in BLOCKS:
        for number, side in ((1, 1), (2, 3), (3, 1)):
            conv(f"{name}.conv{number}", f"{name}.bn{number}", 8, side)
        if block == 0:
            conv(f"{name}.downsample.0", f"{name}.downsample.1", 8, 1)
    dense("model.input_projection", WIDTH, 8, 1, 1)
    for half, attentions in (("encoder", ["self_attn"]), ("decoder", ["self_attn", "encoder_attn"])):
        for layer in (f"model.{half}.layers.{index}" for index in range(DEPTH)):
            for attention in attentions:
                for part in ("q", "k", "v", "out"):
                    dense(f"{layer}.{attention}.{part}_proj", WIDTH, WIDTH)
                norm(f"{layer}.{attention}_layer_norm", WIDTH)
            dense(f"{layer}.fc1", 48, WIDTH)
            dense(f"{layer}.fc2", WIDTH, 48)
            norm(f"{layer}.final_layer_norm", WIDTH)
    norm("model.decoder.layernorm", WIDTH)
    dense("class_labels_classifier", COLUMNS, WIDTH)
    for index, size in enumerate((WIDTH, WIDTH, 4)):
        dense(f"bbox_predictor.layers.{index}", size, WIDTH)
    return {name: values.astype(np.float32) for name, values in weights.items()}


def forward(weights, write_image):
    """Return the logits and boxes of one (3, height, width) image."""

    def windows(x, side, stride):
        padded = np.pad(x, [(side // 2,) * 2] * 2 + [(0, 0)])
        return sliding_window_view(padded, (side, side), axis=(0, 1))[::stride, ::stride]

    def scale(x, name):
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def conv(x, name, norm, stride=1):
        kernel = weights[f"{name}.weight"]
        x = np.einsum("yxcij,ocij->yxo", windows(x, kernel.shape[-1], stride), kernel)
        return scale((x - weights[f"{norm}.running_mean"]) / np.sqrt(weights[f"{norm}.running_var"] + 1e-5), norm)

    def dense(x, name):
        return x @ weights[f"{name}.weight"].squeeze().T + weights[f"{name}.bias"]

    def norm(x, name):
        return scale((x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5), name)

    def attend(x, x_positions, source, source_positions, name):
        inputs = {"q": x + x_positions, "k": source + source_positions, "v": source}
        heads = []
        for q, k, v in zip(*(np.hsplit(dense(inputs[p], f"{name}.{p}_proj"), HEADS) for p in "qkv"), strict=True):
            shares = np.exp(q @ k.T / np.sqrt(WIDTH / HEADS))
            heads.append(shares / shares.sum(1, keepdims=True) @ v)
        return norm(x + dense(np.hstack(heads), f"{name}.out_proj"), f"{name}_layer_norm")

    def feed_forward(x, layer):
        return norm(x + dense(dense(x, f"{layer}.fc1").clip(0), f"{layer}.fc2"), f"{layer}.final_layer_norm")

    def waves(fraction):
        angles = 2 * np.pi * fraction / 10_000 ** (np.arange(0, WIDTH // 2, 2) / (WIDTH // 2))
        return [wave(angle) for angle in angles for wave in (np.sin, np.cos)]

    x = conv(write_image.transpose(1, 2, 0).astype(float), f"{RESNET}.conv1", f"{RESNET}.bn1", 2).clip(0)
    x = windows(x, 3, 2).max((3, 4))
    for name, stage, block in BLOCKS:
        stride = 2 if stage > 1 and block == 0 else 1
        y = conv(x, f"{name}.conv1", f"{name}.bn1").clip(0)
        y = conv(y, f"{name}.conv2", f"{name}.bn2", stride).clip(0)
        shortcut = x if block else conv(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        x = (conv(y, f"{name}.conv3", f"{name}.bn3") + shortcut).clip(0)
    rows, columns, _ = x.shape
    cells = np.array([waves((r + 1) / rows) + waves((c + 1) / columns) for r, c in np.ndindex(rows, columns)])
    memory = dense(x.reshape(rows * columns, -1), "model.input_projection")
    for layer in (f"model.encoder.layers.{index}" for index in range(DEPTH)):
        memory = feed_forward(attend(memory, cells, memory, cells, f"{layer}.self_attn"), layer)
    state, queries = np.zeros((QUERIES, WIDTH)), weights["model.query_position_embeddings.weight"]
    for layer in (f"model.decoder.layers.{index}" for index in range(DEPTH)):
        state = attend(state, queries, state, queries, f"{layer}.self_attn")
        state = feed_forward(attend(state, queries, memory, cells, f"{layer}.encoder_attn"), layer)
    state = norm(state, "model.decoder.layernorm")
    hidden = dense(dense(state, "bbox_predictor.layers.0").clip(0), "bbox_predictor.layers.1").clip(0)
    return dense(state, "class_labels_classifier"), 1 / (1 + np.exp(-dense(hidden, "bbox_predictor.layers.2")))
