import re
from itertools import cycle, product

import numpy as np
import pytest

from detpost.detector.cuda import staging
from detpost.postprocessing.cuda import masks
from detpost.postprocessing.cuda.structs import JOB, SCORE_TYPES, program_for
from detpost.postprocessing.windows import WINDOW
from tests.emulator.nvrtc import compile_for


# Compiling takes seconds, so the variants take turns at the architectures.
@pytest.mark.parametrize(
    ("index_size", "dtype", "arch"),
    [(*variant, arch) for variant, arch in zip(product([4, 2], SCORE_TYPES), cycle(["sm_75", "sm_90", "sm_120"]))],
    ids=str,
)
def test_every_variant_compiles_cleanly_for_real_gpus(index_size, dtype, arch):
    source = program_for(dtype, index_size, False).source()
    compiled, log = compile_for(source + f"static_assert(sizeof(Job) == {JOB.itemsize});", arch)
    assert compiled and "warning" not in log, log
    assert sorted(re.findall(rf"entry function '(\w+)' for '{arch}'", log)) == ["gate", "suppress"]
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", log)) == {"0"}, log


@pytest.mark.parametrize("arch", ["sm_75", "sm_90", "sm_120"])
def test_the_preprocessing_kernel_compiles_cleanly(arch):
    sizes = f"sizeof(Source) == {staging.SOURCE.itemsize} && sizeof(Canvas) == {staging.CANVAS.itemsize}"
    compiled, log = compile_for(f"{staging.PROGRAM.source()}static_assert({sizes});", arch)
    assert compiled and "warning" not in log, log
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", log)) == {"0"}, log


@pytest.mark.parametrize("arch", ["sm_75", "sm_120"])
def test_the_kernels_for_shapes_compile_cleanly(arch):
    sizes = f"sizeof(Window) == {WINDOW.itemsize} && sizeof(Tracing) == {masks.TRACING.itemsize}"
    sizes += f" && TRACE_THREADS == {masks.THREADS} && PLACE_BITS == {masks.PLACE_BITS}"
    for source in program_for(np.dtype("f4"), 2, True).source(), f"{masks.PROGRAM.source()}static_assert({sizes});":
        compiled, log = compile_for(source, arch)
        assert compiled and "warning" not in log, log
        assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}, log


def test_an_error_names_the_shipped_file_and_line():
    source = (
        program_for(np.dtype("f4"), 4, False).source().replace("constexpr int GATE_THREADS", "mistake GATE_THREADS")
    )
    compiled, log = compile_for(source, "sm_90")
    assert not compiled
    assert "postprocessing/cuda/gate.cuh(4): error" in log
