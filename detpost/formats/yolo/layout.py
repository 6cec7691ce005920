"""Finding the label files and images of a YOLO data set."""

# os.path answers False for a name too long to exist, where Path raises.
# ruff: noqa: PTH110, PTH112, PTH113

import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from detpost.core.documents import checked_yaml
from detpost.core.joining import join_images
from detpost.core.labels import read_names
from detpost.core.suffixes import IMAGE_SUFFIXES
from detpost.core.text import read_text
from detpost.core.walk import files_under
from detpost.errors import FormatError
from detpost.formats.reading import LABELS, MAX_LABEL_BYTES, SUBSETS, Notes, label_files
from detpost.shapes.keypoints import Skeleton

MAX_SETTINGS_BYTES = 2**20
_LONGEST_PATH = 4096
YAML_SUFFIXES = (".yaml", ".yml")
_NAMES_FILES = ("data.y*ml", "dataset.yaml", "classes.txt", "*.names", "names.txt", "names", "_darknet.labels")
_IMAGE_FOLDERS = ("images", "JPEGImages")
_VALIDATION = "val|valid|validation"


@dataclass(frozen=True)
class PoseSettings:
    """What a data.yaml says of keypoints."""

    shape: tuple[int, int] | None = None  # the number of points, and of a point's values
    sigmas: Any = None
    certain: bool = False  # the file is known to be about these very labels
    point_names: Any = None  # a list for each class id
    mirror: Any = None

    def skeleton(self, class_id: int) -> Skeleton:
        """Return what is said of a class's keypoints, as far as it fits their number."""
        skeleton = Skeleton.numbered(self.shape[0] if self.shape else 0)
        count = len(skeleton.names)
        names = self.point_names.get(str(class_id)) if isinstance(self.point_names, dict) else None
        if isinstance(names, list) and len(names) == count:
            skeleton = Skeleton(tuple(map(str, names)))
        if isinstance(self.mirror, list) and sorted(map(str, self.mirror)) == sorted(map(str, range(count))):
            skeleton = skeleton._replace(stated_mirror=tuple(map(int, self.mirror)))
        return skeleton


@dataclass(frozen=True)
class YoloLayout:
    labels: dict[Path, Path | None]  # by image, which need not exist; a label file stands in for an unknown one
    names: dict[int, str]
    complete: bool  # images without objects are listed too
    pose: PoseSettings = PoseSettings()


def find_layout(path: Path, notes: Notes) -> YoloLayout:
    """Find the labels that a folder, data.yaml, obj.data or list of images stands for."""
    if path.is_dir():
        settings = settings_in(path)
        if settings is not None:
            return find_layout(settings, notes)
        labels, complete = _folder(path, _labels_of(path) if has_labels_elsewhere(path) else path, notes)
        return YoloLayout(labels, names_beside(path), complete, pose_beside(path))
    if path.suffix.lower() in YAML_SUFFIXES:
        return _from_yaml(path, notes)
    if path.suffix.lower() == ".data":
        return _from_darknet(path, notes)
    return YoloLayout(_listed(path, path.parent, notes), names_beside(path.parent), True, pose_beside(path.parent))


def has_labels_elsewhere(folder: Path) -> bool:
    """Tell whether this is a folder of images, such as images/val, with a twin that holds the labels."""
    is_for_images = folder.name != LABELS and "images" in folder.absolute().parts[-2:]
    return is_for_images and not any(folder.glob("*.txt")) and _labels_of(folder) != folder


def settings_in(folder: Path) -> Path | None:
    """Find the file that says which of a folder's images are for validation."""
    for pattern, keys in (("data.y*ml", _VALIDATION), ("dataset.y*ml", _VALIDATION), ("*.data", SUBSETS)):
        for file in _files_like(folder, pattern):
            if re.search(rf"(?mi)^[ \t]*({keys})\s*[:=]", read_text(file, MAX_SETTINGS_BYTES)):
                return file
    return None


def _files_like(folder: Path, pattern: str) -> list[Path]:
    """Match in any case, as Windows does, where these files are often made."""
    any_case = re.sub("[a-z]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", pattern)
    return sorted(file for file in folder.glob(any_case) if file.is_file())


def _absolute(path: Path) -> Path:
    """Make a path absolute, but keep links: a linked image's labels lie beside the link."""
    return Path(os.path.normpath(path.absolute()))


