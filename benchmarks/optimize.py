"""Optimise every float model of the corpus, and measure what that costs in AP and gains in time.

    python benchmarks/optimize.py build CORPUS FOLDER [NAME...] [--cpu-time]
    python benchmarks/optimize.py time CORPUS FOLDER [--images N] [--repeats N]

`build` runs `detpost optimize` with its defaults on every other photo of CORPUS/coco-val, and scores both models on
the remaining ones. It keeps the files and its figures in FOLDER. With --cpu-time the variants are compared by their
CPU time, so that the machine need not be idle. `time` needs an idle machine: it runs the folder job with both
models in turn, as whole processes, and prints the table of docs/optimize.md.
"""

import argparse
import json
import logging
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import onnx

import detpost
from detpost.graph.quantisers import form_of
from detpost.optimizing import bench


def photos_of(corpus: Path) -> list[Path]:
    return sorted((corpus / "coco-val/images").iterdir())


def ap_change(corpus: Path, original: Path, fast: Path, folder: Path) -> dict[str, float] | None:
    """Score both models on the photos that `optimize` never saw. Returns None for classes that COCO lacks."""
    photos = photos_of(corpus)[1::2]
    runs = [
        detpost.detect(photos, model, out=folder / original.stem / side, conf=0.001, no_images=True, overwrite=is_new)
        for side, model, is_new in (("original", original, False), ("optimised", fast, True))
    ]
    try:
        change = detpost.compare(*runs, truth=corpus / "coco-val/instances.json", subset=True, conf=0.25).to_dict()
    except detpost.DetpostError as error:
        print(f"no AP: {error}")
        return None
    return {key: change["ap_change"][key] for key in ("a", "change", "low", "high")}


def build(corpus: Path, folder: Path, names: list[str]) -> None:
    for model in sorted((corpus / "models").glob("*.onnx")):
        if (names and model.stem not in names) or not form_of(onnx.load(model)).startswith("float"):
            continue
        (folder / model.name).unlink(missing_ok=True)
        start = time.process_time()
        result = detpost.optimize(model, folder / model.name, images=photos_of(corpus)[::2])
        figures = result.to_dict() | {"cpu_seconds": round(time.process_time() - start)}
        print(f"{model.stem}, {figures['cpu_seconds']} CPU seconds\n{result}", flush=True)
        figures["ap"] = None if result.out is None else ap_change(corpus, model, result.out, folder / "runs")
        (folder / f"{model.stem}.json").write_text(json.dumps(figures, indent=2))
        print(f"AP: {figures['ap']}\n", flush=True)


def folder_seconds(photos: Path, model: Path) -> float:
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "detpost", str(photos), "-m", str(model), "-o", out, "--device", "cpu"]
        start = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        return time.perf_counter() - start


def time_all(corpus: Path, folder: Path, images: int, repeats: int) -> None:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    has_vnni = "vnni" in Path("/proc/cpuinfo").read_text()
    print(f"{cpu[1] if cpu else 'CPU'}, {'with' if has_vnni else 'no'} VNNI, {len(os.sched_getaffinity(0))} cores")
    print(f"| Model | Chosen | {images} photos, s | Speed-up | Agreement | AP | Change (95% interval) |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as photos:
        for photo in photos_of(corpus)[1::2][:images]:
            shutil.copy(photo, photos)
        for path in sorted(folder.glob("*.json")):
            figures = json.loads(path.read_text())
            if figures["chosen"] is None:
                print(f"| {path.stem} | none | | | | | |")
                continue
            models = corpus / "models" / f"{path.stem}.onnx", path.with_suffix(".onnx")
            # The best of several, since the first run may identify the model.
            rounds = [[folder_seconds(Path(photos), model) for model in models] for _ in range(repeats)]
            before, after = map(min, zip(*rounds, strict=True))
            agreement = next(row["agreement"] for row in figures["variants"] if row["name"] == figures["chosen"])
            accuracy = " | "
            if figures["ap"]:
                accuracy = "{a:.3f} | {change:+.3f} ({low:+.3f} to {high:+.3f})".format(**figures["ap"])
            times = f"{before:.1f} to {after:.1f} | {before / after:.2f}"
            print(f"| {path.stem} | {figures['chosen']} | {times} | {agreement:.2f} | {accuracy} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=("build", "time"))
    parser.add_argument("corpus", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--cpu-time", action="store_true")
    parser.add_argument("--images", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=2)
    args = parser.parse_args()
    if args.step == "time":
        time_all(args.corpus, args.folder, args.images, args.repeats)
        return
    if args.cpu_time:
        vars(bench)["perf_counter"] = time.process_time
    logging.basicConfig(level="INFO", format="%(message)s")
    args.folder.mkdir(parents=True, exist_ok=True)
    build(args.corpus, args.folder, args.names)


if __name__ == "__main__":
    main()
