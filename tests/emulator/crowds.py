import numpy as np

from detpost.core.candidates import Candidates


def crowd(rows, batch=1, tied=False, dtype=np.float32):
    """Heavily overlapping boxes whose three classes all pass the default threshold."""
    rng = np.random.default_rng(rows)
    boxes = np.concatenate([rng.uniform(0, 40, (batch, rows, 2)), rng.uniform(20, 30, (batch, rows, 2))], axis=2)
    scores = np.full((batch, rows, 3), 0.5) if tied else rng.uniform(0.3, 1, (batch, rows, 3))
    return Candidates(boxes.astype(dtype), scores.astype(dtype))
