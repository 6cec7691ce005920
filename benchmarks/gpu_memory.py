"""Compare detpost's memory figures with what the GPU holds, and show that memory stays flat.

python benchmarks/gpu_memory.py MODEL.onnx [BATCHES]
"""

import argparse
import resource
from dataclasses import replace

import numpy as np

import detpost
from detpost.detector import deployment
from detpost.gpu.device import open_gpu

IMAGE = np.zeros((480, 640, 3), np.uint8)


def ladder(model):
    gpu, first_plan = open_gpu(), deployment.first_plan
    for tight, batch in ((False, 8), (True, 8), (True, 4), (True, 2), (True, 1)):
        deployment.first_plan = lambda *given, tight=tight: replace(first_plan(*given), tight=tight)
        before = gpu.memory()[0]
        with detpost.Detector(model, device="cuda", batch=batch) as detector:
            detector.detect([IMAGE] * 4 * batch)  # the arena settles after three runs
            held, estimate = before - gpu.memory()[0], detector.deployment.estimate().total
            figures = f"estimated {estimate / 2**20:.0f} MiB, held {held / 2**20:.0f} MiB, {held / estimate:.2f}x"
            print(f"{'tight' if tight else 'default'} arena, batch {detector.batch}: {figures}")
    deployment.first_plan = first_plan


def growth(model, batches):
    gpu = open_gpu()
    with detpost.Detector(model, device="cuda", batch=1) as detector:
        for count in (batches // 10, batches - batches // 10):
            for _ in range(count):
                detector(IMAGE)
            (free, total), host = gpu.memory(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            print(f"{count} more batches: GPU {(total - free) / 2**20:.1f} MiB, host peak {host / 2**10:.1f} MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("batches", type=int, nargs="?", default=10_000)
    arguments = parser.parse_args()
    growth(arguments.model, arguments.batches)
    ladder(arguments.model)
