"""The few CuPy calls that `Gpu` makes, over host memory and the g++ build of the kernels."""

import ctypes
import threading
import weakref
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


class _Upload:
    """A copy in flight. Its pinned source must not change until the host has waited for it."""

    def __init__(self, target, source):
        self.target, self.source, self.sent, self.landed = target, source, source.tobytes(), False

    def land(self):
        if not self.landed:
            ctypes.memmove(self.target, self.sent, len(self.sent))
            self.landed = True


class FakeCupy:
    """Work on the main stream is done at once. An upload on the copy stream lands only when something waits for it."""

    def __init__(self, sanitizer=None):
        self.calls = Counter()
        self._sanitizer = sanitizer
        main = {"ptr": 0x57, "synchronize": self._wait, "wait_event": self._follow}
        copying = {"ptr": 0x58, "synchronize": self._wait_for_copies}
        self._device = _Scope()
        self._stream, self._copy_stream = (type("Stream", (_Scope,), members)() for members in (main, copying))
        callers = {"ptr": 0x59, "synchronize": self._wait, "record": lambda stream: self._event()}
        self._callers_stream = type("Stream", (_Scope,), callers)()
        streams = iter([self._stream, self._copy_stream])
        self._lock, self._uploads, self._pinned_blocks = threading.RLock(), [], weakref.WeakValueDictionary()
        self._downloads = []
        pool = SimpleNamespace(free_all_blocks=lambda: None)
        self.get_default_memory_pool = self.get_default_pinned_memory_pool = lambda: pool
        self.cuda = SimpleNamespace(
            Device=lambda index: self._device,
            Stream=lambda non_blocking: next(streams),
            Event=self._event,
            get_current_stream=lambda: self._callers_stream,
            alloc_pinned_memory=self._pinned,
            compiler=SimpleNamespace(CompileException=SyntaxError),
            runtime=SimpleNamespace(
                getDeviceCount=lambda: 1,
                getDeviceProperties=lambda index: {"name": b"Emulated GPU", "major": 9, "minor": 0},
                memGetInfo=lambda: (7 << 30, 8 << 30),
                memcpyAsync=self._memcpy,
                memcpyHostToDevice=_TO_DEVICE,
                memcpyDeviceToHost=_TO_HOST,
            ),
        )

    def empty(self, shape, dtype):
        self._count("allocate", on_stream=not self._copy_stream.depth)
        memory = np.empty(shape, dtype)
        ctypes.memset(memory.ctypes.data, 0x7B, memory.nbytes)  # nothing may count on zeros
        return DeviceArray(memory)

    def zeros(self, shape, dtype):
        self._count("allocate")
        return DeviceArray(np.zeros(shape, dtype))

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
            if self._callers_stream.depth:
                self._count("launch on the caller's stream")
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
        block = np.full(size, 0x7B, np.uint8)
        with self._lock:
            self._pinned_blocks[block.ctypes.data] = block
        return block

    def _pinned_at(self, address, size):
        for start, block in list(self._pinned_blocks.items()):
            if start <= address and address + size <= start + block.size:
                return block[address - start :][:size]
        return None

    def _memcpy(self, dst, src, size, kind, stream):
        ahead = stream == self._copy_stream.ptr
        assert stream in (self._stream.ptr, self._callers_stream.ptr) or (ahead and kind == _TO_DEVICE)
        self._count("upload" if kind == _TO_DEVICE else "download", on_stream=False)
        with self._lock:
            if kind == _TO_HOST:  # lands only at the wait, so that reading too early shows
                self._downloads.append((dst, ctypes.string_at(src, size)))
            elif (source := self._pinned_at(src, size)) is None:
                assert not ahead, "only pinned memory is copied beside other work"
                ctypes.memmove(dst, src, size)
            else:
                self._uploads.append(_Upload(dst, source))
                if not ahead:
                    self._uploads[-1].land()

    def _event(self, disable_timing=False):
        def record(stream):
            with self._lock:
                event.uploads = list(self._uploads) if stream is self._copy_stream else []

        event = SimpleNamespace(uploads=[], record=record)
        return event

    def _follow(self, event):
        self._count("follow", on_stream=False)
        with self._lock:
            for upload in event.uploads:
                upload.land()

    def _wait_for_copies(self):
        with self._lock:
            for upload in self._uploads:
                upload.land()
            self._retire_uploads()

    def _wait(self):
        self._count("wait", on_stream=False)
        with self._lock:
            while self._downloads:
                target, data = self._downloads.pop(0)
                ctypes.memmove(target, data, len(data))
            self._retire_uploads()

    def _retire_uploads(self):
        done = [upload for upload in self._uploads if upload.landed]
        self._uploads = [upload for upload in self._uploads if not upload.landed]
        assert all(one.source.tobytes() == one.sent for one in done), "pinned memory changed during its upload"

    def _count(self, call, on_stream=True):
        assert self._device.depth, f"{call} without the device being current"
        assert self._stream.depth or self._callers_stream.depth or not on_stream, f"{call} outside the shared stream"
        with self._lock:
            self.calls[call] += 1


def emulated_gpu(index=0, sanitizer=None):
    """Return the real `Gpu` over a fake CuPy. Its `calls` counts allocations, launches, copies and waits."""
    cupy = FakeCupy(sanitizer)
    with mock.patch.object(device, "_import_cupy", return_value=cupy):
        gpu = _Gpu(index)
    gpu.ort_device, gpu.calls = "cpu", cupy.calls
    return gpu


_Gpu = device.Gpu  # taken now, so that a test may put `emulated_gpu` in its place
