"""Seeded objects, and runs that find them more or less well."""

import json

import numpy as np
import pytest

NAMES = ["cat", "dog", "<b>toaster"]


def scene(images=40, seed=0):
    """Return each image's objects as (class, corners)."""
    rng = np.random.default_rng(seed)
    return [
        [(int(rng.integers(2)), np.array([0, 0, 70, 90]) + 100 * at) for at in range(rng.integers(5))]
        for _ in range(images)
    ]


def found_in(objects, noise, seed):
    rng = np.random.default_rng(seed)
    return [
        [
            (kind, box + rng.normal(0, noise, 4), rng.uniform(0.1, 1))
            for kind, box in own
            for _ in range(rng.integers(3))
        ]
        for own in objects
    ]


@pytest.fixture
def save(cli, tmp_path):
    def write(objects=None, **runs):
        for name, images in runs.items():
            rows = [
                {"image": f"{n}.jpg", "width": 600, "height": 600}
                | {
                    "detections": [
                        {"box": list(map(float, b)), "class_id": c, "label": NAMES[c], "score": s} for c, b, s in own
                    ]
                }
                for n, own in enumerate(images)
            ]
            (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        annotations = [
            {
                "image_id": n,
                "category_id": kind,
                "bbox": [*box[:2].tolist(), 70, 90],
                "area": 1,
                "iscrowd": int(box[0] == 300),
            }
            for n, own in enumerate(objects or [])
            for kind, box in own
        ]
        truth = {
            "images": [{"id": n, "file_name": f"{n}.jpg"} for n in range(len(objects or []))],
            "categories": [{"id": n, "name": name} for n, name in enumerate(NAMES)],
            "annotations": annotations,
        }
        (tmp_path / "truth.json").write_text(json.dumps(truth))

    return write
