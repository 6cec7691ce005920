"""Slow, obvious forms of the operations, and checks of `detpost.ops` against them on either device."""

from dataclasses import astuple

import numpy as np

from detpost import ops
from tests.emulator.transfer import to_device

TYPES = ["f4", "f2", "f8", "i8", "i4", "i2", "i1", "u8", "u4", "u2", "u1", "?"]


class Side:
    """Moves arrays to where the operations run: a `Gpu`, or the host if there is none."""

    def __init__(self, gpu=None):
        self.gpu = gpu

    def put(self, array):
        if array is None:
            return None
        if not self.gpu:
            array = array.view()
            array.flags.writeable = False
            return array
        if array.ndim and array.size:
            return to_device(self.gpu, array)
        memory = self.gpu.empty(array.shape, array.dtype)
        self.gpu.upload(memory, array.copy())
        self.gpu.wait()
        return memory

    def get(self, array):
        assert isinstance(array, np.ndarray | np.generic) == (self.gpu is None)
        return self.gpu.on_current_stream().fetch(array) if self.gpu else np.asarray(array)


def awkward(shape, dtype, seed=0):
    """Many ties, the ends of the type, and neighbours that a narrower type would merge."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        info = np.finfo(dtype)
        pool = [np.nan, -np.nan, -np.inf, np.inf, -0.0, 0, 1, 1 + info.eps, -2, -info.smallest_subnormal, info.max]
    elif dtype.kind == "b":
        pool = [False, True]
    else:
        info = np.iinfo(dtype)
        pool = [info.min, info.min + 1, 0, 1, 2, info.max - 1, info.max]
    return np.random.default_rng(seed).choice(np.array(pool, dtype), shape)


def best_first(row):
    row = row.tolist()
    return sorted(range(len(row)), key=lambda i: (row[i] != row[i], -row[i] if row[i] == row[i] else 0, i))


def check_argmax(side, x, axis):
    moved = np.moveaxis(x, axis, -1)
    expected = np.array([best_first(row)[0] for row in moved.reshape(-1, x.shape[axis])], np.int64)
    found = side.get(ops.argmax(side.put(x), axis))
    np.testing.assert_array_equal(found, expected.reshape(moved.shape[:-1]), strict=True)


def check_top_k(side, x, k):
    expected = np.array([best_first(x[i])[:k] for i in np.ndindex(x.shape[:-1])], np.int64).reshape(*x.shape[:-1], k)
    values, indices = map(side.get, ops.top_k(side.put(x), k))
    np.testing.assert_array_equal(indices, expected, strict=True)
    np.testing.assert_array_equal(values, np.take_along_axis(x, expected, -1), strict=True)


def check_accuracy(side, scores, labels, k):
    hits = [labels[i].item() in best_first(scores[i])[:k] for i in np.ndindex(labels.shape)]
    found = side.get(ops.accuracy(side.put(scores), side.put(labels), k))
    np.testing.assert_array_equal(found, np.float32(sum(hits) / max(len(hits), 1)), strict=True)


def check_counts(side, logits, labels, ignore=None):
    expected = [0, 0, 0, 0]
    for i in np.ndindex(logits.shape):
        if ignore is None or not ignore[i]:
            first = 0 if labels[i] > 0 else 2
            expected[first] += int((logits[i] >= 0) == (labels[i] > 0))
            expected[first + 1] += 1
    counter = ops.PrecisionRecall()
    counter.update(side.put(logits), side.put(labels), side.put(ignore))
    assert list(astuple(counter.result())) == expected


def pinball(predicted, target, quantiles):
    errors = target.astype(float)[..., None] - predicted.astype(float)
    return [sum(max(q * e, (q - 1) * e) for e in errors[..., i].flat) for i, q in enumerate(quantiles)]


def check_quantile_loss(side, predicted, target, quantiles):
    sums = np.array(pinball(predicted, target, quantiles))
    found = ops.quantile_loss(side.put(predicted), side.put(target), quantiles)
    np.testing.assert_allclose(side.get(found.loss), sums.sum() / target.size, rtol=1e-6)
    np.testing.assert_allclose(side.get(found.q_risk), 2 * sums / np.abs(target.astype(float)).sum(), rtol=1e-6)
    above = np.sign(predicted.astype(float) - target[..., None])
    slopes = np.abs(above) * ((above > 0) - np.array(quantiles))
    np.testing.assert_allclose(side.get(found.gradient), slopes / target.size, rtol=1e-6)


def scattered(count, extent=100):
    """Boxes, some of them inverted or not finite, with tied and NaN scores and far-flung class ids."""
    rng = np.random.default_rng(count)
    corners = rng.integers(0, extent, (count, 2))
    boxes = np.hstack([corners, corners + rng.integers(-2, 30, (count, 2))]).astype(np.float32)
    scores = rng.normal(size=count).round(1).astype(np.float32)
    boxes[7::50, 2], boxes[8::50, 1], scores[9::50], scores[10::50] = np.inf, np.nan, np.nan, -np.inf
    return boxes, scores, rng.choice([-1, 2**62, 2**62 + 1], count)


def check_nms(side, boxes, scores, iou, class_ids=None):
    corners, kept = boxes.astype(np.float32), []
    for i in best_first(scores.astype(np.float32)):
        if np.isnan(scores[i]) or not np.isfinite(corners[i]).all():
            continue
        box, others = corners[i], corners[[j for j in kept if class_ids is None or class_ids[j] == class_ids[i]]]
        shared = (np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])).clip(0).prod(axis=1)
        union = (others[:, 2:] - others[:, :2]).prod(axis=1) + (box[2:] - box[:2]).prod() - shared
        if not (shared[shared > 0] / union[shared > 0] > np.float32(iou)).any():
            kept.append(i)
    found = side.get(ops.nms(side.put(boxes), side.put(scores), iou, side.put(class_ids)))
    np.testing.assert_array_equal(found, np.array(kept, np.int64), strict=True)


def check_every_kernel(side):
    for x, axis in (awkward((3, 2100), "f4"), 1), (awkward((70, 33), "u1"), 0), (awkward((5, 3), "f8"), 1):
        check_argmax(side, x, axis)
    check_top_k(side, awkward((5, 40), "f2"), 3)
    check_top_k(side, awkward((1, 1100), "i2"), 1050)
    boxes, scores, class_ids = scattered(1150)
    check_nms(side, boxes, scores, 0.3, class_ids)
    check_accuracy(side, awkward((9, 20), "f4"), np.array([-1, 0, 1, 2, 3, 4, 19, 20, 2**40]), 5)
    check_counts(side, awkward((7, 99), "f4"), awkward((7, 99), "i1", 1), awkward((7, 99), "?", 2))
    check_quantile_loss(side, np.arange(4200, dtype="f4").reshape(-1, 2), np.arange(2100) * 3 % 4000, [0.1, 0.9])
