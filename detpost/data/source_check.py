"""Check that a source file is the one that results describe: by a run's ledger, or else by the file's header."""

from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from detpost.errors import ImageError
from detpost.runs.ledger import Entry, digest_of, read_ledger, read_ledger_part, size_in, stamp_of
from detpost.settings import PathLike

_TO_THE_SECOND = len("2026-05-06T07:08:09")


class SourceState(Enum):
    SAME = auto()
    CHANGED = auto()
    MISSING = auto()
    UNVERIFIED = auto()  # the ledger is lost, or holds no checksum for a file whose times differ


class Fingerprint(NamedTuple):
    """What a ledger has of a source's content. Either part may be unknown."""

    size: str | None
    checksum: str | None

    def differs_from(self, other: "Fingerprint") -> bool:
        """Tell whether the two are surely of different files."""
        if self.checksum is not None and other.checksum is not None:
            return self.checksum != other.checksum
        return self.size is not None and other.size is not None and self.size != other.size


class SourceCheck:
    """Holds one part of the ledger while sources are asked for in the order of the records, and otherwise all of it."""

    def __init__(self, ledger: Path) -> None:
        self._ledger = ledger.absolute()
        # The entries at hand, and where the next part starts (None once all are held). Threads replace both at once.
        self._held: tuple[dict[str, Entry], int | None] = {}, 0
        self.has_warned = False  # of a file that cannot be verified

    def entry(self, key: str) -> Entry | None:
        entries, offset = self._held
        while key not in entries and offset is not None:
            part, offset = read_ledger_part(self._ledger, offset)
            entries = {entry.key: entry for entry in (read_ledger(self._ledger) if offset is None else part)}
            self._held = entries, offset
        return entries.get(key)

    def state_of(self, key: str, path: PathLike) -> SourceState:
        """Compare the size and the times first. The file is read only if they differ."""
        stamp = stamp_of(path)
        if stamp is None:
            return SourceState.MISSING
        entry = self.entry(key)
        if entry is None:
            return SourceState.UNVERIFIED
        if entry.stamp == stamp:
            return SourceState.SAME
        if entry.stamp is not None and size_in(entry.stamp) != size_in(stamp):
            return SourceState.CHANGED
        checksum = None if entry.digest is None else digest_of(path)
        if checksum is None:
            return SourceState.UNVERIFIED
        return SourceState.SAME if checksum == entry.digest else SourceState.CHANGED

    def fingerprints(self) -> dict[str, Fingerprint]:
        return {
            entry.key: Fingerprint(size_in(entry.stamp) if entry.stamp else None, entry.digest)
            for entry in read_ledger(self._ledger)
        }


def is_another_photo(path: PathLike, size_wh: tuple[int, int], taken: str | None) -> bool:
    """Tell whether a file's header contradicts a record. Tools differ in whether they turn a photo upright."""
    from detpost.media.images import image_size, read_taken  # loads the image libraries, which a run does not need

    with suppress(ImageError):
        if all(size_wh) and sorted(image_size(path)) != sorted(size_wh):
            return True
    stated = None if taken is None else read_taken(path)
    # Other tools leave out the fraction of a second and the time zone.
    return taken is not None and stated is not None and stated[:_TO_THE_SECOND] != taken[:_TO_THE_SECOND]
