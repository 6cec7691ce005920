"""Tell the format of results or ground truth by its content, and read it."""

import logging
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from detpost.core.detections import Detections
from detpost.core.joining import join_images, join_labels
from detpost.core.record import Record
from detpost.core.text import counted
from detpost.errors import FormatError, UsageError
from detpost.formats.coco import read_coco, read_coco_truth, read_index
from detpost.formats.cvat import read_cvat
from detpost.formats.darknet import read_darknet_json, read_darknet_text
from detpost.formats.labelme import read_labelme
from detpost.formats.truth import Notes, Truth, files_under
from detpost.formats.voc import read_voc
from detpost.formats.yolo import read_yolo, read_yolo_truth
from detpost.formats.yolo_dataset import YAML_SUFFIXES, lists_pictures, settings_in
from detpost.runs.report import read_report
from detpost.runs.results import Results, from_run
from detpost.runs.rows import titled
from detpost.runs.run import HEADER, RECORDS, read_run

_HEAD_BYTES = 2**16
_KNOWN = "a run folder, detections.jsonl, report.txt, COCO results, a folder of YOLO files, or darknet's text or JSON"
_COCO, _VOC, _CVAT, _LABELME = "COCO JSON", "Pascal VOC", "CVAT XML", "LabelMe"


def read_results(path: Path, *, images: Path | None = None, names: Sequence[str] | None = None) -> Results:
    """`images` is a COCO annotation file, or the pictures' folder, which only `jobs.results.load_results` measures."""
    if images is not None and not images.exists():
        raise UsageError(f"--images: there is no folder or file {images}")
    annotations = images if images is not None and not images.is_dir() else None
    results = _read(path, annotations)
    if annotations is not None and lacks_sizes(results):
        sizes = {one.file_name or one.coco_url or str(one.id): one.size for one in read_index(annotations).images}
        results = with_sizes(results, annotations, sizes, sizes.__getitem__)
    elif images is not None and annotations is None:
        results = replace(results, source_root=images)
    return results if names is None else _with_names(results, dict(enumerate(names)))


def _read(path: Path, annotations: Path | None) -> Results:
    if path.is_dir():
        is_run = (path / RECORDS).exists() or (path / HEADER).exists()
        return from_run(path, read_run(path)) if is_run else read_yolo(path)
    head = head_of(path)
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
    """Only ASCII marks tell the formats apart, so dropping all else serves UTF-8 and UTF-16 alike."""
    if not path.is_file():
        raise FormatError(f"{path} is no regular file" if path.exists() else f"there is no file or folder {path}")
    try:
        with path.open("rb") as file:
            return file.read(_HEAD_BYTES).decode("ascii", "ignore").replace("\0", "").replace("\r", "\n").lstrip()
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror}") from error


def lacks_sizes(results: Results) -> bool:
    return any(not record.width and record.error is None for record in results.records)


def with_sizes(
    results: Results, source: Path, keys: Iterable[str], size_of: Callable[[str], tuple[int, int]]
) -> Results:
    """Give records without a size the key and size of their picture among `keys`, and turn fractions into pixels."""
    pictures = join_images([record.title for record in results.records], keys)
    records, unknown = [], []
    for record in results.records:
        if not record.width and record.error is None:
            width, height = size_of(pictures[record.title]) if record.title in pictures else (0, 0)
            if width:
                found = record.detections
                found = found.with_boxes(found.boxes * ([width, height] * 2)) if results.fractions else found
                record = replace(titled(pictures[record.title], width, height), detections=found, below=record.below)
            elif len(record.detections):
                unknown.append(record.title)
                if results.fractions:
                    record = Record(record.image, error="its size is unknown, as --images lacks it", frame=record.frame)
        records.append(record)
    if unknown:
        problem = f"{source} gives no size for {counted(len(unknown), 'image')} of {results.path}, such as {unknown[0]}"
        if results.fractions and not any(record.width for record in records):
            raise UsageError(f"--images: {problem}")
        logging.getLogger("detpost").warning("%s", problem)
    longest = max((max(one.width, one.height) for one in records), default=0) if results.fractions else 1
    records.sort(key=lambda record: record.key)
    return replace(results, records=records, fractions=False, box_step=results.box_step * max(longest, 1))


def _with_names(results: Results, given: Mapping[int, str]) -> Results:
    if results.names and results.has_ids:
        return results
    names = {class_id: name for class_id, name in given.items() if name}
    ids = join_labels(results.names, names)
    if missing := [name for class_id, name in results.names.items() if class_id not in ids]:
        raise UsageError(f"--names does not have {missing[0]!r} exactly once, a class of {results.path}")
    table = np.array([*(ids[made_up] for made_up in range(len(ids))), -1])  # -1 pads the further labels

    def named(found: Detections) -> Detections:
        return replace(found, names=names, top_classes=table[found.top_classes] if ids else found.top_classes)

    records = [replace(one, detections=named(one.detections), below=named(one.below)) for one in results.records]
    highest = max((one.detections.top_classes.max(initial=-1) for one in records), default=-1)
    if highest >= len(given):
        logging.getLogger("detpost").warning(
            "%s has class id %d, but --names ends at %d; is it the right list?", results.path, highest, len(given) - 1
        )
    return replace(results, records=records, names=names, has_ids=True)


def read_truth(path: Path, picture_suffixes: Collection[str]) -> Truth:
    """YOLO's boxes stay fractions here; `jobs.results.load_truth` measures the pictures."""
    if path.is_dir():
        return _from_folder(path, picture_suffixes)
    head = head_of(path)
    if kind := _kind(head) or (_COCO if head.startswith("{") and path.suffix.lower() not in YAML_SUFFIXES else None):
        return _read_truth_files(kind, path, [path])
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
    truth = _read_truth_files(kind, path, files)
    return replace(truth, notes=(*truth.notes, *notes.told()))


def _read_truth_files(kind: str, path: Path, files: list[Path]) -> Truth:
    if kind in (_COCO, _CVAT):
        return (read_coco_truth if kind == _COCO else read_cvat)(files[0])
    return (read_voc if kind == _VOC else read_labelme)(path, files)
