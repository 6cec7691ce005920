"""Reading ground truth from YOLO's text files, as fractions of each picture."""

import os
from collections.abc import Collection
from pathlib import Path

import numpy as np

from detpost.errors import FormatError
from detpost.formats.read_yolo import read_table
from detpost.formats.truth import Annotated, Truth
from detpost.formats.truth_shapes import Notes
from detpost.formats.yolo_dataset import find_layout
from detpost.runs.rows import from_centres


def read_yolo_truth(path: Path, suffixes: Collection[str]) -> Truth:
    notes = Notes()
    layout = find_layout(path, suffixes, notes)
    if not any(layout.labels.values()):
        raise FormatError(f"{path} leads to no labels in COCO JSON, YOLO, Pascal VOC, CVAT XML or LabelMe")
    pictures = sorted(layout.labels)
    files = [layout.labels[picture] for picture in pictures]
    table, owners = read_table(path, files, layout.keypoints)
    if table.shape[1] == 6 and len(table):
        notes.add("label folder", "with scores, which ground truth does not have; every line counts", path)
    names = {class_id: name for class_id, name in layout.names.items() if name not in ("", str(class_id))}
    class_ids, boxes = table[:, 0].astype(int), from_centres(table[:, 1:5])
    for class_id in np.setdiff1d(class_ids, list(names)).tolist() if names else ():
        notes.add("class id", "without a name", f"{path}, id {class_id}")
    root = Path(os.path.commonpath([picture.parent for picture in pictures]))
    ends = np.searchsorted(owners, np.arange(len(pictures) + 1)).tolist()
    images = []
    for picture, file, start, end in zip(pictures, files, ends, ends[1:], strict=False):
        key = picture.relative_to(root).as_posix()
        key = key[:-4] if picture.suffix.lower() == ".txt" else key
        if file is None:
            notes.add("picture", "without a label file, taken to hold no objects", key)
        no, areas = np.zeros(end - start, bool), np.full(end - start, np.nan)
        images.append(Annotated(key, 0, 0, boxes[start:end], class_ids[start:end], no, no, areas))
    # A listed name may be too long for a file, for which Path.is_file raises.
    has_pictures = any(one.suffix.lower() in suffixes and os.path.isfile(one) for one in pictures)  # noqa: PTH113
    return Truth(
        path,
        "YOLO text files",
        images,
        names,
        fractions=True,
        lists_empty=layout.complete,
        image_root=root if has_pictures else None,
        notes=notes.told(),
    )
