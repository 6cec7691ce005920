import json
import os
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import helper

import detpost
from detpost.detector import budget, step_down
from detpost.errors import DeviceError, KernelError, ModelError, OutOfMemory, UsageError
from detpost.runtime import session as sessions
from detpost.runtime.memory import Shortage, shortage_in
from detpost.runtime.plan import Plan
from detpost.settings import device_of, parse_bytes
from tests import graphs
from tests.emulator.fake_provider import FakeCudaSession

IMAGES = [np.full((64, 64, 3), level, np.uint8) for level in range(255, 155, -10)]
SCORES = pytest.approx([0.9 * level / 255 for level in range(255, 155, -10)], abs=1e-3)
CUDA_FULL = "CUDA failure 2: out of memory ; GPU=0 ; hostname=box"


@pytest.fixture
def hungry(tmp_path):
    """The brightness model, by way of a real tensor of 3 MiB an image."""
    import onnx

    path = graphs.brightness_model(tmp_path / "hungry.onnx")
    graph = onnx.load(path).graph
    graph.node[0].input[0] = "large"
    constants = {one.name: onnx.numpy_helper.to_array(one) for one in graph.initializer}
    nodes = [helper.make_node("Tile", ["images", "repeats"], ["large"]), *graph.node]
    constants["repeats"] = np.array([1, 1, 8, 8])
    return graphs.save(path, nodes, graph.input, graph.output, constants, {"author": "Ultralytics", "names": "[1,2,3]"})


def steps(detector):
    return detector.describe()["devices"]["steps"]


def actions(detector):
    return [step["action"] for step in steps(detector)]


def best_scores(detector):
    return [found.scores[0] for found in detector.detect(IMAGES)]


def test_the_estimate_steps_down_before_anything_fails(hungry, caplog):
    detector = detpost.Detector(hungry, device="cpu", batch=8, memory_limit="16MiB")
    assert actions(detector) == ["using a tight arena", "using batch 4 instead of 8"]
    assert (
        "low CPU memory: need 24.0 MiB, available 16.0 MiB; using batch 4 instead of 8 (estimated)" in caplog.messages
    )
    assert best_scores(detector) == SCORES


def test_real_failures_step_down_in_mid_run_when_the_estimate_was_wrong(hungry, monkeypatch):
    monkeypatch.setattr(budget, "estimate", lambda *args: budget.Estimate(0, 1, 0, False))
    detector = detpost.Detector(hungry, device="cpu", batch=8, memory_limit="10MiB")
    assert best_scores(detector) == SCORES
    assert actions(detector) == ["using a tight arena", "using batch 4 instead of 8", "using batch 2 instead of 4"]
    assert all(step["basis"].startswith("measured") and step["need"] > step["available"] for step in steps(detector))


def test_threads_that_run_short_together_lose_nothing(hungry, monkeypatch):
    monkeypatch.setattr(budget, "estimate", lambda *args: budget.Estimate(0, 1, 0, False))
    detector = detpost.Detector(hungry, device="cpu", batch=4, workers=3, memory_limit="5MiB")
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(best_scores, [detector] * 3)) == [SCORES] * 3


def test_the_estimate_alone_refuses_nothing(hungry, monkeypatch):
    monkeypatch.setattr(budget, "estimate", lambda *args: budget.Estimate(2**40, 0, 0, True))
    assert best_scores(detpost.Detector(hungry, device="cpu", memory_limit="64MiB")) == SCORES


def test_when_nothing_fits_the_figures_and_a_cure_are_given(cli, hungry, write_image, tmp_path):
    done = cli(write_image(), "-m", hungry, "--device", "cpu", "--memory-limit", "1MiB")
    assert done.status == 2 and "need 3.0 MiB, available 1.0 MiB" in done.err and "higher --memory-limit" in done.err
    assert not (tmp_path / "runs").exists()


def fail_on_gpu(monkeypatch, text, kind=RuntimeError):
    """Make every run of a "CUDA" session fail, and return the sessions that were opened."""
    opened, real = [], sessions._open_on_cuda

    class Failing:
        def __init__(self, *args):
            assert not any(earlier() for earlier in opened), "the failed attempt was not released"
            opened.append(weakref.ref(self))
            self._real = real(*args)

        def __getattr__(self, name):
            if name.startswith("run"):
                raise kind(text)
            return getattr(self._real, name)

    monkeypatch.setattr(sessions, "_open_on_cuda", Failing)
    return opened


