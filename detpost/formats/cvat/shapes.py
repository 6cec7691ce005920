"""Read one of CVAT's shapes."""

import re
from contextlib import suppress
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from detpost.arrays import Floats
from detpost.core.tracks import NO_TRACK
from detpost.formats.cvat import CROWD, DIFFICULT, SCORE, pose_label
from detpost.formats.drawn import DrawnObject, ellipse, polygon, turned_box
from detpost.formats.reading import ReadRequest, parse_number
from detpost.formats.xml import FLAGS, checked_label, place_of
from detpost.shapes.geometry import Corners, Geometry, bounds
from detpost.shapes.keypoints import HIDDEN, MIN_POINT_SCORE, VISIBLE, Skeleton
from detpost.shapes.masks import Patch
from detpost.shapes.outlines import MAX_PIXELS, outline_of

_CUBOID_CORNERS = [f"{corner}{face}" for corner in ("tl", "bl", "tr", "br") for face in (1, 2)]


class ShapeReader:
    """Knows the labels that the file declares."""

    def __init__(self, request: ReadRequest, path: Path, root: Element) -> None:
        self._request, self._path = request, path
        self.classes: list[str] = []  # without the labels of skeletons and their points
        joints: dict[str, list[str]] = {}
        drawings: dict[str, str] = {}
        for label in root.findall("meta/*/labels/label"):
            name, parent = label.findtext("name", "").strip(), label.findtext("parent", "")
            if parent:
                joints.setdefault(parent.strip(), []).append(name)
            elif label.findtext("type") == "skeleton":
                drawings[name] = label.findtext("svg", "")
            elif name and label.findtext("type") not in ("tag", "polyline"):
                self.classes.append(name)
        self._class_of_pose = {pose_label(name): name for name in self.classes}
        self._skeletons = {name: _skeleton(names, drawings.get(name, "")) for name, names in joints.items()}

    @property
    def skeletons(self) -> dict[str, Skeleton]:
        """By the label of the objects that have them."""
        return {self._class_of_pose.get(name, name): skeleton for name, skeleton in self._skeletons.items()}

    def read(self, element: Element, owner: Element, size_wh: tuple[int, int]) -> DrawnObject | None:
        """Return a shape's object, if it is one. `owner` has its label and group: its track, or else the element."""
        if is_outside(element):
            return None
        place, label = place_of(self._path, element), owner.get("label", "").strip()
        group = owner.get("group_id", "").strip().lstrip("0") or None  # 0 is no group
        drawn = self._extent(element, label, size_wh, place)
        if drawn is None or not label:
            box_stands_for_it = element.tag == "skeleton" and group and label in self._class_of_pose
            if not box_stands_for_it:
                reason = "no area" if drawn is None else "no label"
                self._request.notes.add(f"<{element.tag[:40]}> element", f"left out, having {reason}", place)
            return None
        if element.tag == "skeleton":
            label = self._class_of_pose.get(label, label)
        return _with_attributes(drawn._replace(label=checked_label(label, place), group=group), element, owner)

    def _extent(self, element: Element, label: str, size_wh: tuple[int, int], place: str) -> DrawnObject | None:
        def numbers(*names: str) -> list[float]:
            return [parse_number(element.get(name), name, place) for name in names]

        # CVAT turns any other shape by moving its points.
        degrees = parse_number(element.get("rotation") or "0", "rotation", place)
        if element.tag == "box":
            return turned_box(bounds(numbers("xtl", "xbr"), numbers("ytl", "ybr")), degrees)
        if element.tag == "ellipse":
            x, y, radius_x, radius_y = numbers("cx", "cy", "rx", "ry")
            return ellipse(x, y, radius_x, radius_y, degrees)
        if element.tag == "polygon":
            return polygon(_points(element, place))
        if element.tag == "cuboid" and "xtl1" in element.attrib:
            xs, ys = (numbers(*(axis + corner for corner in _CUBOID_CORNERS)) for axis in "xy")
            return DrawnObject("", bounds(xs, ys))
        if element.tag == "mask":
            left, top, width, height = numbers("left", "top", "width", "height")
            return self._mask(element.get("rle", ""), bounds((left, left + width), (top, top + height)), size_wh, place)
        if element.tag in ("points", "skeleton") and "keypoints" in self._request.shapes:
            points = _keypoints(element, self._skeletons.get(label), place, not self._request.is_ground_truth)
            seen = points[points[:, 2] >= MIN_POINT_SCORE, :2]
            box = bounds(*seen.T.tolist()) if len(seen) else (0, 0, 0, 0)
            return DrawnObject("", box, geometry=Geometry(keypoints=points))
        return None

    def _mask(self, text: str, box: Corners, size_wh: tuple[int, int], place: str) -> DrawnObject:
        """Read run lengths that go row by row through the box."""
        drawn = DrawnObject("", box, is_outline=True)
        if "masks" not in self._request.shapes:
            return drawn
        left, top, right, bottom = map(int, box)
        runs = [int(word) for word in re.findall("[0-9]{1,12}", text)]
        outline = None
        if 0 < sum(runs) == (right - left) * (bottom - top) <= MAX_PIXELS:
            bits = (np.arange(len(runs)) % 2 == 1).repeat(runs).reshape(bottom - top, right - left)
            outline = outline_of(Patch(left, top, bits), size_wh)
        if outline is None:
            self._request.notes.add(
                "<mask> element", "whose rle does not fit its box or image, read as a box alone", place
            )
        return drawn._replace(geometry=Geometry(outline))


