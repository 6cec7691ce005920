"""Random candidates with shapes."""

import numpy as np

from detpost.core.candidates import Candidates, Selection
from detpost.core.placement import Placement

PLACEMENTS = Placement((301, 170), (64, 64), (64, 36), (0, 14)), Placement((9, 14), (64, 64), (41, 64), (11, 0))


def shaped_case(kind, seed, rows=300):
    rng, dtype = np.random.default_rng(seed), ("float32", "float16")[seed % 4 == 3]
    boxes = np.dstack([rng.uniform(0, 64, (2, rows, 2)), rng.uniform(1, 40, (2, rows, 2))]).astype(dtype)
    extras = rng.normal(size=(2, rows, 1 if kind == "rotated" else 6)).astype(dtype)
    if seed % 2:  # edges that coincide, and broken rows
        boxes, extras = (boxes / 8).round() * 8, (extras.round() * np.pi / 2).astype(dtype)
        extras[0, ::17] = np.nan
    prototypes = rng.normal(size=(2, 16, 12, 6)).astype(dtype).transpose(0, 3, 1, 2) if kind == "masks" else None
    scores, coding = (rng.random((2, rows, 3)) ** 3).astype(dtype), "rotated" if kind == "rotated" else "cxcywh"
    candidates = Candidates(boxes, scores, coding=coding, shape=kind, extras=extras, prototypes=prototypes)
    switches = dict(zip(("agnostic", "multi_label"), rng.random(2) < 0.3, strict=True))
    return candidates, Selection(0.2, 0.1, float(rng.choice([0.2, 0.5])), int(rng.choice([12, 300])), **switches)
