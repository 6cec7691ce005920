"""Parsing XML safely, with line numbers for errors."""

from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError, TreeBuilder

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import DefusedXMLParser

from detpost.core.text import read_text
from detpost.errors import FormatError
from detpost.formats.truth import parse_number

MAX_DEPTH = 32
_LINE = " line"  # no attribute of a file can have this name
FLAGS = {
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


def parse_xml(path: Path, most_bytes: int, tag: str) -> Element:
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
        raise FormatError(f"{place_of(path, root)}: expected <{tag}>, found <{root.tag[:40]}>")
    return root


def place_of(path: Path, element: Element) -> str:
    return f"{path}, line {element.get(_LINE)}"


def checked_label(text: str | None, place: str) -> str:
    if not (label := (text or "").strip()):
        raise FormatError(f"{place}: this object has no class name")
    if "\ufffd" in label:
        raise FormatError(f"{place}: this is not UTF-8 text; save the file as UTF-8")
    return label


def parse_side(text: str | None, name: str, place: str) -> int:
    return int(parse_number(text, name, place)) if text and text.strip() else 0
