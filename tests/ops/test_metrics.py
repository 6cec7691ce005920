import numpy as np
import pytest

from detpost import ops
from detpost.errors import UsageError
from tests.ops.reference import TYPES, awkward, check_accuracy, check_counts, check_quantile_loss, pinball


@pytest.mark.parametrize("dtype", TYPES)
def test_accuracy_agrees_with_top_k(side, dtype):
    labels = np.random.default_rng(0).integers(-1, 21, (3, 15))
    for k in (1, 5, 19, 99):
        check_accuracy(side, awkward((3, 20, 15), dtype).transpose(0, 2, 1), labels, k)
    labels = np.maximum(awkward(30, dtype, 1), np.zeros(30, dtype))  # a GPU reads a subnormal label as 0
    check_accuracy(side, awkward((30, 3), "f4"), labels, 2)


@pytest.mark.parametrize("shape", [(0, 5), (4, 0), (5,)])
def test_accuracy_of_little_or_nothing(side, shape):
    check_accuracy(side, np.ones(shape), np.zeros(shape[:-1], int), 1)


@pytest.mark.parametrize("dtype", TYPES)
def test_counts_of_every_type(side, dtype):
    check_counts(side, awkward((30, 23), dtype), awkward((23, 30), dtype, 1).T)
    check_counts(side, awkward((9, 23), "f4"), awkward((9, 46), "i1", 1)[:, ::2], awkward((9, 23), dtype, 2))
    for shape in (), (0, 3):
        check_counts(side, np.ones(shape, dtype), np.ones(shape, dtype))


def test_counts_add_up_over_batches_and_devices(side):
    counter = ops.PrecisionRecall()
    assert (counter.result().precision, counter.result().recall) == (0, 0)
    for _ in range(2):
        counter.update(side.put(np.float32([0, -1, 2, -3, 5])), side.put(np.int8([1, 2, 0, -1, 0])))
        counter.update([-1, 1], [1, 1], ignore=[False, True])
        found = counter.result()
    assert found == ops.Counts(2, 6, 2, 6)
    assert (found.precision, found.recall) == (1 / 3, 1 / 3)


def test_counts_go_past_32_bits(on_gpu):
    counter, ones = ops.PrecisionRecall(), on_gpu.put(np.ones(5))
    counter.update(ones, ones)
    counter.result()
    ((gpu, counts),) = counter._on_gpus.values()
    gpu.upload(counts, np.full(4, 2**32 - 1, np.uint64))
    counter.update(ones, ones)
    assert counter.result().positives_total == 2**32 + 4


@pytest.mark.emulated
def test_an_update_is_one_launch_and_the_result_one_copy(emulated):
    counter, x, calls = ops.PrecisionRecall(), emulated.put(np.ones((8, 9)).T), emulated.gpu.calls
    calls.clear()
    for _ in range(3):
        counter.update(x, x, x)
    assert calls == {"allocate": 1, "launch": 3, "launch on the caller's stream": 3}
    calls.clear()
    counter.result()
    assert calls == {"download": 1, "wait": 1}


@pytest.mark.emulated
def test_work_stays_on_the_callers_stream_and_only_nms_waits(emulated):
    x, calls = emulated.put(np.ones((4, 4), np.float32)), emulated.gpu.calls
    calls.clear()
    ops.argmax(x, 0), ops.top_k(x, 2), ops.accuracy(x, x[0]), ops.quantile_loss(x, x[0], x[0])
    assert calls["download"] == calls["wait"] == 0
    ops.nms(x, x[0], 0.5)
    assert calls["download"] == calls["wait"] == 1
    assert calls["launch"] == calls["launch on the caller's stream"] == 7


@pytest.mark.parametrize(("dtype", "result"), [("f2", "f4"), ("f4", "f4"), ("f8", "f8"), ("u1", "f4"), ("i8", "f8")])
@pytest.mark.parametrize("shape", [(), (50, 43)])
def test_quantile_loss(side, dtype, result, shape):
    rng = np.random.default_rng(0)
    predicted, target = rng.integers(1, 9, (3, *shape)).astype(dtype), np.asarray(rng.integers(1, 9, shape), dtype)
    check_quantile_loss(side, np.moveaxis(predicted, 0, -1), target, [0.1, 0.5, 1])
    assert ops.quantile_loss(side.put(target[..., None]), side.put(target), [0.5]).loss.dtype == result


def test_the_gradient_is_the_slope_of_the_loss(side):
    rng, quantiles = np.random.default_rng(0), [0.1, 0.7]
    predicted, target, step = rng.normal(size=(9, 2)), rng.normal(size=9), rng.normal(size=(9, 2)) * 1e-6
    found = ops.quantile_loss(side.put(predicted), side.put(target), side.put(np.array(quantiles)))
    rise = sum(pinball(predicted + step, target, quantiles)) / 9 - side.get(found.loss)
    assert (side.get(found.gradient) * step).sum() == pytest.approx(rise, rel=1e-6)


@pytest.mark.parametrize(
    ("predicted", "target", "loss", "risk", "gradient"),
    [
        ([[0, 2]], [0], 1, [0, np.inf], [[0, 0.5]]),
        ([], [], 0, [0, 0], []),
        ([[1, np.nan]], [1], np.nan, [0, np.nan], [[0, np.nan]]),
    ],
)
def test_zero_targets_no_samples_and_nan(side, predicted, target, loss, risk, gradient):
    found = ops.quantile_loss(side.put(np.reshape(predicted, (-1, 2))), side.put(np.array(target)), [0.1, 0.5])
    np.testing.assert_equal([side.get(a).tolist() for a in vars(found).values()], [loss, risk, gradient])


def test_on_a_gpu_a_wrong_quantile_is_nan_and_devices_do_not_mix(on_gpu):
    x = on_gpu.put(np.full((1, 1), 90.0))
    assert np.isnan(on_gpu.get(ops.quantile_loss(x, x[0], x[0]).loss))
    with pytest.raises(UsageError, match="scores on GPU 0, labels on the host"):
        ops.accuracy(x, [0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.accuracy(np.ones((2, 3)), [1]), r"labels of shape \(2,\).*found \(1,\)"),
        (lambda: ops.accuracy([[1]], [0], 0), "from 1, found 0"),
        (lambda: ops.PrecisionRecall().update([1, 2], [[1], [2]]), r"labels of shape \(2,\).*found \(2, 1\)"),
        (lambda: ops.PrecisionRecall().update([1], [1], [1, 0]), r"ignore of shape \(1,\).*found \(2,\)"),
        (lambda: ops.quantile_loss([[1, 2]], [1], [0.5]), r"predicted of shape \(1, 1\).*found \(1, 2\)"),
        (lambda: ops.quantile_loss([[1]], [1], [90]), r"from 0 to 1, found \[90\]"),
        (lambda: ops.quantile_loss([[1]], [1], 0.5), r"\(Q,\).*found \(\)"),
    ],
)
def test_errors_say_what_was_expected_and_found(call, message):
    with pytest.raises(UsageError, match=message):
        call()
