"""`Detector.stream` beside the folder job without images, as whole processes.

python benchmarks/stream.py MODEL.onnx PHOTO_FOLDER
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from peers import Process
from timing import interleaved, ratio

STREAM = """
import sys, detpost
with detpost.Detector(sys.argv[1]) as detector:
    for path, found in detector.stream(sys.argv[2]):
        pass
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "out")
        job = "-m", "detpost", arguments.folder, "-m", arguments.model, "-o", out, "--no-images"
        contenders = {
            "stream": Process(out, sys.executable, "-c", STREAM, arguments.model, arguments.folder),
            "folder job": Process(out, sys.executable, *job),
        }
        seconds = interleaved(contenders, arguments.rounds)
    times = ", ".join(f"{name} {statistics.median(rounds):.1f} s" for name, rounds in seconds.items())
    print(f"{times}: the stream takes {ratio(*seconds.values())} the job's time")


if __name__ == "__main__":
    main()
