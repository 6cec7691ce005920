"""How often `detpost diff --explain` names and proves the mistakes of a hand-written port.

python benchmarks/ports.py PHOTOS yolov8=FILE yolov5=FILE yolox=FILE nanodet=FILE deim=FILE
"""

import argparse
import logging
import random
import shutil
import tempfile
from collections import Counter
from itertools import combinations
from pathlib import Path

import onnxruntime
from port_script import write_csv

import detpost

KINDS = {
    "colour order": "color",
    "stretch or letterbox": "resize",
    "padding elsewhere": "resize",
    "padding's grey": "resize",
    "interpolation": "resize",
    "division by 255": "range",
    "normalisation": "range",
    "agnostic NMS": "nms",
    "corners to NMS": "nms",
    "another IoU": "nms",
    "no NMS": "missing-nms",
    "no objectness": "score-scale",
    "padding kept": "padding",
    "ids from 1": "class-shift",
}
IMPOSSIBLE = {
    "yolov8": {"no objectness"},
    "nanodet": {"no objectness"},
    "yolox": {"padding kept"},
    "deim": {name for name, kind in KINDS.items() if "padding" in name or "nms" in kind} | {"no objectness"},
}
COLUMNS = ("right", "named, not proven", "partly", "missed", "wrong and proven", "finds nothing", "no effect")


class Trial:
    """One port on some photos."""

    def __init__(self, folder, family, model, session, photos, whole_pixels):
        self.folder, self.family, self.model, self.session = folder, family, model, session
        self.photos, self.whole_pixels = folder / "photos", whole_pixels
        self.photos.mkdir()
        for photo in photos:
            shutil.copy(photo, self.photos)
        self.reference = detpost.detect(self.photos, model=model, out=folder / "a", no_images=True, device="cpu")

    def port(self, mistakes):
        path = self.folder / f"port {sorted(mistakes)}.csv"
        if not path.exists():
            write_csv(path, self.session, self.family, sorted(self.photos.iterdir()), mistakes, self.whole_pixels)
        return path

    def shows(self, mistake, mistakes):
        """Whether fixing this mistake alone changes the port's boxes."""
        ports = self.port(set(mistakes) - {mistake}), self.port(mistakes)
        if not all(map(rows, ports)):
            return any(map(rows, ports))
        return not detpost.compare(*ports, images=self.photos).same

    def judge(self, mistakes):
        found = detpost.compare(self.reference, self.port(mistakes), images=self.photos, explain=True, model=self.model)
        result = found.to_dict()
        named = {cause["kind"] for cause in result["causes"]}
        proven = {cause["kind"] for cause in result["causes"] if cause["proven"]}
        made = {KINDS[mistake] for mistake in mistakes}
        if proven - made:
            return "wrong and proven", result
        if not mistakes:
            return "missed" if named else "right", result
        if found.same:
            return "no effect", result
        if rows(self.port(mistakes)) < 3:
            return "finds nothing", result
        due = made if proven == made else {KINDS[mistake] for mistake in mistakes if self.shows(mistake, mistakes)}
        if named and due <= named <= made:
            return "right" if proven else "named, not proven", result
        return "partly" if named & made else "missed", result


def rows(path):
    return len(path.read_text().splitlines()) - 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("models", nargs="+", metavar="FAMILY=FILE")
    parser.add_argument("--images", type=int, default=30, help="photos a trial")
    parser.add_argument("--pairs", type=int, default=12, help="ports with two mistakes, a family")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--every", type=int, default=1, help="run only every Nth of the same ports")
    args = parser.parse_args()
    onnxruntime.set_default_logger_severity(3)
    logging.getLogger("detpost").setLevel(logging.ERROR)
    photos, tally, most = sorted(args.photos.glob("*.jpg")), Counter(), 0
    for family, model in (word.split("=", 1) for word in args.models):
        rng, session = random.Random(f"{args.seed} {family}"), onnxruntime.InferenceSession(model)
        possible = [name for name in KINDS if name not in IMPOSSIBLE.get(family, ())]
        pairs = list(combinations(possible, 2))
        ports = [(), (), (), *((name,) for name in possible), *rng.sample(pairs, min(args.pairs, len(pairs)))]
        draws = [(mistakes, rng.sample(photos, args.images), rng.random() < 0.5) for mistakes in ports]
        for mistakes, chosen, whole_pixels in draws[:: args.every]:
            with tempfile.TemporaryDirectory() as folder:
                outcome, result = Trial(Path(folder), family, model, session, chosen, whole_pixels).judge(mistakes)
            tally[len(mistakes), outcome] += 1
            most = max(most, result["explain"]["inferences"])
            if outcome != "right":
                causes = [cause["detail"] for cause in result["causes"]]
                print(f"{family} {mistakes}: {outcome}", *result["explain"]["lines"], *causes, sep="\n    ", flush=True)
    print("| Mistakes |", " | ".join(COLUMNS), "|")
    for count in range(3):
        print(f"| {count} |", " | ".join(str(tally[count, column]) for column in COLUMNS), "|")
    print(f"at most {most} inferences")


if __name__ == "__main__":
    main()
