"""Array operations on NumPy or CuPy arrays.

NumPy arrays and lists give NumPy arrays. CuPy arrays give CuPy arrays, computed on their GPU and on your current
stream; only `nms` and `PrecisionRecall.result` wait for it.

Arrays may have any strides, and hold booleans, integers or floats of up to 64 bits. They are never modified, and those
of one call must be on one device. A wrong argument raises `UsageError`, which is a `ValueError`.

In every ranking, NaN is below all numbers, a tie goes to the lower index, and indices are int64. If a GPU has no memory
for their workspace, `argmax` and `top_k` warn once and give the same result more slowly.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from detpost.ops.metrics import Counts, PrecisionRecall, QuantileLoss, accuracy, quantile_loss
    from detpost.ops.ranking import argmax, nms, top_k

__all__ = ["Counts", "PrecisionRecall", "QuantileLoss", "accuracy", "argmax", "nms", "quantile_loss", "top_k"]


def __getattr__(name: str) -> Any:
    """Load on first use, since every run imports this package for its NMS alone."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "ranking" if name in ("argmax", "nms", "top_k") else "metrics"
    value = globals()[name] = getattr(import_module(f"{__name__}.{module}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
