"""From the paths that a user gives to files with keys."""

import glob
import logging
import os
import sys
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from detpost.core.text import counted, read_text
from detpost.errors import UsageError
from detpost.media.images import IMAGE_SUFFIXES
from detpost.media.video import INSTALL, VIDEO_SUFFIXES, has_pyav, is_video
from detpost.runs.patterns import expand, loops
from detpost.runs.run import HEADER, PICTURES, RECORDS, REPORT

log = logging.getLogger("detpost")

LEDGER = Path(".detpost", "ledger.jsonl")  # within a run folder
CROPS, DRAWN = "crops", ".detpost-drawn"  # within a folder that `draw` wrote; the second lists its files

MEDIA_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES

_MAX_LIST_BYTES = 2**30
_UNREAD_VIDEO = f"video; {INSTALL}", f"videos; {INSTALL}"


@dataclass(frozen=True)
class Sources:
    root: Path
    keys: list[str]  # sorted; only these are held, so that a million files stay cheap
    linked: list[Path] = field(default_factory=list)  # where the symbolic links among them lead

    def __len__(self) -> int:
        return len(self.keys)

    def __contains__(self, key: object) -> bool:
        at = bisect_left(self.keys, str(key))
        return self.keys[at : at + 1] == [key]

    def has_folder(self, key: str) -> bool:
        at = bisect_left(self.keys, key + "/")
        return at < len(self.keys) and self.keys[at].startswith(key + "/")

    def items(self) -> Iterator[tuple[str, Path]]:
        return ((key, self.root / key) for key in self.keys)


def collect(sources: Sequence[str | os.PathLike[str]], suffixes: frozenset[str] = IMAGE_SUFFIXES) -> Sources:
    """A file that is named is taken whatever its suffix; in folders and patterns, `suffixes` decide."""
    walk = _Walk(suffixes)
    given = [os.fspath(source) for source in sources]
    for source in given:
        if source == "-":
            walk.add_listed(map(_as_path, _stdin_lines()), "standard input", None)
        elif source.startswith("@") and not os.path.lexists(source):
            listing = Path(source[1:]).expanduser()
            text = read_text(listing, _MAX_LIST_BYTES, "surrogateescape")
            walk.add_listed(_as_path(text.encode(errors="surrogateescape")).split("\n"), source[1:], listing.parent)
        else:
            walk.add_given(source)
    if not walk.files and walk.skipped[_UNREAD_VIDEO]:
        raise UsageError(INSTALL)
    for what, count in walk.skipped.items():
        log.warning("skipped %s", counted(count, *what))
    if not walk.files:
        raise UsageError(f"no pictures were found in {', '.join(given[:3])}")
    try:
        root = os.path.commonpath(list(walk.holders))
    except ValueError:
        raise UsageError("the sources lie on different drives; make a run for each") from None
    linked = walk.linked + [Path(real) for one in walk.holders if (real := os.path.realpath(one)) != one]
    start = len(root.rstrip(os.sep)) + 1
    return Sources(Path(root), sorted({path[start:].replace(os.sep, "/") for path in walk.files}), linked)


def _as_path(content: bytes) -> str:
    return content.decode(sys.getfilesystemencoding(), "surrogateescape")


