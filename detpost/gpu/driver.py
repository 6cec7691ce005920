"""NVIDIA's driver, asked directly: CuPy may be missing, and importing it takes a second."""

import ctypes
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

from detpost.errors import DeviceError

_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_NO_DEVICE = 100
_STUB_LIBRARY = 34  # a toolkit without a driver
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


@dataclass(frozen=True)
class GpuFacts:
    name: str
    capability: tuple[int, int]
    total_bytes: int
    free_bytes: int | None  # None for a GPU that is too full or too busy to be asked


@dataclass(frozen=True)
class Driver:
    cuda: tuple[int, int]  # the newest CUDA that it can run
    gpus: tuple[GpuFacts, ...] = ()
    error: str | None = None


@cache
def _library() -> Any:
    try:
        return ctypes.CDLL(_LIBRARY)
    except OSError:
        return None


def present() -> bool:
    """Tell whether there is a driver with a GPU. A broken driver counts, so that its fault gets reported."""
    library = _library()
    return library is not None and library.cuInit(0) not in (_NO_DEVICE, _STUB_LIBRARY)


def current_gpu() -> int:
    """Return the calling thread's current GPU, without opening a context. A thread that has none is on GPU 0."""
    library, context, index = _library(), ctypes.c_void_p(), ctypes.c_int()
    if library is not None and not library.cuCtxGetCurrent(ctypes.pointer(context)) and context:
        library.cuCtxGetDevice(ctypes.pointer(index))
    return index.value


def bind_thread(index: int) -> None:
    """Make a GPU current on the calling thread for good. A failure shows in the work that follows."""
    if (library := _library()) is not None:
        context = ctypes.c_void_p()
        with suppress(DeviceError):
            _call(library, "cuDevicePrimaryCtxRetain", ctypes.pointer(context), _number(library, "cuDeviceGet", index))
            _call(library, "cuCtxPushCurrent_v2", context)


def ask_driver() -> Driver | None:
    if (library := _library()) is None:
        return None
    status = library.cuInit(0)
    if status == _STUB_LIBRARY:
        return None
    version = ctypes.c_int()
    library.cuDriverGetVersion(ctypes.pointer(version))
    cuda = (version.value // 1000, version.value % 1000 // 10)
    if status == _NO_DEVICE:
        return Driver(cuda)
    try:
        _call(library, "cuInit", 0)
        count = _number(library, "cuDeviceGetCount")
        return Driver(cuda, tuple(_gpu(library, index) for index in range(count)))
    except DeviceError as error:
        return Driver(cuda, error=str(error))


def _gpu(library: Any, index: int) -> GpuFacts:
    device = _number(library, "cuDeviceGet", index)
    name, total = ctypes.create_string_buffer(256), ctypes.c_size_t()
    _call(library, "cuDeviceGetName", name, len(name), device)
    _call(library, "cuDeviceTotalMem_v2", ctypes.pointer(total), device)
    major = _number(library, "cuDeviceGetAttribute", _CAPABILITY_MAJOR, device)
    minor = _number(library, "cuDeviceGetAttribute", _CAPABILITY_MINOR, device)
    return GpuFacts(name.value.decode(errors="replace"), (major, minor), total.value, _free_bytes(library, device))


def _free_bytes(library: Any, device: int) -> int | None:
    context, free, total = ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
    with suppress(DeviceError):
        _call(library, "cuDevicePrimaryCtxRetain", ctypes.pointer(context), device)
        try:
            _call(library, "cuCtxPushCurrent_v2", context)
            status = library.cuMemGetInfo_v2(ctypes.pointer(free), ctypes.pointer(total))
            library.cuCtxPopCurrent_v2(ctypes.pointer(context))
            return None if status else free.value
        finally:
            library.cuDevicePrimaryCtxRelease_v2(device)
    return None


def _number(library: Any, function: str, *arguments: int) -> int:
    number = ctypes.c_int()
    _call(library, function, ctypes.pointer(number), *arguments)
    return number.value


def _call(library: Any, function: str, *arguments: Any) -> None:
    if status := getattr(library, function)(*arguments):
        name = ctypes.c_char_p()
        library.cuGetErrorName(status, ctypes.pointer(name))
        raise DeviceError(f"{function} gave {(name.value or b'error').decode()} ({status})")
