"""Tiled detection beside SAHI: python benchmarks/tiles.py MODEL.onnx FOLDER PEER_PYTHON

Both are whole processes that cut 640 px tiles with an overlap of 0.2, add a pass over the whole image and write no
images. SAHI's time without its start-up is given too.
"""

import statistics
import sys
import tempfile
from pathlib import Path

from peers import Process
from timing import interleaved, ratio

SAHI = """
import sys, time
from pathlib import Path
from sahi import AutoDetectionModel
from sahi.predict import get_sliced_prediction
model = AutoDetectionModel.from_pretrained("ultralytics", sys.argv[1], confidence_threshold=0.25, device="cpu")
start = time.perf_counter()
for path in sorted(Path(sys.argv[2]).iterdir()):
    get_sliced_prediction(str(path), model, slice_height=640, slice_width=640, verbose=0)
print(time.perf_counter() - start, file=open(sys.argv[3], "a"))
"""


def main(model, folder, peers):
    with tempfile.TemporaryDirectory() as scratch:
        out, log = Path(scratch, "out"), Path(scratch, "seconds")
        flags = "--tile", 640, "--floor", 0.25, "--no-images", "--device", "cpu", "-o", out
        ours = Process(out, sys.executable, "-m", "detpost", folder, "-m", model, *flags)
        seconds = interleaved({"detpost": ours, "SAHI": Process(out, peers, "-c", SAHI, model, folder, log)}, 2)
        seconds["SAHI without start-up"] = [float(line) for line in log.read_text().split()][1:]
    for name, spent in seconds.items():
        print(f"{name}: {statistics.median(spent):.1f} s, {ratio(spent, seconds['detpost'])} detpost's time")


if __name__ == "__main__":
    main(*sys.argv[1:])
