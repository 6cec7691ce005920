"""Find saved tensors, and tell which image each belongs to."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeAlias

from detpost.core.walk import files_under
from detpost.errors import FormatError, UsageError
from detpost.jobs.post.arrays import ExpectedOutput
from detpost.jobs.post.bare import read_bare
from detpost.jobs.post.npy import BARE_SUFFIXES, MAX_ARRAYS, SUFFIXES, Arrays, is_bare, lone_shape, read_tensors

_SEPARATOR = re.compile(r"[_.-]")


@dataclass(frozen=True)
class TensorGroup:
    """The files that one inference left, by what their names say of the output, and its images in batch order."""

    files: Mapping[str, Path]
    keys: tuple[str, ...]

    @property
    def file_names(self) -> list[str]:
        return [path.name for path in self.files.values()]

    def read(self, model_outputs: Sequence[ExpectedOutput]) -> Arrays:
        """Raises FormatError for a damaged file, and ModelError for a bare one that fits no output of the model."""
        if all(map(is_bare, self.files.values())):
            if not model_outputs:
                raise UsageError(f"{self.file_names[0]} has no header to give its shape; pass the model with -m")
            return read_bare(self.files, model_outputs, len(self.keys))
        arrays = {}
        for label, path in self.files.items():
            try:
                found = read_tensors(path)
            except FormatError as error:
                raise FormatError(f"{path.name}: {error}") from error
            for name, array in found.items():
                inner = f"{label}_{name}" if name and len(self.files) > 1 else name
                arrays[inner or label or "output"] = array
        return arrays


class _Guess(NamedTuple):
    """What a tensor file's path may say of its image."""

    image_name: str
    label: str  # of the output
    folder: Path  # that would correspond to the image's


class _Claim(NamedTuple):
    shared_folders: int  # with the image
    label: str
    file: str


_Rule: TypeAlias = Callable[[Path], Iterator[_Guess]]


def find_tensors(sources: Sequence[str]) -> dict[str, Path]:
    """Return the files by relative path, with numbers in their natural order."""
    paths = []
    folders = []
    for source in sources:
        path = Path(os.path.abspath(source))  # noqa: PTH100  (a link's own name tells its image)
        if path.is_dir():
            # Beside NumPy's files, a .bin file is more likely a model's weights or its input.
            inside = _files_in(path, SUFFIXES) or _files_in(path, BARE_SUFFIXES)
            if not inside:
                raise UsageError(f"there are no .npy, .npz, .bin or .raw files in {source}")
            paths += inside
            folders.append(path)
        elif path.is_file():
            paths.append(path)
            folders.append(path.parent)
        else:
            raise UsageError(f"there is no file or folder {source}")
    root = os.path.commonpath(folders)
    paths.sort(key=lambda path: re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), path.as_posix()))
    return {path.relative_to(root).as_posix(): path for path in paths}


