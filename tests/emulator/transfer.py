"""Moves test data to and from a `Gpu`."""

from dataclasses import replace

import numpy as np

from detpost.postprocessing.cuda.structs import VIEWS


def to_device(gpu, array):
    """Copy an array, keeping the order of its axes in memory and leaving gaps between rows if it has any."""
    order = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
    laid_out = array.transpose(order)
    gap = 0 if laid_out.flags.c_contiguous else 1
    host = np.ones((*laid_out.shape[:-1], gap + laid_out.shape[-1]), array.dtype)
    host[..., gap:] = laid_out
    memory = gpu.empty(host.shape, host.dtype)
    gpu.upload(memory, host)
    gpu.wait()
    return memory[..., gap:].transpose(*np.argsort(order).tolist())


def to_host(gpu, array):
    packed, host = gpu.empty(array.shape, array.dtype), gpu.pinned(array.shape, array.dtype)
    gpu.copy(packed, array)
    gpu.download(host, packed)
    gpu.wait()
    return host.copy()


def on_device(gpu, candidates):
    arrays = {name: getattr(candidates, name) for name in (*VIEWS, "prototypes")}
    return replace(candidates, **{name: to_device(gpu, array) for name, array in arrays.items() if array is not None})
