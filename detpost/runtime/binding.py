"""Device buffers for a model's inputs and outputs, reused from batch to batch."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from detpost.core.candidates import Array
from detpost.errors import ModelError
from detpost.gpu.device import Gpu
from detpost.runtime.session import Session

_REMEMBERED_SHAPES = 64
_RUNS_BETWEEN_WAITS = 32  # ONNX Runtime frees the pinned buffers of earlier runs only in one that waits
_Layout = dict[str, tuple[tuple[int, ...], np.dtype[Any]]]


class Buffers:
    """Named arrays on the GPU and in pinned memory. Each grows to the largest shape asked for, and then stays."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._flat: dict[tuple[bool, str, np.dtype[Any]], Array] = {}
        self._views: dict[tuple[bool, str, np.dtype[Any]], Array] = {}  # the last of each
        self.joins = 0

    def device(self, name: str, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return self._view(False, name, shape, dtype)

    def pinned(self, name: str, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        return self._view(True, name, shape, dtype)  # type: ignore[no-any-return]

    def _view(self, pinned: bool, name: str, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        key, size = (pinned, name, np.dtype(dtype)), prod(shape)
        if key in self._views and self._views[key].shape == shape:
            return self._views[key]
        self._views.pop(key, None)
        if key not in self._flat or self._flat[key].shape[0] < size:
            self._flat.pop(key, None)
            self._flat[key] = (self.gpu.pinned if pinned else self.gpu.empty)(max(size, 1), dtype)
        view = self._views[key] = self._flat[key][:size].reshape(shape)
        return view

    def uploaded(self, name: str, array: NDArray[Any], through: "Buffers | None" = None) -> Array:
        """Queue a copy, by way of pinned memory of `through` that is in use until the copy is done."""
        staged = (through or self).pinned(name, array.shape, array.dtype)
        target = self.device(name, array.shape, array.dtype)
        staged[...] = array
        self.gpu.upload(target, staged)
        return target

    def join(self, use: str, parts: Sequence[Array], dtype: str) -> Array:
        self.joins += 1
        batch, _, columns = parts[0].shape
        whole = self.device(f"joined {use}", (batch, sum(part.shape[1] for part in parts), columns), dtype)
        start = 0
        for part in parts:
            self.gpu.copy(whole[:, start : start + part.shape[1]], part)
            start += part.shape[1]
        return whole


class BoundRunner:
    """Runs a session on device arrays. Its work and the kernels' share one stream."""

    def __init__(self, session: Session, buffers: Buffers, names: Sequence[str]) -> None:
        self._session, self._buffers, self._names = session, buffers, names
        self._in_binding: list[Array] = []
        session.keep_alive(buffers.gpu, self._in_binding)
        # Inputs from the host, and ports of nodes on the CPU, are copied without waiting for that stream.
        self._queues = not session.signature.other_inputs and session.ports_on_gpu()
        # Work on the CPU in the middle of a run waits for the GPU anyway.
        self._queues &= not (session.assignment and session.assignment.shortfall())
        self._queued_runs = 0
        self._bound: tuple[object, dict[str, Array]] | None = None  # the input in the binding, and the outputs
        self._layouts: dict[tuple[int, ...], _Layout] = {}
        self._shapes_vary = False

    def run_to_host(self, inputs: Mapping[str, Array]) -> dict[str, NDArray[Any]]:
        """Return the outputs on the host, for shapes that cannot be known beforehand."""
        self._bind_inputs(inputs)
        for name in self._names:
            self._session.binding.bind_output(name, "cpu")
        self._session.run_bound()
        return dict(zip(self._names, self._session.binding.copy_outputs_to_cpu(), strict=True))

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Return device arrays, which the next run overwrites. The run may still be under way."""
        input_shape = tuple(inputs[self._session.signature.image.name].shape)
        layout = self._layouts.pop(input_shape, None)
        if layout is not None and not self._shapes_vary:
            self._layouts[input_shape] = layout  # now the newest
            # An output that does not fit its buffer is an error. Any other fault shows again below.
            with suppress(ModelError):
                return self._run_in_place(inputs, layout)
        # The first batch of a shape teaches the outputs' shapes.
        arrays = self.run_to_host(inputs)
        found = self._layouts[input_shape] = {name: (array.shape, array.dtype) for name, array in arrays.items()}
        self._shapes_vary |= layout not in (None, found)
        if len(self._layouts) > _REMEMBERED_SHAPES:
            del self._layouts[next(iter(self._layouts))]
        return {name: self._buffers.uploaded(name, array) for name, array in arrays.items()}

    def bind(self, inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> None:
        self._bind_inputs(inputs)
        self._in_binding += outputs.values()
        for name, array in outputs.items():
            self._session.binding.bind_output(name, *self._description(array))

    def _run_in_place(self, inputs: Mapping[str, Array], layout: _Layout) -> dict[str, Array]:
        image = inputs[self._session.signature.image.name]
        if self._bound is None or self._bound[0] is not image or not self._queues:
            outputs = {name: self._buffers.device(name, *layout[name]) for name in self._names}
            self.bind(inputs, outputs)
            self._bound = image, outputs
        self._queued_runs = (self._queued_runs + 1) % _RUNS_BETWEEN_WAITS
        self._session.run_bound(wait=not (self._queues and self._queued_runs))
        return self._bound[1]

    def _bind_inputs(self, inputs: Mapping[str, Array]) -> None:
        self._bound = None
        if not self._queues:
            self._buffers.gpu.wait()
        self._session.binding.clear_binding_outputs()
        self._in_binding[:] = inputs.values()
        for name, array in inputs.items():
            if isinstance(array, np.ndarray):
                self._session.binding.bind_cpu_input(name, array)
            else:
                self._session.binding.bind_input(name, *self._description(array))

    def _description(self, array: Array) -> tuple[Any, ...]:
        gpu = self._buffers.gpu
        return gpu.ort_device, gpu.gpu_index, array.dtype.type, tuple(array.shape), gpu.pointer(array)
