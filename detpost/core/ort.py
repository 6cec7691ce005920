"""The one way in which ONNX Runtime is imported."""

import os
from typing import Any


def onnxruntime() -> Any:
    # The variable is read once, as the library loads.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime
