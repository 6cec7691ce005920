"""The names that detpost writes into folders, so that a later command knows them for its own."""

import os
import re
from pathlib import Path

from detpost.runs.manifest import read_manifest
from detpost.runs.run import HEADER, IMAGES, RECORDS, REPORT

SCRATCH = ".detpost"  # in any output folder; only a run keeps it
LEDGER = Path(SCRATCH, "ledger.jsonl")
CROPS = "crops"
DRAWN = ".detpost-drawn"  # the manifest of `draw`
EXPORTED = ".detpost-export"  # the manifest of `export`
BLURRED = ".detpost-blurred"  # an empty file that marks a folder of `draw --blur`
GALLERY = "detpost-gallery.txt"  # marks the folder beside a page that `view` wrote

_GALLERY_FILE = re.compile(r"[0-9a-f]{24}(\.js|\.jpg|-large\.jpg)|\.lock")  # earlier releases left the lock


def run_files(folder: str) -> tuple[str, ...]:
    """Return the names in a folder that belong to a run. It may have lost one of its three files."""
    present = sum(os.path.isfile(os.path.join(folder, name)) for name in (HEADER, RECORDS, LEDGER))  # noqa: PTH113, PTH118
    return (HEADER, RECORDS, REPORT, IMAGES) if present > 1 else ()


def drawn_files(folder: str) -> set[Path]:
    """Return the images that `draw` wrote below a folder. The user's own may lie among them."""
    if not os.path.isfile(os.path.join(folder, DRAWN)):  # noqa: PTH113, PTH118
        return set()
    return {Path(folder, listed.name) for listed in read_manifest(Path(folder, DRAWN))}


def gallery_files(folder: str) -> set[str]:
    """Return the names that `view` wrote into a folder."""
    if not os.path.isfile(os.path.join(folder, GALLERY)):  # noqa: PTH113, PTH118
        return set()
    return {GALLERY, *filter(_GALLERY_FILE.fullmatch, os.listdir(folder))}  # noqa: PTH208


def is_gallery_file(path: Path) -> bool:
    return _GALLERY_FILE.fullmatch(path.name) is not None and path.with_name(GALLERY).is_file()
