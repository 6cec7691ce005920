import importlib
import sys
from dataclasses import replace
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from detpost.core.candidates import Selection
from detpost.errors import DetpostError
from detpost.postprocessing.cpu.select import select_on_cpu
from tests import graphs


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "benchmarks")
    module = importlib.import_module("gpu")
    for name, value in {"BATCHES": (1, 2), "WARM_UP_ROUNDS": 0, "END_TO_END_IMAGES": 3}.items():
        monkeypatch.setattr(module, name, value)
    return module


@pytest.fixture
def events(emulated_gpu, monkeypatch):
    """CUDA events between which 0.15 ms always pass."""
    runtime = SimpleNamespace(eventCreate=count().__next__, eventElapsedTime=lambda start, end: 0.15 * (end - start))
    runtime.eventRecord = runtime.eventSynchronize = runtime.eventDestroy = lambda *args: None
    monkeypatch.setitem(sys.modules, "cupy.cuda", SimpleNamespace(runtime=runtime))


def test_without_a_gpu_it_says_so(bench, monkeypatch):
    monkeypatch.setattr("detpost.gpu.driver.present", lambda: False)
    with pytest.raises(SystemExit, match="needs an NVIDIA GPU"):
        bench.main([])


@pytest.mark.emulated
def test_with_only_the_cpu_build_it_times_the_kernels_and_skips_the_rest(bench, events, monkeypatch, capsys):
    monkeypatch.setattr("detpost.jobs.doctor.facts.inference_error", lambda gpu: "the CPU build")
    bench.main(["--rounds", "1"])
    out = capsys.readouterr().out
    assert out.startswith("Emulated GPU") and "synthetic" in out and "no working CUDA provider: the CPU build" in out
    assert (
        out.count("150.0 us an image; target 100 us: MISSED") == out.count("75.0 us an image; target 100 us: met") == 2
    )


@pytest.mark.emulated
def test_a_model_is_run_end_to_end(bench, events, tmp_path, capsys):
    bench.main([str(graphs.yolov8_model(tmp_path / "tiny.onnx")), "--rounds", "1"])
    out = capsys.readouterr().out
    assert "outputs of tiny.onnx on 2 images" in out
    for graphs_made in ("none", "1x64x64"):
        assert out.count(f"ran batch 1 on cuda:0, post-processing on cuda:0; graphs: {graphs_made}") == 2


@pytest.mark.parametrize(
    ("batch", "slower", "said"), [(1, 3.1, "3x: met"), (1, 2.9, "3x: MISSED"), (32, 9, "10x: MISSED")]
)
def test_ratio_targets(bench, batch, slower, said):
    assert list(bench.timing_lines(batch, {"detpost": [1, 2], "torchvision": [slower, 2 * slower]}))[1].endswith(said)


def test_results_that_disagree_are_not_timed(bench):
    kept = select_on_cpu(bench.candidates_in(bench.synthetic_output(np.random.default_rng(0))[None]), Selection())
    table = np.column_stack([kept[0].boxes, kept[0].scores[:, 0], kept[0].class_ids[:, 0]])
    results = {"detpost": kept, "copy + NumPy": kept, "torchvision": [table]}
    bench.check_agreement(results)
    with pytest.raises(DetpostError, match="torchvision"):
        bench.check_agreement(results | {"torchvision": [table[1:]]})
    with pytest.raises(DetpostError, match="NumPy"):
        bench.check_agreement(results | {"detpost": [replace(kept[0], boxes=kept[0].boxes + 1)]})
