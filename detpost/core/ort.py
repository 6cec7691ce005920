"""The one way in which ONNX Runtime is imported."""

import os
import sys
from typing import Any

_TELEMETRY_SWITCH = "ORT_DISABLE_TELEMETRY"


def onnxruntime() -> Any:
    """Import ONNX Runtime with its telemetry off, unless the user has set the switch or imported it before."""
    is_our_choice = "onnxruntime" not in sys.modules and _TELEMETRY_SWITCH not in os.environ
    if is_our_choice:
        os.environ[_TELEMETRY_SWITCH] = "1"
    try:
        import onnxruntime
    finally:
        # The variable is read once, as the library loads, so the caller's environment need not keep it.
        if is_our_choice:
            os.environ.pop(_TELEMETRY_SWITCH, None)
    return onnxruntime


def quantization() -> Any:
    """Import ONNX Runtime's quantiser, which is slow to load."""
    onnxruntime()
    before = list(sys.path)
    from onnxruntime import quantization

    # Its tools add their own folders, in which names such as `optimizer` could hide the caller's modules.
    sys.path[:] = before
    return quantization
