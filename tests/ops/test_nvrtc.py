import re

import pytest

from detpost.gpu.views import ROWS
from detpost.ops import cuda
from tests.emulator import signatures
from tests.emulator.nvrtc import compile_for

SHARED = f"sizeof(Rows) == {ROWS.itemsize} && THREADS == {cuda.THREADS}"
OWN = {cuda.RANKING: f"sizeof(Rival) == {cuda.RIVAL_BYTES} && NMS_THREADS == {cuda.NMS_THREADS}", cuda.METRICS: "true"}


@pytest.mark.parametrize("arch", ["sm_75", "sm_120"])
@pytest.mark.parametrize("program", OWN, ids=lambda program: program.path)
def test_the_kernels_compile_cleanly_for_real_gpus(program, arch):
    compiled, log = compile_for(f"{program.source()}static_assert({SHARED} && {OWN[program]});", arch)
    assert compiled and "warning" not in log, log
    assert set(re.findall(r"entry function '(\w+)'", log)) == set(signatures.kernels(program.source()))
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", log)) == {"0"}, log
