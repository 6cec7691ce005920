"""`detpost diff --explain`: load the model, find the images, and add what replaying shows to a comparison."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from detpost.core.detections import Pixels
from detpost.core.joining import join_images
from detpost.detector.api import Detector
from detpost.diff.classify import SERIOUS
from detpost.diff.compare import Comparison, Replay
from detpost.errors import ImageError, UsageError
from detpost.explain.port import MOST_INFERENCES, explain_port
from detpost.jobs.progress import Progress
from detpost.media.images import read_image
from detpost.media.video import read_frame
from detpost.runs.sources import collect
from detpost.settings import PathLike


def explained(
    comparison: Comparison, models: Sequence[PathLike], images: Path | None, save_model: Path | None, progress: Progress
) -> Comparison:
    if not comparison.outcome.count(*SERIOUS):
        return replace(comparison, replay=Replay(["no box has changed, so there is nothing to explain"]))
    read = _reader(comparison, images)
    steps = (step for step in progress(range(MOST_INFERENCES), total=MOST_INFERENCES))
    with closing(steps), Detector(models[0], post_device="cpu") as detector:
        causes, replay = explain_port(comparison, detector, read, lambda: next(steps, None))
    return replace(comparison, causes=causes, replay=replay)


def _reader(comparison: Comparison, images: Path | None) -> Callable[[int], Pixels]:
    """Return what reads the image of a pair, by the pair's number."""
    if (folder := images or comparison.a.source_root or comparison.b.source_root) is None:
        raise UsageError("--explain runs the model again, and needs the images; pass --images FOLDER")
    pairs, sources = comparison.aligned.pairs, collect([str(folder)])
    found: dict[str, str] = {}
    for side in (1, 0):
        joined = join_images((pair[side].image for pair in pairs), sources.keys)
        found |= {pair[0].image: joined[pair[side].image] for pair in pairs if pair[side].image in joined}

    def read(number: int) -> Pixels:
        record, levels = pairs[number][0], comparison.a.info.levels
        if record.image not in found:
            raise UsageError(f"{folder} has no image {record.image}; pass the images that were compared with --images")
        path = sources.root / found[record.image]
        try:
            frame = record.frame
            pixels = read_image(path, levels=levels) if frame is None else read_frame(path, frame, levels=levels)
        except ImageError as error:
            raise UsageError(f"{path}: {error}") from error
        if record.width and pixels.shape[:2] != (record.height, record.width):
            size = f"{pixels.shape[1]}x{pixels.shape[0]}, and was {record.width}x{record.height} in A"
            raise UsageError(f"{path} is {size}; pass the images that were compared with --images")
        return pixels

    return read
