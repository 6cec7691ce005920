"""The nodes and constants of an ONNX graph, collected while DETR's layers are written out."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

Array = NDArray[np.floating[Any]]


class GraphBuilder:
    """Values are passed around by name. Names are numbered in order, so equal calls give equal bytes."""

    def __init__(self, weights: Mapping[str, Array]) -> None:
        self._weights = weights
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def weight(self, name: str) -> Array:
        """Return a weight as float64, so that whatever is folded from it is rounded only once."""
        return self._weights[name].astype(np.float64)

    def has(self, layer: str) -> bool:
        return any(name.startswith(f"{layer}.") for name in self._weights)

    def layers(self, prefix: str) -> list[str]:
        """Return `prefix`0, `prefix`1 and so on, as far as the weights go. Numbering may start at 1."""
        number = 0 if self.has(f"{prefix}0") else 1
        found = []
        while self.has(f"{prefix}{number}"):
            found.append(f"{prefix}{number}")
            number += 1
        return found

    def floats(self, values: ArrayLike) -> str:
        return self._constant(np.asarray(values, np.float32))

    def integers(self, values: ArrayLike) -> str:
        return self._constant(np.asarray(values, np.int64))

    def op(self, kind: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        name = f"{kind}_{len(self.nodes)}"
        output = output or f"{name}_out"
        self.nodes.append(helper.make_node(kind, inputs, [output], name=name, **attributes))
        return output

    def reshape(self, value: str, *shape: int) -> str:
        """A 0 keeps the size that the axis has."""
        return self.op("Reshape", value, self.integers(shape))

    def _constant(self, values: NDArray[Any]) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(values, name))
        return name
