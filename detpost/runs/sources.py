"""From the paths that a user gives to files with keys."""

import glob
import os
import re
import sys
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path, PurePath
from typing import TypeVar

from detpost.core.files import real_path
from detpost.core.keys import check_key
from detpost.core.suffixes import is_image, is_video
from detpost.core.text import counted, read_stream, read_text
from detpost.core.walk import walk
from detpost.errors import UsageError, log
from detpost.media.pyav import INSTALL, has_pyav
from detpost.runs.layout import CROPS, drawn_files, gallery_files, is_gallery_file, run_files
from detpost.runs.run import IMAGES
from detpost.settings import PathLike

_Folder = TypeVar("_Folder", bound=PurePath)

_MAX_LIST_BYTES = 2**30
_LIST_ERRORS = "surrogateescape"  # a path need not be UTF-8
_DRAWN = "image that `draw` wrote", "images that `draw` wrote"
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

    def spread(self, most: int) -> list[str]:
        """Return up to `most` keys, evenly spread."""
        count = min(len(self), most)
        return [self.keys[index * len(self) // count] for index in range(count)]

    def paths(self) -> Iterator[Path]:
        return (self.root / key for key in self.keys)

    def items(self) -> Iterator[tuple[str, Path]]:
        return zip(self.keys, self.paths(), strict=True)


def source_path(root: _Folder, key: str) -> _Folder:
    """Return a stored key's file. Raise ImageError if the key would lead out of the folder."""
    check_key(root, key)
    return root / key


def given_paths(given: PathLike | Iterable[PathLike]) -> list[str]:
    """Return the one path or the several that a Python function was given."""
    items = [given] if isinstance(given, str | os.PathLike) or not isinstance(given, Iterable) else list(given)
    if not all(isinstance(item, str | os.PathLike) for item in items):
        raise UsageError("expected one path or several; for images in memory, use detpost.Detector")
    return [os.fspath(item) for item in items]


def collect(sources: Sequence[str | os.PathLike[str]], videos: bool = False) -> Sources:
    """Find the sources. A named file is taken whatever its suffix; in folders and patterns, the suffix decides."""
    finder = _Finder(videos)
    given = [os.fspath(source) for source in sources]
    for source in given:
        if source == "-":
            text = read_stream(sys.stdin.buffer, "standard input", _MAX_LIST_BYTES, _LIST_ERRORS)
            finder.add_listed(_listed_paths(text), "standard input", "")
        elif source.startswith("@") and not os.path.lexists(source):
            listing = Path(source[1:]).expanduser()
            text = read_text(listing, _MAX_LIST_BYTES, _LIST_ERRORS)
            finder.add_listed(_listed_paths(text), source[1:], str(listing.parent))
        else:
            finder.add_given(source)
    if not finder.files and finder.skipped[_UNREAD_VIDEO]:
        raise UsageError(INSTALL)
    for what, count in finder.skipped.items():
        log.warning("skipped %s", counted(count, *what))
    if not finder.files:
        raise UsageError(f"no images were found in {', '.join(given[:3])}")
    return finder.to_sources()


def _listed_paths(text: str) -> list[str]:
    if text.startswith(("\udcff\udcd8\udcff", "\udc89PNG")):
        raise UsageError("- and @ read a list of paths, not an image")
    text = os.fsdecode(text.encode(errors="surrogateescape"))
    return text.split("\0") if "\0" in text else re.split("[\r\n]", text)  # NUL, as `find -print0` writes


class _Finder:
    """Accumulates the files that the user's arguments name, as absolute paths."""

    def __init__(self, videos: bool) -> None:
        self._videos = videos
        self._lacks_pyav = videos and not has_pyav()
        self.files: list[str] = []
        self.skipped: Counter[tuple[str, str]] = Counter()  # by reason, in the singular and the plural
        self._folders: set[str] = set()  # those named, and those of the named files
        self._link_targets: list[Path] = []

    def to_sources(self) -> Sources:
        try:
            root = os.path.commonpath(list(self._folders))
        except ValueError:
            raise UsageError("the sources lie on different drives; make a run for each") from None
        real_folders = set(map(os.path.realpath, self._folders))
        linked = self._link_targets + [Path(folder) for folder in real_folders - self._folders]
        prefix_length = len(root.rstrip(os.sep)) + 1
        return Sources(Path(root), sorted({path[prefix_length:].replace(os.sep, "/") for path in self.files}), linked)

    def add_given(self, source: str) -> None:
        if os.path.lexists(source):
            self._add(source)
        elif "://" in source:
            raise UsageError(f"{source} is an address; download the file first")
        else:
            self._add_pattern(source)

    def _add_pattern(self, pattern: str) -> None:
        matches = list(_matches("", Path(os.path.expanduser(pattern)).parts)) if pattern else []
        if not matches and glob.has_magic(pattern):
            raise UsageError(f"nothing matches {pattern}")
        if not matches:
            raise UsageError(f"there is no file or folder {pattern}")
        matches_every_level = "**" in pattern and Path(pattern).name in ("*", "**")
        drawn_below = cache(drawn_files)
        for match in matches:
            if _is_our_output(match, pattern, drawn_below):
                self.skipped["file of an earlier run", "files of earlier runs"] += 1
            elif os.path.isdir(match):
                if not matches_every_level:  # or the folder's files are among the matches already
                    self._add(match)
            elif self._is_wanted(match):
                self._add(match)

    def add_listed(self, lines: Iterable[str], origin: str, list_folder: str) -> None:
        """Add a list's paths. A missing file gets a failed record, unless all are missing."""
        first_base = None
        missing = []
        for line in lines:
            unquoted = line.strip().strip('"')
            normalised = os.path.expanduser(unquoted.replace("\\", "/").replace("\0", ""))
            found = _first_existing(("", list_folder), (line, line.strip(), unquoted, normalised))
            if found is not None:
                base, spelling = found
                self._add(os.path.join(base, spelling))
                if first_base is None:
                    first_base = base
            elif unquoted and not unquoted.startswith("#"):
                missing.append(normalised)
        if missing and first_base is None:
            raise UsageError(f"none of the paths in {origin} exists, such as {missing[0][:200]}")
        for path in missing:  # looked for where the others are, or it would change every key
            self._add(os.path.join(first_base or "", path))

    def _add(self, source: str) -> None:
        # Links keep their own names, but ".." must be followed as the system follows it.
        if ".." in Path(source).parts:
            folder, name = os.path.split(source)
            source = os.path.join(os.path.realpath(folder), name)
        path = os.path.abspath(source)
        if path.startswith("//"):  # abspath keeps two leading slashes, and commonpath does not
            path = path[1:]
        if os.path.islink(path):
            self._link_targets.append(real_path(path))
        if os.path.isdir(path):
            self._folders.add(path)
            self._descend(path)
        elif self._lacks_pyav and is_video(path):
            raise UsageError(f"{source}: {INSTALL}")
        else:
            self._folders.add(os.path.dirname(path))
            self.files.append(path)

    def _descend(self, top: str) -> None:
        drawn: set[Path] = set()

        def on_error(folder: str, error: OSError) -> None:
            problem = f"cannot list the folder {folder}: {error.strerror}"
            if folder == top:
                raise UsageError(problem) from error
            log.warning("%s", problem)
            self.files.append(folder)  # to get a failed record

        def earlier_results(folder: str) -> set[str]:
            # Only what a run wrote is left out: --out may name a folder that also holds sources.
            names = run_files(folder)
            drawn.update(drawn_files(folder))
            if names:
                self.skipped["run folder", "run folders"] += 1
            return {*names, *gallery_files(folder)}

        for path, kind, target in walk(top, on_error, earlier_results):
            if kind == "loop":
                self.skipped["link that loops", "links that loop"] += 1
            elif drawn and Path(path) in drawn:
                self.skipped[_DRAWN] += 1
            elif kind == "folder" or self._is_wanted(path):
                if target is not None:
                    self._link_targets.append(Path(target))
                if kind == "file":
                    self.files.append(path)

    def _is_wanted(self, name: str) -> bool:
        if self._lacks_pyav and is_video(name):
            self.skipped[_UNREAD_VIDEO] += 1
            return False
        wanted = is_image(name) or (self._videos and is_video(name))
        if not wanted:
            self.skipped["file that is no image", "files that are no images"] += 1
        return wanted


def _first_existing(bases: Sequence[str], spellings: Sequence[str]) -> tuple[str, str] | None:
    for base in bases:
        for spelling in spellings:
            if spelling and os.path.lexists(os.path.join(base, spelling)):
                return base, spelling
    return None


def _matches(path: str, parts: tuple[str, ...]) -> Iterator[str]:
    """Expand a pattern. `glob` alone follows links in circles under "**", and takes a folder "[2020]" for a pattern."""
    if not parts:
        yield path
    elif parts[0] == "**":
        below = walk(path, lambda *_: None)  # as the shell, which matches what it can see
        for folder in (path, *(found.path for found in below if found.kind == "folder")):
            yield from _matches(folder, parts[1:] or ("*",))
    elif os.path.lexists(os.path.join(path, parts[0])):
        yield from _matches(os.path.join(path, parts[0]), parts[1:])
    else:
        for match in glob.iglob(os.path.join(glob.escape(path), parts[0])):
            yield from _matches(match, parts[1:])


def _is_our_output(match: str, pattern: str, drawn_below: Callable[[str], set[Path]]) -> bool:
    """Tell whether a wildcard, and not a name that the user typed, led to a run's, a drawing's or a gallery's files."""
    path = Path(match)
    if is_gallery_file(path):
        return True
    names = {IMAGES, CROPS}.difference(Path(pattern).parts)
    for part in (path, *path.parents):
        if part.name in names and (part.name in run_files(str(part.parent)) or path in drawn_below(str(part.parent))):
            return True
    return False
