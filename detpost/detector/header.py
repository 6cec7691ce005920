"""Parts of a run's header."""

from typing import Any

import cv2
import numpy as np

from detpost import __version__
from detpost.core.candidates import Selection
from detpost.core.ort import onnxruntime


def describe_settings(selection: Selection) -> dict[str, Any]:
    return {
        "conf": selection.conf,
        "floor": selection.floor,
        "iou": selection.iou,
        "max_det": selection.max_det,
        "top_k": selection.top_k,
        "classes": selection.classes and list(selection.classes),
        "agnostic_nms": selection.agnostic,
        "multi_label": selection.multi_label,
    }


def describe_versions() -> dict[str, str]:
    libraries = {"onnxruntime": onnxruntime(), "numpy": np, "opencv": cv2}
    return {"detpost": __version__} | {name: library.__version__ for name, library in libraries.items()}
