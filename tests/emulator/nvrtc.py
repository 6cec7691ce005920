"""Compiles for a real GPU with the NVRTC wheel alone: no driver, no CuPy."""

import ctypes
from functools import cache
from importlib import metadata

import pytest

from detpost.gpu.kernels import OPTIONS


@cache
def _library():
    try:
        files = metadata.files("nvidia-cuda-nvrtc")
    except metadata.PackageNotFoundError:
        pytest.skip("nvidia-cuda-nvrtc is not installed")
    # NVRTC looks for its builtins by name, so they must be loaded already.
    for start in ("libnvrtc-builtins.so", "libnvrtc.so"):
        library = ctypes.CDLL(str(next(file for file in files if file.name.startswith(start)).locate()))
    return library


def compile_for(source, arch):
    """Return whether the source compiled with the options that CuPy uses, and the log with the assembler's report."""
    nvrtc, program, size = _library(), ctypes.c_void_p(), ctypes.c_size_t()
    options = [option.encode() for option in (*OPTIONS, "-ftz=true", f"-arch={arch}", "--ptxas-options=-v")]
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None) == 0
    status = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return status == 0, log.value.decode()
