"""How fast a gallery opens, filters and scrolls in headless Chromium: python benchmarks/viewer.py FOLDER [IMAGES]

The first call builds a run and an evaluation of 20,000 small images in FOLDER, with 18 boxes each. Later calls
only measure. It needs chromedriver and the development packages.
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np

import detpost

sys.path.append(str(Path(__file__).parents[1]))
from tests.browser import launch

SAMPLE = Path(__file__).parents[1] / "samples/coffee.jpg"
WIDTH, HEIGHT, BOXES, CLASSES, REPEATS = 384, 256, 18, 80, 3
FRAME = "const frame = () => new Promise((done) => requestAnimationFrame(() => setTimeout(done)));"
OPEN = """
    await until(() => $(".tile .mark") && $(".tile img").complete);
    await frame();
    return performance.now();
"""
FILTER = """
    const times = [];
    for (let conf = 20; conf < 60; conf += 4) {
      const start = performance.now();
      set("#threshold [type=range]", conf);
      await frame();
      times.push(performance.now() - start);
    }
    return times;
"""
SCROLL = """
    const times = [];
    for (let step = 0; step < 150; step++) {
      const start = performance.now();
      scrollBy(0, 60);
      await frame();
      times.push(performance.now() - start);
    }
    return times;
"""


def build(folder, count):
    """Write the images as links to one photo, then results and ground truth for them, then both galleries."""
    random = np.random.default_rng(0)
    (folder / "images").mkdir(parents=True)
    cv2.imwrite(str(folder / "photo.jpg"), cv2.resize(cv2.imread(str(SAMPLE)), (WIDTH, HEIGHT)))
    with (folder / "found.jsonl").open("w") as found, (folder / "truth.jsonl").open("w") as truth:
        for number in range(count):
            name = f"IMG_{number}.jpg"
            (folder / "images" / name).hardlink_to(folder / "photo.jpg")
            corners = random.uniform(0, 190, (BOXES, 2))
            boxes = np.hstack([corners, corners + random.uniform(20, 60, (BOXES, 2))]).round(2).tolist()
            labels = zip(random.integers(CLASSES, size=BOXES).tolist(), random.random(BOXES).tolist(), strict=True)
            detections = [
                {"box": box, "class_id": class_id, "label": f"class {class_id}", "score": round(score, 4)}
                for box, (class_id, score) in zip(boxes, labels, strict=True)
            ]
            for file, listed in (found, detections), (truth, detections[:7]):
                print(json.dumps({"image": name, "width": WIDTH, "height": HEIGHT, "detections": listed}), file=file)
    options = {"images": folder / "images", "conf": 0.25}
    detpost.view(folder / "found.jsonl", out=folder / "view", **options)
    detpost.evaluate(folder / "found.jsonl", folder / "truth.jsonl", gallery=folder / "eval", **options)


def main(folder, count=20_000):
    folder = Path(folder)
    if not folder.exists():
        build(folder, int(count))
    print("| Page | Opens | Slider | Scrolling, a frame | 95th percentile |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as profile, launch("chromium", profile) as browser:
        for name in ("view", "eval"):
            opening = [browser.open(folder / name / "index.html").do(FRAME + OPEN) for _ in range(REPEATS)]
            frames, slides = browser.do(FRAME + SCROLL), browser.do(FRAME + FILTER)
            times = statistics.median(slides), statistics.median(frames), np.percentile(frames, 95)
            cells = [name, f"{statistics.median(opening) / 1000:.2f} s", *(f"{time:.0f} ms" for time in times)]
            print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
