"""Free the height and width of a convolutional model that was exported at one size.

Such a graph holds that size in two places: in the shapes that it reshapes or resizes to, and in the grids of cells
that it decodes boxes with. Each axis of each tensor is followed from the input as a product of fixed numbers and of
sides, which tells 80 classes from 80 cells. Those shapes and grids are then computed from the input's size.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from math import prod
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from detpost.bundling.network import unused_prefix
from detpost.core.signature import ImagePort
from detpost.errors import ModelError
from detpost.graph.shapes import ShapeInference
from detpost.optimizing.simplify import copy_of, prune

_RESHAPING = {"Reshape", "Flatten", "Squeeze", "Unsqueeze"}
_SCALING = {"Conv", "ConvTranspose", "MaxPool", "AveragePool", "Resize", "Pad", "Slice", "DepthToSpace", "SpaceToDepth"}
_ELEMENTWISE = {"Add", "Sub", "Mul", "Div", "Pow", "Min", "Max", "Where", "Concat"}
_SHAPE_INPUT = {"Reshape": 1, "Expand": 1, "Resize": 3}
_TRACED_BATCH = 2  # for a free batch size, since an axis of 1 cannot be followed through a reshape


@dataclass(frozen=True)
class _Length:
    """A length that is in proportion to one axis of the input."""

    input_axis: int
    size: int  # at the size of the export


@dataclass(frozen=True)
class _Joined:
    """Axes that were concatenated, as a head's levels are."""

    parts: tuple["_Axis", ...]

    @property
    def size(self) -> int:
        return sum(map(_size, self.parts))


_Factor: TypeAlias = int | _Length | _Joined
_Axis: TypeAlias = tuple[_Factor, ...]  # the slowest first


def with_free_size(model: ModelProto, image: ImagePort) -> ModelProto:
    """Return a copy of a simplified model that takes any height and width that its strides divide.

    Raises ModelError if the graph clearly depends on its size. One that does so in another way fails when it runs.
    """
    assert image.width and image.height
    shape = image.shape(image.batch or _TRACED_BATCH, (image.width, image.height))
    height_axis = len(shape) - (3 if image.channels_last else 2)
    free_axes = {height_axis: "height", height_axis + 1: "width"}
    followed = [*free_axes, 0] if image.batch is None else list(free_axes)

    result = copy_of(model)
    graph = result.graph
    inferred = ShapeInference(model, {image.name: shape})
    axes: dict[str, list[_Axis]] = {
        image.name: [(_Length(index, size) if index in followed else size,) for index, size in enumerate(shape)]
    }
    writer = _NodeList(image.name, shape, model.graph)
    for node in graph.node:
        _follow(node, axes, inferred)
        if node.output[0] in axes:
            writer.free_constants(node, axes[node.output[0]])
        writer.nodes.append(node)
    graph.ClearField("node")
    graph.node.extend(writer.nodes)
    graph.initializer.extend(writer.constants)
    prune(graph)

    input_dims = next(port for port in graph.input if port.name == image.name).type.tensor_type.shape.dim
    for index, name in free_axes.items():
        input_dims[index].dim_param = name
    for port in graph.output:
        dims = port.type.tensor_type.shape.dim
        for index, (dim, axis) in enumerate(zip(dims, axes.get(port.name, ()), strict=False)):
            if _varies(axis) and not dim.dim_param:
                dim.dim_param = f"{port.name}_{index}"
    return result


def _size(axis: _Axis) -> int:
    return prod(factor if isinstance(factor, int) else factor.size for factor in axis)


def _varies(axis: _Axis) -> bool:
    return not all(isinstance(factor, int) for factor in axis)


def _follow(node: NodeProto, axes: dict[str, list[_Axis]], inferred: ShapeInference) -> None:
    """Add the axes of those outputs of a node whose shape follows the input's."""
    inputs = [axes[name] for name in node.input if name in axes]
    if not inputs or node.op_type in ("Shape", "Size"):
        return
    attributes = {field.name: helper.get_attribute_value(field) for field in node.attribute}
    for name in node.output:
        shape = inferred.shape(name)
        if shape is None:  # it depends on the values, as behind an NMS
            continue
        if node.op_type in _RESHAPING:
            found = _regrouped(inputs[0], shape, node)
        elif node.op_type == "Transpose":
            found = [inputs[0][index] for index in attributes.get("perm", reversed(range(len(shape))))]
        else:
            found = [_inherited(inputs, shape, index, node.op_type in _SCALING) for index in range(len(shape))]
        if node.op_type == "Concat" and len(inputs) == len(node.input) > 1:
            parts = tuple(of_input[attributes["axis"]] for of_input in inputs)
            if any(map(_varies, parts)):
                found[attributes["axis"]] = (_Joined(parts),)
        if any(map(_varies, found)):
            axes[name] = found


def _inherited(inputs: list[list[_Axis]], shape: list[int], index: int, scales: bool) -> _Axis:
    """Return an output's axis: that of an input in the same place, counted from the end or else from the start."""
    size = shape[index]
    from_end = index - len(shape)
    candidates = [of_input[from_end] for of_input in inputs if len(of_input) >= -from_end]
    candidates += [of_input[index] for of_input in inputs if len(of_input) > len(shape)]
    for axis in filter(_varies, candidates):
        if _size(axis) == size:
            return axis
        sides = [factor for factor in axis if not isinstance(factor, int)]
        if scales and size > 1 and len(sides) == 1 and isinstance(sides[0], _Length):
            return (_Length(sides[0].input_axis, size),)
    return (size,)


