"""How many of the images that `eval` ranks first hold a planted label error.

    python benchmarks/suspects.py INSTANCES.json RUN... [--seeds 1000 1040]

Each seed changes one object of at least 48x48 pixels in a fifth of the images: it is deleted, given another class,
shifted by a third of its width, or duplicated.
"""

import argparse
import json
import random
import statistics
import tempfile
from collections import Counter
from pathlib import Path

import detpost

KINDS = ("missing", "wrong-class", "misplaced", "duplicate")


def with_errors(truth, seed):
    """Return a changed copy of COCO ground truth, and the kind of error by image."""
    rng = random.Random(seed)
    file_names = {image["id"]: image["file_name"] for image in truth["images"]}
    class_ids = {category["id"] for category in truth["categories"]}
    annotations = list(truth["annotations"])
    large = {}
    for index, annotation in enumerate(annotations):
        if not annotation.get("iscrowd") and min(annotation["bbox"][2:]) >= 48:
            large.setdefault(annotation["image_id"], []).append(index)
    errors = {}
    for turn, image_id in enumerate(rng.sample(sorted(large), len(file_names) // 5)):
        index = rng.choice(large[image_id])
        original = annotations[index]
        left, top, width, height = original["bbox"]
        kind = errors[file_names[image_id]] = KINDS[turn % len(KINDS)]
        if kind == "missing":
            annotations[index] = None
        elif kind == "wrong-class":
            annotations[index] = original | {"category_id": rng.choice(sorted(class_ids - {original["category_id"]}))}
        elif kind == "misplaced":
            shift = -width / 3 if left > width / 3 else width / 3
            annotations[index] = original | {"bbox": [left + shift, top, width, height]}
        else:
            annotations.append(original | {"id": -turn - 1, "bbox": [left + 1, top + 1, width - 1, height - 1]})
    return truth | {"annotations": [annotation for annotation in annotations if annotation]}, errors


def found_first(run, truth_file, errors):
    """Return the kinds of error in as many of the first images as there are errors."""
    images = dict.fromkeys(suspect["image"] for suspect in detpost.evaluate(run, truth_file).suspect_labels)
    return [errors[image] for image in list(images)[: len(errors)] if image in errors]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("truth", type=Path)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--seeds", nargs=2, type=int, default=[1000, 1040], metavar=("FIRST", "END"))
    arguments = parser.parse_args()
    truth = json.loads(arguments.truth.read_bytes())
    results = {run: [] for run in arguments.runs}
    with tempfile.TemporaryDirectory() as folder:
        truth_file = Path(folder) / "truth.json"
        for seed in range(*arguments.seeds):
            changed, errors = with_errors(truth, seed)
            truth_file.write_text(json.dumps(changed))
            for run, found in results.items():
                found.append(found_first(run, truth_file, errors))
    for run, found in results.items():
        totals = list(map(len, found))
        by_kind = Counter(kind for kinds in found for kind in kinds)
        details = ", ".join(f"{kind} {by_kind[kind] / len(found):.1f}" for kind in KINDS)
        print(f"{run}: {statistics.mean(totals):.1f} of {len(errors)} ({min(totals)} to {max(totals)}); {details}")


if __name__ == "__main__":
    main()
