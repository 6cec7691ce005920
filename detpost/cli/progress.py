"""What the user sees while records come in."""

import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from detpost.cli import console

if TYPE_CHECKING:
    from detpost.core.record import Record
    from detpost.runs.sources import Sources

_MOST_LISTED = 20


def total_of(sources: "Sources", every: int) -> int | None:
    """Count images and frames, if a bar can be shown at all."""
    from detpost.jobs.detect.video import expected_records

    return expected_records(sources, every) if sys.stderr.isatty() else None


def with_bar(records: Iterable["Record"], total: int | None) -> Iterator["Record"]:
    """Pass records on, with a progress bar if stderr is a terminal."""
    if not sys.stderr.isatty():
        yield from records
        return
    from tqdm import tqdm

    with tqdm(total=total, unit=" images", leave=False, dynamic_ncols=True, smoothing=0.05) as bar:
        for record in records:
            yield record
            bar.unit = " images" if record.frame is None else " frames"
            bar.update()


def show(records: Iterable["Record"], total: int | None, as_json: bool, stop_unread: bool) -> bool:
    """Print the report or the records. Return False if `stop_unread` ended the work because the reader left."""
    from detpost.runs.records import record_line
    from detpost.runs.report import report_block

    many = total is None or total > _MOST_LISTED
    on_screen = sys.stdout.isatty()
    listing = as_json or not (many and on_screen and sys.stderr.isatty())
    if not (listing and on_screen) and total != 1:
        records = with_bar(records, total)
    for record in records:
        if listing and not console.result(record_line(record) + "\n" if as_json else report_block(record)):
            if stop_unread:
                return False
            listing = False
    return True