def _files_in(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    return [file for file in files_under(folder, suffixes, hidden_files=True) if file.is_file()]


def join(files: Mapping[str, Path], images: Mapping[str, Path]) -> tuple[list[TensorGroup], list[str]]:
    """Return the groups, and the files that belong to no image. A batch follows the order of `images`."""
    by_name: dict[str, dict[str, Path]] = defaultdict(dict)
    for key, path in images.items():
        by_name[path.name][key] = path
        by_name[path.stem][key] = path
    unjoined = dict(files)
    groups: dict[str, TensorGroup] = {}
    for rule in (_whole_name, _folder_name, _leading_name):
        for key, claims in _claims(rule, unjoined, by_name).items():
            most_shared = max(claim.shared_folders for claim in claims)
            nearest = [claim for claim in claims if claim.shared_folders == most_shared]
            if key not in groups and len({claim.label for claim in nearest}) == len(nearest):
                groups[key] = TensorGroup({claim.label: unjoined.pop(claim.file) for claim in nearest}, (key,))
    if groups:
        return list(groups.values()), list(unjoined)
    if len(files) == 1 or _are_outputs_of_one(list(files.values())):
        return [TensorGroup({path.stem: path for path in files.values()}, tuple(images))], []
    raise UsageError(
        f"no tensor file is named after just one image (found {next(iter(files))} and {next(iter(images))}); "
        "save dog.npy, dog.jpg.npy or dog.npz for dog.jpg"
    )


def _claims(
    rule: _Rule, files: Mapping[str, Path], by_name: Mapping[str, Mapping[str, Path]]
) -> dict[str, list[_Claim]]:
    """Return, by image, the files that the rule gives to it. Of images with one name, the nearest folder decides."""
    claims = defaultdict(list)
    for file, path in files.items():
        guess = next((guess for guess in rule(path) if guess.image_name in by_name), None)
        if guess is None:
            continue
        shared = {key: _shared_folders(guess.folder, image.parent) for key, image in by_name[guess.image_name].items()}
        most_shared = max(shared.values())
        nearest = [key for key in shared if shared[key] == most_shared]
        if len(nearest) == 1:
            claims[nearest[0]].append(_Claim(most_shared, guess.label, file))
    return claims


def without_images(files: Mapping[str, Path]) -> list[TensorGroup]:
    """Make each file an image, unless the shapes show that several are the outputs of one."""
    groups = _split_at("/", files) or _split_at("_", files)
    if groups:
        return groups
    paths = list(files.values())
    if _are_outputs_of_one(paths) and all(lone_shape(path) is not None for path in paths):
        return [TensorGroup({path.stem: path for path in paths}, (paths[0].parent.name or "0",))]
    stems = {file: file.removesuffix(path.suffix) for file, path in files.items()}
    uses = Counter(stems.values())
    keys = {file: stem if uses[stem] == 1 else file for file, stem in stems.items()}
    return [TensorGroup({"": path}, (keys[file],)) for file, path in files.items()]


def _split_at(separator: str, files: Mapping[str, Path]) -> list[TensorGroup]:
    """Group files named IMAGE, separator, OUTPUT. Return nothing unless every image then has the same outputs."""
    by_image: dict[str, dict[str, Path]] = defaultdict(dict)
    for file, path in files.items():
        key, _, label = file.removesuffix(path.suffix).rpartition(separator)
        by_image[key][label] = path
    if "" in by_image or len({tuple(outputs) for outputs in by_image.values()}) > 1:
        return []
    if not all(_are_outputs_of_one(list(outputs.values())) for outputs in by_image.values()):
        return []
    return [TensorGroup(outputs, (key,)) for key, outputs in by_image.items()]


def _are_outputs_of_one(paths: Sequence[Path]) -> bool:
    if not 1 < len(paths) <= MAX_ARRAYS or len({path.stem for path in paths}) < len(paths):
        return False
    shapes = Counter(shape for shape in map(lone_shape, paths) if shape is not None)
    # Finished detections, six or seven columns each, differ in number from image to image.
    finished = {shape[-1:] for shape in shapes} in ({(6,)}, {(7,)})
    return len(shapes) > 1 and max(shapes.values()) <= 3 and not finished


def _whole_name(path: Path) -> Iterator[_Guess]:
    """dog.npy"""
    yield _Guess(path.stem, "", path.parent)


def _folder_name(path: Path) -> Iterator[_Guess]:
    """dog/boxes.npy"""
    yield _Guess(path.parent.name, path.stem.removeprefix(f"{path.parent.name}_"), path.parent.parent)


def _leading_name(path: Path) -> Iterator[_Guess]:
    """dog_boxes.npy, with the longest name first"""
    for cut in reversed(list(_SEPARATOR.finditer(path.stem))):
        yield _Guess(path.stem[: cut.start()], path.stem[cut.end() :], path.parent)


def _shared_folders(first: Path, second: Path) -> int:
    """Count the names that both paths end in."""
    count = 0
    for first_name, second_name in zip(reversed(first.parts), reversed(second.parts), strict=False):
        if first_name != second_name:
            break
        count += 1
    return count