def _stdin_lines() -> list[bytes]:
    pieces = iter(lambda: sys.stdin.buffer.read(2**20), b"")
    content = b"".join(islice(pieces, _MAX_LIST_BYTES // 2**20 + 1)).removeprefix(b"\xef\xbb\xbf")
    if len(content) > _MAX_LIST_BYTES:
        raise UsageError("the list on standard input is larger than 1 GiB")
    if content.startswith((b"\xff\xd8\xff", b"\x89PNG")):
        raise UsageError("- reads a list of paths from standard input, not a picture")
    return content.split(b"\0") if b"\0" in content else content.splitlines()  # as `find -print0` writes


class _Walk:
    """Paths are absolute strings here: a million Path objects would be slow and large."""

    def __init__(self, suffixes: frozenset[str]) -> None:
        self._suffixes = suffixes
        self._lacks_pyav = suffixes >= VIDEO_SUFFIXES and not has_pyav()
        self.files: list[str] = []
        self.holders: set[str] = set()
        self.linked: list[Path] = []
        self.skipped: Counter[tuple[str, str]] = Counter()

    def add_given(self, source: str) -> None:
        if os.path.lexists(source):
            return self._add(source)
        if "://" in source:
            raise UsageError(f"{source} is an address; download the file first")
        matches = list(expand(source))
        if not matches:
            raise UsageError(
                f"nothing matches {source}" if glob.has_magic(source) else f"there is no file or folder {source}"
            )
        every_level = "**" in source and Path(source).name in ("*", "**")  # so the folders' files match by themselves
        for match in matches:
            if _inside_a_run(match, source):
                self.skipped["file of an earlier run", "files of earlier runs"] += 1
            elif not every_level if os.path.isdir(match) else self._is_wanted(match):
                self._add(match)
        return None

    def add_listed(self, lines: Iterable[str], origin: str, beside: Path | None) -> None:
        """One missing file of a long list becomes a failed record; a list of nothing but missing files is a mistake."""
        home, missing = None, []
        for line in lines:
            bare = line.strip().strip('"')
            spellings = [line, line.strip(), bare, os.path.expanduser(bare.replace("\\", "/").replace("\0", ""))]
            places = ((base, os.path.join(base, one)) for base in ("", beside or "") for one in spellings if one)
            if place := next((place for place in places if os.path.lexists(place[1])), None):
                home = place[0] if home is None else home
                self._add(place[1])
            elif bare and not bare.startswith("#"):
                missing.append(spellings[-1])
        if missing and home is None:
            raise UsageError(f"none of the paths in {origin} exists, such as {missing[0][:200]}")
        for path in missing:  # looked for where the others are, or it would change every key
            self._add(os.path.join(home or "", path))

    def _add(self, source: str) -> None:
        # Links keep their own names, but ".." must be followed as the system follows it.
        folder, name = os.path.split(source)
        path = os.path.abspath(os.path.join(os.path.realpath(folder), name) if ".." in Path(source).parts else source)
        if path.startswith("//"):  # abspath keeps two leading slashes, and commonpath does not
            path = path[1:]
        if os.path.islink(path):
            self.linked.append(Path(os.path.realpath(path)))
        if os.path.isdir(path):
            self.holders.add(path)
            self._descend(path)
        elif self._lacks_pyav and is_video(path):
            raise UsageError(f"{source}: {INSTALL}")
        else:
            self.holders.add(os.path.dirname(path))
            self.files.append(path)

    def _descend(self, top: str) -> None:
        waiting: list[tuple[str, tuple[str, ...]]] = [(top, (os.path.realpath(top),))]
        while waiting:
            folder, ancestors = waiting.pop()
            # Only what a run wrote is left out: --out may name a folder that also holds sources.
            written = _written_in(folder)
            if written:
                self.skipped["run folder", "run folders"] += 1
            try:
                with os.scandir(folder) as entries:
                    for entry in entries:
                        if entry.name.startswith(".") or entry.name in written:
                            continue
                        if real := self._visit(entry, ancestors):
                            waiting.append((entry.path, (*ancestors, real)))
            except OSError as error:
                problem = f"cannot list the folder {folder}: {error.strerror}"
                if folder == top:
                    raise UsageError(problem) from error
                log.warning("%s", problem)
                self.files.append(folder)  # to get a failed record

    def _visit(self, entry: os.DirEntry[str], ancestors: tuple[str, ...]) -> str | None:
        """Take a file, or return the real path of a folder to enter."""
        link = entry.is_symlink()
        real = os.path.realpath(entry.path) if link else os.path.join(ancestors[-1], entry.name)
        is_folder = os.path.isdir(real) if link else entry.is_dir()
        if is_folder and link and loops(real, ancestors):
            self.skipped["link that loops", "links that loop"] += 1
        elif is_folder or self._is_wanted(entry.name):
            if link:
                self.linked.append(Path(real))
            if is_folder:
                return real
            self.files.append(entry.path)
        return None

    def _is_wanted(self, name: str) -> bool:
        if self._lacks_pyav and is_video(name):
            self.skipped[_UNREAD_VIDEO] += 1
            return False
        wanted = os.path.splitext(name)[1].lower() in self._suffixes
        if not wanted:
            self.skipped["file that is no picture", "files that are no pictures"] += 1
        return wanted


def _written_in(folder: str) -> tuple[str, ...]:
    """Return the names that are detpost's own. Any two of a run's files tell, since it may have lost one."""
    is_run = sum(os.path.isfile(os.path.join(folder, name)) for name in (HEADER, RECORDS, LEDGER)) > 1
    drawn = (PICTURES, CROPS) if os.path.isfile(os.path.join(folder, DRAWN)) else ()
    return (HEADER, RECORDS, REPORT, PICTURES, *drawn) if is_run else drawn


def _inside_a_run(match: str, pattern: str) -> bool:
    """Whether a wildcard, not the user's own words, led into a run's pictures."""
    names = {PICTURES, CROPS}.difference(Path(pattern).parts)
    return any(
        part.name in names and part.name in _written_in(str(part.parent))
        for part in (Path(match), *Path(match).parents)
    )
