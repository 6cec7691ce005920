"""detpost beside its peers, in one interleaved run.

    python benchmarks/peers.py MODEL.onnx PHOTO_FOLDER --peers PEER_VENV/bin/python

The peers' environment needs ultralytics, supervision, onnxruntime and detpost itself. Every contender is a whole
process, timed from start to exit.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from timing import interleaved, ratio

HERE = Path(__file__).parent
# Start-up is timed as users have it: with cached bytecode.
ENVIRONMENT = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}
ENVIRONMENT |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "ORT_DISABLE_TELEMETRY": "1"}

BARE_LOOP = """
import sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
(port,) = session.get_inputs()
shape = [size if isinstance(size, int) else usual for size, usual in zip(port.shape, (1, 3, 640, 640))]
tensor = numpy.full(shape, 0.5, {"tensor(float16)": "float16", "tensor(uint8)": "uint8"}.get(port.type, "float32"))
for _ in range(int(sys.argv[2])):
    session.run(None, {port.name: tensor})
"""
ULTRALYTICS = """
import sys
from ultralytics import YOLO
model = YOLO(sys.argv[1], task=sys.argv[4])
for _ in model.predict(sys.argv[2], conf=0.25, iou=0.45, save=True, project=sys.argv[3], stream=True, verbose=False):
    pass
"""


class Process:
    """Runs a command in a clean folder, and keeps its peak memory."""

    def __init__(self, out, *command):
        self.out, self.command, self.peak_mib = out, [str(word) for word in command], None

    def __call__(self):
        shutil.rmtree(self.out, ignore_errors=True)
        with tempfile.TemporaryFile() as errors:
            child = subprocess.Popen(self.command, env=ENVIRONMENT, stdout=subprocess.DEVNULL, stderr=errors)
            if hasattr(os, "wait4"):
                _, status, usage = os.wait4(child.pid, 0)
                child.returncode = os.waitstatus_to_exitcode(status)
                self.peak_mib = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
            if child.wait():
                errors.seek(0)
                sys.exit(f"{self.command[0]} failed:\n{errors.read().decode()[-2000:]}")


def whole_job(title, source, count, rounds, arguments, out):
    model = arguments.model
    contenders = {
        "detpost": Process(out, sys.executable, "-m", "detpost", source, "-m", model, "-o", out, "--device", "cpu"),
        "bare run() loop": Process(out, sys.executable, "-c", BARE_LOOP, model, count),
    }
    if arguments.task != "detect":
        del contenders["bare run() loop"]
    if arguments.peers:
        contenders["Ultralytics"] = Process(out, arguments.peers, "-c", ULTRALYTICS, model, source, out, arguments.task)
    if arguments.optimized:
        for name in contenders.keys() & {"detpost", "Ultralytics"}:
            command = [arguments.optimized if word == str(model) else word for word in contenders[name].command]
            contenders[f"{name}, optimised"] = Process(out, *command)
    seconds = interleaved(contenders, rounds, None if count == 1 else ())  # one image has warmed all up
    print(title)
    for name, process in contenders.items():
        memory = f", {process.peak_mib:.0f} MiB" if process.peak_mib else ""
        print(f"  {name}: {statistics.median(seconds[name]):.2f} s{memory}")
    if arguments.task == "detect":
        print(f"  detpost takes {ratio(seconds['detpost'], seconds['bare run() loop'])} the bare loop's time")
    if arguments.peers:
        print(f"  detpost is {ratio(seconds['Ultralytics'], seconds['detpost'])} as fast as Ultralytics", flush=True)
    if arguments.optimized:
        for name in sorted(contenders.keys() - {"bare run() loop", "detpost, optimised"}):
            print(f"  detpost, optimised, is {ratio(seconds[name], seconds['detpost, optimised'])} as fast as {name}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--peers", help="the Python of the peers' environment; without it, only the bare loop competes")
    parser.add_argument("--optimized", type=Path, help="what `detpost optimize` made of the model; it competes too")
    parser.add_argument("--task", default="detect", choices=["detect", "segment", "pose", "obb"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=["one", "folder", "postprocess", "drawing"])
    arguments = parser.parse_args()

    from detpost.runs.sources import collect

    photos = [path for _, path in collect([arguments.folder]).items()]
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "out")
        if {"one", "folder"} & set(arguments.only):
            whole_job("one image", photos[0], 1, 3 * arguments.rounds if "one" in arguments.only else 1, arguments, out)
        if "folder" in arguments.only:
            whole_job(f"{len(photos)} images", arguments.folder, len(photos), arguments.rounds, arguments, out)
    for script in ("postprocess", "drawing"):
        if script in arguments.only and arguments.peers:
            print(script, flush=True)
            call = [arguments.peers, HERE / f"{script}.py", arguments.model, arguments.folder]
            subprocess.run(call, env=ENVIRONMENT, check=False)


if __name__ == "__main__":
    main()
