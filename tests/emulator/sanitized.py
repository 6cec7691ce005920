"""Runs the kernels over a sanitizer's build. That needs its own process, with the runtime preloaded."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from detpost.core.candidates import Selection
from detpost.gpu.kernels import Program
from detpost.ops import cuda
from detpost.postprocessing.cuda.masks import CudaTracer
from detpost.postprocessing.cuda.select import CudaSelector
from detpost.postprocessing.shapes import with_shapes
from tests import reference
from tests.cases import random_case
from tests.emulator import build, inputs
from tests.emulator.crowds import crowd
from tests.emulator.fake_cupy import FakeCupy, open_emulated
from tests.emulator.transfer import on_device
from tests.ops.reference import Side, check_every_kernel
from tests.shaped import PLACEMENTS, shaped_case

_RUNTIMES = {"address": "libasan.so", "thread": "libtsan.so"}


def run(sanitizer, *replacement):
    """Return the finished process. A replacement (old text, new text) plants a fault in the kernels."""
    runtime = subprocess.check_output(["g++", f"-print-file-name={_RUNTIMES[sanitizer]}"], text=True).strip()
    if not Path(runtime).is_absolute():
        pytest.skip(f"g++ has no {runtime}")
    settings = {
        "LD_PRELOAD": runtime,
        "ASAN_OPTIONS": "detect_leaks=0",
        "TSAN_OPTIONS": "halt_on_error=1",
        "OPENBLAS_NUM_THREADS": "1",
    }
    command = [sys.executable, "-m", __name__, sanitizer, *replacement]
    root = Path(build.__file__).parents[2]
    return subprocess.run(command, env=os.environ | settings, cwd=root, capture_output=True, text=True, timeout=300)


def _cases(sanitizer):
    yield crowd(150, batch=2), Selection(iou=0.6)
    yield crowd(400), Selection(iou=0.2, max_det=100, multi_label=True, classes=(0, 1, 2))
    yield replace(crowd(1100, tied=True), nms=False), Selection(max_det=1050, top_k=1)
    for seed in range(60 if sanitizer == "address" else 12):
        candidates, selection = random_case(seed)
        if sanitizer == "address" or candidates.scores.dtype == np.float32:  # the variants synchronise alike
            yield candidates, selection


def _main(sanitizer, *replacement):
    del os.environ["LD_PRELOAD"]  # not for g++
    if replacement:
        source = Program.source
        Program.source = lambda program: source(program).replace(*replacement)
    gpu = open_emulated(FakeCupy(sanitizer))
    for candidates, selection in _cases(sanitizer):
        # A new selector has buffers without room to spare.
        kept = CudaSelector(gpu).select(on_device(gpu, candidates), selection)
        reference.assert_same(kept, reference.select(candidates, selection))
    for kind in ("masks", "rotated"):
        candidates, selection = shaped_case(kind, 1, rows=80)
        there = on_device(gpu, candidates)
        assert with_shapes(there, CudaSelector(gpu).select(there, selection), PLACEMENTS, "input", CudaTracer(gpu))
    for form in inputs.FORMS:
        inputs.check(gpu, *form)
    # Images of the largest size fill their slot to the last byte.
    inputs.check(gpu, *inputs.FORMS[0], sizes=[(120, 24)])
    cuda._opened = lambda index: gpu
    check_every_kernel(Side(gpu))
    print("launches:", gpu.calls["launch"])


if __name__ == "__main__":
    _main(*sys.argv[1:])
