"""Reading ground truth from Pascal VOC's and CVAT's XML."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError, TreeBuilder

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import DefusedXMLParser

from detpost.core.text import read_text
from detpost.errors import FormatError
from detpost.formats.truth import Truth
from detpost.formats.truth_shapes import Notes, Picture, Shape, bounds, key_for, named_truth, number

MAX_VOC_BYTES = 16 * 2**20
MAX_CVAT_BYTES = 512 * 2**20
MAX_DEPTH = 32
_LINE = " line"  # no attribute of a file can have this name
_FLAGS = {
    "": False,
    "0": False,
    "false": False,
    "no": False,
    "unspecified": False,
    "1": True,
    "true": True,
    "yes": True,
}


class _Builder(TreeBuilder):
    """Marks each element with its line, and limits the nesting."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path, self.depth = path, 0
        self.expat: Any = None

    def start(self, tag: Any, attrs: dict[Any, Any], /) -> Element:
        self.depth += 1
        line = self.expat.CurrentLineNumber
        if self.depth > MAX_DEPTH:
            raise FormatError(f"{self.path}, line {line}: this is nested more than {MAX_DEPTH} levels deep")
        return super().start(tag.rpartition("}")[2], attrs | {_LINE: str(line)})

    def end(self, tag: Any, /) -> Element:
        self.depth -= 1
        return super().end(tag.rpartition("}")[2])


def _root(path: Path, most_bytes: int, tag: str) -> Element:
    builder = _Builder(path)
    parser: Any = DefusedXMLParser(target=builder)
    builder.expat = parser.parser
    try:
        # <path> and <folder> are often in a local code page, and are not needed.
        parser.feed(read_text(path, most_bytes, "replace"))
        root: Element = parser.close()
    except ParseError as error:
        reason = str(error).partition(":")[0]
        raise FormatError(f"{path}, line {error.position[0]}: this is not valid XML ({reason})") from error
    except DefusedXmlException as error:
        line = builder.expat.CurrentLineNumber
        raise FormatError(f"{path}, line {line}: XML entities are not read; remove the <!DOCTYPE>") from error
    if root.tag != tag:
        raise FormatError(f"{_at(path, root)}: expected <{tag}>, found <{root.tag[:40]}>")
    return root


def _at(path: Path, element: Element) -> str:
    return f"{path}, line {element.get(_LINE)}"


def _label(text: str | None, place: str) -> str:
    if not (label := (text or "").strip()):
        raise FormatError(f"{place}: this object has no class name")
    if "\ufffd" in label:
        raise FormatError(f"{place}: this is not UTF-8 text; save the file as UTF-8")
    return label


def _side(text: str | None, name: str, place: str) -> int:
    return int(number(text, name, place)) if text and text.strip() else 0


def read_voc(path: Path, files: Sequence[Path]) -> Truth:
    notes, pictures = Notes(), []
    for file in files:
        root = _root(file, MAX_VOC_BYTES, "annotation")
        relative = Path(file.name) if file == path else file.relative_to(path)
        key = key_for(relative, root.findtext("filename", "").strip(), notes)
        width, height = (_side(root.findtext(f"size/{side}"), f"<{side}>", str(file)) for side in ("width", "height"))
        objects = [*root.findall("object"), *root.findall("objects/object")]
        pictures.append(Picture(key, width, height, [_voc_shape(one, _at(file, one), notes) for one in objects]))
    return named_truth(path, "Pascal VOC", pictures, notes)


def _voc_shape(element: Element, place: str, notes: Notes) -> Shape:
    if (box := element.find("bndbox")) is None:
        found = "is rotated (<robndbox>)" if element.find("robndbox") is not None else "has no <bndbox>"
        raise FormatError(f"{place}: this object {found}; only upright boxes can be scored")
    x1, y1, x2, y2 = (number(box.findtext(tag), f"<{tag}>", place) for tag in ("xmin", "ymin", "xmax", "ymax"))
    if x1 > x2 or y1 > y2:
        notes.add("object", "with swapped corners, put in order", place)
    if (flag := element.findtext("difficult", "").strip().lower()) not in _FLAGS:
        raise FormatError(f"{place}: <difficult> must be 0 or 1, found {flag[:40]!r}")
    return Shape(_label(element.findtext("name"), place), bounds((x1, x2), (y1, y2)), _FLAGS[flag])


def read_cvat(path: Path) -> Truth:
    root, notes, pictures = _root(path, MAX_CVAT_BYTES, "annotations"), Notes(), []
    if (track := root.find("track")) is not None:
        raise FormatError(f'{_at(path, track)}: CVAT\'s video tracks are not read; export as "CVAT for images"')
    for image in root.findall("image"):
        if not (key := image.get("name", "").replace("\\", "/")):
            raise FormatError(f"{_at(path, image)}: this <image> has no name")
        width, height = (_side(image.get(side), side, _at(path, image)) for side in ("width", "height"))
        shapes = [shape for one in image if (shape := _cvat_shape(one, _at(path, one), notes))]
        pictures.append(Picture(key, width, height, shapes))
    declared = [name for one in root.findall("meta/*/labels/label/name") if (name := (one.text or "").strip())]
    return named_truth(path, "CVAT XML", pictures, notes, declared)


def _cvat_shape(element: Element, place: str, notes: Notes) -> Shape | None:
    def numbers(*names: str) -> list[float]:
        return [number(element.get(name), name, place) for name in names]

    if number(element.get("rotation") or "0", "rotation", place) % 180:
        raise FormatError(f"{place}: this <{element.tag}> is rotated; only upright boxes can be scored")
    if element.tag == "box":
        box = bounds(numbers("xtl", "xbr"), numbers("ytl", "ybr"))
    elif element.tag == "polygon":
        points = [point.partition(",") for point in element.get("points", "").strip("; ").split(";")]
        box = bounds(*([number(point[axis], "a point", place) for point in points] for axis in (0, 2)))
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
    return Shape(_label(element.get("label"), place), box, _FLAGS.get(flag, False))
