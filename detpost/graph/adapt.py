"""A cached copy of a model whose ports cannot be used as they are declared."""

import hashlib
from pathlib import Path
from typing import TYPE_CHECKING

from detpost.core.cache import is_sound, store
from detpost.core.files import cache_folder
from detpost.core.signature import Signature
from detpost.errors import ModelError
from detpost.graph.scan import GraphFile, unchanged
from detpost.graph.weights import load_whole

if TYPE_CHECKING:
    from onnx import ModelProto

_VERSION = 1  # Raise it when the changes do, so that cached copies are made again.
_PLACEHOLDER_SIDE = 32  # No detector takes so small an image: its exporter traced the graph with any tensor.
# Operators that only move values, and for quantising ones the input that holds their result's scale.
_MOVERS = ("Identity", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Slice")
_SCALE_AT = {
    "QuantizeLinear": 1,
    "QLinearConv": 6,
    "QLinearAdd": 6,
    "QLinearMul": 6,
    "QLinearSigmoid": 3,
    "QLinearConcat": 0,
}


def _copy_path(file: GraphFile) -> Path:
    key = " ".join([str(_VERSION), file.sha256, *file.external.values()])
    return cache_folder() / "adapted" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.onnx"


def cached_copy(file: GraphFile) -> Path | None:
    return copy if is_sound(copy := _copy_path(file)) else None


def adapt(path: Path, file: GraphFile, signature: Signature) -> Path | None:
    """Dequantise 8-bit outputs, and free an input size that is only a placeholder. Return None if nothing needs it."""
    quantised = [port.name for port in signature.outputs if port.dtype in ("int8", "uint8")]
    sides = signature.image.width, signature.image.height
    traced = all(side and side <= _PLACEHOLDER_SIDE for side in sides) and "Conv" in file.operators
    if not (quantised or traced):
        return None
    with unchanged(path, file):
        model = load_whole(path)
    if not any([*(_dequantise(model, name) for name in quantised), traced and _free_axes(model, signature)]):
        return None
    try:
        store(copy := _copy_path(file), model.SerializeToString())
    except OSError as error:
        raise ModelError(f"cannot save an adapted {path.name} ({error.strerror}); set DETPOST_CACHE") from error
    return copy


def _dequantise(model: "ModelProto", name: str) -> bool:
    from onnx import TensorProto, helper

    graph = model.graph
    makers = {output: node for node in graph.node for output in node.output}
    source = makers.get(name)
    while source is not None and source.op_type in _MOVERS:
        source = makers.get(source.input[0])
    if source is None or source.op_type not in _SCALE_AT:
        return False  # whole numbers as such, like class ids
    at, inner = _SCALE_AT[source.op_type], f"{name}.quantised"
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [inner if other == name else other for other in names]
    axis = {field.name: field.i for field in source.attribute if field.name == "axis" and at == 1}
    graph.node.append(helper.make_node("DequantizeLinear", [inner, *source.input[at : at + 2]], [name], **axis))
    next(port for port in graph.output if port.name == name).type.tensor_type.elem_type = TensorProto.FLOAT
    graph.ClearField("value_info")
    return True


def _free_axes(model: "ModelProto", signature: Signature) -> bool:
    graph, image = model.graph, signature.image
    if any(node.op_type in ("Reshape", "Gemm", "MatMul") for node in graph.node):
        return False  # these hold the size in constants
    axes = next(port for port in graph.input if port.name == image.name).type.tensor_type.shape.dim
    for axis, name in zip(
        axes, ("batch", *("height width -" if image.channels_last else "- height width").split()), strict=False
    ):
        if name != "-":
            axis.dim_param = name
    for port in graph.output:
        port.type.tensor_type.ClearField("shape")
    graph.ClearField("value_info")
    return True
