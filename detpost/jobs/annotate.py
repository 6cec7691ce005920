"""Detect, draw and write a run folder."""

import json
import logging
from collections.abc import Iterator, Mapping
from itertools import count
from pathlib import Path

from detpost.core.files import write_atomically
from detpost.core.record import Record
from detpost.detector.api import Detector
from detpost.detector.tensors import warn_of_losses
from detpost.errors import ImageError, UsageError
from detpost.formats.records import record_line
from detpost.formats.report import report_block
from detpost.jobs.outcome import record_of
from detpost.media.draw import Style, draw
from detpost.media.images import encode_image, picture_name, read_image

log = logging.getLogger("detpost")


def annotate(
    items: Mapping[str, Path], detector: Detector, out: Path | None, style: Style | None, overwrite: bool
) -> Iterator[Record]:
    folder = out or next(path for number in count(1) if not (path := Path("runs", str(number))).exists())
    if (folder / "run.json").exists() and not overwrite:
        raise UsageError(f"{folder} already holds a run; pass --overwrite or another --out")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / "run.json", json.dumps({"format": 1, **detector.describe()}, indent=1).encode())
    except OSError as error:
        raise UsageError(f"cannot write to {folder}: {error.strerror}; choose another --out") from error
    records = []
    for key, path in items.items():
        try:
            pixels = read_image(path)
            (found,) = detector.infer([detector.prepare(pixels)])
            record = record_of(key, (pixels.shape[1], pixels.shape[0]), found, detector.selection)
            if style is not None and record.error is None:
                target = folder / "images" / picture_name(key)
                target.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(target, encode_image(draw(pixels, record.detections, style), target))
        except ImageError as error:
            record = Record(key, error=str(error))
        if record.error is not None:
            log.warning("%s: %s", key, record.error)
        warn_of_losses(record.detections, detector.selection)
        records.append(record)
        yield record
    write_atomically(folder / "run.json", json.dumps({"format": 1, **detector.describe()}, indent=1).encode())
    write_atomically(folder / "detections.jsonl", "".join(record_line(r) + "\n" for r in records).encode())
    write_atomically(folder / "report.txt", "".join(map(report_block, records)).encode())
    log.info("saved in %s", folder)
