"""CVAT's XML, for images and for video."""

import re
from collections import Counter
from itertools import pairwise
from pathlib import Path
from xml.etree.ElementTree import Element

from detpost.errors import FormatError
from detpost.formats.truth import ImageShapes, Notes, Shape, Truth, bounds, named_truth, parse_number
from detpost.formats.xml import FLAGS, checked_label, parse_side, parse_xml, place_of

MAX_CVAT_BYTES = 512 * 2**20
MAX_FRAMES = 1_000_000


def read_cvat(path: Path) -> Truth:
    root, notes = parse_xml(path, MAX_CVAT_BYTES, "annotations"), Notes()
    images = (_images if root.find("track") is None else _frames)(path, root, notes)
    declared = [name for label in root.findall("meta/*/labels/label/name") if (name := (label.text or "").strip())]
    return named_truth(path, "CVAT XML", [_boxes_apart(image) for image in images], notes, declared)


def _images(path: Path, root: Element, notes: Notes) -> list[ImageShapes]:
    images, subsets = [], {image.get("subset") for image in root.findall("image")}
    for image in root.findall("image"):
        if not (key := image.get("name", "").replace("\\", "/")):
            raise FormatError(f"{place_of(path, image)}: this <image> has no name")
        # A project's images are exported in a folder for each subset, and their names may repeat between those.
        if len(subsets) > 1 and (subset := image.get("subset")):
            key = f"{subset}/{key}"
        width, height = (parse_side(image.get(side), side, place_of(path, image)) for side in ("width", "height"))
        shapes = [shape for element in image if (shape := _shape(element, element, place_of(path, element), notes))]
        images.append(ImageShapes(key, width, height, shapes))
    return images


def _frames(path: Path, root: Element, notes: Notes) -> list[ImageShapes]:
    """Return every frame of the task or job, named as CVAT names it. CVAT writes out the interpolated shapes."""
    if len(root.findall("meta/project/tasks/task")) > 1 or root.find("image") is not None:
        raise FormatError(f"{path} holds the tracks of a video among other tasks; export each task by itself")
    width, height = (
        parse_side(root.findtext(f"meta//original_size/{side}"), f"<{side}>", str(path)) for side in ("width", "height")
    )
    stated = re.search("step *= *([1-9][0-9]{0,8})", root.findtext("meta//frame_filter", ""))
    step = int(stated[1]) if stated else 1
    shapes: dict[int, list[Shape]] = {frame: [] for frame in _labelled_frames(path, root, step)}
    for track in root.findall("track"):
        outside = {}
        for element in track:
            if element.tag == "attribute":
                continue
            place = place_of(path, element)
            frame = _frame_number(element.get("frame"), "frame", place)
            outside[frame] = FLAGS.get(element.get("outside", "").strip().lower(), False)
            if not outside[frame] and (shape := _shape(element, track, place, notes)):
                shapes.setdefault(frame, []).append(shape)
        if any(after - frame > step and not outside[frame] for frame, after in pairwise(sorted(outside))):
            notes.add("track", "with frames missing, where the object counts as absent", place_of(path, track))
    return [ImageShapes(f"frame_{frame:06d}", width, height, some) for frame, some in shapes.items()]


def _labelled_frames(path: Path, root: Element, step: int) -> range:
    """Return the frames that were shown for labelling. Without a stated end, the tracks' last frame is the end."""

    def stated(tag: str) -> int | None:
        text = root.findtext(f"meta//{tag}", "").strip()
        return _frame_number(text, f"<{tag}>", str(path)) if text else None

    start, stop = stated("start_frame") or 0, stated("stop_frame")
    if stop is None and (size := stated("size")):
        stop = start + (size - 1) * step
    if stop is None:
        shapes = root.findall("track/*[@frame]")
        stop = max((_frame_number(one.get("frame"), "frame", place_of(path, one)) for one in shapes), default=-1)
    if len(frames := range(start, stop + 1, step)) > MAX_FRAMES:
        raise FormatError(f"{path} has {len(frames):,} frames, and the limit is {MAX_FRAMES:,}; export a job of it")
    return frames


def _frame_number(text: str | None, name: str, place: str) -> int:
    if (value := parse_number(text, name, place)) < 0 or not value.is_integer():
        raise FormatError(f"{place}: {name} must be a whole number from 0, found {value:g}")
    return int(value)


def _shape(element: Element, owner: Element, place: str, notes: Notes) -> Shape | None:
    """Read a shape. `owner` has its label and group: its track, or else the element itself."""

    def numbers(*names: str) -> list[float]:
        return [parse_number(element.get(name), name, place) for name in names]

    if parse_number(element.get("rotation") or "0", "rotation", place) % 180:
        raise FormatError(f"{place}: this <{element.tag}> is rotated; only upright boxes can be scored")
    if element.tag == "box":
        box = bounds(numbers("xtl", "xbr"), numbers("ytl", "ybr"))
    elif element.tag == "polygon":
        points = [point.partition(",") for point in element.get("points", "").strip("; ").split(";")]
        box = bounds(*([parse_number(point[axis], "a point", place) for point in points] for axis in (0, 2)))
    elif element.tag == "ellipse":
        x, y, across, down = numbers("cx", "cy", "rx", "ry")
        box = bounds((x - across, x + across), (y - down, y + down))
    elif element.tag == "mask":
        x, y, across, down = numbers("left", "top", "width", "height")
        box = bounds((x, x + across), (y, y + down))
    else:
        notes.add(f"<{element.tag[:40]}> element", "left out, having no area", place)
        return None
    flag = element.findtext("attribute[@name='difficult']", "").strip().lower()
    group = owner.get("group_id", "").strip().lstrip("0") or None  # 0 is no group
    label = checked_label(owner.get("label"), place)
    return Shape(label, box, FLAGS.get(flag, False), group, is_outline=element.tag in ("polygon", "mask"))


def _boxes_apart(image: ImageShapes) -> ImageShapes:
    """Undo the groups that hold several boxes of one label: those gather objects, and are not one object's parts."""
    boxes = Counter((shape.label, shape.group) for shape in image.shapes if not shape.is_outline)
    shapes = [shape._replace(group=None) if boxes[shape.label, shape.group] > 1 else shape for shape in image.shapes]
    return image._replace(shapes=shapes)
