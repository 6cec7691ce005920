"""MegaDetector's JSON, which Timelapse and other camera-trap tools open: written in version 1.6, and read in any."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from detpost.arrays import Floats
from detpost.core.boxes import xywh_to_xyxy, xyxy_to_xywh
from detpost.core.detections import Detections
from detpost.core.documents import Count, Finite, parse_json
from detpost.core.record import Record
from detpost.core.suffixes import is_video
from detpost.core.text import counted, read_text
from detpost.data.coverage import Coverage
from detpost.data.dataset import Dataset
from detpost.errors import FormatError
from detpost.formats.building import fill_records, real_names, score_step_of
from detpost.formats.reading import MAX_TEXT_BYTES, ReadRequest, has_keys
from detpost.formats.writing import WriteRequest, json_array

TITLE = "MegaDetector JSON"
_DECIMALS = 6
_USUAL_CATEGORIES = {1: "animal", 2: "person", 3: "vehicle"}
_USUAL_THRESHOLD = 0.2
_Fraction = Annotated[float, msgspec.Meta(ge=-1, le=2)]  # a box may reach past its image


class _Detection(msgspec.Struct):
    category: Count
    conf: Annotated[float, msgspec.Meta(ge=-1, le=1)]
    bbox: tuple[_Fraction, _Fraction, _Fraction, _Fraction]  # left, top, width and height
    frame_number: Count | None = None
    classifications: list[Any] | None = None


class _Image(msgspec.Struct):
    file: str
    detections: list[_Detection] | None = None
    failure: str | None = None
    partial_failure: str | None = None  # our own: why some of a video's frames were not processed
    width: Count | None = None
    height: Count | None = None
    datetime: str | None = None
    exif_metadata: dict[str, Any] | None = None
    frame_rate: Finite | None = None
    frames_processed: list[Count] | None = None


class _DetectorMetadata(msgspec.Struct):
    typical_detection_threshold: float | None = None


class _Info(msgspec.Struct):
    detector_metadata: _DetectorMetadata | None = None


class _File(msgspec.Struct):
    images: list[_Image]
    detection_categories: dict[Count, str] = msgspec.field(default_factory=_USUAL_CATEGORIES.copy)
    info: _Info | None = None


def sniff(request: ReadRequest) -> list[Path]:
    # The categories may follow the images, far beyond the head.
    candidates = request.find_documents(".json", _may_be_megadetector)
    texts = ((file, read_text(file, MAX_TEXT_BYTES)) for file in candidates)
    return request.only_document([file for file, text in texts if _is_megadetector(text)])


def _may_be_megadetector(head: str) -> bool:
    has_own_key = has_keys(head, "(detection|classification)_categories|format_version")
    return head.startswith("{") and (has_own_key or has_keys(head, "images", "file", "detections|failure"))


def _is_megadetector(text: str) -> bool:
    return '"images"' in text and ('"detection_categories"' in text or '"max_detection_conf"' in text)


def read(request: ReadRequest, files: Sequence[Path]) -> Dataset:
    """Boxes stay fractions of their images, unless the file states every size."""
    (path,) = files
    document: _File = parse_json(path, read_text(path, MAX_TEXT_BYTES), _File, TITLE)
    categories = document.detection_categories
    first_id = 0 if 0 in categories else 1
    names = real_names({category - first_id: name for category, name in sorted(categories.items())})
    root, keys = _root_and_keys(path, [image.file for image in document.images])
    has_sizes = all(image.width and image.height for image in document.images if image.detections)

    blanks: list[Record] = []
    owners: list[int] = []
    detections: list[_Detection] = []
    for key, image in zip(keys, document.images, strict=True):
        records = _blank_records(key, image, has_sizes)
        places = {record.frame: len(blanks) + row for row, record in enumerate(records) if record.error is None}
        for detection in _usable_detections(request, image, categories):
            owners.append(places[detection.frame_number if None not in places else None])
            detections.append(detection)
        blanks += records

    sizes = np.array([(record.width, record.height) for record in blanks])[owners] if has_sizes else None
    boxes, box_step = _boxes(detections, sizes)
    scores = np.array([detection.conf for detection in detections], float)
    found = Detections.of(boxes, scores, [detection.category - first_id for detection in detections], names)
    records = fill_records(blanks, np.array(owners, int), found)
    coverage = Coverage(every=max(map(_frame_step, document.images), default=1))
    conf = _stated_threshold(document)
    if conf is None:
        _note_weak_boxes(request, path, scores)
    else:
        records = [_split_at(record, conf) for record in records]
        coverage = replace(coverage, conf=conf)
    if any(detection.classifications for detection in detections):
        request.notes.add("file", "with a classifier's species, which are not read", path)
    return Dataset(
        path,
        TITLE,
        records,
        names,
        coverage,
        source_root=root,
        box_step=box_step,
        score_step=score_step_of(scores),
        fractions=not has_sizes,
        flat_labels=True,
    )


def _boxes(detections: list[_Detection], sizes: Floats | None) -> tuple[Floats, float]:
    """Return corners and their rounding: in pixels, given the size of each box's image, or else as fractions."""
    ltwh = np.array([detection.bbox for detection in detections], float).reshape(-1, 4)
    boxes, box_step = xywh_to_xyxy(ltwh), _box_step(ltwh)
    if sizes is None or not detections:
        return boxes, box_step
    return (boxes * np.tile(sizes, 2)).round(2), max(box_step * sizes.max(), 0.01)


