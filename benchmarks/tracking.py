"""Time `detpost track` on a generated run, beside ByteTrack on the same boxes.

    python benchmarks/tracking.py FOLDER [--minutes 60] [--peer PYTHON] [--build-only]

FOLDER keeps the run between calls. PYTHON is an interpreter with Roboflow's `trackers`, and times its ByteTrack on the
first minute. That time leaves out reading and writing, so it is set beside both the command and tracking in memory.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

FPS, OBJECTS, WIDTH, HEIGHT = 30, 20, 1920, 1080
PEER_FRAMES = 60 * FPS


def frames(count: int):
    """Yield rows of box and score. Objects cross the image, and are missed or weak in some frames."""
    rng = np.random.default_rng(0)
    places, speeds, sizes = (
        rng.uniform(0, (WIDTH, HEIGHT), (OBJECTS, 2)),
        np.zeros((OBJECTS, 2)),
        np.zeros((OBJECTS, 2)),
    )
    is_new = np.ones(OBJECTS, bool)
    for _ in range(count):
        new = int(is_new.sum())
        speeds[is_new], sizes[is_new] = rng.uniform((2, -0.5), (8, 0.5), (new, 2)), rng.uniform(50, 120, (new, 2))
        places += speeds
        boxes = np.hstack([places - sizes / 2, places + sizes / 2]) + rng.normal(0, 1.5, (OBJECTS, 4))
        scores = np.where(rng.random(OBJECTS) < 0.03, 0.2, rng.uniform(0.6, 0.95, OBJECTS))
        yield np.column_stack([boxes.round(2), scores.round(4)])[rng.random(OBJECTS) > 0.02]
        is_new = places[:, 0] > WIDTH
        places[is_new] = rng.uniform(0, (1, HEIGHT), (int(is_new.sum()), 2))


def build(run: Path, count: int) -> None:
    run.mkdir(parents=True, exist_ok=True)
    with (run / "detections.jsonl").open("w") as file:
        for frame, rows in enumerate(frames(count)):
            record = {"image": "road.mp4", "frame": frame, "time": round(frame / FPS, 6), "width": WIDTH}
            record |= {"height": HEIGHT, "detections": [], "below": []}
            for *box, score in sorted(rows.tolist()):
                entry = {"box": box, "class_id": 0, "label": "car", "score": score, "also": []}
                record["detections" if score > 0.25 else "below"].append(entry)
            file.write(json.dumps(record) + "\n")
    header = {"format": 1, "settings": {"conf": 0.25, "floor": 0.125}, "records": count}
    (run / "run.json").write_text(json.dumps(header))


def bytetrack_seconds() -> float:
    import supervision
    import trackers

    inputs = [
        supervision.Detections(rows[:, :4], confidence=rows[:, 4], class_id=np.zeros(len(rows), int))
        for rows in frames(PEER_FRAMES)
    ]
    tracker = trackers.ByteTrackTracker(frame_rate=FPS)
    start = time.process_time()
    for detections in inputs:
        tracker.update(detections)
    return time.process_time() - start


def in_memory_seconds() -> float:
    import scipy.optimize  # noqa: F401 (its import is no part of the work)

    from detpost.core.detections import Detections
    from detpost.core.record import Record
    from detpost.tracking.video import track_video

    records = [
        Record("road.mp4", WIDTH, HEIGHT, Detections.of(rows[:, :4], rows[:, 4], np.zeros(len(rows))), frame=frame)
        for frame, rows in enumerate(frames(PEER_FRAMES))
    ]
    start = time.process_time()
    for _ in track_video(records):
        pass
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--peer")
    parser.add_argument("--build-only", action="store_true")
    parser.add_argument("--as-peer", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_peer:
        print(bytetrack_seconds())
        return
    count = round(options.minutes * 60 * FPS)
    run = options.folder / f"{count}-frames"
    if not (run / "run.json").exists():
        build(run, count)
    if options.build_only:
        return

    shutil.rmtree(options.folder / "tracked", ignore_errors=True)  # replacing a run would read it first
    start = time.perf_counter()
    command = [sys.executable, "-m", "detpost", "track", run, "-o", options.folder / "tracked"]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    seconds = time.perf_counter() - start
    if status:
        raise SystemExit("detpost track failed")
    cpu_seconds = usage.ru_utime + usage.ru_stime
    print(f"{count:,} frames: {seconds:.1f} s ({cpu_seconds:.1f} s of CPU), peak {usage.ru_maxrss / 1024:.0f} MiB")
    milliseconds = {"detpost track": 1000 * cpu_seconds / count, "in memory": 1000 * in_memory_seconds() / PEER_FRAMES}
    if options.peer:
        printed = subprocess.check_output([options.peer, __file__, options.folder, "--as-peer"])
        milliseconds["ByteTrack"] = 1000 * float(printed) / PEER_FRAMES
    for name, each in milliseconds.items():
        ratio = f", {each / milliseconds['ByteTrack']:.2f} of ByteTrack's time" if options.peer else ""
        print(f"{name}: {each:.3f} ms of CPU a frame{ratio}")


if __name__ == "__main__":
    main()
