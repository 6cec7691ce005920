"""CPU post-processing beside Ultralytics' NMS, on a YOLOv8 model's real outputs.

Run it where both are installed: python benchmarks/postprocess.py MODEL.onnx PHOTO_FOLDER
"""

import logging
import os
import statistics
import sys
import time
from pathlib import Path

os.environ["YOLO_OFFLINE"] = "true"

import numpy as np
import torch
from timing import ratio
from ultralytics.utils.nms import non_max_suppression

import detpost
from detpost.media.images import read_image

PHOTOS, ROUNDS = 100, 7


def real_outputs(model, folder):
    with detpost.Detector(model, device="cpu") as detector:
        for path in sorted(folder.glob("*.jpg"))[:PHOTOS]:
            (output,) = detector.deployment.engine.run_on_host(
                [detector.prepare(read_image(path))], detector.selection
            ).values()
            yield output


def mean_seconds(outputs, conf):
    """Each call gets a fresh copy, as from an inference; Ultralytics edits its input."""
    contenders = {
        "detpost": lambda raw: detpost.postprocess(raw, "yolov8", conf, 0.45),
        "ultralytics": lambda raw: non_max_suppression(torch.from_numpy(raw), conf, 0.45),
        "one pass": lambda raw: raw[0, 4:].max(axis=0),
    }
    spent, scratch = dict.fromkeys(contenders, 0.0), np.empty_like(outputs[0])
    for name, contender in contenders.items():
        for output in outputs:
            scratch[...] = output
            start = time.perf_counter()
            contender(scratch)
            spent[name] += (time.perf_counter() - start) / len(outputs)
    return spent


def main(model, folder):
    import torchvision  # noqa: F401  (Ultralytics uses its faster NMS only once it is loaded)

    logging.getLogger("detpost").setLevel(logging.ERROR)
    outputs = list(real_outputs(model, folder))
    for conf in (0.25, 0.001):
        rounds = [mean_seconds(outputs, conf) for _ in range(ROUNDS + 1)][1:]
        ours, theirs = ([one[name] for one in rounds] for name in ("detpost", "ultralytics"))
        times = f"detpost {statistics.median(ours) * 1e3:.3f} ms, Ultralytics {statistics.median(theirs) * 1e3:.3f} ms"
        floor = statistics.median(one["one pass"] for one in rounds) * 1e3
        print(f"conf {conf}: {times}: {ratio(theirs, ours)}; one pass over the scores {floor:.3f} ms")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