@pytest.mark.emulated
def test_the_whole_ladder_ends_on_the_cpu_for_auto_only(emulated_gpu, hungry, monkeypatch):
    detpost.Detector(hungry, device="cpu")
    fail_on_gpu(monkeypatch, CUDA_FULL)
    detector = detpost.Detector(hungry, batch=4)
    assert actions(detector) == [
        "using a tight arena",
        "using batch 2 instead of 4",
        "using batch 1 instead of 2",
        "using cuDNN's low-workspace algorithms",
        "running on the CPU",
    ]
    assert best_scores(detector) == SCORES and detector.describe()["devices"]["post_device"] == "cpu"
    with pytest.raises(OutOfMemory, match=r"GPU memory .* available 7\.0 GiB .* --device cpu"):
        detpost.Detector(hungry, device="cuda")


@pytest.mark.emulated
def test_another_error_is_not_retried(emulated_gpu, hungry, monkeypatch):
    opened = fail_on_gpu(monkeypatch, "Reshape node: the shapes do not match")
    with pytest.raises(ModelError, match="do not match"):
        detpost.Detector(hungry)
    assert len(opened) == 1


MIB = 2**20
NEED = budget.Estimate(weights=10 * MIB, activations=20 * MIB, own=30 * MIB, complete=True)


@pytest.mark.parametrize(
    ("limit", "free", "total", "expected"),
    [
        (None, 200, 200, None),
        (None, 100, 100, "need 60.0 MiB, available 50.0 MiB"),
        (None, 40, 200, "need 60.0 MiB, available 40.0 MiB"),
        (70, 100, 100, None),
        (25, 100, 100, "need 60.0 MiB, available 25.0 MiB"),
        (90, 55, 100, "need 60.0 MiB, available 55.0 MiB"),
    ],
)
def test_an_estimate_is_held_against_what_really_bounds_it(limit, free, total, expected):
    shortfall = step_down.foreseen_shortfall(
        NEED, Plan(device_of(0), device_of(0), limit=limit and limit * MIB), (free * MIB, total * MIB)
    )
    assert (shortfall and shortfall.figures) == expected


@pytest.mark.parametrize(
    ("shortage", "free_then", "free_now", "expected"),
    [
        (Shortage(None, 50 * MIB), 20, 100, ("GPU", "need 130 MiB, available 100 MiB", "measured")),
        (Shortage(None, 2 * MIB), 1, 40, ("GPU", "need 60.0 MiB, available 40.0 MiB", "estimated")),
        (Shortage(None, 2 * MIB), 100, 100, ("GPU", "need more than 100 MiB, available 100 MiB", "an allocation of 2")),
        (Shortage("GPU"), 90, 100, ("GPU", "need unknown, available 100 MiB", "an allocation of unknown size")),
        (Shortage("CPU"), 90, 100, ("CPU", "need unknown", "an allocation of unknown size")),
    ],
)
def test_the_need_after_a_failure_is_never_less_than_was_available(shortage, free_then, free_now, expected):
    found = step_down.failed_shortfall(
        shortage, NEED, Plan(device_of(0), device_of(0)), free_then * MIB, free_now * MIB
    )
    assert all(map(str.startswith, (found.memory, found.figures, found.basis), expected)), found


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("status", "raised", "said"),
    [
        ("EXECUTION_FAILED", DeviceError, "cuDNN failed with CUDNN_STATUS_EXECUTION_FAILED"),
        ("INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", OutOfMemory, "not enough GPU memory"),
        ("INTERNAL_ERROR_HOST_ALLOCATION_FAILED", OutOfMemory, "not enough CPU memory"),
    ],
)
def test_a_cudnn_failure_is_memory_only_if_its_status_says_so(emulated_gpu, hungry, monkeypatch, status, raised, said):
    def fail(*arguments):
        os.write(2, f"[E:onnxruntime:Default] execute failed with message: , and code: CUDNN_STATUS_{status}".encode())
        raise RuntimeError("CUDNN_FE failure 11: CUDNN_BACKEND_API_FAILED ; GPU=0")

    monkeypatch.setattr(FakeCudaSession, "run", fail)
    with pytest.raises(raised, match=said):
        detpost.Detector(hungry, device="cuda")


