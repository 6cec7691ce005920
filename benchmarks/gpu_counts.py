"""The section of gpu.py that counts a dense output on the GPU, beside copying it to the host to count it there."""

import statistics

import numpy as np
from timing import interleaved, ratio

from detpost import ops
from detpost.errors import DetpostError

WIDTH, HEIGHT = 832, 320
BATCHES = (1, 8)


def contenders_for(gpu, batch, updates):
    """Only the logits are copied, into pinned memory: the host is taken to have the labels and the mask already."""
    rng, shape = np.random.default_rng(0), (batch, HEIGHT, WIDTH)
    labels, ignore = (rng.random(shape) < 0.1).astype(np.uint8), rng.random(shape) < 0.05
    logits = rng.normal(4.0 * labels - 2, 1.5).astype(np.float32)
    on_gpu, pinned = [gpu.empty(shape, array.dtype) for array in (logits, labels, ignore)], gpu.pinned(shape, "f4")
    for target, array in zip(on_gpu, (logits, labels, ignore), strict=True):
        gpu.upload(target, array)
    gpu.wait()

    def copied():
        gpu.download(pinned, on_gpu[0])
        gpu.wait()
        return pinned, labels, ignore

    def counted(arrays):
        counter = ops.PrecisionRecall()
        for _ in range(updates):
            counter.update(*arrays())
        return counter.result()

    return {
        "detpost": lambda: counted(lambda: on_gpu),
        "copy + NumPy": lambda: counted(copied),
        "copy alone": lambda: [copied() for _ in range(updates)],
    }


def precision_recall(gpu, arguments):
    updates = arguments.rounds  # before each result, as in a validation loop
    print(f"{WIDTH} x {HEIGHT} float32 logits, {updates} updates and one result a round, by the wall clock")
    for batch in BATCHES:
        contenders = contenders_for(gpu, batch, updates)
        ours, theirs = contenders["detpost"](), contenders["copy + NumPy"]()
        if ours != theirs:
            raise DetpostError(f"the kernel counts {ours}, but NumPy {theirs}")
        print(f"batch {batch}: precision {ours.precision:.3f}, recall {ours.recall:.3f}")
        seconds = interleaved(contenders, arguments.rounds)
        for name, times in seconds.items():
            beside = "" if name == "detpost" else f", {ratio(times, seconds['detpost'])} as long"
            print(f"  {name:<14}{statistics.median(times) / updates * 1e6:9.1f} us an update{beside}")
