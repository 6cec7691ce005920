"""Runs and ground truth that are written by hand, with plain photos."""

import json
from pathlib import Path

import cv2
import numpy as np

from tests.runs.folders import write_ledger

NAMES = ["cat", "dog", "fox"]
SIZE = 128, 96


def photo(path, size=SIZE, level=200):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(cv2.imencode(Path(path).suffix, np.full((*size[::-1], 3), level, np.uint8))[1])


def box(class_id, score, edges=(10, 10, 50, 50), **more):
    return {"box": list(edges), "class_id": class_id, "label": NAMES[class_id], "score": score, **more}


def record(key, *boxes, size=SIZE, **more):
    return {"image": key, "width": size[0], "height": size[1], "detections": list(boxes), **more}


def write_run(folder, records, names=NAMES, **settings):
    """Write a run on the folder `photos` beside it, and the photos that are not there yet."""
    folder, records = Path(folder), list(records)
    photos = folder.with_name("photos")
    for line in records:
        if "error" not in line and "frame" not in line and not (photos / line["image"]).exists():
            photo(photos / line["image"], (line["width"], line["height"]))
    header = {"format": 1, "settings": {"conf": 0.25, "floor": 0.1, **settings}, "sources": {"from_run": "../photos"}}
    folder.mkdir(parents=True)
    (folder / "run.json").write_text(json.dumps(header | {"card": {"names": names}}))
    (folder / "detections.jsonl").write_text("".join(json.dumps(line) + "\n" for line in records))
    write_ledger(folder, photos)
    return folder


def write_scene(folder, images=12):
    """Write truth.json, and runs `a` and `b` that make every kind of mistake and differ in every way."""
    random = np.random.default_rng(1)
    truth = {"images": [], "annotations": [], "categories": [{"id": at, "name": name} for at, name in enumerate(NAMES)]}
    runs = {"a": [], "b": []}
    for image in range(images):
        truth["images"].append({"id": image, "file_name": f"{image}.png", "width": SIZE[0], "height": SIZE[1]})
        found = [(int(random.integers(3)), np.array([5, 80, 20, 94]))]
        for place in range(6):
            class_id, left, top = int(random.integers(3)), 4 + place % 3 * 42, 2 + place // 3 * 38
            annotation = {"id": image * 6 + place + 1, "image_id": image, "category_id": class_id, "area": 900}
            truth["annotations"].append(annotation | {"bbox": [left, top, 30, 30], "iscrowd": int(image == place)})
            edges = np.array([left, top, left + 30, top + 30])
            slip = [[(class_id + 1) % 3, edges], [class_id, edges - np.array([0, 0, 0, 18])], [class_id, edges + 4]]
            found += [(class_id, edges)] * (random.random() < 0.7) + slip[random.integers(6) :][:1]
        scores = random.uniform(0.1, 1, len(found)).round(2)
        a = [box(class_id, score, edges.tolist()) for (class_id, edges), score in zip(found, scores, strict=True)]
        b = [changed for line in a for changed in _changed(line, random)]
        for name, boxes in ("a", a), ("b", b):
            listed, below = ([line for line in boxes if (line["score"] > 0.25) == side] for side in (True, False))
            runs[name].append(record(f"{image}.png", *listed, below=below))
    (folder / "truth.json").write_text(json.dumps(truth))
    return [write_run(folder / name, records) for name, records in runs.items()]


def _changed(line, random):
    class_id, score, edges = line["class_id"], line["score"], line["box"]
    changes = [
        [],
        [box((class_id + 2) % 3, score, edges)],
        [box(class_id, score, [edges[0] + 3, *edges[1:]])],
        [box(class_id, round(1.1 - score, 2), edges)],
        [line, box(class_id, score, [100, 80, 120, 94])],
    ]
    choice = random.integers(12)
    return changes[choice] if choice < len(changes) else [box(class_id, round(min(1, score + 0.03), 2), edges)]
