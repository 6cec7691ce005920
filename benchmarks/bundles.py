"""Bundle every model of the corpus, and print how well each agrees with its original.

    python benchmarks/bundles.py CORPUS [MODEL...] [--photos 3]

"plain" is the check of `detpost bundle`, with plain ONNX Runtime. "detpost" compares detpost's results for the bundle
and for the original. "edges" is the plain check on one pixel, and on a very wide and a very tall image.
"""

import argparse
import json
import logging
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

import detpost
from detpost.bundling import check
from detpost.errors import DetpostError
from detpost.media.images import read_image
from detpost.settings import DEFAULT_MODEL, MAX_CONFIDENT

SETS = "", "wild", "shapes"
USUAL: dict[str, list[object]] = {"bus.jpg": [], "person.jpg": [], "zidane.jpg": []}
EDGE_SIZES = (1, 1), (3, 4000), (4000, 3)


def photos_for(corpus: Path, name: str, count: int) -> list[Path]:
    """Return the photos in which the model's own code finds most."""
    files = [corpus / folder / "expected" / f"{name}.json" for folder in SETS]
    expected = next((json.loads(file.read_text())["images"] for file in files if file.exists()), USUAL)
    folders = [*(corpus / folder / "photos" for folder in SETS), corpus / "coco-val/images"]
    names = sorted(expected, key=lambda photo: -len(expected[photo]))[:count]
    return [next(folder / photo for folder in folders if (folder / photo).exists()) for photo in names]


def as_ports(found: detpost.Detections) -> check.Ports:
    shapes = {name: np.asarray(column) for name, column in found.shapes.items()}
    return {"boxes": found.boxes, "scores": found.scores, "class_ids": found.class_ids, **shapes}


def measure(model: str, photos: list[Path], out: Path) -> str:
    written = detpost.bundle(model, out, images=photos)
    at_edges = check.CheckCounts()
    refused = 0
    with detpost.Detector(model, examples=photos, device="cpu") as original:
        selection = replace(original.selection, max_det=MAX_CONFIDENT)
        with detpost.Detector(out, device="cpu") as bundled:
            pixels = read_image(photos[0])
            expected = check.expected_boxes(original, pixels, selection)
            in_detpost = check.count_agreeing(expected, as_ports(bundled(pixels)), selection)
        session = check.PlainSession(out.read_bytes())
        for size in EDGE_SIZES:
            pixels = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
            try:
                expected = check.expected_boxes(original, pixels, selection)
            except DetpostError:
                refused += 1
                continue
            at_edges += check.count_agreeing(expected, session(pixels), selection)
    plain = f"{round(written.agreement * written.boxes)}/{written.boxes}"
    edges = f"{at_edges.agreeing}/{at_edges.total}" + (f" (the original fails on {refused})" if refused else "")
    return f"plain {plain:9} detpost {in_detpost.agreeing}/{in_detpost.total:<5} edges {edges}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--photos", type=int, default=3)
    arguments = parser.parse_args()
    logging.getLogger("detpost").setLevel(logging.ERROR)
    files = [file for folder in SETS for file in sorted((arguments.corpus / folder / "models").glob("*.onnx"))]
    models = {file.stem: str(file) for file in files} | {DEFAULT_MODEL: DEFAULT_MODEL}
    failures = 0
    for name in arguments.models or models:
        with tempfile.TemporaryDirectory() as folder:
            photos = photos_for(arguments.corpus, name, arguments.photos)
            try:
                result = measure(models[name], photos, Path(folder, "bundle.onnx"))
            except DetpostError as error:
                failures += 1
                result = f"FAILED: {error}"
        print(f"{name:26} {result}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
