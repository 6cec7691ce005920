"""Array operations. NumPy in, NumPy out; CuPy in, CuPy out, on the caller's GPU and current stream."""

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
