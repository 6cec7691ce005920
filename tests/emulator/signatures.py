"""Reads kernels' parameters from their source and checks launches against them, which CuPy never does."""

import re

import numpy as np

_SCALARS = {
    "int": "i4",
    "unsigned": "u4",
    "long long": "i8",
    "unsigned long long": "u8",
    "float": "f4",
    "double": "f8",
}
_KERNEL = re.compile(r'extern "C" __global__ void\s+(?:__launch_bounds__\([^)]*\)\s+)?(\w+)\(([^)]*)\)')
_DECLARATION = re.compile(r"(?:const )?([\w ]+?)(\*)? (?:__restrict__ )?(\w+)(?:\[(\d+)\])?")


def _declaration(text):
    """Return (type, is a pointer, name, array length or None)."""
    return _DECLARATION.fullmatch(" ".join(text.split())).groups()


def kernels(source):
    return {name: [_declaration(part) for part in text.split(",")] for name, text in _KERNEL.findall(source)}


def dtype_of(type_name, source):
    if type_name in _SCALARS:
        return np.dtype(_SCALARS[type_name])
    body = re.search(rf"struct {type_name} {{(.*?)}};", re.sub(r"//.*", "", source), re.DOTALL)[1]
    fields = []
    for kind, pointer, name, length in map(_declaration, body.split(";")[:-1]):
        fields.append((name, "u8" if pointer else dtype_of(kind, source), (int(length),) if length else ()))
    return np.dtype(fields, align=True)


def expectations(parameters, source):
    """A `void*` takes a device array of any type."""
    return [
        (name, bool(pointer), None if kind == "void" else dtype_of(kind, source))
        for kind, pointer, name, _ in parameters
    ]


def packed(kernel, expected, arguments):
    """Return each argument as a one-element array holding the bytes that the kernel receives."""
    if len(arguments) != len(expected):
        raise TypeError(f"{kernel} takes {len(expected)} arguments, got {len(arguments)}")
    values = []
    for (name, pointer, dtype), value in zip(expected, arguments, strict=True):
        if isinstance(value, np.ndarray) and value.dtype.kind == "V" and not value.dtype.names:
            value = value.base  # the struct, whose fields `Gpu` hides from CuPy
        on_host = isinstance(value, np.generic | np.ndarray)
        if pointer:
            fits = not on_host and hasattr(value, "flags") and value.flags.c_contiguous
        else:
            fits = on_host and value.size == 1
        if not fits or (dtype is not None and value.dtype != dtype):
            raise TypeError(f"{kernel}: {name} must be {'a device array of ' * pointer}{dtype}, got {value!r}")
        values.append(np.array([value.data.ptr], np.uint64) if pointer else np.array(value).reshape(1))
    return values