def is_outside(element: Element) -> bool:
    """Tell whether a track's object has left. A skeleton says so through its points."""
    joints = element.findall("points")
    return _flag(element, "outside") or (bool(joints) and "frame" in element.attrib and all(map(is_outside, joints)))


def _flag(element: Element, name: str) -> bool:
    return FLAGS.get(element.get(name, "").strip().lower(), False)


def _skeleton(names: list[str], svg: str) -> Skeleton:
    """Read the links from the label's drawing, whose nodes count from 1 in the order of the points."""
    lines = re.findall(r'data-node-from="([0-9]{1,4})"\s+data-node-to="([0-9]{1,4})"', svg)
    links = [(int(start) - 1, int(end) - 1) for start, end in lines]
    return Skeleton(tuple(names), tuple(link for link in links if 0 <= min(link) <= max(link) < len(names)))


def _with_attributes(drawn: DrawnObject, element: Element, owner: Element) -> DrawnObject:
    items = [*owner.findall("attribute"), *element.findall("attribute")]
    attributes: dict[str, object] = {item.get("name", ""): (item.text or "").strip() for item in items}
    score = _score(element)
    # A shape that is drawn by hand gets the attribute's least value, 0.
    is_hand_drawn = not score and (score == 0 or owner.get("source", "manual") == "manual")
    if score is not None:
        attributes.pop(SCORE)
    difficult, crowd = (FLAGS.get(str(attributes.pop(name, "")).lower(), False) for name in (DIFFICULT, CROWD))
    track = str(attributes.pop("track_id", ""))
    attributes.pop("keyframe", None)
    if _flag(element, "occluded"):
        attributes["occluded"] = True
    if element.get("z_order", "0").strip() not in ("0", ""):
        attributes["z_order"] = element.get("z_order")
    return drawn._replace(
        difficult=difficult,
        crowd=crowd,
        score=score or None,
        is_hand_drawn=is_hand_drawn,
        track=int(track) + 1 if re.fullmatch("[0-9]{1,9}", track) else NO_TRACK,
        attributes={name: value for name, value in attributes.items() if value != ""},
    )


def _score(element: Element) -> float | None:
    with suppress(ValueError):  # a task may have given the name to an attribute of another kind
        score = float(element.findtext(f"attribute[@name='{SCORE}']", ""))
        return score if 0 <= score <= 1 else None
    return None


def _points(element: Element, place: str) -> Floats:
    points = [point.partition(",") for point in element.get("points", "").strip("; ").split(";")]
    return np.array([[parse_number(point[axis], "a point", place) for axis in (0, 2)] for point in points])


def _keypoints(element: Element, skeleton: Skeleton | None, place: str, with_scores: bool) -> Floats:
    """Return x, y and COCO's visibility. In results, a point that was left as the model gave it has its score."""
    if element.find("points") is None and element.get("points"):
        return np.pad(_points(element, place), ((0, 0), (0, 1)), constant_values=VISIBLE)
    joints = {}
    for joint in element.findall("points"):
        name, outside = joint.get("label", "").strip(), _flag(joint, "outside")
        score = _score(joint) if with_scores else None
        if _flag(joint, "occluded") and not outside:
            joints[name] = [*_points(joint, place)[0], HIDDEN]
        elif score is not None and score < 1 and (score < MIN_POINT_SCORE) == outside:
            joints[name] = [*_points(joint, place)[0], score]
        else:
            joints[name] = [0, 0, 0] if outside else [*_points(joint, place)[0], VISIBLE]
    names = joints if skeleton is None else skeleton.names
    return np.array([joints.get(name, [0, 0, 0]) for name in names], float).reshape(-1, 3)
