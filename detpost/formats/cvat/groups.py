"""Work out which of CVAT's shapes belong to one object."""

from collections import Counter
from collections.abc import Collection
from pathlib import Path

import numpy as np

from detpost.formats.drawn import DrawnImage, DrawnObject
from detpost.formats.reading import Notes
from detpost.shapes.geometry import Corners
from detpost.shapes.outlines import united


def grouped(images: list[DrawnImage], path: Path, notes: Notes) -> list[DrawnImage]:
    """Attach masks and poses to their boxes. The groups that remain are the parts of one object."""
    boxed_labels = {drawn.label for image in images for drawn in image.objects if not _is_pose(drawn)}
    result = []
    for image in images:
        objects = _with_poses(_with_masks(image.objects), boxed_labels, f"{path}, {image.key}", notes)
        result.append(image._replace(objects=_with_boxes_apart(objects)))
    return result


def _is_pose(drawn: DrawnObject) -> bool:
    return drawn.geometry.keypoints is not None


def _with_masks(shapes: list[DrawnObject]) -> list[DrawnObject]:
    """Join a box and the outlines of its label and group, if it is a model's or lies around them. The box stands."""
    groups: dict[tuple[str, str], list[int]] = {}
    for index, drawn in enumerate(shapes):
        if drawn.group is not None and not _is_pose(drawn):
            groups.setdefault((drawn.label, drawn.group), []).append(index)
    objects = dict(enumerate(shapes))
    for members in groups.values():
        box_index, *outline_indices = sorted(members, key=lambda index: objects[index].is_outline)
        box = objects[box_index]
        parts = [objects[index] for index in outline_indices]
        is_around = box.score is not None or all(_holds(box.box, part.box) for part in parts)
        if is_around and not box.is_outline and all(part.is_outline for part in parts):
            outline = united([objects.pop(index).geometry.outline for index in outline_indices])
            objects[box_index] = box._replace(geometry=box.geometry._replace(outline=outline))
    return list(objects.values())


def _with_poses(
    shapes: list[DrawnObject], boxed_labels: Collection[str], place: str, notes: Notes
) -> list[DrawnObject]:
    """Give each pose to its box. It is an object itself only if its label has no boxes, so that none counts twice."""
    objects = [drawn for drawn in shapes if not _is_pose(drawn)]
    alone = []
    for pose in sorted(filter(_is_pose, shapes), key=lambda pose: pose.group is None):
        index = _owner_of(pose, objects)
        if index is not None:
            geometry = objects[index].geometry._replace(keypoints=pose.geometry.keypoints)
            objects[index] = objects[index]._replace(geometry=geometry)
        elif pose.label in boxed_labels:
            notes.add("pose", "in no box of its label or group, left out", place)
        elif pose.box[:2] == pose.box[2:]:
            notes.add("point", "in no box, left out", place)
        else:
            alone.append(pose._replace(group=None))
    return objects + alone


def _owner_of(pose: DrawnObject, objects: list[DrawnObject]) -> int | None:
    """Return the index of the object in the pose's group, or else of the one with its label that fits it best."""
    free = {index: drawn for index, drawn in enumerate(objects) if not _is_pose(drawn)}
    near = [index for index, drawn in free.items() if pose.group is not None and drawn.group == pose.group]
    if not near:
        near = [index for index, drawn in free.items() if drawn.label == pose.label and _holds(drawn.box, pose.box)]
    return min(near, key=lambda index: float(np.abs(np.subtract(free[index].box, pose.box)).sum()), default=None)


def _holds(outer: Corners, inner: Corners) -> bool:
    """Tell whether the centre of one box lies in another."""
    return all(outer[axis] <= (inner[axis] + inner[axis + 2]) / 2 <= outer[axis + 2] for axis in (0, 1))


def _with_boxes_apart(objects: list[DrawnObject]) -> list[DrawnObject]:
    """Undo the groups that hold several boxes of one label: those gather objects, and are not one object's parts."""
    boxes = Counter((drawn.label, drawn.group) for drawn in objects if not drawn.is_outline)
    return [drawn._replace(group=None) if boxes[drawn.label, drawn.group] > 1 else drawn for drawn in objects]
