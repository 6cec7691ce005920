"""One card, with a stream for work and one for uploads. Nothing else in the package touches CuPy."""

import ctypes
import re
import sys
import warnings
from contextlib import suppress
from copy import copy
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from detpost.core.candidates import Array
from detpost.errors import DeviceError, KernelError
from detpost.gpu.kernels import OPTIONS, Program

_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE
_STUB_LIBRARY = 34  # CUDA_ERROR_STUB_LIBRARY: a toolkit without a driver
_OUT_OF_MEMORY = re.compile("CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation")


def present() -> bool:
    """Whether an NVIDIA driver with a card seems to be there. A broken driver counts, so that its fault gets told."""
    try:
        driver = ctypes.CDLL(_DRIVER)
    except OSError:
        return False
    return driver.cuInit(0) not in (_NO_DEVICE, _STUB_LIBRARY)


def _import_cupy() -> Any:
    try:
        with warnings.catch_warnings():
            # CuPy warns when there is no system-wide toolkit, although the CUDA wheels serve it as well.
            warnings.filterwarnings("ignore", "CUDA path could not be detected")
            import cupy
    except ImportError as error:
        reason = "is not installed" if error.name == "cupy" else f"cannot be loaded ({' '.join(str(error).split())})"
        raise DeviceError(f"CuPy {reason}; `detpost doctor` gives the command that mends it") from error
    return cupy


