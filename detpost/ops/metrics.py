"""Judging predictions: top-k accuracy, precision and recall, and the quantile loss."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from detpost.core.candidates import Array
from detpost.errors import UsageError
from detpost.gpu.device import Gpu
from detpost.ops import cpu, cuda
from detpost.ops.arguments import as_arrays, check_integer, expect_shape


def accuracy(scores: Any, labels: Any, k: int = 1) -> Array:
    """Return the float32 share of labels (...) that are among the top `k` of their scores (..., classes).

    It is 0 for no samples. A label that is not a class is a miss, and `k` may exceed the number of classes.
    """
    index, (scores, labels) = as_arrays(scores=scores, labels=labels)
    k = check_integer("k", k, 1)
    if scores.shape == labels.shape == (0,):  # two empty lists
        scores = scores.reshape(0, 1)
    if not scores.ndim:
        raise UsageError("expected scores of shape (..., classes), found ()")
    expect_shape("labels", labels, scores.shape[:-1], f"scores of shape {scores.shape}")
    k = min(k, scores.shape[-1])
    if index is None:
        return cpu.accuracy(scores, labels, k)
    return cuda.accuracy(cuda.gpu_on_current_stream(index), scores, labels, k)


@dataclass(frozen=True)
class Counts:
    """What `PrecisionRecall` has counted.

    Precision is 0 when nothing was predicted positive, and recall is 0 when nothing is positive.
    """

    positives_correct: int
    positives_total: int
    negatives_correct: int
    negatives_total: int

    @property
    def precision(self) -> float:
        return self.positives_correct / max(self.positives_correct + self.negatives_total - self.negatives_correct, 1)

    @property
    def recall(self) -> float:
        return self.positives_correct / max(self.positives_total, 1)


class PrecisionRecall:
    """Keeps 64-bit counts over any number of batches, on their devices. One thread at a time may use it."""

    def __init__(self) -> None:
        self._on_host = np.zeros(4, np.uint64)
        # By GPU and stream, so that no stream has to wait for another.
        self._on_gpus: dict[tuple[int, int], tuple[Gpu, Array]] = {}

    def update(self, logits: Any, labels: Any, ignore: Any = None) -> None:
        """Count a batch, whose arrays have one shape.

        A label above 0 is positive, and a logit of 0 or more predicts positive; NaN is negative in both. Elements
        where `ignore` is not 0 are left out.
        """
        index, (logits, labels, ignore) = as_arrays(logits=logits, labels=labels, ignore=ignore)
        expect_shape("labels", labels, logits.shape, f"logits of shape {logits.shape}")
        expect_shape("ignore", ignore, logits.shape, f"logits of shape {logits.shape}")
        if index is None:
            self._on_host += np.array(cpu.count(logits, labels, ignore), np.uint64)
            return
        gpu = cuda.gpu_on_current_stream(index)
        place = index, gpu.stream_ptr
        if place not in self._on_gpus:
            self._on_gpus[place] = gpu, gpu.zeros(4, np.uint64)
        cuda.count(gpu, logits, labels, ignore, self._on_gpus[place][1])

    def result(self) -> Counts:
        """Wait for the counts so far. Counting may go on afterwards."""
        total = sum((gpu.fetch(counts) for gpu, counts in self._on_gpus.values()), self._on_host)
        return Counts(*total.tolist())


@dataclass(frozen=True)
class QuantileLoss:
    """The result of `quantile_loss`.

    Attributes:
        loss: A scalar, summed over the quantiles and averaged over the rest; 0 for no samples.
        q_risk: For each quantile, twice its summed loss over the sum of |target|. If all targets are 0, it is
            infinite, or 0 where the loss is 0 too.
        gradient: Of `loss` with respect to the prediction, in its shape. It is 0 where that equals its target.
    """

    loss: Array
    q_risk: Array
    gradient: Array


def quantile_loss(predicted: Any, target: Any, quantiles: Any) -> QuantileLoss:
    """Return the pinball loss of predictions (..., Q) for targets (...), at quantiles (Q,).

    With e = target - predicted, one element's loss is max(q e, (q - 1) e). Sums are taken in float64. The results are
    float32, or float64 if an input is float64 or an integer of 32 bits or more. NaN in an input gives NaN.

    `quantiles` may stay a list. As a CuPy array it is not read back, so a value outside 0 to 1 then gives NaN.
    """
    index, (predicted, target) = as_arrays(predicted=predicted, target=target)
    levels_index, (levels,) = as_arrays(quantiles=quantiles)
    if levels.ndim != 1 or not levels.size:
        raise UsageError(f"expected quantiles of shape (Q,) with Q from 1, found {levels.shape}")
    if levels_index is not None:  # unread, so the kernel answers a wrong one with NaN
        as_arrays(predicted=predicted, quantiles=levels)
    elif ((levels >= 0) & (levels <= 1)).all():
        levels = levels.astype(np.float64)
    else:
        raise UsageError(f"expected quantiles from 0 to 1, found {levels.tolist()}")
    beside = f"target of shape {target.shape} and quantiles of shape {levels.shape}"
    expect_shape("predicted", predicted, (*target.shape, levels.size), beside)
    dtype = np.result_type(predicted.dtype, target.dtype, np.float32)
    if index is None:
        return QuantileLoss(*cpu.quantile_loss(predicted, target, levels, dtype))
    return QuantileLoss(*cuda.quantile_loss(cuda.gpu_on_current_stream(index), predicted, target, levels, dtype))
