"""CPU time and peak memory of `select` and `count` on made-up runs: python benchmarks/questions.py [RECORDS...]"""

import json
import os
import random
import sys
import tempfile
from datetime import datetime, timedelta
from pathlib import Path

from peers import Process

from detpost.runs.layout import LEDGER
from detpost.runs.ledger import Entry, ledger_lines, read_source

NAMES = ["person", "dog", "cat", "car", "traffic light"]
FILTER = "--classes person,dog --conf 0.2 --conf dog=0.6 --region 0,0,400,0,600,600,0,400"
REGIONS = "--region north=0,0,640,320 --region south=0,320,640,640"
COMMANDS = [
    "select",
    f"select {FILTER}",
    "select --empty --conf 0.9999",
    "count",
    f"count {FILTER} --by folder",
    "count --by image",
    "count --by image --csv",
    "count --by image --json",
    "count --by folder --depth 1 --by hour",
    f"count {REGIONS} --by region --by day",
    "count --by event --csv",
    "count --events --by folder",
]
TRACKED_COMMANDS = [
    "count --by frame --csv",
    f"count --tracks {REGIONS} --by region",
    "count --line 300,0,300,640 --by hour",
]
START = datetime(2026, 5, 6)


def write_run(folder, images, listed=5, below=3):
    rng = random.Random(0)

    def box(low, high):
        left, top, class_id = round(rng.uniform(0, 500), 2), round(rng.uniform(0, 500), 2), rng.randrange(len(NAMES))
        label = {"class_id": class_id, "label": NAMES[class_id], "score": round(rng.uniform(low, high), 4)}
        return {"box": [left, top, round(left + 90, 2), round(top + 90, 2)], **label, "also": []}

    (folder / LEDGER).parent.mkdir(exist_ok=True)
    with (folder / "detections.jsonl").open("w") as file, (folder / LEDGER).open("wb") as ledger:
        for number in range(images):
            record = {"image": f"camera{number // 1000:03}/{number:06}.jpg", "width": 640, "height": 640}
            record["detections"] = [box(0.25, 1) for _ in range(listed)]
            record["below"] = [box(0.125, 0.25) for _ in range(below)]
            record["taken"] = (START + timedelta(seconds=number // 3 * 600 + number % 3)).isoformat()
            file.write(json.dumps(record) + "\n")
            source = folder / record["image"]
            source.parent.mkdir(exist_ok=True)
            source.touch()
            ledger.write(ledger_lines([read_source(record["image"], source)[0]._replace(has_more_pages=False)]))
    header = {"format": 1, "card": {"names": NAMES}, "settings": {"conf": 0.25, "floor": 0.125}, "records": images}
    (folder / "run.json").write_text(json.dumps(header | {"sources": {"root": str(folder)}}))


def write_tracked_video(folder, frames, listed=8):
    """Each object takes 100 frames to drive through the image."""
    with (folder / "detections.jsonl").open("w") as file:
        for frame in range(frames):
            record = {"image": "clip.mp4", "frame": frame, "time": frame / 25, "width": 640, "height": 640}
            record["taken"] = (START + timedelta(seconds=frame / 25)).isoformat()
            record["detections"] = []
            for lane in range(listed):
                passed, step = divmod(frame + 12 * lane, 100)
                box = [5.5 * step, 70 * lane, 5.5 * step + 90, 70 * lane + 60]
                label = {"class_id": 3, "label": NAMES[3], "score": 0.9, "also": []}
                record["detections"].append({"box": box, **label, "track": passed * listed + lane + 1})
            file.write(json.dumps(record) + "\n")
    header = {"format": 1, "card": {"names": NAMES}, "settings": {"conf": 0.25}, "records": frames, "tracked": True}
    (folder / LEDGER).write_bytes(ledger_lines([Entry("clip.mp4", None)]))
    (folder / "run.json").write_text(json.dumps(header))


def cpu_seconds():
    times = os.times()
    return times.children_user + times.children_system


def measure(folder, records, commands):
    for command in commands:
        job = Process(folder / "none", sys.executable, "-m", "detpost", *command.split(), folder)
        start = cpu_seconds()
        job()
        print(f"{records:,} records, {cpu_seconds() - start:.1f} s, {job.peak_mib:.0f} MiB: {command}", flush=True)


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for records in map(int, sys.argv[1:] or (10_000, 100_000)):
            write_run(folder, records)
            measure(folder, records, COMMANDS)
            write_tracked_video(folder, records)
            measure(folder, records, TRACKED_COMMANDS)


if __name__ == "__main__":
    main()