def _root_and_keys(path: Path, stated: list[str]) -> tuple[Path | None, list[str]]:
    """Find the images: by their absolute paths, or beside the file, where Timelapse wants it to be."""
    keys = [name.replace("\\", "/").removeprefix("./") for name in stated]
    seen: set[str] = set()
    for key in keys:
        if key in seen:
            raise FormatError(f"{path} describes {key} twice; keep one of the two")
        seen.add(key)
    if keys and all(Path(key).is_absolute() and not key.startswith("//") for key in keys):
        with suppress(ValueError):  # on several drives
            root = Path(os.path.commonpath([Path(key).parent for key in keys]))
            if os.path.isdir(root):  # noqa: PTH112 (never raises)
                return root, [Path(key).relative_to(root).as_posix() for key in keys]
        return None, keys
    folder = str(path.absolute().parent)
    is_beside = any(os.path.isfile(f"{folder}/{key}") for key in keys[:100])  # noqa: PTH113
    return (Path(folder) if is_beside else None), keys


def _blank_records(key: str, image: _Image, has_sizes: bool) -> list[Record]:
    """Return a photo's record, or one for each frame of a video that was processed."""
    if image.failure is not None or image.detections is None:
        return [Record(key, error=image.failure or "the file has no list of detections for it")]
    blank = Record(key, image.width or 0, image.height or 0) if has_sizes else Record(key)
    frames = {*(image.frames_processed or ()), *(detection.frame_number for detection in image.detections)}
    if not frames or None in frames:
        return [replace(blank, taken=_taken(image))]
    rate = max(image.frame_rate or 0, 0)
    numbers = sorted(frame for frame in frames if frame is not None)
    records = [replace(blank, frame=frame, time=round(frame / rate, 6) if rate else None) for frame in numbers]
    if image.partial_failure is not None:
        records.append(Record(key, error=image.partial_failure))
    return records


def _taken(image: _Image) -> str | None:
    stated = image.datetime or (image.exif_metadata or {}).get("DateTimeOriginal")
    if not isinstance(stated, str):
        return None
    from detpost.media.capture_time import iso_time, parse_time  # loads Pillow

    time = parse_time(stated)
    return None if time is None else iso_time(time)


def _usable_detections(request: ReadRequest, image: _Image, categories: dict[int, str]) -> Iterator[_Detection]:
    if image.failure is not None:
        return
    for detection in image.detections or ():
        if detection.category not in categories:
            request.notes.add("detection", "of a category that is not listed, left out", image.file)
        elif detection.conf < 0:  # as repeat detection elimination marks a branch or a rock
            request.notes.add("detection", "marked as false by a negative score, left out", image.file)
        elif min(detection.bbox[2:]) < 0:
            raise FormatError(f"{request.path}, {image.file}: a box's width or height is negative")
        else:
            yield detection


def _box_step(ltwh: Floats) -> float:
    """MegaDetector cuts each number off after four digits, and a far edge is the sum of two."""
    large = ltwh[ltwh >= 0.1]
    return 4e-4 if np.allclose(large, large.round(4), rtol=0, atol=1e-9) else 4 * 10.0**-_DECIMALS


