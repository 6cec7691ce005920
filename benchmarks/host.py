"""What the host costs an image when the model costs nothing, beside decoding and encoding alone.

    python benchmarks/host.py YOLOV8.onnx PHOTO_FOLDER [--gil] [-- OPTIONS OF detect]

The free model looks up one of the real model's recorded outputs. The floor runs it too, on a tensor that is ready.
"""

import argparse
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from itertools import cycle, islice
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
from onnx import helper
from peers import ENVIRONMENT, Process
from timing import interleaved, ratio

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.graphs import port, save

RECORDED, SAMPLES_A_SECOND = 16, 250
FLOOR = """
import os, sys, cv2, numpy, onnxruntime
from concurrent.futures import ThreadPoolExecutor
model, folder, encodes = sys.argv[1:]
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
feeds = {"images": numpy.zeros((1, 3, 640, 640), "float32")}
cv2.setNumThreads(1)
def work(name):
    pixels = cv2.imread(os.path.join(folder, name))
    session.run(None, feeds)
    if encodes == "True":
        cv2.imencode(".jpg", pixels, (cv2.IMWRITE_JPEG_QUALITY, 92))
with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
    list(pool.map(work, os.listdir(folder)))
"""


def free_model(real, photos, path):
    """The pixel in the middle of an image chooses its answer."""
    session, answers = onnxruntime.InferenceSession(real, providers=["CPUExecutionProvider"]), []
    for photo in islice(cycle(photos[:: max(1, len(photos) // RECORDED)]), RECORDED):
        pixels = cv2.imread(str(photo))
        below, beside = (max(pixels.shape) - side for side in pixels.shape[:2])
        margins = below // 2, below - below // 2, beside // 2, beside - beside // 2
        square = cv2.copyMakeBorder(pixels, *margins, cv2.BORDER_CONSTANT, value=(114,) * 3)
        answers.append(
            session.run(None, {"images": cv2.dnn.blobFromImage(square, 1 / 255, (640, 640), swapRB=True)})[0]
        )
    nodes = [
        helper.make_node("Slice", ["images", "starts", "ends", "axes"], ["pixel"]),
        helper.make_node("Reshape", ["pixel", "flat"], ["level"]),
        helper.make_node("Mul", ["level", "last"], ["share"]),
        helper.make_node("Cast", ["share"], ["choice"], to=7),
        helper.make_node("Gather", ["answers", "choice"], ["output0"]),
    ]
    constants = {"starts": [0, 320, 320], "ends": [1, 321, 321], "axes": [1, 2, 3], "flat": [-1]}
    constants |= {"last": np.float32(RECORDED - 0.01), "answers": np.concatenate(answers)}
    ports = [port("images", "float32", ("n", 3, 640, 640))], [port("output0", "float32", ("n", 84, 8400))]
    path.with_suffix(".toml").write_text('layout = "yolov8"\nnames = "coco80"\n')
    return save(path, nodes, *ports, constants)


def seconds_under_the_gil(job, profile):
    """Only the first process counts: the others run beside it."""
    shutil.rmtree(job.out, ignore_errors=True)
    spy = ["py-spy", "record", "--gil", "--nonblocking", "-f", "raw", "-r", str(SAMPLES_A_SECOND), "-o", profile, "--"]
    subprocess.run([*spy, *job.command], env=ENVIRONMENT, capture_output=True, check=False)
    stacks = [
        line for line in Path(profile).read_text().splitlines() if not re.search("importlib|__init__ .*api", line)
    ]
    return sum(int(line.rpartition(" ")[2]) for line in stacks) / SAMPLES_A_SECOND


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("options", nargs="*")
    parser.add_argument("--images", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--gil", action="store_true", help="also sample the time under Python's lock, with py-spy")
    parser.add_argument("--keep", type=Path, help="a folder for the model, the photos and the profiles")
    arguments = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as scratch:
        work, originals = arguments.keep or Path(scratch), sorted(arguments.folder.glob("*.jpg"))
        photos, out = work / "photos", work / "out"
        shutil.rmtree(photos, ignore_errors=True)
        photos.mkdir(parents=True)
        for number, photo in zip(range(arguments.images), cycle(originals)):
            shutil.copy(photo, photos / f"{number:06}.jpg")
        model = free_model(arguments.model, originals, work / "free.onnx")
        print(f"{arguments.images:,} photos on {len(os.sched_getaffinity(0))} cores")
        for title, flags in ("annotated", []), ("no-images", ["--no-images"]):
            job = Process(
                out, sys.executable, "-m", "detpost", photos, "-m", model, "-o", out, *flags, *arguments.options
            )
            contenders = {"detpost": job, "floor": Process(out, sys.executable, "-c", FLOOR, model, photos, not flags)}
            if arguments.rounds:
                seconds = interleaved(contenders, arguments.rounds)
                times = ", ".join(f"{name} {statistics.median(own):.1f} s" for name, own in seconds.items())
                print(f"{title}: {times}: {ratio(*seconds.values())}", flush=True)
            if arguments.gil:
                serial = seconds_under_the_gil(job, work / f"{title}.txt") / arguments.images
                print(f"{title}: {serial * 1000:.2f} ms an image under the GIL", flush=True)


if __name__ == "__main__":
    main()
