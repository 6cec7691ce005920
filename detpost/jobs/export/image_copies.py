"""Copy the images beside their labels. No later export replaces or removes a copy."""

from collections.abc import Mapping
from pathlib import Path

from detpost.core.record import Record
from detpost.core.text import first_few
from detpost.data.dataset import Dataset
from detpost.errors import UsageError
from detpost.formats.writing import ImageKey
from detpost.jobs.export.survey import Survey
from detpost.runs.output_folder import OutputFolder, refuse_blurred_folder


def files_to_copy(dataset: Dataset, survey: Survey) -> dict[ImageKey, Path]:
    """Return the file of each image that gets labels. Refuse now if there is one without."""
    files: dict[ImageKey, Path] = {}
    missing = []
    for image, frame in survey.positions:
        if Record(image, frame=frame).title not in survey.sizes:
            continue
        if frame is not None:
            raise UsageError(f"--copy-images copies files, and {image} is a video; detect on a folder of its frames")
        path = dataset.source_path(image)
        if path is None or not Path(path).is_file():
            missing.append(image)
        else:
            files[image, frame] = Path(path)
    if missing:
        raise UsageError(f"--copy-images: found no file for {first_few(missing)}; pass their folder as --images")
    return files


def copy_files(files: Mapping[ImageKey, Path], stems: Mapping[ImageKey, str], out: Path, subfolder: str) -> None:
    """Name each copy as its label file is named, by which a trainer pairs them."""
    refuse_blurred_folder(out)
    with OutputFolder(out) as folder, folder.writing():
        for key, file in files.items():
            folder.copy(file, f"{subfolder}/{stems[key]}{file.suffix}")
