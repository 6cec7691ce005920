"""Tell the format of results or ground truth by its content, and read it."""

import re
from dataclasses import replace
from pathlib import Path

from detpost.core.text import decode_text, opened, read_text
from detpost.core.walk import files_under
from detpost.errors import FormatError
from detpost.formats.coco import MAX_BYTES, read_coco, read_coco_truth, read_index
from detpost.formats.csv import read_csv, separator_of
from detpost.formats.cvat import read_cvat
from detpost.formats.darknet import read_darknet_json, read_darknet_text
from detpost.formats.label_studio import read_label_studio
from detpost.formats.labelme import read_labelme
from detpost.formats.truth import Notes, Truth
from detpost.formats.voc import read_voc, read_voc_results
from detpost.formats.yolo import read_yolo, read_yolo_truth
from detpost.formats.yolo_dataset import YAML_SUFFIXES, label_files, lists_images, settings_in
from detpost.runs.report import read_report
from detpost.runs.results import Results, from_run
from detpost.runs.run import HEADER, RECORDS, read_run

_HEAD_BYTES = 2**16
_KNOWN = "a run, report.txt, COCO results, YOLO or VOC files, darknet's text or JSON, or the CSV of detpost export"
_COCO, _VOC, _CVAT, _LABELME = "COCO JSON", "Pascal VOC", "CVAT XML", "LabelMe"
_STUDIO = "Label Studio JSON"
_ONE_FILE = {_COCO: read_coco_truth, _CVAT: read_cvat, _STUDIO: read_label_studio}


def read_results(path: Path, annotations: Path | None = None) -> Results:
    """Read detections of any format. `annotations` is a COCO file that tells what COCO results lack."""
    if path.is_dir():
        if (path / RECORDS).exists() or (path / HEADER).exists():
            return from_run(path, read_run(path))
        files = [file for file in files_under(path, (".xml",), hidden_files=True) if _kind(head_of(file)) == _VOC]
        if files and all("ImageSets" in file.parts for file in label_files(path)):
            return read_voc_results(path, files)
        return read_yolo(path)
    head = head_of(path)
    if _kind(head) == _VOC:
        return read_voc_results(path, [path])
    if separator := separator_of(head):
        return read_csv(path, separator)
    if head.startswith("{"):
        is_record = re.search(r'"image"\s*:\s*"|"(detections|below)"\s*:\s*\[', head)
        is_data_set = re.search(r'"(annotations|images|categories)"\s*:\s*\[', head)
        if not is_data_set and (is_record or path.name == HEADER or path.suffix == ".jsonl"):
            return from_run(path, read_run(path))
    elif not head and path.suffix == ".jsonl":
        return from_run(path, read_run(path))
    if re.match(r"\{|\[\s*([\[\]{]|$)", head):
        if head[0] == "[" and re.search(r'"(objects|relative_coordinates)"\s*:', head):
            return read_darknet_json(path)
        return read_coco(path, read_index(annotations) if annotations else None)
    if re.search(r"^== .*\n+(\(no detections\)|\(failed: |.*\(left: \S+\s+right:)|\A== .* \d+x\d+\s*$", head, re.M):
        return read_report(path)
    if results := read_darknet_text(path):
        return results
    if re.match(r"\d+(\s+[-.\de]+){4}", head):
        raise FormatError(f"{path} looks like one picture's YOLO labels; name the folder that holds them")
    raise FormatError(f"{path} is {'in no known format' if head else 'empty'}; expected {_KNOWN}")


def head_of(path: Path) -> str:
    """Return the start of a file's text."""
    if not path.is_file():
        raise FormatError(f"{path} is no regular file" if path.exists() else f"there is no file or folder {path}")
    with opened(path) as file:
        return next(decode_text(file, "replace", _HEAD_BYTES), "").replace("\r", "\n").lstrip()


def read_truth(path: Path) -> Truth:
    """Read ground truth of any format. YOLO's boxes stay fractions."""
    if path.is_dir():
        return _from_folder(path)
    head = head_of(path)
    if kind := _kind(head) or (_COCO if head.startswith("{") and path.suffix.lower() not in YAML_SUFFIXES else None):
        return _read_truth_files(kind, path, [path])
    if path.suffix.lower() in (*YAML_SUFFIXES, ".data") or lists_images(path):
        return read_yolo_truth(path)
    if head.startswith("["):
        if re.search(r'"(annotation_id|rectanglelabels)"\s*:', head):
            raise FormatError(f"{path} looks like Label Studio's JSON-MIN; export as JSON, COCO or YOLO")
        raise FormatError(f'{path} is a JSON list, as detections are; COCO truth has "images" and "annotations"')
    if re.match(r"\d+(\s+[-.\de]+){4}", head):
        raise FormatError(f"{path} looks like one picture's YOLO labels; name the folder that holds them")
    found = "in no known format" if head else "empty"
    raise FormatError(
        f"{path} is {found}; expected {_COCO}, YOLO's data.yaml, {_VOC}, {_CVAT}, {_STUDIO} or {_LABELME}"
    )


def _kind(head: str) -> str | None:
    if head.startswith("<"):
        if root := re.search(r"<(?:!DOCTYPE\s+)?annotation(s?)[\s>/\[]", head):
            return _CVAT if root[1] else _VOC
    elif head.startswith("{"):
        if re.search(r'"(images|annotations|categories)"\s*:\s*\[', head):
            return _COCO
        if re.search(r'"shapes"\s*:\s*\[|"image(Data|Path)"\s*:', head):
            return _LABELME
    elif (
        head.startswith("[") and re.search(r'"annotations"\s*:\s*\[', head) and re.search(r'"(result|data)"\s*:', head)
    ):
        return _STUDIO
    return None


def _from_folder(path: Path) -> Truth:
    if settings_in(path):
        return read_yolo_truth(path)
    kinds: dict[str, list[Path]] = {}
    notes = Notes()
    for file in files_under(path, (".xml", ".json")):
        if (kind := _kind(head := head_of(file))) and not (kind == _COCO and _is_names_only(file, head)):
            kinds.setdefault(kind, []).append(file)
        else:
            notes.add("file", "in no known format, left out", file)
    if not kinds:
        return read_yolo_truth(path)
    (kind, files), *others = kinds.items()
    if others or (kind in _ONE_FILE and len(files) > 1):
        shown = [f"{example} ({form})" for form, some in kinds.items() for example in some[: 1 if others else 5]]
        raise FormatError(f"{path} holds several sets of labels, such as {', '.join(shown)}; name the one to use")
    truth = _read_truth_files(kind, path, files)
    return replace(truth, notes=(*truth.notes, *notes.to_lines()))


def _is_names_only(file: Path, head: str) -> bool:
    """Tell a list of "categories", such as the notes.json beside Label Studio's YOLO files, from a data set."""
    return '"images"' not in head and '"annotations"' not in head and '"annotations"' not in read_text(file, MAX_BYTES)


def _read_truth_files(kind: str, path: Path, files: list[Path]) -> Truth:
    if kind in _ONE_FILE:
        return _ONE_FILE[kind](files[0])
    return (read_voc if kind == _VOC else read_labelme)(path, files)
