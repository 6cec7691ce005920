"""CVAT's XML for images."""

from pathlib import Path
from xml.etree.ElementTree import Element

from detpost.errors import FormatError
from detpost.formats.truth import ImageShapes, Notes, Shape, Truth, bounds, named_truth, parse_number
from detpost.formats.xml import FLAGS, checked_label, parse_side, parse_xml, place_of

MAX_CVAT_BYTES = 512 * 2**20


def read_cvat(path: Path) -> Truth:
    root, notes, images = parse_xml(path, MAX_CVAT_BYTES, "annotations"), Notes(), []
    if (track := root.find("track")) is not None:
        raise FormatError(f'{place_of(path, track)}: CVAT\'s video tracks are not read; export as "CVAT for images"')
    for image in root.findall("image"):
        if not (key := image.get("name", "").replace("\\", "/")):
            raise FormatError(f"{place_of(path, image)}: this <image> has no name")
        width, height = (parse_side(image.get(side), side, place_of(path, image)) for side in ("width", "height"))
        shapes = [shape for element in image if (shape := _cvat_shape(element, place_of(path, element), notes))]
        images.append(ImageShapes(key, width, height, shapes))
    declared = [name for label in root.findall("meta/*/labels/label/name") if (name := (label.text or "").strip())]
    return named_truth(path, "CVAT XML", images, notes, declared)


def _cvat_shape(element: Element, place: str, notes: Notes) -> Shape | None:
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
    return Shape(checked_label(element.get("label"), place), box, FLAGS.get(flag, False))
