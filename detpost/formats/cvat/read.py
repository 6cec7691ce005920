"""Read CVAT's XML, for images and for video."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

from detpost.core.record import title_of
from detpost.core.suffixes import is_video
from detpost.data.dataset import Dataset
from detpost.errors import FormatError
from detpost.formats.cvat import frame_name, frame_number
from detpost.formats.cvat.groups import grouped
from detpost.formats.cvat.shapes import ShapeReader, is_outside
from detpost.formats.drawn import DrawnImage, DrawnObject, drawn_dataset
from detpost.formats.reading import ReadRequest, parse_number
from detpost.formats.xml import parse_side, parse_xml, place_of, root_tag

MAX_BYTES = 512 * 2**20
MAX_FRAMES = 1_000_000


class _TrackedTask(NamedTuple):
    """A task or job with tracks."""

    prefix: str  # of its frames' keys; empty for the only one
    frames: range  # those that were shown for labelling
    offset: int  # a project numbers the frames of one subset's tasks through
    size_wh: tuple[int, int]


def sniff(request: ReadRequest) -> list[Path]:
    return request.only_document(request.find_documents(".xml", lambda head: root_tag(head) == "annotations"))


def read(request: ReadRequest, files: Sequence[Path]) -> Dataset:
    path = files[0]
    root = parse_xml(path, MAX_BYTES, "annotations")
    shapes = ShapeReader(request, path, root)
    images = _images(path, root, shapes)
    step = 1
    if root.find("track") is not None or (not images and root.find("meta//original_size") is not None):
        videos = _videos(path, root)
        images += _frames(request, path, root, shapes, videos)
        step = max(video.frames.step for video in videos.values())
    images = grouped(images, path, request.notes)
    source = root.findtext("meta//source", "").strip()
    if not request.is_ground_truth and is_video(source):
        images = [_keyed_by_video(image, source) for image in images]
    dataset = drawn_dataset(request, path, "CVAT XML", images, shapes.classes)
    return replace(dataset, skeletons=shapes.skeletons, coverage=replace(dataset.coverage, every=step))


def _keyed_by_video(image: DrawnImage, video: str) -> DrawnImage:
    frame = frame_number(image.key)
    return image if frame is None else image._replace(key=f"{video}#{frame}")


def _images(path: Path, root: Element, shapes: ShapeReader) -> list[DrawnImage]:
    elements = root.findall("image")
    subsets = {image.get("subset") for image in elements}
    # A project's images are exported in a folder for each subset, and their names may repeat between those or tasks.
    uses = Counter((image.get("subset"), image.get("name")) for image in elements)
    images = []
    for image in elements:
        key, place = image.get("name", "").replace("\\", "/"), place_of(path, image)
        if not key:
            raise FormatError(f"{place}: this <image> has no name")
        if uses[image.get("subset"), image.get("name")] > 1 and image.get("task_id"):
            key = f"task_{image.get('task_id')}/{key}"
        if len(subsets) > 1 and image.get("subset"):
            key = f"{image.get('subset')}/{key}"
        width, height = (parse_side(image.get(side), side, place) for side in ("width", "height"))
        objects = (shapes.read(element, element, (width, height)) for element in image)
        # A tag may describe the scene, as "night" does, unless its label is that of objects.
        is_marked = any(element.tag != "tag" or element.get("label") in shapes.classes for element in image)
        labels = {element.get("label", "").strip() for element in image}
        images.append(DrawnImage(key, width, height, list(filter(None, objects)), is_marked, labels))
    return images


def _videos(path: Path, root: Element) -> dict[str | None, _TrackedTask]:
    """Return a project's tasks by their ids, or the only task or job under None."""
    tasks = root.findall("meta/project/tasks/task")
    if len(tasks) < 2:
        meta = root.find("meta")
        return {None: _video(path, root, Element("meta") if meta is None else meta)}
    videos: dict[str | None, _TrackedTask] = {}
    offsets: Counter[str] = Counter()
    sources = Counter(task.findtext("source", "").strip() for task in tasks)
    for task in tasks:
        task_id, subset, source = (task.findtext(tag, "").strip() for tag in ("id", "subset", "source"))
        prefix = source if is_video(source) and sources[source] == 1 else f"task_{task_id}"
        video = videos[task_id] = _video(path, root, task)._replace(prefix=prefix, offset=offsets[subset])
        offsets[subset] += video.frames.start + video.frames.step * len(video.frames)
    _check_frame_count(path, sum(len(video.frames) for video in videos.values()))
    return videos