def _swapped(path: Path, old: Collection[str], new: str) -> Path:
    parts = list(_absolute(path).parts)
    places = [place for place, part in enumerate(parts) if part in old]
    if places:
        parts[places[-1]] = new
    return Path(*parts)


def _labels_of(path: Path) -> Path:
    swapped = _swapped(path, _IMAGE_FOLDERS, LABELS)
    return swapped if os.path.isdir(swapped) else path


def _label_paths(image: Path) -> list[Path]:
    """Return where an image's labels may be: in the twin folder, or beside it."""
    return [_swapped(image, _IMAGE_FOLDERS, LABELS).with_suffix(".txt"), image.with_suffix(".txt")]


def _folder(images: Path, labels: Path, notes: Notes) -> tuple[dict[Path, Path | None], bool]:
    """Return the label file of each image, and whether the images themselves were found."""
    files = {_absolute(file) for file in label_files(labels)}
    if images == labels:
        images = _images_of(labels)
    paired = _paired(files_under(_absolute(images), IMAGE_SUFFIXES) if os.path.isdir(images) else [], files)
    if not any(paired.values()):  # then those images are something else, such as a trainer's plots
        return {file: file for file in sorted(files)}, False
    for file in sorted(files - set(paired.values())):
        paired[_swapped(file, (LABELS,), "images")] = file
        notes.add("label file", "without an image", file)
    return paired, True


def _images_of(labels: Path) -> Path:
    if (labels / LABELS).is_dir():
        labels = labels / LABELS
    twin = _swapped(labels, (LABELS,), "images")
    return twin if twin.is_dir() and not files_under(labels, IMAGE_SUFFIXES) else labels


def _paired(images: list[Path], files: set[Path]) -> dict[Path, Path | None]:
    """Give each image the label file in its usual place, or else a spare one of its name."""
    paired = {image: next((file for file in _label_paths(image) if file in files), None) for image in images}
    spare = sorted(files - set(paired.values()))
    unlabelled = [str(image) for image, file in paired.items() if file is None]
    for file_name, image_name in join_images(map(str, spare), unlabelled).items():
        paired[Path(image_name)] = Path(file_name)
    return paired


def _tails(text: str, *bases: Path) -> Iterator[Path]:
    """Yield each tail of a path under each base, as it may come from another machine."""
    path = Path(text.strip()[:_LONGEST_PATH].replace("\\", "/"))
    for start in range(max(len(path.parts), 1)):
        for base in bases:
            yield _absolute(base.joinpath(*path.parts[start:]))


def _listed(path: Path, base: Path, notes: Notes) -> dict[Path, Path | None]:
    labels: dict[Path, Path | None] = {}
    for line in filter(str.strip, read_text(path, MAX_LABEL_BYTES).split("\n")):
        choices = [choice for choice in _tails(line, path.parent, base) if choice.name]
        image = _listed_image(choices)
        if image is None:
            notes.add("listed image", "in a folder that is not there, left out", f"{path}, {line[:200]}")
        else:
            labels[image] = next(filter(os.path.isfile, _label_paths(image)), None)
    if not any(labels.values()):
        raise FormatError(f"{path}: no label file was found for the images that it lists; name the labels' folder")
    return labels


def _listed_image(choices: list[Path]) -> Path | None:
    """Return the first path that has a file or labels, or else the first whose folder is there."""
    for image in choices:
        if any(map(os.path.isfile, (*_label_paths(image), image))):
            return image
    for image in choices:
        if os.path.isdir(image.parent) or os.path.isdir(_labels_of(image.parent)):
            return image
    return None


def _from_darknet(path: Path, notes: Notes) -> YoloLayout:
    entries = dict(re.findall(r"^[ \t]*(\w+)[ \t]*=[ \t]*(\S.*)", read_text(path, MAX_SETTINGS_BYTES), re.M))

    def named(key: str) -> Path | None:
        return next(filter(os.path.isfile, _tails(entries[key], path.parent)), None) if key in entries else None

    labels: dict[Path, Path | None] = {}
    for subset in _subsets(entries, path, notes) or ["valid"]:
        listing = named(subset)
        if listing is None:
            raise FormatError(
                f"{path}: found no list for {subset} = {entries.get(subset, '')}; name the labels' folder"
            )
        labels |= _listed(listing, path.parent, notes)
    names_file = named("names")
    names = dict(enumerate(read_names(names_file))) if names_file else names_beside(path.parent)
    return YoloLayout(labels, names, True)