def _frame_step(image: _Image) -> int:
    """Return the usual step between a video's processed frames."""
    frames = sorted(set(image.frames_processed or ()))
    return int(np.median(np.diff(frames))) if len(frames) > 1 else 1


def _stated_threshold(document: _File) -> float | None:
    if document.info is None or document.info.detector_metadata is None:
        return None
    conf = document.info.detector_metadata.typical_detection_threshold
    return conf if conf is not None and 0 < conf < 1 else None


def _split_at(record: Record, conf: float) -> Record:
    """Move the weak boxes to `below`. One at the threshold stays listed, as it does in MegaDetector's own tools."""
    found = record.detections
    is_weak = found.scores < conf
    return replace(record, detections=found[~is_weak], below=found[is_weak]) if is_weak.any() else record


def _note_weak_boxes(request: ReadRequest, path: Path, scores: Floats) -> None:
    weak = int((scores < _USUAL_THRESHOLD).sum())
    if weak:
        boxes = counted(weak, "box", "boxes")
        request.notes.add("file", f"with {boxes} under {_USUAL_THRESHOLD:g}, which count unless --conf is given", path)


@dataclass
class _Video:
    """The format has one entry for all of a video's frames."""

    first: Record | None = None
    last: Record | None = None
    frames: list[int] = field(default_factory=list)
    detections: list[dict[str, Any]] = field(default_factory=list)
    failure: str | None = None

    def add(self, record: Record) -> None:
        if record.error is not None:
            self.failure = self.failure or record.error
            return
        self.first, self.last = self.first or record, record
        self.frames.append(record.frame or 0)
        self.detections += [entry | {"frame_number": record.frame or 0} for entry in _detection_entries(record)]

    def to_entry(self, key: str) -> dict[str, Any]:
        if self.first is None or (self.failure is not None and not self.detections):
            return _failure_entry(key, self.failure) | {"frame_rate": -1, "frames_processed": []}
        entry = {"file": key, "width": self.first.width, "height": self.first.height, "frame_rate": self._rate()}
        if self.failure is not None:  # "failure" would discard what was found
            entry["partial_failure"] = self.failure
        return entry | {"frames_processed": sorted(self.frames), "detections": self.detections}

    def _rate(self) -> float:
        """Return the mean frame rate; 0 if the records do not show it."""
        if self.last is None or not self.last.frame or not self.last.time:
            return 0.0
        return round(self.last.frame / self.last.time, 4)


def write(request: WriteRequest) -> Iterator[str]:
    """Categories count from 1, since 0 stands for "empty" in camera-trap tools."""
    info = {"format_version": "1.6", "detector": "detpost"}
    if request.gaps_note:
        info["note"] = request.gaps_note
    class_ids = sorted(request.names if request.class_ids is None else request.class_ids)
    categories = {class_id + 1: request.names.get(class_id, "").strip() or str(class_id) for class_id in class_ids}
    yield f'{{"info": {json.dumps(info)},\n"detection_categories": {json.dumps(categories)},\n"images": '
    yield from json_array(_image_entries(request), "}\n")


def _image_entries(request: WriteRequest) -> Iterator[dict[str, Any]]:
    videos: dict[str, _Video] = {}  # held to the end, as an unfinished run may have their frames apart
    for record in request.records():
        if record.frame is not None or is_video(record.image):
            videos.setdefault(record.image, _Video()).add(record)
        elif record.error is not None:
            yield _failure_entry(record.image, record.error)
        else:
            size = {"width": record.width, "height": record.height}
            yield {"file": record.image, **size, "detections": _detection_entries(record)}
    for key, video in videos.items():
        yield video.to_entry(key)


def _failure_entry(key: str, reason: str | None) -> dict[str, Any]:
    return {"file": key, "failure": reason or "failed", "detections": None}


def _detection_entries(record: Record) -> list[dict[str, Any]]:
    found = record.detections
    corners = np.clip(found.boxes / ((record.width, record.height) * 2), 0, 1).round(_DECIMALS)
    ltwh = xyxy_to_xywh(corners).round(_DECIMALS)
    rows = zip(found.class_ids.tolist(), found.scores.tolist(), ltwh.tolist(), strict=True)
    return [{"category": str(class_id + 1), "conf": score, "bbox": box} for class_id, score, box in rows]
