"""From a detector's answers to records, annotated images and a run folder."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detpost.core.bands import Bands
from detpost.core.candidates import Selection
from detpost.core.detections import Detections
from detpost.core.record import Record
from detpost.core.text import counted
from detpost.drawing.draw import Style, draw
from detpost.errors import ImageError
from detpost.media.images import encode_image, picture_name
from detpost.runs.claim import refuse_sources_inside
from detpost.runs.image_names import free_name
from detpost.runs.journal import Entry, Journal
from detpost.runs.records import as_stored
from detpost.runs.run import PICTURES
from detpost.runs.sources import Sources
from detpost.runs.tally import Tally

log = logging.getLogger("detpost")


def describe_sources(sources: Sources, out: Path | None) -> dict[str, Any]:
    described = {"root": str(sources.root), "count": len(sources)}
    with suppress(ValueError):  # on another drive
        way = os.path.relpath(os.path.realpath(sources.root), os.path.realpath(out or "runs/1"))
        described["from_run"] = Path(way).as_posix()
    return described


def describe_drawing(style: Style | None) -> dict[str, Any]:
    return (
        {"images": False}
        if style is None
        else {"images": True, **asdict(style), "font": style.font and style.font.name}
    )


def rendered(record: Record, pixels: NDArray[np.uint8], name: str, style: Style) -> tuple[Record, bytes | None]:
    """Return the record and its picture, or a failed record if the format cannot hold the picture."""
    try:
        return record, encode_image(draw(pixels, record.detections, style), name)
    except ImageError as error:
        return Record(record.image, error=str(error)), None


def write_run(
    out: Path | None,
    header: dict[str, Any],
    results: Iterable[tuple[Record, NDArray[np.uint8] | None]],
    style: Style | None,
    overwrite: bool,
    sources: Sources | None = None,
) -> Iterator[Record]:
    """Write records, which come in their keys' order with their pixels, and pass them on."""
    header = header | {"drawing": describe_drawing(style)}
    if sources is not None:
        header["sources"] = describe_sources(sources, out)
        if out is not None:
            refuse_sources_inside(out / PICTURES, sources)
    tally = Tally()
    with Journal(out, header, overwrite) as journal:
        journal.refuse_detected()
        if sources is not None:
            journal.refuse_other_sources(sources)
        journal.start(lambda key: Entry(key, None))
        for record, pixels in results:
            name, picture = free_name(picture_name(record.image), record.image, sources), None
            if style is not None and pixels is not None and record.error is None:
                record, picture = rendered(record, pixels, name, style)
            journal.add(record, Entry(record.image, None, name if picture else None), picture)
            tally.add(record)
            yield record
        journal.finish(header)
    tally.warn_of_losses(header["settings"]["max_det"])
    tally.folder = journal.folder
    for line in tally.summary():
        log.info("%s", line)


def record_of(
    key: str, size_wh: tuple[int, int], found: Detections | ImageError, selection: Selection, bands: Bands | None = None
) -> Record:
    if isinstance(found, ImageError):
        return Record(key, error=str(found))
    above = found.scores > selection.conf32
    if found.invalid and not above.any():
        # With broken outputs, "nothing there" would be a guess.
        return Record(key, error=f"{counted(found.invalid, 'row')} of the model's output held NaN or infinity")
    if bands is not None:
        found = bands.predict(found, size_wh)
    return Record(key, *size_wh, as_stored(found[above]), as_stored(found[~above]))
