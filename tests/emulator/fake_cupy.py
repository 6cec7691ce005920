"""The few CuPy calls that `Gpu` makes, over host memory and the g++ build of the kernels."""

import ctypes
import threading
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import numpy as np

from detpost.gpu import device
from tests.emulator import build, signatures

_FAULTS = {1: "threads wait at different barriers", 2: "a partial warp mask is not emulated"}
_ONE_LAUNCH_AT_A_TIME = threading.Lock()
_TO_DEVICE, _TO_HOST = 1, 2


class DeviceArray:
    """Offers views and a pointer. Like a real device array, it cannot be read from the host."""

    __array_ufunc__ = None
    device = SimpleNamespace(id=0)

    def __init__(self, memory):
        self._memory = memory
        self.data = SimpleNamespace(ptr=memory.ctypes.data)
        for name in ("shape", "dtype", "strides", "ndim", "size", "nbytes", "itemsize", "flags"):
            setattr(self, name, getattr(memory, name))

    def __getitem__(self, index):
        parts = index if isinstance(index, tuple) else (index,)
        if not all(part is None or part is ... or isinstance(part, int | np.integer | slice) for part in parts):
            raise TypeError("only basic slicing gives a view")
        return DeviceArray(self._memory[parts if ... in parts else (*parts, ...)])

    def __len__(self):
        return len(self._memory)

    def transpose(self, *axes):
        return DeviceArray(self._memory.transpose(*axes))

    def reshape(self, *shape):
        return DeviceArray(self._memory.reshape(*shape, copy=False))

    def _refuse(self, *args, **kwargs):
        raise TypeError("a device array cannot be read on the host")

    __array__ = __bool__ = __eq__ = __ne__ = __iter__ = _refuse


class _Scope(threading.local):
    """A device or stream, which is current only inside `with` and only on that thread."""

    depth = 0

    def __enter__(self):
        self.depth += 1

    def __exit__(self, *error):
        self.depth -= 1


class FakeCupy:
    def __init__(self, sanitizer=None):
        self.calls = Counter()
        self._sanitizer = sanitizer
        stream = {"ptr": 0x57, "synchronize": self._wait, "wait_event": lambda _, event: self.calls.update([event])}
        self._device, self._stream = _Scope(), type("Stream", (_Scope,), stream)()
        self._downloads = []
        pool = SimpleNamespace(free_all_blocks=lambda: None)
        self.get_default_memory_pool = self.get_default_pinned_memory_pool = lambda: pool
        self.cuda = SimpleNamespace(
            Device=lambda index: self._device,
            Stream=lambda non_blocking: self._stream,
            get_current_stream=lambda: SimpleNamespace(record=lambda: "caller's work"),
            alloc_pinned_memory=self._pinned,
            compiler=SimpleNamespace(CompileException=SyntaxError),
            runtime=SimpleNamespace(
                getDeviceCount=lambda: 1,
                getDeviceProperties=lambda index: {"name": b"Emulated GPU"},
                memGetInfo=lambda: (7 << 30, 8 << 30),
                memcpyAsync=self._memcpy,
                memcpyHostToDevice=_TO_DEVICE,
                memcpyDeviceToHost=_TO_HOST,
            ),
        )

    def empty(self, shape, dtype):
        self._count("allocate")
        memory = np.empty(shape, dtype)
        ctypes.memset(memory.ctypes.data, 0x7B, memory.nbytes)  # nothing may count on zeros
        return DeviceArray(memory)

    def copyto(self, dst, src, casting):
        self._count("copy")
        np.copyto(dst._memory, src._memory, casting=casting)

    def RawModule(self, *, code, options):
        library = ctypes.CDLL(str(build.library(code, self._sanitizer)))
        return SimpleNamespace(get_function=lambda name: self._kernel(library, code, name))

    def _kernel(self, library, code, name):
        expected = signatures.expectations(signatures.kernels(code)[name], code)

        def launch(grid, block, args):
            self._count("launch")
            (threads,), (x, y, z) = block, (*grid, 1, 1)[:3]
            assert 0 < threads <= 1024 and x > 0 and 0 < y < 65536 and 0 < z < 65536
            values = signatures.packed(name, expected, args)
            pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
            backwards = self.calls["wait"] % 2  # no result may depend on which thread runs first
            with _ONE_LAUNCH_AT_A_TIME:
                fault = library[f"emulate_{name}"](pointers, x, y, z, threads, backwards)
            assert not fault, f"{name}: {_FAULTS[fault]}"

        return launch

    def _pinned(self, size):
        self._count("allocate", on_stream=False)
        return np.full(size, 0x7B, np.uint8)

    def _memcpy(self, dst, src, size, kind, stream):
        assert stream == self._stream.ptr
        self._count("upload" if kind == _TO_DEVICE else "download", on_stream=False)
        if kind == _TO_DEVICE:
            ctypes.memmove(dst, src, size)
        else:  # lands only at the wait, so that reading too early shows
            self._downloads.append((dst, ctypes.string_at(src, size)))

    def _wait(self):
        self._count("wait", on_stream=False)
        while self._downloads:
            target, data = self._downloads.pop(0)
            ctypes.memmove(target, data, len(data))

    def _count(self, call, on_stream=True):
        assert self._device.depth, f"{call} without the device being current"
        assert self._stream.depth or not on_stream, f"{call} outside the shared stream"
        self.calls[call] += 1


def emulated_gpu(index=0, sanitizer=None):
    """Return the real `Gpu` over a fake CuPy. Its `calls` counts allocations, launches, copies and waits."""
    cupy = FakeCupy(sanitizer)
    with mock.patch.object(device, "_import_cupy", return_value=cupy):
        gpu = _Gpu(index)
    gpu.ort_device, gpu.calls = "cpu", cupy.calls
    return gpu


_Gpu = device.Gpu  # taken now, so that a test may put `emulated_gpu` in its place
