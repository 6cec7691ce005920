"""Time and peak memory of `detpost diff` on made-up runs: python benchmarks/diff.py"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from peers import Process


def write_runs(folder, images, boxes, shift):
    """B is A with noise, a few lost boxes and, if asked for, a fault to find."""
    rng = np.random.default_rng(0)
    with (folder / "a.jsonl").open("w") as a, (folder / "b.jsonl").open("w") as b:
        for number in range(images):
            corners = rng.uniform(0, 450, (boxes, 2))
            found = np.hstack([corners, corners + rng.uniform(20, 150, (boxes, 2)), rng.uniform(0.3, 0.95, (boxes, 1))])
            classes = rng.integers(0, 5, boxes).tolist()
            noisy = found + rng.normal(0, [0.5] * 4 + [0.01], found.shape) + [shift, 0, shift, 0, 0]
            for file, rows, share in ((a, found, 1), (b, noisy, 0.99)):
                entries = [
                    {"box": row[:4], "class_id": class_id, "label": f"class {class_id}", "score": row[4]}
                    for row, class_id in zip(rows.round(3).tolist(), classes, strict=True)
                    if rng.random() < share
                ]
                file.write(
                    json.dumps({"image": f"{number}.jpg", "width": 640, "height": 640, "detections": entries}) + "\n"
                )


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for images, boxes, shift in (
            (10, 10, 0),
            (10_000, 10, 0),
            (10_000, 10, 25),
            (100_000, 10, 0),
            (1, 3000, 0),
            (1, 3000, 25),
        ):
            write_runs(folder, images, boxes, shift)
            sides = folder / "a.jsonl", folder / "b.jsonl"
            job = Process(folder / "none", sys.executable, "-m", "detpost", "diff", *sides, "--max-changed", "1000%")
            start = time.perf_counter()
            job()
            spent = f"{time.perf_counter() - start:.1f} s, {job.peak_mib:.0f} MiB"
            print(f"{images:,} images of {boxes:,} boxes, shifted by {shift} px: {spent}", flush=True)


if __name__ == "__main__":
    main()
