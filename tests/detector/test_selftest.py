import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import detpost
from detpost.detector.cuda import selftest
from detpost.errors import DeviceError, KernelError
from detpost.gpu.kernels import Program
from detpost.postprocessing.cpu.select import select_on_cpu
from detpost.postprocessing.cuda.select import CudaSelector
from tests.detector.test_shapes import shaped_model


def test_the_kernels_pass(gpu):
    selftest.check_kernels(gpu)


def test_every_case_keeps_boxes_and_drops_others():
    for name, candidates, selection in selftest._cases():
        for kept in select_on_cpu(candidates, selection):
            assert 5 < len(kept.boxes) < candidates.scores.shape[1], name


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda kept: replace(kept, boxes=kept.boxes[1:]), "39 boxes, on the CPU 40"),
        (lambda kept: replace(kept, boxes=np.nextafter(kept.boxes, np.float32(1e9))), "in boxes"),
        (lambda kept: replace(kept, scores=kept.scores * np.nan), "nan in scores"),
        (lambda kept: replace(kept, class_ids=kept.class_ids + 1), "in class_ids"),
        (lambda kept: replace(kept, invalid=0), "0 in invalid, on the CPU 1"),
    ],
)
def test_a_wrong_result_is_named_and_never_remembered(emulator, monkeypatch, spoil, said):
    select = CudaSelector.select
    monkeypatch.setattr(CudaSelector, "select", lambda *args: [spoil(kept) for kept in select(*args)])
    for _ in range(2):
        with pytest.raises(KernelError, match=f"Emulated GPU .float32 scores: image 0 .*{said}"):
            selftest.ensure_checked(emulator)


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("error", "raised"),
    [
        (RuntimeError("cudaErrorIllegalAddress"), KernelError),
        (DeviceError("cannot be compiled"), KernelError),
        (MemoryError("Out of memory allocating 512 bytes"), MemoryError),
        (RuntimeError("cudaErrorMemoryAllocation: out of memory"), RuntimeError),
    ],
)
def test_a_crash_blames_the_kernels_unless_memory_ran_out(emulator, monkeypatch, error, raised):
    def launch(*args):
        raise error

    monkeypatch.setattr(emulator, "launch", launch)
    with pytest.raises(raised, match=str(error)):
        selftest.check_kernels(emulator)


def test_a_pass_holds_until_gpu_kernels_or_cupy_change(monkeypatch):
    checks, gpu = [], SimpleNamespace(name="one GPU")
    monkeypatch.setattr(selftest, "check_kernels", checks.append)
    changes = [
        lambda: None,
        lambda: setattr(gpu, "name", "another GPU"),
        lambda: monkeypatch.setattr(Program, "source", lambda self: "edited"),
        lambda: monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(__version__="99")),
    ]
    for count, change in enumerate(changes, 1):
        change()
        selftest.ensure_checked(gpu)
        selftest.ensure_checked(gpu)
        assert len(checks) == count


def test_the_cases_reach_every_variant_of_the_kernels(gpu, monkeypatch):
    programs, launch = set(), gpu.launch
    monkeypatch.setattr(gpu, "launch", lambda program, *rest: (programs.add(program), launch(program, *rest)))
    selftest.check_kernels(gpu)
    assert programs >= {selftest.program_for(dtype, size, False) for dtype in selftest.SCORE_TYPES for size in (2, 4)}


def test_the_operations_pass_and_a_wrong_integer_result_is_named(gpu, monkeypatch):
    selftest.check_operations(gpu)
    monkeypatch.setattr(selftest.cpu, "argmax", lambda x, axis: x.argmax(axis) + (x.dtype == np.int16))
    with pytest.raises(KernelError, match="argmax of int16"):
        selftest.check_operations(gpu)


@pytest.mark.emulated
@pytest.mark.parametrize("offset", [2, np.nan])
def test_wrong_preprocessing_is_named(emulator, monkeypatch, offset):
    value_tables = selftest.staging.value_tables
    monkeypatch.setattr(selftest.staging, "value_tables", lambda *arguments: value_tables(*arguments) + offset)
    with pytest.raises(KernelError, match="preprocessing: a pixel is off"):
        selftest.check_kernels(emulator)


@pytest.mark.emulated
def test_a_model_with_masks_is_not_left_to_a_wrong_tracer(emulated_gpu, tmp_path, monkeypatch):
    trace = selftest.masks.CudaTracer.__call__
    monkeypatch.setattr(selftest.masks.CudaTracer, "__call__", lambda *args: [edges + 1 for edges in trace(*args)])
    devices = detpost.Detector(shaped_model(tmp_path / "m.onnx", "segment"), device="cuda").describe()["devices"]
    assert devices["post_device"] == "cpu" and "float32 masks" in devices["steps"][0]["reason"]
