"""Write ONNX nodes as NumPy-like expressions.

The nodes are valid in every operator set from 11 on, so a model keeps the set that it was exported with.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, TypeAlias

import numpy as np
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

LOWEST_OPSET = 11
# The operator set from which each operator takes its axes as an input, and no longer as an attribute.
_AXES_AS_INPUT = {"Unsqueeze": 13, "Squeeze": 13, "ReduceSum": 13, "ReduceMax": 18, "ReduceMin": 18}
_TO_THE_END = np.iinfo(np.int64).max

Operand: TypeAlias = Any  # a Symbol, or a constant that NumPy can make an array of


class NodeBuilder:
    """Collects nodes and constants. All their names start with `prefix`."""

    def __init__(self, opset: int, prefix: str) -> None:
        self.opset = opset
        self.nodes: list[NodeProto] = []
        self.constants: dict[tuple[str, tuple[int, ...], bytes], TensorProto] = {}
        self._names = (f"{prefix}{number}" for number in count())

    def constant(self, value: Operand, dtype: str) -> "Symbol":
        if isinstance(value, Symbol):
            assert value.dtype == dtype, (value.dtype, dtype)
            return value
        array = np.asarray(value, dtype)
        key = dtype, array.shape, array.tobytes()
        if key not in self.constants:
            self.constants[key] = numpy_helper.from_array(array, next(self._names))
        return Symbol(self, self.constants[key].name, dtype)

    def integers(self, values: Sequence[Operand]) -> "Symbol":
        """Return an int64 vector of numbers and scalar symbols."""
        if not any(isinstance(value, Symbol) for value in values):
            return self.constant(values, "int64")
        return concat([self.constant(value, "int64").reshape(1) for value in values])

    def node(self, operator: str, inputs: Sequence["Symbol"], dtypes: Sequence[str], **fields: Any) -> list["Symbol"]:
        outputs = [Symbol(self, next(self._names), dtype) for dtype in dtypes]
        self.nodes.append(helper.make_node(operator, _names(inputs), _names(outputs), **fields))
        return outputs

    def bind(self, value: "Symbol", name: str) -> None:
        """Make a value available under a given name."""
        self.nodes.append(helper.make_node("Identity", [value.name], [name]))

    def loop(
        self, trips: "Symbol", start: "Symbol", step: Callable[["Symbol", "Symbol"], tuple["Symbol", Operand]]
    ) -> "Symbol":
        """Update a value at most `trips` times. `step(number, value)` returns the next value, and whether to go on."""
        outer_nodes, self.nodes = self.nodes, []
        number, running, value = (Symbol(self, next(self._names), dtype) for dtype in ("int64", "bool", start.dtype))
        updated, goes_on = step(number, value)
        inputs = [number.port([]), running.port([]), value.port()]
        outputs = [self.constant(goes_on, "bool").apply("Identity").port([]), updated.port()]
        body = helper.make_graph(self.nodes, next(self._names), inputs, outputs)
        self.nodes = outer_nodes
        return self.node("Loop", [trips, self.constant(True, "bool"), start], [start.dtype], body=body)[0]

    def stack_each(self, trips: "Symbol", rank: int, make: Callable[["Symbol"], "Symbol"]) -> "Symbol":
        """Stack `make(0)`, `make(1)` and so on, which have this rank. Only one is worked on at a time."""
        outer_nodes, self.nodes = self.nodes, []
        number, running = (Symbol(self, next(self._names), dtype) for dtype in ("int64", "bool"))
        item = make(number)
        outputs = [running.apply("Identity").port([]), item.port([None] * rank)]
        body = helper.make_graph(self.nodes, next(self._names), [number.port([]), running.port([])], outputs)
        self.nodes = outer_nodes
        return self.node("Loop", [trips, self.constant(True, "bool")], [item.dtype], body=body)[0]


@dataclass(frozen=True, eq=False)
class Symbol:
    """A tensor of the graph that is being built. A constant in an expression takes the symbol's type."""

    graph: NodeBuilder
    name: str
    dtype: str

    def apply(self, operator: str, *others: "Symbol", dtype: str | None = None, **fields: Any) -> "Symbol":
        return self.graph.node(operator, [self, *others], [dtype or self.dtype], **fields)[0]

    def like(self, value: Operand) -> "Symbol":
        return self.graph.constant(value, self.dtype)

    def port(self, shape: Sequence[int | str | None] | None = None) -> ValueInfoProto:
        return helper.make_tensor_value_info(self.name, _onnx_type(self.dtype), shape)

    def __add__(self, other: Operand) -> "Symbol":
        return self.apply("Add", self.like(other))

    def __sub__(self, other: Operand) -> "Symbol":
        return self.apply("Sub", self.like(other))

    def __rsub__(self, other: Operand) -> "Symbol":
        return self.like(other) - self

    def __mul__(self, other: Operand) -> "Symbol":
        return self.apply("Mul", self.like(other))

    def __truediv__(self, other: Operand) -> "Symbol":
        """Divide. Integers are rounded towards zero."""
        return self.apply("Div", self.like(other))

    def __rtruediv__(self, other: Operand) -> "Symbol":
        return self.like(other) / self

    def __mod__(self, other: Operand) -> "Symbol":
        return self.apply("Mod", self.like(other))

    def __neg__(self) -> "Symbol":
        return self.apply("Neg")

    def __abs__(self) -> "Symbol":
        return self.apply("Abs")

    def __gt__(self, other: Operand) -> "Symbol":
        return self.apply("Greater", self.like(other), dtype="bool")

    def __lt__(self, other: Operand) -> "Symbol":
        return self.apply("Less", self.like(other), dtype="bool")

    def __and__(self, other: "Symbol") -> "Symbol":
        return self.apply("And", other)

    def __or__(self, other: "Symbol") -> "Symbol":
        return self.apply("Or", other)

    def __invert__(self) -> "Symbol":
        return self.apply("Not")

    def __matmul__(self, other: Operand) -> "Symbol":
        return self.apply("MatMul", self.like(other))

    def __getitem__(self, key: Any) -> "Symbol":
        """Index each axis on its own: by a number, a slice without a step, a list or a symbol. None adds an axis."""
        items = key if isinstance(key, tuple) else (key,)
        result = self
        for axis, item in reversed(list(enumerate(item for item in items if item is not None))):
            if not isinstance(item, slice):
                result = result.apply("Gather", self.graph.constant(item, "int64"), axis=axis)
            elif item != slice(None):
                bounds = item.start or 0, _TO_THE_END if item.stop is None else item.stop, axis
                result = result.apply("Slice", *(self.graph.integers([bound]) for bound in bounds))
        remaining = [item for item in items if not isinstance(item, int)]
        new_axes = [axis for axis, item in enumerate(remaining) if item is None]
        return result._along("Unsqueeze", new_axes) if new_axes else result

    def equals(self, other: Operand) -> "Symbol":
        return self.apply("Equal", self.like(other), dtype="bool")

    def is_finite(self) -> "Symbol":
        return abs(self) < np.inf

    def astype(self, dtype: str) -> "Symbol":
        return self if dtype == self.dtype else self.apply("Cast", dtype=dtype, to=_onnx_type(dtype))

    def shape(self) -> "Symbol":
        return self.apply("Shape", dtype="int64")

    def length(self) -> "Symbol":
        return self.shape()[0]

    def reshape(self, *shape: Operand) -> "Symbol":
        return self.apply("Reshape", self.graph.integers(shape))

    def expand(self, *shape: Operand) -> "Symbol":
        return self.apply("Expand", self.graph.integers(shape))

    def transpose(self, *axes: int) -> "Symbol":
        return self if list(axes) == sorted(axes) else self.apply("Transpose", perm=axes)

    def minimum(self, other: Operand) -> "Symbol":
        if self.dtype == "float32":  # the only type for which every operator set and runtime has Min and Max
            return self.apply("Min", self.like(other))
        return where(self < other, self, other)

    def maximum(self, other: Operand) -> "Symbol":
        if self.dtype == "float32":
            return self.apply("Max", self.like(other))
        return where(self > other, self, other)

    def clip(self, low: Operand, high: Operand) -> "Symbol":
        return self.maximum(low).minimum(high)

    def sum(self, axis: int) -> "Symbol":
        return self._reduced("ReduceSum", axis)

    def max(self, axis: int) -> "Symbol":
        return self._reduced("ReduceMax", axis)

    def min(self, axis: int) -> "Symbol":
        return self._reduced("ReduceMin", axis)

    def any(self, axis: int) -> "Symbol":
        return self.astype("float32").max(axis) > 0

    def all(self, axis: int) -> "Symbol":
        return ~(~self).any(axis)

    def argmax(self, axis: int) -> "Symbol":
        return self.apply("ArgMax", dtype="int64", axis=axis)._along("Squeeze", [axis])

    def nonzero(self) -> "Symbol":
        """Return the rising indices at which a vector is true."""
        return self.apply("NonZero", dtype="int64").reshape(-1)

    def falling_order(self) -> "Symbol":
        """Return the indices that sort a vector from high to low. Equal values keep their order."""
        return self.graph.node("TopK", [self, self.shape()], [self.dtype, "int64"])[1]

    def _reduced(self, operator: str, axis: int) -> "Symbol":
        # Some versions of ONNX Runtime reduce an empty tensor only if the axis is kept.
        return self._along(operator, [axis])._along("Squeeze", [axis])

    def _along(self, operator: str, axes: list[int]) -> "Symbol":
        if self.graph.opset >= _AXES_AS_INPUT[operator]:
            return self.apply(operator, self.graph.integers(axes))
        return self.apply(operator, axes=axes)


def where(condition: Symbol, chosen: Symbol, otherwise: Operand) -> Symbol:
    return condition.apply("Where", chosen, chosen.like(otherwise), dtype=chosen.dtype)


def concat(parts: Sequence[Symbol], axis: int = 0) -> Symbol:
    return parts[0] if len(parts) == 1 else parts[0].apply("Concat", *parts[1:], axis=axis)


def arange(stop: Symbol) -> Symbol:
    return stop.like(0).apply("Range", stop, stop.like(1))


def _names(symbols: Sequence[Symbol]) -> list[str]:
    return [symbol.name for symbol in symbols]


def _onnx_type(dtype: str) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
