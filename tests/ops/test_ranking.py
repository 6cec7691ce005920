import subprocess
import sys

import numpy as np
import pytest

from detpost import ops
from detpost.errors import UsageError
from detpost.gpu.device import Gpu
from detpost.ops import cuda
from tests.ops.reference import TYPES, awkward, check_argmax, check_nms, check_top_k, scattered


@pytest.mark.parametrize("dtype", TYPES)
def test_every_type_is_ordered_exactly(side, dtype):
    x = awkward((4, 33, 3), dtype)
    for axis in (0, 1, 2, -1, -3):
        check_argmax(side, x, axis)
        check_argmax(side, x.transpose(2, 0, 1)[:, ::2], axis)
    for k in (0, 1, 5, 33):
        check_top_k(side, x.transpose(0, 2, 1)[:2], k)


def test_argmax_skips_nan(side):
    x = np.float32([[np.nan, np.nan, np.nan], [np.nan, -np.inf, -np.inf], [1, np.nan, 1], [-0.0, 0, np.nan]])
    assert side.get(ops.argmax(side.put(x), 1)).tolist() == [0, 1, 0, 0]


@pytest.mark.parametrize(("shape", "axis"), [((20001,), 0), ((3, 2100), 1), ((700, 40), 0), ((0, 5), 1), ((1,), 0)])
def test_argmax_of_long_and_short_axes(side, shape, axis):
    check_argmax(side, np.random.default_rng(0).normal(size=shape).round(1), axis)
    check_argmax(side, np.full(shape, np.nan, np.float16), axis)
    check_argmax(side, np.arange(np.prod(shape)).reshape(shape), axis)


def test_reversed_views_and_many_axes(on_gpu):
    x = awkward((6, 40), "f4")
    found = ops.top_k(on_gpu.put(x)[::-1, ::-3], 4)[1]
    np.testing.assert_array_equal(on_gpu.get(found), ops.top_k(x[::-1, ::-3], 4)[1])
    check_argmax(on_gpu, awkward((2,) * 10, "i4").T, 4)


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("shape", "busy", "dtype"), [((640, 32), 2**16, "u1"), ((9000,), 2**16, "u2"), ((140_000,), 64, "u4")]
)
def test_partial_indices_are_narrow_and_can_be_done_without(emulated, monkeypatch, caplog, shape, busy, dtype):
    x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    on_gpu, refused, empty, calls = emulated.put(x), [], Gpu.empty, emulated.gpu.calls
    monkeypatch.setattr(cuda, "_BUSY_THREADS", busy)
    assert (emulated.get(ops.argmax(on_gpu, 0)) == len(x) - 1).all() and calls["launch"] == 2

    def only_results(gpu, shape, dtype):
        if dtype != np.int64:
            refused.append(dtype)
            raise MemoryError
        return empty(gpu, shape, dtype)

    monkeypatch.setattr(Gpu, "empty", only_results)
    cuda._warn_of_low_memory.cache_clear()
    assert (emulated.get(ops.argmax(on_gpu, 0)) == len(x) - 1).all() and calls["launch"] == 3
    assert refused == [np.dtype(dtype)] and "argmax runs without its workspace" in caplog.text


@pytest.mark.parametrize(
    ("shape", "dtype", "k"), [((2, 2500), "f4", 2500), ((5000,), "u4", 3), ((0, 4), "f4", 2), ((3, 0), "f4", 0)]
)
def test_top_k_of_long_and_empty_rows(side, shape, dtype, k):
    check_top_k(side, awkward(shape, dtype), k)
    check_top_k(side, np.random.default_rng(0).uniform(0, 1e6, shape).astype(dtype), k)


@pytest.mark.parametrize("count", [0, 1, 31, 32, 33, 65, 2300])
def test_nms_is_greedy(side, count):
    boxes, scores, class_ids = scattered(count)
    check_nms(side, boxes, scores, 0.25, class_ids)
    check_nms(side, np.asfortranarray(boxes, np.float16), scores.astype(np.float64), 0)


@pytest.mark.parametrize(("iou", "kept"), [(0.5, list(range(70))), (0.49, list(range(0, 70, 2)))])
def test_a_suppressed_box_suppresses_nothing_and_the_threshold_is_strict(side, iou, kept):
    chain = np.array([[i, 0, i + 3, 1] for i in range(70)])
    assert side.get(ops.nms(side.put(chain), side.put(np.ones(70)), iou)).tolist() == kept


def test_lists_are_numpy():
    assert ops.argmax([1, 3, 3], 0) == 1
    assert ops.top_k([1, 3, 2], 2)[0].tolist() == [3, 2]
    assert ops.nms([], [], 0.5, []).tolist() == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.argmax(np.ones((2, 0)), 1), r"along axis 1, found \(2, 0\)"),
        (lambda: ops.argmax([1], -2), r"axis -2, found \(1,\)"),
        (lambda: ops.argmax([1j], 0), "found complex128"),
        (lambda: ops.argmax([[1], [1, 2]], 0), "expected x as"),
        (lambda: ops.top_k([1, 2], 3), r"\(\.\.\., 3 or more\).*found \(2,\)"),
        (lambda: ops.top_k([1, 2], 1.5), "whole number from 0, found 1.5"),
        (lambda: ops.nms(np.ones((2, 5)), [1, 1], 0.5), r"\(N, 4\), found \(2, 5\)"),
        (lambda: ops.nms(np.ones((2, 4)), [1], 0.5), r"scores of shape \(2,\).*found \(1,\)"),
        (lambda: ops.nms(np.ones((2, 4)), [1, 1], 0.5, [1]), r"class_ids of shape \(2,\).*found \(1,\)"),
        (lambda: ops.nms(np.ones((1, 4)), [1], 45), "from 0 to 1, found 45"),
    ],
)
def test_errors_say_what_was_expected_and_found(call, message):
    with pytest.raises(UsageError, match=message):
        call()


def test_the_post_processors_import_loads_no_other_operation():
    code = "import sys, detpost.ops.cpu_nms; print([name for name in sys.modules if name.startswith('detpost.ops.')])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "['detpost.ops.cpu_nms']\n"
