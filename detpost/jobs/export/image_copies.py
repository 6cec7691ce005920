"""Write labels, and keep them in step with the images beside them.

No later export replaces or removes a copy, which may be the last of its photo. It refuses to mislabel one instead.
"""

import filecmp
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath

from detpost.core.record import Record
from detpost.core.suffixes import IMAGE_SUFFIXES, is_video
from detpost.core.text import first_few
from detpost.core.walk import files_under
from detpost.data.coverage import Gap
from detpost.data.dataset import Dataset
from detpost.data.recorded_images import frame_keys
from detpost.errors import UsageError
from detpost.formats.table import writable
from detpost.formats.writing import ImageKey
from detpost.jobs.export.survey import Survey
from detpost.runs.layout import EXPORTED
from detpost.runs.output_folder import FileSet, OutputFolder, refuse_blurred_folder


def files_to_copy(dataset: Dataset, survey: Survey) -> dict[ImageKey, Path]:
    """Return the file of each image that gets labels. Refuse now if there is one without."""
    files: dict[ImageKey, Path] = {}
    missing = []
    root = dataset.source_root
    images_of = cache(lambda video: {} if root is None else frame_keys(root.absolute(), video))
    for image, frame in survey.positions:
        if Record(image, frame=frame).title not in survey.sizes:
            continue
        if frame is not None and is_video(image):
            raise UsageError(f"--copy-images copies files, and {image} is a video; detect on a folder of its frames")
        key = image if frame is None else images_of(image).get(frame)  # a MOTChallenge sequence has an image for each
        path = None if key is None else dataset.source_path(key)
        if path is None or not Path(path).is_file():
            missing.append(Record(image, frame=frame).title)
        else:
            files[image, frame] = Path(path)
    if missing:
        raise UsageError(
            f"--copy-images: found no file for {first_few(missing)}; pass their folder as --images, "
            "or if you deleted them, repeat the run's command"
        )
    return files


@dataclass(frozen=True)
class LabelledImages:
    """The images of a folder for training. A trainer pairs each with the label file of the same stem."""

    dataset: Dataset
    subfolder: str
    stems: Mapping[ImageKey, str]  # filled in while the label files are made
    sizes: Mapping[str, tuple[int, int]]  # by title, of the images that get labels
    to_copy: Mapping[ImageKey, Path]

    def missing_copies(self, folder: OutputFolder) -> dict[str, Path]:
        """Return the files that have yet to be copied, by the names of their copies."""
        copies = {f"{self.subfolder}/{self.stems[key]}{file.suffix}": file for key, file in self.to_copy.items()}
        return {name: file for name, file in copies.items() if not folder.has_copy(file, name)}

    def refuse_stale(self, folder: OutputFolder, outdated: Iterable[str]) -> None:
        """Refuse to leave an image without its labels, or with another's. It would be learned as background."""
        root = folder.root / self.subfolder
        if not root.is_dir():
            return
        label_folders = {target.folder for target in writable().values() if target.images == self.subfolder}
        parts = (name.partition("/") for name in outdated)
        changing = {_stem(label) for top, _, label in parts if top in label_folders}
        keys = {stem: key for key, stem in self.stems.items() if Record(key[0], frame=key[1]).title in self.sizes}
        stale = []
        for path in files_under(root, IMAGE_SUFFIXES, hidden_files=True):
            name = path.relative_to(root).as_posix()
            stem = _stem(name)
            if stem in changing and (stem not in keys or self._is_another_image(keys[stem], path)):
                stale.append(name)
        if stale:
            raise UsageError(
                f"{folder.path / self.subfolder} holds images that would lose their labels, or get those of another "
                f"image: {first_few(stale)}; move them away, or choose another --out"
            )

    def _is_another_image(self, key: ImageKey, path: Path) -> bool:
        image, frame = key
        if frame is not None:  # the user took it from the video, so there is no file to compare it with
            return False
        source = self.dataset.source_path(image)
        if source is not None and Path(source).is_file():
            return not filecmp.cmp(source, path, shallow=False)
        coverage = self.dataset.coverage
        gap = coverage.identity_gap(image, path) or coverage.photo_gap(path, self.sizes[image], None)
        return gap is not None and gap.code == Gap.SOURCE_CHANGED


def _stem(name: str) -> str:
    return name.removesuffix(PurePosixPath(name).suffix)


def save_labels(out: Path, texts: Iterable[tuple[str, str]], images: LabelledImages | None, overwrite: bool) -> None:
    """Replace a folder's earlier export by these (name, text) pairs, and copy the images. A refusal changes nothing."""
    if images is not None and images.to_copy:
        refuse_blurred_folder(out)
    with OutputFolder(out) as folder:
        files = FileSet(folder, EXPORTED, overwrite)
        names = []
        for name, text in texts:
            files.add(name, text.encode())
            names.append(name)
        copies = {}
        with folder.writing():
            if images is not None:
                images.refuse_stale(folder, files.outdated())
                copies = images.missing_copies(folder)
            files.commit()
            for name, file in copies.items():
                folder.copy(file, name)
            if images is not None and images.to_copy:
                # Labels go first, so that no image is ever without them. But readers distrust an image that is newer.
                for name in names:
                    (folder.root / name).touch()