def _video(path: Path, root: Element, meta: Element) -> _TrackedTask:
    """Describe a task or job. Without a stated end, the tracks' last frame is the end."""

    def stated(tag: str) -> int | None:
        text = meta.findtext(f".//{tag}", "").strip()
        return _whole_number(text, f"<{tag}>", str(path)) if text else None

    stated_step = re.search("step *= *([1-9][0-9]{0,8})", meta.findtext(".//frame_filter", ""))
    step = int(stated_step[1]) if stated_step else 1
    start, stop = stated("start_frame") or 0, stated("stop_frame")
    size = stated("size") if stop is None else None
    if size:
        stop = start + (size - 1) * step
    if stop is None:
        stop = max((_frame_of(path, item) for item in root.findall("track/*[@frame]")), default=-1)
    frames = range(start, stop + 1, step)
    _check_frame_count(path, len(frames))
    width, height = (
        parse_side(meta.findtext(f".//original_size/{side}"), f"<{side}>", str(path)) for side in ("width", "height")
    )
    return _TrackedTask("", frames, 0, (width, height))


def _check_frame_count(path: Path, count: int) -> None:
    if count > MAX_FRAMES:
        raise FormatError(f"{path} has {count:,} frames, and the limit is {MAX_FRAMES:,}; export a job of it")


def _frames(
    request: ReadRequest, path: Path, root: Element, shapes: ShapeReader, videos: dict[str | None, _TrackedTask]
) -> Iterator[DrawnImage]:
    """Yield every frame of each video. CVAT writes out the interpolated shapes."""
    objects: dict[tuple[_TrackedTask, int], list[DrawnObject]] = {
        (video, frame): [] for video in videos.values() for frame in video.frames
    }
    tracks = root.findall("track")
    for track, number in zip(tracks, _track_numbers(tracks), strict=True):
        video, place = videos.get(track.get("task_id"), videos.get(None)), place_of(path, track)
        if video is None:
            raise FormatError(f"{place}: this track names none of the project's tasks; export each task by itself")
        by_frame = {_frame_of(path, element) - video.offset: element for element in _shapes_of(track)}
        for frame, element in by_frame.items():
            drawn = shapes.read(element, track, video.size_wh)
            if drawn is None:
                continue
            if video.prefix and frame not in video.frames:
                raise FormatError(f"{place}: this track leaves the frames of its task; export each task by itself")
            # Between a person's key frames, the boxes are labels like any other.
            is_filled_in = element.get("keyframe") == "0" and 0 < (drawn.score or 0) < 1
            objects.setdefault((video, frame), []).append(drawn._replace(track=number, interpolated=is_filled_in))
        starts_of_gaps = (frame for frame, after in pairwise(sorted(by_frame)) if after - frame > video.frames.step)
        if not all(is_outside(by_frame[frame]) for frame in starts_of_gaps):
            request.notes.add("track", "with frames missing, where the object counts as absent", place)
    for (video, frame), found in objects.items():
        if is_video(video.prefix):
            key = title_of(video.prefix, frame)
        else:
            key = f"{video.prefix}/{frame_name(frame)}".lstrip("/")
        yield DrawnImage(key, *video.size_wh, found)


def _track_numbers(tracks: list[Element]) -> Sequence[int]:
    """Return a number from 1 for each track. CVAT's ids count from 0."""
    ids = [track.get("id", "").strip() for track in tracks]
    numbers = [int(text) + 1 for text in ids if re.fullmatch("[0-9]{1,9}", text)]
    return numbers if len(set(numbers)) == len(tracks) else range(1, len(tracks) + 1)


def _shapes_of(track: Element) -> list[Element]:
    """Return a track's shapes. Datumaro writes each point of a skeleton as a track within it."""
    shapes = [element for element in track if element.tag not in ("attribute", "track")]
    by_frame = {element.get("frame"): element for element in shapes}
    for joint in track.findall("track"):
        for point in joint:
            if point.get("frame") in by_frame:
                by_frame[point.get("frame")].append(Element(point.tag, point.attrib, label=joint.get("label", "")))
    return shapes


def _frame_of(path: Path, element: Element) -> int:
    return _whole_number(element.get("frame"), "frame", place_of(path, element))


def _whole_number(text: str | None, name: str, place: str) -> int:
    value = parse_number(text, name, place)
    if value < 0 or not value.is_integer():
        raise FormatError(f"{place}: {name} must be a whole number from 0, found {value:g}")
    return int(value)
