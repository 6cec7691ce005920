"""Drawing 100 boxes with captions, beside supervision: python benchmarks/drawing.py"""

import statistics

import numpy as np
import supervision
from timing import interleaved, ratio

from detpost import Detections
from detpost.drawing.draw import draw
from detpost.model.catalog import label_list

BOXES, SCENES, ROUNDS = 100, 20, 9


def scenes(width, height):
    rng, names = np.random.default_rng(0), dict(enumerate(label_list("coco80")))
    for _ in range(SCENES):
        corners = rng.uniform(0, 0.7, (BOXES, 2))
        boxes = np.hstack([corners, corners + rng.uniform(0.03, 0.3, (BOXES, 2))]) * (width, height, width, height)
        yield Detections.of(boxes, rng.uniform(0.25, 1, BOXES), rng.integers(0, 80, BOXES), names)


def compare(width, height):
    pixels, found = np.full((height, width, 3), 128, np.uint8), list(scenes(width, height))
    boxes, captions = supervision.BoxAnnotator(), supervision.LabelAnnotator()

    def theirs():
        for one in found:
            detections = supervision.Detections(one.boxes, confidence=one.scores, class_id=one.class_ids)
            labels = [f"{label} {score:.0%}" for label, score in zip(one.labels, one.scores, strict=True)]
            captions.annotate(boxes.annotate(pixels.copy(), detections), detections, labels)

    def ours():
        for one in found:
            draw(pixels, one)

    seconds = interleaved({"detpost": ours, "supervision": theirs}, ROUNDS)
    times = ", ".join(f"{name} {statistics.median(spent) / SCENES * 1e3:.1f} ms" for name, spent in seconds.items())
    print(f"{width}x{height}: {times}: {ratio(seconds['supervision'], seconds['detpost'])}")


if __name__ == "__main__":
    compare(640, 480)
    compare(1920, 1080)