class Gpu:
    """Memory, copies and launches, ordered on one stream apart from `upload_ahead`. Any thread may call it."""

    ort_device = "cuda"

    def __init__(self, index: int = 0) -> None:
        self._cupy = cupy = _import_cupy()
        self._runtime = cupy.cuda.runtime
        self._kernels: dict[tuple[Program, str], Any] = {}
        self._modules: dict[Program, Any] = {}
        self.index = index
        try:
            count = self._runtime.getDeviceCount()
            if not 0 <= index < count:
                raise DeviceError(f"there is no CUDA card {index}: found {count}, numbered from 0")
            self._device = cupy.cuda.Device(index)
            with self._device:
                self._stream = cupy.cuda.Stream(non_blocking=True)
                self._copy_stream = cupy.cuda.Stream(non_blocking=True)
            properties = self._runtime.getDeviceProperties(index)
        except RuntimeError as error:
            raise DeviceError(f"CUDA cannot start ({error}); check the card and its driver with nvidia-smi") from error
        self.name: str = properties["name"].decode(errors="replace")
        self.capability: tuple[int, int] = properties["major"], properties["minor"]
        self.stream_ptr: int = self._stream.ptr

    def on_current_stream(self) -> "Gpu":
        """Return this card, with its compiled kernels, working on the stream that the caller has made current."""
        twin = copy(self)
        with self._device:
            twin._stream = self._cupy.cuda.get_current_stream()
        twin.stream_ptr = twin._stream.ptr
        return twin

    def empty(self, shape: int | tuple[int, ...], dtype: DTypeLike, ahead: bool = False) -> Array:
        """`ahead`: for `upload_ahead`. CuPy recycles by stream, so queued work cannot still be using that memory."""
        with self._device, self._copy_stream if ahead else self._stream:
            return self._cupy.empty(shape, dtype)

    def zeros(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> Array:
        with self._device, self._stream:
            return self._cupy.zeros(shape, dtype)

    def pinned(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """Return page-locked host memory, the only kind that is copied without blocking."""
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        with self._device:
            return np.ndarray(shape, dtype, buffer=self._cupy.cuda.alloc_pinned_memory(max(size, 1)))

    def upload(self, device_array: Array, host_array: NDArray[Any]) -> None:
        """Queue a copy to the card. A pinned source must stay unchanged until the next `wait`."""
        size = _same_bytes(device_array, host_array)
        self._transfer(device_array.data.ptr, host_array.ctypes.data, size, self._runtime.memcpyHostToDevice)

    def event(self) -> Any:
        with self._device:
            return self._cupy.cuda.Event(disable_timing=True)

    def upload_ahead(self, device_array: Array, pinned_array: NDArray[Any], arrived: Any) -> None:
        """Copy beside the queued work. Both arrays are in use until `follow(arrived)` and then `wait`."""
        size, kind = _same_bytes(device_array, pinned_array), self._runtime.memcpyHostToDevice
        with self._device:
            target, source = device_array.data.ptr, pinned_array.ctypes.data
            self._runtime.memcpyAsync(target, source, size, kind, self._copy_stream.ptr)
            arrived.record(self._copy_stream)

    def follow(self, event: Any) -> None:
        """Make later work wait for an event, without holding up the host."""
        with self._device:
            self._stream.wait_event(event)

    def fetch(self, array: Array) -> NDArray[Any]:
        """Wait for a host copy of an array of any strides. It takes no memory on the card."""
        if not array.size:
            return np.empty(array.shape, array.dtype)
        reaches = [(length - 1) * stride for length, stride in zip(array.shape, array.strides, strict=True)]
        before = -sum(reach for reach in reaches if reach < 0)
        span = np.empty(sum(map(abs, reaches)) + array.itemsize, np.uint8)
        self._transfer(span.ctypes.data, array.data.ptr - before, span.size, self._runtime.memcpyDeviceToHost)
        self.wait()
        return np.ndarray(array.shape, array.dtype, span, before, array.strides)

    def download(self, pinned_array: NDArray[Any], device_array: Array) -> None:
        """Queue a copy to the host, which can be read after `wait`."""
        size = _same_bytes(device_array, pinned_array)
        self._transfer(pinned_array.ctypes.data, device_array.data.ptr, size, self._runtime.memcpyDeviceToHost)

    def copy(self, target_view: Array, source_view: Array) -> None:
        """Queue a copy between device arrays of any strides, casting to the target's type."""
        with self._device, self._stream:
            self._cupy.copyto(target_view, source_view, casting="unsafe")

    def pointer(self, array: Array) -> int:
        return int(array.data.ptr)

    def launch(self, program: Program, name: str, grid: tuple[int, ...], threads: int, *arguments: Any) -> None:
        """Queue a kernel. Arguments are device arrays, NumPy scalars, or one-element record arrays for structs."""
        if 0 in grid:  # CuPy would run one block
            return
        step = "be compiled for"
        try:
            with self._device, self._stream:
                kernel = self._kernels.get((program, name)) or self._compile(program, name)
                step = "run on"
                kernel(grid, (threads,), arguments)
        except (RuntimeError, OSError, self._cupy.cuda.compiler.CompileException) as error:
            if _OUT_OF_MEMORY.search(str(error)):
                raise
            advice = "pass NumPy arrays" if program.path.startswith("ops/") else "use --post-device cpu"
            raise KernelError(f"{program.path} cannot {step} {self.name} ({error}); {advice}") from error

    def follow_current_stream(self) -> None:
        """Make later work wait for what the caller has queued on CuPy's current stream."""
        with self._device:
            self._stream.wait_event(self._cupy.cuda.get_current_stream().record())

    def wait(self) -> None:
        try:
            with self._device:
                self._stream.synchronize()
        except RuntimeError as error:
            if _OUT_OF_MEMORY.search(str(error)):
                raise
            # The model's kernels share the stream, so this fault need not be ours.
            raise DeviceError(f"CUDA failed on {self.name} ({error}); use --device cpu") from error

    def drain(self) -> None:
        """Let both streams finish after a failure, without hiding that failure behind another."""
        for stream in (self._copy_stream, self._stream):
            with suppress(RuntimeError), self._device:
                stream.synchronize()

    def memory(self) -> tuple[int, int]:
        """Return the card's free and total bytes."""
        with self._device:
            free, total = self._runtime.memGetInfo()
        return free, total

    def release(self) -> None:
        """Give the memory of arrays that are gone back to the driver."""
        self.drain()
        with self._device:
            self._cupy.get_default_memory_pool().free_all_blocks()
            self._cupy.get_default_pinned_memory_pool().free_all_blocks()

    def _transfer(self, target: int, source: int, size: int, kind: int) -> None:
        if size:
            with self._device:
                self._runtime.memcpyAsync(target, source, size, kind, self.stream_ptr)

    def _compile(self, program: Program, name: str) -> Any:
        if program not in self._modules:
            self._modules[program] = self._cupy.RawModule(code=program.source(), options=OPTIONS)
        kernel = self._kernels[program, name] = self._modules[program].get_function(name)
        return kernel


def _same_bytes(device_array: Array, host_array: NDArray[Any]) -> int:
    assert device_array.flags.c_contiguous and host_array.flags.c_contiguous, "a transfer needs contiguous arrays"
    assert device_array.nbytes == host_array.nbytes, "a transfer needs arrays of equal size"
    return host_array.nbytes
