"""Which earlier work a run keeps, and under which key."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from detpost.core.suffixes import is_video
from detpost.errors import UsageError
from detpost.runs.image_names import annotated_name
from detpost.runs.ledger import Entry, digest_of, stamp_of
from detpost.runs.sources import Sources
from detpost.runs.work import Work


class Reuse(NamedTuple):
    work: Work
    entry: Entry  # as the run will have it


def keys_of(work: Work, root: Path | None) -> Iterator[str]:
    """Yield the keys that the work's source may have below `root`: by its path, then as if its folder had moved."""
    if root is not None and root != work.root and (key := _key_below(root, work.source)):
        yield key
    yield work.entry.key


def reusable(earlier: Iterable[Work], sources: Sources, moved: bool = True) -> dict[str, Reuse]:
    """Return the work whose source is unchanged. Of several, the fullest wins, and then the latest."""
    kept: dict[str, Reuse] = {}
    for work in earlier:
        for key in keys_of(work, sources.root):
            path = sources.root / key
            in_place = work.root == sources.root or str(path) == work.source
            if key not in sources or not (in_place or moved) or not (work.is_whole or is_video(key)):
                continue
            if stamp := _stamp_if_unchanged(work.entry, path, in_place):
                if key not in kept or (work.is_whole, work.frames) >= (kept[key].work.is_whole, kept[key].work.frames):
                    entry = _renamed(work.entry, key, sources)._replace(stamp=stamp, complete=work.is_whole)
                    kept[key] = Reuse(work, entry)
                break
    return kept


def grown(earlier: Sequence[Work], failed: Iterable[Path], sources: Sources) -> tuple[Sources, dict[str, Reuse]]:
    """For --add, return the sources with those of the earlier work, and what need not be run."""
    # What failed or is half done gets another try, if its file is there.
    again = [*failed, *(Path(work.source) for work in earlier if not work.entry.complete)]
    again = list(filter(os.path.lexists, again))
    done = [work for work in earlier if work.entry.complete and work.root is not None]
    try:
        holders = {sources.root, *(work.root for work in done if work.root), *(path.parent for path in again)}
        root = Path(os.path.commonpath(holders))
    except ValueError:
        raise UsageError("the sources lie on another drive than the run's; make a run for each") from None
    given = {_key_below(root, str(path)) for path in (*again, *(path for _, path in sources.items()))}
    others = {key: work for work in done if (key := _key_below(root, work.source)) not in given}
    whole = Sources(root, sorted(given | others.keys()), sources.linked)
    kept = reusable(earlier, whole, moved=False)
    for key, work in others.items():
        kept.setdefault(key, Reuse(work, _renamed(work.entry, key, whole)))
    return whole, kept


def is_superseded(work: Work, finished: Mapping[str, Entry], root: Path | None) -> bool:
    """Tell whether the run now holds the same work, so that there is no reason to keep this."""
    old = work.entry
    for key in keys_of(work, root):
        if new := finished.get(key):
            in_place = work.root == root or key != old.key
            if new.digest == old.digest if old.digest else in_place and old.stamp in (None, new.stamp):
                return True
    return False


def spelled_like(root: Path, other: Path) -> Path:
    """Return `root` by the way that leads to `other`, where links give a folder several paths."""
    if not (root.is_relative_to(other) or other.is_relative_to(root)):
        with suppress(ValueError):  # on another drive
            real = os.path.realpath(root)
            way = os.path.normpath(other / os.path.relpath(real, os.path.realpath(other)))
            return Path(way) if os.path.realpath(way) == real else root
    return root


def _key_below(root: Path, path: str) -> str:
    start = str(root).rstrip(os.sep) + os.sep
    return path.removeprefix(start).replace(os.sep, "/") if path.startswith(start) else ""


def _renamed(entry: Entry, key: str, sources: Sources) -> Entry:
    return entry._replace(key=key, annotated=entry.annotated and annotated_name(key, sources))


def _stamp_if_unchanged(entry: Entry, path: Path, in_place: bool) -> str | None:
    if (stamp := stamp_of(path)) is None or entry.stamp is None:
        return None
    if stamp == entry.stamp and (in_place or entry.digest is None):
        return stamp
    same_size = stamp.partition("-")[0] == entry.stamp.partition("-")[0]
    return stamp if entry.digest and same_size and digest_of(path) == entry.digest else None