def _regrouped(axes: list[_Axis], shape: list[int], node: NodeProto) -> list[_Axis]:
    """Deal the factors of a tensor's axes out to those of a new shape."""
    factors: list[_Factor] = []
    for factor in (factor for axis in axes for factor in axis if factor != 1):
        if isinstance(factor, int) and factors and isinstance(factors[-1], int):
            factors[-1] *= factor
        else:
            factors.append(factor)

    regrouped = []
    for size in shape:
        axis: _Axis = ()
        while _size(axis) < size and factors:
            missing = size // _size(axis)
            factor = factors.pop(0)
            rest = _size((factor,)) // missing
            if rest > 1 and not isinstance(factor, _Joined):
                factors.insert(0, rest)
                factor = missing if isinstance(factor, int) else _Length(factor.input_axis, missing)
            axis += (factor,)
        if _size(axis) != size:
            raise ModelError(f"the shape that {node.name} gives holds only at the size of the export")
        regrouped.append(axis)
    return regrouped


class _NodeList:
    """Collects a graph's nodes, with those that compute shapes and grids before their first use."""

    def __init__(self, image: str, image_shape: Sequence[int], graph: GraphProto) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self._stored = {tensor.name: tensor for tensor in graph.initializer}
        self._prefix = unused_prefix(graph)  # the size may have been freed before, and then fixed again
        self._exported_shape = image_shape
        self._image_shape = self._add("Shape", image)
        self._length = cache(self._compute_length)

    def free_constants(self, node: NodeProto, axes: list[_Axis]) -> None:
        """Replace the inputs of a node that hold the size. `axes` are those of its output."""
        shape_slot = _SHAPE_INPUT.get(node.op_type)
        for slot, name in enumerate(node.input):
            if name and slot == shape_slot:
                node.input[slot] = self._shape(axes)
            elif node.op_type in _ELEMENTWISE and name in self._stored:
                values = numpy_helper.to_array(self._stored[name])
                aligned = zip(values.shape, axes[len(axes) - values.ndim :], strict=True)
                own_axes = [axis if size == _size(axis) else (size,) for size, axis in aligned]
                if any(map(_varies, own_axes)):
                    node.input[slot] = self._grid(values, own_axes, name)

    def _grid(self, values: NDArray[Any], axes: list[_Axis], name: str) -> str:
        """Compute a constant that grows by a fixed step from cell to cell, at any size."""
        for index, axis in enumerate(axes):
            if len(axis) == 1 and isinstance(axis[0], _Joined):
                parts = axis[0].parts
                pieces = np.split(values, np.cumsum([_size(part) for part in parts[:-1]]), index)
                levels = [
                    self._grid(piece, [*axes[:index], part, *axes[index + 1 :]], name)
                    for piece, part in zip(pieces, parts, strict=True)
                ]
                return self._add("Concat", *levels, axis=index)

        if values.dtype.kind not in "fi":
            raise ModelError(f"{name} holds a flag for each cell")
        factors = [factor for axis in axes for factor in axis]
        values = values.reshape([_size((factor,)) for factor in factors])
        start = values[tuple(slice(None if isinstance(factor, int) else 1) for factor in factors)]
        rebuilt = start
        result = self._constant(start)
        for index, factor in enumerate(factors):
            if isinstance(factor, int):
                continue
            second = [slice(None if isinstance(other, int) else 1) for other in factors]
            second[index] = slice(1, 2)
            step = values[tuple(second)] - start
            along = [-1 if other == index else 1 for other in range(len(factors))]
            rebuilt = rebuilt + np.arange(factor.size).reshape(along) * step
            cells = self._add("Range", self._constant(0), self._length((factor,)), self._constant(1))
            cells = self._add("Cast", cells, to=helper.np_dtype_to_tensor_dtype(values.dtype))
            steps = self._add("Mul", self._add("Reshape", cells, self._constant(along)), self._constant(step))
            result = self._add("Add", result, steps)
        if not np.allclose(rebuilt, values, atol=1e-5):
            raise ModelError(f"{name} holds a value for each cell, as a position embedding does")
        return self._add("Reshape", result, self._shape(axes))

    def _shape(self, axes: list[_Axis]) -> str:
        lengths = []
        for axis in axes:
            if _varies(axis):
                lengths.append(self._add("Reshape", self._length(axis), self._constant([1])))
            else:
                lengths.append(self._constant([_size(axis)]))
        return self._add("Concat", *lengths, axis=0)

    def _compute_length(self, axis: _Axis) -> str:
        if not _varies(axis):
            return self._constant(_size(axis))
        if len(axis) > 1:
            return self._add("Mul", self._length(axis[:1]), self._length(axis[1:]))
        factor = axis[0]
        if isinstance(factor, _Joined):
            total = self._length(factor.parts[0])
            for part in factor.parts[1:]:
                total = self._add("Add", total, self._length(part))
            return total
        assert isinstance(factor, _Length)
        side = self._add("Gather", self._image_shape, self._constant(factor.input_axis))
        scaled = self._add("Mul", side, self._constant(factor.size))
        return self._add("Div", scaled, self._constant(self._exported_shape[factor.input_axis]))

    def _add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{self._prefix}{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def _constant(self, values: int | list[int] | NDArray[Any]) -> str:
        name = f"{self._prefix}constant_{len(self.constants)}"
        array = values if isinstance(values, np.ndarray) else np.array(values, np.int64)
        self.constants.append(numpy_helper.from_array(array, name))
        return name