@pytest.mark.emulated
def test_a_failed_self_test_moves_post_processing_to_the_cpu(emulated_gpu, hungry, monkeypatch, caplog):
    def differ(gpu):
        raise KernelError("the kernels differ")

    monkeypatch.setattr("detpost.detector.cuda.selftest.check_kernels", differ)
    devices = detpost.Detector(hungry, device="cuda").describe()["devices"]
    assert (devices["device"], devices["post_device"]) == ("cuda:0", "cpu")
    assert "post-processing on the CPU: the kernels differ" in caplog.messages
    with pytest.raises(KernelError):
        detpost.Detector(hungry, post_device="cuda")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Available memory of 10 is smaller than requested bytes of 30", Shortage(None, 30, 10)),
        ("Failed to allocate memory for requested buffer of size 77", Shortage(None, 77)),
        ("Out of memory allocating 1,000,000 bytes (allocated so far: 5,000 bytes).", Shortage("GPU", 10**6)),
        ("cudaErrorMemoryAllocation: out of memory", Shortage("GPU")),
        (CUDA_FULL, Shortage("GPU")),
        ("CUBLAS failure 3: the resource allocation failed", Shortage("GPU")),
        ("CUDNN failure 4004: any words", Shortage("GPU")),
        ("CUDNN failure 4003: any words", Shortage("CPU")),
        ("std::bad_alloc", Shortage("CPU")),
        ("CUDNN_FE failure 11: CUDNN_BACKEND_API_FAILED", None),
        ("CUDA failure 209: no kernel image is available", None),
        ("CUDA failure 700: an illegal memory access was encountered", None),
        ("CUDNN failure 2000: CUDNN_STATUS_BAD_PARAM", None),
    ],
)
def test_out_of_memory_texts(text, expected):
    assert shortage_in(RuntimeError(text)) == expected


def test_the_plan_reaches_the_cuda_provider():
    assert sessions.cuda_options(
        Plan(device_of(1), tf32=False, limit=6000, reserved=1000, tight=True, low_workspace=True), 9
    ) == {
        "device_id": 1,
        "use_tf32": 0,
        "user_compute_stream": "9",
        "gpu_mem_limit": 5000,
        "arena_extend_strategy": "kSameAsRequested",
        "cudnn_conv_algo_search": "DEFAULT",
        "cudnn_conv_use_max_workspace": 0,
    }


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("resize", "search"), [("letterbox", None), ("rectangular", "HEURISTIC"), ("shortest-edge", "HEURISTIC")]
)
def test_sizes_that_follow_the_image_get_the_fast_heuristic(emulated_gpu, tmp_path, resize, search):
    path = graphs.yolov8_model(tmp_path / "m.onnx", shape=(1, 3, "height", "width"))
    session = detpost.Detector(path, device="cuda", resize=resize).deployment.engine.session
    assert sessions.cuda_options(session.plan, None).get("cudnn_conv_algo_search") == search


@pytest.mark.emulated
@pytest.mark.parametrize(("integrated", "host_gib", "free_gib"), [(0, 7.5, 7), (1, 7.5, 7.5), (1, 6, 7), (1, 9, 8)])
def test_the_page_cache_is_free_where_memory_is_shared(
    fake_cupy, tmp_path, monkeypatch, integrated, host_gib, free_gib
):
    (tmp_path / "meminfo").write_text(f"MemFree:  1024 kB\nMemAvailable:   {int(host_gib * 2**20)} kB\n")
    monkeypatch.setattr("detpost.gpu.driver._MEMINFO", tmp_path / "meminfo")
    fake_cupy.integrated = integrated
    assert budget.gpu_memory(0) == (free_gib * 2**30, 8 * 2**30)


def test_a_reload_finds_the_model_after_a_change_of_directory(hungry, monkeypatch):
    monkeypatch.setattr(budget, "estimate", lambda *args: budget.Estimate(0, 1, 0, False))
    monkeypatch.chdir(hungry.parent)
    detector = detpost.Detector(hungry.name, device="cpu", batch=8, memory_limit="10MiB")
    monkeypatch.chdir(hungry.parent.parent)
    assert best_scores(detector) == SCORES and actions(detector)


def test_sizes():
    assert [parse_bytes(size) for size in ("512MiB", "1.5 G", "2GB", 4096)] == [2**29, 3 * 2**29, 2 * 10**9, 4096]
    for size in ("512", "lots", "-1GiB"):
        with pytest.raises(UsageError, match="such as 512MiB"):
            parse_bytes(size)


def test_a_real_model_steps_down_and_finds_the_same_boxes(cli, corpus, tmp_path):
    job = [*sorted((corpus / "photos").iterdir()), "-m", corpus / "models/yolov8n-fp32-dynamic.onnx", "--device", "cpu"]
    tight = cli(*job, "--batch", 8, "--memory-limit", "128MiB", "-o", "tight", "--no-images")
    assert (tight.status, tight.out) == (0, cli(*job, "--no-images").out)
    devices = json.loads((tmp_path / "tight" / "run.json").read_text())["devices"]
    assert devices["batch"] == 4 and devices["steps"][-1]["message"] in tight.err
    assert cli(*job, "--memory-limit", "1MiB").status == 2


@pytest.mark.emulated
def test_the_limit_covers_detposts_own_buffers_too(emulated_gpu, hungry):
    deployment = detpost.Detector(hungry, device="cuda", memory_limit="64MiB").deployment
    assert deployment.plan.reserved == deployment.estimate().own > 8 * 3 * 64 * 64 * 4
