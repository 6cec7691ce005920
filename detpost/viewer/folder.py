"""A gallery on the disk: its page, and beside it a folder of files that are named after what they show."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from detpost.errors import UsageError
from detpost.runs.layout import GALLERY, SCRATCH, gallery_files
from detpost.runs.output_file import GALLERY_NOTE, GALLERY_PAGE, check_output, save_output
from detpost.runs.output_folder import OutputFolder, refuse_blurred_folder
from detpost.settings import PathLike, optional_path

INDEX = "index.html"
_MARKER_TEXT = b"detpost keeps a gallery's thumbnails and boxes here. Move this folder together with its page.\n"


def name_for(*facts: object) -> str:
    """Return a file's stem, given all that its content depends on."""
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:24]


class GalleryFolder:
    """Remembers which files the page that is being built uses."""

    def __init__(self, page: Path, output: OutputFolder) -> None:
        self.page = page.absolute()
        self.name = output.path.name
        self._output = output
        self._used = {GALLERY}

    def has_images(self) -> bool:
        return any(name.endswith(".jpg") for name in gallery_files(str(self._output.root)))

    def keep(self, name: str) -> bool:
        """Keep an earlier build's file, and tell whether there is one. A power cut leaves a file empty."""
        with suppress(FileNotFoundError):
            if (self._output.root / name).stat().st_size:
                self._used.add(name)
        return name in self._used

    def write(self, name: str, content: bytes) -> None:
        self._output.write(name, content)
        self._used.add(name)

    def finish(self, text: str) -> None:
        """Save the page, and remove the files that only earlier pages used."""
        save_output(self.page, GALLERY_NOTE + text, GALLERY_PAGE)
        with self._output.writing():
            for name in gallery_files(str(self._output.root)) - self._used:
                self._output.remove(name)


def page_path(out: Path, option: str) -> Path:
    """Return the page that an option names, itself or by its folder."""
    if out.suffix == ".html" and not out.is_dir():
        return out
    if out.is_dir() or not (out.suffix or os.path.lexists(out)):
        return out / INDEX
    raise UsageError(f"{option} must end in .html, or be a folder; not {out}")


def gallery_option(gallery: PathLike | None, portable: bool, other_outputs: Iterable[Path | None]) -> Path | None:
    """Return the page that --gallery names, and refuse now what `open_gallery` would refuse after the work."""
    out = optional_path(gallery)
    if out is None:
        if portable:
            raise UsageError("--portable is for --gallery FOLDER; the file of --html is always fit to send")
        return None
    page = page_path(out, "--gallery")
    if any(other is not None and os.path.realpath(other) == os.path.realpath(page) for other in other_outputs):
        raise UsageError(f"--gallery and another option both name {page}; give each a file of its own")
    _checked_folder(page)
    return page


def _checked_folder(page: Path) -> OutputFolder:
    """Return the folder beside a page. Refuse a page or a folder that is not an earlier gallery's."""
    output = OutputFolder(page.with_name(f"{page.stem}_files"))
    output.advice = "choose another place"
    refuse_blurred_folder(output.path)
    with output.writing():
        check_output(page, GALLERY_PAGE)
        if not (output.root / GALLERY).is_file() and not _is_unused(output.root):
            raise UsageError(f"{output.path} is in the way, and detpost did not write it; choose another place")
    return output


@contextmanager
def open_gallery(page: Path) -> Iterator[GalleryFolder]:
    """Check and lock the folder beside a page."""
    with _checked_folder(page) as output:
        if not (output.root / GALLERY).is_file():
            output.write(GALLERY, _MARKER_TEXT)
        yield GalleryFolder(page, output)


def _is_unused(folder: Path) -> bool:
    if not os.path.lexists(folder):
        return True
    return folder.is_dir() and all(path.name == SCRATCH for path in folder.iterdir())
