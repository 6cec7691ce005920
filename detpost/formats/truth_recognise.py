"""Tell the format of ground truth by its content, and read it."""

import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from detpost.errors import FormatError
from detpost.formats.labelme import read_labelme
from detpost.formats.recognise import head_of
from detpost.formats.truth import Truth
from detpost.formats.truth_coco import read_coco_truth
from detpost.formats.truth_shapes import Notes, files_under
from detpost.formats.truth_yolo import read_yolo_truth
from detpost.formats.xml import read_cvat, read_voc
from detpost.formats.yolo_dataset import YAML_SUFFIXES, lists_pictures, settings_in

_COCO, _VOC, _CVAT, _LABELME = "COCO JSON", "Pascal VOC", "CVAT XML", "LabelMe"


def read_truth(path: Path, picture_suffixes: Collection[str]) -> Truth:
    """YOLO's boxes stay fractions here; `jobs.results.load_truth` measures the pictures."""
    if path.is_dir():
        return _from_folder(path, picture_suffixes)
    head = head_of(path)
    if kind := _kind(head) or (_COCO if head.startswith("{") and path.suffix.lower() not in YAML_SUFFIXES else None):
        return _read(kind, path, [path])
    if path.suffix.lower() in (*YAML_SUFFIXES, ".data") or lists_pictures(path):
        return read_yolo_truth(path, picture_suffixes)
    if head.startswith("["):
        raise FormatError(f'{path} is a JSON list, as detections are; COCO truth has "images" and "annotations"')
    if re.match(r"\d+(\s+[-.\de]+){4}", head):
        raise FormatError(f"{path} looks like one picture's YOLO labels; name the folder that holds them")
    found = "in no known format" if head else "empty"
    raise FormatError(f"{path} is {found}; expected {_COCO}, YOLO's data.yaml, {_VOC}, {_CVAT} or {_LABELME}")


def _kind(head: str) -> str | None:
    if head.startswith("<"):
        if root := re.search(r"<(?:!DOCTYPE\s+)?annotation(s?)[\s>/\[]", head):
            return _CVAT if root[1] else _VOC
    elif head.startswith("{"):
        if re.search(r'"(images|annotations|categories)"\s*:\s*\[', head):
            return _COCO
        if re.search(r'"shapes"\s*:\s*\[|"image(Data|Path)"\s*:', head):
            return _LABELME
    return None


def _from_folder(path: Path, picture_suffixes: Collection[str]) -> Truth:
    if settings_in(path):
        return read_yolo_truth(path, picture_suffixes)
    kinds: dict[str, list[Path]] = {}
    notes = Notes()
    for file in files_under(path, (".xml", ".json")):
        if kind := _kind(head_of(file)):
            kinds.setdefault(kind, []).append(file)
        else:
            notes.add("file", "in no known format, left out", file)
    if not kinds:
        return read_yolo_truth(path, picture_suffixes)
    (kind, files), *others = kinds.items()
    if others or (kind in (_COCO, _CVAT) and len(files) > 1):
        shown = [f"{one} ({form})" for form, some in kinds.items() for one in some[: 1 if others else 5]]
        raise FormatError(f"{path} holds several sets of labels, such as {', '.join(shown)}; name the one to use")
    truth = _read(kind, path, files)
    return replace(truth, notes=(*truth.notes, *notes.told()))


def _read(kind: str, path: Path, files: list[Path]) -> Truth:
    if kind in (_COCO, _CVAT):
        return (read_coco_truth if kind == _COCO else read_cvat)(files[0])
    return (read_voc if kind == _VOC else read_labelme)(path, files)