def _subsets(settings: Mapping[str, Any], path: Path, notes: Notes) -> list[str]:
    """Return the key of the validation subset, or else those of all. CVAT lets the user name them."""
    given = {key: value for key, value in settings.items() if value and value not in ("null", "~")}
    keys = [key for key in given if re.fullmatch(_VALIDATION, key, re.I)]
    if keys:
        return [min(keys, key=len)]
    keys = [
        key
        for key, value in given.items()
        if re.fullmatch(SUBSETS, key, re.I)
        or (key != "names" and isinstance(value, str) and value.endswith(f"{key}.txt"))
    ]
    if keys:
        notes.add("data set", f"without a validation subset, read as {' and '.join(keys)}", path)
    return keys


def _settings(path: Path) -> dict[str, Any]:
    text = read_text(path, MAX_SETTINGS_BYTES)
    with checked_yaml(text, path):
        document = yaml.load(text, yaml.BaseLoader)
    return document if isinstance(document, dict) else {}


def _from_yaml(path: Path, notes: Notes) -> YoloLayout:
    settings = _settings(path)
    entries = []
    for subset in _subsets(settings, path, notes):
        given = settings[subset]
        entries += [(subset, entry) for entry in (given if isinstance(given, list) else [given])]
    root = settings.get("path") or "."
    if not entries or not all(isinstance(value, str) for value in (*(entry for _, entry in entries), root)):
        raise FormatError(f'{path}: expected "val:" with a folder or a list file; or name the labels\' folder itself')
    here = path.absolute().parent
    bases = [*filter(os.path.isdir, _tails(root, here, here.parent, here.parent / "datasets")), here]
    labels: dict[Path, Path | None] = {}
    complete = True
    for subset, entry in entries:
        source = _subset_path(path, bases, subset, entry)
        if os.path.isfile(source):
            labels |= _listed(source, bases[0], notes)
        else:
            found, has_images = _folder(source, _labels_of(source), notes)
            labels |= found
            complete &= has_images
    names = dict(enumerate(read_names(path))) if settings.get("names") else {}
    return YoloLayout(labels, names, complete, _pose(settings, "kpt_shape" in settings))


def _subset_path(path: Path, bases: list[Path], subset: str, entry: str) -> Path:
    """Find the folder or list that an entry of a data.yaml means."""
    here = path.absolute().parent
    inside = re.sub(r"^(\.\.[/\\])+", "", entry)  # Roboflow writes ../valid/images for a folder beside the file
    near = [_absolute(base / spelling.replace("\\", "/")) for base in bases for spelling in (inside, entry)]
    # One last name alone, such as "images", could be any split.
    moved = [choice for choice in _tails(entry, here) if choice.parent != here or choice.suffix]
    for choice in (*near, *moved):
        if os.path.exists(choice) or os.path.isdir(_labels_of(choice)):
            return choice
    raise FormatError(f"{path}: {subset} is {entry}, but there is no {near[0]}; correct it or name the folder")


def _pose(settings: Mapping[str, Any], certain: bool = False) -> PoseSettings:
    shape = re.fullmatch(r"\['([1-9][0-9]{0,3})', '([23])'\]", str(settings.get("kpt_shape")))
    return PoseSettings(
        (int(shape[1]), int(shape[2])) if shape else None,
        settings.get("kpt_oks_sigmas"),
        certain,
        settings.get("kpt_names"),
        settings.get("flip_idx"),
    )


def pose_beside(path: Path) -> PoseSettings:
    files = (file for folder in _folders_beside(path) for file in _files_like(folder, "*.y*ml"))
    for file in files:
        if file.stat().st_size <= MAX_SETTINGS_BYTES and "kpt_shape" in read_text(file, MAX_SETTINGS_BYTES, "replace"):
            return _pose(_settings(file))
    return PoseSettings()


def _folders_beside(path: Path) -> list[Path]:
    whole = path.resolve()
    folders = [whole, whole / LABELS]
    if {LABELS, "images"} & {*whole.parts[-2:]}:  # labels, train/labels or labels/train
        folders += whole.parents[:2]
    return folders


def names_beside(path: Path) -> dict[int, str]:
    for folder in _folders_beside(path):
        for pattern in _NAMES_FILES:
            files = _files_like(folder, pattern)
            # An export without any class has an empty list.
            if files and not re.search(r"\A\s*\Z|^names: \{\}$", read_text(files[0], MAX_LABEL_BYTES), re.M):
                return dict(enumerate(read_names(files[0])))
    return {}
