import re

import pytest

from detpost.detector.cuda import staging
from detpost.post.cuda.structs import JOB, NARROW_PROGRAMS, PROGRAMS
from tests.emulator.nvrtc import compile_for


@pytest.mark.parametrize("arch", ["sm_75", "sm_90", "sm_120"])
@pytest.mark.parametrize("dtype", PROGRAMS, ids=str)
@pytest.mark.parametrize("programs", [PROGRAMS, NARROW_PROGRAMS], ids=["wide", "narrow"])
def test_every_variant_compiles_cleanly_for_real_gpus(programs, dtype, arch):
    compiled, log = compile_for(programs[dtype].source() + f"static_assert(sizeof(Job) == {JOB.itemsize});", arch)
    assert compiled and "warning" not in log, log
    assert sorted(re.findall(rf"entry function '(\w+)' for '{arch}'", log)) == ["gate", "suppress"]
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", log)) == {"0"}, log


@pytest.mark.parametrize("arch", ["sm_75", "sm_90", "sm_120"])
def test_the_preprocessing_kernel_compiles_cleanly(arch):
    sizes = f"sizeof(Source) == {staging.SOURCE.itemsize} && sizeof(Canvas) == {staging.CANVAS.itemsize}"
    compiled, log = compile_for(f"{staging.PROGRAM.source()}static_assert({sizes});", arch)
    assert compiled and "warning" not in log, log
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", log)) == {"0"}, log


def test_an_error_names_the_shipped_file_and_line():
    source = next(iter(PROGRAMS.values())).source().replace("constexpr int GATE_THREADS", "mistake GATE_THREADS")
    compiled, log = compile_for(source, "sm_90")
    assert not compiled
    assert "post/cuda/gate.cuh(4): error" in log
