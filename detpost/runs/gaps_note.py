"""One line that says what a run lacks. It travels in the run's exports, which have no other place for that.

It is a URL's query, such as `detpost-gaps:cut-off=a.jpg;left-out=b.jpg`, so no format needs to escape it.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path
from urllib.parse import parse_qs, quote

from detpost.core.text import decode_text, opened

MARK = "detpost-gaps:"
_NOTE = re.compile(rf"{MARK}([\w.~%=;-]*)", re.ASCII)
NOTE_FILE = "DETPOST-GAPS"  # holds the note of an export with a file for each image
_LONGEST_LIST = 8000  # letters; a spreadsheet's cell holds 32,767
_LONGEST_REGION = 2000


@dataclass(frozen=True)
class GapsNote:
    """Images are given by their titles. One that cannot be found again stands for all."""

    unfinished: bool = False
    cut_off: Collection[str] = ()
    invalid: Collection[str] = ()  # the model's output held NaN or infinity
    left_out: Collection[str] = ()
    classes: Collection[str] = ()  # the names of the only classes that it can hold; none for all
    every: int = 1  # only one in so many of a video's frames was run
    region: str = ""  # the corners of each --region that it was cut down to
    from_report: bool = False  # it was made of a report on its own, which hides what its run left out
    tracks_only: bool = False  # the boxes that were in no track are left out
    doubted: bool = False  # it may lack boxes of a class, or describe other files, in ways that it cannot list

    def to_text(self) -> str:
        """Return the note, or "" if nothing is lacking."""
        left_out = _fields("left-out", self.left_out)
        fields = ["unfinished=yes"] if self.unfinished or len(left_out) > _LONGEST_LIST else []
        if self.every > 1:
            fields.append(f"every={self.every}")
        if self.from_report:
            fields.append("from=report")
        if self.tracks_only:
            fields.append("only=tracks")
        if self.doubted:
            fields.append("proof=none")
        if self.region:
            fields.append(_fields("region", [self.region[:_LONGEST_REGION]]))
        for name, titles in {"cut-off": self.cut_off, "invalid": self.invalid}.items():
            listed = _fields(name, titles)
            fields.append(listed if len(listed) <= _LONGEST_LIST else f"{name}=all")
        if len(left_out) <= _LONGEST_LIST:
            fields.append(left_out)
        # A class that does not fit is taken as not searched, which is the safe side.
        fields.append(f"{_fields('class', self.classes)};"[:_LONGEST_LIST].rpartition(";")[0])
        return MARK + ";".join(filter(None, fields)) if any(fields) else ""


def _fields(name: str, values: Collection[str]) -> str:
    return ";".join(f"{name}={quote(value, safe='', errors='replace')}" for value in sorted(values))


def read_note(path: Path) -> GapsNote | None:
    """Return the note that stands anywhere in a file."""
    if not path.is_file():
        return None
    with opened(path) as file:
        # A note is shorter than a piece, so it lies whole in two neighbours.
        neighbours = pairwise(chain(decode_text(file, "replace"), [""]))
        joined = next((first + second for first, second in neighbours if MARK in first + second[: len(MARK)]), "")
    found = _NOTE.search(joined)
    if found is None:
        return None
    fields = parse_qs(found[1], separator=";")
    steps = [int(step) for step in fields.get("every", ()) if re.fullmatch("[0-9]{1,9}", step)]
    return GapsNote(
        unfinished="unfinished" in fields,
        cut_off=fields.get("cut-off", ()),
        invalid=fields.get("invalid", ()),
        left_out=fields.get("left-out", ()),
        classes=fields.get("class", ()),
        every=max([1, *steps]),
        region=fields.get("region", [""])[0],
        from_report="from" in fields,
        tracks_only="only" in fields,
        doubted="proof" in fields,
    )
